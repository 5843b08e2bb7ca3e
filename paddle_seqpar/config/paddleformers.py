"""PaddleFormers' keys that have another name here, or no effect, and what it adds to a model's config.json."""

from __future__ import annotations

import os
from typing import Any

from ..errors import UsageError
from .types import brief, comma_list, lower_case

# How PaddleFormers ran the model that it saved. None of them changes what the model computes.
SAVED_FIELDS = frozenset(
    """paddleformers_version source seq_length max_sequence_length pp_seg_method is_lora enable_auto_parallel
    tensor_model_parallel_size tensor_parallel_degree use_fast_layer_norm use_flash_attention use_fused_rope
    use_sparse_flash_attn apply_rope_fusion fuse_rms_norm fuse_swiglu fuse_attention_qkv fuse_attention_ffn dpo_config
    ignore_index ignored_index mtp_loss_scaling_factor perform_initialization""".split()  # noqa: SIM905
)

_NO_EFFECT = {
    name: reason
    for names, reason in {
        "train_dataset_type eval_dataset_type dataset_type": "each row's form is found from its fields",
        "eval_dataset_prob": "all the evaluation data counts once",
        "template template_backend": "chats are laid out by the tokenizer's chat template, or by chat_template",
        "padding_free greedy_intokens binpacking": "packing alone decides how documents share a sequence",
        "dataloader_num_workers dataset_num_proc prefetch_factor": "the data is tokenized once, before training",
        "attn_impl _attn_implementation fa_version use_attn_mask_startend_row_indices": "kernel chooses the attention",
        "use_fused_head_and_loss_fn use_filtered_label_loss": "the loss always works in chunks, on the labelled tokens",
        "loss_subbatch_sequence_length": "the loss chooses the size of its own chunks",
        "apply_rope_fusion fuse_rms_norm fuse_swiglu fuse_attention_qkv fuse_attention_ffn": "fusing is automatic",
        "recompute_method recompute_num_layers recompute_modules": "recompute covers every block",
        "sequence_parallel": "tensor parallelism always splits the sequence too",
        "split_param stage1_overlap sharding_parallel_config": "sharding has no further settings",
        "overlap_p2p_comm batch_p2p_comm pp_seg_method": "the pipeline has no further settings",
        "amp_master_grad": "gradients always add up in float32",
        "eval_accumulation_steps": "evaluation keeps no logits",
        "unified_checkpoint save_checkpoint_format load_checkpoint_format save_safetensors save_to_hf": (
            "checkpoints have one format, and `export` writes Hugging Face's"
        ),
        "convert_from_hf": "the form of the weights is found from their files",
        "disable_tqdm": "the progress bar shows only on a terminal",
        "device": "a GPU is used if Paddle has one",
        "moe_token_dispatcher_type moe_router_bias_update_rate": "no model here has experts",
    }.items()
    for name in names.split()
}

_TRUTH_VALUES = dict.fromkeys(("yes", "on", "1"), "true") | dict.fromkeys(("no", "off", "0"), "false")
# Each key's supported values, with what they set here. Any other value would change the result.
_CHOICES: dict[str, dict[str, dict[str, Any]]] = {
    "fine_tuning": {"full": {}, "lora": {"lora": True}},
    "recompute_granularity": {"full": {"recompute": True}, "selective": {"recompute": True}},
    "compute_type": {"bf16": {"bf16": True}, "fp16": {"fp16": True}, "float32": {"bf16": False, "fp16": False}},
    "do_eval": {"true": {}, "false": {}},
    "mix_strategy": {"concat": {}, "random": {}},
    "fp16_opt_level": {"o2": {}},
    "logging_strategy": {"steps": {}},
    "optim": {"adamw": {}},
    "continue_training": {"true": {}},
    "reference_free": {"false": {}},
    "rslora": {"false": {}},
}


def translate_keys(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The same settings under our keys, and the keys that do nothing here, each with the reason."""
    values = {name: value for name, value in given.items() if name not in _NO_EFFECT and name not in _CHOICES}
    unused = {name: _NO_EFFECT[name] for name in given if name in _NO_EFFECT and given[name] is not None}
    chosen = {name: _word(given[name]) for name in _CHOICES if given.get(name) is not None}
    for name, word in chosen.items():
        if word not in _CHOICES[name]:
            raise UsageError(f"{name} is {brief(given[name])}, but only {' or '.join(_CHOICES[name])} is supported")
        for key, value in _CHOICES[name][word].items():
            if values.get(key) is not None and _word(values[key]) != _word(value):
                raise UsageError(f"{name} is {brief(given[name])}, but {key} is {brief(values[key])}; keep only one")
            values[key] = value
    if chosen.get("fine_tuning") == "full" and _word(values.get("lora")) == "true":
        raise UsageError("fine_tuning is full, but lora is true; keep only one")
    if chosen.get("do_eval") == "false":
        if _word(values.get("evaluation_strategy")) in ("steps", "epoch"):
            unused["do_eval"] = "evaluation_strategy asks for evaluation"
        values.setdefault("evaluation_strategy", "no")
    if "eval_dataset_prob" in unused:
        _refuse_zero_weights("eval", given["eval_dataset_prob"])
    if chosen.get("mix_strategy") == "concat" and values.get("train_dataset_prob") is not None:
        _refuse_zero_weights("train", values.pop("train_dataset_prob"))
        unused["train_dataset_prob"] = "mix_strategy is concat, so all the data counts once"
    for name, value in values.items():
        if name.endswith("_parallel_size") and _word(value) == "-1":
            values[name] = None
        elif name.endswith("_dataset_path") and isinstance(value, str):
            values[name] = _paths(value)
    return values, unused


def _word(value: Any) -> str:
    word = lower_case(str(value))
    return _TRUTH_VALUES.get(word, word)


def _refuse_zero_weights(split: str, weights: Any) -> None:
    """There, a weight of 0 leaves its file out even where the other weights mean nothing."""
    if any(not str(weight).strip("0.") for weight in comma_list(weights) if weight != ""):
        raise UsageError(f"{split}_dataset_prob has a weight of 0; remove that path from {split}_dataset_path instead")


def _paths(text: str) -> str | list[str]:
    """Commas separate paths, unless the whole text is one."""

    def exists(path: str) -> bool:
        return any(os.path.lexists(os.path.expanduser(path) + ending) for ending in ("", ".idx"))

    parts = [part for part in comma_list(text) if part]
    return parts if not exists(text) and any(map(exists, parts)) else text
