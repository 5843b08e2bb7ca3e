"""The linear layers around attention, split by head over the mp ranks."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from .. import distributed
from ..distributed import Group
from ..errors import UsageError
from ..kernels import widen
from ..planning.heads import Heads
from ..sequence_parallel.hooks import mark_as_sequence_parallel_parameter
from ..sequence_parallel.linear import ColumnSequenceParallelLinear, RowSequenceParallelLinear, column_linears
from .arguments import check_heads


class HeadProjections(nn.Layer):
    """`q_proj`, `k_proj`, `v_proj` and `o_proj`, for batch-first pieces whose tokens the mp ranks share.

    Where mp does not divide the key/value heads, every rank holds `k_proj` and `v_proj` whole and uses the columns
    that its query heads read; their gradients are then summed like those of any sequence-parallel parameter.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        weight_attr: Any = None,
        mp_group: Group | None = None,
        layers: str = "qkvo",
    ) -> None:
        super().__init__()
        check_heads(num_heads, num_kv_heads, head_dim)
        self.mp_group, self.head_dim = distributed.mp_group(mp_group), head_dim
        mp = self.mp_group.nranks
        if num_heads % mp:
            raise UsageError(f"mp={mp} does not divide {num_heads} query heads; use sep, which takes any head count")
        self.heads = Heads.of(num_heads, num_kv_heads).split(mp)[self.mp_group.rank]
        self._whole_keys = num_kv_heads % mp > 0
        common = {"weight_attr": weight_attr, "mp_group": self.mp_group, "sequence_axis": 1}
        for role in layers.replace("o", ""):
            width = head_dim * (num_heads if role == "q" else num_kv_heads)
            if role != "q" and self._whole_keys:
                layer = nn.Linear(hidden_size, width, weight_attr, None if qkv_bias else False)
                for parameter in layer.parameters():
                    mark_as_sequence_parallel_parameter(parameter)
            else:
                layer = ColumnSequenceParallelLinear(
                    hidden_size, width, has_bias=qkv_bias, gather_output=False, **common
                )
            self.add_sublayer(f"{role}_proj", layer)
        self.o_proj: Any = None
        if "o" in layers:
            self.o_proj = RowSequenceParallelLinear(
                num_heads * head_dim, hidden_size, has_bias=out_bias, input_is_parallel=True, **common
            )

    def project(self, x: Tensor, roles: str = "qkv") -> list[Tensor]:
        """x `[batch, piece / mp, hidden]` -> `[batch, piece, this rank's heads, head_dim]` for each role."""
        layers = [getattr(self, f"{role}_proj") for role in roles]
        weights = [self._own_columns(layer.weight, role) for layer, role in zip(layers, roles)]
        biases = [self._own_columns(layer.bias, role) for layer, role in zip(layers, roles)]
        outputs = column_linears(x, weights, biases, self.mp_group, axis=1, fused=True)
        return [y.reshape([*y.shape[:2], -1, self.head_dim]) for y in outputs]

    def _own_columns(self, parameter: Tensor | None, role: str) -> Tensor | None:
        if parameter is None or role == "q" or not self._whole_keys:
            return parameter
        start, stop = (edge * self.head_dim for edge in self.heads.keys)
        return widen(parameter)[..., start:stop].clone()
