"""Paddle's eight flash-attention ops, as two generations with one interface.

They take arguments by position only, and a missing one crashes the process. They are called directly because the
public functions do not take a log-sum-exp in backward.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import paddle
from paddle import Tensor, _C_ops

from ...compat import runtime
from ..device import precise

InputGradients = tuple[Tensor, Tensor, Tensor]  # float32 dq, dk and dv


class Call(NamedTuple):
    """What the forward and the backward of one pair share. The head dimension is a multiple of 8."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool  # only on square pairs: the generations align the triangle differently on others
    bounds: Tensor | None  # FlashMask's two-way startend_row_indices: int32 [batch, 1 or heads, sk, 2 or 4]
    dropout: float
    seed: int


class FlashAttention2:
    """Compute capability 8.0 and later. A row that sees nothing gets a log-sum-exp of +inf."""

    plain_ops = ("flash_attn", "flash_attn_grad")
    masked_ops = ("flashmask_attention", "flashmask_attention_grad")

    @staticmethod
    def forward(call: Call) -> tuple[Tensor, Tensor]:
        q, _ = _with_scale_folded_in(call)
        options = (call.dropout, call.causal, False, False, "")  # then return_softmax, is_test and rng_name
        if call.bounds is None:
            out, _, lse, _ = _C_ops.flash_attn(q, call.k, call.v, _seed_offset(call), None, *options)
        else:
            out, _, lse, _ = _C_ops.flashmask_attention(q, call.k, call.v, call.bounds, _seed_offset(call), *options)
        return out, lse

    @staticmethod
    def backward(call: Call, out: Tensor, lse: Tensor, dout: Tensor) -> InputGradients:
        q, factor = _with_scale_folded_in(call)
        if call.bounds is None:
            dq, dk, dv = _C_ops.flash_attn_grad(
                q, call.k, call.v, out, lse, _seed_offset(call), None, dout, call.dropout, call.causal
            )
        else:
            dq, dk, dv = _C_ops.flashmask_attention_grad(
                q, call.k, call.v, call.bounds, out, lse, _seed_offset(call), dout, call.dropout, call.causal
            )
        return precise(dq) if factor == 1 else precise(dq) * factor, precise(dk), precise(dv)


class FlashAttention3:
    """Compute capability 9.0 only, and no dropout. A row that sees nothing gets a log-sum-exp of -inf."""

    plain_ops = ("flash_attn_v3", "flash_attn_v3_grad")
    masked_ops = ("flashmask_attention_v2", "flashmask_attention_v2_grad")

    @staticmethod
    def forward(call: Call) -> tuple[Tensor, Tensor]:
        q, k, v = call.q, call.k, call.v
        if call.bounds is None:
            # No window, no soft cap, one split, the default packing of grouped heads and no reserved processors.
            fixed = (-1, -1, 0.0, 1, False, False, 0)
            out, lse = _C_ops.flash_attn_v3(q, k, v, None, None, None, None, call.scale, call.causal, *fixed)
        else:
            no_id, alone = _without_other_ranks()
            out, lse = _C_ops.flashmask_attention_v2(
                q, k, v, call.bounds, None, *no_id, call.scale, call.causal, *alone
            )
        return out, lse

    @staticmethod
    def backward(call: Call, out: Tensor, lse: Tensor, dout: Tensor) -> InputGradients:
        saved = (call.q, call.k, call.v, out, lse)
        if call.bounds is None:
            dq, dk, dv = _C_ops.flash_attn_v3_grad(*saved, dout, call.scale, call.causal, -1, -1, 0.0, 0)
        else:
            dq, dk, dv = _C_ops.flashmask_attention_v2_grad(
                *saved, call.bounds, None, dout, call.scale, call.causal, *_without_other_ranks()[1]
            )
        return precise(dq), precise(dk), precise(dv)


GENERATIONS: dict[int, type[FlashAttention2] | type[FlashAttention3]] = {2: FlashAttention2, 3: FlashAttention3}


def _without_other_ranks() -> tuple[tuple[None, ...], tuple[int, ...]]:
    """FlashMask's `unique_id`, and its `rank` and `nranks`, if it has them."""
    return ((None,), (0, 1)) if runtime.argument_count("flashmask_attention_v2") == 10 else ((), ())


def _with_scale_folded_in(call: Call) -> tuple[Tensor, float]:
    """FlashAttention-2 always scales by 1 / sqrt(dim), so q is multiplied by the rest."""
    factor = call.scale * math.sqrt(call.q.shape[-1])
    return (call.q, 1.0) if math.isclose(factor, 1, rel_tol=1e-6) else (call.q * factor, factor)


def _seed_offset(call: Call) -> Tensor:
    """Giving the seed leaves Paddle's generator alone. The host reads it, so it stays off the GPU."""
    return paddle.to_tensor([call.seed, 0], paddle.int64, paddle.CPUPlace())
