"""Where transformers stores each of a model's parameters. One table a family serves import and export both."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...config.architecture import Architecture


@dataclass(frozen=True)
class Weight:
    """One parameter. Several with the same `stored` name lie side by side along their last axis, in table order."""

    name: str  # as in named_parameters()
    stored: str  # as in the files of the family's head class
    shape: tuple[int, ...]  # of the whole parameter; a linear layer's is [in, out]
    transposed: bool = False  # stored as [out, in]
    optional: bool = False  # part of a head: if the files lack it, it starts fresh
    positions: bool = False  # a row for each position: the stored rows are cut or repeated to fit
    tokens: bool = False  # a row for each token: rows are added for a larger vocabulary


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
    weights = [Weight("embedding.tokens.weight", "model.embed_tokens.weight", (a.vocab_size, hidden), tokens=True)]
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
        Weight("embedding.tokens.weight", "transformer.wte.weight", (a.vocab_size, hidden), tokens=True),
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
    output = replace(weights[0], name="head.tokens.weight", stored="lm_head.weight")
    return NameTable([*weights, output], prefix, {}, unused)


def _bert(a: Architecture) -> NameTable:
    hidden, inner, ends = a.hidden_size, a.intermediate_size, "bert.embeddings"
    weights = [
        Weight("embedding.tokens.weight", f"{ends}.word_embeddings.weight", (a.vocab_size, hidden), tokens=True),
        Weight("embedding.positions", f"{ends}.position_embeddings.weight", (a.max_positions, hidden), positions=True),
        Weight("embedding.types", f"{ends}.token_type_embeddings.weight", (a.token_types, hidden)),
        *norm("embedding.norm", f"{ends}.LayerNorm", hidden, True),
    ]
    for n in range(a.num_layers):
        ours, theirs = f"layers.{n}", f"bert.encoder.layer.{n}"
        for role in ("query", "key", "value"):
            weights += linear(
                f"{ours}.attention.{role[0]}_proj", f"{theirs}.attention.self.{role}", hidden, hidden, True
            )
        weights += [
            *linear(f"{ours}.attention.o_proj", f"{theirs}.attention.output.dense", hidden, hidden, True),
            *norm(f"{ours}.attention_norm", f"{theirs}.attention.output.LayerNorm", hidden, True),
            *linear(f"{ours}.mlp.up_proj", f"{theirs}.intermediate.dense", hidden, inner, True),
            *linear(f"{ours}.mlp.down_proj", f"{theirs}.output.dense", inner, hidden, True),
            *norm(f"{ours}.mlp_norm", f"{theirs}.output.LayerNorm", hidden, True),
        ]
    pooled, output = ("head", "classifier") if a.num_labels else ("head.order", "cls.seq_relationship")
    weights += linear(f"{pooled}.pooler", "bert.pooler.dense", hidden, hidden, True, optional=True)
    weights += linear(f"{pooled}.output", output, hidden, a.num_labels or 2, True, optional=True)
    tied = {}
    if not a.num_labels:
        words = "cls.predictions"
        weights += linear("head.dense", f"{words}.transform.dense", hidden, hidden, True, optional=True)
        weights += norm("head.norm", f"{words}.transform.LayerNorm", hidden, True, optional=True)
        if a.tie_embeddings:
            weights.append(Weight("head.bias", f"{words}.bias", (a.vocab_size,), optional=True, tokens=True))
            tied = {f"{words}.decoder.weight": weights[0].stored, f"{words}.decoder.bias": f"{words}.bias"}
        else:
            weights.append(Weight("head.bias", f"{words}.decoder.bias", (a.vocab_size,), optional=True, tokens=True))
            weights.append(
                replace(weights[0], name="head.tokens.weight", stored=f"{words}.decoder.weight", optional=True)
            )
    unused = ["embeddings.position_ids", "embeddings.token_type_ids", "cls.*", "classifier.*", "qa_outputs.*"]
    older = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
    return NameTable(weights, "bert.", tied, unused, older)


def _t5(a: Architecture) -> NameTable:
    hidden, inner, heads = a.hidden_size, a.intermediate_size, a.num_heads * a.head_dim
    weights = [Weight("embedding.tokens.weight", "shared.weight", (a.vocab_size, hidden), tokens=True)]
    for n in range(a.num_layers):
        crosses = a.reads_source(n)
        ours, theirs = f"layers.{n}", f"decoder.block.{n - a.encoder_layers}" if crosses else f"encoder.block.{n}"
        attentions = [("attention", "attention_norm", "Self"), ("cross_attention", "cross_norm", "EncDec")]
        for place, (name, its_norm, kind) in enumerate(attentions[: 1 + crosses]):
            weights += norm(f"{ours}.{its_norm}", f"{theirs}.layer.{place}.layer_norm", hidden)
            for role in "qkvo":
                sizes = (heads, hidden) if role == "o" else (hidden, heads)
                stored = f"{theirs}.layer.{place}.{kind}Attention.{role}"
                weights += linear(f"{ours}.{name}.{role}_proj", stored, sizes[0], sizes[1], False)
        mlp = f"{theirs}.layer.{1 + crosses}"
        weights += norm(f"{ours}.mlp_norm", f"{mlp}.layer_norm", hidden)
        for name, stored in ({"gate": "wi_0", "up": "wi_1"} if a.gated else {"up": "wi"}).items():
            weights += linear(f"{ours}.mlp.{name}_proj", f"{mlp}.DenseReluDense.{stored}", hidden, inner, False)
        weights += linear(f"{ours}.mlp.down_proj", f"{mlp}.DenseReluDense.wo", inner, hidden, False)
    for stack, final_norm in (("encoder", "encoder_norm"), ("decoder", "head.norm")):
        stored = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        weights.append(Weight(f"{stack}_positions.weight", stored, (a.buckets.count if a.buckets else 0, a.num_heads)))
        weights += norm(final_norm, f"{stack}.final_layer_norm", hidden)
    table = _language_model(a, weights, "", ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"])
    copies = {f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")}
    return replace(table, tied={**table.tied, **copies})


_TABLES: dict[str, Callable[[Architecture], NameTable]] = {
    "llama": _llama,
    "mistral": _llama,
    "qwen2": _llama,
    "qwen3": _llama,
    "ernie4_5": _llama,
    "gpt2": _gpt2,
    "bert": _bert,
    "t5": _t5,
}


def name_table(architecture: Architecture) -> NameTable:
    return _TABLES[architecture.model_type](architecture)
