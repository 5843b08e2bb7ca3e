"""Process-wide settings that make a CPU rank faster and smaller. Only the commands apply them, never an import."""

from __future__ import annotations

import ctypes
import logging
import os
from pathlib import Path

from .device import device_kind
from .fast_paths import fast_paths_apply
from .native import library

_PADDLE_ALLOCATOR_LIBRARY = "libphi_core.so"
_MKL_AVX2 = "5"

logger = logging.getLogger("paddle_seqpar")


def tune_process() -> None:
    """Call before the first matmul, and before other threads use Paddle. Does nothing on a GPU."""
    if device_kind() != "cpu":
        return
    if _is_amd_with_avx2():  # Paddle's MKL would run its SSE code there
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", _MKL_AVX2)
    if fast_paths_apply() and not _reuse_tensor_memory():
        logger.debug("Tensor memory is left to the system's allocator")


def _is_amd_with_avx2() -> bool:
    try:
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return False
    return {"AuthenticAMD", "avx2", "fma"} <= set(first_core.split())


def _reuse_tensor_memory() -> bool:
    """Puts csrc/block_cache.cpp between glibc and both Paddle's allocator and our kernels' scratch memory."""
    try:
        cache = ctypes.CDLL(str(library.path_of("block_cache")))
        users = [ctypes.CDLL(_PADDLE_ALLOCATOR_LIBRARY, os.RTLD_NOLOAD)]
    except OSError:  # it was not built, or this Paddle is laid out differently
        return False
    if library.available():
        users.append(library.choose()[1].functions)
    return all(cache.seqpar_cache_blocks_of(ctypes.c_void_p(user._handle)) for user in users)
