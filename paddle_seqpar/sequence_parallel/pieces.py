"""Cutting tensors along an axis, and putting them together again."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ..kernels import cast, widen, write_span
from ..planning.masks import Span


def add(a: Tensor, b: Tensor) -> Tensor:
    """a + b in a's dtype, also where the device has no half-precision arithmetic."""
    wide = widen(a)
    return cast(wide + cast(b, wide.dtype), a.dtype)


def view(x: Tensor) -> Tensor:
    """x's data as a new tensor. A PyLayer that returned an input, even a detached one, would count as in place."""
    return paddle._C_ops.reshape(x, x.shape)  # paddle.reshape would hand back x itself


def resized(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [size if index == axis % len(shape) else extent for index, extent in enumerate(shape)]


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else paddle.concat(list(parts), axis)


def pad_to(x: Tensor, axis: int, size: int) -> Tensor:
    """x with zeros after it along the axis."""
    missing = size - x.shape[axis]
    return paddle.concat([x, paddle.zeros(resized(x.shape, axis, missing), x.dtype)], axis) if missing else x


class Assembly:
    """A tensor that is filled with pieces along an axis as they come, so that it never exists twice."""

    def __init__(self, axis: int, spans: Sequence[Span]) -> None:
        self._axis, self._spans = axis, spans
        self._whole: Tensor | None = None
        self._filled: set[int] = set()

    def add(self, index: int, piece: Tensor) -> None:
        self._filled.add(index)
        if len(self._spans) == 1:
            self._whole = piece
            return
        if self._whole is None:
            self._whole = paddle.empty(resized(piece.shape, self._axis, self._spans[-1].stop), piece.dtype)
        write_span(self._whole, self._axis, self._spans[index], piece)

    def take(self) -> Tensor | None:
        """The tensor, with zeros for pieces that never came; None if none did."""
        whole, self._whole = self._whole, None
        if whole is not None:
            for index in set(range(len(self._spans))) - self._filled:
                shape = resized(whole.shape, self._axis, self._spans[index].size)
                write_span(whole, self._axis, self._spans[index], paddle.zeros(shape, whole.dtype))
        return whole
