"""The transformer block: token-wise work before attention, attention, token-wise work after."""

from __future__ import annotations

from typing import NamedTuple

from paddle import Tensor

from ..chunked.recompute import StreamedBlock
from ..config.architecture import Architecture
from ..context_parallel.fpdt import Offload, attend
from ..context_parallel.layout import SequenceLayout
from ..context_parallel.problem import Problem, Stream
from ..context_parallel.projections import HeadProjections
from ..context_parallel.rotary import RotaryEmbedding
from ..kernels import cast, widen
from ..planning.masks import Mask
from ..planning.schedule import Masks
from ..streaming.operands import Cut
from .context import Context
from .layers import UNSET, FeedForward, Norm, dropout


class Source(NamedTuple):
    """What cross attention reads."""

    hidden: Tensor  # the encoder's output, [batch, layout.local_length, hidden]
    layout: SequenceLayout
    mask: Mask


class Block(StreamedBlock):
    def __init__(self, architecture: Architecture, index: int, kernel: str | None = None) -> None:
        super().__init__()
        self.architecture, self.index, self.kernel = architecture, index, kernel
        self.window = architecture.windows[index] if architecture.windows else None
        self.scale = None if architecture.scaled_scores else 1.0
        rope = architecture.rope
        self.rotary = rope and RotaryEmbedding(rope.dim, rope.theta, rope.scaling)
        self.attention_norm = Norm(architecture)
        self.attention = _projections(architecture)
        if architecture.qk_norm:
            self.q_norm, self.k_norm = (Norm(architecture, architecture.head_dim) for _ in "qk")
        if architecture.reads_source(index):
            self.cross_norm, self.cross_attention = Norm(architecture), _projections(architecture)
        self.mlp_norm = Norm(architecture)
        self.mlp = FeedForward(architecture)

    def before(self, x: Tensor, positions: Tensor) -> list[Tensor]:
        """x `[batch, piece / mp, hidden]` -> q, k and v `[batch, piece, heads / mp, head_dim]`."""
        q, k, v = self.attention.project(self._enter(self.attention_norm, widen(x)))
        if self.architecture.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary:
            q, k = self.rotary.turn([q, k], positions)
        return [cast(each, x.dtype) for each in (q, k, v)]

    def after(self, attended: Tensor, x: Tensor) -> Tensor:
        """Attention's output, shaped like q, and the block's input -> its output, or the input of cross attention."""
        y = self._leave(self.attention_norm, widen(x), self.attention.o_proj(widen(attended).flatten(2)))
        return cast(y if self.architecture.reads_source(self.index) else self._feed_forward(y), x.dtype)

    def cross_queries(self, x: Tensor) -> list[Tensor]:
        return [cast(self.cross_attention.project(self._enter(self.cross_norm, widen(x)), "q")[0], x.dtype)]

    def cross_keys(self, source: Tensor) -> list[Tensor]:
        return [cast(each, source.dtype) for each in self.cross_attention.project(widen(source), "kv")]

    def after_cross(self, attended: Tensor, x: Tensor) -> Tensor:
        y = self._leave(self.cross_norm, widen(x), self.cross_attention.o_proj(widen(attended).flatten(2)))
        return cast(self._feed_forward(y), x.dtype)

    def forward(
        self,
        x: Tensor,
        context: Context,
        recompute: bool = False,
        offload: Offload = None,
        bias: Tensor | None = None,
        source: Source | None = None,
    ) -> Tensor:
        """x `[batch, local tokens, hidden]` -> the same shape. `bias` is by distance, `[heads / mp, 2 length - 1]`."""
        pieces = [Cut(x, 1, context.layout.pieces)]
        stream = Stream(
            context.layout,
            pieces,
            before=lambda chunk, piece: self.before(piece, context.positions[chunk]),
            after=lambda _, attended, piece: [self.after(attended, piece)],
            after_operands=pieces,
        )
        mask = Mask(self.architecture.is_causal(self.index), self.window, context.documents, context.documents)
        x = attend(self._problem([stream], {(0, 0): mask}, context, bias), [self], offload, recompute)[0]
        if source is None:
            return x
        pieces = [Cut(x, 1, context.layout.pieces)]
        queries = Stream(
            context.layout,
            pieces,
            before=lambda _, piece: self.cross_queries(piece),
            after=lambda _, attended, piece: [self.after_cross(attended, piece)],
            after_operands=pieces,
        )
        source_pieces = [Cut(source.hidden, 1, source.layout.pieces)]
        keys = Stream(source.layout, source_pieces, before=lambda _, piece: self.cross_keys(piece))
        return attend(self._problem([queries, keys], {(0, 1): source.mask}, context), [self], offload, recompute)[0]

    def _problem(self, streams: list[Stream], masks: Masks, context: Context, bias: Tensor | None = None) -> Problem:
        return Problem(
            streams,
            masks,
            context.batch_size,
            self.attention.heads,
            self.attention.head_dim,
            scale=self.scale,
            dropout=self.architecture.attention_dropout if self.training else 0.0,
            bias=bias,
            kernel=self.kernel,
        )

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self._leave(self.mlp_norm, x, self.mlp(self._enter(self.mlp_norm, x)))

    def _enter(self, norm: Norm, x: Tensor) -> Tensor:
        return x if self.architecture.post_norm else norm(x)

    def _leave(self, norm: Norm, x: Tensor, branch: Tensor) -> Tensor:
        y = x + dropout(branch, self.architecture.hidden_dropout, self.training)
        return norm(y) if self.architecture.post_norm else y


def _projections(architecture: Architecture) -> HeadProjections:
    return HeadProjections(
        architecture.hidden_size,
        architecture.num_heads,
        architecture.num_kv_heads,
        architecture.head_dim,
        qkv_bias=architecture.qkv_bias,
        out_bias=architecture.out_bias,
        weight_attr=UNSET,
    )
