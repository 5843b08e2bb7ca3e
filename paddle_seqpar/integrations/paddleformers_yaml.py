"""The file that a PaddleFormers job names as `custom_register_path`. Run as a module, it prints its own path."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

# PaddleFormers loads this file from its path, outside of the package.
import paddle_seqpar


def _parse_job(parse: Callable[..., Any], parser: Any, job: dict[str, Any], **options: Any) -> Any:
    """The job may also have our keys `chunk_size` and `offload`."""
    paddle_seqpar.enable_paddleformers(job.pop("chunk_size", None), job.pop("offload", None) or None)
    return parse(parser, job, **options)


if __name__ == "__main__":
    print(__file__)
elif not __package__:
    from paddle_seqpar.compat.paddleformers import around

    around(import_module("paddleformers.trainer").PdArgumentParser, "parse_dict", _parse_job)
