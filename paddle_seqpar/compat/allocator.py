"""Puts block_cache.cpp between Paddle's CPU allocator and glibc, by patching the library's table of imported functions.

No `mallopt` setting does as well. Measured on a step of configs/bench.yaml at 4,096 tokens with recompute and disk
offload (one thread, about 6 s, a peak of 635 MiB with the cache):

    mmap threshold    seconds in the system    page faults    peak memory
    the cache                  0.2                37,000
    256 KiB                    1.5               513,000          -2%
    glibc's own                0.5               106,000          +6%
    4 MiB                      0.5               154,000          +8%
    32 MiB                     0.1                 8,000          +9%
"""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

_PADDLE_ALLOCATOR_LIBRARY = "libphi_core.so"


def cache_large_blocks(built_cache: Path, others: Sequence[ctypes.CDLL]) -> bool:
    """Reuses the large blocks that Paddle and the `others` free, from now on. Gives whether it could."""
    try:
        cache = ctypes.CDLL(str(built_cache))
        users = [ctypes.CDLL(_PADDLE_ALLOCATOR_LIBRARY, os.RTLD_NOLOAD), *others]
    except OSError:  # it was not built, or this Paddle is laid out differently
        return False
    return all(cache.seqpar_cache_blocks_of(ctypes.c_void_p(user._handle)) for user in users)
