"""T5: an encoder of the source, and a decoder of the target that also attends to the encoder's output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor

from ..chunked.ffn import chunked_ffn
from ..config.architecture import Architecture
from ..context_parallel.batch import IGNORED_LABEL
from ..errors import UsageError
from ..kernels import cast, widen
from ..planning.masks import PADDING, Documents, Mask, Span
from .block import Source
from .context import Context, agreed_batch, checked_ids, make_context
from .distance_bias import DistanceBias
from .ends import Head
from .layers import Norm, dropout
from .transformer import Settings, Transformer

_TARGET = "decoder_"


@dataclass(frozen=True)
class TargetContext(Context):
    source: Context
    cross_mask: Mask


class T5Head(Head):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.rate = architecture.head_dropout
        self.gain = architecture.hidden_size**-0.5 if architecture.scaled_output else 1.0

    def forward(self, hidden: Tensor) -> Tensor:
        return cast(dropout(self.norm(widen(hidden)), self.rate, self.training) * self.gain, hidden.dtype)


class EncoderNorm(Norm):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.rate = architecture.hidden_dropout

    def forward(self, x: Tensor) -> Tensor:
        return cast(dropout(super().forward(widen(x)), self.rate, self.training), x.dtype)


class T5(Transformer):
    """`layers` holds the encoder's blocks, then the decoder's."""

    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        super().__init__(architecture, settings, T5Head)
        own, split = self.own_layers, architecture.encoder_layers
        if own.start < split:
            self.encoder_positions = DistanceBias(architecture, causal=False, is_copy=own.start > 0)
        if own.start < split <= own.stop:
            self.encoder_norm = EncoderNorm(architecture)
        if split < own.stop:
            self.decoder_positions = DistanceBias(architecture, causal=True, is_copy=own.start > split)
        for name, parameter in self.named_parameters():
            parameter.init_std = architecture.init_std * _fan_in(name, architecture) ** -0.5

    def prepare(self, batch: Mapping[str, Any]) -> TargetContext:
        """The source is `[batch, length]` and `labels` is the target, `[batch, target length]`.

        `decoder_input_ids` default to the labels, moved on by one in each document. The target's documents, in
        `decoder_document_ids`, read the source's documents that have the same ids.
        """
        architecture, chunk_size = self.architecture, self.settings.chunk_size
        batch = agreed_batch(batch, architecture)
        source = {name: value for name, value in batch.items() if name != "labels" and not name.startswith(_TARGET)}
        sources = make_context(source, architecture, chunk_size, shift_labels=False)
        targets = make_context(_target_of(batch, architecture), architecture, chunk_size, shift_labels=False)
        mask = Mask()
        if sources.documents is not None or targets.documents is not None:
            mask = Mask(False, None, Documents(targets.document_ids), Documents(sources.document_ids))
        _check_pairs(sources.document_ids, targets.document_ids)
        return TargetContext(**vars(targets), source=sources, cross_mask=mask)

    def encode(self, context: Any, *received: Tensor) -> Any:
        """The decoder's output. A pipeline stage hands on its hidden states, with the encoder's once they are ready."""
        own, split = self.own_layers, self.architecture.encoder_layers
        encoded = self.encode_source(context.source, *received) if own.start < split else received[-1]
        if own.stop <= split:
            return encoded
        x = self.run_blocks(
            [block for block in self.layers if block.index >= split],
            received[0] if own.start > split else self.embedding(context),
            context,
            bias=self.decoder_positions(_distances(context)),
            source=Source(encoded, context.source.layout, context.cross_mask),
        )
        return x if self.is_last_stage else (x, encoded)

    def encode_source(self, source: Context, *received: Tensor) -> Tensor:
        """This stage's part of the encoder -> `[batch, local source tokens, hidden]`."""
        split = self.architecture.encoder_layers
        x = self.run_blocks(
            [block for block in self.layers if block.index < split],
            received[0] if received else self.embedding(source),
            source,
            bias=self.encoder_positions(_distances(source)),
        )
        if self.own_layers.stop < split:
            return x
        return chunked_ffn(self.encoder_norm, x, chunk_size=source.layout.pieces[0].size, offload=self.settings.store)


def _check_pairs(sources: np.ndarray, targets: np.ndarray) -> None:
    for row, (theirs, ours) in enumerate(zip(sources, targets)):
        if (theirs != PADDING).any() and (alone := np.setdiff1d(ours, np.append(theirs, PADDING))).size:
            raise UsageError(
                f"the target's document {alone[0]} of row {row} has no source; "
                "give the two the same id in document_ids and decoder_document_ids"
            )


def _distances(context: Context) -> Span:
    return Span(1 - context.layout.seq_len, context.layout.seq_len)


def _fan_in(name: str, architecture: Architecture) -> int:
    """T5 starts each matrix at one over the root of this. The queries' makes up for the unscaled scores."""
    by_layer = {
        "embedding.tokens": 1,
        "q_proj": architecture.hidden_size * architecture.head_dim,
        "o_proj": architecture.num_heads * architecture.head_dim,
        "down_proj": architecture.intermediate_size,
    }
    return next((size for layer, size in by_layer.items() if layer in name), architecture.hidden_size)


def _target_of(batch: Mapping[str, np.ndarray], architecture: Architecture) -> dict[str, np.ndarray]:
    """The decoder's entries, under their plain names."""
    given = [name for name in ("labels", "decoder_input_ids") if name in batch]
    if not given:
        raise UsageError("T5 needs the target, as labels or decoder_input_ids")
    target = {name.removeprefix(_TARGET): value for name, value in batch.items() if name.startswith(_TARGET)}
    for name in given:
        target[name.removeprefix(_TARGET)] = ids = checked_ids(batch, name, architecture.vocab_size, like=given[0])
    if len(ids) != len(batch["input_ids"]):
        raise UsageError(f"{given[0]} has {len(ids)} rows, but input_ids has {len(batch['input_ids'])}")
    if "input_ids" not in target:
        documents = target.get("document_ids", np.zeros_like(ids))
        if documents.shape != ids.shape:
            raise UsageError(f"decoder_document_ids is {list(documents.shape)}, but labels is {list(ids.shape)}")
        earlier = np.roll(ids, 1, axis=1)
        starts = np.diff(documents, prepend=PADDING - 1) != 0
        target["input_ids"] = np.where(starts | (earlier == IGNORED_LABEL), architecture.bos_token_id or 0, earlier)
    return target
