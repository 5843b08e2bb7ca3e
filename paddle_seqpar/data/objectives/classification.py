"""Rows with text, perhaps text_pair, and label."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ..indexed import CorpusWriter
from ..packing import Passage
from ..readers import Row
from .base import Excerpt, Room, Sample, packed, unpacked
from .framed import ExampleData
from .labels import LabelEncoder


class ClassificationData(ExampleData):
    """A group is a text, its pair (which may be empty), and a document whose labels hold the label's float32 bits."""

    group_size, needs, has_own_head = 3, "text and label", True

    @property
    def predicted_share(self) -> float:
        return 0

    @cached_property
    def _labels(self) -> LabelEncoder:
        return LabelEncoder(self.config)

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, self._labels.identity]

    def sample(self, passages: list[list[Passage]], seed: int) -> Sample:
        """input_ids, token_type_ids and document_ids [length]; labels [documents] or [documents, num_labels]."""
        return packed([self._document(*group) for group in passages])

    def excerpts(self, sample: Sample) -> Iterator[list[Excerpt]]:
        for ids, label in zip(unpacked(sample, "input_ids"), sample["labels"].tolist()):
            yield [Excerpt.untrained(f"label {label}", ids)]

    def _document(self, text: Passage, pair: Passage, stored: Passage) -> Sample:
        first, second, _ = self._kept(len(text.tokens), len(pair.tokens))
        label = stored.labels.astype(np.int32).view(np.float32)
        labels = label[None] if self._labels.shape else label.astype(np.int64)
        return self._segments(text.tokens[:first], pair.tokens[:second]) | {"labels": labels}

    def add_row(self, row: Row, corpus: CorpusWriter) -> list[str]:
        text, pair = self._ids(row, "text"), self._ids(row, "text_pair") if row.get("text_pair") else []
        bits = self._labels.encode(row).ravel().view(np.int32)
        self._add_group(corpus, (text, None), (pair, None), (np.zeros_like(bits), bits))
        return self._unread(row, "text", "text_pair", "label", "labels")

    def _kept(self, first: int, second: int) -> tuple[int, int, int]:
        """The tokens of the text, of its pair and of their frame. The longer text is cut first."""
        frame = len(self._start) + len(self._end) * (2 if second else 1)
        room = self._limit - frame
        first = min(first, max(room - second, room - room // 2))
        return first, min(second, room - first), frame

    def room_for(self, *lengths: int) -> Room:
        kept = self._kept(*lengths[:2])
        return Room(sum(kept), sum(kept), sum(kept), sum(lengths[:2]) - sum(kept[:2]))
