"""Layers as one device would run them, from Paddle's own ops. They share no code with the package."""

import numpy as np
import paddle
import paddle.nn.functional as F

from tests.reference import visible_pairs


def dense_attention(q, k, v, **mask):
    """[batch, tokens, heads, dim] in and out."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    visible = paddle.to_tensor(visible_pairs(q.shape[1], k.shape[1], **mask)[:, None]).astype(q.dtype)
    scores = paddle.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5 - 1e9 * (1 - visible)
    return paddle.einsum("bhqk,bkhd->bqhd", F.softmax(scores) * visible, v)


def positions_in_documents(ids):
    positions = np.zeros_like(ids)
    for place in range(1, ids.shape[1]):
        positions[:, place] = np.where(ids[:, place] == ids[:, place - 1], positions[:, place - 1] + 1, 0)
    return positions


def rotary(x, positions, theta=10000.0, interleaved=False):
    half = x.shape[-1] // 2
    angles = paddle.to_tensor(positions[..., None, None] * theta ** (-np.arange(half) / half)).astype(x.dtype)
    # Scores do not change when q and k have their elements in another order alike.
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    return paddle.concat(
        [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
    )


def token_losses(logits, labels):
    labels = paddle.to_tensor(labels)
    return F.cross_entropy(logits, labels, reduction="none").reshape(labels.shape)


def decoder_logits(architecture, weights, ids, documents):
    """`weights` are whole tensors, by the names of the built-in decoder's."""
    a, positions = architecture, positions_in_documents(documents)

    def norm(x, name):
        x = x - x.mean(-1, keepdim=True) if a.norm == "layer" else x
        x = x / ((x**2).mean(-1, keepdim=True) + a.norm_eps).sqrt()
        return x * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    x = F.embedding(paddle.to_tensor(ids), weights["embedding.tokens.weight"])
    if a.padding_idx is not None:
        x = paddle.where(paddle.to_tensor(ids[..., None] == a.padding_idx), x.detach(), x)
    if a.rope is None:
        x = x + F.embedding(paddle.to_tensor(positions), weights["embedding.positions"])
    for n in range(a.num_layers):
        layer = f"layers.{n}"
        h = norm(x, f"{layer}.attention_norm")
        q, k, v = (linear(h, f"{layer}.attention.{r}_proj").reshape([*ids.shape, -1, a.head_dim]) for r in "qkv")
        if a.qk_norm:
            q, k = norm(q, f"{layer}.q_norm"), norm(k, f"{layer}.k_norm")
        if a.rope:
            q, k = (rotary(t, positions, a.rope.theta, a.interleaved_rope) for t in (q, k))
        window = a.windows[n] if a.windows else None
        attended = dense_attention(q, k, v, causal=True, window=window, document_ids=documents)
        x = x + linear(attended.flatten(2), f"{layer}.attention.o_proj")
        h = norm(x, f"{layer}.mlp_norm")
        up = linear(h, f"{layer}.mlp.up_proj")
        h = F.silu(linear(h, f"{layer}.mlp.gate_proj")) * up if a.gated else F.gelu(up, approximate=True)
        x = x + linear(h, f"{layer}.mlp.down_proj")
    return norm(x, "head.norm") @ weights.get("head.tokens.weight", weights["embedding.tokens.weight"]).t()
