"""The one batch sharder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..kernels import upload
from ..spec.errors import UsageError
from ..spec.masks import PADDING, Documents
from .layout import SequenceLayout

IGNORED_LABEL = -100
_ROW_INDICES = "attn_mask_startend_row_indices"


def on_host(value: Any) -> np.ndarray:
    return value.numpy() if isinstance(value, Tensor) else np.asarray(value)


def shard_batch(batch: Mapping[str, Any], layout: SequenceLayout, shift_labels: bool = True) -> dict[str, Any]:
    """Shift the labels, number positions and documents, pad, and take this rank's tokens, in that order.

    `batch` is the same on every rank. Its tensors or arrays of shape `[batch, seq_len, ...]` come back as tensors
    `[batch, local_length, ...]`, and other entries as they are, except:

    - `labels`: token i gets the label of token i + 1, and so does `loss_mask`. It is -100 on padding and at the end of
      a document. Pass `shift_labels=False` if your loader has shifted them already, as PaddleNLP's do.
    - `document_ids` stays whole, as attention takes it. If absent, it comes from `attn_mask_startend_row_indices`, or
      else from `position_ids` that restart at 0. Where `attention_mask` is 0 it is -1. Both masks are consumed.
    - `position_ids`, if absent, restart with each document.
    """
    per_token = {
        name: value
        for name, value in batch.items()
        if isinstance(value, Tensor | np.ndarray) and value.ndim >= 2 and value.shape[1] == layout.seq_len
    }
    for name in ("input_ids", "labels", "document_ids", "attention_mask", "position_ids", "loss_mask"):
        if batch.get(name) is not None:
            per_token[name] = array = on_host(batch[name])
            if array.ndim != 2 or array.shape[1] != layout.seq_len:
                raise UsageError(f"{name} must have shape [batch, {layout.seq_len}], got {list(array.shape)}")
    per_token.pop(_ROW_INDICES, None)
    if not per_token:
        raise UsageError(f"the batch has no entry of shape [batch, {layout.seq_len}, ...]; it has {', '.join(batch)}")
    rows = next(iter(per_token.values())).shape[0]
    ids = _document_ids(per_token, batch.get(_ROW_INDICES), (rows, layout.seq_len))
    documents = Documents(np.zeros((rows, layout.seq_len), np.int64) if ids is None else ids)
    for name, ignored in (("labels", IGNORED_LABEL), ("loss_mask", 0)):
        if name in per_token:
            per_token[name] = _targets(per_token[name], documents.ids, ignored, shift_labels)
    per_token.setdefault("position_ids", documents.positions())

    sharded = {name: value for name, value in batch.items() if name not in ("attention_mask", _ROW_INDICES)}
    for name, value in per_token.items():
        if isinstance(value, Tensor):
            sharded[name] = layout.shard(value, grad_scale="down")
        else:
            sharded[name] = upload(take_places(value, layout.places, IGNORED_LABEL if name == "labels" else 0))
    sharded["document_ids"] = None if ids is None else _host_tensor(documents.ids)
    return sharded


def take_places(whole: np.ndarray, places: np.ndarray, fill: int = 0) -> np.ndarray:
    """`whole[:, places]`, with `fill` for the places past its end."""
    taken = whole.take(places, axis=1, mode="clip")
    taken[:, places >= whole.shape[1]] = fill
    return taken


def document_ids_from_row_indices(startend_row_indices: Any) -> Tensor:
    """`document_ids` `[batch, seq_len]` from PaddleNLP's causal `attn_mask_startend_row_indices`.

    That is `[batch, seq_len]`, `[batch, heads, seq_len]` or `[batch, heads, seq_len, 1]`, and gives for each key the
    first later query that does not see it. A key hidden even from itself is padding. Any mask other than packed
    documents is refused.
    """
    stops = on_host(startend_row_indices)
    if stops.ndim not in (2, 3, 4) or stops.shape[3:] not in ((), (1,)) or stops.dtype.kind not in "iu":
        raise UsageError(
            f"{_ROW_INDICES} is {stops.dtype} {list(stops.shape)}; only the causal form, with one integer for each "
            "key, describes documents. For a two-way mask or a window, pass document_ids, causal and window"
        )
    stops = stops.reshape(stops.shape[0], -1, stops.shape[min(stops.ndim - 1, 2)])
    if (stops != stops[:, :1]).any():
        raise UsageError(f"{_ROW_INDICES} differs between heads, which document ids cannot express")
    places = np.arange(stops.shape[-1])
    stops = stops[:, 0].astype(np.int64).clip(max=places.size)
    real = stops > places
    ids = np.where(real, np.cumsum(np.diff(stops * real, prepend=-1) != 0, axis=1) - 1, PADDING)
    wrong = np.argwhere(real & (Documents(ids).extent_of(ids)[1] != stops))
    if wrong.size:
        row, key = wrong[0]
        raise UsageError(
            f"{_ROW_INDICES} shows key {key} of row {row} to the queries before {stops[row, key]}, which is not the "
            "end of its document. Only packed documents convert; for a sliding window, pass window="
        )
    return _host_tensor(ids)


def _document_ids(per_token: dict[str, Any], row_indices: Any, shape: tuple[int, int]) -> np.ndarray | None:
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


def _host_tensor(ids: np.ndarray) -> Tensor:
    """The schedule is made on the host, which would otherwise wait for the device in every layer."""
    return paddle.to_tensor(ids, place=paddle.CPUPlace())
