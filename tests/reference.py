"""Dense float64 attention in numpy, sharing no code with the package."""

from typing import NamedTuple

import numpy as np
import paddle


def as_tensor(array, dtype="float32"):
    """A tensor of any float dtype, bfloat16 included, on the current device."""
    return paddle.to_tensor(np.asarray(array, np.float64 if dtype == "float64" else np.float32)).astype(dtype)


def as_array(tensor):
    """A float64 copy of a tensor of any float dtype."""
    wide = tensor if tensor.dtype == paddle.float64 else tensor.astype("float32")
    return wide.numpy().astype(np.float64)


class Attention(NamedTuple):
    out: np.ndarray  # [batch, sq, heads, dim]
    lse: np.ndarray  # [batch, heads, sq]; -inf where a query sees nothing
    dq: np.ndarray | None = None
    dk: np.ndarray | None = None
    dv: np.ndarray | None = None
    dbias: np.ndarray | None = None


def visible_pairs(sq, sk, causal=False, window=None, document_ids=None, kv_document_ids=None, query_shift=0):
    """bool `[batch or 1, sq, sk]`. Query i stands at key place i + query_shift, and document -1 is padding."""
    ahead = np.arange(sk) - (np.arange(sq)[:, None] + query_shift)
    visible = np.ones((1, sq, sk), bool)
    if causal:
        visible = visible & (ahead <= 0)
    if window is not None:
        visible = visible & (np.abs(ahead) < window)
    if document_ids is not None:
        queries = np.asarray(document_ids)[:, :, None]
        keys = np.asarray(document_ids if kv_document_ids is None else kv_document_ids)[:, None, :]
        visible = visible & (queries == keys) & (queries != -1)
    return visible


def attention(q, k, v, dout=None, *, scale=None, bias=None, keep=None, dropout=0.0, visible=None, **mask):
    """Attention of q `[batch, sq, heads, dim]` over k and v `[batch, sk, kv heads, dim]`; gradients too, given dout.

    `mask` is the keywords of `visible_pairs`, or give `visible` `[batch, 1 or heads, sq, sk]` itself. Query i and key j
    add `bias[head, j - i + sq - 1]`. `keep` `[batch, heads, sq, sk]` marks the probabilities that dropout leaves.
    """
    q, k, v = (np.asarray(x, np.float64).transpose(0, 2, 1, 3) for x in (q, k, v))
    (batch, heads, sq, dim), (_, kv_heads, sk, _) = q.shape, k.shape
    k, v = (np.repeat(x, heads // kv_heads, axis=1) for x in (k, v))
    scale = dim**-0.5 if scale is None else scale
    distance = np.arange(sk) - np.arange(sq)[:, None] + sq - 1
    if visible is None:
        visible = visible_pairs(sq, sk, **mask)[:, None]

    scores = scale * q @ k.swapaxes(-1, -2)
    if bias is not None:
        scores = scores + np.asarray(bias, np.float64)[:, distance]
    scores = np.where(visible, scores, -np.inf)
    largest = np.nan_to_num(scores.max(-1, keepdims=True), neginf=0)
    weights = np.exp(scores - largest)
    total = weights.sum(-1, keepdims=True)
    probabilities = weights / np.where(total > 0, total, 1)
    with np.errstate(divide="ignore"):
        lse = (np.log(total) + largest)[..., 0]
    kept = 1.0 if keep is None else keep / (1 - dropout)
    out = ((probabilities * kept) @ v).transpose(0, 2, 1, 3)
    if dout is None:
        return Attention(out, lse)

    dout = np.asarray(dout, np.float64).transpose(0, 2, 1, 3)
    dprobabilities = dout @ v.swapaxes(-1, -2) * kept
    dscores = probabilities * (dprobabilities - (probabilities * dprobabilities).sum(-1, keepdims=True))
    dq = (scale * dscores @ k).transpose(0, 2, 1, 3)
    dk, dv = (
        x.reshape(batch, kv_heads, -1, sk, x.shape[-1]).sum(2).transpose(0, 2, 1, 3)
        for x in (scale * dscores.swapaxes(-1, -2) @ q, (probabilities * kept).swapaxes(-1, -2) @ dout)
    )
    dbias = None
    if bias is not None:
        dbias = np.stack([np.bincount(distance.ravel(), head.ravel()) for head in dscores.sum(0)])
    return Attention(out, lse, dq, dk, dv, dbias)


def dropout_keep(key, dropout, batch, heads, sq, sk):
    """bool `[batch, heads, sq, sk]`: what the portable and native kernels keep of a whole sequence under `key`."""

    def mix(x):
        x = (x ^ x >> np.uint32(16)) * np.uint32(0x7FEB352D)
        x = (x ^ x >> np.uint32(15)) * np.uint32(0x846CA68B)
        return x ^ x >> np.uint32(16)

    row, head, query, place = np.ix_(*(np.arange(n, dtype=np.uint32) for n in (batch, heads, sq, sk)))
    of_head = mix((mix(np.uint32(key & 0xFFFFFFFF) + row) + head) ^ np.uint32(key >> 32))
    return mix(mix(of_head + query) ^ place * np.uint32(0x9E3779B1)) >= int(dropout * 2**32)
