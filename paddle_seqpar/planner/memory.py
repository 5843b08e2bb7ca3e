"""A rank's peak memory: the largest of the moments of a step at which it could be reached."""

from __future__ import annotations

from typing import NamedTuple

from ..families.parts.cost import FLOAT32
from .costs import Run

MIB = 2**20
# On a CPU, measured: Python, Paddle, Gloo and idle cached blocks. On a GPU, an allowance for CUDA's context and NCCL.
_RUNTIME = {"cpu": 365 * MIB, "cuda": 3072 * MIB}
_UPDATE_BUCKET = 2**22
_QUEUED_COPIES = 1024 * MIB  # the sources of offloads that a GPU has not yet done
# With offload, only this much, or two chunks, stays on the device while it travels between two pipeline stages.
IN_FLIGHT_BYTES = 512 * MIB
# Ids, labels, positions and documents, measured: on the host for every token, and on the device for a rank's own.
_BATCH_BYTES, _OWN_BATCH_BYTES = 32, 24


class Memory(NamedTuple):
    """Bytes at the peak. `offloaded` is in the store, and so outside the total."""

    runtime: float
    weights: float
    gradients: float
    optimizer: float
    activations: float
    offloaded: float

    @property
    def total(self) -> float:
        return sum(self) - self.offloaded


def estimate_memory(run: Run) -> Memory:
    config, moments = run.config, _moments(run)
    gradients, activations, _ = max(moments, key=lambda moment: moment.gradients + moment.activations)
    offloaded = max(moment.offloaded for moment in moments)
    weights: float = run.parameters * run.stored
    optimizer = run.trained_parameters / run.shards * FLOAT32 * (2 if run.stored == FLOAT32 else 3)
    if config.max_steps == 1 and not config.offload_model:  # AdamW's state comes when the activations are gone
        optimizer = max(optimizer + moments[-1].gradients + moments[-1].activations - gradients - activations, 0)
    if config.splits_weights:  # what is in use, and what has been fetched ahead
        slabs, weights = weights / run.shards, run.stored * (run.largest(run.sizes)[0] + max(run.largest(run.sizes)))
        weights += run.stored * max(run.largest(run.sizes)) / run.sep * (1 < run.sep < run.shards)  # half gathered
    else:
        slabs = 0.0
    gradient_slabs = run.trained_parameters / run.shards * FLOAT32 * run.splits_gradients
    if config.offload_model and run.offloads:
        offloaded, optimizer = offloaded + slabs + gradient_slabs + optimizer, 0.0
    else:
        weights, gradients = weights + slabs, gradients + gradient_slabs
    batch = run.tokens * (_OWN_BATCH_BYTES + run.sep * _BATCH_BYTES * (run.device == "cpu"))
    activations += config.gradient_accumulation_steps * batch
    return Memory(_RUNTIME[run.device], weights, gradients, optimizer, activations, offloaded)


class _Moment(NamedTuple):
    gradients: float  # whole ones, not yet summed into the ranks' slabs
    activations: float
    offloaded: float


def _moments(run: Run) -> list[_Moment]:
    config, offloads, hidden, total = run.config, run.offloads, run.hidden_bytes, run.cost
    busiest = max(run.costs.values(), key=lambda cost: cost.live * (not offloads) + cost.working)
    at_work = busiest.working + _QUEUED_COPIES * (offloads and run.device == "cuda")
    at_work += min(2 * hidden, IN_FLIGHT_BYTES) * min(run.pp - 1, 2) * (offloads and run.device == "cuda")
    others = 2 * hidden * (run.model.streams - 1)  # each with its gradient
    logits = run.loss_tokens * run.vocabulary_columns * (FLOAT32 if run.device == "cpu" else 2 * run.stored + FLOAT32)

    layer, head = (count * FLOAT32 for count in run.largest(run.trained_sizes))
    in_blocks = FLOAT32 * sum(size for name, size in run.trained_sizes.items() if name.startswith("layers."))
    kept = not run.splits_gradients  # whether whole gradients stay until the update
    earlier = kept * run.trained_parameters * FLOAT32 * (config.gradient_accumulation_steps > 1)
    waiting = min(run.pp, config.gradient_accumulation_steps) - 1  # a pipeline's other micro-batches
    between_stages = hidden * (run.pp > 1)  # the next micro-batch arrives before the last one's gradient leaves

    def moment(gradients: float, layers: int, in_store: float, on_device: float) -> _Moment:
        held = total * (layers / run.layers + waiting)
        in_store, on_device = in_store + held.kept + others + between_stages, on_device + held.pinned
        return _Moment(gradients, on_device + in_store * (not offloads), in_store * offloads)

    through_all = max(earlier, head + in_blocks) if kept else layer
    if not kept and run.device == "cuda":  # the stage before's gradients are still leaving
        layer, through_all = layer + max(layer, head), 2 * layer
    predicted = run.predicted_share * hidden
    return [
        moment(earlier + head, run.layers, hidden + predicted, logits + run.piece * busiest.graph / 4),  # the loss
        moment(
            max(earlier, kept * head + layer), run.layers, hidden + busiest.live, at_work
        ),  # the last layer's backward
        moment(through_all, 1, hidden + busiest.live, at_work),  # and the first's
        moment(through_all * kept + head, 0, hidden, 0),  # the embedding's
        _Moment(kept * run.trained_parameters * FLOAT32, 2 * FLOAT32 * min(_UPDATE_BUCKET, run.parameters), 0),
    ]
