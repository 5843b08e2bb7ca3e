"""A tiny model of each family. A family needs an entry here only to turn on what sets it apart."""

from paddle_seqpar.families import FAMILIES

SIZES = {
    "vocab_size": 271,
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,  # which mp = 2 does not divide
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 42,
}
LENGTH = {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4.0} | LENGTH
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | LENGTH
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 6.0]}
SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
GEMMA = ALTERNATING | {
    "head_dim": 8,
    "query_pre_attn_scalar": 5,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "final_logit_softcapping": 2.0,
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.4, "logits_scaling": 2.0}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.3}
HYBRID = {
    "head_dim": 8,
    "partial_rotary_factor": 0.5,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "rms_norm_eps": 1e-3,  # a head so small can give almost zero, whose norm would magnify rounding
}
HYBRID_EXPERTS = HYBRID | {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 6,
    "router_aux_loss_coef": 0.3,
}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 10,
    "kv_lora_rank": 7,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "attention_bias": True,
    "rope_scaling": YARN | {"mscale": 0.5, "mscale_all_dim": 2.0},
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 8,
}
OWN = {
    "llama": {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5, "head_dim": 4},
    "qwen2": SLIDING | {"rope_scaling": YARN, "tie_word_embeddings": True},
    "qwen3": SLIDING | {"head_dim": 8, "rope_theta": 500.0},
    "qwen3_5_text": HYBRID | {"rope_scaling": {"rope_type": "default", "mrope_section": [1, 1, 0]}},
    "qwen3_5": HYBRID | {"tie_word_embeddings": True, "rope_scaling": YARN},
    "qwen3_5_moe_text": HYBRID_EXPERTS,
    "qwen3_5_moe": HYBRID_EXPERTS,
    "qwen3_next": HYBRID_EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "ernie4_5": {"head_dim": 8, "use_bias": True},
    "olmo2": {"attention_bias": True},
    "olmo3": ALTERNATING | {"num_key_value_heads": 2, "rope_theta": 100.0, "rope_scaling": YARN},
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "phi3": {"hidden_size": 48, "partial_rotary_factor": 0.5, "rope_scaling": LONGROPE} | LENGTH,
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6},
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    "qwen3_moe": {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 12,  # so many that some are idle in a chunk
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 8,
        "router_aux_loss_coef": 0.3,
    },
    "mixtral": EXPERTS | {"sliding_window": 5},
    "ernie4_5_moe": {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 8, "router_aux_loss_coef": 0.3},
    "gpt_oss": EXPERTS | {"head_dim": 8, "sliding_window": 5, "swiglu_limit": 1.5, "rope_scaling": YARN},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 1, "n_routed_experts": 9, "n_group": 3, "topk_group": 2},
    "glm4": {"head_dim": 8},
    "t5": {"d_kv": 6, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
}
DECODERS = [name for name in FAMILIES if name not in ("bert", "t5")]


def tiny(model_type, **fields):
    """The fields for `model:`, under the family's own names, with no dropout."""
    family = FAMILIES[model_type]
    sizes = {family.aliases.get(name, name): value for name, value in SIZES.items()}
    sizes = {name: value for name, value in sizes.items() if name in family.model_fields}
    drops = {name: 0.0 for name, field in family.model_fields.items() if "drop" in name and field.default}
    return {"model_type": model_type} | sizes | drops | OWN.get(model_type, {}) | fields
