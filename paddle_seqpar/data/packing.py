"""Cutting a corpus's documents into pieces of at most max_seq_len, and laying the pieces out in rows."""

from __future__ import annotations

import bisect
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .indexed import BLOCK, IGNORED_LABEL, Corpus, FileArray

_OPEN_ROWS = 64

Span = tuple[int, int]  # a first token, and the one after the last


class Piece(NamedTuple):
    """What attends to itself: a document, or one window of a long one. Both arrays are int64 [length]."""

    tokens: np.ndarray
    labels: np.ndarray


class Rows:
    """The rows that `write_rows` planned in `folder`."""

    def __init__(self, corpus: Corpus, folder: Path) -> None:
        self._tokens, self._labels = corpus.tokens, corpus.labels or corpus.tokens
        self._spans, self._ends = FileArray(folder / "spans", "<i8"), FileArray(folder / "ends", "<i8")
        self.counts = Counter[str](json.loads((folder / "counts.json").read_text()))

    def __len__(self) -> int:
        return self._ends.size

    def spans(self, row: int) -> list[Span]:
        ends = self._ends.mapped
        return self._spans.mapped.reshape(-1, 2)[ends[row - 1] if row else 0 : ends[row]].tolist()

    def pieces(self, row: int) -> list[Piece]:
        return [self.piece(*span) for span in self.spans(row)]

    def piece(self, start: int, stop: int) -> Piece:
        return Piece(*(np.array(each.mapped[start:stop], np.int64) for each in (self._tokens, self._labels)))


def write_rows(corpus: Corpus, part: Span, max_seq_len: int, packing: bool, frame: int, folder: Path) -> None:
    """Plans the rows of the corpus's tokens in `part`, and counts what was cut, truncated or dropped.

    Each piece leaves room for `frame` tokens that the objective adds.
    """
    counts = Counter(shifted_labels=_shifted_labels(corpus, part))
    pieces = _cut(corpus, part, max_seq_len - frame, counts)
    rows = pack(pieces, max_seq_len, lambda span: _length(span) + frame) if packing else ([piece] for piece in pieces)
    write_plan(rows, counts, folder)


def write_plan(rows: Iterable[list[Span]], counts: Counter[str], folder: Path) -> None:
    written = 0
    with (folder / "spans").open("wb") as spans, (folder / "ends").open("wb") as ends:
        for row in rows:
            written += len(row)
            spans.write(np.array(row, "<i8").tobytes())
            ends.write(written.to_bytes(8, "little"))
        for file in (spans, ends):
            file.flush()
            os.fsync(file.fileno())
    (folder / "counts.json").write_text(json.dumps(counts))


def _length(span: Span) -> int:
    return span[1] - span[0]


def pack(pieces: Iterable[Span], capacity: int, size: Callable[[Span], int] = _length) -> Iterator[list[Span]]:
    """Best fit among a few open rows. No piece is split, and memory does not grow with their number."""
    open_rows: list[tuple[int, list[Span]]] = []  # by rising free room
    for piece in pieces:
        tightest = bisect.bisect_left(open_rows, size(piece), key=lambda entry: entry[0])
        room, row = open_rows.pop(tightest) if tightest < len(open_rows) else (capacity, [])
        room -= size(piece)
        row.append(piece)
        if room < 2:
            yield row
        else:
            bisect.insort(open_rows, (room, row), key=lambda entry: entry[0])
        if len(open_rows) > _OPEN_ROWS:
            yield open_rows.pop(0)[1]
    yield from sorted(row for _, row in open_rows)


def _cut(corpus: Corpus, part: Span, max_seq_len: int, counts: Counter[str]) -> Iterator[Span]:
    """Plain documents become windows. One with its own labels is truncated: an answer is no use without its prompt."""
    for start, stop in _documents_in(corpus, part):
        counts["documents"] += 1
        if stop - start > max_seq_len and _has_own_labels(corpus, start, stop):
            counts.update(truncated_documents=1, truncated_tokens=stop - start - max_seq_len)
            stop = start + max_seq_len
        counts["windowed_documents"] += stop - start > max_seq_len
        for first in range(start, max(stop, start + 1), max_seq_len):
            last = min(first + max_seq_len, stop)
            if last - first > 1 and _has_target(corpus, first, last):
                counts["tokens"] += last - first
                yield first, last
            else:
                counts.update(dropped_pieces=1, dropped_tokens=last - first)


def _documents_in(corpus: Corpus, part: Span) -> Iterator[Span]:
    first, last = part
    for start, stop in corpus.spans():
        if start >= last and last < corpus.tokens.size:
            return
        if stop > first or start >= first:  # the second is for empty documents, which are counted too
            yield max(start, first), min(stop, last)


def _has_own_labels(corpus: Corpus, start: int, stop: int) -> bool:
    blocks = ((first, min(first + BLOCK, stop)) for first in range(start, stop, BLOCK))
    labels = corpus.labels
    return labels is not None and any((labels.read(*block) != corpus.tokens.read(*block)).any() for block in blocks)


def _shifted_labels(corpus: Corpus, part: Span) -> int:
    """How many labels are the next token, if most are that differ from their own. Otherwise that is chance."""
    differing = shifted = 0
    for start in range(*part, BLOCK) if corpus.labels else ():
        tokens = corpus.tokens.read(start, min(start + BLOCK + 1, part[1]))
        labels = (corpus.labels or corpus.tokens).read(start, start + len(tokens) - 1)
        differs = (labels != IGNORED_LABEL) & (labels != tokens[:-1])
        differing, shifted = differing + int(differs.sum()), shifted + int((differs & (labels == tokens[1:])).sum())
    return shifted if shifted >= max(2, differing / 2) else 0


def _has_target(corpus: Corpus, start: int, stop: int) -> bool:
    return corpus.labels is None or bool((corpus.labels.read(start + 1, stop) != IGNORED_LABEL).any())
