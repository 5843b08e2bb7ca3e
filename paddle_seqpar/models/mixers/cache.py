"""The keys and values that one layer has seen, for this rank's heads.

Ranks that share a head each keep its keys, attend for some of its queries, and give zeros for the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from ...kernels import ChunkPair, SoftmaxState, attention_kernel, cast, concat, narrow
from ...kernels.native import one_token
from ...schedule.heads import HeadShare, equal_cuts
from ...schedule.masks import Mask, Span

_GROWING_TOKENS = 256  # a tile grows by copying, so past this a new one starts


class _Tile(NamedTuple):
    """k and v are `[rows, tokens, key/value heads, head_dim]`. One row serves all, so beams share their prompt."""

    span: Span
    k: Tensor
    v: Tensor


class KeyValueCache:
    def __init__(
        self,
        heads: HeadShare,
        window: int | None = None,
        kernel: str | None = None,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self._heads, self._window, self._kernel_name, self._scale = heads, window, kernel, scale
        self._sinks = sinks  # `[heads]`
        is_shared = heads.own_queries(range(heads.ranks + 1)) is not None
        self._has_whole_heads = not is_shared and heads.queries.size == heads.keys.size * heads.group_size
        self._tiles: list[_Tile] = []
        self._length = 0
        self._notes: dict[Any, Any] = {}

    @property
    def nbytes(self) -> int:
        return sum((tile.k.size + tile.v.size) * tile.k.element_size() for tile in self._tiles)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        """Adds the next tokens, `[rows, n, heads, head_dim]` each, and gives their causal attention in float32.

        `bias` is by distance, `[heads, n + all the tokens - 1]`.
        """
        earlier = self._length
        self.append(k, v)
        if (
            bias is None
            and self._has_whole_heads
            and self._kernel_name in (None, "auto", "native")
            and one_token.takes(q)
        ):
            hidden = max(self._length - (self._window or self._length) - self._tiles[0].span.start, 0)
            state = one_token.attend(q, [tile[1:] for tile in self._tiles], hidden, self._scale or q.shape[3] ** -0.5)
        else:
            mask = Mask(causal=True, window=self._window, query_shift=earlier)
            keys_seen = np.minimum(np.arange(earlier, self._length) + 1, self._window or self._length)
            state = self._attention(q, mask, keys_seen, bias)
        if self._window:
            self._tiles = [tile for tile in self._tiles if tile.span.stop > self._length + 1 - self._window]
        if self._sinks is None:
            return state.out
        share = (state.lse.transpose([0, 2, 1]) - cast(self._sinks, state.lse.dtype)).sigmoid()  # what a sink leaves
        return state.out * share.unsqueeze(-1)

    def read(self, q: Tensor) -> Tensor:
        """Attention over all the tokens of a cache that has one row, which all of q's rows share."""
        queries = q.reshape([1, -1, *q.shape[2:]])
        return self._attention(queries, Mask(), np.full(queries.shape[1], self._length), None).out.reshape(q.shape)

    def _attention(self, q: Tensor, mask: Mask, keys_seen: np.ndarray, bias: Tensor | None) -> SoftmaxState:
        (rows, tokens, heads, head_dim), value_dim = q.shape, self._tiles[0].v.shape[3]
        kernel = attention_kernel(q.dtype, max(head_dim, value_dim), bias=bias is not None, name=self._kernel_name)
        own = self._heads.own_queries(equal_cuts(Span(0, tokens), keys_seen, self._heads.ranks))

        def add(state: SoftmaxState, q: Tensor, tiles: list[_Tile]) -> SoftmaxState:
            copies = q.shape[2] // heads  # of each query head
            each_own = own and tuple(span for span in own for _ in range(copies))
            each_bias = bias if bias is None or copies == 1 else bias.repeat_interleave(copies, 0)
            setting = self._scale or head_dim**-0.5, self._heads.queries.start * copies, self._heads.group_size * copies
            for span, k, v in tiles:
                part = None if each_bias is None else narrow(each_bias, 1, Span(span.start, span.stop + tokens - 1))
                # An earlier tile that a new token sees whole is the same pair at every step, so the kernel may note it.
                is_seen = span.stop <= mask.query_shift < span.start + (mask.window or np.inf)
                seen, notes = (Mask(), self._notes) if not mask.causal or (tokens == 1 and is_seen) else (mask, None)
                pair = ChunkPair(seen, Span(0, tokens), span, *setting, bias=part, own_queries=each_own, notes=notes)
                kernel.forward(q, (k, v), pair, state)
            return state

        shared = [tile for tile in self._tiles if tile.k.shape[0] < rows]
        if not shared:
            return add(SoftmaxState.empty(q, value_dim), q, self._tiles)
        # The rows read their prompt as more query heads of one row, so that its keys are not copied for each.
        folded = q.transpose([1, 2, 0, 3]).contiguous().reshape([1, tokens, heads * rows, head_dim])
        state = add(SoftmaxState.empty(folded, value_dim), folded, shared)
        out = state.out.reshape([tokens, heads, rows, -1]).transpose([2, 0, 1, 3]).contiguous()
        lse = state.lse.reshape([heads, rows, tokens]).transpose([1, 0, 2]).contiguous()
        return add(SoftmaxState(out, lse), q, self._tiles[len(shared) :])

    def select(self, rows: Sequence[int]) -> None:
        for n, (span, *kv) in enumerate(self._tiles):
            if kv[0].shape[0] > 1:
                self._tiles[n] = _Tile(span, *(concat([narrow(x, 0, Span(r, r + 1)) for r in rows], 0) for x in kv))

    def append(self, k: Tensor, v: Tensor) -> None:
        start, self._length = self._length, self._length + k.shape[1]
        last = self._tiles[-1] if self._tiles else None
        if last and last.k.shape[0] == k.shape[0] and self._length - last.span.start <= _GROWING_TOKENS:
            start, k, v = self._tiles.pop().span.start, concat([last.k, k], 1), concat([last.v, v], 1)
        self._tiles.append(_Tile(Span(start, self._length), k, v))
