"""The learning rate as a function of the steps taken, so that a checkpoint needs no state for it."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..config.schema import Config

Schedule = Callable[[int], float]

_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
}


def make_schedule(config: Config, total_steps: int | None) -> Schedule:
    """Rises from 0 over the warm-up, then decays to `min_lr` at `total_steps`. With no end, it stays at its peak."""
    warmup = config.warmup_steps or math.ceil(config.warmup_ratio * (total_steps or 0))
    decay = _DECAYS[config.lr_scheduler_type]

    def learning_rate(steps_taken: int) -> float:
        if steps_taken < warmup:
            return config.learning_rate * steps_taken / warmup
        progress = min(1.0, (steps_taken - warmup) / max(1, total_steps - warmup)) if total_steps else 0.0
        return config.min_lr + (config.learning_rate - config.min_lr) * decay(progress)

    return learning_rate
