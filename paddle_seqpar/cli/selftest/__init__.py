"""What the `check` command runs: small problems on the real devices, against answers that are made another way."""

from __future__ import annotations

from collections.abc import Iterator

from ... import distributed, kernels
from .attention import kernel_probes, shared_attention_probes
from .probe import Probe, computed_dtypes
from .rates import rate_probes
from .step import TrainingStep, hybrid_step
from .tokenwise import tokenwise_probes
from .transfers import collective_probes, offload_probes, pipeline_probes

__all__ = ["Probe", "all_probes"]

_TIMEOUT_SECONDS = 180


def _degrees(ranks: int) -> tuple[int, int]:
    """mp and sep. Both are used where there are ranks enough, so that two groups communicate at once."""
    mp = 2 if ranks > 2 and ranks % 2 == 0 else 1
    return mp, ranks // mp


def all_probes(ranks: int) -> Iterator[Probe]:
    """Each relies only on earlier ones. Measure it before asking for the next, on every rank. This starts fleet."""
    yield from kernel_probes()
    yield from tokenwise_probes()
    yield from offload_probes()
    on_cpu, plain = kernels.device_kind() == "cpu", [TrainingStep(dtype) for dtype in computed_dtypes()]
    hybrid = [hybrid_step(dtype) for dtype in computed_dtypes()[: 1 if on_cpu else 2]]
    distributed.init_fleet(*_degrees(ranks), timeout=_TIMEOUT_SECONDS)
    yield from collective_probes()
    yield from shared_attention_probes("disk")
    offload = "disk" if on_cpu else "host"
    yield from pipeline_probes(offload)
    for step in plain + hybrid:
        yield step.probe(offload)
    for state in ({"sharding": "stage2"}, {"sharding": "stage3"}, {"offload_model": True}):
        yield plain[1].probe(offload, **state)
    yield from rate_probes()
