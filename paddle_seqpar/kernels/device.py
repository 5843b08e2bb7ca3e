"""What the current device is, and the few things that each kind does its own way."""

from __future__ import annotations

import resource
import sys
from collections import Counter
from functools import cache
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

# A GPU moves this many bytes at a time. From other addresses its copies are slower, and flash attention crashes.
ALIGNMENT_BYTES = 16


def device_kind() -> str:
    """`cpu`, `cuda`, or Paddle's name for another kind of device."""
    kind = paddle.device.get_device().partition(":")[0]
    return "cuda" if kind == "gpu" else kind


def has_cuda_op(name: str) -> bool:
    """Whether we are on a GPU and this build of Paddle has a kernel for the op. `_C_ops` lists it either way."""
    return device_kind() == "cuda" and name in _registered_ops()


@cache
def _registered_ops() -> frozenset[str]:
    return frozenset(core._get_all_register_op_kernels("phi"))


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


def default_generator() -> Any:
    """The `core.Generator` that Paddle's random ops draw from on the current device."""
    kind, _, index = paddle.device.get_device().partition(":")
    if kind == "cpu":
        return core.default_cpu_generator()
    if kind == "gpu":
        return core.default_cuda_generator(int(index))
    if kind == "xpu":
        return core.default_xpu_generator(int(index))
    return core.default_custom_device_generator(core.CustomPlace(kind, int(index)))


def peak_memory_bytes() -> int:
    """This process's peak so far: resident memory on a CPU, allocated memory on any other device."""
    if device_kind() == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return paddle.device.max_memory_allocated()


def synchronize() -> None:
    """Block until the device has finished all queued work."""
    if device_kind() != "cpu":
        paddle.device.synchronize()
