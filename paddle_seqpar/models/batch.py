"""One batch as this rank sees it. It stays on the host, and a chunk of it goes to the device when it is needed."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..config.architecture import Architecture
from ..context_parallel.batch import IGNORED_LABEL, complete_batch, per_token_entries, take_places
from ..context_parallel.host import on_host
from ..context_parallel.layout import SequenceLayout
from ..context_parallel.row_indices import ROW_INDICES
from ..distributed import Mesh, agreement
from ..errors import UsageError
from ..kernels import upload, widen


class ShardedBatch:
    """The tokens of `agreed_batch`'s result, with their layout. `whole` has arrays `[batch, length]` by name."""

    def __init__(
        self,
        batch: Mapping[str, np.ndarray],
        architecture: Architecture,
        mesh: Mesh,
        chunk_size: int | None,
        shift_labels: bool = False,
    ) -> None:
        self.rows, length = batch["input_ids"].shape
        self.layout = SequenceLayout(length, chunk_size, mesh.sep, mp_group=mesh.mp)
        self.whole = per_token_entries(batch, length)
        self.documents = complete_batch(self.whole, batch.get(ROW_INDICES), shift_labels)
        positions = self.whole["position_ids"] = np.broadcast_to(self.whole["position_ids"], (self.rows, length))
        if positions.dtype.kind not in "iu":
            raise UsageError(f"position_ids must be integers, got {positions.dtype}")
        if architecture.learned_positions:
            if (last := int(positions.max())) >= architecture.max_positions:
                raise UsageError(f"a document reaches position {last}, but the model has {architecture.max_positions}")
            checked_ids(self.whole, "position_ids", architecture.max_positions)
        self.whole = {name: _narrowed(array) for name, array in self.whole.items()}

    @property
    def document_ids(self) -> np.ndarray:
        """Whole, `[batch, length]`; a row is one document unless the batch said otherwise."""
        return np.zeros((self.rows, self.layout.seq_len), np.int64) if self.documents is None else self.documents.ids

    @cached_property
    def positions(self) -> list[Tensor]:
        return [self.chunk("position_ids", chunk) for chunk in range(len(self.layout.pieces))]

    def chunk(self, name: str, chunk: int, own: bool = False) -> Tensor:
        """Integers `[batch, tokens]` of this sep rank or, with `own`, this mp rank's share of those."""
        places = self.places(chunk)
        places = places[self.layout.mp_group.rank] if own else places.ravel()
        return upload(take_places(self.whole[name], places))

    def places(self, chunk: int) -> np.ndarray:
        """`[mp, tokens / mp]`: where this sep rank's tokens of a chunk lie in the whole sequence."""
        layout = self.layout
        return layout.token_order.places_in(chunk, layout.group.rank).reshape(layout.mp_group.nranks, -1)


class Picks:
    """The tokens at which a whole `[batch, length]` array is True, for a head that reads only those.

    In each chunk every mp rank takes the same number, and at least one, so that all run the same collectives. `places`
    is `[mp, count]`: each token's place in the flattened batch, or -1 for one that only fills up.
    """

    def __init__(self, chosen: np.ndarray, batch: ShardedBatch) -> None:
        mp, starts = batch.layout.mp_group, np.arange(batch.rows)[:, None] * chosen.shape[1]
        self._rows: list[Tensor | None] = []
        by_chunk = []
        for chunk in range(len(batch.layout.pieces)):
            held = np.stack([np.where(take_places(chosen, at), starts + at, -1).ravel() for at in batch.places(chunk)])
            count = max(1, int((held >= 0).sum(1).max()))
            rows = np.argsort(held < 0, axis=1, kind="stable")[:, :count]
            takes_all = count > 0.95 * held.shape[1]  # copying would cost more than it saves
            self._rows.append(None if takes_all else upload(rows[mp.rank]))
            by_chunk.append(held if takes_all else np.take_along_axis(held, rows, 1))
        self.places = _narrowed(np.concatenate(by_chunk, axis=1))

    def take(self, chunk: int, hidden: Tensor) -> Tensor:
        """`[batch, tokens / mp, hidden]` -> `[count, hidden]`."""
        hidden, rows = hidden.reshape([-1, hidden.shape[-1]]), self._rows[chunk]
        return hidden if rows is None else paddle.index_select(widen(hidden), rows).astype(hidden.dtype)


class TokenLabels:
    """The labels that count, as `ids` and `weights` in the shape and order of `picks.places`."""

    def __init__(self, batch: ShardedBatch) -> None:
        labels, mask = batch.whole["labels"], batch.whole.get("loss_mask")
        weights = (labels != IGNORED_LABEL).astype(np.float32)
        if mask is not None:
            if not (np.isfinite(mask) & (mask >= 0)).all():
                raise UsageError("loss_mask must hold 1 to train on a token and 0 not to, or a weight of 0 or more")
            weights *= mask
        total = float(weights.sum(dtype=np.float64))
        self.count = int(total) if total.is_integer() else total
        self.picks = Picks(weights != 0, batch)
        places, real = self.picks.places, self.picks.places >= 0
        self.ids, self.weights = (
            upload(labels.ravel()[places] * real),
            upload(weights.ravel()[places] * real),
        )


@dataclass
class Inputs:
    """What an objective makes of a batch. `counts` says how much counts in the whole of it, for each term."""

    batch: ShardedBatch
    counts: dict[str, float] = field(default_factory=dict)
    token_labels: Any = None
    document_labels: Any = None
    source: Any = None  # the ShardedBatch that an encoder reads
    keeps_documents: bool = False  # whether a classifier's logits have an axis for the documents of a row

    @property
    def layout(self) -> SequenceLayout:
        return self.batch.layout

    @property
    def labels(self) -> Tensor:
        """`[batch, tokens]` of this sep rank, by mp rank; already shifted, and -100 where they do not count."""
        layout, whole = self.layout, self.batch.whole
        places = [layout.token_order.places(layout.group.rank, rank) for rank in range(layout.mp_group.nranks)]
        labels = np.where(whole.get("loss_mask", True), whole["labels"], IGNORED_LABEL)
        return upload(take_places(labels, np.concatenate(places), IGNORED_LABEL).astype(np.int64))


@contextmanager
def agreement_in_replica(mesh: Mesh, subject: str) -> Iterator[dict[str, Any]]:
    """`agreement` among all the ranks that work on one batch."""
    with (
        agreement(mesh.pp, subject) as pp_facts,
        agreement(mesh.mp, subject) as mp_facts,
        agreement(mesh.sep, subject) as facts,
    ):
        yield facts
        mp_facts.update(facts)
        pp_facts.update(facts)


def agreed_batch(batch: Mapping[str, Any], architecture: Architecture, mesh: Mesh) -> dict[str, np.ndarray]:
    """The batch on the host, once every rank of the replica has shown that it has the same one.

    Whatever is found wrong with it later is therefore found by all of them.
    """
    with agreement_in_replica(mesh, "the batch") as facts:
        if not isinstance(batch, Mapping):
            raise UsageError(f"a batch must map names such as input_ids to arrays, got {type(batch).__name__}")
        batch = {name: on_host(value, name) for name, value in batch.items() if value is not None}
        if "input_ids" not in batch:
            raise UsageError(f"the batch needs input_ids; it has {', '.join(batch) or 'nothing that the model reads'}")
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


def _narrowed(array: np.ndarray) -> np.ndarray:
    """A copy, with int32 where that holds the values: at millions of tokens, these arrays are what grows."""
    fits = array.dtype.kind in "iu" and np.abs(array).max() < 2**31
    return array.astype(np.int32 if fits else array.dtype)
