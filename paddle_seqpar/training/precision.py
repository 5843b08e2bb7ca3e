"""The loss scale for float16."""

from __future__ import annotations

from dataclasses import dataclass

GROWTH_INTERVAL = 1000
MAX_LOSS_SCALE = 2.0**40


@dataclass
class LossScale:
    """Halves after an overflow, and doubles after `GROWTH_INTERVAL` steps without one."""

    value: float
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value = max(self.value / 2, min(self.value, 1.0))
        elif self.good_steps >= GROWTH_INTERVAL:
            self.value, self.good_steps = min(self.value * 2, MAX_LOSS_SCALE), 0
