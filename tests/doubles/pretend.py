"""Puts every double in place."""

from contextlib import contextmanager
from functools import partial

import paddle
import pytest
from paddle import _C_ops
from paddle.base import core

from paddle_seqpar.compat import runtime
from paddle_seqpar.kernels import choice, device, verify
from paddle_seqpar.kernels.cuda import support
from paddle_seqpar.requirements import PINNED_POOL_FLAG

from . import copies, half, nccl
from .flash import FlashOps
from .fused import FusedOps
from .gpu import Gpu, require, set_thread_device

FLASH_OPS, FUSED_OPS = ([name for name in vars(ops) if not name.startswith("_")] for ops in (FlashOps, FusedOps))


@contextmanager
def pretend_gpu(capability=(8, 0), without=(), name="Pretended GPU", flash=FlashOps):
    """A GPU of this compute capability, whose Paddle has every op but those in `without`."""
    if paddle.is_compiled_with_cuda():
        pytest.skip("the doubles are for Paddle's CPU build")
    gpu = Gpu(capability)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(choice.KERNEL_VARIABLE, raising=False)
        patch.setattr(paddle.device, "get_device", lambda: "gpu:0")
        patch.setattr(paddle.device.cuda, "get_device_capability", lambda: capability)
        patch.setattr(paddle.device, "max_memory_allocated", lambda: core.host_memory_stat_peak_value("Allocated", 0))
        patch.setattr(paddle.device, "max_memory_reserved", lambda: paddle.device.max_memory_allocated() + 2**20)
        patch.setattr(paddle.device.cuda, "get_device_name", lambda: name)
        patch.setattr(core, "default_cuda_generator", lambda index: core.default_cpu_generator(), raising=False)
        patch.setattr(core, "set_cuda_current_device_id", set_thread_device, raising=False)
        patch.setattr(device, "registered_ops", lambda: {*FLASH_OPS, *FUSED_OPS} - set(without))
        for ops, names in ((flash(gpu), FLASH_OPS), (FusedOps(), FUSED_OPS)):
            for op in names:
                patch.setattr(_C_ops, op, _noted(gpu, op, getattr(ops, op), op not in without))
        if flash is not FlashOps:
            ops = vars(FusedOps) | {op: getattr(flash, op) for op in FLASH_OPS}
            patch.setattr(runtime, "argument_count", lambda op: ops[op].__code__.co_argcount - 1)
        patch.setattr(paddle, "set_flags", partial(_set_flags, gpu, paddle.set_flags))
        patch.setattr(paddle, "get_flags", partial(_get_flags, gpu, paddle.get_flags))
        patch.setattr(verify, "LONG_TOKENS", 128)  # the doubles hold all of a call's scores
        half.install(patch)
        patch.setattr(paddle, "matmul", partial(_computing, gpu, paddle.matmul))
        copies.install(patch, gpu)
        nccl.install(patch, gpu)
        _forget_the_device()
        try:
            yield gpu
            require(not gpu.violations, "; ".join(gpu.violations))
            unawaited = [task.name for task in gpu.tasks if task.name in nccl.TRANSFERS and not task.delivered]
            require(not unawaited, f"nobody waited for {unawaited}")
        finally:
            for task in gpu.tasks:
                task.forget()
            _forget_the_device()


def _get_flags(gpu, real, name):
    ours = {"FLAGS_cudnn_deterministic": gpu.deterministic, PINNED_POOL_FLAG: gpu.pools_pinned}
    return {name: ours[name]} if isinstance(name, str) and name in ours else real(name)


def _set_flags(gpu, real, flags):
    gpu.deterministic = flags.get(support.DETERMINISTIC_FLAG, gpu.deterministic)
    real({name: value for name, value in flags.items() if name not in (support.DETERMINISTIC_FLAG, PINNED_POOL_FLAG)})


def _computing(gpu, op, *args, **kwargs):
    gpu.computed += 1
    return op(*args, **kwargs)


def _noted(gpu, name, op, registered):
    def call(*args):  # the real ops take no keywords
        require(registered, f"{name} was called in a build that lacks it")
        gpu.computed += 1
        with gpu.doing(name):
            return op(*args)

    return call


def _forget_the_device():
    support._trial_failure.cache_clear()
    choice._log_once.cache_clear()
