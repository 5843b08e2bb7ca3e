"""BERT and T5 on one document at a time, from Paddle's own ops. `weights` are whole tensors, by our names."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F


def linear(weights, x, name):
    return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def attention(weights, name, x, source, heads, scale=1.0, bias=0):
    inputs = {"q": x, "k": source, "v": source}
    q, k, v = (linear(weights, y, f"{name}.{r}_proj").reshape([len(y), heads, -1]) for r, y in inputs.items())
    scores = paddle.einsum("qhd,khd->hqk", q, k) * scale + bias
    return linear(weights, paddle.einsum("hqk,khd->qhd", F.softmax(scores), v).flatten(1), f"{name}.o_proj")


def rows(table, ids):
    return paddle.index_select(table, paddle.to_tensor(np.ravel(ids)))


def layer_norm(weights, x, name):
    x = x - x.mean(-1, keepdim=True)
    return x / ((x**2).mean(-1, keepdim=True) + 1e-12).sqrt() * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def bert_hidden(fields, weights, ids, types):
    heads = fields["num_attention_heads"]
    x = rows(weights["embedding.tokens.weight"], ids)
    x = paddle.where(paddle.to_tensor(np.ravel(ids)[:, None] == fields.get("pad_token_id", 257)), x.detach(), x)
    x = x + rows(weights["embedding.types"], types)
    x = layer_norm(weights, x + weights["embedding.positions"][: len(ids)], "embedding.norm")
    for layer in (f"layers.{n}" for n in range(fields["num_hidden_layers"])):
        attended = attention(weights, f"{layer}.attention", x, x, heads, (x.shape[1] // heads) ** -0.5)
        x = layer_norm(weights, x + attended, f"{layer}.attention_norm")
        inner = F.gelu(linear(weights, x, f"{layer}.mlp.up_proj"))
        x = layer_norm(weights, x + linear(weights, inner, f"{layer}.mlp.down_proj"), f"{layer}.mlp_norm")
    return x


def bert_token_logits(weights, hidden):
    features = layer_norm(weights, F.gelu(linear(weights, hidden, "head.dense")), "head.norm")
    return features @ weights.get("head.tokens.weight", weights["embedding.tokens.weight"]).t() + weights["head.bias"]


def bert_pooled_logits(weights, hidden, head):
    return linear(weights, linear(weights, hidden[:1], f"{head}.pooler").tanh(), f"{head}.output")


def bucket(distance, count, max_distance, causal):
    offset = 0
    if not causal:
        count //= 2
        offset = count if distance > 0 else 0
    size, near = max(-distance, 0) if causal else abs(distance), count // 2
    if size < near:
        return offset + size
    # In whole numbers: the largest step with (max_distance / near) ** (step / steps) <= size / near.
    steps = count - near
    step = max(n for n in range(steps) if max_distance**n * near**steps <= size**steps * near**n)
    return offset + near + step


def t5_logits(fields, weights, source, target_inputs):
    heads, count = fields["num_heads"], fields["relative_attention_num_buckets"]

    def norm(x, name):
        return x / ((x**2).mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    def stack(name, ids, numbers, encoded=None):
        causal, places = encoded is not None, range(len(ids))
        limit = fields["relative_attention_max_distance"]
        buckets = [[bucket(key - query, count, limit, causal) for key in places] for query in places]
        bias = rows(weights[f"{name}_positions.weight"], buckets).t().reshape([heads, len(ids), -1])
        if causal:
            bias = bias + paddle.to_tensor(np.triu(np.full([len(ids)] * 2, -1e9), 1))
        x = rows(weights["embedding.tokens.weight"], ids)
        for layer in (f"layers.{n}" for n in numbers):
            h = norm(x, f"{layer}.attention_norm")
            x = x + attention(weights, f"{layer}.attention", h, h, heads, bias=bias)
            if causal:
                x = x + attention(weights, f"{layer}.cross_attention", norm(x, f"{layer}.cross_norm"), encoded, heads)
            h = norm(x, f"{layer}.mlp_norm")
            up = linear(weights, h, f"{layer}.mlp.up_proj")
            gated = "feed_forward_proj" in fields
            h = F.gelu(linear(weights, h, f"{layer}.mlp.gate_proj"), approximate=True) * up if gated else F.relu(up)
            x = x + linear(weights, h, f"{layer}.mlp.down_proj")
        return x

    split = fields["num_layers"]
    encoded = norm(stack("encoder", source, range(split)), "encoder_norm")
    layers = range(split, split + fields.get("num_decoder_layers", split))
    features = norm(stack("decoder", target_inputs, layers, encoded), "head.norm")
    if "head.tokens.weight" in weights:
        return features @ weights["head.tokens.weight"].t()
    return features @ weights["embedding.tokens.weight"].t() / math.sqrt(fields["d_model"])
