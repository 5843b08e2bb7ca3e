"""The frequencies of rotary embedding, with the scalings that extend a model's context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import UsageError
from .architecture import Rope

_LENGTH = "original_max_position_embeddings"
# For each kind of scaling: the keys that it needs, and those that it may have.
_KEYS = {
    "default": ((), ()),
    "linear": (("factor",), (_LENGTH,)),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _LENGTH), ()),
    "yarn": (
        ("factor", _LENGTH),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


def rope_frequencies(rope: Rope) -> tuple[np.ndarray, float]:
    """Radians per position for each of the `dim / 2` pairs, in float64, and the factor on every cosine and sine."""
    if rope.dim < 2 or rope.dim % 2:
        raise UsageError(f"rotary embedding turns pairs, so its dimension must be even and positive, got {rope.dim}")
    kind, scaling = _checked(rope.scaling or {"rope_type": "default"})
    base = rope.theta ** -(np.arange(0, rope.dim, 2) / rope.dim)
    if kind == "default":
        return base, 1.0
    # Every scaling slows some share of each frequency by the factor; they differ in that share.
    slowed: np.ndarray | float = 1.0
    if kind == "llama3":
        turns = scaling[_LENGTH] * base / (2 * math.pi)
        slowed = 1 - _ramp(turns, scaling["low_freq_factor"], scaling["high_freq_factor"])
    elif kind == "yarn":
        slowed = _ramp(np.arange(base.size), *_yarn_band(rope, scaling))
    return base * (1 - slowed + slowed / scaling["factor"]), _yarn_gain(scaling) if kind == "yarn" else 1.0


def _checked(scaling: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    given = {key: value for key, value in scaling.items() if value is not None}
    kind = str(given.pop("rope_type", given.pop("type", None))).lower()
    if kind not in _KEYS:
        raise UsageError(f"rope scaling has rope_type {kind!r}; use one of {', '.join(_KEYS)}")
    needed, optional = _KEYS[kind]
    if missing := [key for key in needed if key not in given]:
        raise UsageError(f"{kind} rope scaling needs {', '.join(missing)}")
    if unknown := [key for key in given if key not in needed + optional]:
        raise UsageError(f"{kind} rope scaling has no {unknown[0]}; its keys are {', '.join(needed + optional)}")
    return kind, given


def _ramp(x: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((x - low) / max(high - low, 1e-3), 0, 1)


def _yarn_band(rope: Rope, scaling: Mapping[str, Any]) -> tuple[float, float]:
    def pair_that_makes(turns: float) -> float:
        return rope.dim / 2 * math.log(scaling[_LENGTH] / (2 * math.pi * turns), rope.theta)

    low, high = pair_that_makes(scaling.get("beta_fast", 32)), pair_that_makes(scaling.get("beta_slow", 1))
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, rope.dim - 1)


def _yarn_gain(scaling: Mapping[str, Any]) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(scaling["factor"], 1))

    if "attention_factor" in scaling:
        return float(scaling["attention_factor"])
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return gain(scaling["mscale"]) / gain(scaling["mscale_all_dim"])
    return gain(1)
