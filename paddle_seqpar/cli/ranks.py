"""The process of one rank. If a command started it, it reports to the command through a pipe and cannot outlive it."""

from __future__ import annotations

import ctypes
import fcntl
import json
import logging
import os
import pkgutil
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config.schema import Config, load_config
from ..errors import UsageError
from ..requirements import require_paddle
from .display import record_event, showing
from .failures import describe, is_expected, is_lost_rank

RankFunction = Callable[..., str | None]

_PR_SET_PDEATHSIG = 1
_LINGER_SECONDS = 5


def is_launched() -> bool:
    return "PADDLE_TRAINER_ID" in os.environ and "PADDLE_TRAINERS_NUM" in os.environ


def launched_rank() -> int:
    return int(os.environ["PADDLE_TRAINER_ID"]) if is_launched() else 0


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


def _paddle_chose_the_threads() -> bool:
    """Importing Paddle sets an unset OMP_NUM_THREADS to 1, so ranks must look at what their launcher started with."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return not os.environ.get("OMP_NUM_THREADS")
    try:
        return b"\0OMP_NUM_THREADS=" not in b"\0" + Path(f"/proc/{os.getppid()}/environ").read_bytes()
    except OSError:
        return False


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _Reporter(logging.Handler):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._pipe = (folder / "events").open("w")

    def emit(self, record: logging.LogRecord) -> None:
        self.send(**record_event(record))

    def send(self, **event: Any) -> None:
        fcntl.flock(self._pipe, fcntl.LOCK_EX)  # long lines from two ranks would interleave
        try:
            print(json.dumps({"rank": launched_rank(), **event}, default=float), file=self._pipe, flush=True)
        finally:
            fcntl.flock(self._pipe, fcntl.LOCK_UN)


def work(folder: Path) -> int:
    """Runs the job that the supervisor described in `folder`."""
    die_with_parent()
    if select.select([sys.stdin], [], [], 0)[0]:
        return 1  # stdin is a pipe from the command, which ended before the line above could take effect
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGHUP])
    reporter = _Reporter(folder)
    reporter.send(kind="started", pid=os.getpid())
    try:
        job = json.loads((folder / "job.json").read_text())
        with showing(reporter, launched_rank()):
            text = run_here(pkgutil.resolve_name(job["function"]), load_config(job["config"]), job["options"])
    except Exception as error:
        details = "" if is_expected(error) else traceback.format_exc()
        reporter.send(kind="failed", text=describe(error), details=details, echo=is_lost_rank(error))
        if (details or is_lost_rank(error)) and int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) > 1:
            # The launcher names only one ended rank. If another was killed, let it be that one.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(_LINGER_SECONDS)
        return 1
    if text is not None:
        reporter.send(kind="result", text=text)
    return 0
