"""Chunked attention on each kernel, against dense float64 attention in numpy."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import paddle

from ... import distributed, kernels
from ...context_parallel.attention import fpdt_attention
from ...context_parallel.layout import SequenceLayout
from ...planning.order import default_chunk_size
from .probe import Probe, draw_leaves, float_dtypes, on_host, worst_error

# Neither is a multiple of a flash kernel's tile, and the last chunk is short.
_LENGTH, _CHUNK = 331, 144
_HEADS, _KV_HEADS = 6, 2
_WINDOW, _DOCUMENT = 100, 256
_HEAD_DIM = 128
_SECOND_GENERATION_HEAD_DIM = 80  # FlashAttention-3 does not take it
_NODE_GPUS = 8


def kernel_probes() -> Iterator[Probe]:
    """On this rank alone."""
    for name in kernels.KERNEL_NAMES:
        dtypes = float_dtypes()[name == "cuda" :]
        if obstacle := kernels.kernel_obstacle(name, getattr(paddle, dtypes[0]), _HEAD_DIM):
            yield Probe("attention", name, float, 0.0, obstacle)
            continue
        for dtype in dtypes:
            for head_dim in (_HEAD_DIM, _SECOND_GENERATION_HEAD_DIM)[: 1 + (name == "cuda")]:
                setting = f"{_kernel_title(name, dtype, head_dim)}, {dtype}, heads of {head_dim}"
                measure = partial(_masks_error, distributed.solo_group(), dtype, head_dim, kernel=name)
                yield Probe("attention", setting, measure, kernels.kernel_tolerance(dtype))
    dtype = float_dtypes()[1]
    allowed = kernels.kernel_tolerance(dtype)
    tokens = default_chunk_size(kernels.device_kind(), _NODE_GPUS) + _DOCUMENT // 2
    title = _kernel_title(None, dtype, _HEAD_DIM)
    yield Probe(f"a chunk of {tokens:,}", f"{title}, {dtype}", partial(_long_chunk_error, tokens, dtype), allowed)
    title = _kernel_title(None, dtype, _HEAD_DIM, dropout=True)
    yield Probe("dropout replay", f"{title}, {dtype}", partial(_replay_error, dtype), allowed)


def shared_attention_probe(offload: str) -> Probe:
    """Over fleet's sep ranks."""
    group, dtype = distributed.sep_group(), float_dtypes()[1]
    measure = partial(_masks_error, group, dtype, _HEAD_DIM, offload=offload)
    return Probe(
        "attention", f"sep {group.nranks}, {offload} offload, {dtype}", measure, kernels.kernel_tolerance(dtype)
    )


def _kernel_title(name: str | None, dtype: str, head_dim: int, dropout: bool = False) -> str:
    kernel = kernels.attention_kernel(getattr(paddle, dtype), head_dim, dropout=dropout, name=name)
    return f"cuda (FlashAttention-{kernel.version})" if isinstance(kernel, kernels.cuda.CudaKernel) else kernel.name


def _masks_error(group: distributed.Group, dtype: str, head_dim: int, **options: str) -> float:
    """Once causal, and once with documents, padding and a window too."""
    ids = np.stack([np.repeat([0, 1, 2, -1], [30, 215, 70, 16]), np.repeat([0, 1], [150, 181])])
    behind = np.arange(_LENGTH)[:, None] - np.arange(_LENGTH)
    causal = (behind >= 0)[None]
    packed = causal & (behind < _WINDOW) & (ids[:, :, None] == ids[:, None]) & (ids[:, :, None] >= 0)
    layout, errors = SequenceLayout(_LENGTH, _CHUNK, group), []
    for visible, window, documents in ((causal, None, None), (packed, _WINDOW, ids)):
        shapes = [(len(visible), _LENGTH, heads, head_dim) for heads in (_HEADS, _KV_HEADS, _KV_HEADS, _HEADS)]
        q, k, v, dout = draw_leaves(shapes, dtype)
        local = [layout.shard(x) for x in (q, k, v)]
        out = layout.gather(fpdt_attention(*local, layout, True, window, documents, **options))  # type: ignore[misc, arg-type]
        out.backward(dout.detach())
        wanted = _dense_attention(visible, *map(on_host, (q, k, v, dout)))
        errors.append(worst_error([out, q.grad, k.grad, v.grad], wanted))
    return max(errors)


def _long_chunk_error(tokens: int, dtype: str) -> float:
    """A block of the size that long runs use. Its documents are short, so numpy can take them as a batch.

    One of them runs on into a second chunk, where whole tiles of queries and of keys see nothing of the other chunk.
    """
    length = (tokens // _DOCUMENT + 2) * _DOCUMENT
    q, k, v, dout = draw_leaves([(1, length, 1, _HEAD_DIM)] * 4, dtype)
    layout = SequenceLayout(length, tokens, distributed.solo_group())
    out = fpdt_attention(q, k, v, layout, document_ids=np.arange(length)[None] // _DOCUMENT)
    out.backward(dout.detach())
    documents = [on_host(x).reshape(-1, _DOCUMENT, 1, _HEAD_DIM) for x in (q, k, v, dout)]
    wanted = _dense_attention(np.tri(_DOCUMENT, dtype=bool)[None], *documents)
    return worst_error([out, q.grad, k.grad, v.grad], [x.reshape(q.shape) for x in wanted])


def _replay_error(dtype: str) -> float:
    """The output is linear in v, so `dout . out` equals `dv . v` only if backward drops what forward did."""
    q, k, v = draw_leaves([(1, _LENGTH, 2, _HEAD_DIM)] * 3, dtype)
    out = fpdt_attention(q, k, v, SequenceLayout(_LENGTH, _CHUNK, distributed.solo_group()), dropout=0.5)
    out.backward(out.detach().clone())
    return kernels.relative_error(np.sum(on_host(v.grad) * on_host(v))[None], np.sum(on_host(out) ** 2)[None])


def _dense_attention(visible: np.ndarray, *operands: np.ndarray) -> list[np.ndarray]:
    """The output, dq, dk and dv from q, k, v and dout, where `visible` is `[batch or 1, queries, keys]`."""
    batch, tokens, kv_heads, dim = operands[1].shape
    # [batch, key/value head, query head within its group, token, dim]
    q, k, v, dout = (x.reshape(batch, tokens, kv_heads, -1, dim).transpose(0, 2, 3, 1, 4) for x in operands)
    weights = np.exp(q @ k.swapaxes(3, 4) / dim**0.5) * visible[:, None, None]  # scores are small enough not to shift
    weights /= weights.sum(4, keepdims=True).clip(min=1e-300)
    out = weights @ v
    dscores = weights * (dout @ v.swapaxes(3, 4) - (dout * out).sum(4, keepdims=True)) / dim**0.5
    dk, dv = ((a.swapaxes(3, 4) @ b).sum(2, keepdims=True) for a, b in ((dscores, q), (weights, dout)))
    return [x.transpose(0, 3, 1, 2, 4).reshape(batch, tokens, -1, dim) for x in (out, dscores @ k, dk, dv)]
