"""Hugging Face's rotary fields, in the older spelling and the newer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import UsageError
from .types import Count, Positive, Settings, brief, canonical_keys, lower_case, validate


class _Linear(Settings):
    factor: Positive


class _Llama3(_Linear):
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count


class _Yarn(_Linear):
    original_max_position_embeddings: Count
    attention_factor: Positive | None = None
    beta_fast: Positive | None = None
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool | None = None


_SCALINGS: dict[str, type[Settings]] = {"default": Settings, "linear": _Linear, "llama3": _Llama3, "yarn": _Yarn}


def one_rope_spelling(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields` with `rope_parameters` rewritten as `rope_theta` and `rope_scaling`, so that either overrides either."""
    result = dict(fields)
    newer, older = result.pop("rope_parameters", None), result.get("rope_scaling")
    if newer is not None and older is not None and newer != older:
        raise UsageError("model.rope_scaling and model.rope_parameters are the same key; keep only one")
    given = older if newer is None else newer
    if given is None:
        return result | ({"rope_scaling": None} if "rope_parameters" in fields else {})
    if not isinstance(given, Mapping):
        raise UsageError(f"model.rope_scaling is {brief(given)}, but must be like {{rope_type: yarn, factor: 4}}")
    scaling = canonical_keys(given, {"type": "rope_type"}, "model.rope_scaling.")
    result.pop("rope_scaling", None)
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in scaling:
            result[name] = scaling.pop(name)
    return result | ({"rope_scaling": scaling} if scaling else {})


def checked_scaling(scaling: Mapping[str, Any] | None, max_positions: int) -> dict[str, Any] | None:
    """`rope_type` and that type's keys with numbers for values, or None for no scaling."""
    values = {name: value for name, value in (scaling or {}).items() if value is not None}
    if not values:
        return None
    rope_type = lower_case(values.pop("rope_type", None))
    if not isinstance(rope_type, str) or rope_type not in _SCALINGS:
        allowed = ", ".join(_SCALINGS)
        raise UsageError(f"model.rope_scaling.rope_type is {brief(rope_type)}, but must be one of {allowed}")
    if rope_type in ("yarn", "llama3"):
        values.setdefault("original_max_position_embeddings", max_positions)
    checked = validate(_SCALINGS[rope_type], values, "model.rope_scaling.").model_dump(exclude_none=True)
    if rope_type == "llama3" and checked["high_freq_factor"] <= checked["low_freq_factor"]:
        raise UsageError("model.rope_scaling.high_freq_factor must be above low_freq_factor")
    return None if rope_type == "default" else {"rope_type": rope_type, **checked}


def scaled_range(scaling: Mapping[str, Any] | None, max_positions: int) -> int:
    """The longest sequence that the positions are meant for."""
    if scaling is None or scaling["rope_type"] == "llama3":
        return max_positions
    return max(max_positions, int(scaling["factor"] * scaling.get("original_max_position_embeddings", max_positions)))
