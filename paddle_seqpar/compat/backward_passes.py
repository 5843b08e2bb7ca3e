"""The true start and end of a backward pass, and Paddle's own sequence-parallel hooks kept out of one."""

import gc
import math
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FunctionType
from typing import Any

from paddle.base import core
from paddle.distributed.fleet.utils import sequence_parallel_utils as stock


class OutermostPass:
    """Runs each outermost backward pass inside `around()`, while installed.

    Paddle's final hook fires at the end of every nested pass, such as one per recomputed block, and before the outer
    one is over. Tensor.backward and paddle.autograd.backward both call core.eager.run_backward, so this wraps that.
    """

    def __init__(self, around: Callable[[], AbstractContextManager[Any]]) -> None:
        self.running = False
        self._around = around
        self._wrapped: Any = None

    def install(self) -> None:
        if self._wrapped is None:
            self._wrapped, core.eager.run_backward = core.eager.run_backward, self

    def uninstall(self) -> None:
        if core.eager.run_backward is self:  # otherwise someone has wrapped us in turn, and still calls us
            core.eager.run_backward, self._wrapped = self._wrapped, None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = self._wrapped
        if self.running:
            return run(*args, **kwargs)
        self.running = True
        try:
            with self._around():
                return run(*args, **kwargs)
        finally:
            self.running = False


class StockHooks:
    """Paddle's gradient hooks cannot be listed or removed, so this finds their closures through the collector."""

    def __init__(self) -> None:
        factories = (stock.create_fused_allreduce_gradient_hook, stock.create_non_fused_allreduce_gradient_hook)
        self._codes = [code for f in factories for code in f.__code__.co_consts if isinstance(code, CodeType)]
        self._found: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        self._other_references: int | None = None

    @contextmanager
    def silenced(self, parameter_ids: Collection[int]) -> Iterator[None]:
        """Keeps the stock hooks of these parameters from reducing, by making their call counters NaN meanwhile."""
        counters = []
        for hook in self._hooks():
            cells = {name: cell.cell_contents for name, cell in zip(hook.__code__.co_freevars, hook.__closure__ or ())}
            if any(id(parameter) in parameter_ids for parameter in cells.get("parameter_list", [cells.get("param")])):
                hook.__defaults__ = (None,) * hook.__code__.co_argcount  # the fused one crashes for want of it
                counters.append((cells["step"], cells["step"][0]))
                cells["step"][0] = math.nan
        try:
            yield
        finally:
            for counter, calls in counters:
                counter[0] = calls

    def _hooks(self) -> list[FunctionType]:
        # Each closure holds one reference to its code, so the slow search is needed only when that count is off.
        if self._references() - len(self._found) != self._other_references:
            self._found.update(found for found in gc.get_referrers(*self._codes) if isinstance(found, FunctionType))
            self._other_references = self._references() - len(self._found)
        return list(self._found)

    def _references(self) -> int:
        return sum(sys.getrefcount(code) for code in self._codes)
