"""One set of collectives for every back end. None is differentiable, and at degree 1 each hands back its input."""

import math
from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from ..errors import UsageError
from ..kernels import packed
from .gloo import GlooTransport
from .mesh import Group
from .nccl import NcclTransport
from .transport import REDUCE_OPS, Pending, Transport


def transport_for(group: Group) -> Transport:
    return GlooTransport(group) if group.backend == "GLOO" else NcclTransport(group)


def start_all_gather(x: Tensor, group: Group, axis: int = 0) -> Pending[Tensor]:
    """[..., n, ...] on every rank -> [..., ranks * n, ...], in rank order along `axis`."""
    if group.nranks == 1:
        return Pending.done(x)
    before, length, after = _around(x, axis)
    shape = [*before, group.nranks * length, *after]
    if math.prod(shape) == 0:
        return Pending.done(paddle.empty(shape, x.dtype))

    def arrange(flat: Tensor) -> Tensor:
        if math.prod(before) > 1:
            flat = flat.reshape([group.nranks, math.prod(before), -1]).transpose([1, 0, 2]).contiguous()
        return flat.reshape(shape)

    return transport_for(group).all_gather(_flat(x)).then(arrange)


def start_reduce_scatter(x: Tensor, group: Group, axis: int = 0) -> Pending[Tensor]:
    """[..., ranks * n, ...] on every rank -> this rank's [..., n, ...] of their sum."""
    if group.nranks == 1:
        return Pending.done(x)
    before, _, after = _around(x, axis)
    shape = [*before, shard_length(x, group, axis), *after]
    if math.prod(shape) == 0:
        return Pending.done(paddle.empty(shape, x.dtype))
    parts = _flat(x).reshape([math.prod(before), group.nranks, -1]).transpose([1, 0, 2])
    return transport_for(group).reduce_scatter(parts).then(lambda total: total.reshape(shape))


def start_all_reduce(x: Tensor, group: Group, op: str = "sum") -> Pending[Tensor]:
    """Overwrites `x` with the "sum", "max" or "min" of every rank's."""
    if op not in REDUCE_OPS:
        raise UsageError(f"Unknown reduction {op!r}. Choose one of {', '.join(REDUCE_OPS)}.")
    return _in_place(x, group, lambda transport, flat: transport.all_reduce(flat, op))


def start_all_to_all(parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: Group) -> Pending[list[Tensor]]:
    """Sends `parts[r]` to rank r and receives a tensor of `shapes[r]` from it.

    Parts share one dtype and may be empty or strided. The part that stays on this rank may share its input's memory.
    """
    if not len(parts) == len(shapes) == group.nranks:
        raise UsageError(
            f"An all-to-all over {group.nranks} ranks takes one part and one shape a rank; "
            f"got {len(parts)} parts and {len(shapes)} shapes."
        )
    if group.nranks == 1:
        return Pending.done(list(parts))
    return transport_for(group).all_to_all([part.detach() for part in parts], [list(shape) for shape in shapes])


def all_gather(x: Tensor, group: Group, axis: int = 0) -> Tensor:
    return start_all_gather(x, group, axis).wait()


def reduce_scatter(x: Tensor, group: Group, axis: int = 0) -> Tensor:
    return start_reduce_scatter(x, group, axis).wait()


def all_reduce(x: Tensor, group: Group, op: str = "sum") -> Tensor:
    return start_all_reduce(x, group, op).wait()


def all_to_all(parts: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: Group) -> list[Tensor]:
    return start_all_to_all(parts, shapes, group).wait()


def broadcast(x: Tensor, root_in_group: int, group: Group) -> Tensor:
    """Overwrites `x` with that of the group's rank `root_in_group`."""
    return _in_place(x, group, lambda transport, flat: transport.broadcast(flat, root_in_group)).wait()


def barrier(group: Group) -> None:
    """Returns once every rank of the group has called it."""
    if group.nranks > 1:
        all_reduce(paddle.zeros([1], "int32"), group).item()  # reading it makes the host wait, not just the stream


def shard_length(x: Tensor, group: Group, axis: int) -> int:
    """One rank's share of `x.shape[axis]`, which the group's size must divide."""
    length = _around(x, axis)[1]
    if length % group.nranks:
        raise UsageError(
            f"Axis {axis} of a tensor of shape {list(x.shape)} has length {length}, which {group.nranks} ranks cannot "
            f"share evenly. Pad it to a multiple of {group.nranks}."
        )
    return length // group.nranks


def overwrite(x: Tensor, values: Tensor) -> Tensor:
    """Puts `values`, of any shape but x's size and dtype, into x's own memory, outside autograd."""
    if x.ndim == 0:
        paddle.assign(values.reshape([]), x.detach())
    elif values.data_ptr() != x.data_ptr():
        x.detach()[...] = values.reshape(x.shape)
    return x


def _around(x: Tensor, axis: int) -> tuple[list[int], int, list[int]]:
    shape = list(x.shape)
    if not -len(shape) <= axis < len(shape):
        raise UsageError(f"A tensor of shape {shape} has no axis {axis}. Name the axis that holds the sequence.")
    axis %= len(shape)
    return shape[:axis], shape[axis], shape[axis + 1 :]


def _flat(x: Tensor) -> Tensor:
    return packed(x).reshape([-1])


def _in_place(x: Tensor, group: Group, start: Callable[[Transport, Tensor], Pending[Tensor]]) -> Pending[Tensor]:
    if group.nranks == 1 or math.prod(x.shape) == 0:
        return Pending.done(x)
    return start(transport_for(group), _flat(x)).then(lambda result: overwrite(x, result))
