"""The tensors in a nest of arguments or results, apart from the nest."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from paddle import Tensor


class _Place(int):
    """Stands where a tensor stood."""


class Pytree:
    """A nest of tuples, lists, dicts and dataclasses, without those of its tensors that are `wanted`."""

    def __init__(self, nest: Any, wanted: Callable[[Tensor], bool] = lambda _: True) -> None:
        self._tensors: list[Tensor] = []

        def emptied(leaf: Any) -> Any:
            if not (isinstance(leaf, Tensor) and wanted(leaf)):
                return leaf
            self._tensors.append(leaf)
            return _Place(len(self._tensors) - 1)

        self._nest = _mapped(emptied, nest)

    def take_tensors(self) -> list[Tensor]:
        tensors, self._tensors = self._tensors, []
        return tensors

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return _mapped(lambda leaf: tensors[leaf] if isinstance(leaf, _Place) else leaf, self._nest)


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """Unlike `paddle.utils.map_structure`, this leaves alone whatever has nothing to replace, such as a config."""
    if isinstance(nest, dict):
        items = list(nest.items())
    elif type(nest) in (tuple, list) or (isinstance(nest, tuple) and hasattr(nest, "_make")):
        items = list(enumerate(nest))
    elif is_dataclass(nest) and not isinstance(nest, type):
        items = [(field.name, getattr(nest, field.name, None)) for field in fields(nest)]
    else:
        return function(nest)
    values = [_mapped(function, value) for _, value in items]
    if all(new is old for new, (_, old) in zip(values, items)):
        return nest
    if isinstance(nest, tuple | list):
        return getattr(nest, "_make", type(nest))(values)
    rebuilt = copy.copy(nest)
    assign = rebuilt.__setitem__ if isinstance(rebuilt, dict) else partial(object.__setattr__, rebuilt)
    for (key, _), value in zip(items, values):
        assign(key, value)
    return rebuilt
