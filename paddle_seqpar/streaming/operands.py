"""The tensors that an op takes, as its pieces see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import paddle
from paddle import Tensor

from ..errors import UsageError
from ..kernels import cast, narrow
from ..offload import DeviceStore, Store, Ticket
from ..planning.masks import Span
from ..sequence_parallel.pieces import Assembly, add
from .lookahead import fetched_ahead


def as_leaf(x: Tensor, needs_grad: bool = True) -> Tensor:
    leaf = x.detach()
    leaf.stop_gradient = not (needs_grad and x.is_floating_point())
    return leaf


class Cut:
    """A tensor of which each piece gets one span along an axis, or, without spans, that is its op's only piece."""

    def __init__(self, tensor: Tensor, axis: int = 0, spans: Sequence[Span] = ()) -> None:
        self.tensor: Tensor | None = tensor
        self.needs_grad = not tensor.stop_gradient and tensor.is_floating_point()
        self._axis, self._spans = axis, spans
        self._shape, self.dtype = tensor.shape, tensor.dtype
        self._tickets: list[Ticket] = []
        self._store: Store = DeviceStore()
        self._grads: dict[int, Ticket] = {}

    def piece(self, index: int) -> Tensor:
        if self.tensor is None:
            return self._tickets[index].get()
        return narrow(self.tensor, self._axis, self._spans[index]) if self._spans else self.tensor

    def release(self, store: Store, keep_pieces: bool) -> None:
        """Let go of the tensor. The pieces of its gradient will wait in the store, and so do its own if kept."""
        if keep_pieces:
            self._tickets = [store.put(self.piece(index).detach()) for index in range(len(self._spans) or 1)]
        self.tensor = None
        if len(self._spans) > 1:
            self._store = store

    def prefetch(self, index: int) -> None:
        if self._tickets:
            self._tickets[index].prefetch()

    def free(self, index: int) -> None:
        if self._tickets:
            self._tickets[index].free()

    def add_grad(self, index: int, grad: Tensor | None) -> None:
        if self.needs_grad and grad is not None:
            grad = cast(grad.detach(), self.dtype)
            self._grads[index] = self._store.put(add(self._grads[index].take(), grad) if index in self._grads else grad)

    def take_grad(self) -> Tensor:
        """The whole gradient exists only from here, when the op has freed everything else."""
        if not self._grads:
            return paddle.zeros(self._shape, self.dtype)
        whole = Assembly(self._axis, self._spans or [Span(0, 1)])
        for index in fetched_ahead(sorted(self._grads), lambda index: self._grads[index].prefetch()):
            whole.add(index, self._grads.pop(index).take())
        return whole.take()


Operand: TypeAlias = Cut | Tensor  # a plain tensor goes whole to every piece


def operands_beside(
    x: Tensor, extras: Sequence[Tensor], axis: int, spans: Sequence[Span], per_token: Sequence[bool] | None = None
) -> list[Operand]:
    """x cut along the axis, then its extras: cut alike if they are per token, and whole if not."""
    for number, extra in enumerate(extras):
        if not isinstance(extra, Tensor):
            raise UsageError(
                f"extra {number} is a {type(extra).__name__}; make it a tensor, or bind it to the function"
            )
    if per_token is None:
        per_token = [_is_per_token(extra, x, axis, number) for number, extra in enumerate(extras)]
    if not isinstance(per_token, Sequence) or len(per_token) != len(extras):
        raise UsageError(f"per_token is {per_token!r} for {len(extras)} extras; give a list with one entry for each")
    operands: list[Operand] = [Cut(x, axis, spans)]
    for number, (extra, cut) in enumerate(zip(extras, per_token)):
        own_axis = _token_axis(extra, x, axis)
        if cut and own_axis is None:
            raise UsageError(
                f"extra {number} is per token, so it needs {x.shape[axis]} along axis {axis}, got {list(extra.shape)}"
            )
        operands.append(Cut(extra, own_axis or 0, spans) if cut else extra)
    return operands


def _token_axis(extra: Tensor, x: Tensor, axis: int) -> int | None:
    """x's axis, or else the first of an extra that has no batch axis, such as `layout.positions`."""
    axes = [axis, 0] if extra.ndim < x.ndim else [axis]
    return next((each for each in axes if each < extra.ndim and extra.shape[each] == x.shape[axis]), None)


def _is_per_token(extra: Tensor, x: Tensor, axis: int, number: int) -> bool:
    if list(extra.shape) == [x.shape[axis]] and not extra.is_floating_point() and x.shape[axis] not in x.shape[:axis]:
        return True
    if extra.ndim <= axis or extra.shape[axis] != x.shape[axis] or x.shape[axis] == 1:
        return False
    if extra.ndim >= x.ndim or not extra.is_floating_point():
        return True
    if extra.shape[-1] % x.shape[-1] == 0:
        raise UsageError(
            f"extra {number} of shape {list(extra.shape)} could be per token or per sample beside x of shape "
            f"{list(x.shape)}; say which with per_token=[...]"
        )
    return True
