"""Paddle reports every step of starting up on every rank, and has no switch for most of it."""

import ctypes
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from paddle.base import core
from paddle.distributed import fleet, parallel

_WARNING = 1


@contextmanager
def quiet_stores() -> Iterator[None]:
    """Each store logs its connections through glog, whose level Paddle reads only while it is imported."""
    level = ctypes.c_int()
    with suppress(OSError, ValueError):  # on another build the lines are merely printed
        level = ctypes.c_int.in_dll(ctypes.CDLL(core.libpaddle.__file__), "_ZN3fLI17FLAGS_minloglevelE")
    before, level.value = level.value, max(level.value, _WARNING)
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
        with quiet_stores(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Currently not a parallel execution|Current global rank")
            yield
    finally:
        parallel._print_modified_flags = banner
        fleet.set_log_level("WARNING")
