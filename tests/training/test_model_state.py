"""Gradients and weights that are split over ranks or parked in a store: the numbers of one process, in less memory."""

import gc
from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_seqpar import Engine, TrainStep, distributed, export, load_weights
from paddle_seqpar.checkpoint import boxes
from paddle_seqpar.compat.tensors import has_memory
from paddle_seqpar.distributed import sharding
from paddle_seqpar.distributed.param_group import ParamGroup
from paddle_seqpar.errors import UsageError
from paddle_seqpar.models import build_model
from tests import allocator
from tests.doubles import pretend_gpu
from tests.models.families import BERT, T5, bert_batch, t5_batch
from tests.ranks import on_ranks, run_on_ranks
from tests.reference import assert_close

from .support import LLAMA, REGRESSION, Regression, config_here, layout_name, llama_engine, local_weights, token_batch

STAGE2, STAGE3 = {"sharding": "stage2"}, {"sharding": "stage3"}
PARKED = {"offload_model": True, "offload": "disk", "recompute": True}
TWO_LAYERS = LLAMA | {"num_hidden_layers": 2, "num_key_value_heads": 1}  # so that mp ranks hold k_proj whole
MODELS = {
    "tied": (TWO_LAYERS, lambda seed, length: token_batch(seed, 2, length), {"frozen_parameters": "*o_proj*"}),
    "untied": (TWO_LAYERS | {"tie_word_embeddings": False}, lambda seed, length: token_batch(seed, 2, length), {}),
    "deep": (TWO_LAYERS | {"num_hidden_layers": 3}, lambda seed, length: token_batch(seed, 1, length), {}),
    "bert": (BERT, bert_batch, {}),
    "t5": (T5, t5_batch, {}),
}


def engine_of(name, **keys):
    model, _, own_keys = MODELS[name]
    config = config_here(model=model, adam_epsilon=1e-4, **own_keys, **keys)
    with mock.patch.object(sharding, "SLAB_ELEMENTS", 700):  # so that the table has several slices
        return Engine(build_model(config), config)


def own_batches(name, seed):
    """This replica's share of 4 micro-batches."""
    index, count = distributed.Mesh.current().replica
    return [MODELS[name][1](seed + n, 9 + n) for n in range(4)][index::count]


def whole_weights(model):
    with ParamGroup([model]).fetched():
        return local_weights(model)


def two_steps(name, keys, source=None, target=None):
    engine, figures = engine_of(name, **keys), []
    if source:
        engine.load(source)
    for _ in range(2):
        result = engine.train_step(own_batches(name, engine.global_step))
        figures += [result.loss, result.grad_norm]
    figures.append(engine.eval_step(own_batches(name, 9)).loss)
    text = None if name == "bert" else engine.generate([5, 6, 7], max_new_tokens=3, top_k=1)
    if target:
        engine.save(target)
    return figures, text, whole_weights(engine.model)


def assert_as_one_process(ranks, expected, tolerance=1e-4):
    figures, text, whole = expected
    for own_figures, own_text, weights in ranks:
        assert own_figures == pytest.approx(figures, rel=tolerance)
        assert own_text == text
        for name, (index, values) in weights.items():
            # A key bias has no gradient, and moves by rounding errors, which AdamW divides by its epsilon.
            assert_close(values, whole[name][1][index], tolerance, name, if_zero=10 * ("k_proj.bias" in name))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("keys", [{"bf16": True}, slow({"fp16": True, "scale_loss": 64})], ids=layout_name)
def test_parked_half_precision_keeps_its_master_weights_and_resumes(keys, tmp_path):
    for run, more in {"parked": PARKED, "plain": {"recompute": True}}.items():
        two_steps("untied", keys | more, None, tmp_path / run)
    parked = two_steps("untied", keys | PARKED, tmp_path / "parked")
    assert_as_one_process([parked], two_steps("untied", keys | {"recompute": True}, tmp_path / "plain"), 1e-6)


@pytest.mark.slow
def test_a_run_can_change_its_stage_and_layout_at_every_checkpoint(tmp_path):
    stops = [(PARKED, {"sep": 4}), ({}, {"mp": 2}), (STAGE3, {"pp": 2, "sep": 2}), (STAGE2, {"sharding": 2, "sep": 2})]
    stops += [(PARKED, {"mp": 2, "sep": 2}), (STAGE3, {"dp": 2, "sep": 2}), (PARKED, {})]
    for n, (keys, layout) in enumerate(stops):
        moved, still = ([tmp_path / f"{run}-{n - 1}" if n else None, tmp_path / f"{run}-{n}"] for run in "ab")
        ranks = run_on_ranks(two_steps, "tied", keys, *moved, **layout)
        assert_as_one_process(ranks, two_steps("tied", {}, *still), 1e-3)


@on_ranks(sharding=2, sep=2)
def test_split_and_whole_weights_share_checkpoints_and_give_the_same_logits(tmp_path):
    split, ids = engine_of("tied", **STAGE3), token_batch(0)["input_ids"]
    split.save(tmp_path / "split")
    whole, again = (build_model(config_here(model=TWO_LAYERS, **keys), weights=False) for keys in ({}, PARKED))
    for model in (whole, again):
        load_weights(model, tmp_path / "split")
        np.testing.assert_allclose(model(ids).numpy(), split.model(ids).numpy(), rtol=1e-6)
    matrices = [p for p in split.model.parameters() if p.ndim == 2]
    assert not any(map(has_memory, matrices))
    assert split.model.output_table.shards.store.nbytes == pytest.approx(sum(p.size for p in matrices), rel=0.02)


@on_ranks(mp=2, sep=2)
def test_pretrained_weights_load_a_slab_at_a_time(tmp_path):
    engine = engine_of("untied")
    engine.save(tmp_path / "checkpoint-0")
    if distributed.world_group().rank == 0:
        export({"model": MODELS["untied"][0], "output_dir": tmp_path}, tmp_path / "exported")
    distributed.barrier(distributed.world_group())
    with mock.patch.object(sharding, "SLAB_ELEMENTS", 100):
        model = build_model({"model_name_or_path": str(tmp_path / "exported"), "tokenizer": "bytes", **PARKED})
    for name, (_, values) in whole_weights(model).items():
        np.testing.assert_array_equal(values, local_weights(engine.model)[name][1])


@on_ranks()
def test_a_parked_model_frees_its_store_when_it_goes():
    engine = llama_engine(**PARKED)
    engine.train_step(token_batch(0))
    store, size = engine.model.execution.store, sum(p.size for p in engine.model.parameters() if p.ndim == 2)
    assert store.nbytes == 12 * size  # the weights and two moments
    del engine
    gc.collect()
    assert store.nbytes == 0


def regularized_step(keys):
    """A user's loss that reads a matrix outside any stage, on one rank alone."""

    def loss(model, hidden, inputs):
        with ParamGroup(tensors=[model.output_table]).fetched():
            penalty = (model.output_table * 1).square().sum() * (distributed.sep_group().rank == 0)
        return {"tokens": model.loss_sums(hidden, inputs)["tokens"] + penalty}

    config = config_here(**keys)
    return Engine(build_model(config), config, step=TrainStep(loss=loss)).train_step(token_batch(0)).grad_norm


@pytest.mark.parametrize("keys", [STAGE2, STAGE3], ids=layout_name)
def test_a_gradient_from_outside_the_stages_counts(keys):
    assert run_on_ranks(regularized_step, keys, sep=2) == pytest.approx([regularized_step({})] * 2, rel=1e-5)


@on_ranks(sep=2)
def test_the_next_block_is_on_its_way_while_one_computes():
    engine, ahead = engine_of("tied", **STAGE3), []
    engine.train_step(token_batch(0))
    first, second = engine.model.layers
    shards, slab = engine.model.output_table.shards, second.mlp.up_proj.weight.slabs[0]
    first.mlp.register_forward_pre_hook(lambda *_: ahead.append(slab in shards._arriving))
    engine.train_step(token_batch(0))
    assert ahead and all(ahead) and not shards._arriving


def steps_on_a_gpu(keys):
    """Also whether compute ran beside each transfer of the last block's gradients."""
    start, advance, overlapped = sharding.Reduction._start, sharding.Reduction.advance, []

    def started(reduction):
        start(reduction)
        reduction.computed = gpu.computed

    def advanced(reduction):
        if any(slab.parameter is engine.model.layers[2].mlp.up_proj.weight for slab in reduction._bucket):
            overlapped.append(gpu.computed > reduction.computed)
        return advance(reduction)

    with pretend_gpu() as gpu, mock.patch.multiple(sharding.Reduction, _start=started, advance=advanced):
        engine = engine_of("deep", **keys)
        results = [engine.train_step(own_batches("deep", step)) for step in range(2)]
    return [x for result in results for x in (result.loss, result.grad_norm)], overlapped


@pytest.mark.parametrize(
    ("keys", "layout"),
    [
        (STAGE2, {"sharding": 2, "sep": 2}),
        (PARKED | {"offload": "host"}, {}),
        slow(STAGE3, {"sep": 2}),
        slow(STAGE3, {"sharding": 2, "sep": 2}),
    ],
    ids=layout_name,
)
def test_on_a_gpu_a_blocks_gradients_leave_while_the_next_computes(keys, layout):
    expected = two_steps("deep", {})[0][:4]
    for figures, overlapped in run_on_ranks(steps_on_a_gpu, keys, **layout):
        assert figures == pytest.approx(expected, rel=1e-4)
        assert overlapped and all(overlapped)


def peak_bytes(layers, keys, folder):
    """From building to resuming, with the parameters' count."""
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": layers, "num_key_value_heads": 4}
    with allocator.measured() as memory:
        engine = llama_engine(model=sizes, **keys)
        for _ in range(2):
            engine.train_step([token_batch(0, 1, 8)] * 2)
        with mock.patch.object(boxes, "FILE_BYTES", 2**24):
            engine.save(folder / str(layers))
        engine.load(folder / str(layers))
    return memory.peak - memory.before, sum(p.size for p in engine.model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "most"), [(PARKED, 0.5), (STAGE3, 16 / 2 + 0.5), (STAGE2, 4 + 12 / 2 + 0.5)])
@on_ranks(sep=2)
def test_what_a_further_parameter_costs(keys, most, tmp_path):
    (low, few), (high, many) = (peak_bytes(layers, keys | {"recompute": True}, tmp_path) for layers in (4, 16))
    assert (high - low) / (many - few) < most


@on_ranks(sharding=2, sep=2)
def test_replicas_that_would_fall_out_of_step_are_stopped():
    engine, replica = llama_engine(**STAGE3), distributed.Mesh.current().replica[0]
    with pytest.raises(UsageError, match=r"the number of micro-batches is 1 on rank . but 2"):
        engine.train_step([token_batch(0)] * (1 + replica))
    with pytest.raises(UsageError, match="fetch weights together: the prompts' checksum"):
        engine.generate([5 + replica], max_new_tokens=1)
    with pytest.raises(UsageError, match="build_model: seed is 0 on rank 0 but 1"):
        llama_engine(seed=replica, **STAGE3)


@on_ranks()
def test_what_needs_whole_weights_or_gradients_is_refused():
    model, batch = build_model(config_here(**STAGE3)), token_batch(0)
    with pytest.raises(UsageError, match="only an Engine can train"):
        model(**batch).backward()
    with pytest.raises(UsageError, match=r"use Engine\.save"):
        model.state_dict()
    with pytest.raises(UsageError, match="an optimizer of your own"):
        Engine(model, optimizer=paddle.optimizer.SGD(parameters=model.parameters()))
    with pytest.raises(UsageError, match="offload_model needs a model that build_model made with it"):
        Engine(model, config_here(**PARKED))
    with pytest.raises(UsageError, match="sharding: stage2 needs a model"):
        Engine(Regression(), STAGE2, step=REGRESSION)
    with pytest.raises(UsageError, match="offload_model is true, but offload is none"):
        config_here(offload_model=True)
    model.output_table.set_value(np.zeros(model.output_table.shape, "float32"))
    with pytest.raises(UsageError, match="was given values"):
        model(**batch)
