"""A rank's peak memory: the largest of the moments of a step at which it could be reached."""

from __future__ import annotations

from typing import NamedTuple

from .costs import FLOAT32, Run
from .order import JOINED_BYTES, joined_key_bytes

MIB = 2**20
# On a CPU, measured: Python, Paddle, Gloo and idle cached blocks. On a GPU, an allowance for CUDA's context and NCCL.
_RUNTIME = {"cpu": 365 * MIB, "cuda": 3072 * MIB}
_UPDATE_BUCKET = 2**22
_QUEUED_COPIES = 1024 * MIB  # the sources of offloads that a GPU has not yet done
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
        pieces, weights = weights / run.shards, run.stored * (run.layer_parameters + max(run.stage_parameters))
    else:
        pieces = 0.0
    gradient_pieces = run.trained_parameters / run.shards * FLOAT32 * run.splits_gradients
    if config.offload_model and run.offloads:
        offloaded, optimizer = offloaded + pieces + gradient_pieces + optimizer, 0.0
    else:
        weights, gradients = weights + pieces, gradients + gradient_pieces
    batch = run.tokens * (_OWN_BATCH_BYTES + run.sep * _BATCH_BYTES * (run.device == "cpu"))
    activations += config.gradient_accumulation_steps * batch
    return Memory(_RUNTIME[run.device], weights, gradients, optimizer, activations, offloaded)


class _Moment(NamedTuple):
    gradients: float  # whole ones, not yet summed into the ranks' pieces
    activations: float
    offloaded: float


def _moments(run: Run) -> list[_Moment]:
    config, model, offloads = run.config, run.model, run.offloads
    (q, kv), (own_q, own_kv) = run.widths, run.attended_widths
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
    source = 2 * hidden * bool(model.encoder_layers)  # T5's encoder output, and its gradient
    attending = run.live_share * (whole * own_kv * FLOAT32 + qkv * config.recompute)
    budgeted = offloads * min(config.offload_device_budget, whole * own_kv * (run.stored + FLOAT32))

    keys_stay = not offloads or (config.recompute and budgeted >= whole * own_kv * (run.stored + FLOAT32))
    joins = keys_stay and run.device == "cuda" and run.chunks > 2
    joined = joins * min(JOINED_BYTES, run.live_share * whole * joined_key_bytes(own_kv, 2 * own_q))

    # One chunk at work: its graph and the gradients through it, and the exchanges and fetches in flight.
    token_wise = run.piece * (graph * config.recompute + 3 * model.intermediate_size / run.mp * run.computed)
    in_flight = (3 * run.piece * (q + kv) + 4 * chunk * own_q) * run.stored + chunk * (own_q + 2 * own_kv) * FLOAT32
    in_flight += _QUEUED_COPIES * (offloads and run.device == "cuda")
    logits = run.loss_tokens * run.vocabulary_columns * (FLOAT32 if run.device == "cpu" else 2 * run.stored + FLOAT32)

    layer, head = (count * FLOAT32 for count in run.trained_stage_parameters)
    kept = not run.splits_gradients  # whether whole gradients stay until the update
    earlier = kept * run.trained_parameters * FLOAT32 * (config.gradient_accumulation_steps > 1)
    waiting = min(run.pp, config.gradient_accumulation_steps) - 1  # a pipeline's other micro-batches
    between_stages = (waiting + 2) * hidden * (run.pp > 1)  # these alone are whole

    def moment(gradients: float, layers: int, in_store: float, on_device: float) -> _Moment:
        layers += waiting * run.layers
        in_store, on_device = in_store + layers * stored + source, on_device + layers * pinned + between_stages
        return _Moment(gradients, on_device + in_store * (not offloads), in_store * offloads)

    at_work = token_wise + in_flight + budgeted + joined
    through_all = max(earlier, head + run.layers * layer) if kept else layer
    predicted = run.predicted_share * hidden
    return [
        moment(earlier + head, run.layers, hidden + predicted, logits + run.piece * graph / 4),  # the loss
        moment(max(earlier, kept * head + layer), run.layers, hidden + attending, at_work),  # the last layer's backward
        moment(through_all, 1, hidden + attending, at_work),  # and the first's
        moment(through_all * kept + head, 0, hidden, 0),  # the embedding's
        _Moment(kept * run.trained_parameters * FLOAT32, 2 * FLOAT32 * min(_UPDATE_BUCKET, run.parameters), 0),
    ]
