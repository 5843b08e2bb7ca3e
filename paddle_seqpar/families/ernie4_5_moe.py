"""ERNIE 4.5 with experts: a bias steers the router's choice, and every token passes the shared experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from ..values import Count, Integer, Natural, NonNegative, Off, Positive
from .ernie4_5 import Ernie
from .names import Names
from .parts import FeedForward, Router

_BIAS = "mlp.router.correction_bias"
# How PaddleFormers trained and ran the model. transformers reads none of them.
_OF_TRAINING = """moe_capacity moe_gate moe_group moe_rank moe_world_size moe_reverse_token_drop sinkhorn_2gate
    sinkhorn_temp global_aux_loss moe_aux_loss_lambda moe_z_loss_lambda router_z_loss_coef moe_orthogonal_loss_lambda
    moe_group_orthogonal_loss multi_token_pred_lambda enable_mtp_magic_send enable_delay_scale_loss num_acc_steps
    micro_batch_size fuse_gate_detach_matmul moe_multimodal_dispatch_use_allgather"""


class ErnieMoe(Ernie):
    head_class = "Ernie4_5_MoeForCausalLM"
    aliases: ClassVar[dict[str, str]] = {
        "num_experts": "moe_num_experts",
        "num_experts_per_tok": "moe_k",
        "num_mtp_layers": "num_nextn_predict_layers",
    }
    inert = Ernie.inert | {"output_router_logits", "auto_map", *_OF_TRAINING.split()}
    fixed: ClassVar[dict[str, Any]] = (
        Ernie.fixed
        | dict.fromkeys(("scoring_func", "moe_gate_act"), "softmax")
        | dict.fromkeys(("moe_use_aux_free", "moe_norm_gate_logits"), True)
        | dict.fromkeys(("moe_group_experts", "moe_use_hard_gate"), False)
        | dict.fromkeys(("moe_dropout_prob", "moe_all_to_all_dropout"), 0.0)
    )
    derived = (*Ernie.derived, "num_nextn_predict_layers")
    block_names: ClassVar[dict[str, str]] = Ernie.block_names | {
        _BIAS: "mlp.moe_statics.e_score_correction_bias",
        "mlp.shared_expert": "mlp.shared_experts",
    }
    loaded_names: ClassVar[dict[str, str]] = Ernie.loaded_names | {
        _BIAS: "mlp.gate.moe_statics.e_score_correction_bias"
    }

    hidden_size: Count = 2560
    intermediate_size: Count = 12288
    num_hidden_layers: Count = 28
    num_attention_heads: Count = 20
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    use_bias: Off | None = False
    moe_intermediate_size: Count = 1536
    moe_k: Count = 6
    moe_num_experts: Count = 64
    moe_num_shared_experts: Natural = 2
    moe_layer_start_index: Natural = 1
    moe_layer_end_index: Annotated[Integer, Field(ge=-1)] = -1
    moe_layer_interval: Count = 1
    moe_norm_min: Positive = 1e-12
    router_aux_loss_coef: NonNegative = 0.001
    num_nextn_predict_layers: Natural | None = None  # they do not train, and an export copies them

    def feed_forward(self, layer: int) -> FeedForward:
        last = self.num_hidden_layers if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        if not self.moe_layer_start_index <= layer <= last or (layer + 1) % self.moe_layer_interval:
            return self.dense()
        router = Router(
            hidden=self.hidden_size,
            count=self.moe_num_experts,
            top_k=self.moe_k,
            least_sum=self.moe_norm_min,
            corrected=True,
            float32=True,
            aux_loss_coef=self.router_aux_loss_coef,
        )
        return self.experts_of(
            router, self.moe_intermediate_size, self.moe_intermediate_size * self.moe_num_shared_experts
        )

    def names(self) -> Names:
        return replace(super().names(), kept=("mtp*",), predictors="num_nextn_predict_layers", in_rows=(_BIAS,))
