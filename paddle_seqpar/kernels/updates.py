"""The arithmetic of a weight's update. No autograd."""

from __future__ import annotations

from collections.abc import Mapping

import paddle
from paddle import Tensor

from ..compat import optimizers
from .device import cast, numpy_view, precise
from .native import updates as native
from .native.tokenwise import takes

_LEAST_EPSILON = 1e-12  # our C++ takes a tiny gradient's square for zero, which a smaller epsilon would not hide


def adamw_(
    weight: Tensor,
    gradient: Tensor,
    factor: float,
    state: Mapping[str, Tensor],
    rate: float,
    betas: tuple[float, float],
    epsilon: float,
    decay: float,
) -> None:
    """One step in place, for the gradient times `factor`. It may overwrite the gradient. `state` has Paddle's names."""
    moments = [state["moment1"], state["moment2"]]
    if epsilon < _LEAST_EPSILON or not _writes_natively(weight, gradient, *moments):
        scaled = gradient if factor == 1 else gradient.scale_(factor)
        return optimizers.adamw_(weight, scaled, state, rate, betas, epsilon, decay)
    powers = [numpy_view(state[f"beta{n}_pow_acc"]) for n in (1, 2)]
    native.adamw_(weight, moments, gradient, factor, rate, *betas, *(x.item() for x in powers), epsilon, decay)
    for power, beta in zip(powers, betas):
        power *= power.dtype.type(beta)


def following(weight: Tensor, master: Tensor, in_place: bool) -> Tensor:
    """The master weight, but for the elements that someone has loaded or set since it was rounded into `weight`.

    With `in_place`, it may be written over `master`.
    """
    if weight.dtype == paddle.bfloat16 and _writes_natively(master):
        native.follow_(master := master if in_place else master.clone(), weight)
        return master
    now = precise(weight)
    return paddle.where(precise(cast(master, weight.dtype)) == now, master, now)


def _writes_natively(*tensors: Tensor) -> bool:
    return takes(*tensors) and all(x.is_contiguous() for x in tensors)
