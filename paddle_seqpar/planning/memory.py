"""A rank's peak memory: the largest of the moments of a step at which it could be reached."""

from __future__ import annotations

from typing import NamedTuple

from .costs import FLOAT32, Run

MIB = 2**20
# On a CPU, measured: Python, Paddle, Gloo and idle cached blocks. On a GPU, an allowance for CUDA's context and NCCL.
_RUNTIME = {"cpu": 365 * MIB, "cuda": 3072 * MIB}
_UPDATE_BUCKET = 2**22
_QUEUED_COPIES = 1024 * MIB  # the sources of offloads that a GPU has not yet done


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
    config = run.config
    owners = run.sep * config.sharding_parallel_size
    optimizer = run.parameters / owners * FLOAT32 * (2 if run.stored == FLOAT32 else 3)
    moments = _moments(run)
    gradients, activations, _ = max(moments, key=lambda moment: moment.gradients + moment.activations)
    offloaded = max(moment.offloaded for moment in moments)
    return Memory(_RUNTIME[run.device], run.parameters * run.stored, gradients, optimizer, activations, offloaded)


class _Moment(NamedTuple):
    gradients: float
    activations: float
    offloaded: float


def _moments(run: Run) -> list[_Moment]:
    config, model = run.config, run.model
    (q, kv), (own_q, own_kv) = run.widths, run.attended_widths
    offloads = config.offload != "none" and not (config.offload == "host" and run.device == "cpu")
    whole, chunk = run.tokens * run.sep, run.piece * run.sep  # tokens that a rank attends over

    hidden = run.tokens * model.hidden_size / run.mp * run.stored
    results = run.tokens * q * run.stored + whole * own_q / model.head_dim * FLOAT32
    qkv = whole * (own_q + own_kv) * run.stored
    # What a layer's token-wise parts save for backward, for one token.
    graph = (5 * model.hidden_size / run.mp + (2 + model.gated) * model.intermediate_size / run.mp) * run.computed
    # A layer keeps these from forward to backward: in the store, and in its graphs.
    stored, pinned = (hidden + results, 0.0) if config.recompute else (results + qkv, run.tokens * graph)
    pinned += run.tokens * q * run.stored * (offloads and not config.recompute)  # the graph holds the output too
    if model.encoder_layers:  # on average: cross attention keeps as much again, but has no feed-forward of its own
        crossing = run.cross_layers / run.layers
        stored *= 1 + crossing
        pinned += crossing * 3 * run.tokens * model.hidden_size / run.mp * run.computed * (not config.recompute)
    # T5's encoder output and its gradient, and each stack's bias by distance with two copies of a gradient.
    source = (2 * hidden + 4 * 2 * config.max_seq_len * q / model.head_dim * FLOAT32) * bool(model.encoder_layers)
    attending = run.live_share * (whole * own_kv * FLOAT32 + qkv * config.recompute)

    # One chunk at work: its graph and the gradients through it, and the exchanges and fetches in flight.
    token_wise = run.piece * (graph * config.recompute + 3 * model.intermediate_size / run.mp * run.computed)
    in_flight = (3 * run.piece * (q + kv) + 4 * chunk * own_q) * run.stored + chunk * (own_q + 2 * own_kv) * FLOAT32
    in_flight += _QUEUED_COPIES * (offloads and run.device == "cuda")
    logits = run.loss_tokens * run.vocabulary_columns * (FLOAT32 if run.device == "cpu" else 2 * run.stored + FLOAT32)

    all_gradients, head, layer = (n * FLOAT32 for n in (run.parameters, run.table_parameters, run.layer_parameters))
    earlier = all_gradients * (config.gradient_accumulation_steps > 1)
    waiting = (min(run.pp, config.gradient_accumulation_steps) - 1) * run.layers  # of a pipeline's other micro-batches

    def moment(gradients: float, layers: int, in_store: float, on_device: float) -> _Moment:
        in_store, on_device = in_store + (layers + waiting) * stored, on_device + (layers + waiting) * pinned + source
        return _Moment(gradients, on_device + in_store * (not offloads), in_store * offloads)

    through_all = max(earlier, head + run.layers * layer)
    at_work = hidden + token_wise + in_flight
    bucket = max(min(_UPDATE_BUCKET, run.parameters), run.table_parameters)
    return [
        moment(earlier + head, run.layers, 2 * hidden, 2 * hidden + logits),  # the loss
        moment(earlier + 2 * head, run.layers, 2 * hidden, hidden),  # scaling its gradients
        moment(max(earlier, head + layer), run.layers, attending, at_work),  # backward through the last layer
        moment(through_all, 1, attending, at_work),  # and the first
        moment(through_all, 0, hidden, 2 * hidden),  # joining the pieces of that one's input gradient
        _Moment(all_gradients, 2 * FLOAT32 * bucket, 0),  # the update
    ]
