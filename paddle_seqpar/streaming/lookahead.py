"""Start slow transfers one item early, and finish them one item late, so that compute runs in between."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Started = TypeVar("Started")


def fetched_ahead(items: Sequence[Item], prefetch: Callable[[Item], None]) -> Iterator[Item]:
    """Yield each item, having prefetched it and the next one."""
    for index, item in enumerate(items):
        for upcoming in items[index + 1 if index else 0 : index + 2]:
            prefetch(upcoming)
        yield item


def started_ahead(items: Iterable[Item], start: Callable[[Item], Started]) -> Iterator[Started]:
    """Yield `start(item)` for each item, having already started the next one."""
    started: list[Started] = []
    for item in items:
        started.append(start(item))
        if len(started) > 1:
            yield started.pop(0)
    while started:
        yield started.pop(0)


class Deferred:
    """Holds one action back until the next one comes."""

    def __init__(self) -> None:
        self._action: Callable[[], None] | None = None

    def push(self, action: Callable[[], None] | None) -> None:
        previous, self._action = self._action, action
        if previous is not None:
            previous()

    def flush(self) -> None:
        self.push(None)
