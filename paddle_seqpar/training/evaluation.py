"""The loss over all the evaluation data, for the `eval` command and between training steps."""

from __future__ import annotations

import logging
from contextlib import closing
from threading import Event
from typing import Any

from .. import distributed
from ..checkpoint import run_folder
from ..checkpoint.model_match import with_saved_head
from ..config.schema import ConfigSource
from ..data import StepBatches, with_classifier
from ..errors import StorageError
from .engine import Engine
from .metrics import MetricsLog, evaluation_text, perplexity
from .startup import load_engine, open_batches, say, start_ranks
from .step import Losses
from .stopping import any_rank_asks


def evaluate(config: ConfigSource) -> dict[str, Any]:
    """The loss over all the evaluation data, with the config's checkpoint if it has one, else its initial weights."""
    config = start_ranks(config)
    world = distributed.world_group()
    with distributed.agreement(world, "the start of evaluation"):
        config = with_classifier(with_saved_head(config, run_folder.find_checkpoint(config), warn=world.rank == 0))
    batches = open_batches(config, "eval")
    engine, origin = load_engine(config, batches)
    say(f"Evaluating {origin}")
    line = evaluate_batches(engine, batches)
    say(evaluation_text(line))
    with distributed.agreement(world, "logging"):
        if world.rank == 0:
            try:
                with closing(MetricsLog(config.output_dir, config)) as log:
                    log.write(line)
            except StorageError as error:
                say(f"The result is not stored: {error}", logging.WARNING)
    return line


def evaluate_batches(engine: Engine, batches: StepBatches, stop: Event | None = None) -> dict[str, Any]:
    """A line of metrics; an empty one if any rank was asked to stop on the way."""
    total, consumed = Losses({}, {}), 0
    for _ in range(batches.steps_per_epoch):
        if stop and any_rank_asks(stop):
            return {}
        with distributed.agreement(distributed.world_group(), "reading data"):
            micro_batches, consumed = batches.micro_batches(consumed)
        total += engine.eval_step(micro_batches)
    if engine.config.stage == "dpo":
        figures = {"loss": total.loss, "pairs": total.tokens} | total.metrics
        return {"global_step": engine.global_step} | {f"eval_{name}": value for name, value in figures.items()}
    first_term = Losses(total.sums, dict(list(total.counts.items())[:1]))
    line = {"eval_loss": total.loss, "eval_ppl": perplexity(first_term.loss), "eval_tokens": total.tokens}
    if "correct" in total.sums:
        line["eval_accuracy"] = total.sums["correct"] / total.tokens
    return {"global_step": engine.global_step} | line
