"""The update: against plain arithmetic in one process, and against one process at other layouts."""

import logging
from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_seqpar import Engine, TrainStep, add_lora, distributed, load_weights
from paddle_seqpar.distributed import sharding
from paddle_seqpar.errors import UsageError
from paddle_seqpar.models import build_model, own_part
from tests.models import families
from tests.ranks import on_ranks, run_on_ranks

from .support import (
    REGRESSION,
    Regression,
    assert_same_weights,
    config_here,
    layout_name,
    llama_engine,
    local_weights,
    own_rows,
    points,
    regression_engine,
    token_batch,
)


@on_ranks()
def test_engine_equals_a_plain_adamw_loop():
    keys = {"max_steps": 6, "frozen_parameters": "*o_proj*", "lr_multipliers": {"*embed*": 0.25}}
    engine, model = llama_engine(**keys), build_model(config_here())
    trained = {name: parameter for name, parameter in model.named_parameters() if "o_proj" not in name}
    moments = dict.fromkeys(trained, (0.0, 0.0))
    for step in range(1, 7):
        batch = token_batch(step)
        model.clear_gradients()
        loss = model(paddle.to_tensor(batch["input_ids"]), labels=paddle.to_tensor(batch["labels"]))
        loss.backward()
        norm = np.sqrt(sum(np.square(p.grad.numpy(), dtype="float64").sum() for p in trained.values()))
        for name, parameter in trained.items():
            gradient = parameter.grad.numpy() * 0.5 / norm
            m, v = moments[name] = (
                0.9 * moments[name][0] + 0.1 * gradient,
                0.999 * moments[name][1] + 1e-3 * gradient**2,
            )
            rate = 1e-2 * (7 - step) / 6 * (0.25 if "embed" in name else 1)
            update = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
            decay = 0 if "norm" in name else 0.1
            parameter.set_value((parameter.numpy() * (1 - rate * decay) - rate * update).astype("float32"))
        result = engine.train_step(batch)
        assert norm > 0.5
        assert (result.loss, result.grad_norm) == pytest.approx((loss.item(), norm), rel=1e-4)
    assert_same_weights(local_weights(engine.model), local_weights(model), atol=2e-5)


def one_sgd_step():
    config = config_here()
    model = build_model(config)
    before = local_weights(model)
    optimizer = paddle.optimizer.SGD(1.0, model.parameters(), grad_clip=paddle.nn.ClipGradByGlobalNorm(0.25))
    result = Engine(model, config, optimizer=optimizer).train_step(own_rows(token_batch(0)))
    return result.grad_norm, before, local_weights(model)


@pytest.mark.parametrize(
    "layout", [{"sep": 2}, {"sep": 4}, {"mp": 2, "sep": 2}, {"sharding": 2, "sep": 2}], ids=layout_name
)
def test_a_clipped_sgd_step_is_never_scaled_by_a_degree(layout):
    [(norm, before, after)] = run_on_ranks(one_sgd_step)
    moved = np.sqrt(sum(np.square(after[name][1] - before[name][1]).sum() for name in after))
    assert norm > 0.25 == pytest.approx(moved, rel=1e-4)
    for rank_norm, _, weights in run_on_ranks(one_sgd_step, **layout):
        assert rank_norm == pytest.approx(norm, rel=1e-5)
        assert_same_weights(weights, after, atol=1e-6)


def regression_steps(dtype, bucket):
    engine = regression_engine(dtype, scale_loss=4)
    with mock.patch.object(sharding, "SLAB_ELEMENTS", bucket):
        results = [engine.train_step(own_rows(points(step))) for step in range(4)]
    return [(result.loss, result.grad_norm) for result in results], local_weights(engine.model)


@pytest.mark.parametrize(("dtype", "bucket"), [("float32", 4), ("float32", 99), ("bfloat16", 99), ("float16", 4)])
@pytest.mark.parametrize(
    "layout", [{"sep": 4}, {"dp": 2}, {"dp": 2, "sep": 2}, {"sharding": 2, "sep": 2}], ids=layout_name
)
def test_odd_shapes_and_unused_weights_match_one_process(layout, dtype, bucket):
    [(curve, whole)] = run_on_ranks(regression_steps, dtype, bucket)
    assert np.array_equal(whole["unused"][1], local_weights(Regression(dtype))["unused"][1])  # as in Paddle, no decay
    tolerance = 1e-5 if dtype == "float32" else 2e-2
    ranks = run_on_ranks(regression_steps, dtype, bucket, **layout)
    for rank_curve, weights in ranks:
        np.testing.assert_allclose(rank_curve, curve, rtol=tolerance)
        assert_same_weights(weights, whole, atol=tolerance)
        assert_same_weights(weights, ranks[0][1])


def optimizer_bytes():
    """Master weights and moments, for a model that is nearly all embedding."""
    engine = llama_engine(bf16=True, model={"vocab_size": 5003})
    engine.train_step(own_rows(token_batch(0)))
    tensors = [x for state in engine._optimizer.rule.states() for x in (state.master, *state.slots.values())]
    assert all(tensor.dtype == paddle.float32 for tensor in tensors)
    assert all(p.grad is None and p.main_grad is None for p in engine.model.parameters())
    return 4 * sum(tensor.size for tensor in tensors), sum(p.size for p in engine.model.parameters())


@pytest.mark.parametrize("layout", [{"sep": 4}, {"sharding": 2, "sep": 2}], ids=layout_name)
def test_four_ranks_each_hold_a_quarter_of_the_optimizer(layout):
    [(whole, elements)] = run_on_ranks(optimizer_bytes)
    assert whole == pytest.approx(12 * elements, rel=0.01)
    for held, _ in run_on_ranks(optimizer_bytes, **layout):
        assert held == pytest.approx(whole / 4, rel=0.05)


def replicated_weights_after_dropout():
    model = {"attention_dropout": 0.3, "attention_bias": True, "mlp_bias": True}
    engine = llama_engine(model=model, chunk_size=32)
    before = local_weights(engine.model)
    for step in range(20):
        engine.train_step(token_batch(step, rows=1))
    kept = {name: p.numpy() for name, p in engine.model.named_parameters() if own_part(p).axis is None}
    assert all((values != before[name][1]).all() for name, values in kept.items())
    return {name: values.tobytes() for name, values in kept.items()}


def test_norm_weights_and_row_biases_stay_identical_on_mp_ranks():
    first, second = run_on_ranks(replicated_weights_after_dropout, mp=2)
    assert first == second
    assert any("norm" in name for name in first) and any("bias" in name for name in first)


@on_ranks(dp=2)
def test_pure_dp_reduces_once_however_many_micro_batches():
    engine = regression_engine()
    with mock.patch.object(sharding, "all_reduce", wraps=distributed.all_reduce) as all_reduce:
        engine.train_step([points(index + 4 * distributed.Mesh.current().dp.rank) for index in range(4)])
    assert [call.args[0].size for call in all_reduce.call_args_list] == [16]


@on_ranks()
def test_master_weights_keep_updates_too_small_for_bfloat16():
    engines = [regression_engine(dtype, learning_rate=2e-4, weight_decay=0) for dtype in ("float32", "bfloat16")]
    for engine in engines:
        engine.model.gain.set_value(paddle.ones([]).astype(engine.model.gain.dtype))
        for _ in range(100):
            engine.train_step(points(0))
    exact, rounded = (engine.model.gain.astype("float32").item() for engine in engines)
    assert abs(exact - 1) > 0.015
    assert rounded == pytest.approx(exact, abs=2**-8)


def weights_after_a_swap(folder, own_optimizer, saves):
    config = config_here(bf16=True, learning_rate=1e-3)
    model = build_model(config)
    engine = Engine(
        model, config, optimizer=paddle.optimizer.Adam(1e-3, parameters=model.parameters()) if own_optimizer else None
    )
    engine.train_step(token_batch(0))
    trained = [x.detach().clone() for x in model.parameters()]
    for parameter in model.parameters():
        parameter.set_value(paddle.ones_like(parameter))
    if saves:
        engine.save(folder)
    for parameter, value in zip(model.parameters(), trained):
        parameter.set_value(value)
    engine.train_step(token_batch(1))
    return local_weights(model)


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_saving_other_weights_in_between_changes_no_later_step(tmp_path, own_optimizer):
    plain, saved = (run_on_ranks(weights_after_a_swap, tmp_path / "x", own_optimizer, n)[0] for n in (False, True))
    assert_same_weights(saved, plain, atol=0)


@on_ranks()
def test_half_precision_gradients_add_up_in_float32():
    """In bfloat16, 256 + 1 is 256."""
    once, often = (regression_engine("bfloat16").train_step([points(0, rows=1)] * n).grad_norm for n in (1, 512))
    assert often == pytest.approx(once, rel=1e-5)


@on_ranks()
def test_own_optimizer_with_groups_and_scheduler_acts_as_it_would_alone():
    def make():
        model = Regression()
        scheduler = paddle.optimizer.lr.ExponentialDecay(0.01, 0.5)
        groups = [{"params": [model.weight], "learning_rate": 0.5}, {"params": [model.gain], "weight_decay": 0.3}]
        return model, scheduler, paddle.optimizer.Momentum(scheduler, parameters=groups)

    (model, _, optimizer), (plain, plain_scheduler, plain_optimizer) = make(), make()
    engine = Engine(model, {"max_grad_norm": 0}, step=REGRESSION, optimizer=optimizer)
    for step in range(3):
        batch = points(step)
        assert engine.train_step(batch).learning_rate == 0.01 * 0.5**step
        (plain(paddle.to_tensor(batch["x"])) - paddle.to_tensor(batch["y"])).square().sum(1).mean().backward()
        plain_optimizer.step(), plain_optimizer.clear_grad(), plain_scheduler.step()
    assert_same_weights(local_weights(model), local_weights(plain), atol=1e-6)


def groups_with_their_own_clips(dtype):
    model = Regression(dtype)
    model.bias.need_clip = False
    groups = [
        {"params": [model.weight, model.bias], "grad_clip": paddle.nn.ClipGradByGlobalNorm(0.5)},
        {"params": [model.gain]},
    ]
    return model, paddle.optimizer.Momentum(0.1, parameters=groups, grad_clip=paddle.nn.ClipGradByGlobalNorm(0.125))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@on_ranks(sharding=2, sep=2)
def test_a_groups_own_clip_and_need_clip_act_as_they_would_alone(dtype, tolerance):
    (model, optimizer), (plain, plain_optimizer) = map(groups_with_their_own_clips, (dtype, "float32"))
    with mock.patch.object(sharding, "SLAB_ELEMENTS", 2):
        engine = Engine(model, step=REGRESSION, optimizer=optimizer)
        for batch in map(points, range(3)):
            engine.train_step(own_rows(batch))
            (plain(paddle.to_tensor(batch["x"])) - paddle.to_tensor(batch["y"])).square().sum(1).mean().backward()
            plain_optimizer.step(), plain_optimizer.clear_grad()
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        assert (ours.astype("float32") - theirs).abs().max() <= tolerance * theirs.abs().max()


@on_ranks()
def test_the_configs_adamw_honours_a_parameters_own_rate_and_regularizer():
    model, plain = Regression(), Regression()
    for each in (model, plain):
        each.weight.regularizer, each.bias.optimize_attr["learning_rate"] = paddle.regularizer.L2Decay(30.0), 0.25
    engine = Engine(model, {"learning_rate": 0.1, "weight_decay": 0, "max_grad_norm": 0}, step=REGRESSION)
    plain_optimizer = paddle.optimizer.AdamW(0.1, parameters=plain.parameters(), weight_decay=0.0)
    for batch in map(points, range(3)):
        engine.train_step(batch)
        (plain(paddle.to_tensor(batch["x"])) - paddle.to_tensor(batch["y"])).square().sum(1).mean().backward()
        plain_optimizer.step(), plain_optimizer.clear_grad()
    assert_same_weights(local_weights(model), local_weights(plain), atol=1e-6)


@on_ranks(mp=2)
def test_an_optimizer_that_would_not_act_as_on_one_device_is_refused():
    model, by_norm = build_model(config_here()), paddle.nn.ClipGradByNorm(1.0)
    for optimizer, message in [
        (paddle.optimizer.SGD(parameters=model.parameters(), grad_clip=by_norm), "ClipGradByNorm takes the norm"),
        (paddle.optimizer.Lamb(parameters=model.parameters()), "Lamb takes the norm of each whole tensor"),
        (paddle.optimizer.LBFGS(parameters=model.parameters()), "LBFGS runs the model several times"),
    ]:
        with pytest.raises(UsageError, match=message):
            Engine(model, optimizer=optimizer).train_step(token_batch(0))


@on_ranks(dp=2)
def test_a_parameter_that_no_rank_uses_is_named_once():
    engine, rank = regression_engine(), distributed.world_group().rank
    with mock.patch.object(logging.getLogger("paddle_seqpar"), "warning") as warn:
        for _ in range(2):
            engine.train_step([points(0)] * rank)  # the first replica has no batch, and so no gradient at all
    assert warn.call_count == (rank == 0)
    assert all("in the first step: unused. " in call.args[0] for call in warn.call_args_list)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"frozen_parameters": "wieght"}, "frozen_parameters has the pattern 'wieght', which matches no parameter"),
        ({"lr_multipliers": {"embed": 2}}, "lr_multipliers has the pattern 'embed'"),
        ({"frozen_parameters": "*"}, "every parameter is frozen"),
    ],
)
@on_ranks()
def test_patterns_that_cannot_be_meant_are_refused(keys, message):
    with pytest.raises(UsageError, match=message):
        regression_engine(**keys).train_step(points(0))


def sometimes_unused(model, x, step):
    """Only some steps use that parameter, and there only the row whose first number is largest."""
    return model(x[0]).square().sum() + ((model.unused * x[0, 0, 1]).sum() if step % 2 and x[0, 0, 0] > 9 else 0)


@pytest.mark.parametrize("own", [False, True])
@on_ranks(sharding=2, sep=2)
def test_a_parameter_that_one_replica_uses_in_some_steps_moves_as_in_paddles_adamw(own):
    model, plain, rows = Regression(), Regression(), np.random.default_rng(0).normal(size=(2, 1, 1, 5))
    rows[1, 0, 0, 0] = 10
    rows, mesh = paddle.to_tensor(rows, "float32"), distributed.Mesh.current()
    ours, stock = (paddle.optimizer.AdamW(0.1, parameters=m.parameters(), weight_decay=0.5) for m in (model, plain))
    step = TrainStep(
        count=lambda x: 1,
        forward=lambda model, x: sometimes_unused(model, x, engine.global_step),
        loss=lambda model, total, x: total / mesh.sep.nranks,
    )
    keys = {"learning_rate": 0.1, "weight_decay": 0.5, "no_decay_parameters": [], "max_grad_norm": 0}
    engine = Engine(model, keys, step=step, optimizer=ours if own else None)
    for number in range(5):
        engine.train_step(rows[mesh.replica[0]])
        (sum(sometimes_unused(plain, x, number) for x in rows) / 2).backward()
        stock.step()
        stock.clear_grad(set_to_zero=False)
    assert_same_weights(local_weights(model), local_weights(plain), atol=1e-5)


def steps_without_sentence_order(keys):
    engine = llama_engine(model=families.BERT, **keys)
    batch = {name: x for name, x in families.bert_batch(0, 13).items() if name != "next_sentence_label"}
    order = {name: p for name, p in engine.model.named_parameters() if name.startswith("head.order.")}
    before = [p.tolist() for p in order.values()]
    engine.train_step(batch)
    return len(order), [p.tolist() for p in order.values()] == before


@pytest.mark.parametrize(
    ("layout", "keys"), [({"mp": 2, "sep": 2}, {}), ({"pp": 2}, {}), ({"sep": 2}, {"sharding": "stage3"})]
)
def test_a_head_without_labels_does_not_decay(layout, keys):
    assert run_on_ranks(steps_without_sentence_order, keys, **layout)[-1] == (4, True)


@pytest.mark.parametrize("kind", ["stage1", "stage3", "own"])
@on_ranks(sep=2)
def test_weights_can_be_loaded_and_frozen_after_the_first_step(kind, tmp_path):
    config = config_here(bf16=True, sharding="stage1" if kind == "own" else kind, learning_rate=1e-3)
    model = build_model(config)
    own = paddle.optimizer.AdamW(1e-3, parameters=model.parameters()) if kind == "own" else None
    engine, other = Engine(model, config, optimizer=own), llama_engine(bf16=True, seed=1)
    other.save(tmp_path / "other")
    engine.train_step(token_batch(0))
    load_weights(model, tmp_path / "other")
    for name, parameter in model.named_parameters():
        parameter.stop_gradient = "mlp" in name
    engine.train_step(token_batch(1))
    engine.save(tmp_path / "stepped")
    loaded = local_weights(other.model)
    load_weights(other.model, tmp_path / "stepped")
    for name, (_, values) in local_weights(other.model).items():
        moved = np.abs(values - loaded[name][1]).max()
        assert moved == 0 if "mlp" in name else moved < 0.01 and (moved > 0 or "norm" in name), name


def unfreeze_norm(model):
    model.head.norm.weight.stop_gradient = False


@pytest.mark.parametrize("change", [add_lora, unfreeze_norm])
@on_ranks(sep=2)
def test_a_parameter_that_becomes_trainable_needs_a_new_engine(change):
    engine = llama_engine(frozen_parameters="head.norm.*")
    engine.train_step(token_batch(0))
    change(engine.model)
    with pytest.raises(UsageError, match="added or unfrozen after the engine's first"):
        engine.train_step(token_batch(1))
    assert Engine(engine.model, config_here()).train_step(token_batch(1)).grad_norm > 0


@on_ranks()
def test_only_the_engine_steps_its_optimizer_and_scheduler():
    model, scheduler = Regression(), paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
    optimizer = paddle.optimizer.SGD(scheduler, parameters=model.parameters())
    engine = Engine(model, step=REGRESSION, optimizer=optimizer)
    engine.train_step(points(0))
    with pytest.raises(UsageError, match="steps it in train_step"):
        optimizer.step()
    with pytest.raises(UsageError, match="another Engine has taken this SGD over"):
        Engine(model, step=REGRESSION, optimizer=optimizer).train_step(points(1))
    scheduler.step()
    with pytest.raises(UsageError, match="twice as fast"):
        engine.train_step(points(1))
