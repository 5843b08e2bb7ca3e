"""Moving a sequence between whole and split over the model-parallel group, and differentiable sums over ranks.

Shapes are written for the default `axis=0`: s is the sequence length and n the group's size.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from .. import distributed
from ..compat.tensors import view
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


class _SequenceOp(PyLayer):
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


class ScatterOp(_SequenceOp):
    """`[s, ...]`, equal on all ranks -> `[s / n, ...]`. Backward gathers."""

    moves = (scatter, all_gather)


class GatherOp(_SequenceOp):
    """`[s / n, ...]` -> `[s, ...]`, for work that every rank repeats. Backward takes this rank's part."""

    moves = (all_gather, scatter)


class AllGatherOp(_SequenceOp):
    """`[s / n, ...]` -> `[s, ...]`, for work that the ranks share out. Backward sums and scatters."""

    moves = (all_gather, reduce_scatter)


class ReduceScatterOp(_SequenceOp):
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


class Move(PyLayer):
    """`Move.apply(x, forward, backward)`: a linear map, given as itself and its adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Tensor:
        ctx.backward_move = backward
        return view(forward(x.detach()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.backward_move(grad)


def sum_over_ranks(share: Tensor, *groups: Group, noted: bool = True) -> Tensor:
    """The sum of every rank's share, with the gradient of this rank's own: fleet adds the ranks' gradients.

    `noted=False` keeps it from `noting_sums`, for a caller that gives each rank its share of the result again.
    """

    def total(x: Tensor) -> Tensor:
        x = x.clone()
        for group in groups:
            distributed.all_reduce(x, group)
        return x

    _summed_over.get([]).extend(groups if noted else ())
    return Move.apply(share, total, lambda grad: grad)


def mean_over_ranks(total: Tensor, count: Tensor, *groups: Group) -> Tensor:
    """All ranks' totals over all ranks' counts, never a mean of means; 0 if nothing counts."""
    sums = sum_over_ranks(paddle.stack([total, cast(count, total.dtype)]), *groups)
    count = sums[1].detach()
    return sums[0] / paddle.where(count == 0, paddle.ones_like(count), count)


@contextmanager
def noting_sums() -> Iterator[list[Group]]:
    """Lists the groups over which `sum_over_ranks` runs meanwhile: a loss made from such a sum is no rank's share."""
    groups: list[Group] = []
    token = _summed_over.set(groups)
    try:
        yield groups
    finally:
        _summed_over.reset(token)


_summed_over: ContextVar[list[Group]] = ContextVar("summed_over")
