"""One batch as this rank sees it: all that a model's stages need besides the hidden states."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor

from .. import distributed
from ..config.architecture import Architecture
from ..context_parallel.batch import IGNORED_LABEL, on_host, shard_batch
from ..context_parallel.layout import SequenceLayout
from ..errors import UsageError
from ..kernels import narrow
from ..planning.masks import Documents


@dataclass(frozen=True)
class Context:
    layout: SequenceLayout
    documents: Documents | None
    local: Mapping[str, Any]  # what shard_batch made
    tokens: list[Tensor]  # for each chunk, this sep rank's ids [batch, piece], the same on its mp ranks
    positions: list[Tensor]  # likewise
    labels: Tensor  # those of all the mp ranks' tokens, by rank
    counts: dict[str, int]  # of the whole sequences, for each term of the loss

    @property
    def batch_size(self) -> int:
        return self.labels.shape[0]

    @property
    def document_ids(self) -> np.ndarray:
        """Whole, `[batch, length]`; a row is one document unless the batch said otherwise."""
        shape = (self.batch_size, self.layout.seq_len)
        return np.zeros(shape, np.int64) if self.documents is None else self.documents.ids


@contextmanager
def agreement_in_replica(subject: str) -> Iterator[dict[str, Any]]:
    """`distributed.agreement` among all the ranks that work on one batch."""
    with (
        distributed.agreement(distributed.pp_group(), subject) as pp_facts,
        distributed.agreement(distributed.mp_group(), subject) as mp_facts,
        distributed.agreement(distributed.sep_group(), subject) as facts,
    ):
        yield facts
        mp_facts.update(facts)
        pp_facts.update(facts)


def agreed_batch(batch: Mapping[str, Any], architecture: Architecture) -> dict[str, np.ndarray]:
    """The batch on the host, once every rank of the replica has shown that it has the same one.

    Whatever is found wrong with it later is therefore found by all of them.
    """
    with agreement_in_replica("the batch") as facts:
        batch = {name: on_host(value, name) for name, value in batch.items() if value is not None}
        if "input_ids" not in batch:
            raise UsageError(f"the batch needs input_ids; it has {', '.join(batch) or 'nothing'}")
        batch["input_ids"] = checked_ids(batch, "input_ids", architecture.vocab_size)
        facts["shape"] = batch["input_ids"].shape
        facts.update({f"the checksum of {name}": zlib.crc32(array.tobytes()) for name, array in batch.items()})
    return batch


def checked_ids(batch: Mapping[str, np.ndarray], name: str, count: int, like: str = "input_ids") -> np.ndarray:
    """`batch[name]` as int64, if it is shaped like `batch[like]` and holds ids below `count`."""
    ids = batch[name]
    if ids.ndim != 2 or ids.shape != batch[like].shape or not ids.size or ids.dtype.kind not in "iu":
        alike = f" like {like}" * (name != like)
        raise UsageError(f"{name} must be integers [batch, length]{alike}, got {ids.dtype} {list(ids.shape)}")
    wrong = ids[((ids < 0) | (ids >= count)) & ((ids != IGNORED_LABEL) | ("label" not in name))]
    if wrong.size:
        raise UsageError(f"{name} holds {wrong[0]}, but the model takes only 0 to {count - 1}")
    return ids.astype(np.int64)


def make_context(
    batch: Mapping[str, np.ndarray], architecture: Architecture, chunk_size: int | None, shift_labels: bool = True
) -> Context:
    """Shard what `agreed_batch` gave. Labels default to the ids."""
    sep, mp = distributed.sep_group(), distributed.mp_group()
    batch = {"labels": batch["input_ids"], **batch}
    batch["labels"] = checked_ids(batch, "labels", architecture.vocab_size)
    layout = SequenceLayout(batch["input_ids"].shape[1], chunk_size, sep, mp_group=mp)
    local = shard_batch(batch, layout, shift_labels, check_ranks=False)
    documents = None if local["document_ids"] is None else Documents(local["document_ids"].numpy())
    if architecture.learned_positions:
        positions = batch.get("position_ids", layout.seq_len - 1 if documents is None else documents.positions())
        if (last := int(np.max(positions))) >= architecture.max_positions:
            raise UsageError(f"a document reaches position {last}, but the model has {architecture.max_positions}")

    def by_chunk(name: str) -> list[Tensor]:
        of_all = distributed.all_gather(local[name].unsqueeze(1), mp, axis=1)
        return [narrow(of_all, 2, piece).flatten(1) for piece in layout.pieces]

    labels = distributed.all_gather(local["labels"], mp, axis=1)
    count = distributed.all_reduce((labels != IGNORED_LABEL).sum(), sep).item()
    return Context(layout, documents, local, by_chunk("input_ids"), by_chunk("position_ids"), labels, {"tokens": count})
