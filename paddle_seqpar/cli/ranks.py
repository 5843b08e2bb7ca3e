"""Running a function on every rank: in this process if a launcher started it, and otherwise in new ones."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config.files import check_writable
from ..config.hub import model_folder
from ..config.schema import Config
from ..errors import UsageError
from ..requirements import require_paddle
from .display import print_result

RankFunction = Callable[..., str | None]

_LEAST_RANK_BYTES = 128 * 2**20  # an idle rank needs more


def is_launched() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ and "PADDLE_TRAINERS_NUM" in os.environ


def launched_rank() -> int:
    return int(os.environ["PADDLE_TRAINER_ID"]) if is_launched() else 0


def run_on_ranks(function: RankFunction, config: Config, **options: Any) -> None:
    """Calls `function(config, **options)` on each of the config's ranks, and prints the text that rank 0 returns.

    The function must be a module's own, and `options` must be JSON. Raises JobFailed with the first real cause.
    """
    prepare_process(config)
    if config.offload == "disk" and config.offload_dir:
        check_writable(config.offload_dir, "offload_dir")
    if config.tokenizer_source != "bytes":
        model_folder(config.tokenizer_source)
    if not is_launched():
        from .supervisor import supervise

        _check_room_for(config.world_size)
        supervise(function, config, options)
    elif (text := run_here(function, config, options)) is not None:
        print_result(text)


def run_here(function: RankFunction, config: Config, options: dict[str, Any]) -> str | None:
    require_paddle()
    from ..kernels.tuning import tune_process

    tune_process()
    text = function(config, **options)
    return text if launched_rank() == 0 else None


def prepare_process(config: Config) -> None:
    """Under a launcher: checks the degrees against its ranks, and takes this rank's share of the cores."""
    if is_launched():
        config.check_world_size(int(os.environ["PADDLE_TRAINERS_NUM"]))
        if _paddle_chose_the_threads():
            os.environ["OMP_NUM_THREADS"] = threads_per_rank(int(os.environ.get("PADDLE_LOCAL_SIZE", "1")))
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads and not (threads.strip().isdecimal() and int(threads) > 0):
        raise UsageError(f"OMP_NUM_THREADS is {threads!r}, but must be a positive whole number, or unset")


def threads_per_rank(ranks: int) -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return str(max(1, cores // ranks))


def _check_room_for(ranks: int) -> None:
    """A slip in a degree would otherwise start processes until the machine stops answering."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if ranks * _LEAST_RANK_BYTES > memory:
        raise UsageError(
            f"the degrees multiply to {ranks:,} ranks, which do not fit in this machine's {memory / 2**30:.0f} GiB; "
            "lower them, or start Paddle's launcher on several nodes"
        )


def _paddle_chose_the_threads() -> bool:
    """Importing Paddle sets an unset OMP_NUM_THREADS to 1, so ranks must look at what their launcher started with."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return not os.environ.get("OMP_NUM_THREADS")
    try:
        return b"\0OMP_NUM_THREADS=" not in b"\0" + Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:
        return False
