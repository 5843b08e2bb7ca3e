from __future__ import annotations

import json
from argparse import Namespace

from ...checkpoint.run_folder import find_checkpoint
from ...config.schema import Config
from ..preflight import check_job, check_weights
from ..supervisor import run_on_ranks


def run(config: Config, options: Namespace) -> None:
    checkpoint = find_checkpoint(config)
    check_weights(config, checkpoint)
    check_job(config, "eval", checkpoint)
    run_on_ranks(evaluate_on_rank, config)


def evaluate_on_rank(config: Config) -> str:
    from ...training.evaluation import evaluate

    return json.dumps(evaluate(config))
