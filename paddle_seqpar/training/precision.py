"""What half precision needs in training: float32 gradients, and a loss scale for float16."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import paddle
from paddle import Tensor

from ..kernels.precision import HALF_DTYPES

GROWTH_INTERVAL = 1000
MAX_LOSS_SCALE = 2.0**40


@dataclass
class LossScale:
    """Halves after an overflow, and doubles after `GROWTH_INTERVAL` steps without one."""

    value: float
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value = max(self.value / 2, min(self.value, 1.0))
        elif self.good_steps >= GROWTH_INTERVAL:
            self.value, self.good_steps = min(self.value * 2, MAX_LOSS_SCALE), 0


def keep_main_grad(parameter: Tensor) -> None:
    """Makes a half-precision parameter add its gradients up in float32, in `main_grad`.

    Fleet's MixPrecisionLayer does this with an addition of mixed dtypes, which a CPU does not have.
    """
    if parameter.dtype not in HALF_DTYPES or hasattr(parameter, "main_grad"):
        return
    parameter.main_grad = None
    reference = weakref.ref(parameter)  # the collector cannot see a cycle through a hook

    @paddle.no_grad()
    def move_gradient() -> None:
        owner = reference()
        if owner is None or owner.grad is None:
            return
        gradient = owner.grad.astype(paddle.float32)
        owner.main_grad = gradient if owner.main_grad is None else owner.main_grad.add_(gradient)
        owner.clear_gradient(False)

    parameter._register_backward_hook(move_gradient)


def gradient_of(parameter: Tensor) -> Tensor:
    """The parameter's gradient so far, in at least float32; zeros if it got none."""
    gradient = parameter.main_grad if hasattr(parameter, "main_grad") else parameter.grad
    if gradient is None:
        return paddle.zeros(parameter.shape, paddle.float32 if parameter.dtype in HALF_DTYPES else parameter.dtype)
    return gradient.contiguous()


def set_gradient(parameter: Tensor, gradient: Tensor) -> None:
    if hasattr(parameter, "main_grad"):
        parameter.main_grad = gradient
    else:
        parameter._copy_gradient_from(gradient)


def drop_gradient(parameter: Tensor) -> None:
    if hasattr(parameter, "main_grad"):
        parameter.main_grad = None
    if parameter.grad is not None:
        parameter.clear_gradient(False)
