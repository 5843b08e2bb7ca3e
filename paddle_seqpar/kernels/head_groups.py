"""Blocks whose query heads start or end in the middle of a group that shares a key/value head."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate

import paddle
from paddle import Tensor

from .interface import Block


class HeadGroups:
    """Batched kernels need every key/value head to serve equally many query heads. If not, each gets its own copy."""

    def __init__(self, block: Block, heads: int) -> None:
        self._kv_heads = [block.kv_head_of(head) for head in range(heads)]
        self._sizes = list(Counter(self._kv_heads).values())
        self._even = len(set(self._sizes)) == 1

    def spread(self, x: Tensor) -> Tensor:
        """k or v `[batch, sk, kv heads, dim]` with a head count that serves the query heads evenly."""
        return x if self._even else paddle.concat([x[:, :, head : head + 1] for head in self._kv_heads], axis=2)

    def collect(self, grad: Tensor) -> Tensor:
        """The gradient of x, from that of `spread(x)`."""
        if self._even:
            return grad
        stops = accumulate(self._sizes)
        return paddle.stack([grad[:, :, stop - size : stop].sum(2) for size, stop in zip(self._sizes, stops)], axis=2)
