"""Logits, their losses and their gradients, a chunk of tokens at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from .. import distributed
from ..distributed import Group
from ..kernels import accumulator_dtype, add_matmul, cast, matmul, narrow, precise, widen, without_amp
from ..offload import Store, Ticket
from ..planning.masks import Span
from ..planning.order import cut_into
from ..sequence_parallel.pieces import Assembly, add
from ..sequence_parallel.vocab import logits_grad, token_losses
from ..streaming.lookahead import fetched_ahead
from ..streaming.stand_ins import hand_over

# Gradients are made before the loss scale is known, and float16 would flush the small ones to zero without this.
_FLOAT16_HEADROOM = 1024.0


class _Sums(NamedTuple):
    """Gradients, `gain` times too large: hidden's by chunk, and the weight's and bias's in float32."""

    hidden: list[Ticket]
    parameters: list[Tensor | None]
    gain: float


@dataclass
class Head:
    labels: Tensor
    weights: Tensor
    by_rank: tuple[int, int, int]
    size: int
    transposed: bool
    vocab_size: int
    group: Group
    store: Store
    losses: Tensor | None = None

    @property
    def spans(self) -> tuple[Span, ...]:
        return cut_into(self.by_rank[0] * self.by_rank[2], self.size)

    def sweep(self, tensors: list[Tensor], dtype: paddle.dtype, wanted: list[bool], upstream: Tensor | None) -> _Sums:
        """Note each token's loss, and make the wanted gradients of their sum, each weighted by `upstream`."""
        hidden, weight, bias = tensors[0], tensors[1], tensors[2] if len(tensors) > 2 else None
        rows, weight = hidden.reshape([-1, hidden.shape[-1]]), widen(cast(weight, dtype))
        outer, shards, inner = self.by_rank
        token_group = self.group if shards > 1 else distributed.solo_group()
        gain = _FLOAT16_HEADROOM if weight.dtype == paddle.float16 and upstream is None else 1.0
        labels, factors = (
            x.reshape(self.by_rank).transpose([1, 0, 2]).reshape([shards, -1])
            for x in (self.labels, self.weights * (gain if upstream is None else upstream))
        )
        losses, drows = Assembly(1, self.spans), []
        dweight = paddle.zeros(weight.shape, accumulator_dtype(weight)) if wanted[1] else None
        dbias = paddle.zeros(bias.shape, accumulator_dtype(bias)) if wanted[2] and bias is not None else None
        for index, span in enumerate(self.spans):
            x = cast(distributed.all_gather(narrow(rows, 0, span), token_group), weight.dtype)
            logits = matmul(x, weight, transpose_b=self.transposed)
            logits = logits if bias is None else add(logits, bias)
            targets = narrow(labels, 1, span).reshape([-1])
            loss, lse = token_losses(logits, targets, self.vocab_size, self.group)
            losses.add(index, loss.reshape([shards, -1]))
            if not any(wanted):
                del logits
                continue
            factor = narrow(factors, 1, span).reshape([-1])
            dlogits = logits_grad(logits, targets, lse, factor, self.vocab_size, self.group)
            del logits
            if wanted[0]:
                start = distributed.start_reduce_scatter if shards > 1 else distributed.start_all_reduce
                summing = start(matmul(dlogits, weight, transpose_b=not self.transposed), self.group)
            if dweight is not None:
                add_matmul(dweight, *((dlogits, x) if self.transposed else (x, dlogits)), transpose_a=True)
            if dbias is not None:
                dbias += dlogits.sum(0, dtype=dbias.dtype)
            if wanted[0]:
                drows.append(self.store.put(summing.wait()))
            del dlogits
        by_shard = paddle.reshape(losses.take(), [shards, outer, inner])
        by_token = by_shard.transpose([1, 0, 2]).reshape(self.labels.shape)
        self.losses = cast(by_token, self.weights.dtype) * self.weights
        return _Sums(drows, [dweight, dbias], gain)

    def gradients(self, sums: _Sums, scale: Tensor | float, hidden: Any, parameters: list[Tensor]) -> tuple[Any, ...]:
        """What a PyLayer returns for its inputs. `hidden` is that input's shape and dtype."""
        scale, (shape, dtype) = scale / sums.gain, hidden
        dhidden = Assembly(0, self.spans)
        for index, ticket in enumerate(fetched_ahead(sums.hidden, Ticket.prefetch)):
            dhidden.add(index, cast(precise(ticket.take()) * scale, dtype))
        whole = dhidden.take()
        grads = [
            None if total is None else hand_over(x, total * scale) for x, total in zip(parameters, sums.parameters)
        ]
        return (None if whole is None else whole.reshape(shape), *grads)


class SummedLoss(PyLayer):
    """The upstream gradient is one number, so forward makes the gradients while it has the logits."""

    @staticmethod
    def forward(ctx: Any, head: Head, dtype: paddle.dtype, wanted: list[bool], *tensors: Tensor) -> Tensor:
        sums = head.sweep(list(tensors), dtype, wanted, None)
        ctx.kept = head, sums, (tensors[0].shape, tensors[0].dtype), list(tensors[1:])
        return paddle.sum(head.losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (head, sums, hidden, parameters), ctx.kept = ctx.kept, None
        with without_amp():
            return head.gradients(sums, grad, hidden, parameters)


class TokenLosses(PyLayer):
    @staticmethod
    def forward(ctx: Any, head: Head, dtype: paddle.dtype, wanted: list[bool], *tensors: Tensor) -> Tensor:
        head.sweep(list(tensors), dtype, [False] * 3, None)
        ctx.kept = head, dtype, wanted, list(tensors)
        return paddle.clone(head.losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        (head, dtype, wanted, tensors), ctx.kept = ctx.kept, None
        with without_amp():
            sums = head.sweep(tensors, dtype, wanted, grad)
            return head.gradients(sums, 1.0, (tensors[0].shape, tensors[0].dtype), tensors[1:])
