"""What a run would train on, for a person to read: decoded samples, an epoch's figures, and the rows that are cut."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from ..config.schema import Config
from ..errors import UsageError
from ..requirements import MissingPackageError
from ..schedule.order import round_up
from .documents import data_rows
from .files import DataFiles
from .indexed import Ids
from .objectives import objective_data
from .objectives.base import GroupedData, ObjectiveData, Sample
from .readers import is_text_file
from .tokenizer import load_tokenizer

_EDGE_TOKENS, _EDGE_LINES = 40, 6  # what is shown of each end of something long
_MOST_TOKENS, _MOST_DOCUMENTS = 10**8, 10**5  # that are counted, which takes seconds


def sample_text(config: Config, sample: Sample, whole: bool = False) -> str:
    """A line for each stretch of trained or untrained tokens. Quoting shows line breaks and control codes."""
    decode, documents = _decoder(config), list(objective_data(config).excerpts(sample))
    blocks = []
    for number, excerpts in enumerate(documents if whole else documents[:1], 1):
        stretches = [(each, span) for each in excerpts for span in _stretches(each.trained)]
        hidden = 0 if whole else max(len(stretches) - 2 * _EDGE_LINES, 0)
        del stretches[_EDGE_LINES : _EDGE_LINES + hidden]
        lines, width = [], max(len(each.name) for each in excerpts)
        for (name, ids, trained), (start, stop) in stretches:
            if whole or stop - start <= 3 * _EDGE_TOKENS:
                text = decode(ids[start:stop])
            else:
                text = f"{decode(ids[start : start + _EDGE_TOKENS])} ... {decode(ids[stop - _EDGE_TOKENS : stop])}"
            mark = "TRAINED" if trained[start] else "context"
            lines.append(f"  {name:{width + bool(width)}}{mark} {stop - start:7,}  {text}")
        if hidden:
            lines.insert(_EDGE_LINES, f"  ... {hidden:,} more lines")
        tokens = sum(len(each.ids) for each in excerpts)
        blocks += [f"document {number} of {len(documents):,} in its sequence, with {tokens:,} tokens:", *lines]
    return "\n".join(blocks)


def _stretches(trained: np.ndarray) -> list[tuple[int, int]]:
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(trained)]
    return [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]


def _decoder(config: Config) -> Callable[[np.ndarray], str]:
    """Data that is ids already may have no tokenizer that can read it."""
    with suppress(UsageError, MissingPackageError):
        tokenizer = load_tokenizer(config)
        known = tokenizer.text_vocab_size
        return lambda ids: (
            repr(tokenizer.decode(ids.tolist(), special=True))
            if {*ids[ids >= known].tolist()} <= tokenizer.special_ids
            else str(ids.tolist())
        )
    return lambda ids: str(ids.tolist())


@dataclass
class Totals:
    """Of the first `sequences` of an epoch. `slots` are the places of their micro-batches, padding included."""

    sequences: int = 0
    tokens: int = 0
    trained: int = 0
    slots: int = 0
    lengths: Counter[int] = field(default_factory=Counter)  # of the documents


def count(config: Config, samples: Iterator[Sample]) -> Totals:
    """`samples` are in the order of training. Of large data, only the first are counted."""
    totals, rows, objective = Totals(), config.per_device_train_batch_size, objective_data(config)
    sep, mp, documents = config.sep_parallel_size, config.tensor_model_parallel_size, 0
    while (
        totals.tokens < _MOST_TOKENS and documents < _MOST_DOCUMENTS and (batch := [*itertools.islice(samples, rows)])
    ):
        for excerpts in (document for sample in batch for document in objective.excerpts(sample)):
            totals.lengths[length := sum(len(each.ids) for each in excerpts)] += 1
            totals.trained += sum(int(each.trained.sum()) for each in excerpts)
            totals.tokens, documents = totals.tokens + length, documents + 1
        totals.sequences += len(batch)
        for name in batch[0].keys() & {"document_ids", "decoder_document_ids"}:
            totals.slots += rows * round_up(max(2, *(len(sample[name]) for sample in batch)), sep * mp)
    return totals


def uses_template(config: Config, data: DataFiles, rows: int) -> bool:
    """Whether the chat template lays out any of the first `rows`."""
    objective = objective_data(config).for_files(data)
    return any(objective.chat for _ in itertools.islice(_tokenized_rows(objective, data), rows))


def cut_rows(config: Config, data: DataFiles) -> Iterator[str]:
    """The place and fate of each row that loses tokens to max_seq_len. It tokenizes the files as far as it is read."""
    objective = objective_data(config).for_files(data)
    for place, documents in _tokenized_rows(objective, data):
        lengths = [length for length, _ in documents]
        if not isinstance(objective, GroupedData):
            room = objective.limits.length - objective.frame
            lost = sum(max(length - room, 0) for length, is_labelled in documents if is_labelled)
        elif documents:
            lost = objective.room_for(*lengths).lost
        else:
            yield f"{place} is left out"
            continue
        if lost:
            yield f"{place} loses {lost:,} tokens"


def _tokenized_rows(objective: ObjectiveData, data: DataFiles) -> Iterator[tuple[str, Sequence[tuple[int, bool]]]]:
    """A text file is passed over, as it has no template and is never truncated."""
    for place, row in itertools.islice(data_rows(objective.config, data.files), data.max_rows):
        lengths = _Lengths()
        if not is_text_file(row):
            objective.add_row(row, cast(Any, lengths))
        yield place, lengths.documents


class _Lengths:
    """A `CorpusWriter` that keeps only each document's length, and whether it has labels of its own."""

    def __init__(self) -> None:
        self.documents: list[tuple[int, bool]] = []
        self._length, self._is_labelled = 0, False

    def add(self, ids: Ids, labels: Ids | None = None) -> None:
        self._length += len(ids)
        self._is_labelled |= labels is not None and not np.array_equal(ids, labels)

    def end_document(self) -> None:
        self.documents.append((self._length, self._is_labelled))
        self._length, self._is_labelled = 0, False
