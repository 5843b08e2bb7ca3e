"""RMSNorm and LayerNorm over the last axis. Backward needs only the input and a number or two per token."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, _C_ops
from paddle.autograd import PyLayer

from ..compat.runtime import without_amp
from .device import HALF_DTYPES, MOST_INDEXED, Op, cast, device_kind, has_fused_op, precise
from .native import tokenwise as native


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x `[..., hidden]` over its root mean square, times weight `[hidden]`, in x's dtype."""
    if has_fused_op("fused_rms_norm_ext") and x.dtype != paddle.float64 and 0 < x.size <= MOST_INDEXED:
        return _CudaRmsNorm.apply(x, weight, eps)
    return _Norm.run(x, weight, None, eps, False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """x `[..., hidden]` at mean 0 and variance 1, times weight `[hidden]`, plus bias `[hidden]`, in x's dtype."""
    # Paddle's CPU kernel has no half precision, and its input gradient is wrong when the weight is frozen.
    has_kernel = device_kind() == "cuda" or (x.dtype not in HALF_DTYPES and not weight.stop_gradient)
    dtypes_agree = x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype)
    if has_kernel and x.size and dtypes_agree and eps < 1e-3 and not native.takes(x):  # it refuses a larger eps
        with without_amp():
            return paddle.nn.functional.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return _Norm.run(x, weight, bias, eps, True)


class _CudaRmsNorm(PyLayer):
    """Paddle's fused op. Its kernels take only bfloat16 or float32, and always write a gradient for x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        with without_amp():
            out, inverse_rms = _C_ops.fused_rms_norm_ext(*_CudaRmsNorm.operands(x, weight), eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.eps, ctx.frozen = eps, (x.stop_gradient, weight.stop_gradient)
        return cast(out, x.dtype).reshape(x.shape)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensor()
        rows, scale = _CudaRmsNorm.operands(x, weight)
        with without_amp():
            dout = cast(dout, rows.dtype).reshape(rows.shape)
            gradients = _C_ops.fused_rms_norm_ext_grad(rows, scale, inverse_rms, dout, ctx.eps)
        return tuple(
            None if frozen else cast(gradient, of.dtype).reshape(of.shape)
            for gradient, of, frozen in zip(gradients, (x, weight), ctx.frozen)
        )

    @staticmethod
    def operands(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        dtype = paddle.bfloat16 if x.dtype == weight.dtype == paddle.bfloat16 else paddle.float32
        return cast(x, dtype).reshape([-1, x.shape[-1]]), cast(weight, dtype)


class _Norm(Op):
    """Either norm, in float32 or better."""

    @staticmethod
    def value(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
        wide = precise(x)
        weight, bias = cast(weight, wide.dtype), None if bias is None else cast(bias, wide.dtype)
        if native.takes(wide):
            return cast(native.norm(wide, weight, bias, eps, centred), x.dtype)
        with without_amp():
            out = _normalised(wide, eps, centred)[0] * weight
            return cast(out if bias is None else out + bias, x.dtype)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.centred = eps, centred
        ctx.gradient_dtypes = [None if t.stop_gradient else t.dtype for t in (x, weight, bias) if t is not None]
        return _Norm.value(x, weight, bias, eps, centred)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensor()
        with without_amp():
            gradients = _gradients(precise(x), weight, precise(dout), ctx.eps, ctx.centred)
        return tuple(None if dtype is None else cast(g, dtype) for g, dtype in zip(gradients, ctx.gradient_dtypes))


def _gradients(x: Tensor, weight: Tensor, dout: Tensor, eps: float, centred: bool) -> list[Tensor]:
    """Of x, the weight and, if `centred`, the bias."""
    weight = cast(weight, x.dtype)
    if native.takes(x, dout):
        return native.norm_grad(x, weight, dout, eps, centred)
    unit, inverse_rms = _normalised(x, eps, centred)
    dunit = dout * weight
    dx = (dunit - unit * (dunit * unit).mean(-1, keepdim=True)) * inverse_rms
    if not centred:
        return [dx, _sum_over_tokens(dout * unit)]
    return [dx - dx.mean(-1, keepdim=True), _sum_over_tokens(dout * unit), _sum_over_tokens(dout)]


def _normalised(x: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor]:
    if centred:
        x = x - x.mean(-1, keepdim=True)
    inverse_rms = ((x * x).mean(-1, keepdim=True) + eps).rsqrt()
    return x * inverse_rms, inverse_rms


def _sum_over_tokens(x: Tensor) -> Tensor:
    return x.reshape([-1, x.shape[-1]]).sum(0)
