"""Each model family's Hugging Face fields, with their defaults, and the Architecture that they describe."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ValidationInfo, field_validator

from ..errors import UsageError
from .architecture import Architecture, Rope
from .encoder_families import T5, Bert
from .family import Activation, Family, head_size
from .rope_fields import checked_scaling
from .types import Count, Fraction, Integer, LowerCase, Natural, Positive


class _RotaryDecoder(Family):
    inert = frozenset({"pretraining_tp", "is_llama_config"})
    fixed: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 1.0, "rope_interleaved": False, "use_mrope": False}

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: Count = 2048
    initializer_range: Positive = 0.02
    rms_norm_eps: Positive = 1e-6
    attention_dropout: Fraction = 0.0
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None

    @field_validator("rope_scaling")
    @classmethod
    def _check_scaling(cls, scaling: dict[str, Any] | None, info: ValidationInfo) -> dict[str, Any] | None:
        return checked_scaling(scaling, info.data.get("max_position_embeddings", 1))

    def _decoder(self, **rest: Any) -> Architecture:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        head_dim = self.head_dim or head_size(self.hidden_size, heads)
        if heads % kv_heads:
            raise UsageError(f"model.num_key_value_heads is {kv_heads}, but must divide num_attention_heads ({heads})")
        if head_dim % 2:
            raise UsageError(f"each head has {head_dim} elements, but rotary needs an even number; set model.head_dim")
        return self._describe(
            self.hidden_act,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            max_positions=self.max_position_embeddings,
            rope=Rope(head_dim, self.rope_theta, self.rope_scaling),
            init_std=self.initializer_range,
            norm_eps=self.rms_norm_eps,
            attention_dropout=self.attention_dropout,
            **rest,
        )


class Llama(_RotaryDecoder):
    head_class = "LlamaForCausalLM"

    bos_token_id: Integer | None = 1
    eos_token_id: Integer | list[Integer] | None = 2
    attention_bias: bool = False
    mlp_bias: bool = False

    def architecture(self) -> Architecture:
        return self._decoder(qkv_bias=self.attention_bias, out_bias=self.attention_bias, mlp_bias=self.mlp_bias)


class Mistral(_RotaryDecoder):
    head_class = "MistralForCausalLM"
    fixed: ClassVar[dict[str, Any]] = _RotaryDecoder.fixed | {"attention_bias": False, "mlp_bias": False}

    bos_token_id: Integer | None = 1
    eos_token_id: Integer | list[Integer] | None = 2
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096

    def architecture(self) -> Architecture:
        return self._decoder(windows=(self.sliding_window,) * self.num_hidden_layers if self.sliding_window else ())


class Qwen2(_RotaryDecoder):
    head_class = "Qwen2ForCausalLM"

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Natural = 28
    layer_types: list[Annotated[Literal["full_attention", "sliding_attention"], LowerCase]] | None = None

    def _windows(self) -> tuple[int | None, ...]:
        layers = self.num_hidden_layers
        if self.layer_types is not None and len(self.layer_types) != layers:
            raise UsageError(
                f"model.layer_types lists {len(self.layer_types)} layers, but num_hidden_layers is {layers}; "
                "list each layer, or set it to null"
            )
        if not (self.use_sliding_window and self.sliding_window):
            if "sliding_attention" in (self.layer_types or ()):
                raise UsageError("model.layer_types has sliding layers; set use_sliding_window and sliding_window too")
            return ()
        if self.layer_types is None:
            return tuple(self.sliding_window if layer >= self.max_window_layers else None for layer in range(layers))
        return tuple(self.sliding_window if kind == "sliding_attention" else None for kind in self.layer_types)

    def architecture(self) -> Architecture:
        return self._decoder(qkv_bias=True, windows=self._windows())


class Qwen3(Qwen2):
    head_class = "Qwen3ForCausalLM"

    head_dim: Count | None = 128
    attention_bias: bool = False

    def architecture(self) -> Architecture:
        bias = self.attention_bias
        return self._decoder(qkv_bias=bias, out_bias=bias, qk_norm=True, windows=self._windows())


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
    activation_function: Activation = "gelu_new"
    resid_pdrop: Fraction = 0.1
    embd_pdrop: Fraction = 0.1
    attn_pdrop: Fraction = 0.1
    layer_norm_epsilon: Positive = 1e-5

    def architecture(self) -> Architecture:
        return self._describe(
            self.activation_function,
            hidden_size=self.n_embd,
            intermediate_size=self.n_inner or 4 * self.n_embd,
            num_layers=self.n_layer,
            num_heads=self.n_head,
            num_kv_heads=self.n_head,
            head_dim=head_size(self.n_embd, self.n_head),
            max_positions=self.n_positions,
            init_std=self.initializer_range,
            norm="layer",
            norm_eps=self.layer_norm_epsilon,
            gated=False,
            qkv_bias=True,
            out_bias=True,
            mlp_bias=True,
            attention_dropout=self.attn_pdrop,
            hidden_dropout=self.resid_pdrop,
            embedding_dropout=self.embd_pdrop,
        )


FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "gpt2": GPT2,
    "bert": Bert,
    "t5": T5,
}
