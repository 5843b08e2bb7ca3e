"""The two passes that cross entropy makes over a chunk of logits. No autograd."""

from __future__ import annotations

import paddle
from paddle import Tensor, _C_ops

from ..compat.runtime import without_amp
from .device import accumulator_dtype, cast, precise, widen
from .interface import finite_shift
from .native import tokenwise as native


def row_logsumexp(logits: Tensor, valid_columns: int) -> Tensor:
    """The log-sum-exp of the first `valid_columns` of logits `[n, v]`, as float32 `[n]`; -inf if there are none."""
    rows, columns = logits.shape
    if valid_columns <= 0 or not rows:
        return paddle.full([rows], float("-inf"), accumulator_dtype(logits))
    with without_amp():
        logits = widen(logits)
        if native.takes(logits):
            return native.row_logsumexp(logits, valid_columns)
        valid = precise(logits if valid_columns >= columns else logits[:, :valid_columns])
        largest = valid.max(-1)
        return (valid - finite_shift(largest).unsqueeze(-1)).exp_().sum(-1).log() + largest


def softmax_grad(logits: Tensor, valid_columns: int, lse: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """`(softmax - onehot) * weights`, in the shape `[n, v]` and dtype of `logits`, which it may overwrite.

    lse and weights are `[n]`, and labels int64 `[n]`. A label outside 0..v has no column here. Columns from
    `valid_columns` on get zeros.
    """
    rows, columns = logits.shape
    if valid_columns <= 0 or not rows:
        return paddle.zeros_like(logits)
    with without_amp():
        grad = precise(logits.detach().contiguous())
        if native.takes(grad, lse, weights):
            return cast(native.softmax_grad(grad, valid_columns, lse, labels, weights), logits.dtype)
        grad.subtract_(cast(lse, grad.dtype).unsqueeze(-1)).exp_()
        if valid_columns < columns:
            grad[:, valid_columns:] = 0
        column = labels.clip(0, columns - 1).unsqueeze(-1)
        onehot = (column == labels.unsqueeze(-1)).astype(grad.dtype)
        # The op itself, because its Python wrapper reads the indices on the host.
        _C_ops.put_along_axis_(grad, column, -onehot, 1, "add", True)
        return cast(grad.multiply_(cast(weights, grad.dtype).unsqueeze(-1)), logits.dtype)
