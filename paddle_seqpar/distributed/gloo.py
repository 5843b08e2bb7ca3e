"""Collectives on CPU ranks. Gloo has no all-to-all or reduce-scatter, so those are rounds of exchanges in pairs.

Every call has finished when it returns.
"""

import math

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..compat.gloo_groups import link_to
from ..compat.gloo_timeout import extend_timeouts
from ..kernels import packed
from .mesh import Group
from .transport import REDUCE_OPS, Pending, reporting_lost_ranks

# Gloo's float16 sum overflows, its bfloat16 sum rounds at every rank, and it ends the process on these other types.
_REDUCED_AS = {paddle.float16: paddle.float32, paddle.bfloat16: paddle.float32, paddle.int16: paddle.int32}
_SENT_AS_IS = {paddle.float16, paddle.bfloat16, paddle.float32, paddle.float64, paddle.int32, paddle.int64, paddle.bool}

_linked_groups: set[int] = set()


class GlooTransport:
    def __init__(self, group: Group) -> None:
        self.group = group
        extend_timeouts(group)

    def all_gather(self, x: Tensor) -> Pending[Tensor]:
        out = paddle.empty([self.group.nranks * x.shape[0]], x.dtype)
        with reporting_lost_ranks(self.group.ranks):
            dist.stream.all_gather(_on_wire(out), _on_wire(x), group=self.group)
        return Pending.done(out)

    def reduce_scatter(self, parts: Tensor) -> Pending[Tensor]:
        wide = _REDUCED_AS.get(parts.dtype, parts.dtype)
        total = parts[self.group.rank].contiguous().astype(wide)
        for peer in self._peers():
            total = self._exchange(peer, parts[peer], parts.shape[1:]).astype(wide).add_(total)
        return Pending.done(total.astype(parts.dtype))

    def all_reduce(self, x: Tensor, op: str) -> Pending[Tensor]:
        total = x.astype(_REDUCED_AS[x.dtype]) if x.dtype in _REDUCED_AS else x
        with reporting_lost_ranks(self.group.ranks):
            real = total.view(paddle.real(total[:1]).dtype) if total.is_complex() else total
            dist.stream.all_reduce(real, op=REDUCE_OPS[op], group=self.group)
        return Pending.done(x if total is x else total.astype(x.dtype))

    def broadcast(self, x: Tensor, root: int) -> Pending[Tensor]:
        with reporting_lost_ranks(self.group.ranks):
            dist.stream.broadcast(_on_wire(x), src=self.group.ranks[root], group=self.group)
        return Pending.done(x)

    def all_to_all(self, parts: list[Tensor], shapes: list[list[int]]) -> Pending[list[Tensor]]:
        received = {peer: self._exchange(peer, parts[peer], shapes[peer]) for peer in self._peers()}
        received[self.group.rank] = packed(parts[self.group.rank])
        return Pending.done([received[rank] for rank in range(self.group.nranks)])

    def _peers(self) -> list[int]:
        """Every other rank once. In round r, ranks whose sum is r meet, so no one waits for a busy partner."""
        rank, size = self.group.rank, self.group.nranks
        peers = [peer for turn in range(size) if (peer := (turn - rank) % size) != rank]
        if size > 2 and self.group.id not in _linked_groups:
            # Linking waits in a store, which would not notice a dead peer and which ends with rank 0: meet around it.
            self.all_reduce(paddle.zeros([1]), "sum")
            for peer in peers:
                link_to(self.group, peer)
            self.all_reduce(paddle.zeros([1]), "sum")
            _linked_groups.add(self.group.id)
        return peers

    def _exchange(self, peer: int, part: Tensor, shape: list[int]) -> Tensor:
        received = paddle.empty(shape, part.dtype)
        steps = [("send", part), ("recv", received)]
        if peer < self.group.rank:
            steps.reverse()  # a send blocks until it is received
        with reporting_lost_ranks([self.group.ranks[peer]]):
            for verb, tensor in steps:
                if math.prod(tensor.shape):
                    link, end = link_to(self.group, peer)
                    getattr(link, verb)(_on_wire(packed(tensor)), end, True)
        return received


def _on_wire(x: Tensor) -> Tensor:
    """The same memory, as a type that Gloo can move."""
    return x if x.dtype in _SENT_AS_IS else x.reshape([-1]).view(paddle.uint8)
