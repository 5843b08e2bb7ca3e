"""The engine, its optimizer and checkpoints, and the loops that the commands run.

Names load on first use, because the commands check folders and manifests here before any rank imports Paddle.
"""

from importlib import import_module
from typing import Any

_MODULE_OF = {
    "Engine": "engine",
    "TrainStep": "step",
    "check_run": "run_folder",
    "evaluate": "evaluation",
    "export": "exporting",
    "find_checkpoint": "run_folder",
    "load_weights": "checkpoint",
    "train": "loop",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_OF[name]}", __name__), name)
