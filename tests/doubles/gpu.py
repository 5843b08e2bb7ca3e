"""The record of what a pretended GPU was asked to do, and work on its other streams that is done only when awaited."""

import ctypes
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

POISON = 0xFF  # NaN in every float type
MOST_INDEXED = 2**31 - 1
_thread = threading.local()


def set_thread_device(index):
    _thread.device = index


class Violation(AssertionError):
    """A real GPU would have raised, crashed, hung or given wrong numbers."""


def require(condition, message):
    if not condition:
        raise Violation(message)


def require_indexable(*tensors):
    require(all(x.size <= MOST_INDEXED for x in tensors), "this op indexes with 32 bits")


def bytes_of(tensor):
    """The memory of a contiguous tensor. It does not keep the tensor alive."""
    size = int(tensor.size) * tensor.element_size()
    return np.frombuffer((ctypes.c_char * size).from_address(tensor.data_ptr()), np.uint8)


class Event(NamedTuple):
    name: str
    nbytes: int = 0


class Gpu:
    def __init__(self, capability):
        self.capability = capability
        self.deterministic = False  # FLAGS_cudnn_deterministic
        self.pools_pinned = True  # FLAGS_use_auto_growth_pinned_allocator, as the commands set it
        self._idle_pinned = []  # the sizes of the pool's free blocks
        self.events = []
        self.tasks = []
        self.computed = 0  # calls of matmuls and of the ops that only a GPU has
        self.stalls = Counter()  # by name: the transfers that were waited for with none of those since they started
        self.violations = []  # raised at the end, as garbage collection would swallow them where they are found
        self._inside = threading.local()
        self._pinned = weakref.WeakValueDictionary()

    def names(self):
        return [event.name for event in self.events]

    def count(self, *names):
        return sum(event.name in names for event in self.events)

    def nbytes(self, *names):
        return sum(event.nbytes for event in self.events if event.name in names)

    def note(self, name, nbytes=0):
        if not getattr(self._inside, "depth", 0):
            self.events.append(Event(name, nbytes))

    @contextmanager
    def doing(self, name, nbytes=0):
        """Notes one event, and nothing of what the double does to carry it out."""
        self.note(name, nbytes)
        self._inside.depth = getattr(self._inside, "depth", 0) + 1
        try:
            yield
        finally:
            self._inside.depth -= 1

    def call_cuda(self, name):
        if threading.current_thread() is not threading.main_thread() and not hasattr(_thread, "device"):
            self.violations.append(f"{name} would make a context on GPU 0, as its thread has not set its device")

    def pin(self, tensor):
        """The pool gives the smallest free block that fits. Without it, every tensor is pinned anew."""
        size = int(tensor.size) * tensor.element_size()
        if block := min((each for each in list(self._idle_pinned) if each >= size), default=0):
            self._idle_pinned.remove(block)
        else:
            self.events.append(Event("pin", size))
        if self.pools_pinned:
            weakref.finalize(tensor, self._idle_pinned.append, block or size)
        self._pinned[id(tensor)] = tensor
        return tensor

    def is_pinned(self, tensor):
        return id(tensor) in self._pinned


class Task:
    """`result` reaches `target` only on `deliver`. Until then the target is poison, and the source must not change."""

    def __init__(self, gpu, name, source, target, result):
        self.gpu, self.name = gpu, name
        self.delivered = False  # the compute stream has waited
        self.finished = False  # the host may rely on it
        self._result, self._target = result.copy(), weakref.ref(target)
        bytes_of(target)[:] = POISON
        self._source, self._snapshot = source.detach(), bytes_of(source).copy()
        self._watches, self._computed = [], gpu.computed
        gpu.tasks.append(self)

    def must_outlive(self, tensor, role, until):
        """Paddle's allocator does not know that this task uses `tensor`, so its caller has to hold it."""

        def check(_):
            if not getattr(self, until):
                self.gpu.violations.append(f"the {role} of {self.name} was freed before it was {until}")

        self._watches.append(weakref.ref(tensor, check))

    def wait(self):
        """The compute stream's."""
        self.gpu.stalls[self.name] += self.gpu.computed == self._computed and not self.delivered
        with self.gpu.doing(f"{self.name}_wait"):
            self.deliver()

    def deliver(self):
        if self.delivered:
            return
        self.delivered = True
        source, self._source = self._source, None
        if (bytes_of(source) != self._snapshot).any():
            self.gpu.violations.append(f"the source of {self.name} was overwritten in flight")
        target = self._target()
        if target is not None:
            if (bytes_of(target) != POISON).any():
                self.gpu.violations.append(f"the target of {self.name} was overwritten in flight")
            bytes_of(target)[:] = self._result.view(np.uint8).ravel()
        self._result = self._snapshot = None

    def forget(self):
        self._watches.clear()
