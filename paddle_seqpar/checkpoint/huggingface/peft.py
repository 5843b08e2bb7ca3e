"""A folder of LoRA adapters as the peft library reads and writes it."""

from __future__ import annotations

import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...config.files import read_json
from ...config.hub import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME, model_folder
from ...config.schema import Config
from ...config.types import brief
from ...errors import UsageError
from ..adapters import MATRICES, Adapter, AdapterWeights, matrix_names
from .files import DTYPES, FileTensor, save_tensors, tensors_in
from .names import NameTable, Weight, name_table, stored_shape

_PREFIX = "base_model.model."
_CLASSIFIER = "head.output."
# The fields that are read, that the tensors' names and shapes repeat, or that change nothing. Others must be off.
_KNOWN_FIELDS = {
    *("peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
}
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}  # the base stays

logger = logging.getLogger("paddle_seqpar")


def read_peft(config: Config, warn: bool = False) -> AdapterWeights:
    """The adapters of `lora_path`, under our names. GPT-2's `c_attn` gives q, k and v each a copy of its `lora_A`."""
    folder = model_folder(str(config.lora_path), [ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME])
    for name in (ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME):
        if not (folder / name).is_file():
            raise UsageError(
                f"lora_path {folder} has no {name}; give a folder that peft's save_pretrained or `export --merge_lora "
                "false` wrote. Pickled weights are never loaded, and a checkpoint goes in resume_from_checkpoint"
            )
    settings, table = _Settings(folder / ADAPTER_CONFIG_NAME), name_table(config.architecture)
    found = {
        name.removeprefix(_PREFIX).removeprefix(table.prefix): tensor
        for name, tensor in tensors_in(folder / ADAPTER_WEIGHTS_NAME).items()
    }
    adapters, tensors = {}, {}
    for module, parts in _linears(table).items():
        names = [f"{module.removeprefix(table.prefix)}.{matrix}.weight" for matrix in MATRICES]
        if found.keys() >= set(names):
            adapter, widths = settings.adapter(module), [part.shape[1] for part in parts]
            a = _values(found.pop(names[0]), (adapter.rank, parts[0].shape[0])).T
            b = _values(found.pop(names[1]), (sum(widths), adapter.rank)).T
            for layer, part in zip(map(_layer, parts), np.split(b, np.cumsum(widths)[:-1], axis=1)):
                adapters[layer], tensors[f"{layer}.lora_A"], tensors[f"{layer}.lora_B"] = adapter, a, part
    for weight in table.weights:
        if weight.name.startswith(_CLASSIFIER) and weight.stored in found:
            tensors[weight.name] = _values(found.pop(weight.stored), stored_shape([weight])).T
    if found or not adapters:
        what = f"has {brief(found[min(found)].name)}" if found else "has no tensors"
        raise UsageError(
            f"lora_path {folder} {what}, but only pairs of lora_A and lora_B for this model's linear layers are read; "
            "check model_name_or_path, or merge the adapters with peft and start from that model"
        )
    for key, own in (("lora_rank", settings.rank), ("lora_alpha", settings.alpha)):
        if key in config.model_fields_set and getattr(config, key) not in (None, own):
            raise UsageError(f"{key} is {getattr(config, key):g}, but lora_path {folder} has {own:g}; remove {key}")
    theirs, ours = settings.fields.get("base_model_name_or_path"), config.model_name_or_path
    if warn and theirs and Path(str(theirs)).name != Path(ours or "").name:
        logger.warning(f"lora_path {folder} was trained on {brief(theirs)}, but the model is {ours or 'untrained'}")
    dropout = config.lora_dropout if "lora_dropout" in config.model_fields_set else settings.dropout
    return AdapterWeights(adapters, tensors, dropout)


class _Settings:
    def __init__(self, path: Path) -> None:
        self._path, self.fields = path, read_json(path)
        if (kind := self.fields.get("peft_type")) != "LORA":
            raise UsageError(f"{path} has peft_type {brief(kind)}, but only LORA is read")
        for name, value in self.fields.items():
            if value and name not in _KNOWN_FIELDS and value not in _PLAIN_VALUES.get(name, ()):
                raise UsageError(
                    f"{path} has {brief(name)}: {brief(value)}, but only plain LoRA is read; "
                    "merge the adapters with peft, and give that model as model_name_or_path"
                )
        self.rank, self.alpha = (self._number(name, self.fields.get(name, 8)) for name in ("r", "lora_alpha"))
        self.dropout = self._number("lora_dropout", self.fields.get("lora_dropout") or 0, 0, 1)

    def adapter(self, module: str) -> Adapter:
        rank, alpha = self._own("rank_pattern", module, self.rank), self._own("alpha_pattern", module, self.alpha)
        return Adapter(math.ceil(rank), alpha * math.sqrt(rank) if self.fields.get("use_rslora") else alpha)

    def _own(self, field: str, module: str, default: float) -> float:
        """The keys are regular expressions to peft. Here they must be names, with which nothing can run for long."""
        patterns = self.fields.get(field) or {}
        if not isinstance(patterns, dict) or not all(re.fullmatch(r"\^?[\w.\\]+", key) for key in patterns):
            raise UsageError(f"{self._path} has {field} {brief(patterns)}, but it must map layers' names to numbers")
        for key, value in patterns.items():
            if f".^{module}".endswith(name := "." + key.replace("\\", "")) or f".{module}".endswith(name):
                return self._number(field, value)
        return default

    def _number(self, name: str, value: Any, least: float = 1e-9, below: float = 2**31) -> float:
        if type(value) not in (int, float) or not least <= value < below:
            raise UsageError(f"{self._path} has {name} {brief(value)}, which is not a number in its range")
        return float(value)


def _values(tensor: FileTensor, shape: tuple[int, ...]) -> np.ndarray:
    if not tensor.is_float or tensor.shape != shape:
        raise UsageError(
            f"{tensor.name} in {tensor.path} is {tensor.dtype} {brief(list(tensor.shape))}, but the model needs floats "
            f"{list(shape)}; check that model_name_or_path is the model that these adapters were trained on"
        )
    return np.array(tensor.mapped(), np.float32)


def write_peft(folder: Path, config: Config, stored: AdapterWeights, dtype: str) -> None:
    model, table = config.architecture, name_table(config.architecture)
    adapters: dict[str, Adapter] = {}
    tensors: dict[str, np.ndarray] = {}
    for module, parts in _linears(table).items():
        if any(_layer(part) in stored.adapters for part in parts):
            adapters[module], *matrices = _side_by_side(parts, stored)
            tensors |= {f"{_PREFIX}{module}.{name}.weight": x.T for name, x in zip(MATRICES, matrices)}
    others = stored.tensors.keys() - matrix_names(stored.adapters)
    if unfrozen := [name for name in others if not name.startswith(_CLASSIFIER)]:
        raise UsageError(f"{min(unfrozen)} was trained beside the adapters, so export with --merge_lora true")
    tensors |= {_PREFIX + w.stored: stored.tensors[w.name].T for w in table.weights if w.name in others}
    save_tensors(
        {name: x.astype(DTYPES[dtype], order="C") for name, x in tensors.items()}, folder / ADAPTER_WEIGHTS_NAME
    )

    endings = {module.rpartition(".")[2] for module in adapters}
    endings_suffice = adapters.keys() == {name for name in _linears(table) if name.rpartition(".")[2] in endings}
    usual = Counter(adapters.values()).most_common(1)[0][0]
    task = "SEQ_2_SEQ_LM" if model.encoder_layers else "CAUSAL_LM" if model.causal else None
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.num_labels else task,
        "base_model_name_or_path": base_model_name(config),
        "r": usual.rank,
        "lora_alpha": _plain(usual.alpha),
        "lora_dropout": config.lora_dropout if "lora_dropout" in config.model_fields_set else stored.dropout,
        "target_modules": sorted(endings) if endings_suffice else list(adapters),
        "rank_pattern": {name: each.rank for name, each in adapters.items() if each.rank != usual.rank},
        "alpha_pattern": {name: _plain(each.alpha) for name, each in adapters.items() if each.alpha != usual.alpha},
        "modules_to_save": ["classifier"] if others else None,
        "fan_in_fan_out": model.model_type == "gpt2",
        "bias": "none",
        "inference_mode": True,
    }
    (folder / ADAPTER_CONFIG_NAME).write_text(json.dumps(settings, indent=2) + "\n")


def base_model_name(config: Config) -> str | None:
    """As another folder would have to name it."""
    name = config.model_name_or_path
    return os.path.abspath(name) if name and os.path.isdir(name) else name


def _side_by_side(parts: list[Weight], stored: AdapterWeights) -> tuple[Adapter, np.ndarray, np.ndarray]:
    """One adapter for layers that transformers has as one: its rank is the sum of theirs."""
    edges = np.cumsum([0, *(part.shape[1] for part in parts)])
    adapted = {_layer(part): (start, edges[-1] - stop) for part, start, stop in zip(parts, edges, edges[1:])}
    adapted = {layer: padding for layer, padding in adapted.items() if layer in stored.adapters}
    first = stored.adapters[next(iter(adapted))]
    a = np.concatenate([stored.tensors[f"{layer}.lora_A"] for layer in adapted], axis=1)
    b = [
        np.pad(stored.tensors[f"{layer}.lora_B"], ((0, 0), padding)) * (stored.adapters[layer].scale / first.scale)
        for layer, padding in adapted.items()
    ]
    return Adapter(a.shape[1], first.alpha * (a.shape[1] / first.rank)), a, np.concatenate(b)


def _linears(table: NameTable) -> Mapping[str, list[Weight]]:
    """The weights of the linear layers, by the name of the module in transformers."""
    return {
        stored.removesuffix(".weight"): parts
        for stored, parts in table.by_stored_name().items()
        if len(parts[0].shape) == 2 and (parts[0].transposed or parts[0].name.startswith("layers."))
    }


def _layer(weight: Weight) -> str:
    return weight.name.removesuffix(".weight")


def _plain(number: float) -> float:
    return int(number) if float(number).is_integer() else number
