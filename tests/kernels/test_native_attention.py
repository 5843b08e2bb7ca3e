"""The C++ attention kernel, in every build that this machine can run, against the float64 reference."""

import itertools

import numpy as np
import paddle
import pytest

from paddle_seqpar.errors import UsageError
from paddle_seqpar.kernels import ChunkPair, Gradients, SoftmaxState, library, native
from paddle_seqpar.schedule.masks import Documents, Mask, RowIndices, Span

from .. import reference
from ..context_parallel.cases import draw_row_indices, shared_prompt
from ..pool import cpu_only
from ..reference import as_array, as_tensor

pytestmark = [
    pytest.mark.skipif(not native.available(), reason="the native kernel is not built"),
    cpu_only("the native kernel reads host memory"),
]
DROPOUT_KEY = 0xFEDCBA9876543210


@pytest.fixture(params=native.instruction_sets())
def kernel(request):
    return native.NativeKernel(request.param)


def check(kernel, rng, sq, sk, dim, *, batch=1, kv_heads=1, group=1, dtype="float32", first_head=0, **options):
    """Compares model heads `first_head` onwards, run in two key blocks, with the reference. Returns the results."""
    heads, dropout, cut = kv_heads * group, options.get("dropout", 0.0), options.get("cut", sk // 3)
    value_dim = options.get("value_dim", dim)
    shapes = [(sq, heads, dim), (sk, kv_heads, dim), (sk, kv_heads, value_dim), (sq, heads, value_dim)]
    q, k, v, dout = (as_array(as_tensor(rng.normal(size=(batch, *shape)), dtype)) for shape in shapes)
    dout[:, :, :first_head] = 0
    bias = rng.normal(size=(heads, sq + sk - 1)) if options.get("bias") else None
    scale, ids = options.get("scale", dim**-0.5), options.get("ids", (None, None))
    limits = {"causal": options.get("causal", False), "window": options.get("window"), "query_shift": sk - sq}
    keep = reference.dropout_keep(DROPOUT_KEY, dropout, batch, heads, sq, sk) if dropout else None
    described = {"document_ids": ids[0], "kv_document_ids": ids[1], **limits}
    if mask_heads := options.get("mask_heads"):
        described["startend_row_indices"] = indices = draw_row_indices(rng, batch, mask_heads, sq, sk, limits["causal"])
        limits["row_indices"] = RowIndices(indices, limits["causal"], sq, heads // mask_heads)
    want = reference.attention(q, k, v, dout, scale=scale, bias=bias, keep=keep, dropout=dropout, **described)

    query_documents, key_documents = (None if x is None else Documents(x) for x in ids)
    mask = Mask(query_documents=query_documents, key_documents=key_documents, **limits)
    own, own_kv = slice(first_head, None), slice(first_head // group, None)
    q, dout = as_tensor(q[:, :, own], dtype), as_tensor(dout[:, :, own], dtype)
    blocks = []
    for keys in (span for span in (Span(cut, sk), Span(0, cut)) if span.size):
        part = None if bias is None else as_tensor(bias[own, keys.start : keys.stop + sq - 1])
        kv = tuple(as_tensor(x[:, slice(*keys), own_kv], dtype) for x in (k, v))
        blocks.append((kv, ChunkPair(mask, Span(0, sq), keys, scale, first_head, group, dropout, DROPOUT_KEY, part)))

    state, dq = SoftmaxState.empty(q, value_dim), paddle.zeros(q.shape)
    dk, dv, dbias = np.zeros_like(k), np.zeros_like(v), np.zeros((heads, sq + sk - 1))
    for kv, block in blocks:
        kernel.forward(q, kv, block, state)
    for kv, block in blocks:  # the sums start at 1, to show that the kernel adds to them
        part = None if bias is None else paddle.ones(block.bias.shape)
        grads = Gradients(dq, paddle.ones(kv[0].shape), paddle.ones(kv[1].shape), part)
        kernel.backward(q, kv, block, state, dout, grads)
        dk[:, slice(*block.keys), own_kv] = as_array(grads.dk) - 1
        dv[:, slice(*block.keys), own_kv] = as_array(grads.dv) - 1
        if bias is not None:
            dbias[own, block.keys.start : block.keys.stop + sq - 1] += as_array(grads.dbias) - 1

    got = [as_array(state.out), as_array(state.lse), as_array(dq), dk, dv, None if bias is None else dbias]
    wanted = [want.out[:, :, own], want.lse[:, own], want.dq[:, :, own], want.dk, want.dv, want.dbias]
    # With bfloat16 instructions the weights are rounded to 8 bits before they multiply, as on a GPU.
    rounds = kernel.instruction_set == "avx512bf16" and q.dtype == paddle.bfloat16 and not (dim | value_dim) % 16
    tolerance = 2**-7 if rounds else options.get("tolerance", 2e-5)
    reference.assert_attention_close(got, wanted, tolerance, f"{sq=} {sk=} {dim=}")
    return got


def random_documents(rng, batch, length):
    """Up to four documents a row, in any order, with padding anywhere."""
    runs = [np.searchsorted(np.sort(rng.integers(length + 1, size=4)), np.arange(length)) for _ in range(batch)]
    return np.stack([rng.permutation(5)[run] - 1 for run in runs])


def check_random_blocks(kernel, count, pairs=False):
    rng = np.random.default_rng(0)
    for case in range(count):
        sq, sk = (int(rng.integers(1, rng.choice([20, 300]))) for _ in "qk")
        batch, kv_heads, group = (int(rng.integers(1, top)) for top in (3, 3, 4))
        options = {
            "causal": rng.random() < 0.5,
            "window": rng.choice([None, int(rng.integers(1, 150))]),
            "bias": rng.random() < 0.3,
            "dropout": rng.choice([0, 0, 0.3]),
            "dtype": rng.choice(["float32", "float16", "bfloat16"]).item(),
            "first_head": int(rng.integers(kv_heads * group)),
            "mask_heads": rng.choice([0, 0, 1, 1, kv_heads, kv_heads * group]),
        }
        if case % 3 == 0:
            options["ids"] = random_documents(rng, batch, sq), random_documents(rng, batch, sk)
        dim, value_dim = (int(rng.integers(1, rng.choice([24, 257]))) for _ in "kv")
        if pairs:
            dim, value_dim, options["dtype"] = dim + -dim % 16, value_dim + -value_dim % 16, "bfloat16"
        options["value_dim"] = value_dim if case % 2 else dim
        check(kernel, rng, sq, sk, dim, batch=batch, kv_heads=kv_heads, group=group, **options)


def test_random_blocks(kernel):
    check_random_blocks(kernel, 40)


@pytest.mark.skipif("avx512bf16" not in native.instruction_sets(), reason="needs bfloat16 instructions")
def test_random_blocks_multiplied_in_bfloat16(monkeypatch):
    kernel = native.NativeKernel("avx512bf16")
    check_random_blocks(kernel, 40, pairs=True)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    check(kernel, np.random.default_rng(1), 301, 4401, 48, causal=True, bias=True, cut=1, dtype="bfloat16")


@pytest.mark.parametrize("dim", [1, 64, 256])
def test_more_keys_than_a_thread_packs_at_once(kernel, dim):
    check(kernel, np.random.default_rng(1), 37, 4400, dim, causal=True, bias=True, cut=1)


def test_log_sum_exps_far_apart(kernel):
    lse = check(kernel, np.random.default_rng(2), 150, 150, 16, causal=True, scale=10.0, tolerance=1e-4)[1]
    assert np.ptp(lse) > 100


@pytest.mark.parametrize(("threads", "kv_heads"), [(2, 1), (3, 2), (7, 1)])
def test_threads_are_exact_and_repeatable(kernel, monkeypatch, threads, kv_heads):
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    options = {"kv_heads": kv_heads, "group": 2, "causal": True, "bias": True, "dropout": 0.1, "cut": 50}
    runs = [check(kernel, np.random.default_rng(3), 400, 420, 64, **options) for _ in range(2)]
    for first, second in zip(*runs):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_half_precision_value_is_read_exactly(kernel, dtype):
    bits = paddle.to_tensor(np.arange(2**16, dtype=np.uint16).view(np.int16).reshape(256, 1, 1, 256))
    v = bits.view(dtype)
    q = paddle.zeros(v.shape)
    state = SoftmaxState.empty(q)
    kernel.forward(q, (q, v), ChunkPair(Mask(), Span(0, 1), Span(0, 1), 1.0), state)
    expected = as_array(v)
    np.testing.assert_array_equal(as_array(state.out), np.where(np.abs(expected) < 2.0**-126, 0, expected))


@pytest.mark.parametrize(("poisoned", "value"), list(itertools.product(range(3), [np.nan, np.inf])))
def test_overflow_shows_in_the_output(kernel, poisoned, value):
    arrays = np.ones((3, 1, 40, 1, 8))
    arrays[poisoned, 0, 17, 0, 3] = value
    q, k, v = map(as_tensor, arrays)
    state = SoftmaxState.empty(q)
    kernel.forward(q, (k, v), ChunkPair(Mask(), Span(0, 40), Span(0, 40), 1.0), state)
    assert not np.isfinite(as_array(state.out)[0, 17]).all()


def test_tiles_that_a_shared_prompt_hides_are_never_read(kernel):
    """A hidden score has a weight of 0, which would still spread a NaN."""
    whole, arrays = Span(0, 3 * 384), np.ones((2, 1, 3 * 384, 1, 8))
    arrays[1, :, 384 : 2 * 384] = np.nan
    q, v = map(as_tensor, arrays)
    pair = ChunkPair(
        Mask(True, row_indices=RowIndices(shared_prompt(384, 384, 384)[0], True, whole.size)), whole, whole, 1
    )
    state, grads = SoftmaxState.empty(q), Gradients(*(paddle.zeros(q.shape) for _ in "qkv"))
    kernel.forward(q, (q, v), pair, state)
    kernel.backward(q, (q, v), pair, state, q, grads)
    for x in (state.out, grads.dq, grads.dk):
        assert np.isfinite(as_array(x)[:, 2 * 384 :]).all()


def test_tensors_that_do_not_fit_the_block_are_refused(kernel):
    q, block = paddle.zeros([1, 8, 2, 4]), ChunkPair(Mask(), Span(0, 8), Span(0, 8), 1.0)
    with pytest.raises(UsageError, match=r"needs v .* \[1, 8, 2, 4\], got .* \[1, 7, 2, 4\]"):
        kernel.forward(q, (q, q[:, :7]), block, SoftmaxState.empty(q))
    with pytest.raises(UsageError, match=r"needs k .* got .*float64"):
        kernel.forward(q, (q.astype("float64"), q), block, SoftmaxState.empty(q))
    wide = paddle.zeros([1, 8, 2, 257])
    with pytest.raises(UsageError, match="at most 256"):
        kernel.forward(wide, (wide, wide), block, SoftmaxState.empty(wide))


def test_the_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.delenv("PADDLE_SEQPAR_ISA", raising=False)
    assert native.NativeKernel().instruction_set == native.instruction_sets()[0]
    monkeypatch.setenv("PADDLE_SEQPAR_ISA", "Generic")
    assert native.NativeKernel().instruction_set == "generic"
    monkeypatch.setenv("PADDLE_SEQPAR_ISA", "sse9")
    with pytest.raises(UsageError, match=r"PADDLE_SEQPAR_ISA is 'sse9'.*generic"):
        native.NativeKernel()


@pytest.mark.parametrize(("value", "count"), [("3", 3), (" 4,2", 4), ("", 5), ("0", 5), ("many", 5)])
def test_thread_count(monkeypatch, value, count):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(5)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert library.thread_count() == count
