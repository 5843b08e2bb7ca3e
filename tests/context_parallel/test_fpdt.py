from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.fleet.utils import recompute as fleet_recompute

import paddle_seqpar as sp
from paddle_seqpar import distributed
from paddle_seqpar.kernels import KERNEL_NAMES, kernel_obstacle
from paddle_seqpar.kernels.portable import PortableKernel
from tests import reference
from tests.ranks import on_ranks, run_on_ranks
from tests.reference import as_array, as_tensor, assert_close

from .cases import Case, check_attention, draw_case, leaf, shared_prompt, summed


def kernels():
    return [name for name in KERNEL_NAMES if not kernel_obstacle(name, paddle.float32, 8)]


def check_drawn_cases(seeds):
    names = kernels()
    for seed in seeds:
        check_attention(draw_case(seed, kernel=names[seed % len(names)]))


@pytest.mark.parametrize("sep", [1, 2, 3, 4])
def test_drawn_cases_match_the_dense_reference(sep):
    run_on_ranks(check_drawn_cases, range(100 * sep, 100 * sep + 30), sep=sep)


def check_other_dtypes():
    for seed, dtype in enumerate(["float16", "bfloat16", "float64"] * 3):
        check_attention(draw_case(seed, dtype=dtype, spread=0.0, bias=False))


@pytest.mark.parametrize("sep", [1, 3])
def test_other_dtypes(sep):
    run_on_ranks(check_other_dtypes, sep=sep)


@pytest.mark.parametrize(
    ("sep", "case"),
    [
        (4, Case(length=1001, chunk=256, batch=1)),
        (4, Case(length=3, chunk=256)),
        (2, Case(heads=9, kv_heads=3)),
        (4, Case(heads=8, kv_heads=1)),
        (4, Case(heads=2, kv_heads=2)),
        (4, Case(heads=1, kv_heads=1, sinks=True, bias=True, mask_heads=1)),
        (2, Case(heads=3, kv_heads=3, dim=192, value_dim=128, sinks=True)),
        (2, Case(spread=100.0)),
        (2, Case(spread=-100.0, causal=False)),
        (2, Case(order="contiguous", offload="host")),
    ],
)
def test_lengths_and_heads_that_do_not_divide(sep, case):
    run_on_ranks(check_attention, case, sep=sep)


@on_ranks(mp=2, sep=2)
def test_any_group_is_honoured():
    check_attention(Case(), distributed.mp_group())
    check_attention(Case(), distributed.world_group())


@pytest.mark.parametrize(("heads", "mask"), [(1, {}), (3, {"causal": False}), (3, {"window": 9}), (1, "answers")])
@on_ranks(sep=2)
def test_ranks_get_equal_work_at_any_head_count(heads, mask):
    mask = {"startend_row_indices": shared_prompt(150, 20, 70)[0]} if mask == "answers" else mask
    layout, scores, forward = sp.SequenceLayout(240, 120), [], PortableKernel.forward

    def counted(kernel, q, kv, pair, state):
        first, stop = pair.runs(q.shape[2])
        scores.append(int((stop - first).sum()) * q.shape[2] // first.shape[1])
        forward(kernel, q, kv, pair, state)

    with mock.patch.object(PortableKernel, "forward", counted):
        sp.fpdt_attention(*local_qkv(layout, heads=heads), layout, kernel="portable", **mask)
    first, second = distributed.gather_json(sum(scores), layout.group)
    assert first == pytest.approx(second, rel=0.03)


@pytest.mark.parametrize("lowest", [-np.inf, np.finfo(np.float32).min])
@on_ranks(sep=2)
def test_a_sink_with_no_weight_changes_nothing(lowest):
    layout, ids = sp.SequenceLayout(20, 8), np.tile(np.repeat([0, -1, 1], [9, 3, 8]), (2, 1))
    for kernel in kernels():
        results, sinks = [], leaf([lowest] * 3)
        for given in (None, sinks):
            qkv = local_qkv(layout, heads=3)
            out = sp.fpdt_attention(*qkv, layout, document_ids=ids, sinks=given, kernel=kernel)
            out.sum().backward()
            results.append(as_array(paddle.stack([out, *(x.grad for x in qkv)])))
        assert_close(*results, 1e-6)
        np.testing.assert_allclose(sinks.grad, 0, atol=1e-30)


def local_qkv(layout, seed=0, heads=4, dim=8, dtype="float32"):
    rng = np.random.default_rng(seed)
    return [
        leaf(as_array(layout.shard(as_tensor(rng.standard_normal((2, layout.seq_len, heads, dim))))), dtype)
        for _ in "qkv"
    ]


@on_ranks(dp=2, sep=2)
def test_dropout_differs_between_tokens_heads_ranks_and_calls():
    layout = sp.SequenceLayout(32, 8)
    same = paddle.zeros([2, 16, 4, 32])
    v = layout.shard(paddle.eye(32).reshape([1, 32, 1, 32]).tile([2, 1, 4, 1]))  # so the output is the kept weights
    calls = [layout.gather(sp.fpdt_attention(same, same, v, layout, causal=False, dropout=0.5)) for _ in range(2)]
    kept = distributed.all_gather(paddle.concat(calls), distributed.Mesh.current().dp).numpy().reshape(-1, 32) > 0
    assert len(np.unique(kept, axis=0)) == len(kept)
    assert abs(kept.mean() - 0.5) < 0.02
    draws = distributed.gather_json(float(paddle.rand([])), layout.group)
    assert draws[0] == draws[1]


@pytest.mark.parametrize("wrapper", ["none", "ours", "fleet", "fleet_hooks"])
@on_ranks(sep=2)
def test_backward_uses_the_dropout_of_forward(wrapper):
    layout = sp.SequenceLayout(21, 8)

    def attention(q, k, v):
        return sp.fpdt_attention(q * 1, k, v, layout, dropout=0.3)

    run = {
        "none": attention,
        "ours": lambda *qkv: sp.recompute(attention, *qkv),
        "fleet": lambda *qkv: fleet_recompute(attention, *qkv),
        "fleet_hooks": lambda *qkv: fleet_recompute(attention, *qkv, use_reentrant=False),
    }[wrapper]

    def loss(qkv):
        paddle.seed(5)
        return layout.mean(run(*qkv) ** 2)

    qkv, direction = local_qkv(layout), local_qkv(layout, seed=1)
    loss(qkv).backward()
    slope = float(summed(sum((x.grad * d).sum() for x, d in zip(qkv, direction)), layout.group))
    ahead, behind = (float(loss([x + step * d for x, d in zip(qkv, direction)])) for step in (3e-3, -3e-3))
    assert slope == pytest.approx((ahead - behind) / 6e-3, rel=2e-2)


@pytest.mark.parametrize("masked", [False, True])
@on_ranks(sep=3)
def test_shared_tokens_join_one_softmax(masked):
    rng = np.random.default_rng(0)
    length, text = 23, 5
    q, k, v, dout = (rng.standard_normal((2, length + text, heads, 8)) for heads in (4, 2, 2, 4))
    real = np.ones((2, length + text), bool)
    if masked:
        real[0, 20:length] = real[0, length + 1] = real[1, length:] = False
    expected = reference.attention(q, k, v, dout, visible=(real[:, :, None] & real[:, None, :])[:, None])

    layout = sp.SequenceLayout(length, 9)
    ours, shared = ([leaf(x[:, part]) for x in (q, k, v)] for part in (slice(length), slice(length, None)))
    masks = {"document_ids": real[:, :length] - 1, "shared_mask": paddle.to_tensor(real[:, length:])} if masked else {}
    out, shared_out = sp.fpdt_attention(*map(layout.shard, ours), layout, causal=False, shared=shared, **masks)
    whole = paddle.concat([layout.gather(out), shared_out], 1)
    dout[:, length:] /= 3  # every rank has the shared tokens' loss, and fleet sums the ranks
    whole.backward(as_tensor(dout))

    assert_close(whole, expected.out, 2e-4)
    for x, text_x, grad in zip(ours, shared, expected[2:]):
        assert_close(paddle.concat([x.grad, summed(text_x.grad, layout.group)], 1), grad, 2e-4)


@on_ranks(sep=2)
def test_frozen_inputs_get_no_gradient_and_inputs_stay_unchanged():
    layout = sp.SequenceLayout(20, 8)
    q, k, v = local_qkv(layout)
    sp.fpdt_attention(q, k, v, layout).sum().backward()
    frozen = local_qkv(layout)
    frozen[0].stop_gradient = frozen[2].stop_gradient = True
    sp.fpdt_attention(*frozen, layout).sum().backward()
    assert frozen[0].grad is None
    assert frozen[2].grad is None
    np.testing.assert_array_equal(frozen[1].grad, k.grad)
    for used, fresh in zip((q, k, v), local_qkv(layout)):
        np.testing.assert_array_equal(used, fresh)


def test_the_store_is_empty_after_backward_no_grad_and_a_dropped_graph():
    layout, store = sp.SequenceLayout(20, 8), sp.DiskStore()
    qkv = local_qkv(layout)
    out = sp.fpdt_attention(*qkv, layout, offload=store)
    assert len(store) > 0
    out.sum().backward()
    assert len(store) == 0
    with paddle.no_grad():
        out = sp.fpdt_attention(*qkv, layout, offload=store)
    assert len(store) == 0
    out = sp.fpdt_attention(*qkv, layout, offload=store)
    del out
    assert len(store) == 0


def test_a_second_backward_is_an_error_not_a_crash():
    layout = sp.SequenceLayout(6)
    loss = sp.fpdt_attention(*local_qkv(layout), layout).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(sp.UsageError, match="only once"):
        loss.backward()


def ones(*shape, dtype="float32"):
    return paddle.ones(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": ones(2, 6, 32)}, "q must be a tensor"),
        ({"q": ones(2, 7, 4, 8)}, "q has shape .* needs 6 tokens"),
        ({"k": ones(2, 5, 4, 8), "v": ones(2, 5, 4, 8)}, "k has shape .* needs 6 tokens"),
        ({"v": ones(2, 6, 2, 8)}, "v has shape"),
        ({"k": ones(2, 6, 3, 8), "v": ones(2, 6, 3, 8)}, "q has 4 heads and k has 3"),
        ({"k": ones(2, 6, 4, 8, dtype="float64")}, "k has dtype"),
        ({"q": ones(2, 6, 4, 8, dtype="int64")}, "q has dtype"),
        (dict.fromkeys("qkv", ones(2, 6, 1, 257)), "limit is 256"),
        ({"document_ids": np.zeros((2, 3), int)}, "document_ids has shape"),
        ({"document_ids": ones(2, 6)}, "document_ids must be integers"),
        ({"document_ids": [[0, 0, 1, 1, 0, 0]] * 2}, "returns to document 0 at token 4"),
        ({"document_ids": np.full((2, 6), -2)}, "document_ids holds -2"),
        ({"kv_document_ids": [[0, 0, 0, 1, 1, 1]] * 2}, "kv_document_ids packs several"),
        ({"startend_row_indices": np.full((2, 6), 6)}, r"startend_row_indices has shape \[2, 6\]"),
        ({"startend_row_indices": np.full((2, 1, 3, 1), 6)}, "the whole sequence on every rank"),
        ({"startend_row_indices": np.full((3, 1, 6, 1), 6)}, r"needs \[2, 1, 6, bounds\]"),
        ({"startend_row_indices": np.full((2, 3, 6, 1), 6)}, "a divisor of the 4 heads"),
        ({"startend_row_indices": np.full((2, 1, 6, 4), 6)}, "4 bounds for each key, with causal=True"),
        ({"startend_row_indices": np.full((2, 1, 6, 1), 6), "causal": False}, "1 bounds .* causal=False"),
        ({"startend_row_indices": np.full((2, 1, 6, 1), 7)}, r"\[0, 0, 0, 0\] is 7, .* from 0 to 6"),
        ({"startend_row_indices": np.full((2, 1, 6, 2), -1)}, "is -1"),
        ({"startend_row_indices": ones(2, 1, 6, 1)}, "startend_row_indices must be integers"),
        ({"window": 0}, "window must be"),
        ({"dropout": 1.0}, "dropout must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"bias": ones(4, 6)}, r"bias must be a float tensor \[4, 11\]"),
        ({"sinks": ones(1, 4)}, r"sinks must be a float tensor \[4\]"),
        ({"v": ones(2, 6, 4, 257)}, "v has a head dimension of 257"),
        ({"offload": "tape"}, "offload"),
        ({"kernel": "fast"}, "kernel is 'fast'"),
        ({"layout": 6}, "layout must be a SequenceLayout"),
        ({"shared": [ones(2, 3, 4, 8)] * 3}, "causal=False"),
        ({"shared": [ones(2, 3, 2, 8)] * 3, "causal": False}, "shared q, k and v need"),
        ({"shared_mask": ones(2, 3)}, "without shared"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    with pytest.raises(sp.UsageError, match=message):
        sp.fpdt_attention(**{**dict.fromkeys("qkv", ones(2, 6, 4, 8)), "layout": sp.SequenceLayout(6), **change})


@on_ranks(sep=2)
def test_every_rank_stops_when_one_differs():
    rank = dist.get_rank()
    layout = sp.SequenceLayout(8 + 4 * rank)
    with pytest.raises(sp.UsageError, match=r"disagree.*seq_len=8.*seq_len=12"):
        sp.fpdt_attention(*local_qkv(layout), layout)
    layout = sp.SequenceLayout(8)
    with pytest.raises(sp.UsageError, match=r"disagree.*document_ids"):
        sp.fpdt_attention(*local_qkv(layout), layout, document_ids=np.tile(np.arange(8) // (2 + rank), (2, 1)))
    with pytest.raises(sp.UsageError, match="window must be"):
        sp.fpdt_attention(*local_qkv(layout), layout, window=1 - rank)
    with pytest.raises(sp.UsageError, match=r"disagree.*startend_row_indices"):
        sp.fpdt_attention(*local_qkv(layout), layout, startend_row_indices=np.full((2, 1, 8, 1), 7 + rank))
    with pytest.raises(sp.UsageError, match="from 0 to 8"):
        sp.fpdt_attention(*local_qkv(layout), layout, startend_row_indices=np.full((2, 1, 8, 1), 8 + rank))
    check_attention(Case())
