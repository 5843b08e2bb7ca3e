"""Whether a checkpoint was saved from a given model. It needs no Paddle."""

from __future__ import annotations

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.schema import Config, load_config
from ..config.types import brief, canonical_keys
from ..errors import UsageError
from .manifest import Manifest, read_manifest

# Changing these is how a context is extended or a run is tuned; the weights keep their meaning.
_DROPOUTS = {f"{place}_dropout" for place in ("attention", "hidden", "embedding", "activation", "head")}
_FREE_FIELDS = {"init_std", "bos_token_id", "eos_token_ids", "problem", *_DROPOUTS}
_CONTEXT_FIELDS = {"rope", "max_positions", "windows"}

logger = logging.getLogger("paddle_seqpar")


def architecture_fields(architecture: Any) -> dict[str, Any] | None:
    """As a manifest stores them; None for a user's own model."""
    if not dataclasses.is_dataclass(architecture) or isinstance(architecture, type):
        return None
    return json.loads(json.dumps(dataclasses.asdict(architecture), default=str))


def check_same_model(
    path: Path, manifest: Manifest, architecture: Any, shapes: Mapping[str, Sequence[int]], warn: bool = True
) -> None:
    """`shapes` are those of the model's whole tensors, by name."""
    saved, ours = manifest.architecture or {}, architecture_fields(architecture) or {}
    for field, value in ours.items():
        if saved.get(field, value) == value or field in _FREE_FIELDS:
            continue
        difference = f"{field} is {brief(saved[field])} there and {brief(value)} here"
        if field not in _CONTEXT_FIELDS:
            raise another_model(path, difference)
        if warn:
            logger.warning(f"{path} was trained with other positions: {difference}")
    if missing := shapes.keys() - manifest.weights.keys():
        raise another_model(path, f"it lacks {min(missing)}")
    if extra := manifest.weights.keys() - shapes.keys():
        raise another_model(path, f"it has {brief(min(extra))}, which this model lacks")
    for name, shape in shapes.items():
        if manifest.weights[name].shape != list(shape):
            raise another_model(path, f"{name} has shape {manifest.weights[name].shape} there and {list(shape)} here")


def with_saved_classifier(config: Config, checkpoint: Path | None) -> Config:
    """The config with the checkpoint's classes, which training may have taken from its data."""
    saved = (read_manifest(checkpoint).model or {}) if checkpoint and not config.architecture.causal else {}
    own = {name for name, value in canonical_keys(config.model, {}).items() if value is not None}
    head = [name for name in ("num_labels", "problem_type", "id2label") if name not in own and "num_labels" in saved]
    return load_config(config, {f"model.{name}": saved.get(name) for name in head})


def another_model(path: Path, difference: str) -> UsageError:
    return UsageError(f"{path} comes from another model: {difference}; use the model that it was saved from")
