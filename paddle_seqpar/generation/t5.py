"""T5: the source is encoded once, and each layer keeps its keys and values, for this rank's heads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ..context_parallel.all_to_all import HeadExchange
from ..context_parallel.stage import join
from ..distributed.param_group import ParamGroup
from ..kernels import narrow
from ..models.batch import ShardedBatch
from ..models.t5 import T5
from ..planning.masks import Span
from .cache import KeyValueCache
from .decoder import DecoderStepper


class T5Stepper(DecoderStepper):
    """A `Stepper` of the target. The model must be in evaluation mode."""

    @paddle.no_grad()
    def __init__(self, model: T5, source_ids: Sequence[int]) -> None:
        super().__init__(model)
        source = ShardedBatch({"input_ids": np.array([source_ids])}, model.architecture, model.mesh, self._chunk_size)
        start = model.own_layers.start

        def encode(x: Tensor) -> Tensor:
            encodes = start < model.architecture.encoder_layers
            return join(model.encode_source(source, *[x] * (start > 0)), 1) if encodes else x

        encoded, exchange = self._through_stages(encode, source), self._exchange(source)
        self._sources = {block.index: self._new_cache(block) for block in self._blocks}
        for block in self._blocks:
            with ParamGroup([block.cross_attention]).fetched():
                for chunk, piece in enumerate(source.layout.pieces):
                    keys = block.cross_keys(narrow(encoded, 1, piece))
                    for k, v in exchange.tokens_to_heads(chunk, keys, "kv").wait():
                        self._sources[block.index].append(k, v)

    def _bias(self, tokens: int) -> Tensor | None:
        if not self._blocks:
            return None
        bias = self._model.decoder_positions(Span(1 - self._length, tokens))
        return narrow(bias, 0, self._own_heads.queries.shifted(-self._heads.queries.start))

    def _run_block(
        self,
        block: Any,
        cache: KeyValueCache,
        x: Tensor,
        batch: ShardedBatch,
        exchange: HeadExchange,
        bias: Tensor | None,
    ) -> Tensor:
        x = super()._run_block(block, cache, x, batch, exchange, bias)
        tiles = exchange.tokens_to_heads(0, block.cross_queries(x), "q").wait()
        read = [[self._sources[block.index].read(q)] for (q,) in tiles]
        return block.after_cross(exchange.heads_to_tokens(0, read, "o", x.dtype).wait()[0], x)
