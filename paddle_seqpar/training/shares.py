"""Each parameter's rows dealt evenly to the ranks of a group, and the collectives that move them.

Small tensors travel together in buckets and a large one alone, so no copy of all the gradients ever exists.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import paddle
from paddle import Tensor

from .. import distributed
from ..distributed.param_group import drop_gradient, gradient_of
from ..planning.masks import Span
from ..planning.order import end_to_end
from ..sequence_parallel.pieces import concat, pad_to

BUCKET_ELEMENTS = 2**22


def row_count(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.ndim else 1


def view_rows(tensor: Tensor, rows: Span) -> Tensor:
    """Those rows of the tensor, in the same memory. A scalar is one row, `[1]`."""
    if tensor.ndim:
        return tensor._slice(*rows)
    view = paddle.empty([1], tensor.dtype)
    tensor._share_buffer_to(view)
    return view


def share_of(tensor: Tensor, group: distributed.Group) -> Span:
    """This rank's rows. The last ranks' shares may be short or empty."""
    rows, each = row_count(tensor), _rows_each(tensor, group)
    return Span(min(rows, group.rank * each), min(rows, (group.rank + 1) * each))


def scatter_gradients(parameters: Sequence[Tensor], group: distributed.Group) -> list[Tensor]:
    """The gradient of this rank's share of each parameter, summed over the group, and padded if the share is short.

    The whole gradients are freed on the way.
    """
    if group.nranks == 1:
        return [gradient_of(parameter) for parameter in parameters]
    shares = []
    for bucket in _buckets(parameters):
        lengths = [_rows_each(p, group) * (p.size // row_count(p)) for p in bucket]
        parts = [
            pad_to(gradient_of(p).flatten(), 0, n * group.nranks).reshape([group.nranks, n])
            for p, n in zip(bucket, lengths)
        ]
        summed = distributed.reduce_scatter(concat(parts, axis=1), group).flatten()
        for parameter, span in zip(bucket, end_to_end(lengths)):
            shares.append(view_rows(summed, span).reshape([-1, *parameter.shape[1:]]))
            drop_gradient(parameter)
    return shares


def gather_weights(parameters: Sequence[Tensor], group: distributed.Group) -> None:
    """Overwrites the rows of each parameter that other ranks updated."""
    if group.nranks == 1:
        return
    for bucket in _buckets(parameters):
        lengths = [_rows_each(p, group) * (p.size // row_count(p)) for p in bucket]
        parts = [_own_part(p, group, n) for p, n in zip(bucket, lengths)]
        gathered = distributed.all_gather(concat(parts, axis=0), group).reshape([group.nranks, -1])
        for parameter, span in zip(bucket, end_to_end(lengths)):
            flat = gathered[:, span.start : span.stop].contiguous().flatten()
            paddle.assign(view_rows(flat, Span(0, parameter.size)).reshape(parameter.shape), parameter)


def sum_in_place(tensors: Sequence[Tensor], group: distributed.Group) -> None:
    if group.nranks == 1:
        return
    for bucket in _buckets(tensors):
        if len(bucket) == 1:
            distributed.all_reduce(bucket[0], group)
            continue
        summed = distributed.all_reduce(paddle.concat([tensor.flatten() for tensor in bucket]), group)
        for tensor, span in zip(bucket, end_to_end([tensor.size for tensor in bucket])):
            paddle.assign(view_rows(summed, span).reshape(tensor.shape), tensor)


def _rows_each(tensor: Tensor, group: distributed.Group) -> int:
    return -(-row_count(tensor) // group.nranks)


def _own_part(parameter: Tensor, group: distributed.Group, length: int) -> Tensor:
    rows = share_of(parameter, group)
    if not rows.size:
        return paddle.zeros([length], parameter.dtype)
    return pad_to(view_rows(parameter, rows).flatten(), 0, length)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of tensors of one dtype, in order."""
    bucket: list[Tensor] = []
    elements = 0
    for tensor in tensors:
        if bucket and (elements + tensor.size > BUCKET_ELEMENTS or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, elements = [], 0
        bucket.append(tensor)
        elements += tensor.size
    if bucket:
        yield bucket
