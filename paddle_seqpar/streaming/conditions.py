"""The random and autocast state that a piece of work first ran under, so that it can run again the same way."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from ..distributed import world_group
from ..kernels import Autocast, default_generator
from ..planning.seeds import derive_seed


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


class Conditions:
    """The conditions of one op's pieces.

    The default generator is the same on all ranks of a sequence, and must stay so. With `local`, each piece therefore
    draws from a seed of its own, and the default generator moves by one draw if any piece drew, else not at all.
    """

    def __init__(self, local: bool = True) -> None:
        self._local = local
        self._autocast = Autocast()
        self._seed = _fingerprint()
        self.drew = False
        self._starts: dict[tuple[str, int], _Generators] = {}
        self._end: _Generators | None = None

    def key(self, *parts: int) -> int:
        """A seed for draws that the op makes itself."""
        self.drew = True
        return derive_seed(self._seed, *parts)

    @contextmanager
    def of(self, function: str, piece: int) -> Iterator[None]:
        """Run a function's piece: afresh the first time, and as it ran then ever after."""
        run = self._again if (function, piece) in self._starts else self._afresh
        with self._autocast.restored(), run(function, piece):
            yield

    def finish(self) -> None:
        """Leave the generators as they stand after the op."""
        if self._end is not None:
            self._end.restore()
            return
        if self.drew:
            paddle.rand([1])
        self._end = _Generators()

    @contextmanager
    def _afresh(self, function: str, piece: int) -> Iterator[None]:
        if not self._local:
            self._starts[function, piece] = _Generators(on_host=True)  # a whole block may toss a coin, as for drop path
            yield
            return
        generator = default_generator()
        outer = generator.get_state()
        generator.manual_seed(derive_seed(self._seed, world_group().rank, function, piece))
        self._starts[function, piece] = _Generators()
        start = _fingerprint() if piece == 0 else None  # the first piece speaks for the rest
        try:
            yield
            self.drew |= start is not None and start != _fingerprint()
        finally:
            generator.set_state(outer)

    @contextmanager
    def _again(self, function: str, piece: int) -> Iterator[None]:
        outer = _Generators(on_host=not self._local)
        self._starts[function, piece].restore()
        try:
            yield
        finally:
            outer.restore()


@contextmanager
def local_rng() -> Iterator[None]:
    """Make random draws, such as dropout on this rank's tokens, differ between ranks.

    Outside it, the default generator still agrees across the sep and mp ranks. Chunked ops do this themselves.
    """
    conditions = Conditions()
    with conditions.of("local", 0):
        yield
    conditions.finish()
