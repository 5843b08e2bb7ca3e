"""BERT's heads: for pre-training, and a classifier."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from ..config.architecture import Architecture
from ..context_parallel.rng import local_rng
from ..distributed import Group
from ..kernels import activate, cast, precise, widen
from ..sequence_parallel.linear import ReplicatedLinear
from ..sequence_parallel.shards import create_weight_shard
from .layers import UNSET, Head, dropout


class PretrainingHead(Head):
    def __init__(self, architecture: Architecture, mp: Group) -> None:
        super().__init__(architecture, mp)
        self.activation, self._dtype = architecture.activation, paddle.get_default_dtype()
        self.dense = ReplicatedLinear(architecture.hidden_size, architecture.hidden_size, UNSET)
        self.bias = create_weight_shard(self, [-(-architecture.vocab_size // mp.nranks)], UNSET, mp, axis=0)
        self.bias.whole_size = architecture.vocab_size
        self.order = Classifier(architecture, 2, rate=0.0)
        for parameter in self.order.parameters():
            parameter.may_be_unused = True  # a batch need not have its labels

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(activate(self.dense(widen(hidden)), self.activation))


class Classifier(nn.Layer):
    def __init__(self, architecture: Architecture, outputs: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.pooler = ReplicatedLinear(architecture.hidden_size, architecture.hidden_size, UNSET)
        self.output = ReplicatedLinear(architecture.hidden_size, outputs, UNSET)

    def forward(self, first_tokens: Tensor) -> Tensor:
        """`[count, hidden]` -> float32 `[count, outputs]`."""
        tokens = widen(first_tokens)
        pooled = cast(precise(self.pooler(tokens)).tanh(), tokens.dtype)
        with local_rng():
            return precise(self.output(dropout(pooled, self.rate, self.training)))
