"""Experts against a plain model in which every expert works on every token."""

import zlib
from dataclasses import replace
from unittest import mock

import numpy as np
import paddle
import pytest

import paddle_seqpar as sp
from paddle_seqpar import distributed, kernels
from paddle_seqpar.config.schema import load_config
from paddle_seqpar.families.granitemoe import GraniteMoe
from paddle_seqpar.families.parts import Dense
from paddle_seqpar.models.feed_forwards.router import RouterLayer
from paddle_seqpar.models.parameters import fill, own_part
from paddle_seqpar.planner.costs import EvenDocuments
from tests import plain
from tests.doubles import pretend_gpu
from tests.ranks import on_ranks, run_on_ranks
from tests.reference import assert_close, assert_gradients_close
from tests.tiny import tiny
from tests.training.support import config_here, local_weights

from .test_decoder import DOCUMENTS, IDS
from .whole import whole_gradients, whole_weights

BATCH = {"input_ids": IDS, "document_ids": DOCUMENTS}
TARGETS = np.where((DOCUMENTS[:, 1:] == DOCUMENTS[:, :-1]) & (DOCUMENTS[:, 1:] >= 0), IDS[:, 1:], -100)
SHARED = Dense(24, 6)
KINDS = {  # changes to the router and to the experts, and the fields that say so to the plain model
    "plain": ({}, {}, {}),
    "gated": ({"renormalize": False}, {"shared": SHARED, "shared_gate": True}, {"norm_topk_prob": False}),
    "clamped": ({"bias": True}, {"bias": True, "limit": 0.7}, {"swiglu_limit": 0.7}),
    "grouped": (
        {"scores": "sigmoid", "corrected": True, "groups": 4, "top_groups": 2, "scale": 2.5, "float32": True},
        {"shared": SHARED},
        {"scoring_func": "sigmoid", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5},
    ),
}


def engine_of(kind, **keys):
    """Its biases and adapters are random too."""
    router, changes, _ = KINDS[kind]
    usual = GraniteMoe.feed_forward

    def feed_forward(family, layer):
        return replace(experts := usual(family, layer), router=replace(experts.router, **router), **changes)

    with mock.patch.object(GraniteMoe, "feed_forward", feed_forward):
        model = tiny("granitemoe", num_local_experts=12, num_experts_per_tok=3, intermediate_size=10)
        config = config_here(model=model, chunk_size=12, **keys)
        engine = sp.Engine(sp.build_model(config), config)
    for name, parameter in engine.model.named_parameters():
        if name.endswith(("bias", "lora_B")):
            noise = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.1, own_part(parameter).whole_shape)
            fill(parameter, noise.astype(np.float32).__getitem__)
    return engine


def plain_losses(kind, model):
    """The weights, the language loss, the balancing loss and the busiest share."""
    weights = whole_weights(model)
    merged = dict(weights)
    for layer in (name.removesuffix(".lora_A") for name in weights if name.endswith("lora_A")):
        merged[f"{layer}.weight"] = (
            weights[f"{layer}.weight"] + 2 * weights[f"{layer}.lora_A"] @ weights[f"{layer}.lora_B"]
        )
    decoder = plain.PlainDecoder({**model.architecture.fields, **KINDS[kind][2]}, merged, DOCUMENTS)
    loss = plain.token_losses(decoder.logits(IDS)[:, :-1], TARGETS).sum() / int((TARGETS != -100).sum())
    return weights, loss, *decoder.experts.balance(DOCUMENTS >= 0)


def check_kind(kind, keys):
    engine = engine_of(kind, **keys)
    weights, loss, aux, busiest = plain_losses(kind, engine.model)
    (loss + keys.get("router_aux_loss_coef", 0.3) * aux).backward()
    result = engine.eval_step(BATCH)
    assert result.loss == pytest.approx(float(loss), 1e-5)
    assert result.metrics == pytest.approx({"aux_loss": float(aux), "busiest_expert_share": busiest}, 1e-5)

    engine.model(IDS, IDS, DOCUMENTS).backward()
    grads = whole_gradients(engine.model)
    assert set(grads) == {name for name, p in engine.model.named_parameters() if not p.stop_gradient}
    assert_gradients_close(grads, {name: weights[name].grad for name in grads}, 2e-5)


@pytest.mark.parametrize(
    ("kind", "layout", "keys"),
    [
        ("plain", {}, {"router_aux_loss_coef": 0}),
        ("gated", {"sep": 2}, {"recompute": True, "offload": "disk"}),
        ("clamped", {"mp": 2, "sep": 2}, {"recompute": True}),
        ("clamped", {"mp": 2}, {"lora": True, "lora_rank": 2, "recompute": True}),
        ("grouped", {"mp": 2}, {"router_aux_loss_coef": 2}),
    ],
    ids=str,
)
def test_losses_and_gradients_match_a_plain_model(kind, layout, keys):
    run_on_ranks(check_kind, kind, keys, **layout)


def step_on_rows(together, keys):
    """With a further row that has no label, as a replica gets at the end of the data."""
    batch = {name: np.concatenate([x, x[:1]]) for name, x in (BATCH | {"labels": IDS}).items()}
    batch["labels"][2] = -100
    rows = [{name: x[row : row + 1] for name, x in batch.items()} for row in range(3)]
    result = engine_of("grouped", **keys).train_step(batch if together else rows)
    return [result.loss, result.metrics["aux_loss"], result.metrics["busiest_expert_share"], result.grad_norm]


def expected_step():
    weights, loss, aux, busiest = plain_losses("grouped", engine_of("grouped").model)
    (loss + 0.3 * aux).backward()
    norm = sum(float(w.grad.square().sum()) for w in weights.values() if w.grad is not None) ** 0.5
    return [float(loss), float(aux), busiest, norm]


@pytest.mark.parametrize(("together", "layout"), [(True, {}), (False, {"pp": 2, "sep": 2})], ids=str)
def test_a_step_reports_the_language_loss_and_trains_on_both_however_rows_are_batched(together, layout):
    (expected,) = run_on_ranks(expected_step)
    for found in run_on_ranks(step_on_rows, together, {"recompute": not together}, **layout):
        assert found == pytest.approx(expected, 2e-5)


@on_ranks()
def test_recompute_keeps_the_choices_of_forward_and_an_idle_expert_gets_zeros():
    model, asked = engine_of("plain", recompute=True).model, []

    def choose(layer, logits, scores):  # another answer each time
        asked.append(layer)
        return np.broadcast_to(np.arange(3) + 3 * (len(asked) > 6), (1, *logits.shape[:2], 3))

    with mock.patch.object(RouterLayer, "_choose", choose):
        model(IDS, IDS, DOCUMENTS).backward()
    assert len(asked) == 6  # 2 layers and 3 chunks
    for name, grad in whole_gradients(model).items():
        if ".experts." in name:
            assert (grad.abs().sum([1, 2]) > 0).tolist() == [True] * 3 + [False] * 9


@on_ranks()
def test_a_correction_bias_stays_as_it_is_in_float32_through_steps_and_a_checkpoint(tmp_path):
    engine, name = engine_of("grouped", bf16=True), "layers.1.mlp.router.correction_bias"
    before = local_weights(engine.model)
    assert np.isfinite(engine.train_step(BATCH).grad_norm)
    engine.save(tmp_path / "saved")
    other = engine_of("grouped", bf16=True)
    other.model.layers[1].mlp.router.correction_bias.zero_()
    other.load(tmp_path / "saved")
    after = local_weights(other.model)
    assert {p.dtype for p in other.model.layers[1].mlp.router.parameters()} == {paddle.float32}
    assert [key for key in before if (before[key][1] == after[key][1]).all() and "norm" not in key][-1:] == [name]
    assert (before[name][1].view(np.uint32) & 0xFFFF).any()  # bfloat16 could not hold it


@pytest.mark.parametrize(("kind", "without"), [("clamped", ()), ("gated", ("batched_gemm",))])
def test_on_a_gpu_the_host_waits_once_for_each_chunk_and_layer(kind, without):
    distributed.init_fleet()
    expected = engine_of(kind).train_step(BATCH)
    with pretend_gpu(without=without) as gpu:
        engine = engine_of(kind, bf16=True, recompute=True)
        kernels.attention_kernel(paddle.bfloat16, 4)  # its trial calls
        gpu.events = []
        result = engine.train_step(BATCH)
    assert gpu.count("host_sync") == 2 * 3 + 2  # and for the sums and the gradient's norm
    assert gpu.count("batched_gemm") == (0 if without else 2 * 3 * (3 + 2 + 6))
    assert_close(np.array([result.loss, result.grad_norm]), np.array([expected.loss, expected.grad_norm]), 3e-2)


def test_only_the_chosen_experts_count_as_work():
    def work(**fields):
        return load_config({"model": tiny("granitemoe", **fields)}).architecture.products(EvenDocuments(7, 7, 7))

    assert work(num_experts_per_tok=3) - work() == 7 * 2 * 3 * 24 * 32
    assert work(num_local_experts=6) - work() == 7 * 2 * 24  # the router's


@pytest.mark.parametrize(
    ("fields", "keys", "message"),
    [
        ({"num_experts_per_tok": 6}, {}, "pass 6 experts, but it can choose from only 5"),
        ({"intermediate_size": 33}, {"tensor_model_parallel_size": 2}, "does not divide the width 33"),
    ],
)
def test_experts_that_cannot_run_are_refused(fields, keys, message):
    with pytest.raises(sp.UsageError, match=message):
        load_config({"model": tiny("granitemoe", **fields), **keys})
