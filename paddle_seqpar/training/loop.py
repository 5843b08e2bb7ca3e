"""What each rank of the `train` command runs."""

from __future__ import annotations

import logging
import math
import time
from contextlib import ExitStack, closing
from threading import Event

from .. import distributed, kernels
from ..checkpoint import run_folder
from ..checkpoint.manifest import read_manifest
from ..config.schema import Config, ConfigSource
from ..config.types import brief
from ..data import StepBatches, with_classifier
from ..models import build_model
from .engine import Engine
from .evaluation import evaluate_batches
from .metrics import MetricsLog, count_flops, count_tokens, drop_lines_after
from .schedule import make_schedule
from .startup import check_kernel, open_batches, say, start_ranks
from .stopping import any_rank_asks, stop_requests


def train(config: ConfigSource) -> Engine:
    """Trains as the config says, on ranks that are already running, and ends with a checkpoint."""
    config = start_ranks(config)
    world = distributed.world_group()
    with ExitStack() as stack:
        with distributed.agreement(world, "the start of training") as facts:
            config.require("train", "train_dataset_path")
            if world.rank == 0:
                stack.enter_context(run_folder.locked(run_folder.output_dir(config)))
            facts["checkpoint"] = resumed = run_folder.checkpoint_to_resume(config)
            if resumed:
                config = _with_seed(config, read_manifest(resumed).progress.seed)
            check_kernel(config)
            config = with_classifier(config)
        if count := config.architecture.num_labels:
            names = brief(list(config.hf_fields["id2label"].values()))
            say(f"Training a head for {config.architecture.problem}, with num_labels {count}: {names}")
        batches = open_batches(config, "train")
        eval_batches = open_batches(config, "eval") if config.has_eval_data or config.eval_steps else None
        total_steps = config.max_steps or math.ceil(config.num_train_epochs * batches.steps_per_epoch)
        engine = Engine(build_model(config, weights=not resumed), config, schedule=make_schedule(config, total_steps))
        if resumed:
            engine.load(resumed)
            say(f"Resumed {resumed} at step {engine.global_step} of {total_steps}")
        # Only now, with nothing left that could refuse the run, is anything of an earlier one touched.
        folder, log = run_folder.output_dir(config), None
        with distributed.agreement(world, "preparing output_dir"):
            if world.rank == 0:
                run_folder.make_room(folder, resumed, engine.global_step)
                drop_lines_after(folder, engine.global_step)
                log = stack.enter_context(closing(MetricsLog(folder, bool(config.report_to), engine.global_step + 1)))
        _Run(engine, batches, eval_batches, total_steps, log).run(stack.enter_context(stop_requests()))
    return engine


class _Run:
    """The steps that are left, with their logs, evaluations and checkpoints."""

    def __init__(
        self,
        engine: Engine,
        batches: StepBatches,
        eval_batches: StepBatches | None,
        total_steps: int,
        log: MetricsLog | None,
    ) -> None:
        self.engine, self.config = engine, engine.config
        self.batches, self.eval_batches = batches, eval_batches
        self.total_steps, self.log = total_steps, log
        self.architecture = self.config.architecture
        self.tokens = self.flops = self.seconds = 0.0  # this replica's, since the last line

    def run(self, stop: Event) -> None:
        while self.engine.global_step < self.total_steps:
            self._step()
            step = self.engine.global_step
            last = step == self.total_steps
            saves = last or _is_due(step, self.config.save_steps)
            if saves:  # before evaluating, so that a failure there loses nothing
                self._save()
            if self.eval_batches and (last or _is_due(step, self.config.eval_steps)):
                line = evaluate_batches(self.engine, self.eval_batches, stop)
                with distributed.agreement(distributed.world_group(), "logging"):
                    if self.log and line:
                        self.log.evaluation(line)
            if not last and any_rank_asks(stop):
                if not saves:
                    self._save()
                say(f"Stopped after step {step}; continue with --resume_from_checkpoint latest")
                return

    def _step(self) -> None:
        engine, world = self.engine, distributed.world_group()
        started = time.perf_counter()
        with distributed.agreement(world, "reading data"):
            micro_batches, consumed = self.batches.micro_batches(engine.consumed_samples)
        loss_scale = engine.loss_scale
        result = engine.train_step(micro_batches)
        engine.consumed_samples = consumed
        kernels.synchronize()
        seconds = time.perf_counter() - started
        self.seconds += seconds
        if result.step_was_skipped and engine.loss_scale == loss_scale:  # overflows that find the scale are routine
            cause = "its loss or gradient is not finite" if any(result.counts.values()) else "none of its labels count"
            say(f"Step {engine.global_step} made no update: {cause}", logging.WARNING)
        self.tokens += sum(map(count_tokens, micro_batches))
        if self.config.report_to:
            self.flops += sum(count_flops(self.architecture, batch) for batch in micro_batches)
        if not _is_due(engine.global_step, self.config.logging_steps):
            return
        tokens, flops, peaks = zip(
            *distributed.gather_json([self.tokens, self.flops, kernels.peak_memory_bytes()], world)
        )
        # Every rank of a replica has counted the replica's whole batches.
        per_second_per_device = distributed.replica()[1] / world.nranks**2 / self.seconds
        self.tokens = self.flops = self.seconds = 0.0
        line = {
            "global_step": engine.global_step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "learning_rate": result.learning_rate,
            "step_seconds": seconds,
            "interval_tokens_per_second_per_device": sum(tokens) * per_second_per_device,
            "peak_memory_bytes": max(peaks),
        }
        line |= {"loss_scale": loss_scale} if self.config.fp16 else {}
        line |= {"step_was_skipped": True} if result.step_was_skipped else {}
        with distributed.agreement(world, "logging"):
            if self.log:
                board_only = {"flops_per_second_per_device": sum(flops) * per_second_per_device}
                self.log.training(line, self.total_steps, board_only)

    def _save(self) -> None:
        folder = run_folder.output_dir(self.config)
        path = run_folder.checkpoint_path(folder, self.engine.global_step)
        self.engine.save(path)
        with distributed.agreement(distributed.world_group(), "pruning checkpoints"):
            if distributed.world_group().rank == 0:
                run_folder.prune(folder, self.config.save_total_limit)
        say(f"Saved {path}")


def _with_seed(config: Config, seed: int) -> Config:
    """The data's order follows from the seed, so a place in the data means nothing under another."""
    if seed != config.seed:
        say(f"Using the checkpoint's seed, {seed}, in place of {config.seed}")
    return config.model_copy(update={"seed": seed})


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
