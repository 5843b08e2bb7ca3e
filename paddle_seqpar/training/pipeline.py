"""A step's micro-batches through fleet's pipeline, of which each rank's model is one stage."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from itertools import repeat
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from .. import distributed, kernels
from ..compat.pipeline_steps import one_f_one_b, start_step
from ..distributed.param_group import gradient_of
from ..errors import UsageError
from ..planning.seeds import derive_seed
from ..sequence_parallel.pieces import view
from ..streaming.operands import as_leaf
from .step import MicroBatch, TrainStep, read_sums, score


class Pipeline:
    """Every stage has the whole batch, so only hidden states travel.

    With them goes one number that always needs a gradient: fleet's backward fails where there is none, as it would
    after a frozen stage.
    """

    def __init__(self, model: paddle.nn.Layer, step: TrainStep) -> None:
        self._model, self._step, self._group = model, step, distributed.pp_group()
        self._holders = _holders_of_shared(dict(model.named_parameters()), self._group)
        topology = fleet.get_hybrid_communicate_group().topology()
        layer = PipelineLayer([self._forward] * self._group.nranks, topology=topology, loss_fn=lambda loss, _: loss)
        layer.add_sublayer("stage", model)  # so that fleet makes the replicas' weights equal
        self._schedule = one_f_one_b(layer)
        self._waiting: deque[MicroBatch] = deque()
        self._weights: Mapping[str, float] | None = None
        self._sums: list[dict[str, Tensor]] = []

    def run(self, waiting: deque[MicroBatch], weights: Mapping[str, float] | None) -> dict[str, float]:
        """As `run_micro_batches`. Only the last stage has sums."""
        with distributed.agreement(self._group, "the pipeline") as facts:
            facts["the number of micro-batches"] = len(waiting)
        self._waiting, self._weights, self._sums = waiting, weights, []
        if waiting:
            start_step(self._schedule, len(waiting))
            with distributed.reporting_lost_ranks():
                if weights is None:
                    self._schedule.eval_batch(repeat((None, None)), compute_loss=True)
                else:
                    self._schedule.forward_backward_pipeline(repeat((None, None)))
        if weights is not None:
            self._sum_shared_gradients()
        return read_sums(self._sums)

    def _forward(self, received: tuple[Tensor, ...] | None) -> Tensor | tuple[Tensor, ...]:
        batch, stage = self._waiting.popleft(), self._group.rank
        anchor, *hidden = received or (as_leaf(paddle.zeros([1])),)
        kernels.default_generator().manual_seed(derive_seed(batch.seed, stage))
        outputs = self._step.forward(self._model, batch.inputs, *hidden)
        if stage < self._group.nranks - 1:
            # Views, since fleet empties what it has sent.
            return tuple(map(view, (anchor, *([outputs] if isinstance(outputs, Tensor) else outputs))))
        loss, sums = score(self._model, self._step, outputs, batch.inputs, self._weights)
        self._sums.append(sums)
        return anchor.sum() + (0 if loss is None else kernels.cast(loss.sum(), anchor.dtype))

    @paddle.no_grad()
    def _sum_shared_gradients(self) -> None:
        """The stages with a parameter trade gradients, and add them in one order, so that their copies stay equal."""
        parameters, stages = dict(self._model.named_parameters()), range(self._group.nranks)
        for name, holders in self._holders.items():
            held = name in parameters
            gradient = gradient_of(parameters[name]) if held else paddle.empty([0], paddle.float32)
            parts = [gradient if stage in holders else paddle.empty([0], gradient.dtype) for stage in stages]
            received = distributed.all_to_all(parts, [part.shape for part in parts], self._group)
            if held:
                paddle.assign(paddle.add_n([received[stage] for stage in holders]), gradient)


def _holders_of_shared(parameters: Mapping[str, Any], group: distributed.Group) -> dict[str, list[int]]:
    """The stages of each trained parameter that is on several."""
    own = {name: [getattr(p, "is_firstly_shared", True), not p.stop_gradient] for name, p in parameters.items()}
    stages = distributed.gather_json(own, group)
    holders: dict[str, list[int]] = {}
    for stage, named in enumerate(stages):
        for name, (is_first, trained) in named.items():
            if is_first == (name in holders) or (not is_first and trained != stages[holders[name][0]][name][1]):
                raise UsageError(
                    f"pipeline stage {stage} has the parameter {name}; give it a name that no other stage uses, or, if "
                    "it is a copy of an earlier stage's, set is_firstly_shared = False and freeze both or neither"
                )
            holders.setdefault(name, []).append(stage)
    return {name: held for name, held in holders.items() if held[1:] and stages[held[0]][name][1]}
