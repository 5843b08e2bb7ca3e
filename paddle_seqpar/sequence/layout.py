"""A sequence dealt to ranks, chunk by chunk."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from .. import comm
from ..comm import Group
from ..kernels import cast, device_kind, precise, upload, widen
from ..spec.errors import UsageError
from ..spec.masks import Span
from ..spec.order import ORDERS, TokenOrder, default_chunk_size, end_to_end
from .pieces import concat, narrow, pad_to, resized, view


def positive_int(value: Any, argument: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise UsageError(f"{argument} must be a whole number of 1 or more, got {value!r}")
    return int(value)


class SequenceLayout:
    """How a sequence of `seq_len` tokens lies on the ranks of `group` (fleet's sep group by default).

    Every rank holds `local_length` tokens: an equal piece of every chunk of `chunk_size` tokens, padded as needed.

    `order="interleaved"` is the fastest, and is what `shard` makes by default. Use `order="contiguous"` if your
    trainer has already given rank r the r-th slice of the sequence, as PaddleNLP's and PaddleFormers' do. Both have
    the same shape, so the wrong one gives wrong attention.

    With `mp_group`, each piece is shared among those ranks too, as `FPDTAttention` needs under tensor parallelism.
    """

    def __init__(
        self,
        seq_len: int,
        chunk_size: int | None = None,
        group: Group | None = None,
        order: str = "interleaved",
        *,
        mp_group: Group | None = None,
    ) -> None:
        self.group = comm.sep_group(group)
        self.mp_group = comm.solo_group() if mp_group is None else comm.mp_group(mp_group)
        degree, mp = self.group.nranks, self.mp_group.nranks
        if chunk_size is None:
            chunk_size = default_chunk_size(device_kind(), degree)
        self.seq_len, self.chunk_size = positive_int(seq_len, "seq_len"), positive_int(chunk_size, "chunk_size")
        self.order = str(order).lower()
        if self.order not in ORDERS:
            raise UsageError(f"order is {order!r}; use {' or '.join(ORDERS)}")
        self.token_order = TokenOrder(self.seq_len, self.chunk_size, degree, self.order, mp)
        self.pieces = end_to_end(piece.size // mp for piece in self.token_order.pieces)
        self.local_length = self.pieces[-1].stop

    def __repr__(self) -> str:
        return f"SequenceLayout({self.token_order})"

    @cached_property
    def places(self) -> np.ndarray:
        """On the host, each local token's place in the whole sequence; `seq_len` or more on padding."""
        return self.token_order.places(self.group.rank, self.mp_group.rank)

    @cached_property
    def positions(self) -> Tensor:
        """int64 `[local_length]`: each local token's place in the whole sequence. Padding repeats the last place."""
        return upload(self.places.clip(max=self.seq_len - 1))

    @cached_property
    def valid(self) -> Tensor:
        """bool `[local_length]`: False on padding."""
        return upload(self.places < self.seq_len)

    def shard(self, x: Tensor, axis: int = 1, grad_scale: str | None = None) -> Tensor:
        """This rank's part of x, which every rank has whole: `seq_len` -> `local_length` along the axis.

        Padding is zero. Backward gathers the whole gradient on every rank, and `grad_scale` "up" or "down" multiplies
        or divides it by the number of ranks. Fleet sums gradients over sep, so use "down" if x comes from parameters.
        """
        self.check_axis(x, axis, self.seq_len, "x")
        return self._move(x, axis, grad_scale, self._take, self._collect)

    def gather(self, x: Tensor, axis: int = 1, grad_scale: str | None = None) -> Tensor:
        """The whole sequence on every rank, without padding: `local_length` -> `seq_len` along the axis.

        Backward takes this rank's part of the gradient, scaled as in `shard`.
        """
        with comm.agreement(self.group, "SequenceLayout.gather") as facts:
            self.check_axis(x, axis, self.local_length, "x")
            facts.update(layout=self, shape=list(x.shape), dtype=x.dtype)
        return self._move(x, axis, grad_scale, self._collect, self._take)

    def mean(self, per_token: Tensor, mask: Tensor | None = None, axis: int = 1) -> Tensor:
        """The mean of `per_token` `[batch, local_length, ...]` over the real tokens of all ranks, in float32.

        `mask`, which broadcasts against it from the left, weights its elements. Every rank gets the same value and
        the gradient of its own tokens, which fleet then sums. With nothing to count, the mean is 0.
        """
        axis = 0 if per_token.ndim == 1 else axis
        self.check_axis(per_token, axis, self.local_length, "per_token")
        values = precise(per_token)
        weights = self.valid.astype(values.dtype).reshape(resized([1] * values.ndim, axis, -1))
        if mask is not None:
            weights = weights * mask.astype(values.dtype).reshape([*mask.shape, *[1] * (values.ndim - mask.ndim)])
        weights = weights.detach().expand(values.shape)
        total = (paddle.where(weights != 0, values, paddle.zeros_like(values)) * weights).sum()
        return mean_over_ranks(total, weights.sum(), self.group, self.mp_group)

    def check_axis(self, x: Tensor, axis: int, length: int, argument: str) -> None:
        """Refuse an x that does not have `length` tokens along the axis."""
        if not isinstance(x, Tensor):
            raise UsageError(f"{argument} must be a paddle.Tensor, got {type(x).__name__}")
        if not -x.ndim <= axis < x.ndim or x.shape[axis] != length:
            raise UsageError(
                f"{argument} has shape {list(x.shape)}, but needs {length} tokens along axis {axis}: this layout has "
                f"{self.seq_len} in the whole sequence and {self.local_length} on each rank"
            )

    def _move(
        self, x: Tensor, axis: int, grad_scale: str | None, there: Callable[..., Tensor], back: Callable[..., Tensor]
    ) -> Tensor:
        ranks = self.group.nranks * self.mp_group.nranks
        factor = {"none": 1, "up": ranks, "down": 1 / ranks}.get(str(grad_scale).lower())
        if factor is None:
            raise UsageError(f'grad_scale is {grad_scale!r}; use "up", "down" or None')
        if ranks == 1:
            return x

        def backward(grad: Tensor) -> Tensor:
            return back(grad if factor == 1 else cast(widen(grad) * factor, grad.dtype), axis)

        return Move.apply(x, lambda whole: there(whole, axis), backward)

    def _held(self, rank: int, mp_rank: int) -> list[Span]:
        """The real tokens in each of a rank's pieces."""
        spans = []
        for chunk, piece in enumerate(self.pieces):
            held = self.token_order.held(chunk, rank)
            start = min(held.start + mp_rank * piece.size, held.stop)
            spans.append(Span(start, min(start + piece.size, held.stop)))
        return spans

    def _take(self, whole: Tensor, axis: int) -> Tensor:
        held = self._held(self.group.rank, self.mp_group.rank)
        real = [narrow(whole, axis, span) for span in held if span.size]  # a rank's padding all lies at its end
        if not real:
            return paddle.zeros(resized(whole.shape, axis, self.local_length), whole.dtype)
        return pad_to(concat(real, axis), axis, self.local_length)

    def _collect(self, local: Tensor, axis: int) -> Tensor:
        gathered = comm.all_gather(comm.all_gather(local, self.mp_group, axis), self.group, axis)
        sources = {}
        for index, (rank, mp_rank) in enumerate(np.ndindex(self.group.nranks, self.mp_group.nranks)):
            for piece, span in zip(self.pieces, self._held(rank, mp_rank)):
                if span.size:
                    sources[span] = Span(0, span.size).shifted(index * self.local_length + piece.start)
        return concat([narrow(gathered, axis, sources[span]) for span in sorted(sources)], axis)


class Move(PyLayer):
    """`Move.apply(x, forward, backward)`: a linear map, given as itself and its adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Tensor:
        ctx.backward_move = backward
        return view(forward(x.detach()))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.backward_move(grad)


def sum_over_ranks(share: Tensor, *groups: Group) -> Tensor:
    """The sum of every rank's share, with the gradient of this rank's own: fleet adds the ranks' gradients."""

    def total(x: Tensor) -> Tensor:
        x = x.clone()
        for group in groups:
            comm.all_reduce(x, group)
        return x

    return Move.apply(share, total, lambda grad: grad)


def mean_over_ranks(total: Tensor, count: Tensor, *groups: Group) -> Tensor:
    """All ranks' totals over all ranks' counts, never a mean of means; 0 if nothing counts."""
    sums = sum_over_ranks(paddle.stack([total, cast(count, total.dtype)]), *groups)
    count = sums[1].detach()
    return sums[0] / paddle.where(count == 0, paddle.ones_like(count), count)
