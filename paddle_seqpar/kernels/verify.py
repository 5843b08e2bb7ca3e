"""A quick comparison of any attention kernel with the portable one, on the device at hand."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ..planning.masks import PADDING, Documents, Mask, RowIndices, Span
from .device import accumulator_dtype, cast, upload
from .interface import AttentionKernel, ChunkPair, Gradients, SoftmaxState
from .portable import PortableKernel

# Both spans cross a flash kernel's tile edge without ending on one.
_EARLIER, _QUERIES = Span(0, 200), Span(200, 336)
_BATCH, _HEADS, _KV_HEADS = 2, 4, 2


def verify_kernel(kernel: AttentionKernel, dtype: paddle.dtype | str, head_dim: int) -> float:
    """The kernel's largest error against the portable kernel, as a share of the size of the result; inf for a NaN.

    It covers the output, log-sum-exp, dq, dk and dv of two merged pairs with grouped heads: causal; with
    documents, padding and a window too; and with four bounds for each key and head.
    Compare it with `kernel_tolerance(dtype)`.
    """
    results = (run_sample_pairs(each, dtype, head_dim) for each in (kernel, PortableKernel()))
    return max(relative_error(got.numpy(), want.numpy()) for got, want in zip(*results))


def kernel_tolerance(dtype: paddle.dtype | str) -> float:
    """The largest result of `verify_kernel` that rounding explains. A wrong mask or scale gives 0.1 or more."""
    # float32 leaves room for a GPU whose matmuls round to TF32.
    return {"bfloat16": 3e-2, "float16": 5e-3}.get(str(dtype).removeprefix("paddle."), 2e-3)


def run_sample_pairs(kernel: AttentionKernel, dtype: paddle.dtype | str, head_dim: int) -> list[Tensor]:
    """Everything that the kernel computes for fixed inputs. It draws nothing from Paddle's generator."""
    rng = np.random.default_rng(0)

    def draw(span: Span, heads: int) -> Tensor:
        return cast(upload(rng.standard_normal((_BATCH, span.size, heads, head_dim), np.float32)), dtype)

    def zeros_like(x: Tensor) -> Tensor:
        return paddle.zeros(x.shape, accumulator_dtype(x))

    q, dout = draw(_QUERIES, _HEADS), draw(_QUERIES, _HEADS)
    kvs = {span: (draw(span, _KV_HEADS), draw(span, _KV_HEADS)) for span in (_EARLIER, _QUERIES)}
    results = []
    for mask in (Mask(causal=True), _packed_mask(), _banded_mask()):
        pairs = [ChunkPair(mask, _QUERIES, span, head_dim**-0.5, group_size=_HEADS // _KV_HEADS) for span in kvs]
        state, dq = SoftmaxState.empty(q), zeros_like(q)
        for pair in pairs:
            kernel.forward(q, kvs[pair.keys], pair, state)
        for pair in pairs:
            grads = Gradients(dq, *map(zeros_like, kvs[pair.keys]))
            kernel.backward(q, kvs[pair.keys], pair, state, dout, grads)
            dq = grads.dq
            results += [grads.dk, grads.dv]
        results += [state.out, state.lse, dq]
    return results


def _packed_mask() -> Mask:
    """Some queries see both pairs, some only their own, and some nothing."""
    ids = np.stack([np.repeat([0, 1, 2, PADDING], [30, 220, 70, 16]), np.repeat([0, 1], [150, 186])])
    documents = Documents(ids)
    return Mask(causal=True, window=100, query_documents=documents, key_documents=documents)


def _banded_mask() -> Mask:
    """Each head hides two other bands of queries from each key."""
    edges = np.arange(_HEADS)[:, None, None] * 7 + np.arange(_QUERIES.stop)[:, None] // 24 + np.array([70, 95, 10, 40])
    return Mask(row_indices=RowIndices(_QUERIES.start + edges[None], False, _QUERIES.stop))


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """The largest difference over the largest value wanted; inf for a NaN, a stray infinity or another shape."""
    if got.shape != want.shape:
        return float("inf")
    finite = np.isfinite(want)
    if not (np.isfinite(got[finite]).all() and np.array_equal(got[~finite], want[~finite])):
        return float("inf")
    return float(np.abs(got[finite] - want[finite]).max() / np.abs(want[finite]).max())
