from __future__ import annotations

import json
from argparse import Namespace

from ...spec.config import Config
from ..preflight import check_job, check_weights
from ..ranks import run_on_ranks


def run(config: Config, options: Namespace) -> None:
    from ... import training

    check_weights(config, training.find_checkpoint(config))
    check_job(config, "eval")
    run_on_ranks(evaluate_on_rank, config)


def evaluate_on_rank(config: Config) -> str:
    from ... import training

    return json.dumps(training.evaluate(config))
