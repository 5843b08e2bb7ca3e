"""The back end's own collectives, on its communication stream: NCCL on CUDA, and its likes on other devices."""

import math
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import Tensor

from ..kernels import ALIGNMENT_BYTES
from .mesh import Group
from .transport import REDUCE_OPS, Pending


class NcclTransport:
    def __init__(self, group: Group) -> None:
        self.group = group

    def all_gather(self, x: Tensor) -> Pending[Tensor]:
        out = paddle.empty([self.group.nranks * x.shape[0]], x.dtype)
        return _after(dist.stream.all_gather(out, x, group=self.group, sync_op=False), out, x)

    def reduce_scatter(self, parts: Tensor) -> Pending[Tensor]:
        shape = parts.shape[1:]
        x = parts.contiguous().reshape([-1])
        out = paddle.empty([math.prod(shape)], x.dtype)
        task = dist.stream.reduce_scatter(out, x, op=REDUCE_OPS["sum"], group=self.group, sync_op=False)
        return _after(task, out, x).then(lambda flat: flat.reshape(shape))

    def all_reduce(self, x: Tensor, op: str) -> Pending[Tensor]:
        return _after(dist.stream.all_reduce(x, op=REDUCE_OPS[op], group=self.group, sync_op=False), x, x)

    def broadcast(self, x: Tensor, root: int) -> Pending[Tensor]:
        return _after(dist.stream.broadcast(x, src=self.group.ranks[root], group=self.group, sync_op=False), x, x)

    def all_to_all(self, parts: list[Tensor], shapes: list[list[int]]) -> Pending[list[Tensor]]:
        dtype = parts[0].dtype
        # An empty part travels as zeros: every rank must join the call, and Paddle has no buffer of size 0.
        filler = max(ALIGNMENT_BYTES // parts[0].element_size(), 1)
        flat = [part.reshape([-1]) if math.prod(part.shape) else paddle.zeros([filler], dtype) for part in parts]
        sizes = [math.prod(shape) or filler for shape in shapes]
        x, out = paddle.concat(flat), paddle.empty([sum(sizes)], dtype)
        task = dist.stream.alltoall_single(
            out,
            x,
            out_split_sizes=sizes,
            in_split_sizes=[part.shape[0] for part in flat],
            group=self.group,
            sync_op=False,
        )

        def unpack(received: Tensor) -> list[Tensor]:
            pieces, start = [], 0
            for shape, size in zip(shapes, sizes):
                piece = received[start : start + size]
                pieces.append(piece.reshape(shape) if math.prod(shape) else paddle.empty(shape, dtype))
                start += size
            return pieces

        return _after(task, out, x).then(unpack)


def _after(task: Any, out: Tensor, source: Tensor) -> Pending[Tensor]:
    def finish() -> Tensor:
        task.wait()
        return out

    return Pending(finish, buffers=source)
