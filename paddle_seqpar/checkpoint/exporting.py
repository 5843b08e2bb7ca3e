"""From a checkpoint of any layout to a folder that transformers loads. It needs no ranks and no Paddle."""

from __future__ import annotations

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from ..config.files import read_json
from ..config.hub import MODEL_FILES, generation_defaults, model_folder
from ..config.schema import Config, ConfigSource, load_config
from ..config.types import brief, user_path
from ..data import load_tokenizer
from ..data.prompts import chat_stops, special_ids
from ..errors import UsageError
from .blocks import read_box
from .huggingface import PretrainedWeights, Weight, name_table
from .huggingface.files import DTYPES, Read, write_weights
from .manifest import check_files, read_manifest
from .model_match import check_same_model, with_saved_head
from .run_folder import find_checkpoint, make_durable, warn_of_no_checkpoint, writing

SHARD_BYTES = 2 * 10**9

logger = logging.getLogger("paddle_seqpar")


def export(
    config: ConfigSource,
    export_dir: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    max_shard_size: int = SHARD_BYTES,
    overwrite: bool = False,
) -> None:
    """Writes the config's checkpoint, or else its pretrained weights, with the model's config and tokenizer.

    Call it in one process. The folder appears whole or not at all. `dtype` is the config's by default.
    """
    config = load_config(config)
    config = with_saved_head(config, find_checkpoint(config), warn=True)
    dtype = dtype or config.dtype
    if dtype not in DTYPES:
        raise UsageError(f"the dtype to export is {brief(dtype)}, but must be one of {', '.join(DTYPES)}")
    folder = Path(os.path.realpath(user_path(export_dir)))
    _check_target(config, folder, overwrite)
    tensors, read = _open_weights(config)
    tokenizer = load_tokenizer(config)
    with writing(f"export to {folder}"), _draft_of(folder, overwrite) as draft:
        write_weights(draft, tensors, read, dtype, max_shard_size)
        _write_configs(draft, config, dtype, chat_stops(config, tokenizer))
        tokenizer.save(draft)
        _tell_tokenizer_the_range(draft / "tokenizer_config.json", config)


def _open_weights(config: Config) -> tuple[dict[str, list[Weight]], Read]:
    table, checkpoint = name_table(config.architecture), find_checkpoint(config)
    if checkpoint is None:
        if not config.model_name_or_path:
            cause = f"({config.output_dir}) holds no checkpoint" if config.output_dir else "is not set"
            raise UsageError(
                f"there is nothing to export, as output_dir {cause}; "
                "train first, or name a checkpoint with --resume_from_checkpoint"
            )
        pretrained = PretrainedWeights.of(config)
        warn_of_no_checkpoint(config)
        logger.info(f"Exporting {config.model_name_or_path} untrained, as there is no checkpoint")
        pretrained.report()
        kept = {name: parts for name, parts in table.by_stored_name().items() if parts[0].name not in pretrained.fresh}
        return kept, lambda weight: pretrained.read(weight.name)

    manifest = read_manifest(checkpoint)
    check_same_model(checkpoint, manifest, config.architecture, {w.name: w.shape for w in table.weights})
    check_files(checkpoint, manifest, with_optimizer=False)
    logger.info(f"Exporting {checkpoint}")

    def read(weight: Weight) -> np.ndarray:
        whole = np.empty(weight.shape, np.float32)
        read_box(checkpoint, weight.name, manifest.weights[weight.name], [0] * whole.ndim, whole)
        return whole

    return table.by_stored_name(), read


def _check_target(config: Config, folder: Path, overwrite: bool) -> None:
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise UsageError(f"export_dir {folder} is a file; name a new folder")
    if folder == Path.cwd() or os.path.ismount(folder):
        raise UsageError(f"export_dir {folder} is the current folder or a mount point; name a new folder inside it")
    for source in {config.model_name_or_path, config.tokenizer_source} - {None, "bytes"}:
        if folder.samefile(model_folder(str(source))):
            raise UsageError(f"export_dir {folder} is where the model or its tokenizer comes from; name a new folder")
    for path in sorted(folder.iterdir()):
        if path.is_dir() or not any(fnmatchcase(path.name, pattern) for pattern in MODEL_FILES):
            raise UsageError(f"export_dir {folder} holds {brief(path.name)}, which no export wrote; name a new folder")
    if not overwrite and any(folder.iterdir()):
        raise UsageError(f"export_dir {folder} holds a model; name a new folder, or pass --overwrite_export_dir")


@contextmanager
def _draft_of(folder: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder that takes the place of `folder` if the block ends well."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(".partial", f".{folder.name[:100]}.", folder.parent))
    draft, replaced = scratch / "new", scratch / "old"
    try:
        draft.mkdir()
        yield draft
        for path in (*draft.iterdir(), draft):
            make_durable(path)
        if overwrite and folder.exists():
            folder.rename(replaced)
        draft.rename(folder)
        make_durable(folder.parent)
    finally:
        if replaced.exists() and not folder.exists():
            replaced.rename(folder)
        shutil.rmtree(scratch, ignore_errors=True)


def _write_configs(folder: Path, config: Config, dtype: str, stops: dict[str, Any]) -> None:
    special = special_ids(config)
    own_tokenizer = config.tokenizer_source == config.model_name_or_path
    _write_json(folder / "config.json", config.hf_fields | ({} if own_tokenizer else special) | {"torch_dtype": dtype})
    settings = generation_defaults(config.model_name_or_path) | special | stops
    settings.pop("_from_model_config", None)
    _write_json(folder / "generation_config.json", {name: v for name, v in settings.items() if v is not None})


def _tell_tokenizer_the_range(path: Path, config: Config) -> None:
    """Or pipelines would go on cutting their inputs at the length that the model had before it was extended."""
    settings = read_json(path) if path.exists() else {}
    length = settings.get("model_max_length")
    if isinstance(length, int) and length < config.position_range:
        _write_json(path, settings | {"model_max_length": config.position_range})


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
