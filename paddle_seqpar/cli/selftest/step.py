"""A training step of a small model on all ranks, against the plainest run of it on one."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ... import distributed
from ...distributed.param_group import ParamGroup
from ...distributed.sharding import shards_of
from ...models import build_model, own_part
from ...training.engine import Engine
from .probe import Probe, on_host

_VOCABULARY, _LENGTH = 256, 150
_CONFIG: dict[str, Any] = {
    "model": {
        "model_type": "llama",
        "vocab_size": _VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "initializer_range": 0.1,
    },
    # With this epsilon the update follows the gradient, not just its sign, and this rate lifts it above rounding.
    "adam_epsilon": 1.0,
    "learning_rate": 50.0,
    "lr_scheduler_type": "constant",
    "scale_loss": 128.0,
}
_HYBRID: dict[str, Any] = {
    "model_type": "qwen3_5_moe_text",
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "router_aux_loss_coef": 0.1,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
# A sum over the wrong ranks, or a missing chunk, gives 0.1 or more.
_ALLOWED = {"float32": 5e-3, "bfloat16": 5e-2, "float16": 1e-2}


class TrainingStep:
    """Make it before fleet starts, when each process is still a single rank."""

    def __init__(self, dtype: str, **fields: Any) -> None:
        self._dtype, self._fields = dtype, fields
        self._numbers, self._updates = self._run(chunk_size=_LENGTH, kernel="portable")[:2]

    def probe(self, offload: str, **state: Any) -> Probe:
        """`state` has the keys that say where the weights and gradients are kept."""
        setting = (
            f"sep {distributed.sep_group().nranks}, mp {distributed.mp_group().nranks}, recompute, {offload} offload"
        )
        names = [name if value is True else value for name, value in state.items()]
        names += [self._fields["model_type"]] if self._fields else []
        measure = partial(self._error, offload=offload, **state)
        return Probe("training step", ", ".join([setting, *names, self._dtype]), measure, _ALLOWED[self._dtype])

    def _error(self, **keys: Any) -> float:
        """Of the loss, the gradient's norm and the change in this rank's weights."""
        numbers, updates, parts = self._run(chunk_size=64, recompute=True, **keys)
        got = np.concatenate([update.ravel() for update in updates])
        wanted = np.concatenate([update[part].ravel() for update, part in zip(self._updates, parts, strict=True)])
        errors = [*np.abs(numbers / self._numbers - 1), np.linalg.norm(got - wanted) / np.linalg.norm(wanted)]
        return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())

    def _run(self, **keys: Any) -> tuple[np.ndarray, list[np.ndarray], list[tuple[slice, ...]]]:
        config = _CONFIG | keys | {"bf16": self._dtype == "bfloat16", "fp16": self._dtype == "float16"}
        config["model"] = _CONFIG["model"] | self._fields
        model = build_model(config)
        before = _weights(model)
        ids = np.random.default_rng(0).integers(0, _VOCABULARY, (2, _LENGTH))
        documents = np.stack([np.zeros(_LENGTH, int), np.repeat([0, 1, -1], [41, 100, _LENGTH - 141])])
        # Split weights are fetched ahead only from the second micro-batch on.
        rows = [slice(0, 1), slice(1, 2)] if keys.keys() & {"sharding", "offload_model"} else [slice(None)]
        result = Engine(model, config).train_step([{"input_ids": ids[n], "document_ids": documents[n]} for n in rows])
        updates = [new - old for new, old in zip(_weights(model), before)]
        return np.array([result.loss, result.grad_norm]), updates, [own_part(p).slices for p in model.parameters()]


def hybrid_step(dtype: str) -> TrainingStep:
    """With the delta rule and experts. Half precision would turn some of a router's choices, so there it takes all."""
    return TrainingStep(dtype, **_HYBRID, num_experts=6 if dtype == "float32" else _HYBRID["num_experts_per_tok"])


def _weights(model: Any) -> list[np.ndarray]:
    with ParamGroup([model]).fetched():
        weights = [on_host(parameter) for parameter in model.parameters()]
    if shards := shards_of(model.parameters()):
        shards.settle()  # leaves nothing on its way for the next probe
    return weights
