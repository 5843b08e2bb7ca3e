"""What a model computes, in one vocabulary for every family. Models and the planner both read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Rope:
    """Rotary positions on the first `dim` elements of each head. `scaling` is Hugging Face's `rope_scaling`."""

    dim: int
    theta: float = 10000.0
    scaling: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    rope: Rope | None = None  # without it, positions are learned
    windows: tuple[int | None, ...] = ()  # one per layer, or empty
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    embedding_dropout: float = 0.0
    tie_embeddings: bool = False
    init_std: float = 0.02
    bos_token_id: int | None = None
    eos_token_ids: tuple[int, ...] = ()

    @property
    def learned_positions(self) -> bool:
        return self.rope is None
