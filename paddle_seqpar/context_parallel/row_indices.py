"""PaddleNLP's and PaddleFormers' `attn_mask_startend_row_indices`, as documents and a window."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor

from .. import distributed
from ..errors import UsageError
from ..kernels import upload
from ..planning.masks import PADDING, Documents
from .host import host_tensor, on_host
from .layout import SequenceLayout

ROW_INDICES = "attn_mask_startend_row_indices"


def document_ids_from_row_indices(startend_row_indices: Any, layout: SequenceLayout | None = None) -> Tensor:
    """`document_ids` `[batch, seq_len]` from PaddleNLP's causal `attn_mask_startend_row_indices`.

    That is `[batch, seq_len]`, `[batch, heads, seq_len]` or `[batch, heads, seq_len, 1]`, and gives for each key the
    first later query that does not see it. A key hidden even from itself is padding. Any mask other than packed
    documents is refused.

    With a `layout`, every rank must call this, and may pass just its own slice of the indices, as a trainer cuts it.
    """
    if layout is None:
        stops = stops_from(startend_row_indices)
    else:
        with distributed.agreement(layout.group, "document_ids_from_row_indices") as facts:
            stops = stops_from(startend_row_indices)
            facts[ROW_INDICES] = stops.shape
        stops = whole_stops(stops, layout)
    ids, window = documents_and_window(stops)
    if window is not None:
        raise UsageError(
            f"{ROW_INDICES} ends each key's reach after {window} queries. Only packed documents convert; for a "
            f"sliding window, convert the indices without it and pass window={window}"
        )
    return host_tensor(ids)


def stops_from(row_indices: Any) -> np.ndarray:
    """int64 `[batch, keys]` from any of the causal forms."""
    stops = on_host(row_indices, ROW_INDICES)
    if stops.ndim not in (2, 3, 4) or stops.shape[3:] not in ((), (1,)) or stops.dtype.kind not in "iu":
        raise UsageError(
            f"{ROW_INDICES} is {stops.dtype} {list(stops.shape)}; only the causal form, with one integer for each "
            "key, describes documents. For a two-way mask, pass document_ids and causal=False to fpdt_attention"
        )
    if not stops.size:
        raise UsageError(f"{ROW_INDICES} is empty, of shape {list(stops.shape)}; pass None for no mask")
    stops = stops.reshape(stops.shape[0], -1, stops.shape[min(stops.ndim - 1, 2)])
    if (stops != stops[:, :1]).any():
        raise UsageError(f"{ROW_INDICES} differs between heads, which document ids cannot express")
    return stops[:, 0].astype(np.int64)


def whole_stops(stops: np.ndarray, layout: SequenceLayout) -> np.ndarray:
    """The stops of the whole sequence, from those or from each rank's slice. Every rank has the same shape."""
    if stops.shape[1] == layout.seq_len:
        return stops
    if stops.shape[1] != layout.local_length:
        raise UsageError(
            f"{ROW_INDICES} covers {stops.shape[1]} keys; give the whole sequence's {layout.seq_len}, "
            f"or this rank's {layout.local_length}"
        )
    whole = layout.gather(upload(stops)).numpy()
    # Padding is marked with 0 or with its own place, so any other stop that lies behind its key counts from elsewhere.
    behind = np.argwhere((whole > 0) & (whole < np.arange(layout.seq_len)))
    if behind.size:
        row, key = behind[0]
        raise UsageError(
            f"{ROW_INDICES} stops key {key} of row {row} at {whole[row, key]}, before itself. Make the indices for the "
            f"whole sequence and then cut them like the tokens, in {layout.order} order; mark padding with 0"
        )
    return whole


def documents_and_window(stops: np.ndarray) -> tuple[np.ndarray, int | None]:
    """The document ids, and the sliding window if there is one, that make exactly this causal mask."""
    places = np.arange(stops.shape[1])
    stops = stops.clip(max=places.size)
    real, is_last = stops > places, stops <= places + 1
    ids = np.where(real, np.cumsum(is_last, axis=1) - is_last, PADDING)
    ends, reach = Documents(ids).extent_of(ids)[1], int((stops - places).max())
    wrong = np.argwhere(real & (np.minimum(ends, places + reach) != stops))
    if wrong.size:
        row, key = wrong[0]
        raise UsageError(
            f"{ROW_INDICES} shows key {key} of row {row} to the queries before {stops[row, key]}, which is not the "
            "end of its document. Only packed documents convert, each of which is one unbroken run"
        )
    return ids, reach if (real & (ends != stops)).any() else None
