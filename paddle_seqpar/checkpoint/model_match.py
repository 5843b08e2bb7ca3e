"""Whether a checkpoint was saved from a config's model, and what it adds to that config. It needs no Paddle."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.schema import Config, load_config
from ..data import load_tokenizer
from ..errors import UsageError
from ..families.architecture import Architecture
from ..families.parts.rope import one_rope_spelling
from ..values import brief, canonical_keys
from .manifest import Manifest, read_manifest

# Changing these is how a context is extended; the weights keep their meaning.
_CONTEXT_FIELDS = {"theta", "scaling", "position_range", "positions", "window"}
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_CONTEXT_KEYS = ("rope_theta", "rope_local_base_freq", "rope_scaling", "max_position_embeddings", *_WINDOW_KEYS)

logger = logging.getLogger("paddle_seqpar")


def architecture_fields(architecture: Any) -> dict[str, Any] | None:
    """As a manifest stores them; None for a user's own model."""
    return json.loads(json.dumps(architecture.facts())) if isinstance(architecture, Architecture) else None


def stated_context(config: Config) -> set[str]:
    """The fields under `model:` that set the rotary settings, their range or the windows."""
    return one_rope_spelling(canonical_keys(config.model, {})).keys() & _CONTEXT_KEYS


def has_same_context(manifest: Manifest, architecture: Any) -> bool:
    """Whether the same weights give the same logits: the rotary settings, their range and the windows are as saved."""
    saved, ours = manifest.architecture or {}, architecture_fields(architecture) or {}
    return all(saved.get(field, value) == value for field, value in ours.items() if field in _CONTEXT_FIELDS)


def check_same_model(
    path: Path, manifest: Manifest, architecture: Any, shapes: Mapping[str, Sequence[int]], may_extend: bool = True
) -> None:
    """`shapes` are those of the model's whole tensors, by name. `may_extend` allows other positions."""
    saved, ours = manifest.architecture or {}, architecture_fields(architecture) or {}
    for field, value in ours.items():
        if saved.get(field, value) == value:
            continue
        difference = f"{field} is {brief(saved[field])} there and {brief(value)} here"
        if field not in _CONTEXT_FIELDS:
            raise another_model(path, difference)
        if not may_extend:
            raise UsageError(
                f"{path} was trained with other positions: {difference}; "
                "under `model:`, give the run's values, or the new ones if they are meant"
            )
    if missing := shapes.keys() - manifest.weights.keys():
        raise another_model(path, f"it lacks {min(missing)}")
    if extra := manifest.weights.keys() - shapes.keys():
        raise another_model(path, f"it has {brief(min(extra))}, which this model lacks")
    for name, shape in shapes.items():
        if manifest.weights[name].shape != list(shape):
            raise another_model(path, f"{name} has shape {manifest.weights[name].shape} there and {list(shape)} here")


def with_saved_head(config: Config, checkpoint: Path | None) -> Config:
    """The config with what it leaves unsaid of the trained model: its classes, its vocabulary and its positions."""
    manifest = read_manifest(checkpoint) if checkpoint else None
    saved = (manifest and manifest.model) or {}
    if manifest and manifest.adapters and "lora" in config.model_fields_set and not config.lora:
        raise UsageError(
            f"lora is false, but {checkpoint} holds LoRA adapters; remove lora, or name another output_dir"
        )
    own = {name for name, value in canonical_keys(config.model, {}).items() if value is not None}
    ours = json.loads(json.dumps(config.hf_fields))  # as a manifest stores them
    stated = stated_context(config)
    head = {name: saved[name] for name in _CONTEXT_KEYS if name in saved and name not in stated}
    head = {name: value for name, value in head.items() if value != ours.get(name, value)}
    grew = saved.get("vocab_size", 0) > config.architecture.vocab_size
    if grew and config.model_name_or_path and "vocab_size" not in own:
        head["vocab_size"] = saved["vocab_size"]
    if "num_labels" in saved and "problem_type" in ours:  # the family can classify
        head |= {name: saved.get(name) for name in ("num_labels", "problem_type", "id2label") if name not in own}
        if own & {"id2label", "label2id"}:
            head["id2label"] = ours.get("id2label")
            if _renumbers(saved["id2label"], head["id2label"] or {}):
                raise UsageError(
                    f"model.id2label is {brief(head['id2label'])}, but {checkpoint} was trained with other numbers for "
                    f"these classes: {brief(saved['id2label'])}; give those, or remove id2label and label2id"
                )
    return load_config(config, {f"model.{name}": value for name, value in head.items()})


def with_head_to_train(config: Config, resumed: Path | None, warn: bool = False) -> Config:
    """A resumed run keeps its checkpoint's head. A new one gets a row for each id of a pretrained model's tokenizer."""
    if resumed:
        return with_saved_head(config, resumed)
    if not config.model_name_or_path or "vocab_size" in canonical_keys(config.model, {}):
        return config
    with suppress(UsageError):  # data that is already ids needs no tokenizer; other data says what is wrong with it
        ids, rows = load_tokenizer(config).vocab_size, config.architecture.vocab_size
        if ids > rows:
            if warn:
                logger.info(f"The tokenizer has {ids:,} ids and the model {rows:,}, so vocab_size grows to {ids:,}")
            return load_config(config, {"model.vocab_size": ids})
    return config


def _renumbers(saved: Mapping[str, str], given: Mapping[str, str]) -> bool:
    """A class may get another name, but not another number: the head's rows would then mean other classes."""
    numbers = {name.casefold(): number for number, name in saved.items()}
    return any(numbers.get(name.casefold(), number) != number for number, name in given.items())


def another_model(path: Path, difference: str) -> UsageError:
    return UsageError(f"{path} comes from another model: {difference}; use the model that it was saved from")
