"""A sequence's chunks in a store. Hidden states, keys, values and all their gradients are kept this way."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from functools import partial

import paddle
from paddle import Tensor

from ..kernels import add, cast, concat, narrow, resized, write_span
from ..schedule.masks import Span
from ..schedule.order import end_to_end
from .store import DeviceStore, Fetch, Store, Ticket


class ChunkedTensor:
    """Chunks by number, or by any other key. A chunk is freed when no ChunkedTensor has it any more.

    `reused` chunks, such as keys and values, stay on the device while the store's budget lasts.

    One that needs a gradient has a `node` and a `grad`. The node is a one-element tensor that stands for it in Paddle's
    graph, which so decides the order of backward. The gradient itself never passes through Paddle, but fills `grad`.
    """

    def __init__(self, store: Store, reused: bool = False) -> None:
        self.store, self._reused = store, reused
        self.shapes: dict[Hashable, tuple[list[int], paddle.dtype]] = {}
        self.node: Tensor | None = None
        self.grad: ChunkedTensor | None = None
        self._chunks: dict[Hashable, Ticket | Unstored] = {}

    @classmethod
    def slicing(cls, whole: Tensor, spans: Sequence[Span], axis: int, store: Store) -> ChunkedTensor:
        """Spans of a whole tensor, which are copied out only when read. Without spans, it is the only chunk."""
        chunked = cls(store)
        for index, span in enumerate(spans or [None]):
            chunked._chunks[index] = _slice(whole.detach(), axis, span)
            shape = list(whole.shape) if span is None else resized(whole.shape, axis, span.size)
            chunked.shapes[index] = shape, whole.dtype
        return chunked

    def __getitem__(self, key: Hashable) -> Tensor:
        """The chunk, on the device. It stays stored, so do not write into it."""
        return self._chunks[key].get()

    def __setitem__(self, key: Hashable, chunk: Tensor) -> None:
        self.put(key, chunk)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._chunks

    def __len__(self) -> int:
        return len(self.shapes)

    def put(self, key: Hashable, chunk: Tensor, needed_now: bool = False) -> None:
        """`x[key] = chunk`. A chunk that is `needed_now` does not leave the device."""
        store = DeviceStore() if needed_now else self.store
        self._chunks[key] = store.put(chunk, self._reused)
        self.shapes[key] = list(chunk.shape), chunk.dtype

    def put_and_hold(self, key: Hashable, chunk: Tensor) -> None:
        """`x[key] = chunk`, which also stays on the device until it is first read."""
        self.put(key, chunk)
        if isinstance(ticket := self._chunks[key], Ticket):
            ticket.hold(chunk)

    def add(self, key: Hashable, chunk: Tensor) -> None:
        chunk = cast(chunk.detach(), self.shapes[key][1])
        self[key] = add(self.pop(key), chunk) if key in self else chunk

    def add_whole(self, whole: Tensor, axis: int) -> None:
        """Add a tensor of the shape that the chunks have when they are joined along the axis."""
        for index, span in enumerate(self.spans(axis) if len(self) > 1 else [None]):
            self.add_unstored(index, _slice(cast(whole.detach(), self.shapes[index][1]), axis, span))

    def add_unstored(self, key: Hashable, chunk: Unstored) -> None:
        """As `add`, but a first part is not fetched until it is read."""
        if key in self:
            self.add(key, chunk.get())
        else:
            self._chunks[key] = chunk

    def pop(self, key: Hashable) -> Tensor:
        """Remove the chunk and give it. A gradient to which nothing was added is zeros."""
        return self._chunks.pop(key).get() if key in self else paddle.zeros(*self.shapes[key])

    def joined(self, keys: Sequence[Hashable], axis: int, pop: bool = False) -> Tensor:
        """Several chunks as one tensor."""
        return concat([self.pop(key) if pop else self[key] for key in keys], axis)

    def put_joined(self, keys: Sequence[Hashable], whole: Tensor, axis: int, needed_now: bool = False) -> None:
        """The reverse of `joined`. The chunks get memory of their own, so that each can be freed or written alone."""
        sizes = [self.shapes[key][0][axis] for key in keys]
        for key, chunk in zip(keys, [x.clone() for x in whole.split(sizes, axis)] if len(keys) > 1 else [whole]):
            self.put(key, chunk, needed_now)

    def discard(self, key: Hashable) -> None:
        self._chunks.pop(key, None)

    def prefetch(self, key: Hashable) -> None:
        """Start bringing the chunk to the device, if there is one. Call it before the work that it should overlap."""
        if key in self:
            self._chunks[key].prefetch()

    def shared(self) -> ChunkedTensor:
        """The same chunks and gradient, for a reader that removes chunks as it goes."""
        other = copy.copy(self)
        other._chunks, other.node = dict(self._chunks), None
        return other

    def empty_like(self, store: Store) -> ChunkedTensor:
        other = ChunkedTensor(store)
        other.shapes = self.shapes
        return other

    def release_whole(self) -> None:
        """Move the `Unstored` chunks into the store. After `slicing`, that lets go of the whole tensor."""
        for chunk in self._chunks.values():
            if isinstance(chunk, Unstored):
                chunk.move_to(self.store)

    def spans(self, axis: int) -> tuple[Span, ...]:
        """Where the chunks lie when they are joined along the axis."""
        return end_to_end(self.shapes[index][0][axis] for index in range(len(self)))

    def pop_whole(self, axis: int) -> Tensor:
        """Remove all the chunks, and give them joined along the axis."""
        if len(self) == 1:
            return self.pop(0)
        (shape, dtype), spans = self.shapes[0], self.spans(axis)
        whole = paddle.empty(resized(shape, axis, spans[-1].stop), dtype)
        for index, span in enumerate(spans):
            self.prefetch(index + 1)
            write_span(whole, axis, span, self.pop(index))
        return whole


class Unstored:
    """A chunk that `fetch` gives, until it is moved into a store: a span of a whole tensor, or one on its way here."""

    def __init__(self, fetch: Fetch) -> None:
        self._source: Fetch | Ticket = fetch

    def get(self) -> Tensor:
        return self._source.get() if isinstance(self._source, Ticket) else self._source()

    def prefetch(self) -> None:
        if isinstance(self._source, Ticket):
            self._source.prefetch()

    def move_to(self, store: Store) -> None:
        if not isinstance(self._source, Ticket):
            self._source = store.put(self._source())


def _slice(whole: Tensor, axis: int, span: Span | None) -> Unstored:
    return Unstored((lambda: whole) if span is None else partial(narrow, whole, axis, span))
