"""Paddle's global state that has only private names: `auto_cast`, the random generators and the list of kernels."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from ..requirements import PINNED_POOL_FLAG

# How many arguments each op has in the signatures that are known.
_ARGUMENTS = {
    "flash_attn": [10],
    "flashmask_attention": [10],
    "flash_attn_v3": [16],
    "flashmask_attention_v2": [7, 10],  # in Paddle 3.4 it can also exchange keys among ranks
    "batched_gemm": [5],
    "fused_gemm_epilogue": [6],
    "fused_linear_param_grad_add": [6],
    "fused_rms_norm_ext": [3],
    "fused_rotary_position_embedding": [9],
}


def autocast_dtype() -> paddle.dtype | None:
    """The dtype in which the caller's `auto_cast` runs a matmul, if it changes it."""
    tracer = framework._dygraph_tracer()
    if tracer._amp_level == core.AmpLevel.O0 or "matmul_v2" in tracer._get_amp_op_list()[1]:
        return None
    return getattr(paddle, tracer._amp_dtype)


def without_amp() -> AbstractContextManager[None]:
    """Keep a caller's `auto_cast` from rounding what must stay float32."""
    return _AtLevel(core.AmpLevel.O0)


class Autocast:
    """The state at the moment this was made."""

    def __init__(self) -> None:
        tracer = framework._dygraph_tracer()
        self._level, self._dtype, self._lists = tracer._amp_level, tracer._amp_dtype, tracer._get_amp_op_list()

    @contextmanager
    def restored(self) -> Iterator[None]:
        outer = Autocast()
        self._set_rules()
        try:
            with _AtLevel(self._level):
                yield
        finally:
            outer._set_rules()

    def _set_rules(self) -> None:
        tracer = framework._dygraph_tracer()
        tracer._amp_dtype = self._dtype
        tracer._set_amp_op_list(*self._lists)


class _AtLevel:
    """`auto_cast` itself is slow to enter, and would also add gradient hooks."""

    def __init__(self, level: Any) -> None:
        self._level, self._tracer = level, framework._dygraph_tracer()

    def __enter__(self) -> None:
        self._outer, self._tracer._amp_level = self._tracer._amp_level, self._level

    def __exit__(self, *_: object) -> None:
        self._tracer._amp_level = self._outer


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


def tracker_marks() -> list[Any]:
    """An object for each generator of fleet's tracker, which is replaced whenever `rng_state` has used that one.

    Comparing the states themselves would turn each into some kilobytes of text.
    """
    return list(get_rng_state_tracker().states_.values())


@cache
def registered_ops() -> frozenset[str]:
    """The ops for which this build has a kernel."""
    return frozenset(core._get_all_register_op_kernels("phi"))


def device_setter() -> Callable[[], object]:
    """For a new thread to call first. CUDA starts it on GPU 0, and `paddle.set_device` changes no thread's device."""
    kind, _, index = paddle.device.get_device().partition(":")
    return partial(core.set_cuda_current_device_id, int(index)) if kind == "gpu" else lambda: None


def pool_pinned_memory() -> None:
    """Paddle reads the flag once, when it makes its first tensor. After that the flag is left to tell the truth."""
    if paddle.device.get_device().startswith("gpu") and PINNED_POOL_FLAG not in os.environ and not _has_allocated():
        paddle.set_flags({PINNED_POOL_FLAG: True})


def pools_pinned_memory() -> bool:
    return paddle.get_flags(PINNED_POOL_FLAG)[PINNED_POOL_FLAG]


def _has_allocated() -> bool:
    return bool(core.host_memory_stat_peak_value("Allocated", 0) or paddle.device.max_memory_allocated())


def has_known_signature(op: str) -> bool:
    return argument_count(op) in _ARGUMENTS[op]


@cache
def argument_count(op: str) -> int | None:
    """From the headers of the installed Paddle. `_C_ops` shows no signatures, and crashes on a missing argument."""
    headers = Path(paddle.sysconfig.get_include(), "paddle/phi/api/include").glob("*api.h")
    found = re.search(rf" {op}\((.*)\);", "".join(header.read_text(encoding="utf-8") for header in sorted(headers)))
    if found is None:
        return None
    return sum("predefined_out" not in each for each in re.sub(r"<[^=]*?>+", "", found[1]).split(","))
