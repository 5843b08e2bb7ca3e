"""The peak of Paddle's host allocator, for tests of what holds memory."""

import gc
import time

from paddle.base import core


def settle():
    """Lets the threads of earlier tests' disk stores end.

    Paddle counts bytes for each thread, and adds an ending thread's count to another's. If that happens after a
    reset, the peak stops rising.
    """
    gc.collect()
    time.sleep(0.2)


def reset_peak():
    """Gives the bytes now in use."""
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    return core.host_memory_stat_current_value("Allocated", 0)


def peak():
    current = core.host_memory_stat_current_value("Allocated", 0)
    value = core.host_memory_stat_peak_value("Allocated", 0)
    assert value >= current, "Paddle has lost track of the peak"
    return value
