"""What a search needs of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..errors import UsageError


class Stepper(Protocol):
    """Texts of equal length, one a row, that grow a few tokens at a time. It starts with one empty row."""

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """Appends `tokens` `[rows, n]`, and gives the next token's logits `[rows, vocabulary]`, equal on all ranks."""

    def select(self, rows: Sequence[int]) -> None:
        """Goes on with these rows, in this order. A row may be named twice."""


def log_probabilities(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """float64, along the last axis."""
    if not np.isfinite(logits).all():
        raise UsageError("the model's logits are not finite; its training may have diverged, or fp16 overflowed")
    with np.errstate(over="ignore"):
        shifted = (logits.astype(np.float64) - logits.max(-1, keepdims=True)) / temperature
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest values, largest first. The earlier of two equal ones wins."""
    count = min(count, values.size)
    places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]
