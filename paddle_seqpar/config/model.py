"""Merging `model:` over a pretrained config.json. A field is honoured, known to be harmless, or refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..errors import UsageError
from .families import FAMILIES, Family
from .files import read_json
from .hub import model_folder
from .rope import one_rope_spelling
from .types import brief, canonical_keys, lower_case, suggestion, validate

# What transformers stores beside a model's arithmetic: provenance, output switches and generation defaults.
_METADATA = frozenset(
    """architectures transformers_version transformers.js_config torch_dtype dtype name_or_path use_cache return_dict
    output_attentions output_hidden_states output_past torchscript use_bfloat16 tf_legacy_loss gradient_checkpointing
    attn_implementation chunk_size_feed_forward task_specific_params finetuning_task tokenizer_class prefix id2label
    label2id num_labels problem_type sep_token_id decoder_start_token_id is_decoder unsloth_version unsloth_fixed
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
    typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
    num_return_sequences output_scores return_dict_in_generate forced_bos_token_id forced_eos_token_id
    remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens""".split()  # noqa: SIM905
)
_FIXED = {"add_cross_attention": False, "is_encoder_decoder": False, "tie_encoder_decoder": False, "pruned_heads": {}}


def resolve_family(overrides: Mapping[str, Any], name_or_path: str | None) -> Family:
    """The checked fields of the model: its family's defaults, then its config.json, then `overrides`."""
    pretrained = read_json(model_folder(name_or_path) / "config.json") if name_or_path else {}
    model_type = lower_case(canonical_keys(overrides, {}, "model.").get("model_type") or pretrained.get("model_type"))
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        given = "missing" if model_type is None else brief(model_type)
        raise UsageError(f"model.model_type is {given}, but must be one of {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    inherited, own = (one_rope_spelling(canonical_keys(f, family.aliases, "model.")) for f in (pretrained, overrides))
    fields = {}
    for name, value in (inherited | own | {"model_type": model_type}).items():
        if name in family.model_fields:
            fields[name] = value
        elif value is None and name in inherited:
            continue
        elif not (name in _METADATA or name in family.inert or name.startswith("_")):
            _check_foreign_field(family, model_type, name, value, None if name in own else name_or_path)
    return validate(family, fields, "model.")


def _check_foreign_field(family: type[Family], model_type: str, name: str, value: Any, origin: str | None) -> None:
    fixed = _FIXED | family.fixed
    if name in fixed:
        if value is not None and not _means(value, fixed[name]):
            raise UsageError(f"model.{name} is {brief(value)}, but only {fixed[name]} is supported for {model_type}")
    elif origin is not None:
        raise UsageError(
            f"{origin} sets {brief(name)} to {brief(value)}, which is not supported for {model_type}; "
            "if it does not change what the model computes, set it to null under `model:`"
        )
    elif value is not None or name != "rope_scaling":
        hint = suggestion(name, [*family.model_fields, *family.aliases]) or "; remove it"
        raise UsageError(f"unknown key {brief('model.' + name)} for {model_type}{hint}")


def _means(value: Any, expected: Any) -> bool:
    try:
        return bool(TypeAdapter(type(expected)).validate_python(value) == expected)
    except ValidationError:
        return False
