"""A chunk's trip between the ranks that hold its tokens and the ranks that attend with its heads."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ..distributed import Pending
from ..kernels import cast, narrow
from ..planning.heads import Heads
from ..planning.order import end_to_end
from ..sequence_parallel.pieces import concat, pad_to
from .exchange import Blocks, Deal, join, start_exchange
from .layout import SequenceLayout

TOKENS, HEADS = 1, 2


class Route:
    """Moves tensors `[batch, piece, all heads, dim]` to `[batch, tile, own heads, dim]` for each tile, and back.

    `roles` has a letter for each tensor: "q" if it has query heads, "k" or "v" if key/value heads. Padding stays home.
    """

    def __init__(self, layout: SequenceLayout, heads: Heads, head_dim: int) -> None:
        self._order, self._group, self._heads, self._head_dim = layout.token_order, layout.group, heads, head_dim
        shares = heads.split(self._group.nranks)
        self.own_heads = shares[self._group.rank]
        keys = Deal(HEADS, [share.keys.shifted(-heads.keys.start) for share in shares])
        queries = Deal(HEADS, [share.queries.shifted(-heads.queries.start) for share in shares])
        self._deals = {"q": queries, "k": keys, "v": keys}
        self.shares_keys = sum(span.size for span in keys.spans) > heads.keys.size

    def to_heads(self, chunk: int, tensors: Sequence[Tensor], roles: str) -> Pending[list[list[Tensor]]]:
        """For each tile of the chunk, one tensor for each role. A rank with no heads gets no tiles."""
        tiles = end_to_end(span.size for span in self._order.spans(chunk))

        def arrived(blocks: list[Blocks]) -> list[list[Tensor]]:
            joined = [join(each, TOKENS) for each in blocks if each]
            return [[narrow(x, TOKENS, tile) for x in joined] for tile in tiles if joined]

        held = [self._tokens(chunk)] * len(roles)
        return start_exchange(tensors, held, [self._deals[role] for role in roles], self._group).then(arrived)

    def to_tokens(
        self, chunk: int, tiles: Sequence[Sequence[Tensor]], roles: str, batch: int, dtype: paddle.dtype
    ) -> Pending[list[Tensor]]:
        """The reverse, in `dtype`. A key/value head that went to several ranks comes back as their sum."""
        piece = self._order.pieces[chunk].size
        if tiles:
            tensors = [concat([cast(x, dtype) for x in parts], TOKENS) for parts in zip(*tiles)]
        else:
            tensors = [paddle.empty([batch, 0, 0, self._head_dim], dtype)] * len(roles)

        def arrived(blocks: list[Blocks]) -> list[Tensor]:
            return [
                pad_to(join(each, HEADS), TOKENS, piece) if each else paddle.zeros(self.shape(batch, chunk, r), dtype)
                for each, r in zip(blocks, roles)
            ]

        wanted = [self._tokens(chunk)] * len(roles)
        return start_exchange(tensors, [self._deals[role] for role in roles], wanted, self._group).then(arrived)

    def shape(self, batch: int, chunk: int, role: str) -> list[int]:
        """The shape of this rank's piece of a chunk."""
        heads = self._heads.queries if role == "q" else self._heads.keys
        return [batch, self._order.pieces[chunk].size, heads.size, self._head_dim]

    def _tokens(self, chunk: int) -> Deal:
        return Deal(TOKENS, end_to_end(self._order.held(chunk, rank).size for rank in range(self._group.nranks)))
