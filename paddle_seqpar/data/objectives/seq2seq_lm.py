"""T5's data: rows with source and target, or plain text for span corruption."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ...schedule.masks import Documents
from ..documents import first_row
from ..files import DataFiles
from ..indexed import IGNORED_LABEL, CorpusWriter
from ..readers import Row
from .base import Batch, BatchExtent, Excerpt, ObjectiveData, Room, Sample, joined, packed, unpacked
from .framed import ExampleData, FramedData


class Seq2SeqData(FramedData):
    """Span corruption, unless the files have sources and targets."""

    segments = 1

    def for_files(self, data: DataFiles) -> ObjectiveData:
        has_targets = not data.indexed and first_row(self.config, data.files).keys() & {"source", "target"}
        return SourceTargetData(self.config) if has_targets else self

    def sample(self, passages: list[Any], seed: int) -> Sample:
        """input_ids and document_ids [source length]; labels and decoder_document_ids [target length]."""
        random = np.random.default_rng(seed)
        documents = [
            {"input_ids": joined(self._start, source, self._end), "labels": joined(target, self._end)}
            for source, target in (self._source_and_target(passage, random) for passage in passages)
        ]
        return packed(documents, decoder_document_ids="labels")

    def excerpts(self, sample: Sample) -> Iterator[list[Excerpt]]:
        for source, target in zip(unpacked(sample, "input_ids"), unpacked(sample, "labels", "decoder_document_ids")):
            yield [Excerpt.untrained("source", source), Excerpt("target", target, target != IGNORED_LABEL)]

    def extent(self, batch: Batch) -> BatchExtent:
        target = super().extent(batch | {"document_ids": batch["decoder_document_ids"]})
        target.source = BatchExtent(Documents(batch["document_ids"]))
        return target

    @cached_property
    def _sentinels(self) -> np.ndarray:
        found = (self._special(f"<extra_id_{number}>") for number in itertools.count())
        sentinels = list(itertools.takewhile(lambda token: token is not None, found))
        if not sentinels:
            raise self._lacks("<extra_id_0>")
        return np.array(sentinels, np.int64)

    def _source_and_target(self, passage: Any, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A long text has more spans than there are sentinels, so those repeat in order."""
        tokens = self._bare(passage)
        noise = self._chosen_count(len(tokens))
        kept = len(tokens) - noise
        spans = min(max(1, round(noise / self.config.mean_noise_span_length)), noise, kept + 1)
        # Where each span starts among the dropped tokens, and where it was among the kept ones.
        starts = np.append(0, 1 + np.sort(random.choice(noise - 1, spans - 1, replace=False)))
        gaps = np.sort(random.choice(kept + 1, spans, replace=False))
        dropped = np.arange(noise) + np.repeat(gaps, np.diff(starts, append=noise))
        sentinels = np.resize(self._sentinels, spans)
        return np.insert(np.delete(tokens, dropped), gaps, sentinels), np.insert(tokens[dropped], starts, sentinels)


class SourceTargetData(ExampleData, Seq2SeqData):
    group_size, needs = 2, "source and target"

    def add_row(self, row: Row, corpus: CorpusWriter) -> list[str]:
        self._add_group(corpus, (self._ids(row, "source"), None), (self._ids(row, "target"), None))
        return self._unread(row, "source", "target")

    def _source_and_target(self, passage: Any, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return passage[0].tokens[: self._limit - self.frame], passage[1].tokens[: self._limit - len(self._end)]

    def room_for(self, *lengths: int) -> Room:
        whole = lengths[0] + self.frame, lengths[1] + len(self._end)
        kept = [min(length, self._limit) for length in whole]
        return Room(max(kept), max(kept), sum(kept), sum(whole) - sum(kept))
