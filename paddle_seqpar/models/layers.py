"""The token-wise layers that every family is made of."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from .. import distributed
from ..config.architecture import Architecture
from ..kernels import activate, gated, layer_norm, rms_norm
from ..sequence_parallel.hooks import mark_as_sequence_parallel_parameter
from ..sequence_parallel.linear import ColumnSequenceParallelLinear, RowSequenceParallelLinear, column_linears
from ..sequence_parallel.vocab import VocabParallelEmbedding

UNSET = nn.initializer.Constant(0.0)  # matrices get their values by name, once the model is whole


def replicated(layer: nn.Layer, shape: list[int], value: float = 0.0) -> Tensor:
    """A parameter that every mp rank holds whole, and uses on its own tokens or heads."""
    parameter = layer.create_parameter(shape, None, paddle.get_default_dtype(), False, nn.initializer.Constant(value))
    mark_as_sequence_parallel_parameter(parameter)
    return parameter


def vocabulary_table(architecture: Architecture) -> VocabParallelEmbedding:
    """`[vocabulary / mp, hidden]`, for the embedding or the head."""
    table = VocabParallelEmbedding(architecture.vocab_size, architecture.hidden_size, UNSET, sequence_axis=1)
    table.weight.whole_size = architecture.vocab_size
    return table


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


class Dense(nn.Layer):
    """A linear layer that every mp rank holds whole, for a few tokens."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = replicated(self, [inputs, outputs]), replicated(self, [outputs])

    def forward(self, x: Tensor) -> Tensor:
        return column_linears(x, [self.weight], [self.bias], distributed.solo_group(), fused=True)[0]


class FeedForward(nn.Layer):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.activation, self.rate = architecture.activation, architecture.activation_dropout
        self.mp_group = distributed.mp_group()
        sizes = architecture.hidden_size, architecture.intermediate_size
        common = {"weight_attr": UNSET, "has_bias": architecture.mlp_bias, "fuse_matmul_bias": True, "sequence_axis": 1}
        self.gate_proj = (
            ColumnSequenceParallelLinear(*sizes, gather_output=False, **common) if architecture.gated else None
        )
        self.up_proj = ColumnSequenceParallelLinear(*sizes, gather_output=False, **common)
        self.down_proj = RowSequenceParallelLinear(*sizes[::-1], input_is_parallel=True, **common)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(dropout(self._activations(x), self.rate, self.training))

    def _activations(self, x: Tensor) -> Tensor:
        if self.gate_proj is None:
            return activate(self.up_proj(x), self.activation)
        layers = (self.gate_proj, self.up_proj)
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        gate, up = column_linears(x, weights, biases, self.mp_group, axis=1, fused=True)
        return gated(gate, up, self.activation)
