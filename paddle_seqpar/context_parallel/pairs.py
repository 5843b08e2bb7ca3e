"""What attention computes, and the kernel call for one tile of queries and one of keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..kernels import ChunkPair, Gradients, SoftmaxState, accumulator_dtype, attention_kernel, cast, narrow, upload
from ..planning.heads import Heads
from ..planning.masks import Span
from ..planning.schedule import Masks, Tile
from .layout import SequenceLayout
from .rng import ForwardState


@dataclass(frozen=True)
class AttentionOptions:
    """`bias` is `[heads, distances]` for the first of the masks. A distance is the key's place less the query's.

    Its entries start at `first_distance`, and distances beyond either end use the entry at that end.
    """

    masks: Masks
    batch: int
    heads: Heads
    head_dim: int
    scale: float | None = None
    dropout: float = 0.0
    kernel: str | None = None
    bias: Tensor | None = None
    first_distance: int = 0

    @property
    def asking(self) -> list[int]:
        """The sequences that have queries."""
        return sorted({queries for queries, _ in self.masks})

    @property
    def trainable(self) -> list[Tensor]:
        return [] if self.bias is None else [self.bias]

    def roles(self, sequence: int) -> str:
        """Which of q, k and v a sequence gives."""
        queries, keys = (any(pair[side] == sequence for pair in self.masks) for side in (0, 1))
        return "q" * queries + "kv" * keys


class PairAttention:
    """The kernel, with the mask, dropout and bias of each pair of tiles, for this rank's `heads`."""

    def __init__(self, options: AttentionOptions, layouts: Sequence[SequenceLayout], heads: Heads) -> None:
        self._options, self._heads, self.has_heads = options, heads, heads.queries.size > 0
        self._first_rank = layouts[0].group.ranks[0]  # tells this group's dropout from the others'
        self._bias_rows = heads.queries.shifted(-options.heads.queries.start)
        self._dbias: Tensor | None = None
        self.dtype: Any = None

    def start(self, dtype: paddle.dtype, state: ForwardState) -> paddle.dtype:
        """The dtype to attend in. The first chunk's decides it, and with it the kernel."""
        if self.dtype is None:
            options, self.dtype = self._options, dtype
            needs = {"bias": options.bias is not None, "dropout": options.dropout > 0}
            self._kernel = attention_kernel(dtype, options.head_dim, name=options.kernel, **needs)
            self._seeds = {pair: options.dropout and state.seed(self._first_rank, *pair) for pair in options.masks}
        return self.dtype

    def forward(self, queries: Tile, keys: Tile, q: Tensor, kv: tuple[Tensor, Tensor], softmax: SoftmaxState) -> None:
        self._kernel.forward(q, kv, self._chunk_pair(queries, keys, q), softmax)

    def backward(
        self, queries: Tile, keys: Tile, q: Tensor, kv: Any, softmax: SoftmaxState, dout: Tensor, grads: Gradients
    ) -> None:
        chunk_pair = self._chunk_pair(queries, keys, q)
        grads.dbias = None if chunk_pair.bias is None else paddle.zeros_like(chunk_pair.bias)
        self._kernel.backward(q, kv, chunk_pair, softmax, dout, grads)
        if grads.dbias is not None:
            if self._dbias is None:
                self._dbias = paddle.zeros([self._bias_rows.size, self._bias.shape[1]], grads.dbias.dtype)
            self._dbias.index_add_(self._bias_entries(queries.span, keys.span), 1, grads.dbias)

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Each trainable tensor of the options with its gradient, which is zero outside this rank's heads."""
        bias = self._options.bias
        if bias is None or bias.stop_gradient:
            return []
        total = paddle.zeros(bias.shape, accumulator_dtype(bias))
        if self._dbias is not None:
            total[slice(*self._bias_rows)] = cast(self._dbias, total.dtype)
        return [(bias, total)]

    def _chunk_pair(self, queries: Tile, keys: Tile, q: Tensor) -> ChunkPair:
        options, pair, bias = self._options, (queries.chunk.sequence, keys.chunk.sequence), None
        if options.bias is not None and pair == next(iter(options.masks)):
            if not hasattr(self, "_bias"):
                self._bias = cast(narrow(options.bias.detach(), 0, self._bias_rows), accumulator_dtype(q))
            bias = paddle.index_select(self._bias, self._bias_entries(queries.span, keys.span), 1)
        scale = options.head_dim**-0.5 if options.scale is None else options.scale
        heads = self._heads.queries.start, self._heads.group_size
        return ChunkPair(
            options.masks[pair], queries.span, keys.span, scale, *heads, options.dropout, int(self._seeds[pair]), bias
        )

    def _bias_entries(self, queries: Span, keys: Span) -> Tensor:
        distances = np.arange(keys.start - queries.stop + 1, keys.stop - queries.start)
        return upload((distances - self._options.first_distance).clip(0, self._bias.shape[1] - 1))
