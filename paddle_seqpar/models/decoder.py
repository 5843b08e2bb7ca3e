"""The causal language model: Llama and its kin, and GPT-2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..config.architecture import Architecture
from .context import Context, agreed_batch, make_context
from .ends import Head
from .transformer import Settings, Transformer


class Decoder(Transformer):
    def __init__(self, architecture: Architecture, settings: Settings) -> None:
        super().__init__(architecture, settings, Head)

    def prepare(self, batch: Mapping[str, Any]) -> Context:
        """The entries are `[batch, length]`, as `shard_batch` takes them: labels unshifted."""
        return make_context(agreed_batch(batch, self.architecture), self.architecture, self.settings.chunk_size)
