"""The one batch sharder."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from paddle import Tensor

from .. import distributed
from ..errors import UsageError
from ..kernels import upload
from ..planning.masks import PADDING, Documents
from .conventions import warn_of_shifted_labels
from .host import host_tensor, on_host
from .layout import SequenceLayout, check_group, claim
from .row_indices import ROW_INDICES, document_ids_from_row_indices

IGNORED_LABEL = -100
_KNOWN_NAMES = ("input_ids", "labels", "document_ids", "attention_mask", "position_ids", "loss_mask")


def shard_batch(
    batch: Mapping[str, Any], layout: SequenceLayout, shift_labels: bool = True, check_ranks: bool = True
) -> dict[str, Any]:
    """Shift the labels, number positions and documents, pad, and take this rank's tokens, in that order.

    `batch` is the same on every rank. Its tensors or arrays of shape `[batch, seq_len, ...]` come back as tensors
    `[batch, local_length, ...]`, and other entries as they are, except:

    - `labels`: token i gets the label of token i + 1, and so does `loss_mask`. It is -100 on padding and at the end of
      a document. Pass `shift_labels=False` if your loader has shifted them already, as PaddleNLP's do.
    - `document_ids` stays whole, as attention takes it. If absent, it comes from `attn_mask_startend_row_indices`,
      which stays whole too, or else from `position_ids` that restart at 0.
    - `attention_mask` is consumed: where it is 0, `document_ids` is -1.
    - `position_ids`, if absent, restart with each document.

    The ranks compare their batches. Pass `check_ranks=False` where they cannot communicate, as in a loader's worker.
    """
    sep, mp = (layout.group, layout.mp_group) if check_ranks else (distributed.solo_group(), distributed.solo_group())
    with distributed.agreement(mp, "shard_batch") as mp_facts, distributed.agreement(sep, "shard_batch") as facts:
        check_group(layout)
        per_token = per_token_entries(batch, layout.seq_len)
        for name in per_token.keys() & _KNOWN_NAMES:
            facts[f"the checksum of {name}"] = zlib.crc32(per_token[name].tobytes())
        mp_facts.update(facts)
        documents = complete_batch(per_token, batch.get(ROW_INDICES), shift_labels)

    sharded = {name: value for name, value in batch.items() if name != "attention_mask"}
    for name, value in per_token.items():
        if isinstance(value, Tensor):
            sharded[name] = layout.shard(value, grad_scale="down")
        else:
            fill = IGNORED_LABEL if name == "labels" else 0
            sharded[name] = claim(layout, upload(take_places(value, layout.places, fill)))
    sharded["document_ids"] = None if documents is None else host_tensor(documents.ids)
    return sharded


def complete_batch(per_token: dict[str, Any], row_indices: Any, shift_labels: bool) -> Documents | None:
    """Shift the labels and number the positions of a whole batch, in place. Gives its documents, if it has any."""
    shape = tuple(next(iter(per_token.values())).shape[:2])
    ids = _document_ids(per_token, row_indices, shape)
    documents = Documents(np.zeros(shape, np.int64) if ids is None else ids)
    if shift_labels and {"input_ids", "labels"} <= per_token.keys():
        warn_of_shifted_labels(per_token["input_ids"], per_token["labels"])
    for name, ignored in (("labels", IGNORED_LABEL), ("loss_mask", 0)):
        if name in per_token:
            per_token[name] = _targets(per_token[name], documents.ids, ignored, shift_labels)
    per_token.setdefault("position_ids", documents.positions())
    return None if ids is None else documents


def per_token_entries(batch: Mapping[str, Any], seq_len: int) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise UsageError(f"batch must map names to tensors, got {type(batch).__name__}; for one, use layout.shard")
    per_token = {
        name: value
        for name, value in batch.items()
        if isinstance(value, Tensor | np.ndarray) and value.ndim >= 2 and value.shape[1] == seq_len
    }
    for name in _KNOWN_NAMES:
        if batch.get(name) is not None:
            per_token[name] = array = on_host(batch[name], name)
            if array.ndim != 2 or array.shape[1] != seq_len:
                raise UsageError(f"{name} must have shape [batch, {seq_len}], got {list(array.shape)}")
    per_token.pop(ROW_INDICES, None)
    if not per_token:
        raise UsageError(f"the batch has no entry of shape [batch, {seq_len}, ...]; it has {', '.join(batch)}")
    rows = {name: value.shape[0] for name, value in per_token.items()}
    if any(count != max(rows.values()) and (count, name) != (1, "position_ids") for name, count in rows.items()):
        raise UsageError(f"the batch's entries must have the same number of rows, got {rows}")
    return dict(sorted(per_token.items(), key=lambda entry: -rows[entry[0]]))


def take_places(whole: np.ndarray, places: np.ndarray, fill: int = 0) -> np.ndarray:
    """`whole[:, places]`, with `fill` for the places past its end."""
    taken = whole.take(places, axis=1, mode="clip")
    taken[:, places >= whole.shape[1]] = fill
    return taken


def _document_ids(per_token: dict[str, Any], row_indices: Any, shape: tuple[int, ...]) -> np.ndarray | None:
    ids, attended = per_token.pop("document_ids", None), per_token.pop("attention_mask", None)
    if ids is None and row_indices is not None:
        ids = document_ids_from_row_indices(row_indices).numpy()
    elif ids is None and "position_ids" in per_token and (per_token["position_ids"][:, 1:] == 0).any():
        ids = np.cumsum(np.broadcast_to(per_token["position_ids"], shape) == 0, axis=1)
    if ids is not None and ids.shape != shape:
        raise UsageError(f"the batch's documents have shape {list(ids.shape)}, but its tokens have {list(shape)}")
    if attended is not None and not np.isin(attended, (0, 1)).all():
        raise UsageError("attention_mask must hold 1 for tokens and 0 for padding; give documents as document_ids")
    if attended is not None and not attended.all():
        ids = np.where(attended, 0 if ids is None else ids, PADDING)
    return ids


def _targets(values: np.ndarray, documents: np.ndarray, ignored: int, shift: bool) -> np.ndarray:
    counts = documents != PADDING
    if shift:
        values = np.roll(values, -1, axis=1)
        counts &= np.diff(documents, append=PADDING) == 0
    return np.where(counts, values.astype(np.int64) if ignored else values, ignored)
