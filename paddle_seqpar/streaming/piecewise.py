"""A function applied to the pieces of a job's operands, with a small graph of its own for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle
from paddle import Tensor

from ..kernels import cast
from ..sequence_parallel.pieces import view
from .job import Job
from .operands import Cut, Operand, as_leaf


class Passthrough:
    """The pieces themselves: the leading tensors, then one of each operand. It needs no graph and keeps nothing."""

    def __init__(self, operands: Sequence[Operand]) -> None:
        self._cuts = [operand for operand in operands if isinstance(operand, Cut)]

    def forward(self, index: int, *leading: Tensor) -> list[Tensor]:
        return [*leading, *(cut.piece(index) for cut in self._cuts)]

    def backward(self, index: int, grads: Sequence[Tensor], *leading: Tensor) -> list[Tensor]:
        """Add the piece's gradients to the operands', and return those of the leading tensors."""
        for cut, grad in zip(self._cuts, grads[len(leading) :]):
            cut.add_grad(index, grad)
        return list(grads[: len(leading)])

    def prefetch(self, index: int) -> None:
        for cut in self._cuts:
            cut.prefetch(index)

    def free(self, index: int) -> None:
        for cut in self._cuts:
            cut.free(index)


class Piecewise(Passthrough):
    """`function(piece number, *leading tensors, *pieces of the operands)`, which returns a sequence of tensors."""

    def __init__(
        self, job: Job, name: str, function: Callable[..., Sequence[Tensor]], operands: Sequence[Operand]
    ) -> None:
        super().__init__(operands)
        self._name, self._function, self._operands = name, function, operands
        # Not the job itself: a cycle would keep its chunks in the store until the collector runs.
        self._stand_ins, self._conditions, self._keeps_graphs = job.stand_ins, job.conditions, job.keeps_graphs
        self._graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
        self._dtypes: list[paddle.dtype] = []

    def forward(self, index: int, *leading: Tensor) -> list[Tensor]:
        if not self._keeps_graphs:
            return self._call(index, self._inputs(index, leading))
        _, outputs = self._graphs[index] = self._trace(index, leading)
        results = [output.detach() for output in outputs]
        for output in outputs:
            output._clear_dataptr()  # backward needs only its place in the graph
        return results

    def backward(self, index: int, grads: Sequence[Tensor], *leading: Tensor) -> list[Tensor]:
        inputs, outputs = self._graphs.pop(index) if self._keeps_graphs else self._trace(index, leading)
        live = [number for number, output in enumerate(outputs) if not output.stop_gradient]
        if live:
            paddle.autograd.backward([outputs[n] for n in live], [cast(grads[n], self._dtypes[n]) for n in live])
            self._stand_ins.end_piece()
        count = len(inputs) - len(self._operands)
        for operand, leaf in zip(self._operands, inputs[count:]):
            if isinstance(operand, Cut):
                operand.add_grad(index, leaf.grad)
        return [paddle.zeros_like(leaf) if leaf.grad is None else leaf.grad.detach() for leaf in inputs[:count]]

    def _inputs(self, index: int, leading: Sequence[Tensor]) -> list[Tensor]:
        pieces = (
            as_leaf(x.piece(index), x.needs_grad) if isinstance(x, Cut) else self._stand_ins.of(x)
            for x in self._operands
        )
        return [*map(as_leaf, leading), *pieces]

    def _call(self, index: int, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self._conditions.of(self._name, index), self._stand_ins.in_place():
            return list(self._function(index, *inputs))

    def _trace(self, index: int, leading: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        inputs = self._inputs(index, leading)
        with paddle.enable_grad():
            # A view of each output is ours to empty, and is distinct even where the function returns an input.
            outputs = [view(output) for output in self._call(index, inputs)]
        self._dtypes = [output.dtype for output in outputs]
        return inputs, outputs
