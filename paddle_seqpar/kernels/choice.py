"""Which attention kernel runs."""

from __future__ import annotations

import logging
import os
from functools import cache

import paddle

from ..errors import UsageError
from ..families.parts import MAX_HEAD_DIM
from . import cuda, library, native
from .device import KERNEL_VARIABLE, device_kind
from .interface import AttentionKernel
from .portable import PortableKernel

KERNEL_NAMES = ("cuda", "native", "portable")
_FASTEST = {"cuda": "cuda", "cpu": "native"}

logger = logging.getLogger("paddle_seqpar")


def attention_kernel(
    dtype: paddle.dtype, head_dim: int, *, bias: bool = False, dropout: bool = False, name: str | None = None
) -> AttentionKernel:
    """The fastest kernel that can do this work on the current device, or the one asked for.

    `name` is auto, cuda, native or portable. If it is None or auto, $PADDLE_SEQPAR_KERNEL may name one.
    """
    name = _checked(name, "kernel")
    if name == "auto":
        name = _checked(os.environ.get(KERNEL_VARIABLE), KERNEL_VARIABLE)
    forced = name != "auto"
    if not forced:
        name = _FASTEST.get(device_kind(), "portable")
    obstacle = kernel_obstacle(name, dtype, head_dim, bias=bias, dropout=dropout)
    if obstacle and forced:
        raise UsageError(f"the {name} attention kernel was asked for, but {obstacle}; use auto or portable")
    if obstacle:
        # float64 is for checking, so nobody expects it to be fast.
        level = logging.INFO if dtype == paddle.float64 else logging.WARNING
        _log_once(level, f"Attention runs on the portable kernel, which is several times slower, because {obstacle}")
        return PortableKernel()
    if name == "cuda":
        kernel, reason, is_loss = cuda.choose(dtype, head_dim, dropout=dropout)
        level = logging.WARNING if is_loss else logging.INFO
        _log_once(level, f"Attention runs on the cuda kernel ({kernel.title}), because {reason}")
        return kernel
    _log_once(logging.INFO, f"Attention runs on the {name} kernel")
    if name == "native":
        return native.NativeKernel()
    return PortableKernel()


def kernel_obstacle(
    name: str, dtype: paddle.dtype, head_dim: int, *, bias: bool = False, dropout: bool = False
) -> str | None:
    """Why the kernel `name` cannot do this work on the current device, or None if it can."""
    if name == "portable":
        return None
    if name != _FASTEST.get(device_kind()):
        return f"it does not run on this device ({device_kind()})"
    if name == "cuda":
        return cuda.obstacle(dtype, head_dim, bias=bias, dropout=dropout)
    if dtype == paddle.float64:
        return "the native kernel computes in float32 and the inputs are float64"
    if head_dim > MAX_HEAD_DIM:
        return f"the head dimension is {head_dim} and the native kernel takes at most {MAX_HEAD_DIM}"
    if not native.available():
        return library.obstacle()
    return None


def _checked(name: str | None, source: str) -> str:
    cleaned = str(name or "").strip().lower() or "auto"
    if cleaned not in ("auto", *KERNEL_NAMES):
        raise UsageError(f"{source} is {name!r}; use auto, {', '.join(KERNEL_NAMES)}")
    return cleaned


@cache
def _log_once(level: int, message: str) -> None:
    logger.log(level, message)
