"""Moving a sequence between whole and split over the model-parallel group, with and without autograd.

Shapes are written for the default `axis=0`: s is the sequence length and n the group's size.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from .. import distributed
from ..distributed import Group
from ..distributed.collectives import shard_length
from ..kernels import cast, widen


def scatter(input: Tensor, axis: int = 0, group: Group | None = None) -> Tensor:
    """`[s, ...]` -> this rank's `[s / n, ...]`, as a copy that does not keep the whole alive."""
    group = distributed.mp_group(group)
    length = shard_length(input, group, axis)
    if group.nranks == 1:
        return input
    return paddle.slice(input, [axis % input.ndim], [group.rank * length], [(group.rank + 1) * length]).clone()


def all_gather(input: Tensor, axis: int = 0, group: Group | None = None) -> Tensor:
    """`[s / n, ...]` -> `[s, ...]` on every rank. Not differentiable."""
    return distributed.all_gather(input, distributed.mp_group(group), axis)


def reduce_scatter(input: Tensor, axis: int = 0, group: Group | None = None) -> Tensor:
    """`[s, ...]` -> this rank's `[s / n, ...]` of the sum over ranks. Not differentiable."""
    return distributed.reduce_scatter(input, distributed.mp_group(group), axis)


class _Move(PyLayer):
    """One move in forward, and another in backward."""

    moves: ClassVar[tuple[Callable[..., Tensor], Callable[..., Tensor]]]

    @classmethod
    def apply(cls, input: Tensor, axis: int = 0, group: Group | None = None) -> Tensor:
        group = distributed.mp_group(group)
        return input if group.nranks == 1 else super().apply(input, axis, group)

    @classmethod
    def forward(cls, ctx: Any, input: Tensor, axis: int = 0, group: Group | None = None) -> Tensor:
        ctx.axis, ctx.group, ctx.move_back = axis, group, cls.moves[1]
        return cls.moves[0](input, axis, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.move_back(grad, ctx.axis, ctx.group)


class ScatterOp(_Move):
    """`[s, ...]`, equal on all ranks -> `[s / n, ...]`. Backward gathers."""

    moves = (scatter, all_gather)


class GatherOp(_Move):
    """`[s / n, ...]` -> `[s, ...]`, for work that every rank repeats. Backward takes this rank's part."""

    moves = (all_gather, scatter)


class AllGatherOp(_Move):
    """`[s / n, ...]` -> `[s, ...]`, for work that the ranks share out. Backward sums and scatters."""

    moves = (all_gather, reduce_scatter)


class ReduceScatterOp(_Move):
    """Partial sums `[s, ...]` -> `[s / n, ...]` of their total. Backward gathers."""

    moves = (reduce_scatter, all_gather)


class MPScale(PyLayer):
    """`x / mp_degree`, with the gradient passed through unscaled: for a term that every rank adds before a sum.

    That gradient is already whole, so `x` must not also be marked as sequence-parallel.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, mp_degree: int) -> Tensor:
        return cast(widen(x) / mp_degree, x.dtype)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Tensor:
        return dout
