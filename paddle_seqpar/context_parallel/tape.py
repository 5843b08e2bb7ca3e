"""What lets a recomputed block skip its attention: the results of the first run, in the order of the calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import paddle

from ..offload import Store
from ..streaming.conditions import Conditions
from .shelf import Shelf


class Record(NamedTuple):
    shelf: Shelf  # holds the output and log-sum-exp
    conditions: Conditions
    dtype: paddle.dtype


class Tape:
    """The first time that it runs it records, and the second time it replays."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.recording = True
        self.records: deque[Record] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)
        self.recording = False

    def next_record(self) -> Record:
        if not self.records:
            raise RuntimeError("a recomputed function made more attention calls than in its first run")
        return self.records.popleft()


_running: ContextVar[Tape | None] = ContextVar("tape", default=None)


def running_tape() -> Tape | None:
    return _running.get()
