"""The half of an objective that needs no Paddle: from rows to a corpus, to samples, and the work in a batch."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...schedule.masks import PADDING, Documents
from ..documents import DocumentWriter
from ..files import DataFiles
from ..indexed import IGNORED_LABEL, Corpus, CorpusWriter, Ids
from ..packing import Limits, Passage, cut_documents, read_passage, write_plan
from ..shares import Share

Sample = dict[str, np.ndarray]  # the arrays of one sequence
Batch = dict[str, np.ndarray]  # samples, padded and stacked


class Excerpt(NamedTuple):
    """A named part of a document. `ids` is int64 [length], and `trained` is bool [length]."""

    name: str
    ids: np.ndarray
    trained: np.ndarray

    @classmethod
    def untrained(cls, name: str, ids: np.ndarray) -> Excerpt:
        return cls(name, ids, np.zeros(len(ids), bool))


class BatchExtent:
    """The `Extent` of a real batch. `hidden` counts, for each token, the earlier ones that it does not see."""

    def __init__(self, documents: Documents) -> None:
        self.documents, self._real, self.source = documents, documents.ids != PADDING, self
        self.tokens = self.predicted = int(self._real.sum())
        self.hidden: np.ndarray | int = 0

    def pairs(self, causal: bool, window: int | None = None, keys: Any = None) -> int:
        starts, stops = (keys or self).documents.extent_of(self.documents.ids)
        seen = self.documents.positions() - self.hidden + 1 if causal else stops - starts
        return int(np.minimum(seen[self._real], window or seen.max()).sum())


class ObjectiveData(DocumentWriter):
    """By itself it takes each row as documents, and cuts long ones into windows. Making one reads no file."""

    needs_tokenizer: ClassVar[bool] = False  # even for data that is tokenized already
    has_reference: ClassVar[bool] = False  # whether the loss compares the model with its starting weights
    has_own_head: ClassVar[bool] = False  # whether its head takes the place of the pretrained model's
    predicts_next: ClassVar[bool] = True  # whether a token is predicted from those before it, so the first never is

    @property
    def predicted_share(self) -> float:
        """Of the tokens, the most that get logits."""
        return 1

    @cached_property
    def limits(self) -> Limits:
        return Limits.of(self.config)

    @cached_property
    def frame(self) -> int:
        """How many tokens `sample` may put around a passage."""
        return 0

    def for_files(self, data: DataFiles) -> ObjectiveData:
        """What reads these files, where an objective takes several kinds."""
        return self

    def to_prepare(self) -> DocumentWriter:
        """What the `prepare` command writes with."""
        return self

    def plan(self, corpus: Corpus, share: Share, name: str, folder: Path) -> None:
        """Lays out that share of the corpus in sequences. Errors call it by `name`."""
        spans = cut_documents(corpus, *share.documents(corpus), self.limits, self.frame, name, counts := Counter[str]())
        write_plan(spans, lambda span: span[1] - span[0] + self.frame, self.limits, counts, folder)

    def read(self, corpus: Corpus, start: int, stop: int) -> Any:
        """The passage that a span of the plan stands for."""
        return read_passage(corpus, start, stop)

    def sample(self, passages: list[Any], seed: int) -> Sample:
        """The arrays that the model trains on. What is random depends only on the seed."""
        raise NotImplementedError

    def excerpts(self, sample: Sample) -> Iterator[list[Excerpt]]:
        """The parts of each of its documents. A token is trained if the loss asks the model for it."""
        for ids, labels in zip(unpacked(sample, "input_ids"), unpacked(sample, "labels")):
            trained = labels != IGNORED_LABEL
            trained[0] &= not self.predicts_next
            yield [Excerpt("", ids, trained)]

    def probe(self, batch: Batch) -> Batch:
        """As little of a batch as shows whether the weights still work."""
        return batch

    def extent(self, batch: Batch) -> BatchExtent:
        extent = BatchExtent(Documents(batch["document_ids"]))
        extent.predicted = int((batch["labels"] >= 0).sum()) if "labels" in batch else extent.tokens
        return extent

    def count_tokens(self, batch: Batch) -> int:
        return sum(int((ids != PADDING).sum()) for name, ids in batch.items() if name.endswith("document_ids"))

    def count_flops(self, batch: Batch, trained: float = 1.0) -> float:
        return self.config.architecture.flops(self.extent(batch), trained)


class Room(NamedTuple):
    """What a group of documents takes up, in tokens."""

    reach: int  # of its positions
    length: int  # in a sequence
    tokens: int
    lost: int = 0  # by truncation


class GroupedData(ObjectiveData):
    """Writes each row as a group of documents that stay together. Group n is the span from n to n + 1."""

    group_size: ClassVar[int]

    @property
    def identity(self) -> list[Any]:
        return [*super().identity, self.limits]

    def plan(self, corpus: Corpus, share: Share, name: str, folder: Path) -> None:
        groups = np.fromiter((stop - start for start, stop in corpus.spans()), np.int64).reshape(-1, self.group_size)
        chosen = np.flatnonzero(np.fromiter(share.chosen(len(groups)), bool))
        rooms = np.fromiter(itertools.chain.from_iterable(self.room_for(*x.tolist()) for x in groups[chosen]), np.int64)
        _, lengths, tokens, lost = rooms.reshape(-1, len(Room._fields)).T
        counts = Counter(documents=len(chosen), tokens=int(tokens.sum()))
        counts.update(truncated_documents=int((lost > 0).sum()), truncated_tokens=int(lost.sum()))
        spans = ((number, number + 1) for number in map(int, chosen))
        write_plan(spans, lambda span: int(lengths[chosen.searchsorted(span[0])]), self.limits, counts, folder)

    def read(self, corpus: Corpus, start: int, stop: int) -> list[Passage]:
        edges = map(corpus.document_start, range(self.group_size * start, self.group_size * stop + 1))
        return [read_passage(corpus, *span) for span in itertools.pairwise(edges)]

    def room_for(self, *lengths: int) -> Room:
        raise NotImplementedError

    def _add_group(self, corpus: CorpusWriter, *documents: tuple[Ids, Ids | None]) -> None:
        """Each document is its ids, and its labels if it has any."""
        if self.limits.is_past_range(reach := self.room_for(*(len(ids) for ids, _ in documents)).reach):
            raise self.limits.refusal("it", reach)
        for ids, labels in documents:
            corpus.add(ids, labels)
            corpus.end_document()


def packed(documents: list[Sample], **numbered: str) -> Sample:
    """The documents' arrays end to end, with their numbers: in document_ids, and under other names for other arrays."""
    row = {name: np.concatenate([document[name] for document in documents]) for name in documents[0]}
    for name, like in {"document_ids": "input_ids", **numbered}.items():
        row[name] = np.repeat(np.arange(len(documents), dtype=np.int64), [len(each[like]) for each in documents])
    return row


def unpacked(sample: Sample, name: str, numbers: str = "document_ids") -> list[np.ndarray]:
    """Each document's part of one array."""
    return np.split(sample[name], np.flatnonzero(np.diff(sample[numbers])) + 1)


def joined(*parts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int64) for part in parts])
