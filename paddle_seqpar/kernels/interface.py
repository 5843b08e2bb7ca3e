"""Attention on one block: what every kernel takes and gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import paddle
from paddle import Tensor

from ..planning.masks import Mask, Span

KeyValue = tuple[Tensor, Tensor]


@dataclass(frozen=True, eq=False)
class Block:
    """One span of queries against one span of keys.

    Query head `h` of the block is head `first_head + h` of the model, and `group_size` model heads in a row share a
    key/value head. The block's key/value heads start at the one that `first_head` reads.
    """

    mask: Mask
    queries: Span
    keys: Span
    scale: float
    first_head: int = 0
    group_size: int = 1
    dropout: float = 0.0
    dropout_key: int = 0  # with the batch row, model head and whole-sequence places, it decides each draw
    bias: Tensor | None = None  # float32 [heads, sq + sk - 1]; the block's query i and key j add entry j - i + sq - 1

    def kv_head_of(self, head: int) -> int:
        return (self.first_head + head) // self.group_size - self.first_head // self.group_size


@dataclass
class State:
    """Attention over the keys seen so far. A row that has seen none has output 0 and log-sum-exp -inf."""

    out: Tensor  # [batch, sq, heads, dim], normalised; float32 while it runs, and float32 or q's dtype in backward
    lse: Tensor  # float32 [batch, heads, sq]

    @classmethod
    def empty(cls, q: Tensor) -> State:
        batch, tokens, heads, _ = q.shape
        dtype = accumulator_dtype(q)
        return cls(paddle.zeros(q.shape, dtype), paddle.full([batch, heads, tokens], float("-inf"), dtype))


@dataclass
class Gradients:
    """float32 sums, shaped like q, k, v and the block's bias."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None


def accumulator_dtype(x: Tensor) -> paddle.dtype:
    """float32, except that float64 inputs keep their precision."""
    return paddle.float64 if x.dtype == paddle.float64 else paddle.float32


class AttentionKernel(Protocol):
    """q is `[batch, sq, heads, dim]`; k and v are `[batch, sk, kv heads, dim]`. All are contiguous and not empty.

    A kernel updates `state` and `grads`, by writing into their tensors or by replacing them, and writes nothing else.
    """

    name: str

    def forward(self, q: Tensor, kv: KeyValue, block: Block, state: State) -> None:
        """Add this block's keys into the running `state`."""

    def backward(self, q: Tensor, kv: KeyValue, block: Block, state: State, dout: Tensor, grads: Gradients) -> None:
        """Add this block's share into `grads`, given the final `state` of all blocks and `dout` in q's dtype."""
