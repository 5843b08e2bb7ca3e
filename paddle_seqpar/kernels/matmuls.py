"""Matrix products for use inside PyLayers: any float dtypes on any device, and no autograd."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from ..compat.runtime import without_amp
from .device import HALF_DTYPES, cast, fast_paths_apply, has_cuda_op, numpy_view, widen


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """a `[..., k]` (or `[k, m]`, transposed) times b `[k, n]` (or `[n, k]`, transposed), in a's dtype."""
    return cast(_product(a, b, transpose_a, transpose_b), a.dtype)


def fused_linear_supported() -> bool:
    """Whether this device adds a linear layer's bias inside its matmul."""
    return has_cuda_op("fused_gemm_epilogue")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, fused: bool = False) -> Tensor:
    """x `[..., in]` times weight `[in, out]` plus bias `[out]`, in x's dtype; in one op if `fused` and supported."""
    if bias is None:
        return matmul(x, weight)
    if fused and x.size and x.dtype == weight.dtype == bias.dtype and fused_linear_supported():
        return cast(_C_ops.fused_gemm_epilogue(x, weight, bias, False, False, "none")[0], x.dtype)
    product = _product(x, weight)
    return cast(product + cast(bias, product.dtype), x.dtype)


def add_matmul(total: Tensor, a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> None:
    """Add the product of a and b into the float32 `total`."""
    if not a.size:
        return
    with without_amp():
        fits_fused_op = transpose_a and not transpose_b and a.dtype == b.dtype and a.dtype in HALF_DTYPES
        if fits_fused_op and total.dtype == paddle.float32 and has_cuda_op("fused_linear_param_grad_add"):
            result = _C_ops.fused_linear_param_grad_add(a, b, total, None, True, False)[0]
            if result.data_ptr() != total.data_ptr():
                paddle.assign(result, total)
        else:
            total.add_(cast(_product(a, b, transpose_a, transpose_b), total.dtype))


def _product(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    """The product in the dtype that it was computed in."""
    a, b = widen(a), widen(b)
    if a.dtype != b.dtype:
        dtype = paddle.float64 if paddle.float64 in (a.dtype, b.dtype) else paddle.float32
        a, b = cast(a, dtype), cast(b, dtype)
    if _blas_takes(a, b, transpose_a):
        return _blas_product(a, b, transpose_a, transpose_b)
    return paddle.matmul(a, b, transpose_a, transpose_b)


def _blas_takes(a: Tensor, b: Tensor, transpose_a: bool) -> bool:
    """Whether `_blas_product` can stand in for `paddle.matmul`."""
    differentiated = paddle.is_grad_enabled() and not (a.stop_gradient and b.stop_gradient)
    plain_shapes = b.ndim == 2 and (a.ndim == 2 or not transpose_a)
    return plain_shapes and not differentiated and fast_paths_apply(a, b)


def _blas_product(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    """a `[..., k]` (or `[k, m]`) times b `[k, n]` (or `[n, k]`) by numpy, on the tensors' own memory.

    The MKL in Paddle's wheel takes AMD processors for old ones, and runs at under a third of this speed on them.
    """
    left, right = numpy_view(a).T if transpose_a else numpy_view(a), numpy_view(b).T if transpose_b else numpy_view(b)
    product = paddle.empty([*left.shape[:-1], right.shape[1]], paddle.float32)
    with np.errstate(all="ignore"):  # an overflow shows in the result, as it does with Paddle
        np.matmul(left.reshape(-1, left.shape[-1]), right, out=numpy_view(product).reshape(-1, right.shape[1]))
    return product
