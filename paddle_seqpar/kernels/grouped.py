"""Rows that are sorted by expert, and their products with a stack of matrices. No autograd."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from ..compat.tensors import view_rows
from ..schedule.masks import Span
from ..schedule.order import end_to_end
from .copies import concat, packed
from .device import (
    MOST_INDEXED,
    accumulator_dtype,
    cast,
    fast_paths_apply,
    has_fused_op,
    host_empty,
    host_floats,
    numpy_view,
    upload,
    widen,
)
from .matmuls import add_matmul, operand, product
from .native import products as native


class Routes:
    """A row for each token and each of its experts, sorted by expert. `choices` is `[tokens, top_k]`, on the host."""

    def __init__(self, choices: np.ndarray, experts: int) -> None:
        order = np.argsort(choices.ravel(), kind="stable")
        rows = np.empty_like(order)
        rows[order] = np.arange(order.size)
        (self.count, self.top_k), chosen = choices.shape, choices.ravel()[order]
        self.sizes, tokens = np.bincount(chosen, minlength=experts).tolist(), order // self.top_k
        # Each row's token, expert and place in a flat `[tokens, experts]`; and the rows of each token in turn.
        columns = np.stack([tokens, chosen, tokens * experts + chosen, rows])
        self.tokens, self.experts, self.pairs, self._rows = upload(columns).unbind()
        self._spread: tuple[Tensor, Tensor] | None = None

    @cached_property
    def groups(self) -> dict[int, Span]:
        """The rows of each expert that has any."""
        return {expert: span for expert, span in enumerate(end_to_end(self.sizes)) if span.size}

    def spread(self, x: Tensor) -> Tensor:
        """`[tokens, width]` -> `[rows, width]`. The latest is kept for the next product, until `forget`."""
        if self._spread is None or self._spread[0].data_ptr() != x.data_ptr():
            self._spread = None
            self._spread = x, paddle.gather(x, self.tokens)
        return self._spread[1]

    def forget(self) -> None:
        self._spread = None

    def by_expert(self, x: Tensor, spreads: bool) -> Iterator[Tensor]:
        """x's rows for each of the `groups`. A CPU copies one group at a time, so that it stays in the cache."""
        if spreads and fast_paths_apply():
            return (paddle.gather(x, view_rows(self.tokens, *span)) for span in self.groups.values())
        rows = self.spread(x) if spreads else x
        return (view_rows(rows, *span) for span in self.groups.values())

    def tokens_if(self, spreads: bool, collects: bool) -> tuple[Tensor | None, Tensor | None]:
        return self.tokens if spreads else None, self.tokens if collects else None

    def collect(self, rows: Tensor) -> Tensor:
        """`[rows, width]` -> `[tokens, width]`: the sum of each token's rows, always in the same order."""
        return paddle.gather(rows, self._rows).reshape([self.count, self.top_k, -1]).sum(1)

    def collect_groups(self, groups: Iterable[Tensor], width: int) -> Tensor:
        """The same on a CPU, from a float32 tensor for each of the `groups`, which it overwrites."""
        total = paddle.zeros([self.count, width], paddle.float32)
        sums, tokens = numpy_view(total), self.tokens.numpy()
        for span, rows in zip(self.groups.values(), groups):
            rows.add_(paddle.gather(total, view_rows(self.tokens, *span)))
            sums[tokens[slice(*span)]] = numpy_view(rows)
        return total


def grouped_product(
    x: Tensor, stack: Tensor, routes: Routes, spreads: bool, collects: bool, transposed: bool = False
) -> Tensor:
    """Each row of x `[rows, in]` times its expert's matrix in `[experts, in, out]`, or `[experts, out, in]`.

    If it `spreads`, x is `[tokens, in]`. If it `collects`, the result is each token's sum, `[tokens, out]`.
    """
    dtype, x, stack, width = x.dtype, packed(x), packed(stack), stack.shape[1 if transposed else 2]
    if _is_native(x, stack):
        out = paddle.zeros([routes.count, width], "float32") if collects else host_empty([sum(routes.sizes), width])
        native.multiply_by_expert((x, out), routes.tokens_if(spreads, collects), stack, routes.sizes, transposed)
        return cast(out, dtype)
    x = operand(x, stack)
    if _has_grouped_op(x, stack, stack, routes):
        rows = _C_ops.batched_gemm(routes.spread(x) if spreads else x, stack, routes.sizes, False, transposed)
    else:
        groups = zip(routes.groups, routes.by_expert(x, spreads))
        products = (product(own, _matrix(stack, expert), False, transposed) for expert, own in groups)
        if collects and fast_paths_apply() and x.dtype != paddle.float64:
            return cast(routes.collect_groups(products, width), dtype)
        rows = concat(list(products), 0)
    return cast(routes.collect(rows) if collects else rows, dtype)


def add_grouped_outer(total: Tensor, x: Tensor, dy: Tensor, routes: Routes, spreads: bool, collects: bool) -> None:
    """Add the gradient of `grouped_product`'s stack to the float32 `total`."""
    x, dy = packed(x), packed(dy)
    if _is_native(x, dy, total):
        native.multiply_by_expert((x, dy), routes.tokens_if(spreads, collects), total, routes.sizes, outer=True)
        return
    if not _has_grouped_op(x, dy, total, routes):
        for expert, *own in zip(routes.groups, routes.by_expert(x, spreads), routes.by_expert(dy, collects)):
            add_matmul(_matrix(total, expert), own[0], own[1], transpose_a=True)
        return
    x, dy = routes.spread(x) if spreads else x, routes.spread(dy) if collects else dy
    products = _C_ops.batched_gemm(x, dy, routes.sizes, True, False)
    for expert in set(range(len(routes.sizes))) - routes.groups.keys():  # the op does not promise to write these
        _matrix(products, expert).zero_()
    total.add_(cast(products, total.dtype))


def scale_rows(x: Tensor, factors: Tensor) -> Tensor:
    """x `[rows, width]` times float32 factors `[rows]`, in x's dtype."""
    if not fast_paths_apply(x, factors):
        return cast(widen(x) * cast(factors, widen(x).dtype).unsqueeze(1), x.dtype)
    out = paddle.empty(x.shape, x.dtype)
    with np.errstate(all="ignore"):
        np.multiply(numpy_view(x), numpy_view(factors)[:, None], out=numpy_view(out))
    return out


def row_products(a: Tensor, b: Tensor) -> Tensor:
    """The float32 dot product `[rows]` of each row of a with that of b."""
    if not fast_paths_apply(a, b):
        return (widen(a) * widen(b)).sum(1, dtype=accumulator_dtype(a))
    return paddle.to_tensor(np.einsum("rw,rw->r", numpy_view(a), numpy_view(b)))


def _is_native(*tensors: Tensor) -> bool:
    return host_floats(*tensors) and all(x.size for x in tensors) and native.is_fastest_by_expert()


def _has_grouped_op(a: Tensor, b: Tensor, stack: Tensor, routes: Routes) -> bool:
    fits = max(stack.size, routes.count * routes.top_k * max(stack.shape[1:])) <= MOST_INDEXED
    return a.dtype == b.dtype == paddle.bfloat16 and fits and has_fused_op("batched_gemm")


def _matrix(stack: Tensor, expert: int) -> Tensor:
    return view_rows(stack, expert, expert + 1).reshape(stack.shape[1:])
