"""The way between two neighbouring stages of a pipeline. Chunked hidden states cross it a chunk at a time.

Shapes go from host to host. Chunks are left on their way, and compute waits for each only when it reads it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple, TypeAlias

import paddle
import paddle.distributed as dist
from paddle import Tensor

from .. import distributed, kernels
from ..compat.tensors import drop_data, view
from ..distributed.host_links import HostLinks
from ..distributed.transport import Pending, Queued
from ..offload import ChunkedTensor, DeviceStore, Store
from ..offload.chunked_tensor import Unstored
from ..offload.store import byte_count
from ..planner.memory import IN_FLIGHT_BYTES
from ..stages.stage import leaf

Value: TypeAlias = Tensor | ChunkedTensor


class End(NamedTuple):
    """All that backward needs of a value that has crossed: its place in the graph, and where its gradient gathers."""

    node: Tensor
    grad: ChunkedTensor
    is_whole: bool  # then `node` is the value, and Paddle carries the gradient


class _Transfer(NamedTuple):
    number: int
    pending: Pending[Tensor]
    nbytes: int
    put_away: Callable[[], object] | None  # moves a received chunk to its store


class StageLink:
    """Both stages start the same transfers in the same order, as NCCL runs a pair's one after another.

    That order would also finish if every transfer blocked, as Gloo's do.
    """

    def __init__(self, group: distributed.Group, hosts: HostLinks, peer: int, store: Store) -> None:
        self._group, self._hosts, self._peer, self._store = group, hosts, peer, store
        self._under_way: deque[_Transfer] = deque()
        self._started = 0

    def send(self, values: Sequence[Value], returning: Sequence[End] = ()) -> list[End]:
        """Gives the ends of those that need a gradient. The gradients of the `returning` ends come meanwhile."""
        # The caller may write into a tensor of its own while that travels.
        chunked = [x if isinstance(x, ChunkedTensor) else _as_one_chunk(x.detach().clone()) for x in values]
        described, ends = [], []
        for x, chunks in zip(values, chunked):
            node = x.node if isinstance(x, ChunkedTensor) else x
            needs_grad = paddle.is_grad_enabled() and node is not None and not node.stop_gradient
            described.append([x is chunks, needs_grad, [_described(*chunks.shapes[n]) for n in range(len(chunks))]])
            if needs_grad:
                grad = chunks.empty_like(DeviceStore()) if chunks.grad is None else chunks.grad
                ends.append(End(view(node), grad, x is not chunks))
                drop_data(ends[-1].node)
        self._hosts.send(self._peer, described)
        self._exchange([x.shared() for x in chunked], returning)
        return ends

    def receive(self, returning: Sequence[End] = ()) -> tuple[list[Value], list[End]]:
        """What the other stage sends, and its ends. The gradients of the `returning` ends leave meanwhile."""
        described = self._hosts.receive(self._peer)
        chunked = [ChunkedTensor(self._store if is_chunked else DeviceStore()) for is_chunked, *_ in described]
        for x, (*_, shapes) in zip(chunked, described):
            x.shapes = {n: (shape, getattr(paddle, dtype)) for n, (shape, dtype) in enumerate(shapes)}
        self._exchange(chunked, returning)
        values: list[Value] = []
        ends = []
        for x, (is_chunked, needs_grad, _) in zip(chunked, described):
            values.append(x if is_chunked else leaf(x.pop(0), needs_grad))
            if needs_grad:
                x.node, x.grad = leaf(paddle.zeros([1])) if is_chunked else values[-1], x.empty_like(x.store)
                ends.append(End(x.node, x.grad, not is_chunked))
        return values, ends

    def return_gradients(self, ends: Sequence[End]) -> None:
        """On both stages, where no values cross at the same time."""
        self._exchange([], ends)

    def finish(self) -> None:
        """Makes compute wait for all transfers, and lets go of what was sent."""
        self._wait_through(self._started)

    def _exchange(self, values: list[ChunkedTensor], ends: Sequence[End]) -> None:
        """So that both stages soon start, the two ways take turns, and chunks go in the order of their use."""
        self.finish()
        is_earlier = self._group.rank < self._peer
        for node, grad, is_whole in () if is_earlier else ends:
            if is_whole and node.grad is not None:
                grad.add(0, node.grad)
        # A whole tensor is one chunk, and is needed before any compute.
        forward = [(x, n, is_earlier) for x in sorted(values, key=lambda x: len(x) > 1) for n in range(len(x))]
        grads = sorted((end.grad for end in ends), key=lambda x: len(x) > 1)
        back = [(x, n, not is_earlier) for x in grads for n in reversed(range(len(x)))]
        turns = [turn for turn in chain(*zip_longest(forward, back)) if turn]
        leaving = deque((x, n) for x, n, sends in turns if sends)
        for x, n, sends in turns:
            if sends:
                leaving.popleft()
                if leaving:
                    leaving[0][0].prefetch(leaving[0][1])
                self._start(dist.stream.send, kernels.packed(x.pop(n)))
            else:
                self._start(dist.stream.recv, paddle.empty(*x.shapes[n]), x, n)
            self._make_room()

    def _start(self, verb: Callable[..., Any], chunk: Tensor, into: ChunkedTensor | None = None, key: int = 0) -> None:
        peer, is_empty = self._group.ranks[self._peer], not math.prod(chunk.shape)
        pending = Pending.done(chunk) if is_empty else Queued(verb(chunk, peer, self._group, sync_op=False), chunk)
        number = self._started = self._started + 1

        def read() -> Tensor:
            self._wait_through(number)
            return pending.wait()

        arriving = Unstored(read)
        put_away = None if into is None else partial(arriving.move_to, into.store)
        self._under_way.append(_Transfer(number, pending, byte_count(chunk), put_away))
        if into is not None:
            into.add_unstored(key, arriving)

    def _make_room(self) -> None:
        """Without offload, all chunks are on the device in any case. Gloo's transfers have finished already."""
        on_cpu, under_way = kernels.device_kind() == "cpu", self._under_way
        if isinstance(self._store, DeviceStore) and not on_cpu:
            return
        while under_way and (on_cpu or (len(under_way) > 2 and sum(x.nbytes for x in under_way) > IN_FLIGHT_BYTES)):
            oldest = under_way[0]
            self._wait_through(oldest.number)
            if oldest.put_away:
                oldest.put_away()

    def _wait_through(self, number: int) -> None:
        """Earlier transfers end first, so waiting for them too costs nothing, and frees what they sent."""
        while self._under_way and self._under_way[0].number <= number:
            self._under_way.popleft().pending.wait()


def links_of(group: distributed.Group, store: Store) -> tuple[StageLink | None, StageLink | None]:
    """To the stages before and after this one. All the stages call it together."""
    hosts = HostLinks(group, fan_out=1)
    before, after = (
        StageLink(group, hosts, peer, store) if 0 <= peer < group.nranks else None
        for peer in (group.rank - 1, group.rank + 1)
    )
    return before, after


def run_backward(ends: Sequence[End]) -> None:
    """From what a stage has sent, once its gradients are on their way."""
    if ends:
        grads = [grad.pop(0) if is_whole else paddle.zeros([1]) for _, grad, is_whole in ends]
        paddle.autograd.backward([end.node for end in ends], grads)


def _as_one_chunk(x: Tensor) -> ChunkedTensor:
    return ChunkedTensor.slicing(x, (), 0, DeviceStore())


def _described(shape: list[int], dtype: paddle.dtype) -> tuple[list[int], str]:
    return shape, str(dtype).removeprefix("paddle.")
