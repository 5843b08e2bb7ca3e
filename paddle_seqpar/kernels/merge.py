"""Joining attention over two sets of keys by their log-sum-exps."""

from __future__ import annotations

import paddle

from .interface import State
from .precision import cast
from .softmax import finite_shift


def merge(state: State, part: State) -> None:
    """Make `state` the attention over its own keys and those of `part`, whose tensors are used up."""
    largest = paddle.maximum(state.lse, part.lse)
    shift = finite_shift(largest)
    part_weight = (part.lse - shift).exp()
    total = ((state.lse - shift).exp() + part_weight).clip(min=1.0)  # under 1 only on a row with no keys at all
    share = (part_weight / total).transpose([0, 2, 1]).unsqueeze(-1)
    out = cast(part.out, state.out.dtype).contiguous()
    state.out = out.subtract_(state.out).multiply_(share).add_(state.out)
    state.lse = largest + total.log()
