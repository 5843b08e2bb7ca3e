"""Matrix products for use inside PyLayers: any float dtypes on any device, and no autograd."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from ..compat.runtime import without_amp
from . import onednn
from .copies import packed
from .device import (
    HALF_DTYPES,
    cast,
    device_kind,
    has_fused_op,
    host_empty,
    host_floats,
    multiplies_bfloat16,
    numpy_view,
    widen,
)
from .native import products as native


def operand(x: Tensor, weight: Tensor) -> Tensor:
    """x in the dtype in which this device multiplies by the weight. Convert once what goes into several products."""
    if weight.dtype == paddle.bfloat16 and x.dtype in (weight.dtype, paddle.float32) and multiplies_bfloat16():
        return cast(x, weight.dtype)
    return widen(x)


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """`product`, in a's dtype."""
    return cast(product(a, b, transpose_a, transpose_b), a.dtype)


def product(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """a `[..., k]` (or `[k, m]`, transposed) times b `[k, n]` (or `[n, k]`). A CPU gives float32 for half precision."""
    if not (shape := _shape_outside_paddle(a, b, transpose_a, transpose_b)):
        return paddle.matmul(*map(widen, _operands(a, b)), transpose_a, transpose_b)
    _multiply_on_host(a, b, (transpose_a, transpose_b), out := host_empty(shape), adds=False)
    return out


def add_matmul(total: Tensor, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> None:
    """Add the product of a and b into the float32 `total`."""
    if not a.size:
        return
    in_place = total.dtype == paddle.float32 and total.is_contiguous()
    if in_place and _shape_outside_paddle(a, b, transpose_a, transpose_b) == list(total.shape):
        return _multiply_on_host(a, b, (transpose_a, transpose_b), total, adds=True)
    a, b = _operands(a, b)
    with without_amp():
        if (
            in_place
            and (transpose_a, transpose_b) == (True, False)
            and list(total.shape) == [*a.shape[1:], b.shape[1]]
            and a.dtype in HALF_DTYPES
            and has_fused_op("fused_linear_param_grad_add")
        ):
            result = _C_ops.fused_linear_param_grad_add(a, b, total, None, True, False)[0]
            if result.data_ptr() != total.data_ptr():
                paddle.assign(result, total)
        else:
            total.add_(cast(product(a, b, transpose_a, transpose_b), total.dtype))


def fused_linear_supported() -> bool:
    """Whether this device adds a linear layer's bias inside its matmul."""
    return has_fused_op("fused_gemm_epilogue")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, fused: bool = False) -> Tensor:
    """x `[..., in]` times weight `[in, out]` plus bias `[out]`, in x's dtype; in one op if `fused` and supported."""
    if bias is None:
        return matmul(x, weight)
    if fused and fused_linear_supported() and x.size and x.dtype == weight.dtype == bias.dtype:
        return cast(_C_ops.fused_gemm_epilogue(x, weight, bias, False, False, "none")[0], x.dtype)
    out = product(x, weight)
    return cast(out + cast(bias, out.dtype), x.dtype)


def _operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one dtype. If b, the weight, is bfloat16, then so is a where that is faster."""
    a = operand(a, b)
    if a.dtype == b.dtype and (a.dtype not in HALF_DTYPES or device_kind() != "cpu" or operand(b, b) is b):
        return a, b
    dtype = paddle.float64 if paddle.float64 in (a.dtype, b.dtype) else paddle.float32
    return cast(a, dtype), cast(b, dtype)


def _shape_outside_paddle(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> list[int] | None:
    """The product's shape, if it is ours to compute: Paddle's MKL takes AMD processors for old ones.

    Shapes that do not fit are left to Paddle, for its error.
    """
    left, right = a.shape, b.shape
    if len(right) != 2 or len(left) < 2 or (transpose_a and len(left) > 2) or 0 in left or 0 in right:
        return None
    differentiated = paddle.is_grad_enabled() and not (a.stop_gradient and b.stop_gradient)
    if differentiated or left[0 if transpose_a else -1] != right[int(transpose_b)] or not host_floats(a, b):
        return None
    return [*(left[1:] if transpose_a else left[:-1]), right[0 if transpose_b else 1]]


def _multiply_on_host(a: Tensor, b: Tensor, flips: tuple[bool, bool], out: Tensor, adds: bool) -> None:
    *rows, columns = out.shape
    sizes = math.prod(rows), columns, b.shape[int(flips[1])]
    if native.is_fastest(sizes[0]):
        return native.gemm(packed(a), packed(b), sizes, flips, out, adds)
    a, b = _operands(a, b)
    if onednn.available():
        return onednn.gemm(packed(a), packed(b), sizes, flips, out, adds)
    # numpy's BLAS stands in where Paddle's build has no oneDNN.
    left, right = (numpy_view(x).T if flip else numpy_view(x) for x, flip in zip((a, b), flips))
    left, result = left.reshape(-1, sizes[2]), numpy_view(out).reshape(-1, columns)
    with np.errstate(all="ignore"):  # an overflow shows in the result, as it does with Paddle
        np.add(result, left @ right, out=result) if adds else np.matmul(left, right, out=result)
