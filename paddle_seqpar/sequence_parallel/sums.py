"""Differentiable sums over ranks, and the PyLayer that they share with every other exchange."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from .. import distributed
from ..distributed import Group
from ..kernels import cast
from .pieces import view


class Move(PyLayer):
    """`Move.apply(x, forward, backward)`: a linear map, given as itself and its adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Tensor:
        ctx.backward_move = backward
        return view(forward(x.detach()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.backward_move(grad)


def sum_over_ranks(share: Tensor, *groups: Group) -> Tensor:
    """The sum of every rank's share, with the gradient of this rank's own: fleet adds the ranks' gradients."""

    def total(x: Tensor) -> Tensor:
        x = x.clone()
        for group in groups:
            distributed.all_reduce(x, group)
        return x

    return Move.apply(share, total, lambda grad: grad)


def mean_over_ranks(total: Tensor, count: Tensor, *groups: Group) -> Tensor:
    """All ranks' totals over all ranks' counts, never a mean of means; 0 if nothing counts."""
    sums = sum_over_ranks(paddle.stack([total, cast(count, total.dtype)]), *groups)
    count = sums[1].detach()
    return sums[0] / paddle.where(count == 0, paddle.ones_like(count), count)
