"""One comparison, and the ways between numpy and the device that all of them share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ... import kernels


class Probe(NamedTuple):
    """`measure()` gives an error, which rounding explains up to `allowed`. With an `obstacle` it cannot run here.

    One with a `report` is not a comparison: that is its text, in which `{}` stands for what `measure()` gives.
    """

    subject: str
    setting: str
    measure: Callable[[], float]
    allowed: float
    obstacle: str | None = None
    report: str | None = None


def float_dtypes() -> list[str]:
    """Those that the current device can train in, float32 first and then the better half precision."""
    return ["float32", "bfloat16", "float16"] if kernels.has_bfloat16() else ["float32", "float16"]


def computed_dtypes() -> list[str]:
    """Those of them that take ways of their own. A CPU widens float16 as it does bfloat16."""
    return float_dtypes()[: 2 if kernels.device_kind() == "cpu" else None]


def on_device(array: np.ndarray, dtype: str) -> Tensor:
    return paddle.to_tensor(array.astype(np.float32)).astype(dtype)


def on_host(tensor: Tensor) -> np.ndarray:
    return tensor.astype("float32").numpy().astype(np.float64)


def draw_leaves(shapes: Sequence[Sequence[int]], dtype: str) -> list[Tensor]:
    """Normal draws that need a gradient, the same on every rank."""
    rng = np.random.default_rng(0)
    return [on_device(rng.standard_normal(shape, np.float32), dtype).requires_grad_() for shape in shapes]


def worst_error(got: Sequence[Tensor], wanted: Sequence[np.ndarray]) -> float:
    return max(kernels.relative_error(on_host(x), want) for x, want in zip(got, wanted, strict=True))
