"""Collectives and offload. They carry small whole numbers, so any error at all is a fault."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor, nn

from ... import distributed, kernels
from ...offload import ChunkedTensor, open_store
from ...schedule.order import end_to_end
from ...stages.stage import TokenWiseStage, join, split
from ...training.pipeline import Pipeline
from ...training.step import MicroBatch, TrainStep
from .probe import Probe, float_dtypes, on_device, worst_error

_ELEMENTS = 2**16
_STORED_ELEMENTS, _STORED_TENSORS = 2**20, 6  # enough to reach the disk, and for copies to outlast their calls


def offload_probes() -> Iterator[Probe]:
    on_cpu = kernels.device_kind() == "cpu"
    yield Probe("offload", "host", partial(_store_error, "host"), 0.0, "a CPU has nothing to move" if on_cpu else None)
    yield Probe("offload", "disk", partial(_store_error, "disk"), 0.0)


def collective_probes() -> Iterator[Probe]:
    group = distributed.world_group()
    for name, exchange in _COLLECTIVES.items():
        if group.nranks == 1:
            yield Probe(name, "", float, 0.0, "there is one rank")
        else:
            setting = f"{group.backend}, {group.nranks} ranks"
            yield Probe(name, setting, partial(_collective_error, exchange, group), 0.0)


def pipeline_probes(offload: str) -> Iterator[Probe]:
    group = distributed.world_group()
    alone = "there is one rank" if group.nranks == 1 else None
    for home in ("none", offload):
        setting = f"a stage on each rank, {'no' if home == 'none' else home} offload"
        yield Probe("pipeline", setting, partial(_pipeline_error, group, home), 0.0, alone)


def _pipeline_error(group: distributed.Group, offload: str) -> float:
    """Each rank is a stage that negates its chunks, and there are micro-batches enough to fill the pipeline."""
    store, count = open_store(offload), group.nranks + 1
    arrays = np.random.default_rng(0).integers(0, 256, (count, 2, _ELEMENTS))
    wholes = [on_device(array, float_dtypes()[1]).requires_grad_() for array in arrays]
    spans, results = end_to_end([_ELEMENTS // 2, _ELEMENTS // 2 - 5, 5]), []

    def forward(_: Any, whole: Tensor, received: ChunkedTensor | None = None) -> ChunkedTensor:
        x = split(whole, spans, 1, store) if received is None else received
        return TokenWiseStage(lambda _, chunk: [-chunk], len(spans), [], [x], store).run()[0]

    def loss(_: Any, x: ChunkedTensor, whole: Tensor) -> Tensor:
        results.append(join(x, 1))
        return (kernels.precise(results[-1]) * kernels.precise(whole.detach())).sum()

    pipeline = Pipeline(nn.Layer(), TrainStep(forward=forward, loss=loss), group, store)
    pipeline.run(deque(MicroBatch(whole, 0) for whole in wholes), {"loss": 1.0})
    got = results if group.rank else [whole.grad for whole in wholes]  # only the two ends have any
    return worst_error(got, list(arrays * (-1) ** group.nranks)) if got else 0.0


def _store_error(home: str) -> float:
    store, rng = open_store(home), np.random.default_rng(0)
    arrays = [rng.integers(0, 256, (2, _STORED_ELEMENTS)) for _ in range(_STORED_TENSORS)]
    dtypes = float_dtypes()
    tickets = [store.put(on_device(array, dtypes[n % len(dtypes)])[:, 1::2]) for n, array in enumerate(arrays)]
    for ticket in tickets[::2]:
        ticket.prefetch()
    return worst_error([ticket.get() for ticket in tickets], [array[:, 1::2] for array in arrays])


Results = tuple[list[Tensor], list[np.ndarray]]


def _collective_error(exchange: Exchange, group: distributed.Group) -> float:
    # [from, to, element]. Ones are rare, so that bfloat16 holds every partial sum exactly.
    shape = (group.nranks, group.nranks, _ELEMENTS // group.nranks)
    sent = np.random.default_rng(0).random(shape) < min(0.5, 32 / group.nranks)
    dtypes = [*float_dtypes(), "int64"]
    return max(worst_error(*exchange(on_device(sent[group.rank], dtype), sent * 1.0, group)) for dtype in dtypes)


def _all_to_all(x: Tensor, sent: np.ndarray, group: distributed.Group) -> Results:
    """With parts of different sizes."""
    ranks, me = range(group.nranks), group.rank
    sizes = sent.shape[2] - np.arange(group.nranks**2).reshape(group.nranks, -1) % 7
    parts = [x[to, : int(sizes[me, to])] for to in ranks]
    received = distributed.all_to_all(parts, [[int(sizes[source, me])] for source in ranks], group)
    return received, [sent[source, me, : sizes[source, me]] for source in ranks]


Exchange = Callable[[Tensor, np.ndarray, distributed.Group], Results]
_COLLECTIVES: dict[str, Exchange] = {
    "all-gather": lambda x, sent, group: ([distributed.all_gather(x, group)], [np.concatenate(sent)]),
    "reduce-scatter": lambda x, sent, group: ([distributed.reduce_scatter(x, group)], [sent.sum(0)[group.rank][None]]),
    "all-reduce": lambda x, sent, group: ([distributed.all_reduce(x, group)], [sent.sum(0)]),
    "broadcast": lambda x, sent, group: ([distributed.broadcast(x, group.nranks - 1, group)], [sent[-1]]),
    "all-to-all": _all_to_all,
}
