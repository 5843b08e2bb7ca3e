"""Paddle reports every step of starting up on every rank, and has no switch for most of it."""

import ctypes
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from paddle.base import core
from paddle.distributed import fleet, parallel

WARNING, ERROR = 1, 2


@contextmanager
def glog_level(least: int) -> Iterator[None]:
    """Hides the lines of Paddle's C++ log below a level, by writing to glog's variable.

    Without this, starting two ranks prints 12 lines about stores, and an error in backward one for each nested pass.
    `paddle.set_flags` refuses the level, and GLOG_minloglevel is read only while Paddle is imported, which a program
    may have done before it imports us. Redirecting stderr would also hide the cause of a failed start.
    """
    level = ctypes.c_int()
    with suppress(OSError, ValueError):  # on another build the lines are merely printed
        level = ctypes.c_int.in_dll(ctypes.CDLL(core.libpaddle.__file__), "_ZN3fLI17FLAGS_minloglevelE")
    before, level.value = level.value, max(level.value, least)
    try:
        yield
    finally:
        level.value = before


@contextmanager
def quiet_start() -> Iterator[None]:
    """Starting prints a banner of flags and a log on every rank, and warns about each group of one."""
    fleet.set_log_level("ERROR")
    banner = parallel._print_modified_flags
    parallel._print_modified_flags = lambda modified_flags: None
    try:
        with glog_level(WARNING), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Currently not a parallel execution|Current global rank")
            yield
    finally:
        parallel._print_modified_flags = banner
        fleet.set_log_level("WARNING")
