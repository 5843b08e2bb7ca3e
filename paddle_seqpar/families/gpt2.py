"""GPT-2: learned positions, LayerNorm and biases."""

from __future__ import annotations

from typing import Any, ClassVar

from ..values import Count, Fraction, Integer, Positive
from .architecture import Architecture
from .family import Family, HiddenAct, activation_of, multi_head_attention
from .names import Names, in_blocks
from .parts import Block, Branch, Dense, Embedding, LanguageHead, LayerNorm, TokenTable

_BLOCK_NAMES = {
    "attention_norm": "ln_1",
    **{f"attention.{role}_proj": "attn.c_attn" for role in "qkv"},
    "attention.o_proj": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}
_NAMES = in_blocks("transformer.h.{n}", _BLOCK_NAMES) | {
    "embedding.tokens": "transformer.wte",
    "embedding.positions": "transformer.wpe.weight",
    "head.norm": "transformer.ln_f",
    "head.tokens": "lm_head",
}


class GPT2(Family):
    head_class = "GPT2LMHeadModel"
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    inert = frozenset(
        {"n_ctx", "reorder_and_upcast_attn"}
        | {f"summary_{name}" for name in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")}
    )
    fixed: ClassVar[dict[str, Any]] = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}

    vocab_size: Count = 50257
    tie_word_embeddings: bool = True
    bos_token_id: Integer | None = 50256
    eos_token_id: Integer | list[Integer] | None = 50256
    initializer_range: Positive = 0.02
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: HiddenAct = "gelu_new"
    resid_pdrop: Fraction = 0.1
    embd_pdrop: Fraction = 0.1
    attn_pdrop: Fraction = 0.1
    layer_norm_epsilon: Positive = 1e-5

    def architecture(self) -> Architecture:
        hidden = self.n_embd
        norm, table = LayerNorm(hidden, self.layer_norm_epsilon), TokenTable(self.vocab_size, hidden)
        attention = multi_head_attention(hidden, self.n_head, self.attn_pdrop)
        mlp = Dense(hidden, self.n_inner or 4 * hidden, activation_of(self.activation_function), gated=False, bias=True)
        parts = {"attention": attention, "mlp": mlp}
        branches = (Branch.pre_norm(name, part, norm, self.resid_pdrop) for name, part in parts.items())
        tied = {"lm_head.weight": "transformer.wte.weight"} if self.tie_word_embeddings else {}
        return Architecture(
            task="causal_lm",
            embedding=Embedding(table, self.n_positions, dropout=self.embd_pdrop),
            blocks=(Block(hidden, tuple(branches)),) * self.n_layer,
            head=LanguageHead(norm, table, self.tie_word_embeddings),
            position_range=self.n_positions,
            init_std=self.initializer_range,
            names=Names(_NAMES, ("transformer.",), tied, ["h.*.attn.bias", "h.*.attn.masked_bias"], transposes=False),
            **self.identity(),
        )
