"""Users give ids, masks and labels as tensors, arrays or lists."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..errors import UsageError
from ..kernels import upload


def on_host(value: Any, argument: str = "the value") -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.astype("float32") if value.dtype == paddle.bfloat16 else value).numpy()  # else it shows as uint16
    try:
        array = np.asarray(value)
    except ValueError:
        raise UsageError(f"{argument} has rows of different lengths; pad them to one length") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{argument} must be a tensor, an array or lists of numbers, got {type(value).__name__}")
    return array


def on_device(value: Any, argument: str) -> Tensor:
    """A tensor as it is. Floats in lists get Paddle's default dtype."""
    if isinstance(value, Tensor):
        return value
    array = on_host(value, argument)
    is_listed_floats = array.dtype.kind == "f" and not isinstance(value, np.ndarray)
    return upload(array).astype(paddle.get_default_dtype()) if is_listed_floats else upload(array)


def host_tensor(ids: np.ndarray) -> Tensor:
    """The schedule is made on the host, which would otherwise wait for the device in every layer."""
    return paddle.to_tensor(ids, place=paddle.CPUPlace())
