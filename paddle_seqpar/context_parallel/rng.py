"""The random and autocast state under which a chunk first ran, so that backward can run it again in the same way."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from ..kernels import Autocast, default_generator
from ..planning.seeds import derive_seed


class ForwardState:
    """Each chunk of a stage draws from a seed of its own, which differs between ranks and is derived, not stored.

    The default generator is the same on all ranks of a sequence, and must stay so. It moves by one draw if any chunk
    drew, and else not at all.
    """

    def __init__(self) -> None:
        self.drew = False
        self._autocast, self._seed = Autocast(), _fingerprint()
        self._starts: dict[tuple[str, int], Any] = {}
        self._latest: tuple[Any, dict[str, Any]] = None, {}
        self._end: _Generators | None = None

    def seed(self, *parts: int) -> int:
        """A seed for draws that the stage makes itself."""
        self.drew = True
        return derive_seed(self._seed, *parts)

    @contextmanager
    def of(self, function: str, chunk: int) -> Iterator[None]:
        """Run a function on a chunk: afresh the first time, and ever after as it ran then."""
        generator, tracker = default_generator(), get_rng_state_tracker()
        outer, tracked, is_replay = generator.get_state(), self._tracked(), (function, chunk) in self._starts
        if (start := self._starts.setdefault((function, chunk), tracked)) is not tracked:
            tracker.set_states_tracker(start)
        generator.manual_seed(derive_seed(self._seed, paddle.distributed.get_rank(), function, chunk))
        before = _fingerprint() if chunk == 0 else None  # the first chunk speaks for the rest
        try:
            with self._autocast.restored():
                yield
            self.drew |= before is not None and before != _fingerprint()
        finally:
            if is_replay:
                tracker.set_states_tracker(tracked)
            generator.set_state(outer)

    def finish(self) -> None:
        """Leave the generators as they stand after the stage's first forward."""
        if self._end is not None:
            self._end.restore()
            return
        if self.drew:
            paddle.rand([1])
        self._end = _Generators()

    def _tracked(self) -> dict[str, Any]:
        """The generators of fleet's tracker. Chunks share one copy while nothing draws from them."""
        states = get_rng_state_tracker().get_states_tracker()
        values = {name: state.__getstate__() for name, state in states.items()}
        if values != self._latest[0]:
            self._latest = values, states
        return self._latest[1]


class BlockState(ForwardState):
    """For a whole block that is recomputed: it draws just what it would without recompute."""

    @contextmanager
    def of(self, function: str, chunk: int) -> Iterator[None]:
        outer = _Generators(on_host=True)  # a block may toss a coin in Python, as for drop path
        start = self._starts.setdefault((function, chunk), outer)
        start.restore()
        try:
            with self._autocast.restored():
                yield
        finally:
            if start is not outer:
                outer.restore()


@contextmanager
def local_rng() -> Iterator[None]:
    """Make random draws, such as dropout on this rank's tokens, differ between ranks.

    Outside it, the default generator still agrees across the sep and mp ranks. Chunked ops do this themselves.
    """
    state = ForwardState()
    with state.of("local", 0):
        yield
    state.finish()


class _Generators:
    """The default generator and those of fleet's tracker; with `on_host`, Python's and numpy's too."""

    def __init__(self, on_host: bool = False) -> None:
        self._host = (random.getstate(), np.random.get_state()) if on_host else None
        self._default = default_generator().get_state()
        self._tracked = get_rng_state_tracker().get_states_tracker()

    def restore(self) -> None:
        get_rng_state_tracker().set_states_tracker(self._tracked)
        default_generator().set_state(self._default)
        if self._host is not None:
            random.setstate(self._host[0])
            np.random.set_state(self._host[1])


def _fingerprint() -> int:
    """Stands for the default generator's state. Unlike a draw, it neither moves it nor waits for the device."""
    _device, *state = default_generator().get_state().__getstate__()  # each rank has a GPU of another number
    return derive_seed(repr(state))
