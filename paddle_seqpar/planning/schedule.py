"""The chunk schedule: which pairs of chunks run, in what order, and when each chunk is needed.

Attention works on one or more streams of tokens, such as a sequence, the memory it cross-attends to, or shared text.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .masks import Mask, Span
from .order import TokenOrder

Masks = Mapping[tuple[int, int], Mask]  # by (stream of the queries, stream of the keys)


class Chunk(NamedTuple):
    stream: int
    number: int


class Tile(NamedTuple):
    """An unbroken run of a chunk's tokens. An interleaved chunk is one tile."""

    chunk: Chunk
    span: Span


class Row(NamedTuple):
    """A tile of queries, and the tiles of keys of which it sees any."""

    queries: Tile
    keys: tuple[Tile, ...]


class Step(NamedTuple):
    """The work on one chunk of queries. No earlier step needs a chunk in `arrive`, and no later one in `retire`."""

    chunk: Chunk
    rows: tuple[Row, ...]
    arrive: tuple[Chunk, ...]
    retire: tuple[Chunk, ...]


class Schedule(NamedTuple):
    """Backward runs from the last chunk, so that under a causal mask each step finishes its own keys' gradients."""

    forward: tuple[Step, ...]
    backward: tuple[Step, ...]


def make_schedule(orders: Sequence[TokenOrder], masks: Masks) -> Schedule:
    """The schedule for streams with these token orders. Fully masked pairs of tiles are left out."""
    chunks = [Chunk(stream, number) for stream, order in enumerate(orders) for number in range(len(order.pieces))]
    tiles = {chunk: [Tile(chunk, span) for span in orders[chunk.stream].spans(chunk.number)] for chunk in chunks}
    in_sequence = [
        sorted((tile for chunk in chunks if chunk.stream == stream for tile in tiles[chunk]), key=lambda t: t.span)
        for stream in range(len(orders))
    ]

    def row_of(queries: Tile) -> Row:
        keys: list[Tile] = []
        for (query_stream, key_stream), mask in masks.items():
            if query_stream == queries.chunk.stream:
                keys += _visible_tiles(mask, queries.span, in_sequence[key_stream])
        return Row(queries, tuple(keys))

    query_streams = {stream for stream, _ in masks}
    work = [(chunk, tuple(map(row_of, tiles[chunk]))) for chunk in chunks if chunk.stream in query_streams]
    return Schedule(_with_lifetimes(work, chunks), _with_lifetimes(work[::-1], chunks))


def pairs_of(steps: Sequence[Step]) -> list[tuple[Tile, Tile]]:
    """Every (queries, keys) pair of tiles, in the order in which they run."""
    return [(row.queries, keys) for step in steps for row in step.rows for keys in row.keys]


def _visible_tiles(mask: Mask, queries: Span, tiles: Sequence[Tile]) -> list[Tile]:
    ranges = mask.key_ranges(queries, Span(0, tiles[-1].span.stop)).reshape(-1, 2)
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    starts = [tile.span.start for tile in tiles]
    opened = np.bincount(np.searchsorted(starts, ranges[:, 0], "right") - 1, minlength=len(tiles) + 1)
    closed = np.bincount(np.searchsorted(starts, ranges[:, 1], "left"), minlength=len(tiles) + 1)
    return [tiles[index] for index in np.flatnonzero(np.cumsum(opened - closed)).tolist()]


def _with_lifetimes(work: Sequence[tuple[Chunk, tuple[Row, ...]]], chunks: Sequence[Chunk]) -> tuple[Step, ...]:
    first: dict[Chunk, int] = {}
    last: dict[Chunk, int] = {}
    for index, (own, rows) in enumerate(work):
        for chunk in (own, *(keys.chunk for row in rows for keys in row.keys)):
            first.setdefault(chunk, index)
            last[chunk] = index
    arrive: list[list[Chunk]] = [[] for _ in work]
    retire: list[list[Chunk]] = [[] for _ in work]
    for chunk in chunks:  # keys that nobody sees pass through the last step, to get their gradient of zero
        arrive[first.get(chunk, -1)].append(chunk)
        retire[last.get(chunk, -1)].append(chunk)
    return tuple(Step(own, rows, tuple(arrive[i]), tuple(retire[i])) for i, (own, rows) in enumerate(work))
