"""Which errors are one line for the user, and which are faults that need their traceback."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import CommunicationError, StorageError, UsageError
from ..requirements import MissingPackageError

SAVING_MEMORY = "try recompute: true, offload, a smaller chunk_size or more ranks"


class JobFailed(Exception):
    """The ranks ended badly. The message is one line; `details` is a traceback or the end of a log, if any."""

    def __init__(self, message: str, details: str = "", exit_code: int = 1) -> None:
        super().__init__(message)
        self.details = details.rstrip() + "\n" if details.strip() else ""
        self.exit_code = exit_code


def ending_signals() -> list[signal.Signals]:
    """SIGTERM, and a closed terminal's SIGHUP unless `nohup` has asked to ignore it."""
    return [signal.SIGTERM, *([] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP])]


@contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """SIGTERM and SIGHUP act like Ctrl-C, so that a half-written draft is removed."""
    previous = {number: signal.signal(number, signal.default_int_handler) for number in ending_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def is_lost_rank(error: BaseException) -> bool:
    """Whether the error is only the echo of another rank's."""
    return isinstance(error, CommunicationError)


def is_expected(error: BaseException) -> bool:
    about_a_file = isinstance(error, OSError) and error.filename is not None
    expected = UsageError | StorageError | MissingPackageError | MemoryError
    return isinstance(error, expected) or about_a_file or is_lost_rank(error)


def describe(error: BaseException) -> str:
    """The error as one line."""
    if isinstance(error, MemoryError):
        return f"out of memory; {SAVING_MEMORY}"
    text = " ".join(line.strip() for line in str(error).strip().splitlines())
    return text if is_expected(error) else f"{type(error).__name__}: {text[:300]}"
