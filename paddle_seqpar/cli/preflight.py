"""What is checked and fetched once, before any rank starts its work."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from ..config.schema import Config
from .display import current_display
from .ranks import prepare_process


def check_job(config: Config, split: Literal["train", "eval"], checkpoint: Path | None) -> None:
    """Refuses a bad layout, length or data file. This also tokenizes the data, which the ranks then find cached."""
    prepare_process(config)
    from ..checkpoint.model_match import with_head_to_train, with_saved_head  # NumPy reads the thread count as it loads
    from ..data import open_samples
    from ..data.fingerprint import data_fingerprint

    config.check_length()
    config = (with_head_to_train if split == "train" else with_saved_head)(config, checkpoint)
    open_samples(config, split, progress=show_tokenizing, report=False)
    if split == "train":
        data_fingerprint(config)
    if split == "train" and config.evaluates_in_training:
        open_samples(config, "eval", progress=show_tokenizing, report=False)


def check_weights(config: Config, checkpoint: Path | None) -> None:
    """Refuses a checkpoint that is not whole or, without one, fetches and checks the pretrained weights."""
    prepare_process(config)
    from ..checkpoint.huggingface import PretrainedWeights
    from ..checkpoint.manifest import check_files, read_manifest

    manifest = read_manifest(checkpoint) if checkpoint else None
    if checkpoint and manifest:
        check_files(checkpoint, manifest, with_optimizer=False)
    if config.model_name_or_path and (manifest is None or manifest.adapters):
        PretrainedWeights.of(config)


def show_tokenizing(done: int, total: int) -> None:
    current_display().show_bytes("tokenizing", done, total)
