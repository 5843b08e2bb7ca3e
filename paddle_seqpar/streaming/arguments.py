"""The tensors in a nest of arguments or results, apart from the nest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor


class _Slot(int):
    """Stands where a tensor stood."""


class Arguments:
    """A nest of tuples, lists and dicts, without those of its tensors that are `wanted`."""

    def __init__(self, nest: Any, wanted: Callable[[Tensor], bool] = lambda _: True) -> None:
        self._tensors: list[Tensor] = []

        def emptied(leaf: Any) -> Any:
            if not (isinstance(leaf, Tensor) and wanted(leaf)):
                return leaf
            self._tensors.append(leaf)
            return _Slot(len(self._tensors) - 1)

        self._nest = _mapped(emptied, nest)

    def take_tensors(self) -> list[Tensor]:
        tensors, self._tensors = self._tensors, []
        return tensors

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        return _mapped(lambda leaf: tensors[leaf] if isinstance(leaf, _Slot) else leaf, self._nest)


def _mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """Unlike `paddle.utils.map_structure`, this leaves alone every class that it cannot rebuild, such as a config."""
    if type(nest) is dict:
        return {key: _mapped(function, value) for key, value in nest.items()}
    if type(nest) in (tuple, list):
        return type(nest)(_mapped(function, value) for value in nest)
    if isinstance(nest, tuple) and hasattr(nest, "_make"):
        return nest._make(_mapped(function, value) for value in nest)
    return function(nest)
