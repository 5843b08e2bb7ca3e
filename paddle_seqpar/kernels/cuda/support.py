"""Which generation of flash attention this GPU and this build of Paddle can run."""

from __future__ import annotations

import os
from functools import cache

import paddle

from ...config.architecture import MAX_HEAD_DIM
from ...errors import UsageError
from ..device import HALF_DTYPES, has_cuda_op
from ..verify import run_sample_pairs
from .attention import CudaKernel, padded_head_dim
from .flash_ops import GENERATIONS

VERSION_VARIABLE = "PADDLE_SEQPAR_FLASH_VERSION"
_THIRD_GENERATION_HEAD_DIMS = (64, 128, 256)  # those that Paddle itself sends to it
_THIRD_GENERATION_PADDLE = "3.3."  # later releases give its ops more arguments


def obstacle(dtype: paddle.dtype, head_dim: int, *, bias: bool, dropout: bool) -> str | None:
    """Why flash attention cannot do this work on the current GPU, or None if it can."""
    capability = paddle.device.cuda.get_device_capability()
    if capability < (8, 0):
        return f"flash attention needs compute capability 8.0 and this GPU has {capability[0]}.{capability[1]}"
    if dtype not in HALF_DTYPES:
        return f"flash attention needs bf16 or fp16 and the inputs are {str(dtype).removeprefix('paddle.')}"
    if bias:
        return "flash attention takes no bias"
    limit = 192 if (8, 0) < capability < (9, 0) else MAX_HEAD_DIM
    if head_dim > limit:
        return f"the head dimension is {head_dim} and flash attention on this GPU takes at most {limit}"
    return None if _third_generation_fits(dtype, head_dim, dropout) else _trial_failure(2, dtype, head_dim)


def fastest_kernel(dtype: paddle.dtype, head_dim: int, *, dropout: bool) -> CudaKernel:
    """The kernel for work that has no `obstacle`."""
    return CudaKernel(3 if _third_generation_fits(dtype, head_dim, dropout) else 2)


def _third_generation_fits(dtype: paddle.dtype, head_dim: int, dropout: bool) -> bool:
    newest = os.environ.get(VERSION_VARIABLE, "").strip() or "3"
    if newest not in ("2", "3"):
        raise UsageError(f"{VERSION_VARIABLE} is {newest!r}; use 2 to rule out FlashAttention-3, or 3 to allow it")
    return (
        newest == "3"
        and not dropout
        and paddle.device.cuda.get_device_capability() == (9, 0)
        and padded_head_dim(head_dim) in _THIRD_GENERATION_HEAD_DIMS
        and paddle.__version__.startswith(_THIRD_GENERATION_PADDLE)
        and _trial_failure(3, dtype, head_dim) is None
    )


@cache
def _trial_failure(version: int, dtype: paddle.dtype, head_dim: int) -> str | None:
    """A build may register a kernel whose body was compiled out, so only a call can tell."""
    if missing := [op for op in GENERATIONS[version].ops if not has_cuda_op(op)]:
        return f"this build of Paddle has no {missing[0]} kernel"
    try:
        run_sample_pairs(CudaKernel(version), dtype, head_dim)
    except (RuntimeError, OSError, ValueError) as error:  # what Paddle's C++ errors become
        return f"a trial call of FlashAttention-{version} failed: {' '.join(str(error).split())[:300]}"
    return None
