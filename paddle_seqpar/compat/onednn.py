"""The oneDNN library inside Paddle's wheel. Paddle's own matmul does not use it, and is up to five times slower."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle


@functools.cache
def library() -> Any:
    """None on a build that has none, such as one for Arm. Its bfloat16 product is exported, but is in no header."""
    try:
        found = ctypes.CDLL(str(Path(paddle.__file__).with_name("libs") / "libdnnl.so.3"))
    except OSError:
        return None
    return found if hasattr(found, "dnnl_gemm_bf16bf16f32") and hasattr(found, "omp_set_num_threads") else None


@contextmanager
def single_threaded() -> Iterator[None]:
    """oneDNN starts no OpenMP threads from this thread meanwhile."""
    runtime = _openmp()
    before = runtime.omp_get_max_threads()
    runtime.omp_set_num_threads(1)
    try:
        yield
    finally:
        runtime.omp_set_num_threads(before)


@functools.cache
def _openmp() -> Any:
    """Paddle loads two OpenMP runtimes. The library calls a global one if there is one, and else its own."""
    everything = ctypes.CDLL(None)
    return everything if hasattr(everything, "omp_set_num_threads") else library()
