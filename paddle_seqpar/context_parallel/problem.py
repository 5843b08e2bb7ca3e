"""The description of one chunked attention call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paddle import Tensor

from ..planning.heads import Heads
from ..planning.schedule import Masks
from ..streaming.operands import Operand
from .layout import SequenceLayout

TokenWise = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Stream:
    """A run of tokens that gives queries, keys and values, or both; the masks say which.

    `before(chunk, *pieces of operands)` gives those of q, k and v, as `[batch, piece, heads, dim]`. Without it, the
    operands are those. `after(chunk, attention's output, *pieces of after_operands)` gives the stream's one result.
    """

    layout: SequenceLayout
    operands: Sequence[Operand]
    before: TokenWise | None = None
    after: TokenWise | None = None
    after_operands: Sequence[Operand] = ()


@dataclass(frozen=True)
class Problem:
    """`bias` is `[heads, queries + keys - 1]` for the first of the masks, by distance."""

    streams: Sequence[Stream]
    masks: Masks
    batch: int
    heads: Heads
    head_dim: int
    scale: float | None = None
    dropout: float = 0.0
    bias: Tensor | None = None
    kernel: str | None = None

    def roles(self, stream: int) -> str:
        queries, keys = (any(pair[side] == stream for pair in self.masks) for side in (0, 1))
        return "q" * queries + "kv" * keys
