"""An op that works a piece at a time and is one node of the autograd graph."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.nn import Layer

from ..compat.autograd import clean_backward_errors
from ..errors import UsageError
from ..kernels import without_amp
from ..offload import Store
from ..sequence_parallel.pieces import view
from .conditions import Conditions
from .operands import Cut, Operand, as_leaf
from .stand_ins import StandIns, layers_of


class Job(ABC):
    """`functions` are the callables whose parameters need gradients.

    With `recompute`, backward finds the operands in the store and runs the functions again. Without, their graphs stay.
    """

    def __init__(
        self, functions: Sequence[Callable[..., Any]], operands: Sequence[Operand], store: Store, recompute: bool
    ) -> None:
        wanted = paddle.is_grad_enabled()
        layers = [layer for function in functions for layer in layers_of(function)] if wanted else []
        self.stand_ins = StandIns(layers, [x for x in operands if wanted and isinstance(x, Tensor)])
        self.conditions = Conditions()
        self.store = store
        self._cuts = [x for x in operands if isinstance(x, Cut)]
        # A plain function may use parameters that we cannot find, so its result always needs a gradient.
        self._opaque = not all(isinstance(function, Layer) for function in functions)
        trainable = bool(self.stand_ins.originals) or any(cut.needs_grad for cut in self._cuts)
        self.differentiable = wanted and (trainable or self._opaque)
        self.keeps_graphs = self.differentiable and not recompute

    @abstractmethod
    def forward(self) -> list[Tensor]:
        """The outputs, all floating point."""

    @abstractmethod
    def backward(self, grads: Sequence[Tensor]) -> None:
        """Send the outputs' gradients back into the operands and stand-ins."""

    def run(self) -> list[Tensor]:
        clean_backward_errors()
        with without_amp():
            if not self.differentiable:
                with paddle.no_grad():
                    return self._run_forward()
            anchor = [as_leaf(paddle.zeros([1]))] if self._opaque else []
            cuts = [cut.tensor for cut in self._cuts if cut.needs_grad]
            outputs = _Node.apply(self, *cuts, *self.stand_ins.originals, *anchor)
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        for output in outputs:
            output.register_hook(partial(_refuse_second_backward, weakref.ref(self)))
        return outputs

    def _run_forward(self) -> list[Tensor]:
        outputs = [view(output.detach()) for output in self.forward()]
        self.conditions.finish()
        for cut in self._cuts:
            cut.release(self.store, keep_pieces=self.differentiable and not self.keeps_graphs)
        return outputs

    def _run_backward(self, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        self.stand_ins.begin_backward()
        with without_amp():
            self.backward(grads)
            cuts = [cut.take_grad() for cut in self._cuts if cut.needs_grad]
            return (*cuts, *self.stand_ins.gradients(), *[None] * self._opaque)


class _Node(PyLayer):
    @staticmethod
    def forward(ctx: Any, job: Job, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.job = job
        return tuple(job._run_forward())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        job, ctx.job = ctx.job, None
        return job._run_backward(grads)


def _refuse_second_backward(job: weakref.ref[Job], _: Tensor) -> None:
    """Paddle would crash before it reached the node."""
    if job() is None:
        raise UsageError("backward frees a chunked op's chunks, so it can run only once; run forward again")
