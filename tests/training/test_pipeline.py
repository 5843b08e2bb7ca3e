from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_seqpar import Engine, TrainStep, distributed
from paddle_seqpar.errors import UsageError
from paddle_seqpar.models import build_model
from paddle_seqpar.training import stage_link
from tests.doubles import pretend_gpu
from tests.models.families import BERT, T5, bert_batch, t5_batch
from tests.ranks import on_ranks, run_on_ranks

from .support import LLAMA, config_here, token_batch

DEEP = LLAMA | {"num_hidden_layers": 5}


def packed_batch(seed, length):
    documents = np.array([[0] * 4 + [1] * (length - 4), [0] * (length - 3) + [-1] * 3])
    return token_batch(seed, 2, length) | {"document_ids": documents}


def engine_of(model, **keys):
    config = config_here(model=model, adam_epsilon=1e-4, **keys)
    return Engine(build_model(config), config)


def half_precision_steps(model, batch, **keys):
    engine = engine_of(model, scale_loss=64, **keys)
    results = [engine.train_step([batch(0, 9), batch(1, 14)]) for _ in range(2)]
    return [x for result in results for x in (result.loss, result.grad_norm)]


@pytest.mark.parametrize(("name", "precision"), [("tied", "fp16"), ("t5", "bf16"), ("bert", "bf16")])
def test_half_precision_follows_float32(name, precision):
    model, batch = {
        "tied": (DEEP, packed_batch),
        "t5": (T5 | {"num_layers": 1, "num_decoder_layers": 3}, t5_batch),
        "bert": (BERT, bert_batch),
    }[name]
    [expected] = run_on_ranks(half_precision_steps, model, batch)
    for figures in run_on_ranks(half_precision_steps, model, batch, pp=2, sep=2, **{precision: True}):
        assert figures == pytest.approx(expected, rel=5e-2)


@on_ranks(pp=2, sep=2)
def test_dropout_is_drawn_by_the_step_and_replayed_by_recompute():
    model, batch = T5 | {"num_layers": 1}, t5_batch
    noisy = model | {"dropout_rate": 0.2}
    kept, recomputed = (half_precision_steps(noisy, batch, recompute=again) for again in (False, True))
    assert kept == pytest.approx(recomputed, rel=1e-5)
    assert kept[0] != pytest.approx(half_precision_steps(model, batch)[0], rel=1e-3)


def step_between(source, target, seed):
    model, batch = T5, t5_batch
    engine = engine_of(model)
    if source:
        engine.load(source)
    result = engine.train_step(batch(seed, 12))
    engine.save(target)
    return result.loss, result.grad_norm


def test_checkpoints_move_in_and_out_of_pipelines(tmp_path):
    figures = {}
    for run, layouts in {"moved": [{"pp": 4}, {"sep": 2}, {"pp": 2, "sep": 2}, {}], "still": [{}] * 4}.items():
        paths = [None, *(tmp_path / f"{run}-{step}" for step in range(4))]
        figures[run] = [run_on_ranks(step_between, *paths[n : n + 2], n, **layouts[n])[0] for n in range(4)]
    np.testing.assert_allclose(figures["moved"], figures["still"], rtol=1e-4)


def own_stages(names=("first", "second", "third", "fourth"), leaving=lambda x: x):
    """A model of the user's own: four linear layers, of which each rank keeps its stage's."""
    pp, stage = distributed.Mesh.current().pp, paddle.nn.Sequential()
    for index in np.array_split(range(4), pp.nranks)[pp.rank]:
        values = paddle.nn.initializer.Assign(np.random.default_rng(index).normal(size=(3, 3)))
        stage.add_sublayer(names[index], paddle.nn.Linear(3, 3, values))
    step = TrainStep(
        count=len,
        forward=lambda model, points, *received: leaving(model(*received or [points])),
        loss=lambda model, outputs, points: (outputs - points).square().sum(),
    )
    engine = Engine(stage, {"learning_rate": 0.1}, step=step)
    points = paddle.to_tensor(np.random.default_rng(9).normal(size=(7, 3)), "float32")
    return [engine.train_step([points[:2], points[2:]]).loss for _ in range(3)]


def test_a_users_own_stages_train_as_their_whole_model_does():
    np.testing.assert_allclose(run_on_ranks(own_stages, pp=4), run_on_ranks(own_stages) * 4, rtol=1e-5)


def strided_stages_over_nccl():
    with pretend_gpu() as gpu:
        return own_stages(leaving=lambda x: paddle.concat([x, x], 1)[:, :3]), gpu.count("send")


def test_a_stage_may_return_a_strided_tensor_over_nccl():
    losses, sends = zip(*run_on_ranks(strided_stages_over_nccl, pp=4))
    np.testing.assert_allclose(losses, run_on_ranks(own_stages) * 4, rtol=1e-5)
    assert all(sends)


PIECE_BYTES = 8 * 4 * LLAMA["hidden_size"] * 4  # a rank's part of a chunk, at sep=2


def step_over_nccl(step=None, **keys):
    with pretend_gpu() as gpu, mock.patch.object(stage_link, "IN_FLIGHT_BYTES", 3 * PIECE_BYTES):
        config = config_here(model=LLAMA | {"num_hidden_layers": 2}, chunk_size=8, **keys)
        engine = Engine(build_model(config), config, step=step and TrainStep(**step))
        result = engine.train_step([token_batch(seed, 8, 24) for seed in range(2)])
    under_way = np.cumsum([{"send": 1, "recv": 1, "send_wait": -1, "recv_wait": -1}.get(x, 0) for x in gpu.names()])
    return SimpleNamespace(
        numbers=(result.loss, result.grad_norm),
        sizes={event.nbytes for event in gpu.events if event.name in ("send", "recv")},
        most_under_way=under_way.max(),
        stalls=gpu.stalls["recv"],
        host_waits=[name for name, count in zip(gpu.names(), under_way) if count].count("host_sync"),
    )


def own_loss(model, hidden, inputs):
    assert isinstance(hidden, paddle.Tensor)
    return model.loss_sums(hidden, inputs)


def own_forward_in_chunks(model, inputs, *received):
    return model.hidden_states(inputs, *received)[0]


@pytest.mark.parametrize(
    ("step", "keys", "most_under_way"),
    [
        (None, {"recompute": True, "offload": "host"}, 3 + 1),
        ({"loss": own_loss}, {}, 2 * 3),
        pytest.param({"forward": own_forward_in_chunks}, {}, 2 * 3, marks=pytest.mark.slow),
    ],
    ids=["offloaded", "a user's loss", "a user's forward"],
)
def test_chunks_travel_beside_compute_and_the_host_does_not_wait_for_them(step, keys, most_under_way):
    [expected] = run_on_ranks(step_over_nccl)
    for found in run_on_ranks(step_over_nccl, step, pp=2, sep=2, **keys):
        assert found.numbers == pytest.approx(expected.numbers, rel=1e-4)
        assert found.sizes == {PIECE_BYTES} and found.most_under_way == most_under_way
        assert keys or found.stalls == 2  # a micro-batch's first chunk, which nothing can start without
        assert not found.host_waits


def t5_steps(counts):
    engine = engine_of(T5 | {"num_layers": 1, "num_decoder_layers": 3}, recompute=True, offload="host", chunk_size=4)
    results = [engine.train_step([t5_batch(n, 9 + 4 * (n % 2)) for n in range(count)]) for count in counts]
    return [x for result in results for x in (result.loss, result.grad_norm)]


def t5_steps_over_nccl(counts, in_flight):
    with pretend_gpu(), mock.patch.object(stage_link, "IN_FLIGHT_BYTES", in_flight):
        return t5_steps(counts)


@pytest.mark.slow
@pytest.mark.parametrize("in_flight", [0, 2**20])
def test_four_stages_over_nccl_at_any_number_of_micro_batches(in_flight):
    [expected] = run_on_ranks(t5_steps, range(1, 7))
    for figures in run_on_ranks(t5_steps_over_nccl, range(1, 7), in_flight, pp=4):
        assert figures == pytest.approx(expected, rel=1e-3)


@on_ranks(pp=4)
def test_what_a_pipeline_cannot_run_is_refused_on_every_stage():
    with pytest.raises(UsageError, match="stage 1 has the parameter same"):
        own_stages(["same"] * 4)
    with pytest.raises(UsageError, match="4 pipeline stages, but the model only 1 layers"):
        build_model({"model": LLAMA})
    engine = engine_of(DEEP)
    with pytest.raises(UsageError, match="one stage of a pipeline"):
        engine.model(**token_batch(0))
    with pytest.raises(UsageError, match=r"disagree.*checksum"):
        engine.train_step(token_batch(distributed.Mesh.current().pp.rank))
