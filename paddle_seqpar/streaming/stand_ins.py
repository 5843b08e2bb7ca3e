"""Stand-ins for tensors that every piece uses, so that each real one gets its gradient once, summed in float32."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import Layer

from ..errors import UsageError
from ..kernels import accumulator_dtype, cast


def _captured(function: Callable[..., Any]) -> list[Any]:
    """The objects that a callable brings along."""
    if isinstance(function, partial):
        return [*_captured(function.func), *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__self__]
    if inspect.isfunction(function):
        return [*_closed_over(function), *_globals_read(function), *(function.__defaults__ or ())]
    return [function]


def _closed_over(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _globals_read(function: Any) -> list[Any]:
    """`inspect.getclosurevars` would also list a global that merely shares its name with an attribute."""
    return [function.__globals__.get(name) for name in _global_names(function.__code__)]


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...]:
    return tuple(op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")


def layers_of(function: Callable[..., Any]) -> list[Layer]:
    """The layers that a callable is, belongs to or names. Parameters elsewhere get a gradient for each piece."""
    if not callable(function):
        raise UsageError(f"expected a layer or a function, got {type(function).__name__}")
    captured = _captured(function)
    if any(isinstance(x, Tensor) and not x.stop_gradient and not x.is_leaf for x in captured):
        raise UsageError(
            f"{getattr(function, '__name__', 'the function')} closes over a computed tensor that needs a gradient; "
            "pass that tensor as an argument after the function"
        )
    return [x for x in captured if isinstance(x, Layer)]


def hand_over(tensor: Tensor, total: Tensor) -> Tensor | None:
    """What a PyLayer returns for a float32 gradient: itself in the tensor's dtype, or None once in `main_grad`."""
    if not hasattr(tensor, "main_grad"):
        return cast(total, tensor.dtype)
    tensor.main_grad = total if tensor.main_grad is None else tensor.main_grad.add_(total)
    return None


class StandIns:
    """Leaves that share the data of the layers' trainable parameters and of the given tensors."""

    def __init__(self, layers: Sequence[Layer], tensors: Sequence[Tensor]) -> None:
        tables = {id(sub): sub._parameters for layer in layers for sub in layer.sublayers(include_self=True)}
        self._slots = [
            (table, name, parameter)
            for table in tables.values()
            for name, parameter in table.items()
            if parameter is not None and not parameter.stop_gradient
        ]
        trainable = [*(parameter for *_, parameter in self._slots), *(x for x in tensors if not x.stop_gradient)]
        self.originals = list({id(x): x for x in trainable}.values())
        self._leaves = {id(x): _leaf_like(x) for x in self.originals}

    def of(self, tensor: Tensor) -> Tensor:
        return self._leaves.get(id(tensor), tensor)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Make the layers use the stand-ins."""
        current = [table[name] for table, name, _ in self._slots]
        for table, name, parameter in self._slots:
            table[name] = self.of(parameter)
        try:
            yield
        finally:
            for (table, name, _), parameter in zip(self._slots, current):
                table[name] = parameter

    def begin_backward(self) -> None:
        for original in self.originals:
            self.of(original).main_grad = getattr(original, "main_grad", None)

    def end_piece(self) -> None:
        """Move half-precision gradients into the float32 sums before the next piece adds to them."""
        for leaf in self._leaves.values():
            if leaf.dtype != accumulator_dtype(leaf) and leaf.grad is not None:
                hand_over(leaf, leaf.grad.astype(accumulator_dtype(leaf)))
                leaf.clear_gradient(False)

    def gradients(self) -> list[Tensor | None]:
        """What to return for each of `originals`."""
        return [self._gradient(original) for original in self.originals]

    def _gradient(self, original: Tensor) -> Tensor | None:
        leaf = self.of(original)
        if leaf.grad is not None:
            hand_over(leaf, leaf.grad.detach())
        if hasattr(original, "main_grad"):
            original.main_grad = leaf.main_grad
            return None
        if leaf.main_grad is None:  # Paddle crashes on a missing gradient of anything but a leaf
            return None if original.is_leaf else paddle.zeros_like(original)
        return cast(leaf.main_grad, original.dtype)


def _leaf_like(tensor: Tensor) -> Tensor:
    leaf = tensor.detach()
    leaf.__dict__.update(tensor.__dict__)
    leaf.stop_gradient = False
    return leaf
