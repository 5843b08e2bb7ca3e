"""A command's config: that of the checkpoint's run, under what the user has changed since. It needs no Paddle.

A key is changed if a flag gives it, or if the file gives it another value than it did in training. A key that is left
out keeps the run's value, unless it was deleted from the very file that the run was trained with.
"""

from __future__ import annotations

import json
import logging
import os
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from ..config.files import read_yaml
from ..config.keys import ALIASES, AdapterKeys, DataKeys, LayoutKeys, ModelKeys, ObjectiveKeys, OutputKeys
from ..config.paddleformers import translate_keys
from ..config.schema import Config, ConfigSource, load_config
from ..errors import UsageError
from ..values import brief, canonical_keys, user_path
from . import run_folder
from .manifest import Command, Manifest, RunRecord, read_manifest
from .run_record import COPIED_KEYS, NO_SETTINGS, copy_in, files_of, settings_of, stored_checksums
from .sources import keys_of

Purpose = Literal["train", "eval", "generate", "export", "needle"]

_CHOOSING = ("output_dir", "resume_from_checkpoint", "overwrite_output_dir")
_FOR_ONE_COMMAND = {*_CHOOSING, "allow_data_change", "do_train", "logging_dir"}
_LAYOUT = set(LayoutKeys.model_fields)
_OF_THE_MACHINE = {"kernel", "sharding", "data_cache_dir", "report_to"}
_OF_THE_MACHINE |= {"offload", "offload_dir", "offload_device_budget", "offload_model"}
_NOT_OF_THE_RESULT = {
    *_FOR_ONE_COMMAND,
    *_LAYOUT,
    *_OF_THE_MACHINE,
    *OutputKeys.model_fields,
    "chunk_size",
    "recompute",
    "skip_non_finite_steps",  # a run that lacked it has had no such step
}
_MEASURED = {name for keys in (ModelKeys, ObjectiveKeys, DataKeys) for name in keys.model_fields} - _OF_THE_MACHINE
_PATHS = {*COPIED_KEYS, "lora_path", "train_dataset_path", "eval_dataset_path", "offload_dir", "data_cache_dir"}
_RIVALS = ({"bf16", "fp16"}, {"max_steps", "num_train_epochs"}, {"warmup_steps", "warmup_ratio"})  # one sets both

logger = logging.getLogger("paddle_seqpar")


def recall(
    source: ConfigSource, purpose: Purpose, flags: Mapping[str, Any] | None = None, ranks: int | None = None
) -> Config:
    """The config to work with. Its `resume_from_checkpoint` is the checkpoint's path, or None if there is none.

    Outside training, `source` may also name a run's folder, a checkpoint, a model's folder or a model on the hub.
    `ranks` is how many are running already. A config that this function gave comes back as it is.
    """
    if isinstance(source, Config) and source.recalled:
        return source
    if purpose != "train" and isinstance(source, str | os.PathLike):
        source = keys_of(source) or source
    request = _Request(source, flags or {}, purpose, ranks)
    if purpose == "train":
        return request.to_train()
    if checkpoint := run_folder.find_checkpoint(request.places):
        return request.over(checkpoint, read_manifest(checkpoint))
    return request.alone()


def report(config: Config) -> None:
    """Logs what `recall` did. Call it on one rank."""
    for level, text in config.recalled.get("notes", ()):
        logger.log(level, text)


def measures_as_trained(config: Config) -> bool:
    """Whether an evaluation with this config can be compared with those of its run."""
    return not any(_root(name) in _MEASURED for name in config.recalled["changed"])


class _Request:
    """What the user asks for now. Keys are flat, with `model.` before a model's field."""

    def __init__(self, source: ConfigSource, flags: Mapping[str, Any], purpose: Purpose, ranks: int | None) -> None:
        self._purpose, self._ranks, self._flags, path = purpose, ranks, flags, None
        if isinstance(source, Config):
            source = source.model_dump(exclude_unset=True)
        elif not isinstance(source, Mapping):
            path = os.path.realpath(user_path(source))
            source = read_yaml(user_path(source))
        self._source = source
        self._file, self._flagged = _in_our_keys(source, flags)
        if "model" in canonical_keys(flags, ALIASES):  # it replaces all the file's fields
            self._flagged = {name: None for name in self._file if _root(name) == "model"} | self._flagged
        given = self._file | self._flagged
        self.places = load_config({name: given[name] for name in _CHOOSING if name in given})
        self._command = Command(
            file=path,
            file_keys={name: _checksum(value) for name, value in self._file.items()},
            overridden=sorted(set(map(_whole, self._flagged))),
            checksum=_checksum(sorted(item for item in given.items() if _identifies(item[0]))),
        )

    def alone(self) -> Config:
        config = load_config(self._source, self._flags)
        return _marked(config, None, {"command": self._command.model_dump(), "changed": []})

    def to_train(self) -> Config:
        """The same command continues its own unfinished run, whatever it said about starting."""
        places, asked = self.places, self.places.resume_from_checkpoint
        found = run_folder.checkpoints(places.output_dir) if places.output_dir else {}
        latest = found[max(found)] if found else None
        named = latest if asked == "latest" else Path(asked) if asked else None
        manifest = run_folder.readable_manifest(latest) if latest and asked != "latest" else None
        if latest and manifest and manifest.run:
            is_same = manifest.run.command.checksum == self._command.checksum
            if not (asked or places.overwrite_output_dir):
                try:
                    config = self.over(latest, manifest)
                except UsageError:  # its keys do not fit these
                    return self.alone()
                changed = [name for name in config.recalled["changed"] if name not in _NOT_OF_THE_RESULT]
                if changed:
                    raise run_folder.holds_another_run(latest, f", with another {', '.join(changed)}")
                if is_same or run_folder.is_unfinished(latest, manifest):
                    return config
            elif is_same:
                config = self.over(latest, manifest)
                if _has_work_left(config, latest, manifest) and (asked or _has_same_data(config, manifest)):
                    return config
        return self.over(named, read_manifest(named)) if named else self.alone()

    def over(self, checkpoint: Path, manifest: Manifest) -> Config:
        notes, progress, record = [], manifest.progress, manifest.run
        if self._purpose != "train" and run_folder.is_unfinished(checkpoint, manifest):
            place = f"step {progress.global_step:,} of {progress.total_steps:,}"
            notes.append((logging.WARNING, f"{checkpoint} is unfinished: it has the weights of {place}"))
        if record is None:
            config = _split_as_trained(
                load_config(self._source, self._older_data_keys(manifest) | dict(self._flags)), {}
            )
            changed = sorted(map(_whole, self._flagged))
            return _marked(
                config, checkpoint, {"command": self._command.model_dump(), "changed": changed, "notes": notes}
            )

        saved, edited = _flat_settings(record.config), self._edited(record)
        kept = self._kept(record, saved, edited)
        values = {name: _found(name, saved.get(name), record.folder) for name in kept}
        values |= {name: None for name in kept if _has_default(name, saved, record)}
        copies = self._copies(checkpoint, manifest, record, values, edited)
        config = _split_as_trained(load_config(self._source, self._overrides(values | copies)), saved)
        originals = {name: _as_json((self._file | values).get(name)) for name in copies}
        now = _flat_settings(settings_of(config) | originals)
        changed = sorted(n for n in edited - _FOR_ONE_COMMAND if now.get(n) != saved.get(n) and self._matters(n))

        if taken := [f"{name} {brief(values[name])}" for name in sorted(kept) if values[name] != self._file.get(name)]:
            notes.append((logging.INFO, f"As in the run of {checkpoint}: {', '.join(taken)}"))
        for name in sorted(copies.keys() & COPIED_KEYS.keys()):
            notes.append((logging.INFO, f"The files of {name} are gone or changed, so {copies[name]} is used"))
        for name in changed:
            if name != "seed":  # a resumed run keeps its own, and says so
                notes.append((logging.INFO, f"{name} is now {brief(now.get(name))}; it was {brief(saved.get(name))}"))
        command = self._command.model_copy(update={"overridden": sorted({*self._command.overridden, *kept})})
        recalled = {"command": command.model_dump(), "changed": changed, "notes": notes, "originals": originals}
        return _marked(config, checkpoint, recalled)

    def _edited(self, record: RunRecord) -> set[str]:
        then, now = record.command, self._command
        edited = {name for name, checksum in now.file_keys.items() if then.file_keys.get(name) != checksum}
        if now.file is not None and now.file == then.file:
            edited |= then.file_keys.keys() - now.file_keys.keys()
        return set(map(_whole, edited | self._flagged.keys()))

    def _kept(self, record: RunRecord, saved: Mapping[str, Any], edited: set[str]) -> set[str]:
        """The keys whose value in the run the file alone would not give."""
        kept = {name for name in saved if name not in self._file and not _has_default(name, saved, record)}
        kept |= set(record.command.overridden)
        partly_flagged = {_whole(name) for name in self._flagged if name != _whole(name)}
        replaced = edited - partly_flagged
        replaced |= {name for rivals in _RIVALS if any(self._sets(n, edited, saved) for n in rivals) for name in rivals}
        if self._sets("stage", edited, saved):
            replaced |= ObjectiveKeys.model_fields.keys()
        known = {name for name in kept if _root(name) in Config.model_fields}  # a later release may drop a key
        return {
            name for name in known - replaced - _FOR_ONE_COMMAND if self._matters(name) and self._fits(name, record)
        }

    def _sets(self, name: str, edited: Collection[str], saved: Mapping[str, Any]) -> bool:
        value = (self._file | self._flagged).get(name)
        return name in edited and bool(value) and str(value).lower() != str(saved.get(name)).lower()

    def _matters(self, name: str) -> bool:
        return self._purpose == "train" or name not in _LAYOUT | _OF_THE_MACHINE

    def _fits(self, name: str, record: RunRecord) -> bool:
        return name not in _LAYOUT or self._ranks in (None, record.ranks)

    def _overrides(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """`values` under the flags."""
        overrides = {name: value for name, value in values.items() if _root(name) != "model"}
        if fields := {name: value for name, value in values.items() if _root(name) == "model"}:
            model = {name: value for name, value in self._file.items() if _root(name) == "model"} | fields
            overrides["model"] = {name.removeprefix("model."): value for name, value in model.items()}
        return overrides | canonical_keys(self._flags, ALIASES)

    def _copies(
        self, checkpoint: Path, manifest: Manifest, record: RunRecord, values: dict[str, Any], edited: set[str]
    ) -> dict[str, Any]:
        """The checkpoint's own files stand in for those that are gone, and outside training for those that changed."""
        given = self._file | values | self._flagged
        copies: dict[str, Any] = {}
        for key in COPIED_KEYS:
            is_new = key in self._flagged or (key in edited and _as_json(given.get(key)) != record.config.get(key))
            if is_new or not (stored := stored_checksums(record, key)):
                continue
            present = files_of(key, given.get(key))
            is_same = stored == {name: zlib.crc32(content) for name, content in present.items()}
            if not present or not (is_same or self._purpose == "train"):
                copies[key] = copy_in(checkpoint, record, key)
        needs_base = manifest.adapters or (manifest.reference and self._purpose != "export")
        if needs_base and (copy := copies.pop("model_name_or_path", None)) and not given.get("tokenizer"):
            copies["tokenizer"] = copy
        start = None if "lora_path" in edited else given.get("lora_path")
        holds_all = self._purpose != "train" and manifest.adapters and not manifest.reference
        if holds_all and start and not os.path.isdir(start):  # the checkpoint has those adapters, trained further
            copies |= dict.fromkeys(AdapterKeys.model_fields)
        return copies

    def _older_data_keys(self, manifest: Manifest) -> dict[str, Any]:
        """Format 2 has no config, but its fingerprint has the keys that decided the samples."""
        saved = manifest.progress.data.fingerprint if manifest.progress.data and self._purpose == "train" else {}
        left_out = DataKeys.model_fields.keys() - self._file.keys() - self._flagged.keys()
        return {name: value for name, value in saved.items() if name in left_out and value != _default(name)}


def _marked(config: Config, checkpoint: Path | None, recalled: dict[str, Any]) -> Config:
    return config.model_copy(update={"resume_from_checkpoint": checkpoint and str(checkpoint), "recalled": recalled})


def _split_as_trained(config: Config, saved: Mapping[str, Any]) -> Config:
    """A run from before split_seed held out the last rows. Any others would have been trained on."""
    is_older = config.split and config.split_seed is None and "split_seed" not in saved
    return config.model_copy(update={"split_seed": -1}) if is_older else config


def _has_work_left(config: Config, checkpoint: Path, manifest: Manifest) -> bool:
    evaluated = manifest.progress.global_step in run_folder.logged(checkpoint.parent, "eval_loss")
    lacks_evaluation = config.evaluates_in_training and not (evaluated or manifest.progress.is_unfinished)
    return run_folder.is_unfinished(checkpoint, manifest) or lacks_evaluation


def _has_same_data(config: Config, manifest: Manifest) -> bool:
    from ..data.fingerprint import data_fingerprint  # NumPy must not load before a command has set its thread count

    return not (manifest.progress.data and manifest.progress.data.other_content(data_fingerprint(config)))


def _in_our_keys(file: Mapping[str, Any], flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    file, flags = canonical_keys(file, ALIASES), canonical_keys(flags, ALIASES)
    values, changes, _ = translate_keys(file, flags)
    with suppress(UsageError):  # the file as it reads alone, as the next command may have other flags
        values = translate_keys(file, {})[0]
    return _flat_settings(values), _flat_settings(changes)


def _flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    model = settings.get("model")
    fields = canonical_keys(model, {}, "model.") if isinstance(model, Mapping) else {}
    plain = {name: value for name, value in settings.items() if name != "model" and name not in NO_SETTINGS}
    return plain | {f"model.{name}": value for name, value in fields.items()}


def _root(name: str) -> str:
    return name.partition(".")[0]


def _whole(name: str) -> str:
    """The flat key of which a dotted flag, such as `model.rope_scaling.factor`, sets a part."""
    return ".".join(name.split(".")[:2]) if _root(name) == "model" else _root(name)


def _identifies(name: str) -> bool:
    return name == "resume_from_checkpoint" or name not in _NOT_OF_THE_RESULT


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str, skipkeys=True))


def _checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, default=str, skipkeys=True).encode())


def _default(name: str) -> Any:
    return _as_json(Config.model_fields[name].default)


def _has_default(name: str, saved: Mapping[str, Any], record: RunRecord) -> bool:
    """Whether the run left the key unset, and its default is still what it was."""
    return name in Config.model_fields and name not in record.given and saved.get(name) in (None, _default(name))


def _found(name: str, value: Any, folder: str) -> Any:
    """A relative path is looked for here first, as the project may have moved, and then where the run was started."""
    if name not in _PATHS or not value:
        return value
    if isinstance(value, list):
        return [_found(name, path, folder) for path in value]
    there = os.path.join(folder, str(value))
    here_exists, there_exists = (any(os.path.exists(f"{p}{end}") for end in ("", ".idx")) for p in (value, there))
    return there if there_exists and not here_exists else value
