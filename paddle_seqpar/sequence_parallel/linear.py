"""The column and row linear layers of Megatron-style sequence parallelism.

s is the sequence length and n the group's size. The sequence lies along `sequence_axis`; flat `[tokens, features]`
inputs work too. Both subclass Paddle's layers only so that `isinstance` holds, and run none of their code.
"""

from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed.fleet.utils import sequence_parallel_utils as stock
from paddle.incubate.nn.functional import fused_linear

from .. import distributed, kernels
from ..compat.tensors import name_like_stock_linear
from ..distributed import Group
from ..errors import UsageError
from ..kernels.device import has_fused_op
from .hooks import mark_as_sequence_parallel_parameter
from .linear_ops import column_linear, row_linear
from .ops import GatherOp, ScatterOp
from .shards import create_weight_shard, describe_shards, mark_split


def is_fused_matmul_bias_supported() -> bool:
    """Whether `fuse_matmul_bias=True` runs as one op here. Elsewhere it gives the same result in two."""
    return kernels.fused_linear_supported()


def is_fused_linear_param_grad_add_supported() -> bool:
    """Whether a weight's gradient is added into its `main_grad` by one op here."""
    return has_fused_op("fused_linear_param_grad_add")


class ColumnSequenceParallelLinear(stock.ColumnSequenceParallelLinear):
    """`[s / n, ..., in_features]` -> `[s, ..., out_features / n]`, with a weight `[in_features, out_features / n]`.

    That is with `gather_output=False`, as before a row linear. With True, every rank gets all `out_features`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool | None = None,
        gather_output: bool = True,
        fuse_matmul_bias: bool = False,
        mp_group: Group | None = None,
        name: str | None = None,
        *,
        sequence_axis: int = 0,
    ) -> None:
        group = _set_up(self, weight_attr, fuse_matmul_bias, mp_group, name, sequence_axis)
        self.in_features, self.out_features, self.gather_output = in_features, out_features, gather_output
        self.output_size_per_partition = width = _share("out_features", out_features, group)
        self.weight = create_weight_shard(self, [in_features, width], weight_attr, group, axis=1)
        self.bias = mark_split(_zero_bias(self, width), group, axis=0) if has_bias else None
        # Paddle's switches for what this layer always does.
        self.mp_async_allreduce = self.sp_async_reduce_scatter = self.recompute_allgather = True
        self.mp_fused_linear_param_grad_add = is_fused_linear_param_grad_add_supported()

    def forward(self, x: Tensor) -> Tensor:
        group = self.model_parallel_group
        out = column_linear(x, self.weight, self.bias, group, self.sequence_axis, self.fuse_matmul_bias)
        return GatherOp.apply(out, -1, group) if self.gather_output else out

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        return describe_shards(self, {"weight": 1, "bias": 0}, self.model_parallel_group, structured_name_prefix)


class ColumnLinear(ColumnSequenceParallelLinear):
    """`[batch, tokens, in_features]` -> `[batch, tokens, out_features / n]`, for an input from `gather_tokens`."""

    def __init__(self, in_features: int, out_features: int, weight_attr: Any, has_bias: bool, mp_group: Group) -> None:
        super().__init__(in_features, out_features, weight_attr, has_bias, False, True, mp_group, sequence_axis=1)

    def forward(self, x: Tensor) -> Tensor:
        return column_linear(x, self.weight, self.bias, distributed.solo_group(), fused=True)


class ReplicatedLinear(paddle.nn.Linear):
    """A linear layer that every mp rank holds whole, and uses on its own tokens or for its own heads."""

    def __init__(self, in_features: int, out_features: int, weight_attr: Any, has_bias: bool = True) -> None:
        super().__init__(in_features, out_features, weight_attr, None if has_bias else False)
        for parameter in self.parameters():
            mark_as_sequence_parallel_parameter(parameter)

    forward = ColumnLinear.forward


class RowSequenceParallelLinear(stock.RowSequenceParallelLinear):
    """`[s, ..., in_features / n]` -> `[s / n, ..., out_features]`, with a weight `[in_features / n, out_features]`.

    That is with `input_is_parallel=True`, as after a column linear. With False, every rank passes all `in_features`.
    The bias is marked as sequence-parallel, so its gradient is whole once the hooks have reduced it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        has_bias: bool = True,
        input_is_parallel: bool = False,
        fuse_matmul_bias: bool = False,
        mp_group: Group | None = None,
        name: str | None = None,
        *,
        sequence_axis: int = 0,
    ) -> None:
        group = _set_up(self, weight_attr, fuse_matmul_bias, mp_group, name, sequence_axis)
        self.in_features, self.out_features, self.input_is_parallel = in_features, out_features, input_is_parallel
        self.input_size_per_partition = height = _share("in_features", in_features, group)
        self.weight = create_weight_shard(self, [height, out_features], weight_attr, group, axis=0)
        self.bias = _zero_bias(self, out_features) if has_bias else None
        if has_bias and self.is_mp:
            mark_as_sequence_parallel_parameter(self.bias)
        self.mp_scale = None  # the fused path adds the bias on one rank, and so needs no scaling

    def forward(self, x: Tensor) -> Tensor:
        x, group = self.own_features(x), self.model_parallel_group
        return row_linear(x, self.weight, self.bias, group, self.sequence_axis, self.fuse_matmul_bias)

    def own_features(self, x: Tensor) -> Tensor:
        if self.input_is_parallel:
            return x
        if x.shape[-1] != self.in_features:
            raise UsageError(
                f"The input has {x.shape[-1]} features, but in_features is {self.in_features}. "
                "If each rank passes only its own part, set input_is_parallel=True."
            )
        return ScatterOp.apply(x, -1, self.model_parallel_group)

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        return describe_shards(self, {"weight": 0}, self.model_parallel_group, structured_name_prefix)


def _set_up(layer: Any, weight_attr: Any, fused: bool, group: Group | None, name: str | None, axis: int) -> Group:
    paddle.nn.Layer.__init__(layer, dtype=paddle.get_default_dtype())
    layer.model_parallel_group = group = distributed.mp_group(group)
    layer.world_size, layer.rank, layer.is_mp = group.nranks, group.rank, group.nranks > 1
    layer.fuse_matmul_bias, layer.sequence_axis = fused, axis
    layer.linear = fused_linear if fused and is_fused_matmul_bias_supported() else paddle.nn.functional.linear
    name_like_stock_linear(layer, name, weight_attr)
    return group


def _share(name: str, features: int, group: Group) -> int:
    if features % group.nranks:
        raise UsageError(
            f"{name} is {features}, which {group.nranks} model-parallel ranks cannot share evenly. "
            f"Make it a multiple of {group.nranks}, or move ranks from mp to sep."
        )
    return features // group.nranks


def _zero_bias(layer: paddle.nn.Layer, size: int) -> Tensor:
    return layer.create_parameter([size], paddle.nn.initializer.Constant(0.0), is_bias=True)
