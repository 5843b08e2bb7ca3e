"""ZeRO's split of parameters over the sep x sharding ranks, and the collectives that move the pieces.

A parameter is cut by rows into slices, and each rank owns one piece of every slice. Small slices travel together in a
bucket, so no copy of all gradients or weights ever exists. A collective goes over sep and sharding in turn, which needs
no process group beside fleet's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from ..compat.tensors import view_rows
from ..planning.masks import Span
from ..planning.order import end_to_end
from .collectives import all_gather, all_reduce, broadcast, reduce_scatter
from .mesh import Mesh

PIECE_ELEMENTS = 2**22  # the most in a piece, unless one row has more, and in the slices that share a bucket


@dataclass(eq=False)
class Piece:
    """This rank's rows of one slice of a parameter. In the last slice they may be few or none."""

    parameter: Tensor
    slice: Span
    rows: Span
    length: int  # the elements of each rank's piece of this slice, with padding
    gradient: Any = None  # of the rows, once it is summed over the ranks

    @property
    def is_last(self) -> bool:
        return self.slice.stop == row_count(self.parameter)

    def shape(self, rows: Span) -> list[int]:
        return [rows.size, *self.parameter.shape[1:]]


def row_count(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.ndim else 1


def shard_rank(mesh: Mesh) -> tuple[int, int]:
    """(index, count) of this rank among those that split a parameter."""
    return mesh.sep.rank * mesh.sharding.nranks + mesh.sharding.rank, mesh.sep.nranks * mesh.sharding.nranks


def cut(parameter: Tensor, mesh: Mesh) -> list[Piece]:
    rank, ranks = shard_rank(mesh)
    rows, width = row_count(parameter), math.prod(parameter.shape[1:])
    if not rows * width:
        return []
    pieces, step = [], ranks * max(1, PIECE_ELEMENTS // width)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        each = -(-(stop - start) // ranks)
        own = Span(min(stop, start + rank * each), min(stop, start + (rank + 1) * each))
        pieces.append(Piece(parameter, Span(start, stop), own, each * width))
    return pieces


def buckets(pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Runs of pieces of one dtype, in order and alike on all ranks."""
    bucket: list[Piece] = []
    elements = 0
    for piece in pieces:
        size = math.prod(piece.shape(piece.slice))
        if bucket and (elements + size > PIECE_ELEMENTS or piece.parameter.dtype != bucket[0].parameter.dtype):
            yield bucket
            bucket, elements = [], 0
        bucket.append(piece)
        elements += size
    if bucket:
        yield bucket


def reduce_pieces(bucket: Sequence[Piece], slices: Sequence[Tensor], mesh: Mesh) -> Sequence[Tensor | None]:
    """A tensor for each slice -> this rank's rows of its sum over sep, sharding and dp; None for no rows."""
    ranks = shard_rank(mesh)[1]
    if ranks == mesh.dp.nranks == 1:
        return slices
    parts = [_padded(x, ranks * piece.length).reshape([ranks, -1]) for piece, x in zip(bucket, slices)]
    total = _joined(parts, axis=1)
    for group in (mesh.sep, mesh.sharding):
        total = reduce_scatter(total, group)
    total = all_reduce(total, mesh.dp).flatten()
    spans = end_to_end([piece.length for piece in bucket])
    return [_shaped(total, span.start, piece.shape(piece.rows)) for piece, span in zip(bucket, spans)]


def gather_pieces(bucket: Sequence[Piece], owned: Sequence[Tensor | None], dtype: Any, mesh: Mesh) -> list[Tensor]:
    """This rank's rows of each slice -> the whole slices."""
    parts = [
        paddle.zeros([piece.length], dtype) if x is None else _padded(x, piece.length)
        for piece, x in zip(bucket, owned)
    ]
    gathered = all_gather(all_gather(_joined(parts, axis=0), mesh.sharding), mesh.sep)
    by_rank = gathered.reshape([shard_rank(mesh)[1], -1])
    columns = by_rank.split([piece.length for piece in bucket], axis=1) if bucket[1:] else [by_rank]
    return [_shaped(x.contiguous().flatten(), 0, piece.shape(piece.slice)) for piece, x in zip(bucket, columns)]


def broadcast_from(owner: int, x: Tensor, mesh: Mesh) -> None:
    """Overwrites x with that of the rank whose `shard_rank` is `owner`."""
    sep_rank, sharding_rank = divmod(owner, mesh.sharding.nranks)
    if mesh.sep.rank == sep_rank:
        broadcast(x, sharding_rank, mesh.sharding)
    broadcast(x, sep_rank, mesh.sep)


def _padded(x: Tensor, length: int) -> Tensor:
    flat = x.flatten()
    return flat if flat.size == length else paddle.concat([flat, paddle.zeros([length - flat.size], x.dtype)])


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return paddle.concat(parts, axis) if parts[1:] else parts[0]


def _shaped(flat: Tensor, start: int, shape: list[int]) -> Any:
    return view_rows(flat, start, start + math.prod(shape)).reshape(shape) if shape[0] else None
