"""One prediction for each document, from its first token: a class, several classes, or numbers."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor, nn

from ..config.architecture import Architecture, Problem
from ..context_parallel.batch import IGNORED_LABEL
from ..errors import UsageError
from ..kernels import cast, precise, upload
from ..planning.masks import PADDING
from ..sequence_parallel.sums import sum_over_ranks
from ..streaming.conditions import local_rng
from .context import Context
from .layers import Dense, dropout
from .picks import Picks

SINGLE_LABEL: Problem = "single_label_classification"


class FirstTokens:
    """Where each document starts. The k-th document of a row has that row's k-th label."""

    def __init__(self, context: Context) -> None:
        ids, self.layout = context.document_ids, context.layout
        starts = (np.diff(ids, prepend=PADDING) != 0) & (ids != PADDING)
        self.picks, self.per_row = Picks(starts, context.layout), starts.sum(1)
        places = self.picks.own_places
        self.real = places >= 0
        self.slots = (places // ids.shape[1], (starts.cumsum(1) - 1).ravel()[places].clip(0))  # row and document

    def whole(self, logits: Tensor) -> Tensor:
        """This rank's `[count, labels]` -> `[batch, documents, labels]` on every rank; zero for absent documents."""
        shape = (self.per_row.size, max(int(self.per_row.max()), 1))
        kept = logits * upload(self.real[:, None]).astype(logits.dtype)
        empty = paddle.zeros([shape[0] * shape[1], logits.shape[1]], logits.dtype)
        own = paddle.index_add(empty, upload(np.ravel_multi_index(self.slots, shape, "clip")), 0, kept)
        return sum_over_ranks(own, self.layout.group, self.layout.mp_group).reshape([*shape, -1])


class Targets:
    """The checked labels of the documents that start on this rank."""

    def __init__(self, name: str, labels: np.ndarray, first: FirstTokens, width: int, problem: Problem | None) -> None:
        is_class = labels.dtype.kind in "iu" and (labels.ndim == 1 or (labels.ndim == 2 and labels.shape[1] != width))
        inferred: Problem = "regression" if width == 1 else SINGLE_LABEL if is_class else "multi_label_classification"
        self.problem, self._mp_group = problem or inferred, first.layout.mp_group
        labels = _by_document(name, labels, first.per_row, 1 if self.problem == SINGLE_LABEL else width, self.problem)
        counted = np.arange(labels.shape[1]) < first.per_row[:, None]
        if self.problem == SINGLE_LABEL:
            counted &= labels[..., 0] != IGNORED_LABEL
        _check_values(name, labels[counted], width, self.problem)
        self.count = int(counted.sum())
        own = counted[first.slots] & first.real
        values = np.where(own[:, None], labels[first.slots], 0)
        self._values = upload(values.astype(np.int64 if self.problem == SINGLE_LABEL else np.float32))
        self._weights = upload(own.astype(np.float32))

    def loss_sum(self, logits: Tensor) -> Tensor:
        """This sep rank's share. A document's several outputs count as their mean, as in transformers."""
        if self.problem == SINGLE_LABEL:
            losses = nn.functional.cross_entropy(logits, self._values, reduction="none")
        elif self.problem == "regression":
            losses = (logits - self._values).square()
        else:
            losses = nn.functional.binary_cross_entropy_with_logits(logits, self._values, reduction="none")
        return self._total(losses)

    def correct(self, logits: Tensor) -> Tensor:
        """How many documents have every label right."""
        if self.problem == SINGLE_LABEL:
            return self._total(logits.argmax(-1, keepdim=True) == self._values)
        return self._total(((logits > 0) == (self._values > 0.5)).all(-1, keepdim=True))

    def _total(self, values: Tensor) -> Tensor:
        return sum_over_ranks((values.astype(paddle.float32).mean(-1) * self._weights).sum(), self._mp_group)


def _by_document(name: str, labels: np.ndarray, per_row: np.ndarray, width: int, problem: Problem) -> np.ndarray:
    """-> `[batch, documents, width]`."""
    shaped = labels
    if labels.ndim in (1, 2) and labels.size:
        shaped = labels.reshape(len(labels), -1, 1) if width == 1 else labels.reshape(len(labels), 1, -1)
    if shaped.ndim != 3 or shaped.shape[::2] != (per_row.size, width) or shaped.shape[1] < max(per_row.max(), 1):
        each = f", {width}" * (width > 1)
        raise UsageError(
            f"{name} has shape {list(labels.shape)}, but {problem} needs [{per_row.size}{each}], or "
            f"[{per_row.size}, documents{each}] for packed rows, of which the fullest has {per_row.max()}"
        )
    return shaped


def _check_values(name: str, labels: np.ndarray, width: int, problem: Problem) -> None:
    if problem == SINGLE_LABEL:
        good, allowed = np.isin(labels, np.arange(width)), f"a class from 0 to {width - 1}, or {IGNORED_LABEL}"
    elif problem == "regression":
        good, allowed = np.isfinite(labels), "finite numbers"
    else:
        good, allowed = (labels >= 0) & (labels <= 1), "a number from 0 to 1 for each class"
    if not good.all():
        raise UsageError(f"{name} holds {labels[~good][0]}, but {problem} takes {allowed}")


class Classifier(nn.Layer):
    def __init__(self, architecture: Architecture, outputs: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.pooler = Dense(architecture.hidden_size, architecture.hidden_size)
        self.output = Dense(architecture.hidden_size, outputs)

    def forward(self, hidden: Tensor, first: FirstTokens) -> Tensor:
        """-> float32 `[count, outputs]`, for the first tokens that this rank holds."""
        tokens = first.picks.take(hidden)
        pooled = cast(precise(self.pooler(tokens)).tanh(), tokens.dtype)
        with local_rng():
            return precise(self.output(dropout(pooled, self.rate, self.training)))
