"""Running FPDT. Inside a function that is recomputed, the second run reuses what attention gave in the first."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import paddle

from .. import distributed
from ..offload import ChunkedTensor, Offload, Store, open_store
from ..schedule.chunks import ahead
from .arguments import check_layout
from .fpdt import FPDT, AttentionInput
from .layout import SequenceLayout
from .pairs import AttentionOptions


def attend(
    sequences: Sequence[AttentionInput],
    options: AttentionOptions,
    functions: Sequence[Callable[..., Any]],
    store: Store,
    recompute: bool,
    on_device: bool = False,
) -> list[ChunkedTensor]:
    """The results of an `FPDT` stage with these arguments."""
    saved = _saved.get()
    if saved is not None and not saved.is_first_run:
        if not saved.calls:
            raise RuntimeError("a recomputed function made more attention calls than in its first run")
        state, dtype, out, lse = saved.calls.popleft()
        stage: FPDT = _Replay(sequences, options, functions, store, True, on_device, state)
        stage.out, stage.lse = out, lse
        stage.attention.start(dtype, state)
        return stage.run()
    stage = FPDT(sequences, options, functions, store, recompute, on_device)
    stage.saves_outputs |= saved is not None
    results = stage.run()
    if saved is not None:
        saved.calls.append((stage.state, stage.attention.dtype, stage.out, stage.lse))
    return results


@contextmanager
def agreed_call(
    caller: str, layout: SequenceLayout, offload: Offload
) -> Iterator[tuple[Store, dict[str, Any], dict[str, Any]]]:
    """A block that checks a public call's arguments. If one rank fails in it or notes other facts, all raise.

    Gives the store, a dict for the facts that all ranks must share, and one for those that may differ over mp.
    Without a store of its own, the call uses that of the `recompute` around it.
    """
    check_layout(layout, "layout")
    with (
        distributed.agreement(layout.mp_group, caller) as facts,
        distributed.agreement(layout.group, caller) as sep_facts,
    ):
        saved = _saved.get()
        yield saved.store if saved is not None and offload is None else open_store(offload), facts, sep_facts
        facts.update(grad_enabled=paddle.is_grad_enabled())
        sep_facts.update(facts)


class SavedAttention:
    """The outputs and log-sum-exps of a recomputed function's attention calls, in their order."""

    def __init__(self, store: Store) -> None:
        self.store, self.is_first_run = store, True
        self.calls: deque[tuple[Any, ...]] = deque()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _saved.set(self)
        try:
            yield
        finally:
            _saved.reset(token)
        self.is_first_run = False


def in_recompute() -> bool:
    return _saved.get() is not None


class _Replay(FPDT):
    def forward(self) -> list[ChunkedTensor]:
        results = self.new_results()
        chunks = self.schedule.forward.queries
        for (sequence, number), upcoming in zip(chunks, ahead(chunks, 1)):
            for chunk in upcoming:
                self.out.prefetch(chunk)
            (results[sequence][number],) = self.after[sequence].forward(number, self.out[sequence, number])
        return list(results.values())


_saved: ContextVar[SavedAttention | None] = ContextVar("saved_attention", default=None)
