"""RMSNorm and LayerNorm over the last axis. Backward needs only the input and a number or two per token."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.autograd import PyLayer

from .device import device_kind, has_cuda_op
from .precision import HALF_DTYPES, cast, precise, without_amp


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x `[..., hidden]` over its root mean square, times weight `[hidden]`, in x's dtype."""
    if x.dtype == weight.dtype != paddle.float64 and x.size and has_cuda_op("fused_rms_norm_ext"):
        with without_amp():
            return _C_ops.fused_rms_norm_ext(x.reshape([-1, x.shape[-1]]), weight, eps)[0].reshape(x.shape)
    return _Norm.apply(x, weight, None, eps, False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """x `[..., hidden]` at mean 0 and variance 1, times weight `[hidden]`, plus bias `[hidden]`, in x's dtype."""
    # Paddle's CPU kernel has no half precision, and its input gradient is wrong when the weight is frozen.
    has_kernel = device_kind() == "cuda" or (x.dtype not in HALF_DTYPES and not weight.stop_gradient)
    if has_kernel and x.size and x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype):
        with without_amp():
            return paddle.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return _Norm.apply(x, weight, bias, eps, True)


class _Norm(PyLayer):
    """Either norm from plain ops, in float32 or better."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.centred = eps, centred
        ctx.gradient_dtypes = [None if t.stop_gradient else t.dtype for t in (x, weight, bias) if t is not None]
        with without_amp():
            out, _ = _normalised(x, eps, centred)
            out = out * cast(weight, out.dtype)
            return cast(out if bias is None else out + cast(bias, out.dtype), x.dtype)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensor()
        with without_amp():
            unit, inverse_rms = _normalised(x, ctx.eps, ctx.centred)
            dout = precise(dout)
            dunit = dout * cast(weight, dout.dtype)
            dx = (dunit - unit * (dunit * unit).mean(-1, keepdim=True)) * inverse_rms
            if ctx.centred:
                dx = dx - dx.mean(-1, keepdim=True)
            gradients = [dx, _sum_over_tokens(dout * unit)]
            if len(ctx.gradient_dtypes) == 3:
                gradients.append(_sum_over_tokens(dout))
        return tuple(None if dtype is None else cast(g, dtype) for g, dtype in zip(gradients, ctx.gradient_dtypes))


def _normalised(x: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    x = precise(x)
    if centred:
        x = x - x.mean(-1, keepdim=True)
    inverse_rms = ((x * x).mean(-1, keepdim=True) + eps).rsqrt()
    return x * inverse_rms, inverse_rms


def _sum_over_tokens(x: Tensor) -> Tensor:
    return x.reshape([-1, x.shape[-1]]).sum(0)
