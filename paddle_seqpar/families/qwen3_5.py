"""Qwen3.5's text model, alone or from a folder that has the vision tower too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from ..values import Count, LowerCase, Positive
from .decoder import Decoder
from .family import Swish, Wrapped
from .names import Names
from .parts import Attention, Branch, DeltaNet, Part, RMSNorm, Rope

_MROPE = ("mrope_section", "mrope_interleaved")


class Qwen35Text(Decoder):
    """Gated DeltaNet in three layers of four, and gated attention in the fourth."""

    head_class = "Qwen3_5ForCausalLM"
    inert = Decoder.inert | {"mamba_ssm_dtype", "mlp_only_layers"}
    fixed: ClassVar[dict[str, Any]] = Decoder.fixed | {"attn_output_gate": True, "output_gate_type": "swish"}
    block_names: ClassVar[dict[str, str]] = (
        Decoder.block_names
        | {"linear_attention": "linear_attn", "linear_norm": "input_layernorm"}
        | {f"linear_attention.in_proj_{role}": "linear_attn.in_proj_qkv" for role in "qkv"}
        | {f"linear_attention.{role}_conv": "linear_attn.conv1d.weight" for role in "qkv"}
    )

    vocab_size: Count = 248320
    intermediate_size: Count = 12288
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    hidden_act: Swish = "silu"  # of the convolution too
    max_position_embeddings: Count = 32768
    partial_rotary_factor: Annotated[Positive, Field(le=1)] = 0.25
    attention_bias: bool = False
    linear_conv_kernel_dim: Count = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    full_attention_interval: Count = 4
    layer_types: list[Annotated[Literal["full_attention", "linear_attention"], LowerCase]] | None = None
    # These change nothing for text, which has one position on all three axes. An export keeps them.
    mrope: dict[str, Any] | None = None
    mtp_num_hidden_layers: int | None = None
    mtp_use_dedicated_embeddings: bool | None = None
    derived = (*Decoder.derived, "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")

    @model_validator(mode="before")
    @classmethod
    def _without_mrope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        scaling = fields.get("rope_scaling")
        if not isinstance(scaling, Mapping) or not (mrope := {n: scaling[n] for n in _MROPE if n in scaling}):
            return fields
        return fields | {"mrope": mrope, "rope_scaling": {n: x for n, x in scaling.items() if n not in mrope} or None}

    def config_json(self) -> dict[str, Any]:
        fields = super().config_json()
        if mrope := fields.pop("mrope"):
            fields["rope_scaling"] = (fields["rope_scaling"] or {"rope_type": "default"}) | mrope
        return fields

    def norm(self, size: int | None = None) -> Part:
        return RMSNorm(size or self.hidden_size, self.rms_norm_eps, zero_centred=True)

    def rope(self, layer: int) -> Rope:
        return replace(super().rope(layer), dim=int(self.head_size * self.partial_rotary_factor))

    def attention(self, layer: int) -> Attention:
        norm, bias = self.norm(self.head_size), self.attention_bias
        return replace(super().attention(layer), qkv_bias=bias, out_bias=bias, q_norm=norm, k_norm=norm, gate=True)

    def delta_net(self) -> DeltaNet:
        return DeltaNet(
            hidden=self.hidden_size,
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_size=self.linear_conv_kernel_dim,
            eps=self.rms_norm_eps,
        )

    def branches(self, layer: int) -> tuple[Branch, ...]:
        attention, mlp = super().branches(layer)
        usual = "linear_attention" if (layer + 1) % self.full_attention_interval else "full_attention"
        is_linear = (self.listed("layer_types", layer) or usual) == "linear_attention"
        return self.branch("linear_attention", self.delta_net()) if is_linear else attention, mlp

    def names(self) -> Names:
        prefixes, kept = ("model.language_model.", "model."), ("visual.*", "mtp.*")
        return replace(super().names(), prefixes=prefixes, kept=kept, predictors="mtp_num_hidden_layers")


class Qwen35(Wrapped, Qwen35Text):
    head_class = "Qwen3_5ForConditionalGeneration"
    text_type = "qwen3_5_text"
    body = "model.language_model"
