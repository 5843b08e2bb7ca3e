"""Dense float64 attention in numpy, and the comparison with any reference. They share no code with the package."""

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


def largest(array):
    """The largest finite magnitude."""
    array = np.asarray(array, np.float64)
    return np.abs(array[np.isfinite(array)]).max(initial=0)


def assert_close(actual, expected, tolerance, what="", *, if_zero=0.0):
    """No element is further from `expected` than `tolerance` times its largest element, however small that is.

    Terms that cancel leave rounding errors of their own size. So where the reference may be zero in exact arithmetic,
    give that size as `if_zero`. It replaces the reference's size only if all of the reference is zero up to rounding.
    """
    actual, expected = (as_array(x) if isinstance(x, paddle.Tensor) else np.asarray(x) for x in (actual, expected))
    size = largest(expected)
    if size < np.finfo(np.float32).eps * if_zero:
        size = if_zero
    assert actual.shape == expected.shape, f"shape {actual.shape} is not {expected.shape}: {what}"
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * size, equal_nan=False, err_msg=str(what))


def assert_gradients_close(actual, expected, tolerance):
    """Each of the tensors `actual`, by name. One that cancels, such as a key bias's, is relative to the largest."""
    expected = {name: as_array(expected[name]) for name in actual}
    size = max(map(largest, expected.values()))
    for name, grad in actual.items():
        assert_close(grad, expected[name], tolerance, name, if_zero=size)


class Attention(NamedTuple):
    out: np.ndarray  # [batch, sq, heads, dim]
    lse: np.ndarray  # [batch, heads, sq]; -inf where a query sees nothing
    dq: np.ndarray | None = None
    dk: np.ndarray | None = None
    dv: np.ndarray | None = None
    dbias: np.ndarray | None = None
    dsinks: np.ndarray | None = None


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


def shown_by(startend_row_indices, sq, causal):
    """bool `[batch, mask heads, sq, sk]`: the pairs that FlashMask's bounds leave, apart from the causal triangle."""
    indices, row = np.asarray(startend_row_indices), np.arange(sq)[:, None]
    c = [indices[:, :, None, :, n] for n in range(indices.shape[3])]
    if len(c) == 4:
        return ~((c[0] <= row) & (row < c[1]) | (c[2] <= row) & (row < c[3]))
    if len(c) == 2:
        return ~((c[0] <= row) & (row < c[1])) if causal else ~((row >= c[0]) | (row < c[1]))
    return row < c[0]


def attention(
    q,
    k,
    v,
    dout=None,
    *,
    scale=None,
    bias=None,
    keep=None,
    dropout=0.0,
    visible=None,
    startend_row_indices=None,
    sinks=None,
    **mask,
):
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
    if startend_row_indices is not None:
        shown = shown_by(startend_row_indices, sq, mask.get("causal", False))
        visible = visible & shown.repeat(heads // shown.shape[1], axis=1)

    scores = scale * q @ k.swapaxes(-1, -2)
    if bias is not None:
        scores = scores + np.asarray(bias, np.float64)[:, distance]
    scores = np.where(visible, scores, -np.inf)
    if sinks is not None:  # one more column, which is dropped after the softmax
        scores = np.concatenate([scores, np.broadcast_to(np.reshape(sinks, (-1, 1, 1)), (batch, heads, sq, 1))], -1)
    top = np.nan_to_num(scores.max(-1, keepdims=True), neginf=0)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    probabilities, of_sinks = np.split(weights / np.where(total > 0, total, 1), [sk], axis=-1)
    with np.errstate(divide="ignore"):
        lse = (np.log(total) + top)[..., 0]
    kept = 1.0 if keep is None else keep / (1 - dropout)
    out = ((probabilities * kept) @ v).transpose(0, 2, 1, 3)
    if dout is None:
        return Attention(out, lse)

    dout = np.asarray(dout, np.float64).transpose(0, 2, 1, 3)
    dprobabilities = dout @ v.swapaxes(-1, -2) * kept
    mean = (probabilities * dprobabilities).sum(-1, keepdims=True)
    dscores = probabilities * (dprobabilities - mean)
    dq = (scale * dscores @ k).transpose(0, 2, 1, 3)
    dk, dv = (
        x.reshape(batch, kv_heads, -1, sk, x.shape[-1]).sum(2).transpose(0, 2, 1, 3)
        for x in (scale * dscores.swapaxes(-1, -2) @ q, (probabilities * kept).swapaxes(-1, -2) @ dout)
    )
    dbias = None
    if bias is not None:
        dbias = np.stack([np.bincount(distance.ravel(), head.ravel()) for head in dscores.sum(0)])
    return Attention(out, lse, dq, dk, dv, dbias, None if sinks is None else -(of_sinks * mean).sum((0, 2, 3)))


def assert_attention_close(actual, expected, tolerance, what=""):
    """Compares two `Attention`s of standard normal inputs, but for the fields that `actual` leaves as None."""
    for name, got, want in zip(Attention._fields, actual, expected):
        if got is not None:
            # The scores have no gradient if every query sees one key. The terms that cancel then have a size of 1.
            assert_close(got, want, tolerance, (name, what), if_zero=float(name in ("dq", "dk", "dbias")))


def dropout_keep(key, dropout, batch, heads, sq, sk):
    """bool `[batch, heads, sq, sk]`: what the portable and native kernels keep of a whole sequence under `key`."""

    def mix(x):
        x = (x ^ x >> np.uint32(16)) * np.uint32(0x7FEB352D)
        x = (x ^ x >> np.uint32(15)) * np.uint32(0x846CA68B)
        return x ^ x >> np.uint32(16)

    row, head, query, place = np.ix_(*(np.arange(n, dtype=np.uint32) for n in (batch, heads, sq, sk)))
    of_head = mix((mix(np.uint32(key & 0xFFFFFFFF) + row) + head) ^ np.uint32(key >> 32))
    return mix(mix(of_head + query) ^ place * np.uint32(0x9E3779B1)) >= int(dropout * 2**32)
