"""Which dtype a device computes in."""

from __future__ import annotations

import paddle
from paddle import Tensor

from .device import device_kind
from .interface import accumulator_dtype

HALF_DTYPES = (paddle.float16, paddle.bfloat16)


def cast(x: Tensor, dtype: paddle.dtype) -> Tensor:
    """x in `dtype`; x itself, not a copy, if it already is."""
    return x if x.dtype == dtype else x.astype(dtype)


def widen(x: Tensor) -> Tensor:
    """x in the dtype that the device computes in: half precision becomes float32 on a CPU. Differentiable."""
    return x.astype(paddle.float32) if x.dtype in HALF_DTYPES and device_kind() == "cpu" else x


def precise(x: Tensor) -> Tensor:
    """x in float32 on any device, unless it is float64."""
    return cast(x, accumulator_dtype(x))
