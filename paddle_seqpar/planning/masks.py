"""Attention masks by description. Every query sees one unbroken range of keys, so no mask is ever dense."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..errors import UsageError

PADDING = -1


class Span(NamedTuple):
    """The tokens or heads from `start` to `stop` (exclusive)."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def shifted(self, offset: int) -> Span:
        return Span(self.start + offset, self.stop + offset)


class Documents:
    """The documents of a batch, from ids `[batch, length]`: equal ids are one document, and -1 is padding."""

    def __init__(self, ids: np.ndarray, argument: str = "document_ids") -> None:
        if ids.ndim != 2 or ids.dtype.kind not in "iu":
            raise UsageError(f"{argument} must be integers of shape [batch, length], got {ids.dtype} {list(ids.shape)}")
        self.ids = ids.astype(np.int64)
        if self.ids.min(initial=0) < PADDING:
            raise UsageError(f"{argument} holds {self.ids.min()}; use 0 or more for a document and -1 for padding")
        self._runs = [_runs_by_id(row, f"{argument}[{index}]") for index, row in enumerate(self.ids)]

    @cached_property
    def digest(self) -> str:
        """Stands for the ids when two sets of documents are compared."""
        return f"{list(self.ids.shape)} {hashlib.blake2b(self.ids.tobytes(), digest_size=8).hexdigest()}"

    def extent_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the documents `ids` `[batch, n]` start and stop here: 0 and 0 for padding and absent ones."""
        starts, stops = np.zeros_like(ids), np.zeros_like(ids)
        for row, (known, run_starts, run_stops) in enumerate(self._runs):
            if known.size:
                at = np.searchsorted(known, ids[row]).clip(max=known.size - 1)
                found = known[at] == ids[row]
                starts[row], stops[row] = run_starts[at] * found, run_stops[at] * found
        return starts, stops

    def positions(self) -> np.ndarray:
        """Each token's place in its own document, `[batch, length]`; 0 on padding."""
        starts, _ = self.extent_of(self.ids)
        return (np.arange(self.ids.shape[1]) - starts) * (self.ids != PADDING)


def _runs_by_id(ids: np.ndarray, argument: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts = np.flatnonzero(np.diff(ids, prepend=PADDING - 1))
    stops = np.append(starts[1:], ids.size)
    order = np.argsort(ids[starts], kind="stable")
    order = order[ids[starts[order]] != PADDING]
    known = ids[starts[order]]
    repeats = np.flatnonzero(np.diff(known) == 0)
    if repeats.size:
        raise UsageError(
            f"{argument} returns to document {known[repeats[0]]} at token {starts[order[repeats[0] + 1]]}; "
            "a document must be one unbroken run, so move its tokens together or give each part its own id"
        )
    return known, starts[order], stops[order]


@dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each query sees.

    A query sees the keys of its own document that are fewer than `window` places away and, if `causal`, not after it.
    Give both sets of documents or neither. Query `i` stands at key place `i + query_shift`.
    """

    causal: bool = False
    window: int | None = None
    query_documents: Documents | None = None
    key_documents: Documents | None = None
    query_shift: int = 0

    @property
    def description(self) -> tuple[object, ...]:
        """Equal for equal masks, and small."""
        documents = (each and each.digest for each in (self.query_documents, self.key_documents))
        return self.causal, self.window, self.query_shift, *documents

    def key_ranges(self, queries: Span, keys: Span) -> np.ndarray:
        """For each query, the keys `[first, stop)` that it sees, counted from `keys.start`; (0, 0) for none.

        int32 `[rows, queries.size, 2]`, where `rows` is the batch size with documents and 1 without.
        """
        places = np.arange(*queries) + self.query_shift
        documents = (self.query_documents, self.key_documents)
        return _ranges(places, self.window, 1 if self.causal else self.window, *documents, queries, keys)

    def query_ranges(self, queries: Span, keys: Span) -> np.ndarray:
        """The same mask by column: for each key, the queries that see it, as int32 `[rows, keys.size, 2]`."""
        places = np.arange(*keys) - self.query_shift
        documents = (self.key_documents, self.query_documents)
        return _ranges(places, 1 if self.causal else self.window, self.window, *documents, keys, queries)


def _ranges(
    places: np.ndarray,
    reach_back: int | None,
    reach_ahead: int | None,
    own: Documents | None,
    other: Documents | None,
    own_span: Span,
    other_span: Span,
) -> np.ndarray:
    first, stop = (np.full((1, own_span.size), edge) for edge in other_span)
    if reach_back is not None:
        first = np.maximum(first, places - reach_back + 1)
    if reach_ahead is not None:
        stop = np.minimum(stop, places + reach_ahead)
    if own is not None and other is not None:
        document_first, document_stop = other.extent_of(own.ids[:, own_span.start : own_span.stop])
        first, stop = np.maximum(first, document_first), np.minimum(stop, document_stop)
    ranges = np.stack([first, stop], axis=-1) - other_span.start
    return (ranges * (first < stop)[..., None]).astype(np.int32)
