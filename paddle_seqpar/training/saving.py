"""A run's checkpoints. None replaces another before it has proved good, and a run that diverges stops."""

from __future__ import annotations

import json
import logging
import math
import time
from pathlib import Path
from typing import NoReturn

import numpy as np
import paddle

from .. import distributed, kernels
from ..checkpoint import retention, run_folder
from ..checkpoint.manifest import Progress
from ..data.objectives import objective_data
from ..data.objectives.base import Batch
from ..distributed.sharding import kept_rows
from ..durable import publish
from ..errors import UsageError
from .engine import Engine
from .startup import say
from .step import StepResult

_FAILED_STEPS_TO_DIVERGE = 3


class Saver:
    """Every rank makes the same calls. A checkpoint has proved good once a step from its weights has made an update."""

    def __init__(self, engine: Engine, resumed: Path | None, in_use: bool) -> None:
        """`in_use` says that the run goes on reading files of the `resumed` checkpoint."""
        self._engine, self._config, self._resumed = engine, engine.config, resumed
        self.folder = run_folder.output_dir(self._config)
        with distributed.agreement(distributed.world_group(), "output_dir") as facts:
            self.continues = run_folder.lies_in(resumed, self.folder)
            self.outdated = run_folder.outdated_checkpoints(self.folder, resumed, engine.global_step)
            facts["the checkpoints to replace"] = len(self.outdated)
        self._spared = {engine.global_step} if in_use and self.continues else set()
        self._progress: dict[int, Progress | None] = {}  # of the folder's checkpoints, each read once
        self._saved_at = time.monotonic()
        self._losses: list[float] = []  # of the updates since the last save
        self._last_batches: list[Batch] = []  # of the last update
        self._good: Path | None = None
        self._unproven: list[Path] = []  # saved since the last update
        self._failed_steps: list[int] = []  # since the last update
        self._probe: Batch = {}  # a batch that the weights before the last update could train on

    def after_step(self, result: StepResult, batches: list[Batch]) -> None:
        step = self._engine.global_step
        if not (result.step_was_skipped and self._probe):
            self._probe = objective_data(self._config).probe(batches[0])
        if not result.step_was_skipped:
            self._failed_steps, self._good = [], self._good or self._resumed
            self._losses.append(result.loss)
            self._last_batches = batches
            self._engine.run_progress["has_updated"] |= result.learning_rate > 0
            self.prune()
        elif not any(result.counts.values()):
            say(f"Step {step} made no update: none of its labels count", logging.WARNING)
        else:
            self._failed_steps.append(step)
            say(f"Step {step} made no update: its loss or gradient is not finite", logging.WARNING)

    def stop_if_diverged(self, is_last_step: bool) -> None:
        """Only float16's narrow range makes a sound batch fail. Otherwise, leaving one out would hide a fault."""
        if not self._failed_steps:
            return
        cause = f"the loss or gradient has not been finite since step {self._failed_steps[0]}"
        if is_last_step or len(self._failed_steps) >= _FAILED_STEPS_TO_DIVERGE:
            self._diverge(cause)
        if not (self._config.fp16 or self._config.skip_non_finite_steps):
            self._diverge(cause, " To go on without such batches, add --skip_non_finite_steps true.")

    def stop_if_nothing_was_learned(self) -> None:
        if not self._engine.run_progress["has_updated"]:
            raise UsageError(
                f"none of the run's {self._engine.global_step:,} steps changed a weight: each had a rate of 0, "
                "no label that counts, or an overflow; check learning_rate and the data, or train for more steps"
            )

    def is_due_by_clock(self) -> bool:
        minutes = self._config.save_minutes
        is_due = bool(minutes) and time.monotonic() - self._saved_at >= 60 * minutes
        return any(distributed.gather_json(is_due, distributed.world_group()))

    def save(self, by_clock: bool = False, in_a_hurry: bool = False) -> None:
        step, world = self._engine.global_step, distributed.world_group()
        if not self._weights_work():
            self._diverge(f"the weights after step {step} overflow, or give a loss that is not finite")
        path = run_folder.checkpoint_path(self.folder, step)
        may_be_pruned = by_clock or bool(self._config.save_total_limit)
        self._engine.run_progress |= {"by_clock": by_clock, "loss": self._loss(may_be_pruned and not in_a_hurry)}
        self._engine.save(run_folder.partial_path(path) if self.outdated else path)
        with distributed.agreement(world, "replacing checkpoints"):
            if world.rank == 0:
                with run_folder.writing(f"clear {self.folder}"):
                    (self.folder / run_folder.RESULT_NAME).unlink(missing_ok=True)
            if self.outdated and world.rank == 0:
                run_folder.replace_outdated(self.outdated, path, delete=not self.continues)
        self.outdated, self._losses, self._saved_at = [], [], time.monotonic()
        self._unproven.append(path)
        say(f"Saved {path}")

    def prune(self) -> None:
        """Deletes what need not stay, if there is a new checkpoint and no step has failed since the last update."""
        if not self._unproven or self._failed_steps:
            return
        self._good, self._unproven = self._unproven[-1], []
        with distributed.agreement(distributed.world_group(), "pruning checkpoints"):
            if distributed.world_group().rank == 0:
                best = self._engine.run_progress["best"]
                saved = {step: self._progress_of(step, at) for step, at in run_folder.checkpoints(self.folder).items()}
                surplus = retention.surplus(self.folder, saved, self._config.save_total_limit, best and best.step)
                run_folder.delete_checkpoints(self.folder, surplus - self._spared)

    def write_result(self, best: Path | None) -> None:
        """Tells later commands that the run has ended, and which checkpoint they take."""
        record, path = self._engine.run_progress["best"], self.folder / run_folder.RESULT_NAME
        with distributed.agreement(distributed.world_group(), "the result"), run_folder.writing(f"write {path}"):
            if distributed.world_group().rank:
                return
            result = {
                "last_checkpoint": run_folder.checkpoint_path(self.folder, self._engine.global_step).name,
                "best_model_checkpoint": best
                and (best.name if run_folder.lies_in(best, self.folder) else str(best.absolute())),
                "metric_for_best_model": record and record.metric,
                "best_metric": record and record.value,
                "load_best_model_at_end": self._config.load_best_model_at_end,
            }
            (draft := run_folder.partial_path(path)).write_text(json.dumps(result, indent=2) + "\n")
            publish(draft, path)

    def _progress_of(self, step: int, checkpoint: Path) -> Progress | None:
        if step not in self._progress:
            manifest = run_folder.readable_manifest(checkpoint)
            self._progress[step] = manifest.progress if manifest else None
        return self._progress[step]

    def _loss(self, with_last_update: bool) -> float | None:
        """The mean since the last save. No step has seen the last update yet, so any harm that it did is added."""
        if not self._losses:
            return None
        harm = self._engine.eval_step(self._last_batches).loss - self._losses[-1] if with_last_update else 0.0
        return float(np.nan_to_num(np.mean(self._losses) + np.maximum(harm, 0.0), nan=np.finfo(float).max))

    @paddle.no_grad()
    def _weights_work(self) -> bool:
        """A loss alone cannot tell: a norm turns what overflows into zeros, and only the gradients are NaN."""
        weights = (rows for parameter in self._engine.model.parameters() for _, rows in kept_rows(parameter))
        squares = sum(float(kernels.precise(rows).square().sum()) for rows in weights)
        losses = self._engine.eval_step(self._probe).sums.values()
        return all(distributed.gather_json(math.isfinite(squares + sum(losses)), distributed.world_group()))

    def _diverge(self, cause: str, other_remedy: str = "") -> NoReturn:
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
            f"training diverged: {cause}; {remedy} learning_rate ({self._config.learning_rate:g}), or check the data."
            f"{other_remedy} {good}, and the present state is in {path}"
        )
