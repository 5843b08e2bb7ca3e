"""What a model computes, in one vocabulary for every family. Models and the planner both read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

MAX_HEAD_DIM = 256  # of every kernel


@dataclass(frozen=True)
class Rope:
    """Rotary positions on the first `dim` elements of each head. `scaling` is Hugging Face's `rope_scaling`."""

    dim: int
    theta: float = 10000.0
    scaling: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class DistanceBuckets:
    """T5's positions: a learned bias on each score, by the bucket that the key's distance from the query falls in."""

    count: int
    max_distance: int


ProblemType = Literal["regression", "single_label_classification", "multi_label_classification"]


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
    causal: bool = True
    encoder_layers: int = 0  # that many of the layers come first and read the source; the others also attend to it
    rope: Rope | None = None
    interleaved_rope: bool = False  # a rotary pair is two neighbours, not elements i and i + dim / 2
    buckets: DistanceBuckets | None = None  # without these or rope, positions are learned
    token_types: int = 0
    windows: tuple[int | None, ...] = ()  # one per layer, or empty
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    post_norm: bool = False  # norms follow the residual sums
    scaled_scores: bool = True
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    embedding_dropout: float = 0.0
    activation_dropout: float = 0.0
    head_dropout: float = 0.0
    tie_embeddings: bool = False
    scaled_output: bool = False  # the logits are divided by the root of hidden_size
    num_labels: int = 0  # a classifier's outputs; 0 for a model that predicts tokens
    problem: ProblemType | None = None  # a classifier's loss; without it, each batch's labels decide
    init_std: float = 0.02
    padding_idx: int | None = None  # looking this token up gives its row of the embedding no gradient
    bos_token_id: int | None = None  # in an encoder-decoder, what starts each target
    eos_token_ids: tuple[int, ...] = ()

    @property
    def learned_positions(self) -> bool:
        return self.rope is None and self.buckets is None

    @property
    def is_language_model(self) -> bool:
        """Whether it is a decoder alone."""
        return self.causal and not self.encoder_layers

    def init_std_of(self, name: str) -> float:
        """T5 starts each matrix at one over the root of its fan-in. The queries' makes up for the unscaled scores."""
        if not self.encoder_layers:
            return self.init_std
        fan_in = {
            "embedding.tokens": 1,
            "q_proj": self.hidden_size * self.head_dim,
            "o_proj": self.num_heads * self.head_dim,
            "down_proj": self.intermediate_size,
        }
        return self.init_std * next((n for layer, n in fan_in.items() if layer in name), self.hidden_size) ** -0.5

    def is_causal(self, layer: int) -> bool:
        return self.causal and layer >= self.encoder_layers

    def reads_source(self, layer: int) -> bool:
        return 0 < self.encoder_layers <= layer
