"""The all-to-all that trades one sharded axis for another. Its adjoint is the same trade, reversed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import paddle
from paddle import Tensor

from .. import distributed
from ..distributed import Group, Pending
from ..kernels import narrow
from ..planning.masks import Span
from ..planning.order import end_to_end
from ..sequence_parallel.pieces import add, concat, resized


class Deal(NamedTuple):
    """The span of an axis that each rank holds. Spans may be empty, and may overlap."""

    axis: int
    spans: Sequence[Span]


Blocks = list[tuple[Span, Tensor]]


def start_exchange(
    tensors: Sequence[Tensor], held: Sequence[Deal], wanted: Sequence[Deal], group: Group
) -> Pending[list[Blocks]]:
    """Turn tensors of one dtype that are dealt as `held` into ones dealt as `wanted`, in a single collective.

    Each tensor starts with this rank's span of the held axis (the rest is padding) and is whole along the wanted one.
    For each, the result lists the blocks that came in, with their spans of the held axis, for `join`.
    """
    me, dtype = group.rank, tensors[0].dtype
    deals = list(zip(tensors, held, wanted))

    def outgoing(rank: int) -> list[Tensor]:
        return [
            narrow(narrow(x, want.axis, want.spans[rank]), have.axis, Span(0, have.spans[me].size))
            for x, have, want in deals
            if want.spans[rank].size and have.spans[me].size
        ]

    def incoming(rank: int) -> list[list[int]]:
        return [
            resized(resized(x.shape, want.axis, want.spans[me].size), have.axis, have.spans[rank].size)
            for x, have, want in deals
        ]

    def packed(blocks: list[Tensor]) -> Tensor:
        return concat([block.reshape([-1]) for block in blocks], 0) if blocks else paddle.empty([0], dtype)

    ranks = range(group.nranks)
    own, shapes = iter(outgoing(me)), [incoming(rank) for rank in ranks]
    places = [end_to_end(map(math.prod, shapes[rank])) for rank in ranks]
    sending = distributed.start_all_to_all(
        [packed([] if rank == me else outgoing(rank)) for rank in ranks],
        [[0 if rank == me else places[rank][-1].stop] for rank in ranks],
        group,
    )

    def unpacked(messages: list[Tensor]) -> list[Blocks]:
        return [
            [
                (have.spans[r], next(own) if r == me else narrow(messages[r], 0, places[r][n]).reshape(shapes[r][n]))
                for r in ranks
                if places[r][n].size
            ]
            for n, have in enumerate(held)
        ]

    return sending.then(unpacked)


def join(blocks: Blocks, axis: int) -> Tensor:
    """The blocks in the order of their spans, summed where those overlap."""
    edges = sorted({edge for span, _ in blocks for edge in span})
    segments = []
    for start, stop in pairwise(edges):
        covering = [(span, x) for span, x in blocks if span.start <= start and stop <= span.stop]
        segments.append(reduce(add, (narrow(x, axis, Span(start, stop).shifted(-span.start)) for span, x in covering)))
    return concat(segments, axis)
