"""Turns a pair of chunks into one flash-attention call, and merges the result in float32."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from ...compat.runtime import without_amp
from ...errors import UsageError
from ...planning.seeds import derive_seed
from ..device import ALIGNMENT_BYTES, cast, upload
from ..interface import ChunkPair, Gradients, HeadGroups, KeyValue, SoftmaxState
from .flash_ops import GENERATIONS, Call

HEAD_DIM_MULTIPLE = 8


class CudaKernel:
    """FlashAttention-2 or -3, by `version`, on float16 or bfloat16.

    Dropout is drawn by the op, from a seed that the pair's key and place fix. So backward and recompute replay it,
    but the draws change with the chunk size and the head split.
    """

    name = "cuda"

    def __init__(self, version: int) -> None:
        self.version = version
        self._flash = GENERATIONS[version]

    def forward(self, q: Tensor, kv: KeyValue, pair: ChunkPair, state: SoftmaxState) -> None:
        with without_amp():
            call = self._call(q, kv, pair, HeadGroups(pair, q.shape[2]))
            if call is None:
                return
            out, lse = self._flash.forward(call)
            if call.bounds is not None:
                lse = _where_empty(lse, float("-inf"))
            state.merge(SoftmaxState(_unpadded(out, q), lse))

    def backward(
        self, q: Tensor, kv: KeyValue, pair: ChunkPair, state: SoftmaxState, dout: Tensor, grads: Gradients
    ) -> None:
        with without_amp():
            groups = HeadGroups(pair, q.shape[2])
            call = self._call(q, kv, pair, groups)
            if call is None:
                return
            # An empty row's scores are all -inf, so any finite log-sum-exp gives it probabilities of 0.
            lse = state.lse if call.bounds is None else _where_empty(state.lse, 0.0)
            dq, dk, dv = self._flash.backward(call, _padded(cast(state.out, q.dtype)), lse, _padded(dout))
            grads.dq.add_(_unpadded(dq, q))
            grads.dk.add_(groups.collect(_unpadded(dk, q)))
            grads.dv.add_(groups.collect(_unpadded(dv, q)))

    def _call(self, q: Tensor, kv: KeyValue, pair: ChunkPair, groups: HeadGroups) -> Call | None:
        """None if no query of the pair sees any of its keys."""
        if pair.bias is not None or (pair.dropout and self.version == 3):
            raise UsageError(
                f"FlashAttention-{self.version} takes no {'dropout' if pair.bias is None else 'bias'}; "
                "tell attention_kernel that there is one, and it will choose a kernel that does"
            )
        first, stop = np.moveaxis(pair.mask.query_ranges(pair.queries, pair.keys), -1, 0)
        if not stop.any():
            return None
        batch, queries, keys = q.shape[0], pair.queries.size, pair.keys.size
        to_the_last_query = bool((stop == queries).all())
        unmasked = to_the_last_query and not first.any()
        causal = to_the_last_query and not unmasked and queries == keys and bool((first == np.arange(keys)).all())
        bounds = None
        if not (unmasked or causal):
            bounds = upload(np.broadcast_to(np.stack([stop, first], axis=-1)[:, None], (batch, 1, keys, 2)))
        k, v = (_padded(groups.spread(x)) for x in kv)
        seed = derive_seed(*map(int, (pair.dropout_key, pair.first_head, pair.queries.start, pair.keys.start)))
        return Call(_padded(q), k, v, float(pair.scale), causal, bounds, float(pair.dropout), seed)


def padded_head_dim(head_dim: int) -> int:
    return head_dim + -head_dim % HEAD_DIM_MULTIPLE


def _padded(x: Tensor) -> Tensor:
    """x with every head at an aligned address, which a view into a larger buffer may not have."""
    if missing := padded_head_dim(x.shape[-1]) - x.shape[-1]:
        return paddle.concat([x, paddle.zeros([*x.shape[:-1], missing], x.dtype)], axis=-1)
    return x.clone() if x.data_ptr() % ALIGNMENT_BYTES else x


def _unpadded(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[-1] == q.shape[-1] else x[..., : q.shape[-1]].contiguous()


def _where_empty(lse: Tensor, value: float) -> Tensor:
    """Only infinities mark empty rows: a NaN from an overflow must reach the loss scaler."""
    return paddle.where(paddle.isinf(lse), paddle.full_like(lse, value), lse)
