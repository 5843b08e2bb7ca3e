"""Which generation of flash attention this GPU and this build of Paddle can run."""

from __future__ import annotations

import os
from functools import cache
from typing import NamedTuple

import paddle

from ...compat.runtime import has_known_signature
from ...errors import UsageError
from ...families.parts import MAX_HEAD_DIM
from ...schedule.masks import Mask, Span
from ..device import HALF_DTYPES, has_cuda_op
from ..interface import ChunkPair, Gradients, SoftmaxState
from .attention import CudaKernel
from .flash_ops import GENERATIONS

VERSION_VARIABLE = "PADDLE_SEQPAR_FLASH_VERSION"
DETERMINISTIC_FLAG = "FLAGS_cudnn_deterministic"
_DETERMINISTIC_HEAD_DIM = 128  # up to which FlashMask's third generation can add in a fixed order
_DETERMINISTIC_COST = (
    f"Under {DETERMINISTIC_FLAG}, its backward keeps only batch x heads of the GPU's processors busy, and may be "
    "about 30 times slower with few heads on a rank"
)
_TRIAL_TOKENS = Span(0, 16)


class Choice(NamedTuple):
    kernel: CudaKernel
    reason: str  # for its generation
    is_loss: bool = False  # whether this GPU would run the work faster with another build of Paddle, or other flags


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
    kernel = choose(dtype, head_dim, dropout=dropout).kernel
    plain = None if kernel.masks_all else _trial_failure(kernel.version, False, dtype, head_dim)
    return plain or _trial_failure(kernel.masked_version, True, dtype, head_dim)


def choose(dtype: paddle.dtype, head_dim: int, *, dropout: bool) -> Choice:
    """The fastest kernel for work that has no `obstacle`, and why it is that one."""
    if is_deterministic():
        return _choose_deterministic(dtype, head_dim, dropout)
    if reason := _third_generation_obstacle(dropout):
        return Choice(CudaKernel(2), reason)
    if reason := _trial_failure(3, False, dtype, head_dim):
        return Choice(CudaKernel(2), reason, is_loss=True)
    if dtype == paddle.float16:
        return Choice(CudaKernel(3, 2), "FlashAttention-3 takes masks only in bf16")
    if reason := _trial_failure(3, True, dtype, head_dim):
        return Choice(CudaKernel(3, 2), reason, is_loss=True)
    return Choice(CudaKernel(3), "this GPU has compute capability 9.0")


def is_deterministic() -> bool:
    return paddle.get_flags(DETERMINISTIC_FLAG)[DETERMINISTIC_FLAG]


def _choose_deterministic(dtype: paddle.dtype, head_dim: int, dropout: bool) -> Choice:
    reason = _third_generation_obstacle(dropout)
    if not reason and (dtype != paddle.bfloat16 or head_dim > _DETERMINISTIC_HEAD_DIM):
        reason = f"FlashAttention-3 has a fixed order only in bf16, for heads of up to {_DETERMINISTIC_HEAD_DIM}"
    if reason := reason or _trial_failure(3, True, dtype, head_dim):
        return Choice(CudaKernel(2), f"{reason}. {_DETERMINISTIC_COST}", is_loss=True)
    return Choice(CudaKernel(3, masks_all=True), f"its FlashMask op has the fixed order of {DETERMINISTIC_FLAG}")


def _third_generation_obstacle(dropout: bool) -> str | None:
    newest = os.environ.get(VERSION_VARIABLE, "").strip() or "3"
    if newest not in ("2", "3"):
        raise UsageError(f"{VERSION_VARIABLE} is {newest!r}; use 2 to rule out FlashAttention-3, or 3 to allow it")
    if (capability := paddle.device.cuda.get_device_capability()) != (9, 0):
        return f"FlashAttention-3 needs compute capability 9.0 and this GPU has {capability[0]}.{capability[1]}"
    if newest == "2":
        return f"{VERSION_VARIABLE} is 2"
    if dropout:
        return "FlashAttention-3 has no dropout"
    return None


@cache
def _trial_failure(version: int, masked: bool, dtype: paddle.dtype, head_dim: int) -> str | None:
    """A build may register a kernel whose body was compiled out, so only a call can tell."""
    ops = GENERATIONS[version].masked_ops if masked else GENERATIONS[version].plain_ops
    if missing := [op for op in ops if not has_cuda_op(op)]:
        return f"this build of Paddle has no {missing[0]} kernel"
    if not has_known_signature(ops[0]):
        return f"{ops[0]} of this Paddle takes other arguments than in 3.3 or 3.4"
    kernel, x = CudaKernel(version), paddle.ones([1, _TRIAL_TOKENS.size, 1, head_dim], dtype)
    pair = ChunkPair(Mask(causal=True, window=2 if masked else None), _TRIAL_TOKENS, _TRIAL_TOKENS, head_dim**-0.5)
    state, grads = SoftmaxState.empty(x), Gradients(*(paddle.zeros(x.shape, paddle.float32) for _ in "qkv"))
    try:
        kernel.forward(x, (x, x), pair, state)
        kernel.backward(x, (x, x), pair, state, x, grads)
    except (RuntimeError, OSError, ValueError) as error:  # what Paddle's C++ errors become
        return f"a trial call of FlashAttention-{version} failed: {' '.join(str(error).split())[:300]}"
    return None
