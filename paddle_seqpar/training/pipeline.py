"""A step's micro-batches through a pipeline, of which each rank's model is one stage.

The schedule is 1F1B. Fleet's own sends whole tensors, so a stage's memory would grow with the length.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import hybrid_parallel_util

from .. import distributed, kernels
from ..models.transformer import Transformer
from ..offload import ChunkedTensor, DeviceStore, Store
from ..schedule.seeds import derive_seed
from ..sequence_parallel.ops import noting_sums
from .stage_link import End, Value, links_of, run_backward
from .step import MicroBatch, Sums, TrainStep, read_sums, score


class Pipeline:
    """Every stage has the whole batch, so only what `forward` returns travels."""

    def __init__(
        self, model: paddle.nn.Layer, step: TrainStep, group: distributed.Group, store: Store | None = None
    ) -> None:
        self._model, self._step, self._group = model, step, group
        store = store or (model.execution.store if isinstance(model, Transformer) else DeviceStore())
        self._before, self._after = links_of(group, store)
        encode = getattr(getattr(model, "encode", None), "__func__", None)
        only_encodes = step.forward is TrainStep.forward and encode is Transformer.encode
        if all(distributed.gather_json(only_encodes, group)) and self._after:  # only a user's loss needs whole states
            self._step = replace(step, forward=Transformer.handed_on)
        mesh = distributed.Mesh.current()
        for axis in ("mp", "sep", "sharding", "dp"):  # makes the replicas' weights equal
            if getattr(mesh, axis).nranks > 1:
                getattr(hybrid_parallel_util, f"broadcast_{axis}_parameters")(
                    model, fleet.get_hybrid_communicate_group()
                )

    def run(self, waiting: deque[MicroBatch], weights: Mapping[str, float] | None) -> dict[str, float]:
        """As `run_micro_batches`. Only the last stage has sums.

        Once the pipeline is full, a link carries a micro-batch forward while an earlier one's gradients come back.
        """
        sums: list[Sums] = []
        started: deque[tuple[list[End], Any]] = deque()  # for each: what came in, and what backward runs from
        later_stages = self._group.nranks - self._group.rank - 1
        with distributed.reporting_lost_ranks():
            received, ends = self._take_next(waiting, [])
            while waiting or started:
                is_full = bool(waiting) and weights is not None and len(started) == later_stages
                if waiting:
                    returning = started[0][1] if is_full and self._after else []
                    started.append((ends, self._forward(waiting.popleft(), received, returning, weights, sums)))
                finished = []
                if weights is None:
                    started.clear()
                elif is_full or not waiting:
                    finished = self._backward(*started.popleft(), has_gradients=is_full)
                received, ends = self._take_next(waiting, finished)
            for link in filter(None, (self._before, self._after)):
                link.finish()
        return read_sums(sums)

    def _take_next(self, waiting: deque[MicroBatch], finished: list[End]) -> tuple[list[Value], list[End]]:
        if self._before and waiting:
            return self._before.receive(finished)
        if self._before:
            self._before.return_gradients(finished)
        return [], []

    def _forward(
        self,
        batch: MicroBatch,
        received: list[Value],
        returning: list[End],
        weights: Mapping[str, float] | None,
        sums: list[Sums],
    ) -> Any:
        """What backward runs from: the loss, or the ends of what was sent."""
        kernels.default_generator().manual_seed(derive_seed(batch.seed, self._group.rank))
        with noting_sums() as summed_over:
            outputs = self._step.forward(self._model, batch.inputs, *received)
        received.clear()
        if self._after:
            values = [outputs] if isinstance(outputs, Tensor | ChunkedTensor) else list(outputs)
            return self._after.send(values, returning)
        loss, own_sums = score(self._model, self._step, outputs, batch.inputs, weights, summed_over)
        sums.append(own_sums)
        return loss

    def _backward(self, ends: list[End], result: Any, has_gradients: bool) -> list[End]:
        if self._after:
            if not has_gradients:
                self._after.return_gradients(result)
            run_backward(result)
        elif result is not None:
            result.backward()
        return ends
