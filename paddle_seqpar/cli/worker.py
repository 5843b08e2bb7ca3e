"""A rank that a command started. It reports to the command through a pipe, and cannot outlive it."""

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
from pathlib import Path
from typing import Any

from ..config.schema import load_config
from .display import record_event, showing
from .failures import describe, is_expected, is_lost_rank
from .ranks import launched_rank, run_here

_PR_SET_PDEATHSIG = 1
_LINGER_SECONDS = 5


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
