"""Attention over the tiles on the shelf, for this rank's heads: a double-buffered walk through the schedule."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise

import paddle
from paddle import Tensor

from ..kernels import Block, Gradients, State, accumulator_dtype, attention_kernel, cast, narrow
from ..planning.heads import Heads
from ..planning.masks import Span
from ..planning.schedule import Row, Schedule, Tile, pairs_of
from ..streaming.conditions import Conditions
from .problem import Problem
from .shelf import Shelf


class TileAttention:
    """Reads "q" and "kv" from the shelf by tile, and keeps "lse" and the running "dkv" there."""

    def __init__(
        self, problem: Problem, heads: Heads, schedule: Schedule, shelf: Shelf, conditions: Conditions
    ) -> None:
        self._masks, self._heads, self._shelf = problem.masks, heads, shelf
        self._head_dim, self._kernel_name, self._dropout = problem.head_dim, problem.kernel, problem.dropout
        self._scale = problem.head_dim**-0.5 if problem.scale is None else problem.scale
        first_rank = problem.streams[0].layout.group.ranks[0]  # tells this group from the others
        self._keys = {pair: conditions.key(first_rank, *pair) if problem.dropout else 0 for pair in problem.masks}
        self._next_forward, self._next_backward = (dict(pairwise(pairs_of(steps))) for steps in schedule)
        self._biased = next(iter(problem.masks))
        self._query_length = problem.streams[self._biased[0]].layout.seq_len
        self._bias_rows = heads.queries.shifted(-problem.heads.queries.start)
        self._bias = None if problem.bias is None else problem.bias.detach()

    @cached_property
    def bias_grad(self) -> Tensor:
        """The whole bias's gradient, which is zero outside this rank's heads."""
        return _accumulator(self._bias)

    def choose_kernel(self, dtype: paddle.dtype) -> None:
        self._kernel = attention_kernel(
            dtype, self._head_dim, bias=self._bias is not None, dropout=self._dropout > 0, name=self._kernel_name
        )

    def forward(self, row: Row, keep_q: bool, keep_lse: bool) -> Tensor:
        """The output for a tile of queries."""
        (q,) = self._shelf.take("q", row.queries)
        if keep_q:
            self._shelf.put("q", row.queries, [q])
        state = State.empty(q)
        for keys in row.keys:
            k, v = self._shelf.get("kv", keys)
            self._prefetch(self._next_forward.get((row.queries, keys)), row)
            self._kernel.forward(q, (k, v), self._block(row.queries, keys, q), state)
        if keep_lse:
            self._shelf.put("lse", row.queries, [state.lse])
        return state.out

    def backward(self, row: Row, out: Tensor, dout: Tensor, retires: bool) -> None:
        """Shelve a tile's "dq", and add to the "dkv" of its keys. `retires` says that its chunk leaves next."""
        (q,), (lse,) = self._shelf.take("q", row.queries), self._shelf.take("lse", row.queries)
        dq = _accumulator(q)
        for keys in row.keys:
            k, v = self._shelf.get("kv", keys)
            dk, dv = self._shelf.take("dkv", keys) or (_accumulator(k), _accumulator(v))
            self._prefetch(self._next_backward.get((row.queries, keys)), row)
            block = self._block(row.queries, keys, q)
            grads = Gradients(dq, dk, dv, None if block.bias is None else _accumulator(block.bias))
            self._kernel.backward(q, (k, v), block, State(out, lse), dout, grads)
            dq = grads.dq
            self._shelf.put("dkv", keys, [grads.dk, grads.dv], needed_now=keys.chunk == row.queries.chunk and retires)
            if grads.dbias is not None:
                self.bias_grad[slice(*self._bias_rows), slice(*self._distances(block.queries, block.keys))] += (
                    grads.dbias
                )
        self._shelf.put("dq", row.queries, [dq], needed_now=retires)

    def take_key_grads(self, keys: Tile, batch: int, dtype: paddle.dtype) -> list[Tensor]:
        self._shelf.free(["kv"], keys)
        shape = [batch, keys.span.size, self._heads.keys.size, self._head_dim]
        return self._shelf.take("dkv", keys) or [paddle.zeros(shape, dtype)] * 2

    def _prefetch(self, upcoming: tuple[Tile, Tile] | None, row: Row) -> None:
        if upcoming is not None:
            queries, keys = upcoming
            if queries != row.queries:
                self._shelf.prefetch(["q", "lse"], queries)
            self._shelf.prefetch(["kv", "dkv"], keys)

    def _block(self, queries: Tile, keys: Tile, q: Tensor) -> Block:
        pair, bias = (queries.chunk.stream, keys.chunk.stream), None
        if self._bias is not None and pair == self._biased:
            distances = narrow(self._bias, 1, self._distances(queries.span, keys.span))
            bias = cast(narrow(distances, 0, self._bias_rows), accumulator_dtype(q))
        return Block(
            self._masks[pair],
            queries.span,
            keys.span,
            self._scale,
            self._heads.queries.start,
            self._heads.group_size,
            self._dropout,
            self._keys[pair],
            bias,
        )

    def _distances(self, queries: Span, keys: Span) -> Span:
        return Span(keys.start - queries.stop, keys.stop - queries.start - 1).shifted(self._query_length)


def _accumulator(like: Tensor) -> Tensor:
    return paddle.zeros(like.shape, accumulator_dtype(like))
