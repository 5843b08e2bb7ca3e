"""What is checked and fetched once, before any rank starts its work."""

from __future__ import annotations

from typing import Literal

from ..spec.config import Config
from .display import current_display
from .ranks import launched_rank, prepare_process


def check_job(config: Config, split: Literal["train", "eval"]) -> None:
    """Refuses a bad layout, length or data file. This also tokenizes the data, which the ranks then find cached."""
    prepare_process(config)
    from ..data import open_samples  # NumPy reads the thread count as it loads

    if launched_rank() == 0 or config.architecture.rope is None:
        config.check_length()
    open_samples(config, split, progress=show_tokenizing, report=False)
    if split == "train" and config.has_eval_data:
        open_samples(config, "eval", progress=show_tokenizing, report=False)


def show_tokenizing(done: int, total: int) -> None:
    current_display().show_bytes("tokenizing", done, total)
