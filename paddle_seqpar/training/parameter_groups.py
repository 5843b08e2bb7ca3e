"""Which parameters are frozen, decay, or learn at another rate, by patterns of their names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import paddle
from paddle import Tensor

from .. import distributed
from ..config.schema import Config
from ..config.types import brief
from ..errors import UsageError

_PATTERN_KEYS = ("frozen_parameters", "no_decay_parameters", "lr_multipliers")


def check_patterns(names: list[str], config: Config) -> None:
    """Refuses a user's pattern that matches nothing on any pipeline stage: it is almost surely a slip."""
    everywhere = [name for stage in distributed.gather_json(names, distributed.pp_group()) for name in stage]
    for key in _PATTERN_KEYS:
        for pattern in getattr(config, key):
            is_default = pattern in Config.model_fields[key].default
            if not is_default and not any(fnmatchcase(name, pattern) for name in everywhere):
                raise UsageError(
                    f"{key} has the pattern {brief(pattern)}, which matches no parameter; "
                    f"a pattern must match a whole name, such as {everywhere[len(everywhere) // 2]}, and * is any text"
                )


def freeze(parameters: Mapping[str, Tensor], config: Config) -> None:
    for name, parameter in parameters.items():
        if _matches(name, config.frozen_parameters):
            parameter.stop_gradient = True


def make_adamw(masters: Iterable[tuple[str, Tensor]], config: Config) -> paddle.optimizer.AdamW:
    """AdamW over tensors that stand for the named parameters. The last multiplier that matches a name holds."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, master in masters:
        decay = 0.0 if _matches(name, config.no_decay_parameters) else config.weight_decay
        factors = [factor for pattern, factor in config.lr_multipliers.items() if fnmatchcase(name, pattern)]
        own_factor = master.optimize_attr.get("learning_rate", 1.0)
        groups.setdefault((decay, factors[-1] if factors else own_factor), []).append(master)
    parameters: list[Any] = [
        {"params": members, "weight_decay": decay, "learning_rate": factor}
        for (decay, factor), members in groups.items()
    ]
    return paddle.optimizer.AdamW(
        config.learning_rate, config.adam_beta1, config.adam_beta2, config.adam_epsilon, parameters, weight_decay=0.0
    )


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
