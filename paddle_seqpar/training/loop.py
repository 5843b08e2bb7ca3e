"""What each rank of the `train` and `eval` commands runs."""

from __future__ import annotations

import logging
import math
import time
from contextlib import ExitStack, closing
from threading import Event
from typing import Any, Literal

import paddle

from .. import comm, kernels
from ..data import StepBatches, open_samples, with_classifier
from ..models import build_model
from ..spec.config import Config, ConfigSource, load_config
from ..spec.errors import UsageError
from ..spec.requirements import import_extra
from . import run_folder
from .checkpoint import load_checkpoint
from .engine import Engine
from .manifest import read_manifest
from .metrics import MetricsLog, count_flops, count_tokens, drop_lines_after, perplexity
from .model_match import with_saved_classifier
from .schedule import make_schedule
from .step import Losses
from .stopping import stop_requests

_PER_MACHINE_KEYS = {"offload_dir", "data_cache_dir"}

logger = logging.getLogger("paddle_seqpar")


def train(config: ConfigSource) -> Engine:
    """Trains as the config says, on ranks that are already running, and ends with a checkpoint."""
    config = start_ranks(config)
    world = comm.world_group()
    with ExitStack() as stack:
        with comm.agreement(world, "the start of training") as facts:
            config.require("train", "train_dataset_path")
            if world.rank == 0:
                stack.enter_context(run_folder.locked(run_folder.output_dir(config)))
            facts["checkpoint"] = resumed = run_folder.checkpoint_to_resume(config)
            if resumed:
                config = _with_seed(config, read_manifest(resumed).progress.seed)
            _check_kernel(config)
            config = with_classifier(config)
        if count := config.architecture.num_labels:
            _say(f"Training a head for {config.architecture.problem}, with num_labels {count}")
        batches = _open_batches(config, "train")
        eval_batches = _open_batches(config, "eval") if config.has_eval_data or config.eval_steps else None
        total_steps = config.max_steps or math.ceil(config.num_train_epochs * batches.steps_per_epoch)
        engine = Engine(build_model(config, weights=not resumed), config, schedule=make_schedule(config, total_steps))
        if resumed:
            engine.load(resumed)
            _say(f"Resumed {resumed} at step {engine.global_step} of {total_steps}")
        # Only now, with nothing left that could refuse the run, is anything of an earlier one touched.
        folder, log = run_folder.output_dir(config), None
        with comm.agreement(world, "preparing output_dir"):
            if world.rank == 0:
                run_folder.make_room(folder, resumed, engine.global_step)
                drop_lines_after(folder, engine.global_step)
                log = stack.enter_context(closing(MetricsLog(folder, bool(config.report_to), engine.global_step + 1)))
        _Run(engine, batches, eval_batches, total_steps, log).run(stack.enter_context(stop_requests()))
    return engine


def evaluate(config: ConfigSource) -> dict[str, Any]:
    """The loss over all the evaluation data, with the config's checkpoint if it has one, else its initial weights."""
    config = start_ranks(config)
    world = comm.world_group()
    with comm.agreement(world, "the start of evaluation"):
        config = with_classifier(with_saved_classifier(config, run_folder.find_checkpoint(config)))
    batches = _open_batches(config, "eval")
    engine, origin = load_engine(config)
    _say(f"Evaluating {origin}")
    line = _evaluate(engine, batches)
    with comm.agreement(world, "logging"):
        if world.rank == 0:
            with closing(MetricsLog(config.output_dir, bool(config.report_to))) as log:
                log.evaluation(line)
    return line


def load_engine(config: Config) -> tuple[Engine, str]:
    """An engine with the weights of the config's checkpoint, else its initial ones; and which those are, in words."""
    with comm.agreement(comm.world_group(), "finding the checkpoint") as facts:
        facts["checkpoint"] = checkpoint = run_folder.find_checkpoint(config)
    engine = Engine(build_model(config, weights=not checkpoint), config)
    if checkpoint:
        engine.global_step = load_checkpoint(checkpoint, engine.model, None).global_step
    return engine, str(checkpoint or config.model_name_or_path or "untrained weights, as there is no checkpoint")


def start_ranks(config: ConfigSource) -> Config:
    """Starts fleet in the config's layout, and checks that all ranks were given the same config."""
    config = load_config(config)
    comm.init_fleet(
        mp=config.tensor_model_parallel_size,
        sep=config.sep_parallel_size,
        sharding=config.sharding_parallel_size,
        pp=config.pipeline_model_parallel_size,
        seed=config.seed,
        timeout=config.ddp_timeout,
    )
    with comm.agreement(comm.world_group(), "the config") as facts:
        config.check_world_size(comm.world_group().nranks)
        facts.update(config.model_dump(mode="json", exclude=_PER_MACHINE_KEYS | {"model"}))
        facts.update({f"model.{name}": value for name, value in config.hf_fields.items()})
        if config.report_to:
            import_extra("tensorboardX", "tensorboard")
    return config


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
                line = _evaluate(self.engine, self.eval_batches, stop)
                with comm.agreement(comm.world_group(), "logging"):
                    if self.log and line:
                        self.log.evaluation(line)
            if not last and _any_rank_asks(stop):
                if not saves:
                    self._save()
                _say(f"Stopped after step {step}; continue with --resume_from_checkpoint latest")
                return

    def _step(self) -> None:
        engine, world = self.engine, comm.world_group()
        started = time.perf_counter()
        with comm.agreement(world, "reading data"):
            micro_batches, consumed = self.batches.micro_batches(engine.consumed_samples)
        loss_scale = engine.loss_scale
        result = engine.train_step(micro_batches)
        engine.consumed_samples = consumed
        kernels.synchronize()
        seconds = time.perf_counter() - started
        self.seconds += seconds
        if result.step_was_skipped and engine.loss_scale == loss_scale:  # overflows that find the scale are routine
            cause = "its loss or gradient is not finite" if any(result.counts.values()) else "none of its labels count"
            _say(f"Step {engine.global_step} made no update: {cause}", logging.WARNING)
        self.tokens += sum(map(count_tokens, micro_batches))
        if self.config.report_to:
            self.flops += sum(count_flops(self.architecture, batch) for batch in micro_batches)
        if not _is_due(engine.global_step, self.config.logging_steps):
            return
        tokens, flops, peaks = zip(*comm.gather_json([self.tokens, self.flops, kernels.peak_memory_bytes()], world))
        # Every rank of a replica has counted the replica's whole batches.
        per_second_per_device = comm.replica()[1] / world.nranks**2 / self.seconds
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
        with comm.agreement(world, "logging"):
            if self.log:
                board_only = {"flops_per_second_per_device": sum(flops) * per_second_per_device}
                self.log.training(line, self.total_steps, board_only)

    def _save(self) -> None:
        folder = run_folder.output_dir(self.config)
        path = run_folder.checkpoint_path(folder, self.engine.global_step)
        self.engine.save(path)
        with comm.agreement(comm.world_group(), "pruning checkpoints"):
            if comm.world_group().rank == 0:
                run_folder.prune(folder, self.config.save_total_limit)
        _say(f"Saved {path}")


def _evaluate(engine: Engine, batches: StepBatches, stop: Event | None = None) -> dict[str, Any]:
    """A line of metrics; an empty one if any rank was asked to stop on the way."""
    total, consumed = Losses({}, {}), 0
    for _ in range(batches.steps_per_epoch):
        if stop and _any_rank_asks(stop):
            return {}
        with comm.agreement(comm.world_group(), "reading data"):
            micro_batches, consumed = batches.micro_batches(consumed)
        total += engine.eval_step(micro_batches)
    first_term = Losses(total.sums, dict(list(total.counts.items())[:1]))
    line = {"eval_loss": total.loss, "eval_ppl": perplexity(first_term.loss), "eval_tokens": total.tokens}
    if "correct" in total.sums:
        line["eval_accuracy"] = total.sums["correct"] / total.tokens
    return {"global_step": engine.global_step} | line


def _open_batches(config: Config, part: Literal["train", "eval"]) -> StepBatches:
    with comm.agreement(comm.world_group(), f"the {part} data") as facts:
        if part == "eval" and not config.has_eval_data:
            raise UsageError("there is no data to evaluate on; set eval_dataset_path, or give split a second share")
        samples = open_samples(config, part)
        facts["the number of samples"] = len(samples)
        return StepBatches(config, samples, *comm.replica(), shuffle=part == "train")


def _with_seed(config: Config, seed: int) -> Config:
    """The data's order follows from the seed, so a place in the data means nothing under another."""
    if seed != config.seed:
        _say(f"Using the checkpoint's seed, {seed}, in place of {config.seed}")
    return config.model_copy(update={"seed": seed})


def _check_kernel(config: Config) -> None:
    """A GPU's kernel depends on the card and on Paddle's build, so it proves itself before a long run."""
    if kernels.device_kind() != "cuda":
        return
    if config.bf16 and not kernels.has_bfloat16():
        raise UsageError("bf16 needs a GPU of compute capability 8.0 or more; use fp16 on this one")
    model = config.architecture
    dtype = paddle.bfloat16 if config.bf16 else paddle.float16 if config.fp16 else paddle.float32
    needs = {"bias": model.buckets is not None, "dropout": model.attention_dropout > 0}
    kernel = kernels.attention_kernel(dtype, model.head_dim, name=config.kernel, **needs)
    error, allowed = kernels.verify_kernel(kernel, dtype, model.head_dim), kernels.kernel_tolerance(dtype)
    if error > allowed:
        raise UsageError(
            f"the {kernel.name} attention kernel is off by {error:.2g} on this device, where rounding explains at most "
            f"{allowed:g}; run `paddle-seqpar check` for details, and train with --kernel portable meanwhile"
        )


def _any_rank_asks(stop: Event) -> bool:
    return any(comm.gather_json(stop.is_set(), comm.world_group()))


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _say(text: str, level: int = logging.INFO) -> None:
    if comm.world_group().rank == 0:
        logger.log(level, text)
