"""Process-wide settings that make a CPU rank faster. Only the commands apply them, never an import."""

from __future__ import annotations


def tune_process() -> None:
    """Call once, before the first tensor is made."""
