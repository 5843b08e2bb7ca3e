"""One batch as this rank sees it: all that a model's stages need besides the hidden states."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor

from .. import comm
from ..sequence.batch import IGNORED_LABEL, on_host, shard_batch
from ..sequence.layout import SequenceLayout
from ..sequence.pieces import narrow
from ..spec.architecture import Architecture
from ..spec.errors import UsageError
from ..spec.masks import Documents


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


def make_context(
    batch: Mapping[str, Any], architecture: Architecture, chunk_size: int | None, shift_labels: bool = True
) -> Context:
    """Check and shard a batch that is whole, and the same, on every sep and mp rank. Labels default to the ids."""
    sep, mp = comm.sep_group(), comm.mp_group()
    with comm.agreement(mp, "the batch") as mp_facts, comm.agreement(sep, "the batch") as facts:
        batch = {name: on_host(value) for name, value in batch.items() if value is not None}
        if "input_ids" not in batch:
            raise UsageError(f"the batch needs input_ids; it has {', '.join(batch) or 'nothing'}")
        batch.setdefault("labels", batch["input_ids"])
        for name in ("input_ids", "labels"):
            _check_ids(batch[name], name, batch["input_ids"].shape, architecture.vocab_size)
            batch[name] = batch[name].astype(np.int64)
        layout = SequenceLayout(batch["input_ids"].shape[1], chunk_size, sep, mp_group=mp)
        local = shard_batch(batch, layout, shift_labels)
        if architecture.learned_positions and (last := int(local["position_ids"].max())) >= architecture.max_positions:
            raise UsageError(f"a document reaches position {last}, but the model has {architecture.max_positions}")
        facts["shape"] = batch["input_ids"].shape
        facts.update({f"the checksum of {name}": zlib.crc32(array.tobytes()) for name, array in batch.items()})
        mp_facts.update(facts)

    def by_chunk(name: str) -> list[Tensor]:
        of_all = comm.all_gather(local[name].unsqueeze(1), mp, axis=1)
        return [narrow(of_all, 2, piece).flatten(1) for piece in layout.pieces]

    ids, labels = local["document_ids"], comm.all_gather(local["labels"], mp, axis=1)
    count = comm.all_reduce((labels != IGNORED_LABEL).sum(), sep).item()
    documents = None if ids is None else Documents(ids.numpy())
    return Context(layout, documents, local, by_chunk("input_ids"), by_chunk("position_ids"), labels, {"tokens": count})


def _check_ids(ids: np.ndarray, name: str, shape: tuple[int, ...], vocab_size: int) -> None:
    if ids.ndim != 2 or ids.shape != shape or not ids.size or ids.dtype.kind not in "iu":
        raise UsageError(f"{name} must be integers [batch, length] like input_ids, got {ids.dtype} {list(ids.shape)}")
    wrong = ids[((ids < 0) | (ids >= vocab_size)) & ((ids != IGNORED_LABEL) | (name != "labels"))]
    if wrong.size:
        raise UsageError(f"{name} holds {wrong[0]}, but the model's vocabulary is 0 to {vocab_size - 1}")
