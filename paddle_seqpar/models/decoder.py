"""The causal language model: Llama and its kin, and GPT-2."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn

from .. import comm
from ..chunked.ffn import chunked_ffn
from ..chunked.loss import chunked_cross_entropy
from ..chunked.recompute import recompute
from ..kernels import cast, widen
from ..offload import Store
from ..sequence.layout import sum_over_ranks
from ..sequence.linear import column_linears
from ..sequence.ops import GatherOp, ScatterOp
from ..sequence.pieces import concat
from ..spec.architecture import Architecture
from ..streaming.conditions import local_rng
from .block import Block
from .context import Context, make_context
from .layers import Norm, dropout, replicated, vocabulary_table


@dataclass(frozen=True)
class Settings:
    """How a model runs. None of it changes what it computes."""

    chunk_size: int | None
    recompute: bool
    store: Store
    kernel: str | None


class Embedding(nn.Layer):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.rate = architecture.embedding_dropout
        self.tokens = vocabulary_table(architecture)
        shape = [architecture.max_positions, architecture.hidden_size]
        self.positions = replicated(self, shape) if architecture.learned_positions else None

    def forward(self, context: Context) -> Tensor:
        """-> `[batch, local tokens, hidden]`."""
        # mp ranks look up the same tokens and share out the sum, which they must do a chunk at a time.
        ids = context.tokens if context.layout.mp_group.nranks > 1 else [concat(context.tokens, 1)]
        x = concat([widen(self.tokens(each)) for each in ids], 1)
        if self.positions is not None:
            x = x + nn.functional.embedding(context.local["position_ids"], widen(self.positions))
        if self.rate:
            with local_rng():
                x = dropout(x, self.rate, self.training)
        return cast(x, self.tokens.weight.dtype)


class Head(nn.Layer):
    """The final norm and the logits, by a table of its own or the embedding's."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.vocab_size = architecture.vocab_size
        self.norm = Norm(architecture)
        self.tokens = None if architecture.tie_embeddings else vocabulary_table(architecture)

    def loss_sum(self, hidden: Tensor, table: Tensor, context: Context, store: Store) -> Tensor:
        normed = chunked_ffn(self.norm, hidden, chunk_size=context.layout.pieces[0].size, offload=store)
        return chunked_cross_entropy(
            normed,
            table,
            context.labels,
            reduction="sum",
            transpose_weight=True,
            vocab_size=self.vocab_size,
            group=comm.solo_group(),
            mp_group=context.layout.mp_group,
        )

    def logits(self, hidden: Tensor, table: Tensor, context: Context) -> Tensor:
        """-> `[batch, length, vocabulary]`, whole on every rank."""
        layout, mp = context.layout, context.layout.mp_group
        normed, weight = self.norm(widen(hidden)), widen(table).t()
        columns = GatherOp.apply(column_linears(normed, [weight], [None], mp, axis=1)[0], 2, mp)
        return layout.gather(ScatterOp.apply(columns[..., : self.vocab_size], 1, mp))


class Decoder(nn.Layer):
    """A flat list of stages: `embedding`, `layers` and `head`."""

    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        super().__init__()
        self.architecture, self.settings = architecture, settings
        self.embedding = Embedding(architecture)
        self.layers = nn.LayerList(Block(architecture, n, settings.kernel) for n in range(architecture.num_layers))
        self.head = Head(architecture)

    def forward(self, input_ids: Any, labels: Any = None, document_ids: Any = None, **batch: Any) -> Tensor:
        """The mean loss or, without labels, the logits `[batch, length, vocabulary]`.

        The arguments are `[batch, length]` and whole on every rank, as `shard_batch` takes them: labels unshifted.
        """
        context = self.prepare({"input_ids": input_ids, "labels": labels, "document_ids": document_ids, **batch})
        hidden = self.encode(context)
        if labels is None:
            return self.head.logits(hidden, self.output_table, context)
        terms = [total / max(context.counts[name], 1) for name, total in self.loss_sums(hidden, context).items()]
        return sum_over_ranks(paddle.add_n(terms), context.layout.group)

    @property
    def output_table(self) -> Tensor:
        return (self.embedding if self.head.tokens is None else self.head).tokens.weight

    def prepare(self, batch: Mapping[str, Any]) -> Context:
        return make_context(batch, self.architecture, self.settings.chunk_size)

    def encode(self, context: Context) -> Tensor:
        """The last block's output, `[batch, local tokens, hidden]`."""
        x, store = self.embedding(context), self.settings.store
        for block in self.layers:
            x = (
                recompute(block, x, context, offload=store)
                if self.settings.recompute
                else block(x, context, offload=store)
            )
        return x

    def loss_sums(self, hidden: Tensor, context: Context) -> dict[str, Tensor]:
        """This sep rank's share of the summed loss, under the name that `context.counts` has for it."""
        return {"tokens": self.head.loss_sum(hidden, self.output_table, context, self.settings.store)}
