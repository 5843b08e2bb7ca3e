from __future__ import annotations

import json
from argparse import Namespace

from ...spec.config import Config
from ..preflight import check_job
from ..ranks import run_on_ranks


def run(config: Config, options: Namespace) -> None:
    from ... import training

    if checkpoint := training.find_checkpoint(config):
        training.read_manifest(checkpoint)
    check_job(config, "eval")
    run_on_ranks(evaluate_on_rank, config)


def evaluate_on_rank(config: Config) -> str:
    from ... import training

    return json.dumps(training.evaluate(config))
