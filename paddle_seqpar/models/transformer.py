"""What every family shares: an embedding, a flat list of blocks and a head, cut into pipeline stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import distributed
from ..chunked.recompute import recompute
from ..config.architecture import Architecture
from ..errors import UsageError
from ..offload import Store
from ..planning.masks import Span
from ..sequence_parallel.sums import sum_over_ranks
from .block import Block
from .context import Context
from .ends import Embedding


@dataclass(frozen=True)
class Settings:
    """How a model runs. None of it changes what it computes."""

    chunk_size: int | None
    recompute: bool
    store: Store
    kernel: str | None


def stage_layers(layers: int, stages: int, stage: int) -> Span:
    """Earlier stages take the odd layers, as the last one also has the head."""
    if stages > layers:
        raise UsageError(f"fleet has {stages} pipeline stages, but the model only {layers} layers; lower pp")
    each, odd = divmod(layers, stages)
    return Span(stage * each + min(stage, odd), (stage + 1) * each + min(stage + 1, odd))


class Transformer(nn.Layer):
    """Of `embedding`, `layers` and `head`, a rank builds only its own pipeline stage's, under their usual names."""

    def __init__(
        self, architecture: Architecture, settings: Settings, head: Callable[[Architecture], nn.Layer]
    ) -> None:
        super().__init__()
        self.architecture, self.settings = architecture, settings
        pp = distributed.pp_group()
        self.own_layers = own = stage_layers(architecture.num_layers, pp.nranks, pp.rank)
        self.is_last_stage = own.stop == architecture.num_layers
        embeds = own.start == 0 or own.start <= architecture.encoder_layers < own.stop
        ties = self.is_last_stage and architecture.tie_embeddings and not architecture.num_labels
        self.embedding: Any = Embedding(architecture, is_copy=own.start > 0) if embeds or ties else None
        self.layers = nn.LayerList()
        for index in range(*own):
            self.layers.add_sublayer(str(index), Block(architecture, index, settings.kernel))
        self.head: Any = head(architecture) if self.is_last_stage else None

    def forward(self, input_ids: Any, labels: Any = None, document_ids: Any = None, **batch: Any) -> Tensor:
        """The mean loss or, without labels, the logits. The arguments are whole on every rank; see `prepare`."""
        if distributed.pp_group().nranks > 1:
            raise UsageError("this rank holds one stage of a pipeline; run it with Engine's train_step or eval_step")
        context = self.prepare({"input_ids": input_ids, "labels": labels, "document_ids": document_ids, **batch})
        hidden = self.encode(context)
        if labels is None:
            return self.logits(hidden, context)
        sums = self.loss_sums(hidden, context)
        terms = [sums[name] / max(count, 1) for name, count in context.counts.items()]
        return sum_over_ranks(paddle.add_n(terms), distributed.sep_group())

    @property
    def output_table(self) -> Tensor:
        return (self.embedding if self.head.tokens is None else self.head).tokens.weight

    def prepare(self, batch: Mapping[str, Any]) -> Any:
        """Check and shard a batch that is the same on every rank of a replica. The result has `counts`."""
        raise NotImplementedError

    def encode(self, context: Any, *received: Tensor) -> Any:
        """The last block's output, `[batch, local tokens, hidden]`.

        In a pipeline, each stage after the first has `received` what the one before it returned.
        """
        return self.run_blocks(self.layers, received[0] if received else self.embedding(context), context)

    def run_blocks(self, blocks: Iterable[Block], x: Tensor, context: Context, **inputs: Any) -> Tensor:
        for block in blocks:
            run = partial(recompute, block) if self.settings.recompute else block
            x = run(x, context, offload=self.settings.store, **inputs)
        return x

    def loss_sums(self, hidden: Tensor, context: Any) -> dict[str, Tensor]:
        """This sep rank's share of each summed loss, under the name that `context.counts` has for it."""
        piece = context.layout.pieces[0].size
        return {"tokens": self.head.loss_sum(hidden, self.output_table, context.labels, piece, self.settings.store)}

    def logits(self, hidden: Tensor, context: Any) -> Tensor:
        """`[batch, length, vocabulary]`, whole on every rank."""
        return self.head.logits(hidden, self.output_table, context)
