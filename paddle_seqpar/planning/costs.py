"""What one rank of a run holds, sends and computes, worked out from the config alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

from ..config.architecture import Architecture
from ..config.schema import Config
from .heads import Heads
from .masks import Mask
from .order import TokenOrder, default_chunk_size, default_loss_tokens, round_up
from .schedule import make_schedule

FLOAT32 = 4
_MOST_SCHEDULED_CHUNKS = 256


def matmul_weights(model: Architecture) -> tuple[int, int, int]:
    """The weights that each token is multiplied by: before attention and after it in one layer, and in the head."""
    queries, keys = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    widths = queries + 2 * keys, queries + (2 + model.gated) * model.intermediate_size, model.vocab_size
    return widths[0] * model.hidden_size, widths[1] * model.hidden_size, widths[2] * model.hidden_size


def cross_weights(model: Architecture) -> int:
    """Those of one cross attention. Half of them work on the source's tokens, and half on the target's."""
    return 4 * model.num_heads * model.head_dim * model.hidden_size


def causal_pairs(length: int, window: int | None) -> int:
    reach = min(window or length, length)
    return reach * (reach + 1) // 2 + (length - reach) * reach


@dataclass(frozen=True)
class Run:
    """A config on a kind of device, with sequences of one document each: the costliest case. Sizes are in bytes.

    Figures are for the rank that holds the most heads, on the pipeline stage that holds the most. T5's source
    and target both have the full length.
    """

    config: Config
    model: Architecture
    device: str

    @property
    def sep(self) -> int:
        return self.config.sep_parallel_size

    @property
    def mp(self) -> int:
        return self.config.tensor_model_parallel_size

    @property
    def pp(self) -> int:
        return self.config.pipeline_model_parallel_size

    @property
    def layers(self) -> int:
        return -(-self.model.num_layers // self.pp)

    @property
    def cross_layers(self) -> int:
        """Those of the layers that attend a second time, to a source."""
        return sum(map(self.model.reads_source, self._last_layers))

    @property
    def stored(self) -> int:
        """The width of a weight or a kept activation."""
        return 2 if self.config.bf16 or self.config.fp16 else FLOAT32

    @property
    def computed(self) -> int:
        """The width of an activation inside a token-wise layer."""
        return FLOAT32 if self.device == "cpu" else self.stored

    @property
    def chunk_size(self) -> int:
        return self.config.chunk_size or default_chunk_size(self.device, self.sep)

    @cached_property
    def order(self) -> TokenOrder:
        return TokenOrder(self.config.max_seq_len, self.chunk_size, self.sep, mp=self.mp)

    @property
    def tokens(self) -> int:
        """Of a micro-batch, on one sep rank."""
        return self.config.per_device_train_batch_size * self.order.local_length

    @property
    def piece(self) -> int:
        """Of one chunk, on one sep rank."""
        return self.config.per_device_train_batch_size * self.order.pieces[0].size

    @property
    def vocabulary_columns(self) -> int:
        return round_up(self.model.vocab_size, self.mp) // self.mp

    @property
    def loss_tokens(self) -> int:
        return min(default_loss_tokens(self.device, self.vocabulary_columns), self.tokens)

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The elements of a token's q, and of its k and v together, on one mp rank."""
        return self._widths(1)

    @cached_property
    def attended_widths(self) -> tuple[int, int]:
        """The same, for the heads that one rank attends with."""
        return self._widths(self.sep)

    @property
    def layer_parameters(self) -> int:
        model = self.model
        keys = 2 * model.num_kv_heads * model.head_dim * model.hidden_size
        before, after, _ = matmul_weights(model)
        whole_keys = model.num_kv_heads % self.mp > 0
        return (before + after - keys * whole_keys) // self.mp + keys * whole_keys + 2 * model.hidden_size

    @property
    def table_parameters(self) -> int:
        return self.vocabulary_columns * self.model.hidden_size

    @property
    def parameters(self) -> int:
        model = self.model
        tables = 1 if model.tie_embeddings or self.pp > 1 else 2
        positions = model.max_positions * model.hidden_size * model.learned_positions
        layers = self.layers * self.layer_parameters + self.cross_layers * cross_weights(model) // self.mp
        return layers + tables * self.table_parameters + positions

    @property
    def windows(self) -> tuple[int | None, ...]:
        return self.model.windows or (None,) * self.model.num_layers

    @property
    def live_share(self) -> float:
        """The most of a sequence's keys that the schedule holds at once."""
        chunks = len(self.order.pieces)
        if not all(self.windows):
            return 1.0
        reach = -(-max(filter(None, self.windows)) // (self.order.pieces[0].size * self.sep)) + 1
        return min(_most_live_chunks(min(chunks, _MOST_SCHEDULED_CHUNKS), reach) / chunks, 1.0)

    @property
    def flops(self) -> dict[str, float]:
        """Of one step. Flash attention's backward computes the scores again, which makes seven products in all."""
        before, after, head = matmul_weights(self.model)
        micro_batches = self.config.gradient_accumulation_steps
        tokens = micro_batches * self.tokens / self.mp
        length, cross = self.config.max_seq_len, self.cross_layers * cross_weights(self.model)
        pairs = self.cross_layers * length**2 + sum(
            causal_pairs(length, self.windows[n]) if self.model.is_causal(n) else length**2 for n in self._last_layers
        )
        predicted = 1 if self.model.causal else 0 if self.model.num_labels else self.config.mlm_probability
        sequences = micro_batches * self.config.per_device_train_batch_size
        down = self.model.intermediate_size * self.model.hidden_size * (not self.model.post_norm)  # never made again
        again = self.layers * (before * (1 + self.model.qk_norm) + after - down) + cross * 7 / 4
        return {
            "matmuls": 6.0 * tokens * (self.layers * (before + after) + cross + predicted * head),
            "attention": 14.0 * sequences * pairs * self.attended_widths[0],
            "recomputed": 2.0 * tokens * again * self.config.recompute,
        }

    @property
    def traffic(self) -> dict[str, float]:
        """What a rank sends in one step, and what it writes to and reads from the offload store."""
        config, (q, kv) = self.config, self.widths
        attentions = self.layers + self.cross_layers
        passes = config.gradient_accumulation_steps * attentions * self.tokens * self.stored
        again = int(config.recompute)
        exchanged = (2 + again) * (q + kv) + 3 * q  # q, k and v there and their gradients back; the output thrice
        hidden_moves = 10 + 4 * again  # gathers and scatters around a layer's two pairs of linears
        carried = 2 if self.cross_layers else 1  # the encoder's output travels with the decoder's
        replicas = self.sep * config.sharding_parallel_size
        gradients = self.parameters * (FLOAT32 + self.stored) * _others(replicas)
        gradients += 2 * self.parameters / replicas * FLOAT32 * _others(config.data_parallel_size)
        return {
            "sep": passes * exchanged * _others(self.sep),
            "mp": passes * hidden_moves * self.model.hidden_size * _others(self.mp),
            "pp": 2 * passes / attentions * carried * self.model.hidden_size / self.mp * (self.pp > 1),
            "gradients and weights": gradients,
            "offload": 0 if config.offload == "none" else attentions * self._offload_traffic(),
        }

    @property
    def _last_layers(self) -> range:
        return range(self.model.num_layers - self.layers, self.model.num_layers)

    def _offload_traffic(self) -> float:
        """Of one attention."""
        (q, _), (own_q, own_kv) = self.widths, self.attended_widths
        chunks, share = len(self.order.pieces), self.live_share
        visits = chunks * share * (1 - share / 2) + 0.5  # how many chunks of queries read each key
        visits = visits if self.model.is_language_model else chunks
        keys = self.sep * own_kv * (visits * (2 * self.stored + 2 * FLOAT32) + 2 * self.stored)
        rest = 2 * (q + self.sep * own_q) + 4 * self.config.recompute * self.model.hidden_size / self.mp
        return self.config.gradient_accumulation_steps * self.tokens * (keys + rest * self.stored)

    def _widths(self, sep: int) -> tuple[int, int]:
        model = self.model
        shares = [each for mp in Heads.of(model.num_heads, model.num_kv_heads).split(self.mp) for each in mp.split(sep)]
        queries, keys = max(share.queries.size for share in shares), max(share.keys.size for share in shares)
        return queries * model.head_dim, 2 * keys * model.head_dim


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks


@lru_cache
def _most_live_chunks(chunks: int, reach: int) -> int:
    """Reads the schedule of a sequence in which each chunk is one token."""
    if reach >= chunks:
        return reach
    live = most = 0
    for step in make_schedule([TokenOrder(chunks, 1)], {(0, 0): Mask(causal=True, window=reach)}).backward:
        live += len(step.arrive)
        most, live = max(most, live), live - len(step.retire)
    return most
