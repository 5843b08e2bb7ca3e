"""What one rank of a run holds, sends and computes: the sum of the costs of the model's parts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any

from ..config.schema import Config
from ..data.objectives import objective_data
from ..families.architecture import Architecture
from ..families.parts import Block, Placement
from ..families.parts.cost import FLOAT32, Cost
from ..schedule.chunks import make_schedule
from ..schedule.heads import Heads
from ..schedule.masks import Mask
from ..schedule.order import (
    JOINED_BYTES,
    MOST_TOKEN_HEADS,
    TokenOrder,
    default_chunk_size,
    default_loss_tokens,
    joined_key_bytes,
    round_up,
)

_MOST_SCHEDULED_CHUNKS = 256


def causal_pairs(length: int, window: int | None) -> int:
    reach = min(window or length, length)
    return reach * (reach + 1) // 2 + (length - reach) * reach


@dataclass(frozen=True)
class EvenDocuments:
    """The `Extent` of a sequence whose documents all have one length. An encoder's source is just as long."""

    tokens: float
    length: int
    predicted: float

    @property
    def source(self) -> EvenDocuments:
        return self

    def pairs(self, causal: bool, window: int | None = None, keys: Any = None) -> float:
        return self.tokens / self.length * (causal_pairs(self.length, window) if causal else self.length**2)


@dataclass(frozen=True)
class Run:
    """A config on a kind of device. Each sequence is one document, the costliest case, or has `document_length`.

    Sizes are in bytes. Figures are for the rank that holds the most heads, on the last pipeline stage.
    """

    config: Config
    model: Architecture
    device: str
    document_length: int | None = None
    beside_adapters: frozenset[str] = frozenset()  # the parameters that LoRA trains whole
    most_token_heads = MOST_TOKEN_HEADS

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
    def recompute(self) -> bool:
        return self.config.recompute

    @property
    def device_budget(self) -> int:
        return self.config.offload_device_budget

    @property
    def layers(self) -> int:
        return -(-self.model.num_layers // self.pp)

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
        return TokenOrder(self.config.sequence_length, self.chunk_size, self.sep, mp=self.mp)

    @property
    def tokens(self) -> int:
        """Of a micro-batch, on one sep rank."""
        return self.config.per_device_train_batch_size * self.order.local_length

    @property
    def piece(self) -> int:
        """Of one chunk, on one sep rank."""
        return self.config.per_device_train_batch_size * self._piece_size

    @property
    def chunks(self) -> int:
        return -(-self.order.local_length // self._piece_size)

    @property
    def offloads(self) -> bool:
        return self.config.offload != "none" and not (self.config.offload == "host" and self.device == "cpu")

    @property
    def shards(self) -> int:
        """The ranks that split the optimizer's state."""
        return self.sep * self.config.sharding_parallel_size

    @property
    def splits_gradients(self) -> bool:
        return self.config.sharding == "stage2" or self.config.splits_weights

    @property
    def predicted_share(self) -> float:
        return objective_data(self.config).predicted_share

    @property
    def vocabulary_columns(self) -> int:
        return round_up(self.model.vocab_size, self.mp) // self.mp

    @property
    def loss_tokens(self) -> int:
        return min(default_loss_tokens(self.device, self.vocabulary_columns), self.tokens)

    @cached_property
    def blocks(self) -> Counter[Block]:
        return Counter(self.model.blocks[-self.layers :])

    @cached_property
    def costs(self) -> dict[Block, Cost]:
        return {block: block.cost(self) for block in self.blocks}

    @cached_property
    def cost(self) -> Cost:
        """Of all the blocks."""
        return sum((self.costs[block] * count for block, count in self.blocks.items()), Cost())

    @cached_property
    def placements(self) -> dict[str, Placement]:
        """By name, of the last blocks and of the ends that a stage may have with them."""
        has_own_table = "head.tokens.weight" in self.model.parameters
        absent = {f"layers.{n}" for n in range(self.model.num_layers - self.layers)}
        absent |= {"embedding.tokens"} if has_own_table and self.pp > 1 else set()
        return {name: p for name, p in self.model.parameters.items() if ".".join(name.split(".")[:2]) not in absent}

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: placement.own_size(self.mp) for name, placement in self.placements.items()}

    @cached_property
    def trained_sizes(self) -> dict[str, int]:
        config, trained = self.config, self.sizes
        if config.has_adapters:
            endings = [f"*{target.rpartition('.')[2]}.weight" for target in config.lora_target_modules]
            linears = [name for name, p in self.placements.items() if p.is_linear and name.startswith("layers.")]
            linears = [name for name in linears if not name.endswith(".router.weight")]
            adapted = [name for name in linears if any(fnmatchcase(name, ending) for ending in endings)] or linears
            trained = {name: self.placements[name].adapter_size(config.lora_rank, self.mp) for name in adapted}
            trained |= {name: size for name, size in self.sizes.items() if name in self.beside_adapters}
        frozen = [*config.frozen_parameters, *(name for name, p in self.placements.items() if p.fixed)]
        return {n: size for n, size in trained.items() if not any(fnmatchcase(n, p) for p in frozen)}

    @property
    def parameters(self) -> int:
        return sum(self.sizes.values())

    @property
    def trained_parameters(self) -> int:
        return sum(self.trained_sizes.values())

    @staticmethod
    def largest(sizes: dict[str, int]) -> tuple[int, int]:
        """Of those sizes: the largest block's, and the largest table of tokens'."""
        blocks = Counter[str]()
        for name, size in sizes.items():
            blocks[name.split(".")[1]] += size * name.startswith("layers.")
        tables = (sizes.get(f"{place}.tokens.weight", 0) for place in ("embedding", "head"))
        return max(blocks.values(), default=0), max(tables)

    @property
    def flops(self) -> dict[str, float]:
        """Of one step. Flash attention's backward computes the scores again, which makes seven products in all."""
        config, length = self.config, self.config.sequence_length
        tokens = config.gradient_accumulation_steps * self.tokens / self.mp
        extent = EvenDocuments(tokens, min(self.document_length or length, length), self.predicted_share * tokens)
        blocks = self.blocks.items()
        products = self.model.head.products(extent) + sum(count * block.products(extent) for block, count in blocks)
        return {
            "matmuls": (4 + 2 * self.trained_parameters / self.parameters) * products,  # dw only where trained
            "attention": 7.0 * sum(count * block.mixing(extent) for block, count in blocks),
            "recomputed": 2.0 * self.recompute * sum(count * block.recomputed(extent) for block, count in blocks),
        }

    @property
    def traffic(self) -> dict[str, float]:
        """What a rank sends in one step, and what it writes to and reads from the offload store."""
        config, steps, trained = self.config, self.config.gradient_accumulation_steps, self.trained_parameters
        summed = trained * FLOAT32 * (steps if self.splits_gradients else 1)
        gathered = self.stored * (2 * steps * self.parameters if config.splits_weights else trained)
        gradients = (summed + gathered) * _others(self.shards)
        gradients += 2 * trained / self.shards * FLOAT32 * _others(config.data_parallel_size)
        # Each micro-batch reads the weights twice and adds to the gradients. The update reads and writes everything.
        parked = config.offload_model * (gathered + 2 * summed + 7 * trained * FLOAT32) / self.shards
        return {
            "sep": steps * self.cost.sep,
            "mp": steps * self.cost.mp,
            "pp": 2 * steps * self.model.streams * self.hidden_bytes * (self.pp > 1),
            "gradients and weights": gradients,
            "offload": 0 if config.offload == "none" else steps * self.cost.offload + parked,
        }

    @property
    def hidden_bytes(self) -> float:
        return self.tokens * self.model.hidden_size / self.mp * self.stored

    def head_shares(self, heads: int, kv_heads: int, sep: int) -> list[tuple[int, Counter[tuple[int, int]]]]:
        """For each mp rank: its key/value heads, and how many sep ranks work on so many query and key/value heads."""
        return _shares(heads, kv_heads, self.mp, sep)

    def live_share(self, window: int | None) -> float:
        """The most of a sequence's keys that the schedule holds at once."""
        if not (window or self.document_length):
            return 1.0
        reach = -(-min(filter(None, (window, self.document_length))) // (self._piece_size * self.sep)) + 1
        return min(_most_live_chunks(min(self.chunks, _MOST_SCHEDULED_CHUNKS), reach) / self.chunks, 1.0)

    def joined_bytes(self, keys: float, kv_width: int, q_width: int) -> float:
        """Of the copies that let one kernel call read several chunks of so many keys."""
        joins = self.device == "cuda" and self.chunks > 2
        return joins * min(JOINED_BYTES, keys * joined_key_bytes(kv_width, 2 * q_width))

    @property
    def _piece_size(self) -> int:
        return min(round_up(self.chunk_size, self.sep * self.mp) // self.sep, self.order.local_length)


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks


@lru_cache
def _shares(heads: int, kv_heads: int, mp: int, sep: int) -> list[tuple[int, Counter[tuple[int, int]]]]:
    at_a_start = {head * sep * mp // heads for head in range(heads // mp)}  # every other rank lies inside one head
    found = []
    for own in Heads.of(heads, kv_heads).split(mp):
        shares = Counter((each.queries.size, each.keys.size) for each in (own.share(rank, sep) for rank in at_a_start))
        found.append((own.keys.size, shares + Counter({(1, 1): sep - len(at_a_start)})))
    return found


@lru_cache
def _most_live_chunks(chunks: int, reach: int) -> int:
    """Reads the schedule of a sequence in which each chunk is one token."""
    if reach >= chunks:
        return reach
    live = most = 0
    backward = make_schedule([TokenOrder(chunks, 1)], {(0, 0): Mask(causal=True, window=reach)}).backward
    for chunk in backward.queries:
        live += len(backward.first_used[chunk])
        most, live = max(most, live), live - len(backward.last_used[chunk])
    return most
