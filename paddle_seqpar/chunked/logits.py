"""The head's stage: logits, their cross entropy and its gradients, a few tokens at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from .. import distributed
from ..context_parallel.stage import Stage
from ..distributed import Group
from ..distributed.param_group import add_gradient
from ..kernels import accumulator_dtype, add, add_matmul, autocast_dtype, cast, concat, matmul, narrow, precise, widen
from ..offload import ChunkedTensor, Store
from ..planning.order import cut_into
from ..sequence_parallel.vocab import logits_grad, token_losses

# Gradients are made before the loss scale is known, and float16 would flush the small ones to zero without this.
_FLOAT16_HEADROOM = 1024.0


@dataclass(frozen=True)
class Vocabulary:
    """This rank's part of a head of `size` classes that is split over `group`."""

    weight: Tensor  # [hidden, columns], or [columns, hidden] if `transposed`
    bias: Tensor | None
    transposed: bool
    size: int
    group: Group


class CrossEntropy(Stage):
    """Gives the weighted sum of the tokens' losses, or with `per_token` each of them, shaped like the labels.

    `hidden` has chunks `[tokens, hidden]`. `labels` and `weights` are `[1, all tokens]` if every rank of the
    vocabulary's group has the same tokens, and `[ranks, all tokens]` if each has its own. Logits exist for only
    `at_a_time` of a rank's tokens.

    The gradient that a sum gets is one number, so forward makes the gradients while it has the logits, and backward
    only scales them. With `per_token`, backward makes the logits again.
    """

    def __init__(
        self,
        hidden: ChunkedTensor,
        vocabulary: Vocabulary,
        labels: Tensor,
        weights: Tensor,
        at_a_time: int,
        store: Store,
        per_token: bool = False,
    ) -> None:
        self._parameters = [x for x in (vocabulary.weight, vocabulary.bias) if x is not None]
        super().__init__([], [hidden, *self._parameters], store, recompute=True)
        self._hidden, self._vocabulary, self._labels, self._weights = self.read(hidden), vocabulary, labels, weights
        self._at_a_time, self._per_token, self._dtype = at_a_time, per_token, autocast_dtype() or hidden.shapes[0][1]
        self._dhidden, self._gain = ChunkedTensor(store), 1.0
        self._sums: list[Tensor | None] = []
        self.losses: Tensor  # each token's, weighted and with no gradient

    def forward(self) -> list[Tensor]:
        if self._per_token or not self.differentiable:
            self.losses = self._sweep(None)
        else:
            self._gain = _FLOAT16_HEADROOM if widen(paddle.empty([1], self._dtype)).dtype == paddle.float16 else 1.0
            self.losses = self._sweep(self._weights * self._gain)
        return [self.losses.clone() if self._per_token else self.losses.sum()]

    def backward(self, grads: Sequence[Tensor]) -> None:
        if self._per_token:
            self._sweep(self._weights * grads[0])
        scale: Any = 1.0 if self._per_token else grads[0] / self._gain
        for chunk in range(len(self._dhidden)):
            self._dhidden.prefetch(chunk + 1)
            self._hidden.grad.add(chunk, precise(self._dhidden.pop(chunk)) * scale)  # type: ignore[union-attr]
        for parameter, total in zip(self._parameters, self._sums):
            if total is not None:
                total = total if self._per_token else total.multiply_(cast(scale, total.dtype))
                add_gradient(self.params[parameter], total)

    def _sweep(self, factors: Tensor | None) -> Tensor:
        """Each token's weighted loss. Given `factors`, also the gradients of the sum of the losses times those."""
        weight, losses = widen(cast(self._vocabulary.weight, self._dtype)), []
        if factors is not None:
            self._sums = [None if x.stop_gradient else _zeros_like(x) for x in self._parameters]
        for chunk, span in enumerate(self._hidden.spans(0)):
            self._hidden.prefetch(chunk + 1)
            hidden = self._hidden[chunk] if self._per_token and factors is None else self._hidden.pop(chunk)
            dhidden = []
            for rows in cut_into(span.size, self._at_a_time):
                own = rows.shifted(span.start)
                own_factors = None if factors is None else narrow(factors, 1, own)
                loss, dx = self._score(narrow(hidden, 0, rows), weight, narrow(self._labels, 1, own), own_factors)
                losses.append(loss)
                dhidden += [] if dx is None else [dx]
            if dhidden:
                self._dhidden[chunk] = concat(dhidden, 0)
        return cast(concat(losses, 1), self._weights.dtype) * self._weights

    def _score(self, x: Tensor, weight: Tensor, labels: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The losses of these tokens, and x's gradient if it is wanted. Adds to the weight's and the bias's."""
        vocabulary, (shards, _), labels = self._vocabulary, labels.shape, cast(labels, paddle.int64).reshape([-1])
        x = cast(distributed.all_gather(x, vocabulary.group) if shards > 1 else x, weight.dtype)
        logits = matmul(x, weight, transpose_b=vocabulary.transposed)
        logits = logits if vocabulary.bias is None else add(logits, vocabulary.bias)
        loss, lse = token_losses(logits, labels, vocabulary.size, vocabulary.group)
        if factors is None:
            return loss.reshape([shards, -1]), None
        dlogits = logits_grad(logits, labels, lse, factors.reshape([-1]), vocabulary.size, vocabulary.group)
        del logits
        summing = None
        if self._hidden.grad is not None:
            start = distributed.start_reduce_scatter if shards > 1 else distributed.start_all_reduce
            summing = start(matmul(dlogits, weight, transpose_b=not vocabulary.transposed), vocabulary.group)
        dweight, dbias = [*self._sums, None][:2]
        if dweight is not None:
            add_matmul(dweight, *((dlogits, x) if vocabulary.transposed else (x, dlogits)), transpose_a=True)
        if dbias is not None:
            dbias.add_(dlogits.sum(0, dtype=dbias.dtype))
        return loss.reshape([shards, -1]), summing and summing.wait()


def _zeros_like(x: Tensor) -> Tensor:
    return paddle.zeros(x.shape, accumulator_dtype(x))
