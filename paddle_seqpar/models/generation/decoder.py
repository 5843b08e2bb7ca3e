"""The decoder, a chunk at a time over a cache. As in training, ranks share a chunk's tokens and then its heads."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from ... import comm
from ...attention.route import Route
from ...kernels import device_kind, matmul, precise, widen
from ...sequence.layout import SequenceLayout
from ...sequence.pieces import narrow
from ...spec.masks import Span
from ...spec.order import cut_into, default_chunk_size
from ..decoder import Decoder
from .cache import KeyValueCache


class DecoderStepper:
    """A `Stepper`. The model must be in evaluation mode."""

    def __init__(self, model: Decoder) -> None:
        self._model, self._length = model, 0
        sep = comm.sep_group()
        self._chunk_size = model.settings.chunk_size or default_chunk_size(device_kind(), sep.nranks)
        self._heads = model.layers[0].attention.heads
        own_heads = self._heads.split(sep.nranks)[sep.rank]
        self.caches = [KeyValueCache(own_heads, block.window, block.kernel) for block in model.layers]

    @paddle.no_grad()
    def logits(self, tokens: np.ndarray) -> np.ndarray:
        for start, stop in cut_into(tokens.shape[1], self._chunk_size):
            hidden, layout = self._run_chunk(tokens[:, start:stop])
        model, last = self._model, _last_token(hidden, layout)
        columns = precise(matmul(model.head.norm(widen(last)), model.output_table, transpose_b=True))
        whole = comm.all_gather(columns, layout.mp_group, axis=2)
        # Ranks on unlike hardware could round differently, and then choose different tokens.
        return comm.broadcast(whole, 0, layout.group).numpy()[:, 0, : model.architecture.vocab_size]

    def select(self, rows: Sequence[int]) -> None:
        for cache in self.caches:
            cache.select(rows)

    def _run_chunk(self, tokens: np.ndarray) -> tuple[Tensor, SequenceLayout]:
        """The last block's output for this rank's share of the tokens."""
        rows, count = tokens.shape
        positions = np.tile(np.arange(self._length, self._length + count), (rows, 1))
        context = self._model.prepare({"input_ids": tokens, "position_ids": positions})
        self._length += count
        route = Route(context.layout, self._heads, self._model.architecture.head_dim)
        x = self._model.embedding(context)
        for block, cache in zip(self._model.layers, self.caches):
            tiles = route.to_heads(0, block.before(x, context.positions[0]), "qkv").wait()
            (attended,) = route.to_tokens(0, [[cache.attend(*qkv)] for qkv in tiles], "q", rows, x.dtype).wait()
            x = block.after(attended, x)
        return x, context.layout


def _last_token(x: Tensor, layout: SequenceLayout) -> Tensor:
    """`[rows, 1, hidden]` on every rank, from the one that holds the end of a layout of one chunk."""
    holder, place = divmod(layout.seq_len - 1, x.shape[1])
    of_each = narrow(x, 1, Span(place, place + 1))
    for group in (layout.mp_group, layout.group):
        of_each = comm.all_gather(of_each, group, axis=1)
    return narrow(of_each, 1, Span(holder, holder + 1))
