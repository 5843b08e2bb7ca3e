"""ZeRO's split of parameters over the sep x sharding ranks, and the collectives that move the slabs.

A parameter is cut by rows into slices, and each rank owns one slab of every slice. Small slices travel together in a
bucket, so no copy of all gradients or weights ever exists. A collective goes over sep and sharding in turn, which needs
no process group beside fleet's.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import Tensor

from ..compat.tensors import has_memory, lend_memory, view_rows
from ..errors import UsageError
from ..kernels import accumulator_dtype, concat, pad_to
from ..offload import ChunkedTensor, DeviceStore, Store
from ..schedule.masks import Span
from ..schedule.order import end_to_end
from .collectives import all_reduce, broadcast, overwrite, start_all_gather, start_reduce_scatter
from .mesh import Group, Mesh
from .transport import Pending

SLAB_ELEMENTS = 2**22  # the most in a slab, unless one row has more, and in the slices that share a bucket


@dataclass(eq=False)
class Slab:
    """This rank's rows of one slice of a parameter. In the last slice they may be few or none."""

    owner: weakref.ref[Tensor]  # the collector cannot see a cycle through a parameter's attributes
    slice: Span
    rows: Span
    length: int  # the elements of each rank's slab of this slice, with padding
    kept: ChunkedTensor  # the rows' "gradient", summed over the ranks, and their "weight" if weights are split

    @property
    def parameter(self) -> Any:
        return self.owner()

    @property
    def is_last(self) -> bool:
        return self.slice.stop == row_count(self.parameter)

    def shape(self, rows: Span) -> list[int]:
        return [rows.size, *self.parameter.shape[1:]]

    def read(self, key: str) -> Any:
        """What is kept under the key: zeros if nothing is yet, and None if the slab has no rows."""
        if not self.rows.size:
            return None
        return self.kept[key] if key in self.kept else paddle.zeros(*self.kept.shapes[key])


class Shards:
    """ZeRO's stages 2 and 3: matrices whose gradients, and perhaps weights, are whole only while a stage uses them.

    Each gets the attributes `shards` and `slabs`. With `splits_weights` it keeps its shape and its place in the graph,
    but has memory only between `fetch` and `release`. Every rank of sep x sharding must fetch in the same order.
    """

    def __init__(self, matrices: Iterable[Tensor], mesh: Mesh, store: Store, splits_weights: bool) -> None:
        self.mesh, self.store, self.splits_weights = mesh, store, splits_weights
        self.size = 0  # the elements in this rank's slabs
        self.trained: set[int] = set()  # ids of those whose slabs an optimizer will read
        self.used: set[int] = set()  # ids of those that have had a gradient in this step
        for parameter in matrices:
            parameter.shards, parameter.slabs = self, cut(parameter, mesh, store)
            self.size += sum(slab.length for slab in parameter.slabs)
            if splits_weights:
                parameter.no_sync = True  # fleet must not broadcast it
                lend_memory(None, parameter)
        self.leaving: list[Reduction] = []  # earlier stages' gradients, which travel while this one computes
        self._users: Counter[int] = Counter()
        self._halfway: dict[Slab, Pending[Tensor]] = {}  # in the first of two gathers
        self._arriving: dict[Slab, Pending[list[Tensor]]] = {}
        # Steps repeat, so what followed the last two fetches before is fetched ahead now.
        self._last: tuple[Any, Any] = (None, None)
        self._next: dict[tuple[Any, Any], tuple[Slab, ...]] = {}

    def fetch(self, parameters: Sequence[Tensor]) -> None:
        """Makes the weights whole. Calls may nest."""
        absent = [parameter for parameter in parameters if not self._users[id(parameter)]]
        for parameter in absent:
            _check_untouched(parameter)
        for parameter, whole in [(parameter, self._assemble(parameter)) for parameter in absent]:
            lend_memory(whole, parameter)
        self._users.update(map(id, parameters))
        if slabs := tuple(slab for parameter in absent for slab in parameter.slabs):
            if self._last[1] is not None:
                self._next[self._last] = slabs
            self._last = self._last[1], slabs
            self._prefetch()

    def release(self, parameters: Sequence[Tensor]) -> None:
        self._users.subtract(map(id, parameters))
        for parameter in parameters:
            if not self._users[id(parameter)]:
                lend_memory(None, parameter)

    def advance(self) -> None:
        """After a stage's work: move the gradients that are leaving one transfer on."""
        self.leaving = [reduction for reduction in self.leaving if reduction.advance()]

    def settle(self) -> None:
        """Before weights change, and after a step: give up what was fetched ahead, and gradients still on their way."""
        self.leaving, self._halfway, self._arriving, self._last = [], {}, {}, (None, None)

    def _assemble(self, parameter: Tensor) -> Tensor:
        if len(parameter.slabs) == 1:
            return self._slice(parameter.slabs[0])
        whole = paddle.empty(parameter.shape, parameter.dtype)
        for slab in parameter.slabs:
            overwrite(view_rows(whole, *slab.slice), self._slice(slab))
        return whole

    def _slice(self, slab: Slab) -> Tensor:
        return (self._arriving.pop(slab, None) or self._start(slab)).wait()[0]

    def _start(self, slab: Slab) -> Pending[list[Tensor]]:
        if slab in self._halfway:
            return _start_last_gather([slab], self._halfway.pop(slab), self.mesh)
        return start_gather([slab], [slab.read("weight")], slab.parameter.dtype, self.mesh)

    def _start_first(self, slab: Slab) -> Pending[Tensor]:
        return _start_first_gather([slab], [slab.read("weight")], slab.parameter.dtype, self.mesh)

    def _prefetch(self) -> None:
        """A weight is read from its store, and gathered up to twice. Each step starts one fetch before the next."""
        gathers = (self.mesh.sharding.nranks > 1) + (self.mesh.sep.nranks > 1)
        upcoming, last = [], self._last
        for _ in range(gathers + 1):
            upcoming.append(self._next.get(last, ()))
            last = last[1], upcoming[-1]
        arriving, halfway = [*upcoming[:gathers], (), ()][:2]
        for slab in [slab for slab in self._arriving if slab not in arriving]:  # first, to make room
            del self._arriving[slab]
        self._arriving |= {slab: self._start(slab) for slab in arriving if slab not in self._arriving}
        self._halfway = {slab: self._halfway.get(slab) or self._start_first(slab) for slab in halfway}
        for slab in upcoming[-1]:
            slab.kept.prefetch("weight")


def shards_of(parameters: Iterable[Tensor]) -> Shards | None:
    return next((parameter.shards for parameter in parameters if hasattr(parameter, "shards")), None)


def is_split(parameter: Tensor) -> bool:
    """Whether this rank keeps only its own slabs of the weight."""
    return hasattr(parameter, "shards") and parameter.shards.splits_weights


def kept_rows(parameter: Tensor) -> Iterator[tuple[Span, Tensor]]:
    """The rows of the weight that this rank keeps, a slab at a time if it is split."""
    if not is_split(parameter):
        yield Span(0, row_count(parameter)), parameter
        return
    _check_untouched(parameter)
    yield from ((slab.rows, slab.read("weight")) for slab in parameter.slabs if slab.rows.size)


def rows_to_fill(parameter: Tensor) -> Iterator[tuple[Span, Tensor]]:
    """As `kept_rows`, for a caller that overwrites each tensor."""
    if not is_split(parameter):
        yield from kept_rows(parameter)
        return
    parameter.shards.settle()
    for slab in parameter.slabs:
        if slab.rows.size:
            values = paddle.empty(slab.shape(slab.rows), parameter.dtype)
            yield slab.rows, values
            slab.kept["weight"] = values


def row_count(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.ndim else 1


def shard_rank(mesh: Mesh) -> tuple[int, int]:
    """(index, count) of this rank among those that split a parameter."""
    return mesh.sep.rank * mesh.sharding.nranks + mesh.sharding.rank, mesh.sep.nranks * mesh.sharding.nranks


def cut(parameter: Tensor, mesh: Mesh, store: Store | None = None) -> list[Slab]:
    rank, ranks = shard_rank(mesh)
    rows, width = row_count(parameter), math.prod(parameter.shape[1:])
    if not rows * width:
        return []
    slabs, step = [], ranks * max(1, SLAB_ELEMENTS // width)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        each = -(-(stop - start) // ranks)
        own = Span(min(stop, start + rank * each), min(stop, start + (rank + 1) * each))
        slab = Slab(weakref.ref(parameter), Span(start, stop), own, each * width, ChunkedTensor(store or DeviceStore()))
        shape = slab.shape(own)
        slab.kept.shapes = {"weight": (shape, parameter.dtype), "gradient": (shape, accumulator_dtype(parameter))}
        slabs.append(slab)
    return slabs


def buckets(slabs: Sequence[Slab]) -> Iterator[list[Slab]]:
    """Runs of slabs of one dtype, in order and alike on all ranks."""
    bucket: list[Slab] = []
    elements = 0
    for slab in slabs:
        size = math.prod(slab.shape(slab.slice))
        if bucket and (elements + size > SLAB_ELEMENTS or slab.parameter.dtype != bucket[0].parameter.dtype):
            yield bucket
            bucket, elements = [], 0
        bucket.append(slab)
        elements += size
    if bucket:
        yield bucket


class Reduction:
    """A gradient for each slice of a bucket, on its way into the slabs: summed over sep, then over sharding."""

    def __init__(self, bucket: Sequence[Slab], slices: Sequence[Tensor], mesh: Mesh) -> None:
        self._bucket, self._groups = bucket, [group for group in (mesh.sep, mesh.sharding) if group.nranks > 1]
        self._pending: Pending[Any] = Pending.done(slices)
        if self._groups:
            ranks = shard_rank(mesh)[1]
            parts = [_padded(x, ranks * slab.length).reshape([ranks, -1]) for slab, x in zip(bucket, slices)]
            self._pending = Pending.done(concat(parts, axis=1))
        self._start()

    def advance(self) -> bool:
        """Waits for the transfer under way, and starts the next. False if there is none, and the slabs have the sum."""
        if self._groups:
            self._start()
            return True
        for slab, total in zip(self._bucket, self._pending.wait()):
            if total is not None:
                slab.kept.add("gradient", total)
        return False

    def _start(self) -> None:
        if self._groups:
            self._pending = start_reduce_scatter(self._pending.wait(), self._groups.pop(0))
            if not self._groups:
                self._pending = self._pending.then(partial(_own_rows, self._bucket))
        for slab in () if self._groups else self._bucket:
            slab.kept.prefetch("gradient")  # the sum of earlier micro-batches


def _own_rows(bucket: Sequence[Slab], total: Tensor) -> list[Tensor | None]:
    spans = end_to_end([slab.length for slab in bucket])
    return [_shaped(total.flatten(), span.start, slab.shape(slab.rows)) for slab, span in zip(bucket, spans)]


def sum_slabs(slabs: Sequence[Slab], group: Group) -> None:
    """Sums the slabs' gradients over a group whose ranks hold the same slabs."""
    for bucket in buckets([slab for slab in slabs if slab.rows.size]) if group.nranks > 1 else ():
        parts = [slab.kept.pop("gradient").flatten() for slab in bucket]
        total = all_reduce(concat(parts, axis=0), group)
        for slab, span in zip(bucket, end_to_end([part.size for part in parts])):
            slab.kept["gradient"] = _shaped(total, span.start, slab.shape(slab.rows))


def start_gather(bucket: Sequence[Slab], owned: Sequence[Any], dtype: Any, mesh: Mesh) -> Pending[list[Tensor]]:
    """This rank's rows of each slice, or None for no rows -> the whole slices."""
    if shard_rank(mesh)[1] == 1:
        return Pending.done(list(owned))
    return _start_last_gather(bucket, _start_first_gather(bucket, owned, dtype, mesh), mesh)


def _start_first_gather(bucket: Sequence[Slab], owned: Sequence[Any], dtype: Any, mesh: Mesh) -> Pending[Tensor]:
    parts = [
        paddle.zeros([slab.length], dtype) if x is None else _padded(x, slab.length) for slab, x in zip(bucket, owned)
    ]
    return start_all_gather(concat(parts, axis=0), mesh.sharding if mesh.sep.nranks > 1 else mesh.sep)


def _start_last_gather(bucket: Sequence[Slab], first: Pending[Tensor], mesh: Mesh) -> Pending[list[Tensor]]:
    def unpack(gathered: Tensor) -> list[Tensor]:
        by_rank = gathered.reshape([shard_rank(mesh)[1], -1])
        columns = by_rank.split([slab.length for slab in bucket], axis=1) if bucket[1:] else [by_rank]
        return [_shaped(x.contiguous().flatten(), 0, slab.shape(slab.slice)) for slab, x in zip(bucket, columns)]

    return start_all_gather(first.wait(), mesh.sep if mesh.sep.nranks > 1 else mesh.sharding).then(unpack)


def broadcast_from(owner: int, x: Tensor, mesh: Mesh) -> None:
    """Overwrites x with that of the rank whose `shard_rank` is `owner`."""
    sep_rank, sharding_rank = divmod(owner, mesh.sharding.nranks)
    if mesh.sep.rank == sep_rank:
        broadcast(x, sharding_rank, mesh.sharding)
    broadcast(x, sep_rank, mesh.sep)


def _check_untouched(parameter: Tensor) -> None:
    if has_memory(parameter):
        raise UsageError(
            f"{parameter.name} was given values, but stage3 and offload_model keep the weights elsewhere; "
            "set them with model_name_or_path, load_weights or Engine.load"
        )


def _padded(x: Tensor, length: int) -> Tensor:
    return pad_to(x.flatten(), 0, length)


def _shaped(flat: Tensor, start: int, shape: list[int]) -> Any:
    return view_rows(flat, start, start + math.prod(shape)).reshape(shape) if shape[0] else None
