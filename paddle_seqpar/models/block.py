"""The transformer block. Its methods are single-device code on one chunk, and FPDT calls them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddle import Tensor, nn

from ..compat.tensors import has_forward_hooks
from ..config.architecture import Architecture
from ..context_parallel.attend import attend
from ..context_parallel.fpdt import AttentionInput
from ..context_parallel.layer import HeadProjections
from ..context_parallel.pairs import AttentionOptions
from ..context_parallel.rotary import RotaryEmbedding
from ..context_parallel.stage import join, split
from ..distributed import Group
from ..kernels import cast, widen
from ..offload import ChunkedTensor, Store
from ..planning.masks import Mask
from ..sequence_parallel.linear import ColumnLinear, ReplicatedLinear, RowSequenceParallelLinear
from .batch import ShardedBatch
from .layers import UNSET, FeedForward, Norm, dropout

_OWN_LAYERS = (Norm, FeedForward, HeadProjections, ColumnLinear, ReplicatedLinear, RowSequenceParallelLinear)


@dataclass(frozen=True)
class Settings:
    """How a model runs. None of it changes what it computes."""

    chunk_size: int | None
    recompute: bool
    store: Store
    kernel: str | None


class Block(nn.Layer):
    def __init__(self, architecture: Architecture, index: int, settings: Settings, mp: Group) -> None:
        super().__init__()
        self.architecture, self.index, self.settings = architecture, index, settings
        self.window = architecture.windows[index] if architecture.windows else None
        self.scale = None if architecture.scaled_scores else 1.0
        rope = architecture.rope
        self.rotary = rope and RotaryEmbedding(rope.dim, rope.theta, rope.scaling, architecture.interleaved_rope)
        self.attention_norm = Norm(architecture)
        self.attention = projections(architecture, mp)
        if architecture.qk_norm:
            self.q_norm, self.k_norm = (Norm(architecture, architecture.head_dim) for _ in "qk")
        self.mlp_norm = Norm(architecture)
        self.mlp = FeedForward(architecture, mp)

    def before_attention(self, x: Tensor, positions: Tensor) -> list[Tensor]:
        """x `[batch, tokens / mp, hidden]` -> q, k and v `[batch, tokens, heads / mp, head_dim]`."""
        q, k, v = self.attention.project(self.pre_norm(self.attention_norm, widen(x)))
        if self.architecture.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary:
            q, k = self.rotary.turn([q, k], positions)
        return [cast(each, x.dtype) for each in (q, k, v)]

    def after_attention(self, attended: Tensor, x: Tensor) -> Tensor:
        """Attention's output, shaped like q, and the block's input -> the block's output."""
        y = self.add_branch(widen(x), self.attention.o_proj(widen(attended).flatten(2)), self.attention_norm)
        return cast(self.feed_forward(y), x.dtype)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.add_branch(x, self.mlp(self.pre_norm(self.mlp_norm, x)), self.mlp_norm)

    def pre_norm(self, norm: Norm, x: Tensor) -> Tensor:
        return x if self.architecture.post_norm else norm(x)

    def add_branch(self, x: Tensor, branch: Tensor, norm: Norm) -> Tensor:
        y = x + dropout(branch, self.architecture.hidden_dropout, self.training)
        return norm(y) if self.architecture.post_norm else y

    def __call__(self, hidden: ChunkedTensor, batch: ShardedBatch, *others: Any) -> ChunkedTensor:
        """A forward hook on the block sees whole tensors, `[batch, local tokens, hidden]`, in place of chunks."""
        if not has_forward_hooks(self):
            return super().__call__(hidden, batch, *others)
        return split(super().__call__(join(hidden, 1), batch, *others), batch.layout.pieces, 1, self.settings.store)

    def forward(self, hidden: ChunkedTensor | Tensor, batch: ShardedBatch, *others: Any) -> ChunkedTensor | Tensor:
        if isinstance(hidden, ChunkedTensor):
            return self.transform(hidden, batch, *others)
        return join(self.transform(split(hidden, batch.layout.pieces, 1, self.settings.store), batch, *others), 1)

    def transform(self, hidden: ChunkedTensor, batch: ShardedBatch, bias: Tensor | None = None) -> ChunkedTensor:
        """Chunks `[batch, tokens / mp, hidden]` -> the same. `bias` is `[heads / mp, distances]`, around distance 0."""
        sequence = AttentionInput(
            batch.layout,
            [hidden],
            before=lambda chunk, x: self.before_attention(x, batch.positions[chunk]),
            after=lambda _, attended, x: [self.after_attention(attended, x)],
            residuals=[hidden],
            unread=self.unread_linears(),
        )
        causal = self.architecture.is_causal(self.index)
        mask = Mask(causal, self.window, batch.documents, batch.documents, row_indices=batch.row_indices)
        return self.run_attention([sequence], mask, batch.rows, self.self_attention_layers(), bias)

    def self_attention_layers(self) -> list[nn.Layer]:
        """Those that `before_attention` and `after_attention` call."""
        return [self]

    def unread_linears(self) -> list[nn.Layer]:
        """Those whose outputs are only rotated or added. A hook or a wrapper could do more with them."""
        layers = self.sublayers()
        kinds = {vars(type(x)).get("without_lora", type(x)) for x in layers}
        if kinds.difference(_OWN_LAYERS) or any(has_forward_hooks(x) or "forward" in vars(x) for x in layers):
            return []
        qkv = [] if self.architecture.qk_norm else [getattr(self.attention, f"{role}_proj") for role in "qkv"]
        return qkv if self.architecture.post_norm else [*qkv, self.mlp.down_proj]

    def run_attention(
        self,
        sequences: Sequence[AttentionInput],
        mask: Mask,
        rows: int,
        layers: Sequence[nn.Layer],
        bias: Tensor | None = None,
    ) -> ChunkedTensor:
        """The first sequence attends to the last."""
        options = AttentionOptions(
            {(0, len(sequences) - 1): mask},
            rows,
            self.attention.heads,
            self.attention.head_dim,
            scale=self.scale,
            dropout=self.architecture.attention_dropout if self.training else 0.0,
            kernel=self.settings.kernel,
            bias=bias,
            first_distance=0 if bias is None else -(bias.shape[1] // 2),
        )
        return attend(sequences, options, layers, self.settings.store, self.settings.recompute)[0]


def projections(architecture: Architecture, mp: Group) -> HeadProjections:
    return HeadProjections(
        architecture.hidden_size,
        architecture.num_heads,
        architecture.num_kv_heads,
        architecture.head_dim,
        qkv_bias=architecture.qkv_bias,
        out_bias=architecture.out_bias,
        weight_attr=UNSET,
        mp_group=mp,
    )
