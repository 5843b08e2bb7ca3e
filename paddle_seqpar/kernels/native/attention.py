"""Flash attention on one pair of chunks, in our own C++."""

from __future__ import annotations

import ctypes

from paddle import Tensor

from ...errors import UsageError
from ...families.parts import MAX_HEAD_DIM
from ..interface import ChunkPair, Gradients, KeyValue, SoftmaxState
from ..library import FLOAT_TYPES, Input, choose, expect, fields


class AttentionArguments(ctypes.Structure):
    """Mirrors Attention in csrc/attention_block.h."""

    _fields_ = fields(
        inputs="q k v dout final_out",
        pointers="out lse dq dk dv dbias bias first stop",
        integers="batch queries keys heads kv_heads dim value_dim mask_rows mask_heads runs "
        "first_head group_size first_query_place first_key_place",
        unsigned="dropout_key",
        reals="dropout scale",
    )


class NativeKernel:
    """The CPU kernel, for float32, float16 and bfloat16 heads of up to 256 elements. It sums in float32."""

    name = "native"

    def __init__(self, instruction_set: str | None = None) -> None:
        self.instruction_set, self.library = choose(instruction_set)

    def forward(self, q: Tensor, kv: KeyValue, pair: ChunkPair, state: SoftmaxState) -> None:
        state.out = expect("the running output", state.out, _out_shape(q, kv))
        state.lse = _checked_lse(state, q)
        self._run("attention_forward", q, kv, pair, out=state.out.data_ptr(), lse=state.lse.data_ptr())

    def backward(
        self, q: Tensor, kv: KeyValue, pair: ChunkPair, state: SoftmaxState, dout: Tensor, grads: Gradients
    ) -> None:
        out, lse = expect("the output", state.out, _out_shape(q, kv), FLOAT_TYPES), _checked_lse(state, q)
        dout = expect("dout", dout, out.shape, FLOAT_TYPES)
        grads.dq = expect("dq", grads.dq, q.shape)
        grads.dk, grads.dv = expect("dk", grads.dk, kv[0].shape), expect("dv", grads.dv, kv[1].shape)
        written = {"dq": grads.dq, "dk": grads.dk, "dv": grads.dv}
        if pair.bias is not None and grads.dbias is not None:
            written["dbias"] = grads.dbias = expect("dbias", grads.dbias, pair.bias.shape)
        pointers = {name: x.data_ptr() for name, x in {**written, "lse": lse}.items()}
        self._run("attention_backward", q, kv, pair, dout=Input.of(dout), final_out=Input.of(out), **pointers)

    def _run(self, operation: str, q: Tensor, kv: KeyValue, pair: ChunkPair, **tensors: Input | int) -> None:
        (batch, _, heads, dim), value_dim = q.shape, kv[1].shape[-1]
        if (widest := max(dim, value_dim)) > MAX_HEAD_DIM:
            raise UsageError(f"the head dimension is {widest}, but the native kernel takes at most {MAX_HEAD_DIM}")
        queries, keys, kv_heads = pair.queries.size, pair.keys.size, pair.kv_head_of(heads - 1) + 1
        q = expect("q", q, [batch, queries, heads, dim], FLOAT_TYPES)
        k = expect("k", kv[0], [batch, keys, kv_heads, dim], FLOAT_TYPES)
        v = expect("v", kv[1], [batch, keys, kv_heads, value_dim], FLOAT_TYPES)
        bias = None if pair.bias is None else expect("the bias", pair.bias, [heads, queries + keys - 1])
        runs = pair.runs(heads)
        mask_rows, mask_heads, run_count, mask_keys = runs.first.shape
        if mask_rows not in (1, batch) or mask_heads not in (1, heads) or mask_keys != keys:
            raise UsageError(f"the mask is for {[mask_rows, mask_heads, mask_keys]}, not {[batch, heads, keys]}")
        if not (batch and heads and dim and runs.filled.any()):
            return
        arguments = AttentionArguments(
            q=Input.of(q),
            k=Input.of(k),
            v=Input.of(v),
            bias=None if bias is None else bias.data_ptr(),
            first=runs.first.ctypes.data,
            stop=runs.stop.ctypes.data,
            batch=batch,
            queries=queries,
            keys=keys,
            heads=heads,
            kv_heads=kv_heads,
            dim=dim,
            value_dim=value_dim,
            mask_rows=mask_rows,
            mask_heads=mask_heads,
            runs=run_count,
            first_head=pair.first_head,
            group_size=pair.group_size,
            first_query_place=pair.queries.start,
            first_key_place=pair.keys.start,
            dropout_key=pair.dropout_key,
            dropout=pair.dropout,
            scale=pair.scale,
            **tensors,
        )
        self.library.run(operation, arguments)


def _out_shape(q: Tensor, kv: KeyValue) -> list[int]:
    return [*q.shape[:-1], kv[1].shape[-1]]


def _checked_lse(state: SoftmaxState, q: Tensor) -> Tensor:
    batch, queries, heads, _ = q.shape
    return expect("the log-sum-exp", state.lse, [batch, heads, queries])
