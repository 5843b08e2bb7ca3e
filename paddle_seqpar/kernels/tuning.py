"""Process-wide settings that make a CPU rank faster and smaller. Only the commands apply them, never an import."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from ..compat import onednn
from ..compat.allocator import cache_large_blocks
from . import library
from .device import device_kind, fast_paths_apply

_MKL_AVX2 = "5"

logger = logging.getLogger("paddle_seqpar")


def tune_process() -> None:
    """Call before the first matmul, and before other threads use Paddle. Does nothing on a GPU."""
    if device_kind() != "cpu":
        return
    if _is_amd_with_avx2():  # Paddle's MKL would run its SSE code there
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", _MKL_AVX2)
    if not fast_paths_apply():
        return
    kernels = [library.choose()[1].functions] if library.available() else []
    kernels += [onednn.library()] if onednn.library() else []
    if not cache_large_blocks(library.path_of("block_cache"), kernels):
        logger.debug("Tensor memory is left to the system's allocator")


def _is_amd_with_avx2() -> bool:
    try:
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return False
    return {"AuthenticAMD", "avx2", "fma"} <= set(first_core.split())
