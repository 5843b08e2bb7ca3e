"""The few tokens that a head reads, on whichever ranks hold them."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ..context_parallel.batch import take_places
from ..context_parallel.layout import SequenceLayout
from ..kernels import upload, widen


class Picks:
    """The tokens at which a whole `[batch, length]` array is True.

    Every mp rank takes the same number, and at least one, so that all ranks run the same collectives in backward.
    The tokens that fill up are marked -1 in `places`.
    """

    def __init__(self, chosen: np.ndarray, layout: SequenceLayout) -> None:
        numbers = np.where(chosen, np.arange(chosen.size).reshape(chosen.shape), -1)
        held = [
            take_places(numbers, layout.token_order.places(layout.group.rank, mp_rank), -1).ravel()
            for mp_rank in range(layout.mp_group.nranks)
        ]
        count = max(1, *(int((each >= 0).sum()) for each in held))
        rows = [np.argsort(each < 0, kind="stable")[:count] for each in held]
        self.places = np.stack([each[own] for each, own in zip(held, rows)])  # [mp, count], in the flattened batch
        self.own_places = self.places[layout.mp_group.rank]
        self._rows = upload(rows[layout.mp_group.rank])

    def take(self, hidden: Tensor) -> Tensor:
        """`[batch, local tokens, hidden]` -> `[count, hidden]`."""
        return paddle.index_select(widen(hidden).reshape([-1, hidden.shape[-1]]), self._rows)
