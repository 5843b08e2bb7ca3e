"""tools/train.py on CPU ranks, with a clock on every collective. Each rank writes its clocks beside the metrics.

A collective's time on the rank that came last is its cost. The other rank's also holds its wait for that one.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddle_seqpar.cli.main import main
from paddle_seqpar.distributed.gloo import GlooTransport
from paddle_seqpar.training.engine import Engine

steps: list[list[float]] = []
running: list[list[float]] = []


def clocked(collective: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        started = time.perf_counter()
        result = collective(*args)
        for clocks in running:
            clocks.append(time.perf_counter() - started)
        return result

    return call


def train_step(engine: Engine, batches: Any, plain: Callable[..., Any] = Engine.train_step) -> Any:
    running.append([])
    result = plain(engine, batches)
    steps.append(running.pop())
    Path(engine.config.output_dir, f"collectives-{os.environ['PADDLE_TRAINER_ID']}.json").write_text(json.dumps(steps))
    return result


if __name__ == "__main__":
    for name in ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "all_to_all"):
        setattr(GlooTransport, name, clocked(getattr(GlooTransport, name)))
    Engine.train_step = train_step
    sys.exit(main(["train", *sys.argv[1:]]))
