"""The sequences of a split: every source's rows, blended, as the arrays that the objective trains on."""

from __future__ import annotations

import bisect
import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from ..config.schema import Config
from ..errors import UsageError
from ..planning.seeds import derive_seed
from .documents import Progress
from .labels import with_classifier
from .objectives import Objective, Sample, choose_objective, next_token_sample
from .order import shuffled
from .packing import Piece, Rows
from .sources import open_rows


class _Source:
    """The rows of one data path, numbered through its corpora."""

    def __init__(self, parts: list[Rows]) -> None:
        self._parts = parts
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))
        self.counts = sum((part.counts for part in parts), Counter[str]())

    def __len__(self) -> int:
        return self._starts[-1]

    def pieces(self, row: int) -> list[Piece]:
        part, row = _locate(self._starts, row)
        return self._parts[part].pieces(row)


class Samples:
    """One epoch of sequences, each of at most max_seq_len tokens and not padded.

    With `weights`, each source has that share of the epoch. One that is too large for its share goes on where it
    stopped in the next epoch, and one that is too small repeats.
    """

    def __init__(
        self, sources: list[_Source], weights: Sequence[float], seed: int, objective: Objective = next_token_sample
    ) -> None:
        self._sources, self._blended, self._seed, self.objective = sources, bool(weights), seed, objective
        total, weights = sum(map(len, sources)), weights or [len(source) for source in sources]
        self._starts = [round(total * edge / sum(weights)) for edge in itertools.accumulate(weights, initial=0.0)]
        self.counts = sum((source.counts for source in sources), Counter[str]())

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        return self.draw(range(len(self))[index], epoch=0)

    def draw(self, index: int, epoch: int) -> Sample:
        number, row = _locate(self._starts, index)
        source = self._sources[number]
        if self._blended:
            lap, row = divmod(epoch * (self._starts[number + 1] - self._starts[number]) + row, len(source))
            row = shuffled(row, len(source), self._seed, "blend", number, lap)
        return self.objective(source.pieces(row), derive_seed(self._seed, "sample", epoch, index))


def _locate(starts: list[int], index: int) -> tuple[int, int]:
    """Which of the ranges that begin at `starts` holds `index`, and where."""
    number = bisect.bisect_right(starts, index) - 1
    return number, index - starts[number]


def open_samples(
    config: Config, split: Literal["train", "eval"], *, progress: Progress | None = None, report: bool = True
) -> Samples:
    """The samples of a split. Its files are checked whole, and tokenized once for all ranks and later runs."""
    config = with_classifier(config)
    weights = config.train_dataset_prob if split == "train" else ()
    if split == "train" or (config.has_eval_data and not config.eval_dataset_path):
        config.require(split, "train_dataset_path")
        paths, share = config.train_dataset_path, int(split == "eval") if config.split else None
        if config.train_dataset_prob:
            paths = tuple(itertools.compress(paths, config.train_dataset_prob))
            weights = tuple(filter(None, weights))
    else:
        config.require(split, "eval_dataset_path")
        paths, share = config.eval_dataset_path, None
    sources = [_Source(open_rows(config, path, share, progress)) for path in paths]
    for path, source in zip(paths, sources):
        if not len(source):
            raise UsageError(
                f"{path} gives nothing to {'train' if split == 'train' else 'evaluate'} on: "
                f"{'; '.join([_summary(source.counts, 0), *_losses(source.counts, config.max_seq_len)])}"
            )
    samples = Samples(sources, weights, config.seed, choose_objective(config))
    for source in sources:  # so that a tokenizer that lacks something is refused now
        samples.objective(source.pieces(0), 0)
    if report:
        log = logging.getLogger("paddle_seqpar")
        log.info(f"{split} data: {_summary(samples.counts, len(samples))}")
        for loss in _losses(samples.counts, config.max_seq_len):
            log.warning(f"{split} data: {loss}")
    return samples


def _summary(counts: Counter[str], rows: int) -> str:
    cut = f" ({counts['windowed_documents']:,} cut into windows)" if counts["windowed_documents"] else ""
    documents, tokens = _counted(counts["documents"], "document"), _counted(counts["tokens"], "token")
    return f"{documents}{cut}, {tokens}, {_counted(rows, 'sequence')}"


def _losses(counts: Counter[str], max_seq_len: int) -> list[str]:
    losses = []
    if counts["truncated_documents"]:
        losses.append(
            f"{_counted(counts['truncated_documents'], 'labelled document')} truncated to max_seq_len {max_seq_len}, "
            f"losing {_counted(counts['truncated_tokens'], 'token')}"
        )
    if counts["dropped_pieces"]:
        losses.append(
            f"documents or windows dropped for having no label after their first token: {counts['dropped_pieces']:,}, "
            f"with {_counted(counts['dropped_tokens'], 'token')}"
        )
    return losses


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
