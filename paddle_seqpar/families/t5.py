"""T5: an encoder of the source, and a decoder of the target that also attends to the encoder's output."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ..errors import UsageError
from ..values import Count, Fraction, Integer, LowerCase, Natural, Positive
from .architecture import Architecture
from .family import Family, HiddenAct, activation_of
from .names import Names, in_blocks
from .parts import Attention, Block, Branch, Dense, Embedding, LanguageHead, Part, Placement, RMSNorm, TokenTable
from .parts.cost import Extent

FeedForwardProj = Literal[
    "relu", "gelu", "gelu_new", "silu", "gated-relu", "gated-gelu", "gated-gelu_new", "gated-silu"
]


@dataclass(frozen=True)
class DistanceBias(Part):
    """A learned bias on each score, by the bucket that the key's distance from the query falls in."""

    buckets: int
    max_distance: int
    heads: int
    causal: bool

    def children(self) -> dict[str, Placement]:
        return {"weight": Placement((self.buckets, self.heads))}


@dataclass(frozen=True, kw_only=True)
class BiasedAttention(Attention):
    """Takes its stack's DistanceBias."""

    biased = True


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Attention):
    """The target's queries read the source's keys and values."""

    def products(self, extent: Extent) -> float:
        return (super().products(extent) + super().products(extent.source)) / 2

    def mixing(self, extent: Extent) -> float:
        return 2 * self.heads * self.head_dim * extent.pairs(False, keys=extent.source)


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder(Architecture):
    """`blocks` holds the encoder's, and then the decoder's."""

    streams = 2

    encoder_layers: int
    positions: DistanceBias  # the encoder's

    def children(self) -> dict[str, Part]:
        stacks = {"encoder_positions": self.positions, "decoder_positions": replace(self.positions, causal=True)}
        return super().children() | stacks | {"encoder_norm": self.head.norm}

    def extent_of(self, layer: int, extent: Extent) -> Extent:
        return extent.source if layer < self.encoder_layers else extent

    def init_std_of(self, name: str) -> float:
        """One over the root of each matrix's fan-in. The queries' makes up for the unscaled scores."""
        if name.startswith("embedding."):
            return self.init_std
        placement, head_dim = self.parameters[name], next(self.parts(Attention)).head_dim
        fan_in = placement.shape[0] if placement.is_linear else self.hidden_size
        return self.init_std * (fan_in * head_dim if "q_proj" in name else fan_in) ** -0.5


class T5(Family):
    """The defaults are version 1.0's. Version 1.1 and Flan are gated, and have an output table of their own."""

    head_class = "T5ForConditionalGeneration"
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "d_model",
        "head_dim": "d_kv",
        "intermediate_size": "d_ff",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
    }
    inert = frozenset({"n_positions", "max_position_embeddings", "classifier_dropout"})
    fixed: ClassVar[dict[str, Any]] = {"is_encoder_decoder": True}
    derived = ("dense_act_fn", "is_gated_act", "scale_decoder_outputs")
    special_ids = ("eos_token_id", "pad_token_id", "decoder_start_token_id")

    vocab_size: Count = 32128
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None
    eos_token_id: Integer | list[Integer] | None = 1
    pad_token_id: Integer | None = 0
    decoder_start_token_id: Natural | None = 0
    d_model: Count = 512
    d_kv: Count = 64
    d_ff: Count = 2048
    num_layers: Count = 6
    num_decoder_layers: Count | None = None
    num_heads: Count = 8
    relative_attention_num_buckets: Annotated[Count, Field(ge=4)] = 32
    relative_attention_max_distance: Count = 128
    feed_forward_proj: Annotated[FeedForwardProj, LowerCase] = "relu"
    dense_act_fn: HiddenAct | None = None
    is_gated_act: bool | None = None
    dropout_rate: Fraction = 0.1
    layer_norm_epsilon: Positive = 1e-6
    initializer_factor: Positive = 1.0

    @property
    def _ties(self) -> bool:
        """transformers 5 saves every T5 as tied, and tells version 1.1 only by its unscaled output."""
        return self.tie_word_embeddings and self.scale_decoder_outputs is not False

    def config_json(self) -> dict[str, Any]:
        return super().config_json() | {"tie_word_embeddings": self._ties}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"bos_token_id": self.decoder_start_token_id or 0}

    def _names(self, layers: int, gated: bool) -> Names:
        stored = {"embedding.tokens": "shared", "head.tokens": "lm_head"}
        for stack, norm in (("encoder", "encoder_norm"), ("decoder", "head.norm")):
            stored[norm] = f"{stack}.final_layer_norm"
            stored[f"{stack}_positions"] = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        linears = {"gate": "wi_0", "up": "wi_1" if gated else "wi", "down": "wo"}
        for n in range(layers):
            crosses = n >= self.num_layers
            inside = {
                "attention_norm": "0.layer_norm",
                "cross_norm": "1.layer_norm",
                "mlp_norm": f"{1 + crosses}.layer_norm",
            }
            inside |= {f"attention.{role}_proj": f"0.SelfAttention.{role}" for role in "qkvo"}
            inside |= {f"cross_attention.{role}_proj": f"1.EncDecAttention.{role}" for role in "qkvo"}
            inside |= {f"mlp.{ours}_proj": f"{1 + crosses}.DenseReluDense.{name}" for ours, name in linears.items()}
            block = f"decoder.block.{n - self.num_layers}" if crosses else f"encoder.block.{n}"
            stored |= in_blocks(f"{block}.layer", inside, n)
        copies = [*["lm_head"] * self._ties, "encoder.embed_tokens", "decoder.embed_tokens"]
        unused = ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"]
        return Names(stored, (), {f"{copy}.weight": "shared.weight" for copy in copies}, unused)

    def architecture(self) -> Architecture:
        buckets, reach = self.relative_attention_num_buckets, self.relative_attention_max_distance
        if reach <= buckets // 2:
            raise UsageError(
                f"model.relative_attention_max_distance is {reach}, but must be above half of "
                f"relative_attention_num_buckets ({buckets})"
            )
        if (self.decoder_start_token_id or 0) >= self.vocab_size:
            raise UsageError(f"model.decoder_start_token_id must be below vocab_size ({self.vocab_size})")
        hidden, heads, rate = self.d_model, self.num_heads, self.dropout_rate
        norm, table = RMSNorm(hidden, self.layer_norm_epsilon), TokenTable(self.vocab_size, hidden)
        gate, _, activation = self.feed_forward_proj.rpartition("-")
        activation = self.dense_act_fn or ("gelu_new" if self.feed_forward_proj == "gated-gelu" else activation)
        gated = bool(gate) if self.is_gated_act is None else self.is_gated_act
        mlp = Branch.pre_norm(
            "mlp", Dense(hidden, self.d_ff, activation_of(activation), gated, dropout=rate), norm, rate
        )

        def attention(name: str, kind: type[Attention], causal: bool) -> Branch:
            part = kind(
                hidden=hidden, heads=heads, kv_heads=heads, head_dim=self.d_kv, causal=causal, scale=1.0, dropout=rate
            )
            return Branch.pre_norm(name, part, norm, rate)

        encoder = Block(hidden, (attention("attention", BiasedAttention, False), mlp))
        crossing = attention("cross_attention", CrossAttention, False)
        decoder = Block(hidden, (attention("attention", BiasedAttention, True), crossing, mlp))
        blocks = (encoder,) * self.num_layers + (decoder,) * (self.num_decoder_layers or self.num_layers)
        scale = hidden**-0.5 if self._ties or self.scale_decoder_outputs else 1.0
        return EncoderDecoder(
            task="seq2seq_lm",
            embedding=Embedding(table, dropout=rate),
            blocks=blocks,
            encoder_layers=self.num_layers,
            positions=DistanceBias(buckets, reach, heads, causal=False),
            head=LanguageHead(norm, table, self._ties, rate, scale),
            position_range=2**31 - 1,
            init_std=self.initializer_factor,
            names=self._names(len(blocks), gated),
            **self.identity(),
        )
