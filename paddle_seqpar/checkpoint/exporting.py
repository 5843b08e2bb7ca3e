"""From a checkpoint of any layout to a folder that transformers loads. It needs no ranks and no Paddle."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from ..config.files import read_json
from ..config.hub import MODEL_FILES, PROCESSOR_FILES, generation_defaults, model_folder
from ..config.schema import Config, ConfigSource
from ..data import load_tokenizer
from ..data.objectives import objective_data
from ..data.prompts import chat_stops, special_ids
from ..durable import publish
from ..errors import UsageError
from ..families import FAMILIES
from ..families.names import Weight, by_stored_name
from ..values import brief, user_path
from .adapters import AdapterWeights, check_same_base, stored_adapters
from .boxes import read_whole
from .checksums import checksums_of
from .huggingface import PretrainedWeights
from .huggingface.files import DTYPES, Read, write_weights
from .huggingface.peft import read_peft, write_peft
from .huggingface.reader import stored_architecture
from .manifest import SAMPLED_ELEMENTS, Adapters, WeightSamples, check_files, read_manifest
from .model_match import check_same_model, with_saved_head
from .recall import recall, report
from .run_folder import find_checkpoint, writing

SHARD_BYTES = 2 * 10**9
# The shapes of the adapters' own tensors say it.
_NOT_OF_THE_BASE = {"vocab_size"}

logger = logging.getLogger("paddle_seqpar")


def export(
    config: ConfigSource,
    export_dir: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    max_shard_size: int = SHARD_BYTES,
    overwrite: bool = False,
    merge_lora: bool = True,
) -> None:
    """Writes the config's checkpoint, or else its pretrained weights, with the model's config and tokenizer.

    Call it in one process. The folder appears whole or not at all. `dtype` is the config's by default. LoRA's
    adapters are added into the weights or, with `merge_lora=False`, written alone, as a folder that peft loads.
    """
    config = recall(config, "export")
    report(config)
    config = with_saved_head(config, find_checkpoint(config))
    dtype = dtype or config.dtype
    if dtype not in DTYPES:
        raise UsageError(f"the dtype to export is {brief(dtype)}, but must be one of {', '.join(DTYPES)}")
    folder = Path(os.path.realpath(user_path(export_dir)))
    _check_target(config, folder, overwrite)
    tensors, read, adapters = _open_weights(config)
    if not (merge_lora or adapters):
        raise UsageError("merge_lora is false, but there are no LoRA adapters to export; train with lora: true first")

    def merged(weight: Weight) -> np.ndarray:
        return adapters.merged(weight.name, lambda: read(weight)) if adapters else read(weight)

    tokenizer = load_tokenizer(config)
    if adapters and not merge_lora:
        _check_peft_can_load(config, adapters, tokenizer.vocab_size)
    with writing(f"export to {folder}"), _draft_of(folder, overwrite) as draft:
        if adapters and not merge_lora:
            write_peft(draft, config, adapters, dtype)
        else:
            _write_configs(draft, config, dtype, chat_stops(config, tokenizer))
            kept = []
            if source := _source_to_follow(config):
                tensors, kept = by_stored_name(source.weights), source.kept
                for name in PROCESSOR_FILES:
                    if (source.folder / name).is_file():
                        shutil.copyfile(source.folder / name, draft / name)
            write_weights(draft, tensors, merged, dtype, max_shard_size, kept)
        tokenizer.save(draft)
        _tell_tokenizer_the_range(draft / "tokenizer_config.json", config)


def _source_to_follow(config: Config) -> PretrainedWeights | None:
    """The pretrained files, if they hold tensors to copy or could have the experts in either layout."""
    model = config.architecture
    if not (config.model_name_or_path and (model.names.kept or any(w.stored != w.loaded for w in model.weights))):
        return None
    try:
        return PretrainedWeights.of(config)
    except UsageError as error:
        gone, count = config.recalled.get("originals", {}).get("model_name_or_path"), model.names.predictors
        if model.fields.get("wrapper"):
            lacking, other_remedy = "vision tower", ""
        elif count and model.fields.get(count) != 0:  # some folders have such a layer, and do not count it
            lacking = "layers that predict further tokens, if it has any"
            other_remedy = f", or export without them, as transformers does not read them, with --model.{count} 0"
        else:
            return None  # a checkpoint is whole without them
        raise UsageError(
            f"{f'{gone} is gone or has changed' if gone else error}. A checkpoint lacks the base model's {lacking}; "
            f"give that model with --model_name_or_path{other_remedy}"
        ) from None


def _open_weights(config: Config) -> tuple[dict[str, list[Weight]], Read, AdapterWeights | None]:
    """The tensors to write, how to read each without any adapters, and those."""
    weights, checkpoint = config.architecture.weights, find_checkpoint(config)
    if checkpoint is None:
        if not config.model_name_or_path:
            raise UsageError(
                "there is nothing to export, as output_dir is not set; "
                "train first, or name a checkpoint with --resume_from_checkpoint"
            )
        pretrained, adapters = PretrainedWeights.of(config), read_peft(config) if config.lora_path else None
        state = f"with the adapters of {config.lora_path}" if adapters else "untrained"
        logger.info(f"Exporting {config.model_name_or_path} {state}, as there is no checkpoint")
        pretrained.report()
        absent = set(pretrained.fresh).difference(adapters.tensors if adapters else ())
        kept = {name: parts for name, parts in by_stored_name(weights).items() if parts[0].name not in absent}
        return kept, lambda weight: pretrained.read(weight.name), adapters

    manifest = read_manifest(checkpoint)
    base = manifest.adapters.base_weights.values if manifest.adapters else {}
    shapes: dict[str, Sequence[int]] = {w.name: w.shape for w in weights if w.name not in base}
    saved = stored_adapters(checkpoint, manifest)
    for weight in weights:
        if adapter := saved.get(layer := weight.name.removesuffix(".weight")):
            shapes[f"{layer}.lora_A"] = *weight.shape[:-1], adapter.rank
            shapes[f"{layer}.lora_B"] = *weight.shape[:-2], adapter.rank, weight.shape[-1]
    check_same_model(checkpoint, manifest, config.architecture, shapes)
    check_files(checkpoint, manifest, with_optimizer=False)
    logger.info(f"Exporting {checkpoint}")
    if manifest.adapters:
        read = _open_base(config, checkpoint, manifest.adapters)
        return by_stored_name(weights), read, AdapterWeights.of_checkpoint(checkpoint, manifest)
    return by_stored_name(weights), lambda w: read_whole(checkpoint, w.name, manifest.weights[w.name]), None


def _open_base(config: Config, checkpoint: Path, record: Adapters) -> Read:
    """The weights that the checkpoint's adapters were trained on: the pretrained ones, and those drawn from a seed."""
    model, pretrained = config.architecture, PretrainedWeights.of(config) if config.model_name_or_path else None

    def read(weight: Weight) -> np.ndarray:
        if pretrained and weight.name not in pretrained.fresh:
            return pretrained.read(weight.name)
        return model.initial(weight.name, record.seed or 0, tuple(slice(0, size) for size in weight.shape))

    samples, checksums = {}, {}
    for weight in model.weights:
        if weight.name in record.base_weights.values:
            whole = read(weight)
            samples[weight.name] = np.nan_to_num(whole.ravel()[: min(SAMPLED_ELEMENTS, weight.shape[-1])]).tolist()
            checksums[weight.name] = checksums_of(whole, [0] * whole.ndim)
    check_same_base(checkpoint, record, WeightSamples(precision=0.0, values=samples, checksums=checksums))
    return read


def _check_peft_can_load(config: Config, adapters: AdapterWeights, tokens: int) -> None:
    """A peft folder has no model config. peft builds the base as it is stored, and resizes it for the tokenizer."""

    def refusal(cause: str) -> UsageError:
        return UsageError(f"peft could not rebuild this model from adapters: {cause}; export with --merge_lora true")

    if not config.model_name_or_path:
        raise refusal("its base weights were drawn from a seed")
    ours, stored, pretrained = config.architecture, stored_architecture(config), PretrainedWeights.of(config)
    base = (dataclasses.replace(stored, head=ours.head) if objective_data(config).has_own_head else stored).facts()
    for field, value in ours.facts().items():
        if value != base.get(field) and field not in _NOT_OF_THE_BASE:
            raise refusal(f"{field} is {brief(value)} here and {brief(base.get(field))} in the base model")
    if lacking := [name for name in (*pretrained.fresh, *pretrained.grown) if name not in adapters.tensors]:
        raise refusal(f"neither they nor the base model hold all of {lacking[0]}")
    if ours.vocab_size != stored.vocab_size:
        if ours.vocab_size != tokens or config.tokenizer_source == "bytes":
            raise refusal(f"vocab_size is {ours.vocab_size}, which is neither the base model's nor the tokenizer's")
        logger.info(f"Load these adapters with peft's AutoPeftModel classes, which resize the base to {tokens} tokens")


def _check_target(config: Config, folder: Path, overwrite: bool) -> None:
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise UsageError(f"export_dir {folder} is a file; name a new folder")
    if folder == Path.cwd() or os.path.ismount(folder):
        raise UsageError(f"export_dir {folder} is the current folder or a mount point; name a new folder inside it")
    for source in {config.model_name_or_path, config.tokenizer_source, config.lora_path} - {None, "bytes"}:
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
        publish(draft, folder, aside=replaced if overwrite else None)
    finally:
        if replaced.exists() and not folder.exists():
            replaced.rename(folder)
        shutil.rmtree(scratch, ignore_errors=True)


def _write_configs(folder: Path, config: Config, dtype: str, stops: dict[str, Any]) -> None:
    special = special_ids(config)
    own_tokenizer = config.tokenizer_source == config.model_name_or_path
    fields = config.hf_fields | ({} if own_tokenizer else special) | {"torch_dtype": dtype}
    _write_json(folder / "config.json", FAMILIES[fields["model_type"]].nested(fields))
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
