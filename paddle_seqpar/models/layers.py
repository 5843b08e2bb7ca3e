"""The token-wise layers that every family is made of."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from ..config.architecture import Architecture
from ..distributed import Group, solo_group
from ..kernels import activate, cast, gated, layer_norm, rms_norm, widen
from ..sequence_parallel.hooks import mark_as_sequence_parallel_parameter
from ..sequence_parallel.linear import ColumnLinear, RowSequenceParallelLinear
from ..sequence_parallel.linear_ops import gather_tokens
from ..sequence_parallel.vocab import Lookup, VocabParallelEmbedding
from .batch import ShardedBatch

UNSET = nn.initializer.Constant(0.0)  # matrices get their values by name, once the model is whole


def replicated(layer: nn.Layer, shape: list[int], value: float = 0.0) -> Tensor:
    """A parameter that every mp rank holds whole, and uses on its own tokens or heads."""
    parameter = layer.create_parameter(shape, None, paddle.get_default_dtype(), False, nn.initializer.Constant(value))
    mark_as_sequence_parallel_parameter(parameter)
    return parameter


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    return nn.functional.dropout(x, rate) if rate and training else x


class Norm(nn.Layer):
    def __init__(self, architecture: Architecture, size: int | None = None) -> None:
        super().__init__()
        shape, self.eps = [size or architecture.hidden_size], architecture.norm_eps
        self.weight = replicated(self, shape, 1.0)
        self.bias = replicated(self, shape) if architecture.norm == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return rms_norm(x, self.weight, self.eps)
        return layer_norm(x, self.weight, self.bias, self.eps)


class FeedForward(nn.Layer):
    def __init__(self, architecture: Architecture, mp: Group) -> None:
        super().__init__()
        self.activation, self.rate, self.mp = architecture.activation, architecture.activation_dropout, mp
        hidden, width, has_bias = architecture.hidden_size, architecture.intermediate_size, architecture.mlp_bias
        self.gate_proj = ColumnLinear(hidden, width, UNSET, has_bias, mp) if architecture.gated else None
        self.up_proj = ColumnLinear(hidden, width, UNSET, has_bias, mp)
        self.down_proj = RowSequenceParallelLinear(width, hidden, UNSET, has_bias, True, True, mp, sequence_axis=1)

    def forward(self, x: Tensor) -> Tensor:
        x = gather_tokens(x, self.mp, axis=1)
        if self.gate_proj is None:
            x = activate(self.up_proj(x), self.activation)
        else:
            x = gated(self.gate_proj(x), self.up_proj(x), self.activation)
        return self.down_proj(dropout(x, self.rate, self.training))


class TokenTable(VocabParallelEmbedding):
    """`[vocabulary / mp, hidden]`, for the embedding or the head."""

    checks_ids = False  # the batch was checked on the host

    def __init__(self, architecture: Architecture, mp: Group) -> None:
        super().__init__(architecture.vocab_size, architecture.hidden_size, UNSET, mp, sequence_axis=1)
        self.weight.whole_size, self.padding_idx = architecture.vocab_size, architecture.padding_idx


class Embedding(nn.Layer):
    """A later pipeline stage that shares the table of tokens holds a copy of that alone."""

    def __init__(self, architecture: Architecture, mp: Group, is_copy: bool = False) -> None:
        super().__init__()
        self.rate, hidden = architecture.embedding_dropout, architecture.hidden_size
        self.tokens = TokenTable(architecture, mp)
        self.tokens.weight.is_firstly_shared = not is_copy
        self.positions = self.types = self.norm = None
        if architecture.learned_positions and not is_copy:
            self.positions = replicated(self, [architecture.max_positions, hidden])
        if architecture.token_types and not is_copy:
            self.types = replicated(self, [architecture.token_types, hidden])
        if architecture.post_norm and not is_copy:
            self.norm = Norm(architecture)

    def forward(self, batch: ShardedBatch, chunk: int) -> Tensor:
        """-> `[batch, tokens / mp, hidden]`. The mp ranks look up the same tokens, and share out the sum."""
        tokens = self.tokens(batch.chunk("input_ids", chunk))
        x = widen(tokens)
        for table, name in ((self.positions, "position_ids"), (self.types, "token_type_ids")):
            if table is not None:
                x = x + widen(Lookup.apply(batch.chunk(name, chunk, own=True), table, solo_group(), None))
        if self.norm is not None:
            x = self.norm(x)
        return cast(dropout(x, self.rate, self.training), tokens.dtype)


class Head(nn.Layer):
    """The token-wise work before the logits, and their table unless that is the embedding's."""

    def __init__(self, architecture: Architecture, mp: Group) -> None:
        super().__init__()
        self.norm = Norm(architecture)
        self.tokens = None if architecture.tie_embeddings else TokenTable(architecture, mp)
        self.bias: Tensor | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)
