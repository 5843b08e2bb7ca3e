"""DeepSeek-V3: latent attention, and experts that are chosen by sigmoid scores from the best groups."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from ..errors import UsageError
from ..values import Count, Integer, Natural, Positive, at_most
from .decoder import Decoder
from .names import Names
from .parts import FeedForward, LatentAttention, Rope, Router


class DeepseekV3(Decoder):
    head_class = "DeepseekV3ForCausalLM"
    aliases: ClassVar[dict[str, str]] = {
        "num_local_experts": "n_routed_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    }
    inert = Decoder.inert | {"output_router_logits", "auto_map", "qk_head_dim", "ep_size", "aux_loss_alpha", "seq_aux"}
    fixed: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 1.0}
    block_names: ClassVar[dict[str, str]] = Decoder.block_names | {
        "mlp.router.correction_bias": "mlp.gate.e_score_correction_bias",
        "mlp.shared_expert": "mlp.shared_experts",
    }

    vocab_size: Count = 129280
    bos_token_id: Integer | None = 0
    eos_token_id: Integer | list[Integer] | None = 1
    hidden_size: Count = 7168
    intermediate_size: Count = 18432
    num_hidden_layers: Count = 61
    num_attention_heads: Count = 128
    max_position_embeddings: Count = 4096
    attention_bias: bool = False
    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    first_k_dense_replace: Natural = 3
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 8
    topk_group: Count = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    num_nextn_predict_layers: Annotated[Natural, at_most(1)] = 1  # a last layer, which only an export reads
    # transformers takes these for granted, but other readers of an export need them.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Annotated[Count, at_most(1)] = 1

    def rope(self, layer: int) -> Rope:
        return replace(super().rope(layer), dim=self.qk_rope_head_dim, interleaved=self.rope_interleave)

    @property
    def head_size(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    def attention(self, layer: int) -> LatentAttention:
        for name, other in (("num_key_value_heads", "num_attention_heads"), ("head_dim", "qk_rope_head_dim")):
            if getattr(self, name) not in (None, getattr(self, other)):
                raise UsageError(f"model.{name} must equal {other} in latent attention; set it to null")
        scaling = self.rope_scaling or {}
        gain = 1 + 0.1 * scaling.get("mscale_all_dim", 0) * math.log(max(scaling.get("factor", 1), 1))
        return LatentAttention(
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_dim=self.head_size,
            v_head_dim=self.v_head_dim,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            rope=self.rope(layer),
            scale=self.head_size**-0.5 * gain**2,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            dropout=self.attention_dropout,
        )

    def feed_forward(self, layer: int) -> FeedForward:
        if layer < self.first_k_dense_replace:
            return self.dense()
        router = Router(
            hidden=self.hidden_size,
            count=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            scores="sigmoid",
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            corrected=True,
            groups=self.n_group,
            top_groups=self.topk_group,
            float32=True,
        )
        return self.experts_of(router, self.moe_intermediate_size, self.moe_intermediate_size * self.n_shared_experts)

    def names(self) -> Names:
        kept = [f"layers.{self.num_hidden_layers}.*"] * self.num_nextn_predict_layers
        return replace(super().names(), kept=kept, predictors="num_nextn_predict_layers")
