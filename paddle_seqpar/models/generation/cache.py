"""The keys and values that one layer has seen, for this rank's heads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from paddle import Tensor

from ...kernels import Block, State, attention_kernel
from ...sequence.pieces import concat, narrow
from ...spec.heads import Heads
from ...spec.masks import Mask, Span

_GROWING_TOKENS = 256  # a tile grows by copying, so past this a new one starts


class _Tile(NamedTuple):
    """k and v are `[rows, tokens, key/value heads, head_dim]`. One row serves all, so beams share their prompt."""

    span: Span
    k: Tensor
    v: Tensor


class KeyValueCache:
    def __init__(self, heads: Heads, window: int | None = None, kernel: str | None = None) -> None:
        self._heads, self._window, self._kernel_name = heads, window, kernel
        self._tiles: list[_Tile] = []
        self._length = 0

    @property
    def nbytes(self) -> int:
        return sum(2 * tile.k.size * tile.k.element_size() for tile in self._tiles)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Adds the next tokens, `[rows, n, heads, head_dim]` each, and gives their causal attention in float32."""
        rows, tokens, _, head_dim = q.shape
        mask = Mask(causal=True, window=self._window, query_shift=self._length)
        self._append(k, v)
        kernel, state = attention_kernel(q.dtype, head_dim, name=self._kernel_name), State.empty(q)
        for span, *kv in self._tiles:
            block = Block(
                mask, Span(0, tokens), span, head_dim**-0.5, self._heads.queries.start, self._heads.group_size
            )
            keys, values = (concat([x] * (rows // x.shape[0]), 0) for x in kv)
            kernel.forward(q, (keys, values), block, state)
        if self._window:
            self._tiles = [tile for tile in self._tiles if tile.span.stop > self._length + 1 - self._window]
        return state.out

    def select(self, rows: Sequence[int]) -> None:
        for n, (span, *kv) in enumerate(self._tiles):
            if kv[0].shape[0] > 1:
                self._tiles[n] = _Tile(span, *(concat([narrow(x, 0, Span(r, r + 1)) for r in rows], 0) for x in kv))

    def _append(self, k: Tensor, v: Tensor) -> None:
        start, self._length = self._length, self._length + k.shape[1]
        last = self._tiles[-1] if self._tiles else None
        if last and last.k.shape[0] == k.shape[0] and self._length - last.span.start <= _GROWING_TOKENS:
            start, k, v = self._tiles.pop().span.start, concat([last.k, k], 1), concat([last.v, v], 1)
        self._tiles.append(_Tile(Span(start, self._length), k, v))
