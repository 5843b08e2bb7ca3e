"""Where transformers stores each of a model's parameters. One table a family serves import and export both."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..architecture import Architecture


@dataclass(frozen=True)
class Weight:
    """One parameter. Several with the same `stored` name lie side by side along their last axis, in table order."""

    name: str  # as in named_parameters()
    stored: str  # as in the files of the family's head class
    shape: tuple[int, ...]  # of the whole parameter; a linear layer's is [in, out]
    transposed: bool = False  # stored as [out, in]
    optional: bool = False  # part of a head: if the files lack it, it starts fresh
    positions: bool = False  # a row for each position: the stored rows are cut or repeated to fit


@dataclass(frozen=True)
class NameTable:
    weights: Sequence[Weight]
    prefix: str = ""  # of the base model's tensors; a model saved without its head lacks it
    tied: Mapping[str, str] = field(default_factory=dict)  # a copy that files may hold -> the tensor that it copies
    unused: Sequence[str] = ()  # shell patterns, without the prefix, of buffers and of other tasks' heads
    older_endings: Mapping[str, str] = field(default_factory=dict)  # how a stored name used to end -> how it does now

    def by_stored_name(self) -> dict[str, list[Weight]]:
        groups: dict[str, list[Weight]] = {}
        for weight in self.weights:
            groups.setdefault(weight.stored, []).append(weight)
        return groups


def stored_shape(parts: Sequence[Weight]) -> tuple[int, ...]:
    shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
    return shape[::-1] if parts[0].transposed else shape


def linear(
    name: str, stored: str, inputs: int, outputs: int, bias: bool, *, transposed: bool = True, optional: bool = False
) -> list[Weight]:
    weight = Weight(f"{name}.weight", f"{stored}.weight", (inputs, outputs), transposed, optional)
    return [weight, Weight(f"{name}.bias", f"{stored}.bias", (outputs,), optional=optional)] if bias else [weight]


def norm(name: str, stored: str, size: int, bias: bool = False, *, optional: bool = False) -> list[Weight]:
    parts = ("weight", "bias") if bias else ("weight",)
    return [Weight(f"{name}.{part}", f"{stored}.{part}", (size,), optional=optional) for part in parts]


def _llama(a: Architecture) -> NameTable:
    hidden, inner = a.hidden_size, a.intermediate_size
    queries, keys = a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim
    weights = [Weight("embedding.tokens.weight", "model.embed_tokens.weight", (a.vocab_size, hidden))]
    for n in range(a.num_layers):
        ours, theirs = f"layers.{n}", f"model.layers.{n}"
        weights += [
            *norm(f"{ours}.attention_norm", f"{theirs}.input_layernorm", hidden),
            *linear(f"{ours}.attention.q_proj", f"{theirs}.self_attn.q_proj", hidden, queries, a.qkv_bias),
            *linear(f"{ours}.attention.k_proj", f"{theirs}.self_attn.k_proj", hidden, keys, a.qkv_bias),
            *linear(f"{ours}.attention.v_proj", f"{theirs}.self_attn.v_proj", hidden, keys, a.qkv_bias),
            *linear(f"{ours}.attention.o_proj", f"{theirs}.self_attn.o_proj", queries, hidden, a.out_bias),
            *norm(f"{ours}.mlp_norm", f"{theirs}.post_attention_layernorm", hidden),
            *linear(f"{ours}.mlp.gate_proj", f"{theirs}.mlp.gate_proj", hidden, inner, a.mlp_bias),
            *linear(f"{ours}.mlp.up_proj", f"{theirs}.mlp.up_proj", hidden, inner, a.mlp_bias),
            *linear(f"{ours}.mlp.down_proj", f"{theirs}.mlp.down_proj", inner, hidden, a.mlp_bias),
        ]
        if a.qk_norm:
            weights += norm(f"{ours}.q_norm", f"{theirs}.self_attn.q_norm", a.head_dim)
            weights += norm(f"{ours}.k_norm", f"{theirs}.self_attn.k_norm", a.head_dim)
    weights += norm("head.norm", "model.norm", hidden)
    return _language_model(a, weights, "model.", ["*rotary_emb.inv_freq"])


def _gpt2(a: Architecture) -> NameTable:
    hidden, inner = a.hidden_size, a.intermediate_size
    weights = [
        Weight("embedding.tokens.weight", "transformer.wte.weight", (a.vocab_size, hidden)),
        Weight("embedding.positions", "transformer.wpe.weight", (a.max_positions, hidden), positions=True),
    ]
    for n in range(a.num_layers):
        ours, theirs = f"layers.{n}", f"transformer.h.{n}"
        weights += [
            *norm(f"{ours}.attention_norm", f"{theirs}.ln_1", hidden, True),
            *linear(f"{ours}.attention.q_proj", f"{theirs}.attn.c_attn", hidden, hidden, True, transposed=False),
            *linear(f"{ours}.attention.k_proj", f"{theirs}.attn.c_attn", hidden, hidden, True, transposed=False),
            *linear(f"{ours}.attention.v_proj", f"{theirs}.attn.c_attn", hidden, hidden, True, transposed=False),
            *linear(f"{ours}.attention.o_proj", f"{theirs}.attn.c_proj", hidden, hidden, True, transposed=False),
            *norm(f"{ours}.mlp_norm", f"{theirs}.ln_2", hidden, True),
            *linear(f"{ours}.mlp.up_proj", f"{theirs}.mlp.c_fc", hidden, inner, True, transposed=False),
            *linear(f"{ours}.mlp.down_proj", f"{theirs}.mlp.c_proj", inner, hidden, True, transposed=False),
        ]
    weights += norm("head.norm", "transformer.ln_f", hidden, True)
    return _language_model(a, weights, "transformer.", ["h.*.attn.bias", "h.*.attn.masked_bias"])


def _language_model(a: Architecture, weights: list[Weight], prefix: str, unused: list[str]) -> NameTable:
    """Adds the output table to `weights`, which start with the embedding."""
    if a.tie_embeddings:
        return NameTable(weights, prefix, {"lm_head.weight": weights[0].stored}, unused)
    return NameTable([*weights, Weight("head.tokens.weight", "lm_head.weight", weights[0].shape)], prefix, {}, unused)


_TABLES: dict[str, Callable[[Architecture], NameTable]] = {
    "llama": _llama,
    "mistral": _llama,
    "qwen2": _llama,
    "qwen3": _llama,
    "gpt2": _gpt2,
}


def name_table(architecture: Architecture) -> NameTable:
    return _TABLES[architecture.model_type](architecture)
