"""Paddle's asynchronous loader, and every way for the host to wait for the device."""

import threading

import numpy as np
import paddle
from paddle import _C_ops
from paddle.incubate.tensor import manipulation

from paddle_seqpar.offload import transfers

from .gpu import Task, bytes_of, require

_LAG = 6  # copies issued before the host sees an awaited one as complete
_HOST_READS = ("numpy", "item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__", "__array__")
_SIZED_BY_VALUES = ("nonzero", "masked_select", "unique", "unique_consecutive", "bincount")  # the host reads the size
_PINNED = object()


class Loader:
    """One stream, whose copies run in order."""

    def __init__(self, gpu):
        self.gpu, self.copies = gpu, []
        self.lock = threading.RLock()  # the disk store's worker waits for copies too

    def offload(self, host, x):
        require(not self.gpu.is_pinned(x), "offload needs a source on the GPU")
        copy = self._start("offload", host, x)
        copy.task.must_outlive(self.gpu.pin(host), "pinned memory", until="finished")
        return copy

    def reload(self, x, host):
        require(self.gpu.is_pinned(host), "reload needs a pinned source")
        require(self.copies, "a loader has no stream before its first offload")
        self.run_through(self._writer_of(host))
        copy = self._start("reload", x, host)
        copy.task.must_outlive(host, "pinned memory", until="finished")
        copy.task.must_outlive(x, "target", until="delivered")
        return copy

    def run_through(self, last, finish=False):
        with self.lock:
            for copy in self.copies[: last + 1]:
                # An offload runs once a later copy has; but compute may use a reload only after a wait that covers it.
                if copy.task.name == "offload" or finish:
                    copy.task.deliver()
                copy.task.finished |= finish

    def _writer_of(self, host):
        return max((copy.index for copy in self.copies if copy.target_id == id(host)), default=-1)

    def _start(self, name, target, source):
        require(source.is_contiguous(), f"{name} copies raw bytes and ignores strides")
        with self.lock, self.gpu.doing(name, bytes_of(source).size):
            paddle.empty(source.shape, source.dtype)._share_underline_tensor_to(target)
            self.copies.append(Copy(self, Task(self.gpu, name, source, target, bytes_of(source)), id(target)))
            return self.copies[-1]


class Copy:
    def __init__(self, loader, task, target_id):
        self.loader, self.task, self.target_id, self.index = loader, task, target_id, len(loader.copies)

    def cuda_wait(self):
        with self.loader.lock:
            self.task.wait()

    def cpu_wait(self):
        self.loader.gpu.call_cuda("cpu_wait")
        if threading.current_thread() is threading.main_thread():
            self.loader.gpu.note("host_sync")
        self.loader.run_through(self.index, finish=True)

    def is_completed(self):
        self.task.finished |= self.task.delivered and len(self.loader.copies) > self.index + _LAG
        return self.task.finished


def install(patch, gpu):
    patch.setattr(manipulation, "create_async_load", lambda: Loader(gpu))
    link = transfers.GpuLink()
    patch.setattr(transfers, "link_of", lambda tensor: link)
    patch.setattr(paddle, "CUDAPinnedPlace", lambda: _PINNED)
    patch.setattr(paddle.Tensor, "pin_memory", lambda tensor: gpu.note("pin_memory") or gpu.pin(tensor.clone()))
    patch.setattr(paddle.device, "synchronize", lambda: gpu.note("host_sync"))
    real_to_tensor = paddle.to_tensor

    def to_tensor(data, dtype=None, place=None, stop_gradient=True):
        if place is _PINNED:
            return gpu.pin(real_to_tensor(data, dtype, None, stop_gradient))
        if place is None and not isinstance(data, paddle.Tensor):
            gpu.note("host_sync")  # a copy from pageable memory
        tensor = real_to_tensor(data, dtype, place, stop_gradient)
        tensor.kept_on_host = isinstance(place, paddle.CPUPlace)
        return tensor

    def cuda(tensor, device_id=None, blocking=True):
        gpu.note("upload" if gpu.is_pinned(tensor) and not blocking else "host_sync", bytes_of(tensor).size)
        return tensor.clone()

    def noting_a_sync(read):
        def method(tensor, *args, **kwargs):
            with gpu.doing("host_sync"):
                return read(tensor, *args, **kwargs)

        return method

    def indexing(real):
        def method(tensor, index, *value):
            parts = index if isinstance(index, tuple) else (index,)
            is_mask = any(isinstance(x, paddle.Tensor) and x.dtype == paddle.bool for x in parts)
            if is_mask or any(isinstance(x, list | np.ndarray) for x in (*parts, *value)):  # or pageable memory
                gpu.note("host_sync")
            return real(tensor, index, *value)

        return method

    for name in ("__getitem__", "__setitem__"):
        patch.setattr(paddle.Tensor, name, indexing(getattr(paddle.Tensor, name)))
    for name in (*_SIZED_BY_VALUES, "assign_value_"):
        patch.setattr(_C_ops, name, noting_a_sync(getattr(_C_ops, name)))
    patch.setattr(paddle, "to_tensor", to_tensor)
    patch.setattr(paddle.Tensor, "cuda", cuda)
    for name in _HOST_READS:
        patch.setattr(paddle.Tensor, name, noting_a_sync(getattr(paddle.Tensor, name)))
