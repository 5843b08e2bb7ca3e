"""A run's checkpoints. None replaces another before it has proved good, and a run that diverges stops."""

from __future__ import annotations

import logging
import math
from pathlib import Path
from typing import NoReturn

import numpy as np
import paddle

from .. import distributed, kernels
from ..checkpoint import run_folder
from ..data.batches import Batch
from ..data.indexed import IGNORED_LABEL
from ..distributed.sharding import kept_rows
from ..errors import UsageError
from ..planning.masks import PADDING
from .engine import Engine
from .startup import say
from .step import StepResult

_FAILED_STEPS_TO_DIVERGE = 3
_PROBE_TOKENS = 256


class Saver:
    """Every rank makes the same calls. A checkpoint has proved good once a step from its weights has made an update."""

    def __init__(self, engine: Engine, resumed: Path | None) -> None:
        self._engine, self._config, self._resumed = engine, engine.config, resumed
        self.folder = run_folder.output_dir(self._config)
        with distributed.agreement(distributed.world_group(), "output_dir") as facts:
            self.continues = run_folder.lies_in(resumed, self.folder)
            self.outdated = run_folder.outdated_checkpoints(self.folder, resumed, engine.global_step)
            facts["the checkpoints to replace"] = len(self.outdated)
        self._good: Path | None = None
        self._unproven: list[Path] = []  # saved since the last update
        self._failed_steps: list[int] = []  # since the last update
        self._probe: Batch = {}  # a batch that the weights before the last update could train on

    def after_step(self, result: StepResult, batch: Batch, loss_scale_fell: bool) -> None:
        step = self._engine.global_step
        if not (result.step_was_skipped and self._probe):
            may_cut = self._config.architecture.is_language_model and self._config.stage != "dpo"
            self._probe = _shortened(batch) if may_cut else batch
        if not result.step_was_skipped:
            self._failed_steps, self._good = [], self._good or self._resumed
            self.prune()
        elif not any(result.counts.values()):
            say(f"Step {step} made no update: none of its labels count", logging.WARNING)
        elif not (loss_scale_fell and math.isfinite(result.loss)):  # overflows that find the loss scale are routine
            self._failed_steps.append(step)
            say(f"Step {step} made no update: its loss or gradient is not finite", logging.WARNING)

    def stop_if_diverged(self, is_last_step: bool) -> None:
        if len(self._failed_steps) >= (1 if is_last_step else _FAILED_STEPS_TO_DIVERGE):
            self._diverge(f"the loss or gradient has not been finite since step {self._failed_steps[0]}")

    def save(self) -> None:
        step, world = self._engine.global_step, distributed.world_group()
        if not self._weights_work():
            self._diverge(f"the weights after step {step} overflow, or give a loss that is not finite")
        path = run_folder.checkpoint_path(self.folder, step)
        self._engine.save(run_folder.partial_path(path) if self.outdated else path)
        with distributed.agreement(world, "replacing checkpoints"):
            if self.outdated and world.rank == 0:
                run_folder.replace_outdated(self.outdated, path, delete=not self.continues)
        self.outdated = []
        self._unproven.append(path)
        say(f"Saved {path}")

    def prune(self) -> None:
        """Applies save_total_limit, if there is a new checkpoint and no step has failed since the last update."""
        if not self._unproven or self._failed_steps:
            return
        self._good, self._unproven = self._unproven[-1], []
        with distributed.agreement(distributed.world_group(), "pruning checkpoints"):
            if distributed.world_group().rank == 0:
                run_folder.prune(self.folder, self._config.save_total_limit)

    @paddle.no_grad()
    def _weights_work(self) -> bool:
        """A loss alone cannot tell: a norm turns what overflows into zeros, and only the gradients are NaN."""
        weights = (rows for parameter in self._engine.model.parameters() for _, rows in kept_rows(parameter))
        squares = sum(float(kernels.precise(rows).square().sum()) for rows in weights)
        losses = self._engine.eval_step(self._probe).sums.values()
        return all(distributed.gather_json(math.isfinite(squares + sum(losses)), distributed.world_group()))

    def _diverge(self, cause: str) -> NoReturn:
        """The state is kept too, as the fault may lie in the data, but under a name that `latest` does not find."""
        world = distributed.world_group()
        path = self.folder / distributed.gather_json(run_folder.unused_path(self.folder, "diverged").name, world)[0]
        self._engine.save(path)
        with distributed.agreement(world, "stopping"), run_folder.writing(f"move checkpoints to {path}"):
            for checkpoint in self._unproven if self._good and world.rank == 0 else ():
                checkpoint.rename(path / checkpoint.name)
        remedy = "use bf16 in place of fp16, lower" if self._config.fp16 else "lower"
        good = f"The last good checkpoint is {self._good}" if self._good else "This run has no good checkpoint"
        raise UsageError(
            f"training diverged: {cause}; {remedy} learning_rate ({self._config.learning_rate:g}), or check the data. "
            f"{good}, and the present state is in {path}"
        )


def _shortened(batch: Batch) -> Batch:
    """The first tokens of a decoder's batch, all counted: enough to see whether the weights still work."""
    ids, documents = (batch[name][:1, :_PROBE_TOKENS] for name in ("input_ids", "document_ids"))
    return {"input_ids": ids, "document_ids": documents, "labels": np.where(documents == PADDING, IGNORED_LABEL, ids)}
