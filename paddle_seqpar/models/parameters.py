"""Which part of a whole parameter this rank holds, and its initial value."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from .. import distributed
from ..distributed.sharding import rows_to_fill
from ..kernels import cast, resized
from ..planning.masks import Span
from ..planning.seeds import derive_seed

_TILE = 1024  # random weights come in tiles of this edge, so that a rank draws only those that it holds


class Placement(NamedTuple):
    """A rank holds `size` entries of the whole tensor from `start` along `axis`, and perhaps padding after them."""

    whole_shape: tuple[int, ...]
    axis: int | None
    start: int
    size: int

    @property
    def slices(self) -> tuple[slice, ...]:
        """Selects this rank's part of the whole tensor."""
        own = slice(self.start, self.start + self.size)
        return tuple(own if axis == self.axis else slice(0, extent) for axis, extent in enumerate(self.whole_shape))

    def slices_of(self, rows: Span | None) -> tuple[slice, ...]:
        """Selects those rows of this rank's part, without the padding."""
        if rows is None or not self.whole_shape:
            return self.slices
        own, *others = self.slices
        return slice(min(own.start + rows.start, own.stop), min(own.start + rows.stop, own.stop)), *others


def placement(tensor: Tensor) -> Placement:
    """The placement of a parameter over fleet's mp ranks. `whole_size` on it gives its length without padding."""
    group, axis = distributed.mp_group(), getattr(tensor, "split_axis", None)
    if axis is None or not getattr(tensor, "is_distributed", False):
        return Placement(tuple(tensor.shape), None, 0, tensor.shape[0] if tensor.ndim else 1)
    share = tensor.shape[axis]
    whole = getattr(tensor, "whole_size", share * group.nranks)
    start = min(group.rank * share, whole)
    return Placement(tuple(resized(tensor.shape, axis, whole)), axis, start, min(share, whole - start))


@paddle.no_grad()
def fill(parameter: Tensor, read: Callable[[tuple[slice, ...]], np.ndarray]) -> None:
    """Set the parts of a parameter that this rank keeps. `read(index)` gives that part of the whole tensor."""
    where = placement(parameter)
    for rows, target in rows_to_fill(parameter):
        values = read(where.slices_of(rows))
        if list(values.shape) != list(target.shape):
            values = np.pad(values, [(0, padded - size) for padded, size in zip(target.shape, values.shape)])
        paddle.assign(cast(paddle.to_tensor(values), parameter.dtype), target)


def initialize(parameters: Iterable[tuple[str, Tensor]], seed: int, std: float) -> None:
    """Draw every matrix from a normal distribution, keyed by the seed and its name, so alike at every layout.

    A parameter's own `init_std` overrides `std`. Vectors keep the constant that they were made with.
    """
    for name, parameter in parameters:
        if parameter.ndim == 2:
            spread = np.float32(getattr(parameter, "init_std", std))
            fill(parameter, partial(_normal, derive_seed(seed, name), placement(parameter).whole_shape, spread))


def _normal(seed: int, shape: tuple[int, ...], std: np.float32, index: tuple[slice, ...]) -> np.ndarray:
    rows, columns = index
    top, left = (part.start - part.start % _TILE for part in (rows, columns))
    covered = np.empty((rows.stop - top, columns.stop - left), np.float32)
    for row, column in product(range(top, rows.stop, _TILE), range(left, columns.stop, _TILE)):
        extent = (min(_TILE, shape[0] - row), min(_TILE, shape[1] - column))
        tile = np.random.default_rng([seed, row, column]).standard_normal(extent, np.float32)
        target = covered[row - top : row - top + _TILE, column - left : column - left + _TILE]
        target[:] = tile[: target.shape[0], : target.shape[1]]
    return covered[rows.start - top :, columns.start - left :] * std
