"""The head's stage: logits, their cross entropy and its gradients, a few tokens at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from .. import distributed
from ..distributed import Group
from ..distributed.param_group import add_gradient
from ..kernels import (
    accumulator_dtype,
    add,
    add_matmul,
    autocast_dtype,
    cast,
    concat,
    narrow,
    operand,
    precise,
    product,
    widen,
)
from ..offload import ChunkedTensor, Store
from ..schedule.order import cut_into
from ..sequence_parallel.vocab import entropies_grad, likeliest_tokens, logits_grad, token_entropies, token_losses
from ..stages.stage import Stage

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
    temperature: float = 1.0  # divides the logits
    softcap: float | None = None  # bounds them, before that


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else (precise(logits) / softcap).tanh() * softcap


class CrossEntropy(Stage):
    """Gives the weighted sum of the tokens' losses, or with `per_token` each of them, shaped like the labels.

    `hidden` has chunks `[tokens, hidden]`. `labels` and `weights` are `[1, all tokens]` if every rank of the
    vocabulary's group has the same tokens, and `[ranks, all tokens]` if each has its own. Logits exist for only
    `at_a_time` of a rank's tokens.

    The gradient that a sum gets is one number, so forward makes the gradients while it has the logits, and backward
    only scales them. With `per_token`, backward makes the logits again, and `entropy` adds a second output: the
    entropy of each token's distribution, weighted like its loss. For a sum, `accuracy` also fills `hits`.

    With `skips_runs`, runs of tokens with no weight, such as a prompt, get no logits. The host waits to find them.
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
        entropy: bool = False,
        accuracy: bool = False,
        skips_runs: bool = False,
    ) -> None:
        self._parameters = [x for x in (vocabulary.weight, vocabulary.bias) if x is not None]
        super().__init__([], [hidden, *self._parameters], store, recompute=True)
        self._hidden, self._vocabulary, self._labels, self._weights = self.read(hidden), vocabulary, labels, weights
        self._at_a_time, self._per_token, self._dtype = at_a_time, per_token, autocast_dtype() or hidden.shapes[0][1]
        self._dhidden, self._gain, self._entropy = ChunkedTensor(store), 1.0, entropy
        self._counts = (weights != 0).any(0).numpy() if skips_runs else None
        self.backward_reads_weights = per_token
        self._sums: list[Tensor | None] = []
        self.losses: Tensor  # each token's, weighted and with no gradient
        self.hits: list[Tensor] = []  # like the losses: each token's weight if its label is the likeliest, else 0
        self._accuracy = accuracy

    def forward(self) -> list[Tensor]:
        if self._per_token or not self.differentiable:
            self.losses, *others = self._sweep([])
        else:
            self._gain = _FLOAT16_HEADROOM if widen(paddle.empty([1], self._dtype)).dtype == paddle.float16 else 1.0
            self.losses, *others = self._sweep([self._weights * self._gain])
        self.hits, entropies = (others, []) if self._accuracy else ([], others)
        return [self.losses.clone() if self._per_token else self.losses.sum(), *entropies]

    def backward(self, grads: Sequence[Tensor]) -> None:
        if self._per_token:
            self._sweep([self._weights * grad for grad in grads])
        scale: Any = 1.0 if self._per_token else grads[0] / self._gain
        for chunk in range(len(self._dhidden)):
            self._dhidden.prefetch(chunk + 1)
            self._hidden.grad.add(chunk, precise(self._dhidden.pop(chunk)) * scale)  # type: ignore[union-attr]
        for parameter, total in zip(self._parameters, self._sums):
            if total is not None:
                total = total if self._per_token else total.multiply_(cast(scale, total.dtype))
                add_gradient(self.params[parameter], total)

    def _sweep(self, factors: list[Tensor]) -> list[Tensor]:
        """Each token's weighted outputs. Given `factors` for each, also the gradients of their sum times those."""
        weight, outputs = cast(self._vocabulary.weight, self._dtype), []
        weight = operand(weight, weight)
        if factors:
            self._sums = [None if x.stop_gradient else _zeros_like(x) for x in self._parameters]
        for chunk, span in enumerate(self._hidden.spans(0)):
            self._hidden.prefetch(chunk + 1)
            hidden = self._hidden[chunk] if self._per_token and not factors else self._hidden.pop(chunk)
            dhidden = []
            for rows in cut_into(span.size, self._at_a_time):
                own = rows.shifted(span.start)
                own_factors = [narrow(each, 1, own).reshape([-1]) for each in factors]
                x, labels = narrow(hidden, 0, rows), narrow(self._labels, 1, own)
                if self._counts is None or self._counts[slice(*own)].any():
                    values, dx = self._score(x, weight, labels, own_factors)
                else:
                    values = [paddle.zeros(labels.shape)] * (1 + self._entropy)
                    dx = paddle.zeros_like(x) if factors and self._hidden.grad is not None else None
                outputs.append([cast(each, self._weights.dtype).reshape(labels.shape) for each in values])
                dhidden += [] if dx is None else [cast(dx, self._weights.dtype) if self._per_token else dx]
            if dhidden:
                self._dhidden[chunk] = concat(dhidden, 0)
        return [concat(list(parts), 1) * self._weights for parts in zip(*outputs)]

    def _score(self, x: Tensor, weight: Tensor, labels: Tensor, factors: list[Tensor]) -> tuple[list[Tensor], Any]:
        """The outputs of these tokens, and x's gradient if it is wanted. Adds to the weight's and the bias's."""
        vocabulary, (shards, _), labels = self._vocabulary, labels.shape, cast(labels, paddle.int64).reshape([-1])
        x = cast(distributed.all_gather(x, vocabulary.group) if shards > 1 else x, weight.dtype)
        logits = product(x, weight, transpose_b=vocabulary.transposed)
        logits = logits if vocabulary.bias is None else add(logits, vocabulary.bias)
        split = vocabulary.size, vocabulary.group
        logits = capped(logits, vocabulary.softcap)
        slope = 1 - (logits / vocabulary.softcap).square() if vocabulary.softcap and factors else None
        if vocabulary.temperature != 1:
            logits = precise(logits) / vocabulary.temperature
            factors = [each / vocabulary.temperature for each in factors]
        loss, lse = token_losses(logits, labels, *split)
        values = [loss, token_entropies(logits, lse, *split)] if self._entropy else [loss]
        values += [likeliest_tokens(logits, *split) == labels] if self._accuracy else []
        if not factors:
            return values, None
        of_entropy = entropies_grad(logits, lse, values[1], factors[1], *split) if self._entropy else None
        dlogits = logits_grad(logits, labels, lse, factors[0], *split)
        dlogits = dlogits if of_entropy is None else add(of_entropy, dlogits)
        dlogits = dlogits if slope is None else dlogits * slope
        del logits, of_entropy, slope
        dweight, dbias = [*self._sums, None][:2]
        if dbias is not None:
            dbias.add_(dlogits.sum(0, dtype=dbias.dtype))
        dlogits = cast(dlogits, x.dtype)
        summing = None
        if self._hidden.grad is not None:
            start = distributed.start_reduce_scatter if shards > 1 else distributed.start_all_reduce
            summing = start(product(dlogits, weight, transpose_b=not vocabulary.transposed), vocabulary.group)
        if dweight is not None:
            add_matmul(dweight, *((dlogits, x) if vocabulary.transposed else (x, dlogits)), transpose_a=True)
        return values, summing and summing.wait()


def _zeros_like(x: Tensor) -> Tensor:
    return paddle.zeros(x.shape, accumulator_dtype(x))
