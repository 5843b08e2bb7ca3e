"""What the current device is, which dtype it computes in, and the few things that each kind does its own way."""

from __future__ import annotations

import ctypes
import math
import os
import resource
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, _C_ops
from paddle.autograd import PyLayer

from ..compat.runtime import has_known_signature, registered_ops
from . import casts, library, onednn

# A GPU moves this many bytes at a time. From other addresses its copies are slower, and flash attention crashes.
ALIGNMENT_BYTES = 16
HALF_DTYPES = (paddle.float16, paddle.bfloat16)
MOST_INDEXED = 2**31 - 1  # elements of one tensor: flash attention and the fused ops index with 32 bits
KERNEL_VARIABLE = "PADDLE_SEQPAR_KERNEL"
_LongestArray = ctypes.c_char * 2**46  # one type for every size, as ctypes never frees a type
_HOST = paddle.CPUPlace()
_LARGE_CAST = 2**14  # elements, from which our own repays its call


def device_kind() -> str:
    """`cpu`, `cuda`, or Paddle's name for another kind of device."""
    kind = paddle.device.get_device().partition(":")[0]
    return "cuda" if kind == "gpu" else kind


def has_cuda_op(name: str) -> bool:
    """Whether we are on a GPU and this build of Paddle has a kernel for the op. `_C_ops` lists it either way."""
    return device_kind() == "cuda" and name in registered_ops()


def has_fused_op(name: str) -> bool:
    """The same, if it also takes the arguments that we would give it. Otherwise plain ops do its work."""
    return has_cuda_op(name) and has_known_signature(name)


def has_bfloat16() -> bool:
    """Whether the current device can multiply bfloat16 matrices. A CPU does so in float32."""
    return device_kind() != "cuda" or paddle.device.cuda.get_device_capability() >= (8, 0)


def visible_gpus() -> int | None:
    """How many GPUs this process may use; None if Paddle was built without CUDA."""
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else None


def describe_devices() -> dict[str, str]:
    """Paddle's build and the hardware that it sees, for a bug report."""
    version, gpus = paddle.version, visible_gpus()
    release = f"{paddle.__version__} ({version.commit[:8]})"
    if gpus is None:
        return {"Paddle": f"{release}, built without CUDA"}
    cards = Counter(
        f"{card.name} (capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
        for card in map(paddle.device.cuda.get_device_properties, range(gpus))
    )
    return {
        "Paddle": f"{release}, CUDA {version.cuda()}, cuDNN {version.cudnn()}, NCCL {version.nccl()}",
        "GPUs": ", ".join(f"{count} x {card}" for card, count in cards.items()) or "none visible",
    }


def upload(array: np.ndarray) -> Tensor:
    """A host array as a tensor on the current device, without making the host wait for the device."""
    array = np.ascontiguousarray(array)
    if device_kind() != "cuda":
        return paddle.to_tensor(array)
    # A copy from pageable memory may wait for the stream. Paddle keeps the pinned source until the copy is done.
    return paddle.to_tensor(array, place=paddle.CUDAPinnedPlace()).cuda(blocking=False)


def peak_memory_bytes() -> int:
    """This process's peak so far: resident memory on a CPU, allocated memory on any other device."""
    if device_kind() == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return paddle.device.max_memory_allocated()


def peak_reserved_bytes() -> int | None:
    """The most that Paddle's allocator has taken from a GPU, free blocks included; None on other devices."""
    return paddle.device.max_memory_reserved() if device_kind() == "cuda" else None


def gpu_name() -> str:
    """As the driver gives it; empty on other devices."""
    return paddle.device.cuda.get_device_name() if device_kind() == "cuda" else ""


def synchronize() -> None:
    """Block until the device has finished all queued work."""
    if device_kind() != "cpu":
        paddle.device.synchronize()


def _is(x: Tensor, dtype: paddle.dtype) -> bool:
    return x.dtype is dtype or x.dtype == dtype  # Paddle's == takes six times as long


def accumulator_dtype(x: Tensor) -> paddle.dtype:
    """float32, except that float64 inputs keep their precision."""
    return paddle.float32 if _is(x, paddle.float32) or x.dtype != paddle.float64 else paddle.float64


def cast(x: Tensor, dtype: paddle.dtype) -> Tensor:
    """x in `dtype`; x itself, not a copy, if it already is."""
    if _is(x, dtype):
        return x
    is_slow = (x.dtype, dtype) in casts.CASTS and math.prod(x.shape) >= _LARGE_CAST and x.place.is_cpu_place()
    return _Cast.run(x, dtype) if is_slow and fast_paths_apply() and library.available() else x.astype(dtype)


class Op(PyLayer):
    """A PyLayer that is only its `value` where no graph is made. For one new token, the rest is most of its time."""

    value: Callable[..., Tensor]

    @classmethod
    def run(cls, *arguments: Any) -> Tensor:
        return cls.apply(*arguments) if paddle.is_grad_enabled() else cls.value(*arguments)


def host_empty(shape: Sequence[int], dtype: paddle.dtype = paddle.float32) -> Tensor:
    """`paddle.empty` on a CPU, in a quarter of its time."""
    return _C_ops.empty(shape, dtype, _HOST)


class _Cast(Op):
    @staticmethod
    def value(x: Tensor, dtype: paddle.dtype) -> Tensor:
        return casts.convert(x, dtype) if x.is_contiguous() else x.astype(dtype)

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: paddle.dtype) -> Tensor:
        ctx.source_dtype = x.dtype
        return _Cast.value(x, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return cast(grad, ctx.source_dtype)


def multiplies_bfloat16() -> bool:
    """Whether this is a CPU with instructions for bfloat16, and they may be used."""
    return fast_paths_apply() and onednn.has_bfloat16()


def widen(x: Tensor) -> Tensor:
    """x in the dtype that the device computes in: half precision becomes float32 on a CPU. Differentiable."""
    is_half = not _is(x, paddle.float32) and x.dtype in HALF_DTYPES
    return cast(x, paddle.float32) if is_half and device_kind() == "cpu" else x


def precise(x: Tensor) -> Tensor:
    """x in float32 on any device, unless it is float64."""
    return cast(x, accumulator_dtype(x))


def fast_paths_apply(*tensors: Tensor | None) -> bool:
    """Whether these are float32 CPU tensors with elements, and the portable kernel has not been asked for."""
    if device_kind() != "cpu" or os.environ.get(KERNEL_VARIABLE, "").strip().lower() == "portable":
        return False
    for x in tensors:
        if x is not None and (not _is(x, paddle.float32) or 0 in x.shape or not x.place.is_cpu_place()):
            return False
    return True


def host_floats(*tensors: Tensor) -> bool:
    """Whether these are CPU tensors of at most 32 bits, and the portable kernel has not been asked for."""
    return fast_paths_apply() and all(x.dtype in library.FLOAT_TYPES and x.place.is_cpu_place() for x in tensors)


def numpy_view(x: Tensor) -> np.ndarray:
    """x without a copy: as float32, or else as opaque elements that can only be moved.

    DLPack would give a read-only array, and refuses tensors that have a gradient.
    """
    if x.dtype == paddle.float32 and x.is_contiguous() and (count := math.prod(x.shape)):
        memory: Any = _LongestArray.from_address(x.data_ptr())
        memory.owner = x
        return np.frombuffer(memory, np.float32, count).reshape(x.shape)
    width = x.element_size()
    interface = {
        "version": 3,
        "typestr": np.dtype(np.float32).str if x.dtype == paddle.float32 else f"|V{width}",
        "data": (x.data_ptr(), False),
        "shape": tuple(x.shape),
        "strides": tuple(width * stride for stride in x.get_strides()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=x))
