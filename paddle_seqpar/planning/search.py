"""The layouts and settings that fit the longest sequences into given devices."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from .costs import Run
from .memory import estimate_memory

LENGTH_STEP = 1024
LONGEST = 2**26
# The estimate may be off, and an allocator cannot hand out every last byte.
USABLE_SHARE = 0.9


def longest_runs(start: Run, devices: int, memory: float, host_memory: float) -> list[Run]:
    """For each way to use all the devices, the longest run that fits; the longest first, then the cheapest.

    `memory` is one device's. `host_memory` is one rank's share of its machine's, and bounds `offload: host`.
    """

    def at_length(run: Run, steps: int) -> Run:
        return _with(run, max_seq_len=steps * LENGTH_STEP)

    def overflows(run: Run) -> bool:
        need = estimate_memory(run)
        pins_too_much = run.config.offload == "host" and need.offloaded > host_memory
        return need.total > USABLE_SHARE * memory or pins_too_much

    def longest(run: Run) -> Run:
        steps = range(1, LONGEST // LENGTH_STEP + 1)
        return at_length(run, bisect_right(steps, False, key=lambda count: overflows(at_length(run, count))))

    found = [run for run in map(longest, _candidates(start, devices)) if run.config.max_seq_len]
    return sorted(found, key=lambda run: (-run.config.max_seq_len, sum(run.traffic.values())))


def _candidates(start: Run, devices: int) -> Iterator[Run]:
    model = start.model
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    store = "disk" if start.device == "cpu" or start.config.offload == "disk" else "host"
    for mp, pp in product(divisors, divisors):
        if devices % (mp * pp) or model.num_heads % mp or model.intermediate_size % mp or pp > model.num_layers:
            continue
        for recompute, offload in ((False, "none"), (True, "none"), (True, store)):
            yield _with(
                start,
                sep_parallel_size=devices // (mp * pp),
                tensor_model_parallel_size=mp,
                pipeline_model_parallel_size=pp,
                sharding_parallel_size=1,
                data_parallel_size=1,
                # With fewer micro-batches than stages, a pipeline's devices would take turns.
                gradient_accumulation_steps=max(pp, start.config.gradient_accumulation_steps),
                recompute=recompute,
                offload=offload,
            )


def _with(run: Run, **keys: Any) -> Run:
    return replace(run, config=run.config.model_copy(update=keys))
