"""The arithmetic of rotary embedding. Its backward is the opposite rotation, so it keeps only the angles."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, _C_ops

from ..compat.runtime import without_amp
from .device import MOST_INDEXED, Op, cast, has_fused_op, precise, widen
from .native import tokenwise as native


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn the first r elements of each head of x `[batch, tokens, heads, dim]`, pair by pair.

    cos and sin are float32 `[batch or 1, tokens, r / 2]` and get no gradient. Pair i is elements 2i and 2i + 1 if
    `interleaved`, and elements i and i + r / 2 if not.
    """
    return _Rotate.run(x, cos.detach(), sin.detach(), interleaved)


class _Rotate(Op):
    @staticmethod
    def value(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        wide = widen(x)
        if native.takes(wide, cos, sin):
            return cast(native.rotate(wide, cos, sin, interleaved), x.dtype)
        is_whole = 2 * cos.shape[-1] == x.shape[-1]
        with without_amp():
            if is_whole and 0 < x.size <= MOST_INDEXED and has_fused_op("fused_rotary_position_embedding"):
                return _rotated_on_cuda(x, cos, sin, interleaved)
            return cast(_rotated_by_plain_ops(wide, cos, sin, interleaved), x.dtype)

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _Rotate.value(x, cos, sin, interleaved)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensor()
        with without_amp():
            return _Rotate.value(dout, cos, -sin, ctx.interleaved), None, None


def _rotated_on_cuda(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The fused op wants one table for the whole batch, with an entry per element, in the dtype of its input."""
    wide = precise(x)
    if cos.shape[0] > 1:
        wide = wide.reshape([1, -1, *x.shape[2:]])
    cos, sin = (
        paddle.stack([cast(table, wide.dtype)] * 2, axis=3 if interleaved else 2).reshape([1, -1, 1, x.shape[-1]])
        for table in (cos, sin)
    )
    out = _C_ops.fused_rotary_position_embedding(wide, None, None, sin, cos, None, interleaved, False, 10000.0)[0]
    return cast(out, x.dtype).reshape(x.shape)


def _rotated_by_plain_ops(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    wide, pairs = precise(x), cos.shape[-1]
    cos, sin = (cast(table, wide.dtype).unsqueeze(2) for table in (cos, sin))
    if interleaved:
        first, second = wide[..., 0 : 2 * pairs : 2], wide[..., 1 : 2 * pairs : 2]
    else:
        first, second = wide[..., :pairs], wide[..., pairs : 2 * pairs]
    parts = [first * cos - second * sin, second * cos + first * sin]
    if interleaved:
        parts = [paddle.stack(parts, axis=-1).flatten(-2)]
    if 2 * pairs < x.shape[-1]:
        parts.append(wide[..., 2 * pairs :])
    return cast(parts[0] if len(parts) == 1 else paddle.concat(parts, axis=-1), x.dtype)
