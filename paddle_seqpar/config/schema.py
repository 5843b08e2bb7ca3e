"""The settings of a run, checked as a whole before any rank starts."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydantic import Field, model_validator

from ..errors import UsageError
from ..families import FAMILIES, Family
from ..families.architecture import Architecture
from ..values import brief, canonical_keys, user_path, validate
from .files import read_yaml
from .keys import (
    ALIASES,
    OTHER_NAMES,
    AdapterKeys,
    DataKeys,
    LayoutKeys,
    MemoryKeys,
    ModelKeys,
    ObjectiveKeys,
    OutputKeys,
    StepKeys,
)
from .model import resolve_family, unused_fields
from .paddleformers import refuse_other_results, translate_keys

BYTE_EOS_ID = 256
BYTE_PAD_ID = 257
_USUAL_LENGTH = 4096
MAX_RANKS = 2**16

_ADAPTER_KEYS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_target_modules")
_EVALUATING_KEYS = ("eval_on_start", "metric_for_best_model", "load_best_model_at_end", "early_stopping_patience")


class Config(OutputKeys, StepKeys, MemoryKeys, LayoutKeys, DataKeys, ObjectiveKeys, AdapterKeys, ModelKeys):
    """All the keys. Make one with `load_config`; each command `require`s the ones that it needs."""

    keys_without_effect: dict[str, str] = Field(default={})  # PaddleFormers' keys that were given, with the reason
    recalled: dict[str, Any] = Field(default={})  # no setting: what checkpoint.recall found, on its way to the ranks

    @property
    def has_model(self) -> bool:
        return bool(self.model or self.model_name_or_path)

    @property
    def has_eval_data(self) -> bool:
        return bool(self.eval_dataset_path or (self.split and self.split[1]))

    @property
    def evaluates_in_training(self) -> bool:
        asked = self.has_eval_data or self.eval_steps or self.evaluation_strategy == "epoch"
        return bool(asked or self.eval_on_start or self.best_metric) and self.evaluation_strategy != "no"

    @property
    def best_metric(self) -> str | None:
        """The figure by which the run chooses a checkpoint, if it does."""
        implied = self.load_best_model_at_end or self.early_stopping_patience
        name = self.metric_for_best_model or ("loss" if implied else None)
        return name and f"eval_{name.removeprefix('eval_')}"

    @property
    def has_adapters(self) -> bool:
        return self.lora or bool(self.lora_path)

    @property
    def architecture(self) -> Architecture:
        return self._described[1]

    @property
    def hf_fields(self) -> dict[str, Any]:
        """The model as a complete config.json, which is also a valid `model:`."""
        return self._described[0].config_json()

    @property
    def tokenizer_source(self) -> str:
        """`bytes`, a folder or a hub name."""
        source = self.tokenizer or self.model_name_or_path or "bytes"
        return "bytes" if source.lower() == "bytes" else source

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.bf16 else "float16" if self.fp16 else "float32"

    @property
    def splits_weights(self) -> bool:
        return self.sharding == "stage3" or self.offload_model

    @property
    def position_range(self) -> int:
        """The longest sequence that the model's positions are meant for."""
        return self.architecture.position_range

    @property
    def sequence_length(self) -> int:
        """What rows are packed to. Without max_seq_len, a labelled document that is longer gets a row of its own."""
        return self.max_seq_len or min(_USUAL_LENGTH, self.position_range if self.has_model else _USUAL_LENGTH)

    @property
    def world_size(self) -> int:
        """The ranks that the degrees ask for."""
        return math.prod(self._degrees().values())

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Config:
        copy = super().model_copy(update=update, deep=deep)
        if ModelKeys.model_fields.keys() & (update or {}):
            vars(copy).pop("_described", None)
        return copy

    def require(self, purpose: str, *keys: str) -> None:
        for name in keys:
            if getattr(self, name) in (None, (), False):
                raise UsageError(f"{purpose} needs {name}; set it in the config or pass --{name}")

    def require_next_token_loss(self, purpose: str) -> None:
        if self.stage == "dpo" or not self.architecture.is_language_model:
            raise UsageError(f"{purpose} needs a decoder's loss on text or chats; use such a model, with stage: sft")

    def check_world_size(self, ranks: int) -> None:
        """Refuses degrees that do not fit the `ranks` that a launcher started. An unset dp takes the other ranks."""
        exact = "data_parallel_size" in self.model_fields_set
        if ranks != self.world_size if exact else ranks % self.world_size:
            degrees = " x ".join(f"{name} {size}" for name, size in self._degrees().items() if size > 1)
            need = f"{'exactly' if exact else 'a multiple of'} {self.world_size}"
            raise UsageError(
                f"the launcher started {ranks} ranks, but {degrees or 'data_parallel_size 1'} needs {need}; "
                "change the degrees or the number of ranks"
            )

    def for_ranks(self, ranks: int) -> Config:
        """As in PaddleFormers, `sharding` without a degree splits over the ranks that the other degrees leave."""
        given = self.model_fields_set & {"sharding", "sharding_parallel_size", "data_parallel_size"}
        if given != {"sharding"} or ranks % self.world_size:
            return self
        return self.model_copy(update={"sharding_parallel_size": ranks // self.world_size})

    def unused_keys(self) -> dict[str, str]:
        """The keys that were given and change nothing here, each with the reason. None of them asks for a result."""
        conditions = {
            "offload_dir": (self.offload != "disk", "offload is not disk"),
            "offload_device_budget": (self.offload == "none", "offload is none"),
            **dict.fromkeys(_ADAPTER_KEYS, (not self.has_adapters, "lora is false")),
            "router_aux_loss_coef": (
                self.router_aux_loss_coef and self.has_model and not self.architecture.router,
                "the model has no experts",
            ),
            "scale_loss": (not self.fp16, "fp16 is false"),
            "min_lr": (self.lr_scheduler_type == "constant", "lr_scheduler_type is constant"),
            "warmup_ratio": (self.warmup_steps, "warmup_steps is set"),
            "num_train_epochs": (self.max_steps, "max_steps is set"),
            "eval_steps": (self.evaluation_strategy != "steps", f"evaluation_strategy is {self.evaluation_strategy}"),
            "save_steps": (self.save_strategy != "steps", f"save_strategy is {self.save_strategy}"),
            "split_seed": (not self.split, "split is not set"),
            "logging_dir": (not self.report_to, "report_to is not set"),
            "run_name": (not {"wandb", "swanlab"} & {*self.report_to}, "report_to has neither wandb nor swanlab"),
        }
        return self.keys_without_effect | self._changed_in_vain(conditions)

    def _changed_in_vain(self, conditions: Mapping[str, tuple[Any, str]]) -> dict[str, str]:
        changed = (name for name in conditions if getattr(self, name) != Config.model_fields[name].default)
        return {name: conditions[name][1] for name in changed if conditions[name][0]}

    def _refuse_unmet_keys(self) -> None:
        """Refuses each key that asks for another result than the run would give."""
        is_dpo = self.stage == "dpo"
        conditions: dict[str, tuple[Any, str]] = {
            **dict.fromkeys(("beta", "loss_type", "sft_loss_ratio"), (not is_dpo, "it needs stage: dpo")),
            "label_smoothing": (
                not is_dpo or self.loss_type not in ("sigmoid", "simpo"),
                "only DPO's sigmoid and simpo losses are smoothed",
            ),
            "simpo_gamma": (not is_dpo or self.loss_type != "simpo", "it needs stage: dpo and loss_type: simpo"),
            "lora_target_modules": (self.lora_path, "lora_path decides the layers"),
            "compute_accuracy": (is_dpo, "DPO reports rewards/accuracies"),
            "lr_scheduler_kwargs": (self.lr_scheduler_type != "wsd", "it needs lr_scheduler_type: wsd"),
            "max_eval_samples": (self.split and self.split[1], "split decides the evaluation data"),
            "greater_is_better": (not self.best_metric, "it needs metric_for_best_model"),
            "early_stopping_threshold": (not self.early_stopping_patience, "it needs early_stopping_patience"),
            **dict.fromkeys(_EVALUATING_KEYS, (self.evaluation_strategy == "no", "evaluation is turned off")),
        }
        if self.evaluation_strategy == "steps":
            conditions["early_stopping_patience"] = not self.eval_steps, "without eval_steps, only the end is evaluated"
        unmet = {}
        if self.has_model:
            family, model = self._described
            unmet = unused_fields(self.model, family, self.dtype)
            conditions |= {
                "mlm_probability": (
                    model.task not in ("masked_lm", "seq2seq_lm"),
                    "only BERT and T5 pre-train with it",
                ),
                "mean_noise_span_length": (model.task != "seq2seq_lm", "only T5 pre-trains with it"),
                "chat_template": (not model.is_language_model, "only decoders read chats"),
            }
        unmet |= self._changed_in_vain(conditions)
        if not self.lora_path and "lora" not in self.model_fields_set:
            unmet |= {name: "it needs lora: true" for name in _ADAPTER_KEYS if name in self.model_fields_set}
        if unmet:
            faults = (f"{name} would have no effect ({reason})" for name, reason in unmet.items())
            raise UsageError(f"{'; also, '.join(faults)}; change that, or remove the key")

    def _degrees(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in LayoutKeys.model_fields if name.endswith("parallel_size")}

    @cached_property
    def _described(self) -> tuple[Family, Architecture]:
        """config.json is read once, so a config means one model for as long as it lives."""
        family = self._family()
        return family, family.architecture()

    def _family(self) -> Family:
        if not self.has_model:
            raise UsageError("the config has no model; set `model:` (with model_type) or model_name_or_path")
        family = resolve_family(self.model, self.model_name_or_path)
        if self.tokenizer_source != "bytes":
            return family
        # The family's default special ids would be ordinary bytes here.
        eos, pad = (token if token < family.vocab_size else None for token in (BYTE_EOS_ID, BYTE_PAD_ID))
        return family.with_ids(
            {"bos_token_id": None, "eos_token_id": eos, "pad_token_id": pad, "decoder_start_token_id": pad}
        )

    @model_validator(mode="after")
    def _check_together(self) -> Config:
        if self.bf16 and self.fp16:
            raise UsageError("bf16 and fp16 are both true; choose one")
        if self.offload_model and self.offload == "none":
            raise UsageError("offload_model is true, but offload is none; set offload to host or disk")
        if self.lora_path and "lora" in self.model_fields_set and not self.lora:
            raise UsageError("lora is false, but lora_path is set; remove one of them")
        if self.min_lr > self.learning_rate:
            raise UsageError(f"min_lr is {self.min_lr}, but must not be above learning_rate ({self.learning_rate})")
        if self.max_seq_len == 1:
            raise UsageError("max_seq_len is 1, but must be at least 2")
        weights, paths = self.train_dataset_prob, self.train_dataset_path
        if weights and (len(weights) != len(paths) or not any(weights)):
            raise UsageError(
                f"train_dataset_prob is {brief(list(weights))}, but needs one weight for each of the {len(paths)} "
                "paths in the list train_dataset_path, not all zero"
            )
        if self.split and (len(self.split) not in (2, 3) or not any(self.split)):
            raise UsageError(f"split is {brief(list(self.split))}, but must be 2 or 3 shares, like 98,2,0")
        if self.split and self.split[1] and self.eval_dataset_path:
            raise UsageError("split and eval_dataset_path both give evaluation data; keep only one")
        if self.has_model and self.stage == "dpo" and not self.architecture.is_language_model:
            raise UsageError(f"stage is dpo, which needs a decoder, but the model is {self.architecture.model_type}")
        if self.world_size > MAX_RANKS:
            raise UsageError(f"the degrees give {self.world_size:,} ranks, which do not fit the limit of {MAX_RANKS:,}")
        if self.has_model:
            self._check_layout(self.architecture)
        self._refuse_unmet_keys()
        return self

    def _check_layout(self, model: Architecture) -> None:
        model.check(self.tensor_model_parallel_size)
        if (pp := self.pipeline_model_parallel_size) > model.num_layers:
            raise UsageError(
                f"pipeline_model_parallel_size is {pp}, but must not be above the model's {model.num_layers} layers"
            )


ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | None = None) -> Config:
    """A checked Config from a YAML path, a mapping or another Config. Nested keys in `overrides` are dotted."""
    if isinstance(source, Config):
        if not overrides:
            return source
        source = source.model_dump(exclude_unset=True)
    elif not isinstance(source, Mapping):
        source = read_yaml(user_path(source))
    file, flags = canonical_keys(source, ALIASES), canonical_keys(overrides or {}, ALIASES)
    refuse_other_results(file | flags)
    values, changes, unused = translate_keys(file, flags)
    changes |= {f"keys_without_effect.{name}": reason for name, reason in unused.items()}
    for name, value in changes.items():
        values = _with_value(values, name.split(".", 1 if name.startswith("lr_multipliers.") else 3), value)
    of_models = {name for family in FAMILIES.values() for name in family.model_fields} - Config.model_fields.keys()
    misplaced = [name for name in values if name in of_models]
    faults = [f"{name} belongs to the model: indent it under `model:`, or pass --model.{name}" for name in misplaced]
    faults += [f"unknown key {name!r}; ours is {OTHER_NAMES[name]}" for name in values if name in OTHER_NAMES]
    named = of_models | OTHER_NAMES.keys()
    # A key left empty takes its default.
    kept = {k: v for k, v in values.items() if k not in named and (v is not None or k not in Config.model_fields)}
    return validate(Config, kept, faults=faults)


def _with_value(values: Any, path: list[str], value: Any) -> dict[str, Any]:
    result = dict(values) if isinstance(values, Mapping) else {}
    result[path[0]] = _with_value(result.get(path[0]), path[1:], value) if path[1:] else value
    return result
