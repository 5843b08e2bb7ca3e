"""T5: an encoder of the source, and a decoder of the target that also attends to the encoder's output."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from ..config.architecture import Architecture, DistanceBuckets
from ..context_parallel.fpdt import AttentionInput
from ..context_parallel.stage import TokenWiseStage
from ..distributed import Group, Mesh
from ..kernels import cast, precise, upload, widen
from ..offload import ChunkedTensor
from ..planning.masks import Documents, Mask, Span
from .batch import Inputs, ShardedBatch
from .block import Block, Settings, projections
from .layers import Head, Norm, dropout, replicated
from .objectives import Seq2SeqLM
from .transformer import Transformer


class T5(Transformer):
    """`layers` holds the encoder's blocks, then the decoder's."""

    def __init__(self, architecture: Architecture, settings: Settings, mesh: Mesh) -> None:
        super().__init__(architecture, settings, mesh, Seq2SeqLM(), T5Head)
        own, split = self.own_layers, architecture.encoder_layers
        if own.start < split:
            self.encoder_positions = DistanceBias(architecture, mesh.mp, causal=False, is_copy=own.start > 0)
        if own.start < split <= own.stop:
            self.encoder_norm = EncoderNorm(architecture)
        if split < own.stop:
            self.decoder_positions = DistanceBias(architecture, mesh.mp, causal=True, is_copy=own.start > split)

    def new_block(self, index: int) -> Block:
        kind = DecoderBlock if self.architecture.reads_source(index) else Block
        return kind(self.architecture, index, self.settings, self.mesh.mp)

    def hidden_states(self, inputs: Inputs, *received: Tensor) -> list[ChunkedTensor]:
        """The decoder's output. A pipeline stage hands on its hidden states, with the encoder's once they are ready."""
        own, split, target, source = self.own_layers, self.architecture.encoder_layers, inputs.batch, inputs.source
        encoded = self.encode_source(source, *received) if own.start < split else self.chunks_of(received[-1], source)
        if own.stop <= split:
            return [encoded]
        mask, bias = Mask(), self.decoder_positions()
        if source.documents is not None or target.documents is not None:
            mask = Mask(False, None, Documents(target.document_ids), Documents(source.document_ids))
        hidden = self.chunks_of(received[0], target) if own.start > split else self.embed(target)
        for block in self.layers:
            if block.index >= split:
                hidden = block(hidden, target, bias, encoded, source, mask)
        return [hidden] if self.is_last_stage else [hidden, encoded]

    def encode_source(self, source: ShardedBatch, *received: Tensor) -> ChunkedTensor:
        """This pipeline stage's part of the encoder."""
        split, bias = self.architecture.encoder_layers, self.encoder_positions()
        hidden = self.chunks_of(received[0], source) if received else self.embed(source)
        for block in self.layers:
            if block.index < split:
                hidden = block(hidden, source, bias)
        if self.own_layers.stop < split:
            return hidden
        norm, store, on_device = self.encoder_norm, self.settings.store, not self.offloads_hidden_states
        return TokenWiseStage(lambda _, x: [norm(x)], len(hidden), [norm], [hidden], store, on_device=on_device).run()[
            0
        ]


class DecoderBlock(Block):
    """Two stages: self-attention, and then cross attention with the feed-forward."""

    def __init__(self, architecture: Architecture, index: int, settings: Settings, mp: Group) -> None:
        super().__init__(architecture, index, settings, mp)
        self.cross_norm, self.cross_attention = Norm(architecture), projections(architecture, mp)

    def after_attention(self, attended: Tensor, x: Tensor) -> Tensor:
        branch = self.attention.o_proj(widen(attended).flatten(2))
        return cast(self.add_branch(widen(x), branch, self.attention_norm), x.dtype)

    def self_attention_layers(self) -> list[nn.Layer]:
        return [self.attention_norm, self.attention]

    def cross_queries(self, x: Tensor) -> list[Tensor]:
        return [cast(self.cross_attention.project(self.pre_norm(self.cross_norm, widen(x)), "q")[0], x.dtype)]

    def cross_keys(self, encoded: Tensor) -> list[Tensor]:
        return [cast(each, encoded.dtype) for each in self.cross_attention.project(widen(encoded), "kv")]

    def after_cross(self, attended: Tensor, x: Tensor) -> Tensor:
        y = self.add_branch(widen(x), self.cross_attention.o_proj(widen(attended).flatten(2)), self.cross_norm)
        return cast(self.feed_forward(y), x.dtype)

    def transform(self, hidden: ChunkedTensor, batch: ShardedBatch, bias: Any = None, *source: Any) -> ChunkedTensor:
        return self.cross_attend(super().transform(hidden, batch, bias), batch, *source)

    def cross_attend(
        self, hidden: ChunkedTensor, target: ShardedBatch, encoded: ChunkedTensor, source: ShardedBatch, mask: Mask
    ) -> ChunkedTensor:
        queries = AttentionInput(
            target.layout,
            [hidden],
            before=lambda _, x: self.cross_queries(x),
            after=lambda _, attended, x: [self.after_cross(attended, x)],
            residuals=[hidden],
        )
        keys = AttentionInput(source.layout, [encoded], before=lambda _, x: self.cross_keys(x))
        layers = [self.cross_norm, self.cross_attention, self.mlp_norm, self.mlp]
        return self.run_attention([queries, keys], mask, target.rows, layers)


class T5Head(Head):
    def __init__(self, architecture: Architecture, mp: Group) -> None:
        super().__init__(architecture, mp)
        self.rate = architecture.head_dropout
        self.gain = architecture.hidden_size**-0.5 if architecture.scaled_output else 1.0

    def forward(self, hidden: Tensor) -> Tensor:
        return cast(dropout(self.norm(widen(hidden)), self.rate, self.training) * self.gain, hidden.dtype)


class EncoderNorm(Norm):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.rate = architecture.hidden_dropout

    def forward(self, x: Tensor) -> Tensor:
        return cast(dropout(super().forward(widen(x)), self.rate, self.training), x.dtype)


class DistanceBias(nn.Layer):
    """A learned bias on each score, by distance. A stack has one, and each of its pipeline stages a copy."""

    def __init__(self, architecture: Architecture, mp: Group, causal: bool, is_copy: bool) -> None:
        super().__init__()
        self.buckets: DistanceBuckets = architecture.buckets  # type: ignore[assignment]
        self.mp, self.causal = mp, causal
        self.weight = replicated(self, [self.buckets.count, architecture.num_heads])
        self.weight.is_firstly_shared = not is_copy

    def forward(self, distances: Span | None = None) -> Tensor:
        """-> float32 `[heads / mp, distances]`; by default up to the distance from which all share one bucket."""
        distances = distances or Span(-self.buckets.max_distance, self.buckets.max_distance + 1)
        own_heads = precise(self.weight).t().split(self.mp.nranks)[self.mp.rank]
        return paddle.index_select(own_heads, upload(bucket_of(np.arange(*distances), self.buckets, self.causal)), 1)


def bucket_of(distances: np.ndarray, buckets: DistanceBuckets, causal: bool) -> np.ndarray:
    """A distance is the key's place less the query's. Near ones have a bucket each, and far ones share log-sized ones.

    Two-way attention spends the upper half of the buckets on the keys that come later.
    """
    count = buckets.count if causal else buckets.count // 2
    sizes, near = (-distances).clip(0) if causal else np.abs(distances), count // 2
    growth = np.log(sizes.clip(near) / near) / np.log(buckets.max_distance / near)
    far = near + (growth * (count - near) + 1e-9).astype(np.int64)  # a bucket's edge can round to just below itself
    return np.where(sizes < near, sizes, far.clip(max=count - 1)) + (0 if causal else count * (distances > 0))
