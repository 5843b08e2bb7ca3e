"""When a CPU op may leave Paddle for faster code, and the matrix product that does."""

from __future__ import annotations

import os
from types import SimpleNamespace

import numpy as np
import paddle
from paddle import Tensor

from .device import device_kind

KERNEL_VARIABLE = "PADDLE_SEQPAR_KERNEL"


def fast_paths_apply(*tensors: Tensor | None) -> bool:
    """Whether these are float32 CPU tensors with elements, and the portable kernel has not been asked for."""
    if device_kind() != "cpu" or os.environ.get(KERNEL_VARIABLE, "").strip().lower() == "portable":
        return False
    return all(x is None or (x.dtype == paddle.float32 and x.size > 0 and x.place.is_cpu_place()) for x in tensors)


def blas_takes(a: Tensor, b: Tensor, transpose_a: bool) -> bool:
    """Whether `blas_product` can stand in for `paddle.matmul`."""
    differentiated = paddle.is_grad_enabled() and not (a.stop_gradient and b.stop_gradient)
    plain_shapes = b.ndim == 2 and (a.ndim == 2 or not transpose_a)
    return plain_shapes and not differentiated and fast_paths_apply(a, b)


def blas_product(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    """a `[..., k]` (or `[k, m]`) times b `[k, n]` (or `[n, k]`) by numpy, on the tensors' own memory.

    The MKL in Paddle's wheel takes AMD processors for old ones, and runs at under a third of this speed on them.
    """
    left, right = numpy_view(a).T if transpose_a else numpy_view(a), numpy_view(b).T if transpose_b else numpy_view(b)
    product = paddle.empty([*left.shape[:-1], right.shape[1]], paddle.float32)
    with np.errstate(all="ignore"):  # an overflow shows in the result, as it does with Paddle
        np.matmul(left.reshape(-1, left.shape[-1]), right, out=numpy_view(product).reshape(-1, right.shape[1]))
    return product


def numpy_view(x: Tensor) -> np.ndarray:
    """x without a copy: as float32, or else as opaque elements that can only be moved.

    DLPack would give a read-only array, and refuses tensors that have a gradient.
    """
    width = x.element_size()
    interface = {
        "version": 3,
        "typestr": np.dtype(np.float32).str if x.dtype == paddle.float32 else f"|V{width}",
        "data": (x.data_ptr(), False),
        "shape": tuple(x.shape),
        "strides": tuple(width * stride for stride in x.get_strides()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x))
