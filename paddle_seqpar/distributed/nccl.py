"""The back end's own collectives, on its communication stream: NCCL on CUDA, and its likes on other devices."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..kernels import ALIGNMENT_BYTES, packed
from .mesh import Group
from .transport import REDUCE_OPS, Pending, Queued
from .watchdog import watchdog


class NcclTransport:
    def __init__(self, group: Group) -> None:
        self.group = group

    def all_gather(self, x: Tensor) -> Pending[Tensor]:
        out = paddle.empty([self.group.nranks * x.shape[0]], x.dtype)
        return self._start(dist.stream.all_gather, out, x)

    def reduce_scatter(self, parts: Tensor) -> Pending[Tensor]:
        shape = parts.shape[1:]
        x = parts.contiguous().reshape([-1])
        out = paddle.empty([math.prod(shape)], x.dtype)
        return self._start(dist.stream.reduce_scatter, out, x, op=REDUCE_OPS["sum"]).then(
            lambda flat: flat.reshape(shape)
        )

    def all_reduce(self, x: Tensor, op: str) -> Pending[Tensor]:
        return self._start(dist.stream.all_reduce, x, op=REDUCE_OPS[op])

    def broadcast(self, x: Tensor, root: int) -> Pending[Tensor]:
        return self._start(dist.stream.broadcast, x, src=self.group.ranks[root])

    def all_to_all(self, parts: list[Tensor], shapes: list[list[int]]) -> Pending[list[Tensor]]:
        dtype = parts[0].dtype
        # An empty part travels as zeros: every rank must join the call, and Paddle has no buffer of size 0.
        filler = max(ALIGNMENT_BYTES // parts[0].element_size(), 1)
        flat = [part.reshape([-1]) if math.prod(part.shape) else paddle.zeros([filler], dtype) for part in parts]
        sizes = [math.prod(shape) or filler for shape in shapes]
        x, out = paddle.concat(flat), paddle.empty([sum(sizes)], dtype)
        splits = {"out_split_sizes": sizes, "in_split_sizes": [part.shape[0] for part in flat]}

        def unpack(received: Tensor) -> list[Tensor]:
            parts, start = [], 0
            for shape, size in zip(shapes, sizes):
                part = received[start : start + size]
                parts.append(part.reshape(shape) if math.prod(shape) else paddle.empty(shape, dtype))
                start += size
            return parts

        return self._start(dist.stream.alltoall_single, out, x, **splits).then(unpack)

    def _start(self, collective: Callable[..., Any], *tensors: Tensor, **options: Any) -> Pending[Tensor]:
        """The first of the tensors gets the result."""
        call = partial(collective, *tensors, group=self.group, sync_op=False, **options)
        return Queued(watchdog().watch(collective.__name__, self.group, call), *tensors)


def send_or_receive(verb: str, stock: Callable[..., Any], tensor: Tensor, peer: int, group: Group, *modes: bool) -> Any:
    """One transfer of a pipeline. NCCL refuses a strided tensor, which a stage's output or gradient may be."""
    tensor = packed(tensor) if verb == "send" and not tensor.is_contiguous() else tensor
    return watchdog().watch(verb, group, partial(stock, tensor, peer, group, *modes))
