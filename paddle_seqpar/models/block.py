"""The transformer block: token-wise work before attention, attention, token-wise work after."""

from __future__ import annotations

from paddle import Tensor

from ..attention.fpdt import Offload, attend
from ..attention.problem import Problem, Stream
from ..attention.projections import HeadProjections
from ..attention.rotary import RotaryEmbedding
from ..chunked.recompute import StreamedBlock
from ..kernels import cast, widen
from ..spec.architecture import Architecture
from ..spec.masks import Mask
from ..streaming.operands import Cut
from .context import Context
from .layers import UNSET, FeedForward, Norm, dropout


class Block(StreamedBlock):
    def __init__(self, architecture: Architecture, index: int, kernel: str | None = None) -> None:
        super().__init__()
        self.architecture, self.kernel = architecture, kernel
        self.window = architecture.windows[index] if architecture.windows else None
        rope = architecture.rope
        self.rotary = rope and RotaryEmbedding(rope.dim, rope.theta, rope.scaling)
        self.attention_norm = Norm(architecture)
        self.attention = HeadProjections(
            architecture.hidden_size,
            architecture.num_heads,
            architecture.num_kv_heads,
            architecture.head_dim,
            qkv_bias=architecture.qkv_bias,
            out_bias=architecture.out_bias,
            weight_attr=UNSET,
        )
        if architecture.qk_norm:
            self.q_norm, self.k_norm = (Norm(architecture, architecture.head_dim) for _ in "qk")
        self.mlp_norm = Norm(architecture)
        self.mlp = FeedForward(architecture)

    def before(self, x: Tensor, positions: Tensor) -> list[Tensor]:
        """x `[batch, piece / mp, hidden]` -> q, k and v `[batch, piece, heads / mp, head_dim]`."""
        q, k, v = self.attention.project(self.attention_norm(widen(x)))
        if self.architecture.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rotary:
            q, k = self.rotary.turn([q, k], positions)
        return [cast(each, x.dtype) for each in (q, k, v)]

    def after(self, attended: Tensor, x: Tensor) -> Tensor:
        """Attention's output, shaped like q, and the block's input -> the block's output."""
        rate = self.architecture.hidden_dropout
        y = widen(x) + dropout(self.attention.o_proj(widen(attended).flatten(2)), rate, self.training)
        return cast(y + dropout(self.mlp(self.mlp_norm(y)), rate, self.training), x.dtype)

    def forward(self, x: Tensor, context: Context, recompute: bool = False, offload: Offload = None) -> Tensor:
        """x `[batch, local tokens, hidden]` -> the same shape."""
        pieces = [Cut(x, 1, context.layout.pieces)]
        stream = Stream(
            context.layout,
            pieces,
            before=lambda chunk, piece: self.before(piece, context.positions[chunk]),
            after=lambda _, attended, piece: [self.after(attended, piece)],
            after_operands=pieces,
        )
        problem = Problem(
            [stream],
            {(0, 0): Mask(True, self.window, context.documents, context.documents)},
            context.batch_size,
            self.attention.heads,
            self.attention.head_dim,
            dropout=self.architecture.attention_dropout if self.training else 0.0,
            kernel=self.kernel,
        )
        return attend(problem, [self], offload, recompute)[0]
