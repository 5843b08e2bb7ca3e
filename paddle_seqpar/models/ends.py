"""The two ends of a model: from token ids to hidden states, and from those to the vocabulary."""

from __future__ import annotations

from paddle import Tensor, nn

from .. import distributed
from ..chunked.ffn import chunked_ffn
from ..chunked.loss import chunked_cross_entropy
from ..config.architecture import Architecture
from ..kernels import cast, precise, widen
from ..offload import Store
from ..sequence_parallel.linear import column_linears
from ..sequence_parallel.ops import GatherOp, ScatterOp
from ..sequence_parallel.pieces import concat
from ..streaming.conditions import local_rng
from .context import Context
from .layers import Norm, dropout, replicated, vocabulary_table


class Embedding(nn.Layer):
    """A later pipeline stage that shares the table of tokens holds a copy of that alone."""

    def __init__(self, architecture: Architecture, is_copy: bool = False) -> None:
        super().__init__()
        self.rate, hidden = architecture.embedding_dropout, architecture.hidden_size
        self.tokens = vocabulary_table(architecture)
        self.tokens.weight.is_firstly_shared = not is_copy
        self.positions = self.types = self.norm = None
        if architecture.learned_positions and not is_copy:
            self.positions = replicated(self, [architecture.max_positions, hidden])
        if architecture.token_types and not is_copy:
            self.types = replicated(self, [architecture.token_types, hidden])
        if architecture.post_norm and not is_copy:
            self.norm = Norm(architecture)

    def forward(self, context: Context) -> Tensor:
        """-> `[batch, local tokens, hidden]`."""
        # mp ranks look up the same tokens and share out the sum, which they must do a chunk at a time.
        ids = context.tokens if context.layout.mp_group.nranks > 1 else [concat(context.tokens, 1)]
        x = concat([widen(self.tokens(each)) for each in ids], 1)
        for table, name in ((self.positions, "position_ids"), (self.types, "token_type_ids")):
            if table is not None:  # in float32, as a row's gradient may be the sum over a whole sequence
                x = x + cast(nn.functional.embedding(context.local[name], precise(table)), x.dtype)
        if self.norm is not None:
            x = self.norm(x)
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
        self.bias: Tensor | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        """The token-wise work before the table."""
        return self.norm(hidden)

    def loss_sum(self, hidden: Tensor, table: Tensor, labels: Tensor, piece: int, store: Store) -> Tensor:
        """hidden `[batch, tokens, hidden]`, and the labels of all mp ranks' tokens, by rank -> their summed loss."""
        return chunked_cross_entropy(
            chunked_ffn(self, hidden, chunk_size=piece, offload=store),
            table,
            labels,
            self.bias,
            reduction="sum",
            transpose_weight=True,
            vocab_size=self.vocab_size,
            group=distributed.solo_group(),
            mp_group=distributed.mp_group(),
            offload=store,
        )

    def logits(self, hidden: Tensor, table: Tensor, context: Context) -> Tensor:
        """-> `[batch, length, vocabulary]`, whole on every rank."""
        layout, mp = context.layout, context.layout.mp_group
        with local_rng():
            features = self(widen(hidden))
        own_columns = column_linears(features, [widen(table).t()], [self.bias], mp, axis=1)[0]
        columns = GatherOp.apply(own_columns, 2, mp)
        return layout.gather(ScatterOp.apply(columns[..., : self.vocab_size], 1, mp))
