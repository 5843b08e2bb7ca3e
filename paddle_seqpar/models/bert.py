"""BERT: two-way attention, with the heads for pre-training or with a classifier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .. import distributed
from ..config.architecture import Architecture
from ..context_parallel.batch import IGNORED_LABEL
from ..kernels import activate, upload
from ..planning.masks import PADDING
from ..sequence_parallel.shards import create_weight_shard
from .classifier import SINGLE_LABEL, Classifier, FirstTokens, Targets
from .context import Context, agreed_batch, checked_ids, make_context
from .ends import Head
from .layers import UNSET, Dense
from .picks import Picks
from .transformer import Settings, Transformer

_ORDER = "next_sentence_label"


@dataclass(frozen=True)
class BertContext(Context):
    first: FirstTokens
    targets: Targets | None
    masked: Picks | None = None  # `labels` are then those of these tokens alone, [1, mp * count]
    keeps_documents: bool = False  # whether a classifier's logits have an axis for the documents of a row

    @property
    def batch_size(self) -> int:
        return self.first.per_row.size


class PretrainingHead(Head):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.activation, mp = architecture.activation, distributed.mp_group()
        self.dense = Dense(architecture.hidden_size, architecture.hidden_size)
        self._dtype = paddle.get_default_dtype()
        self.bias = create_weight_shard(self, [-(-architecture.vocab_size // mp.nranks)], UNSET, mp, axis=0)
        self.bias.whole_size = architecture.vocab_size
        self.order = Classifier(architecture, 2, rate=0.0)
        for parameter in self.order.parameters():
            parameter.may_be_unused = True  # a batch need not have its labels

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(activate(self.dense(hidden), self.activation))


def _shard(batch: Mapping[str, np.ndarray], model: Transformer) -> Context:
    architecture = model.architecture
    tokens = {"token_type_ids": np.zeros_like(batch["input_ids"]), **batch}
    tokens["token_type_ids"] = checked_ids(tokens, "token_type_ids", architecture.token_types)
    for name in ("labels", _ORDER):
        tokens.pop(name, None)
    return make_context(tokens, architecture, model.settings.chunk_size, shift_labels=False)


class Bert(Transformer):
    """Predicts masked tokens and, where a batch has labels for it, whether a document's two parts were swapped."""

    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        super().__init__(architecture, settings, PretrainingHead)

    def prepare(self, batch: Mapping[str, Any]) -> BertContext:
        """`labels` `[batch, length]` holds the masked tokens, and -100 elsewhere.

        `next_sentence_label` is `[batch]`, or `[batch, documents]` for packed rows. `token_type_ids` default to 0.
        """
        batch = agreed_batch(batch, self.architecture)
        context = _shard(batch, self)
        batch.setdefault("labels", np.full_like(batch["input_ids"], IGNORED_LABEL))
        labels = checked_ids(batch, "labels", self.architecture.vocab_size)
        counted = (labels != IGNORED_LABEL) & (context.document_ids != PADDING)
        masked, first, order = Picks(counted, context.layout), FirstTokens(context), None
        counts = {"tokens": int(counted.sum())}
        if _ORDER in batch:
            order = Targets(_ORDER, batch[_ORDER], first, 2, SINGLE_LABEL)
            counts["order"] = order.count
        picked = upload(np.where(masked.places >= 0, labels.ravel()[masked.places], IGNORED_LABEL).reshape(1, -1))
        fields: dict[str, Any] = vars(context) | {"labels": picked, "counts": counts}
        return BertContext(**fields, first=first, targets=order, masked=masked)

    def loss_sums(self, hidden: Tensor, context: Any) -> dict[str, Tensor]:
        sums = super().loss_sums(context.masked.take(hidden).unsqueeze(0), context)
        if context.targets is not None:
            sums["order"] = context.targets.loss_sum(self.head.order(hidden, context.first))
        return sums


class BertClassifier(Transformer):
    """Regression, single-label or multi-label classification of each document."""

    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        super().__init__(architecture, settings, lambda a: Classifier(a, a.num_labels, a.head_dropout))

    def prepare(self, batch: Mapping[str, Any]) -> BertContext:
        """`labels` is a class for each row, `[batch]`, or else `[batch, num_labels]`.

        For packed rows it has an axis for their documents after the first. `token_type_ids` default to 0.
        """
        architecture, batch = self.architecture, agreed_batch(batch, self.architecture)
        context = _shard(batch, self)
        first, targets = FirstTokens(context), None
        if "labels" in batch:
            targets = Targets("labels", batch["labels"], first, architecture.num_labels, architecture.problem)
        fields: dict[str, Any] = vars(context) | {"counts": {"documents": targets.count} if targets else {}}
        return BertContext(**fields, first=first, targets=targets, keeps_documents="document_ids" in batch)

    def loss_sums(self, hidden: Tensor, context: Any) -> dict[str, Tensor]:
        """In evaluation, a classifier also reports how many documents are `correct`, which is no part of the loss."""
        if context.targets is None:
            return {}
        logits = self.head(hidden, context.first)
        sums = {"documents": context.targets.loss_sum(logits)}
        if not self.training and context.targets.problem != "regression":
            sums["correct"] = context.targets.correct(logits)
        return sums

    def logits(self, hidden: Tensor, context: Any) -> Tensor:
        """`[batch, num_labels]`, or with `document_ids`, `[batch, documents, num_labels]`; whole on every rank."""
        logits = context.first.whole(self.head(hidden, context.first))
        return logits if context.keeps_documents else logits[:, 0]
