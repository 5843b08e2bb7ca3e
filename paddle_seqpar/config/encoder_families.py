"""BERT's and T5's Hugging Face fields, with their defaults, and the Architecture that they describe."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ..errors import UsageError
from .architecture import Architecture, DistanceBuckets, Problem
from .family import Activation, Family, head_size
from .types import Count, Fraction, Integer, LowerCase, Natural, Positive

MAX_LABELS = 2**16
_CLASSIFIER = "BertForSequenceClassification"
_UNLIMITED = 2**31 - 1

FeedForward = Literal["relu", "gelu", "gelu_new", "silu", "gated-relu", "gated-gelu", "gated-gelu_new", "gated-silu"]


class Bert(Family):
    """A classifier if it has `num_labels` or `problem_type`, or was saved as one; else it pre-trains."""

    head_class = "BertForPreTraining"
    inert = frozenset(
        {"directionality", "pooler_type", "layer_norm_type", "num_classes"}
        | {f"pooler_{name}" for name in ("fc_size", "num_attention_heads", "num_fc_layers", "size_per_head")}
        | {"sbert_ce_default_activation_function", "sentence_transformers"}
    )
    fixed: ClassVar[dict[str, Any]] = {"position_embedding_type": "absolute"}
    derived = ("num_labels", "id2label")
    special_ids = ("pad_token_id",)

    vocab_size: Count = 30522
    tie_word_embeddings: bool = True
    pad_token_id: Integer | None = 0
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    hidden_act: Activation = "gelu"
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    initializer_range: Positive = 0.02
    layer_norm_eps: Positive = 1e-12
    hidden_dropout_prob: Fraction = 0.1
    attention_probs_dropout_prob: Fraction = 0.1
    classifier_dropout: Fraction | None = None
    is_decoder: Literal[False] = Field(default=False, exclude=True)
    architectures: list[str] | None = Field(default=None, exclude=True)
    num_labels: Annotated[Count, Field(le=MAX_LABELS)] | None = None
    problem_type: Annotated[Problem, LowerCase] | None = None
    id2label: dict[Natural, Annotated[str, Field(coerce_numbers_to_str=True)]] | None = None

    def config_json(self) -> dict[str, Any]:
        fields, count = super().config_json(), self._outputs()
        if not count:
            return fields
        names = self.id2label if len(self.id2label or ()) == count else {n: f"LABEL_{n}" for n in range(count)}
        by_id = {str(number): name for number, name in sorted((names or {}).items())}
        by_name = {name: int(number) for number, name in by_id.items()}
        return fields | {"architectures": [_CLASSIFIER], "num_labels": count, "id2label": by_id, "label2id": by_name}

    def _outputs(self) -> int:
        if self.id2label and sorted(self.id2label) != list(range(len(self.id2label))):
            raise UsageError(f"model.id2label must name each class from 0 to {len(self.id2label) - 1} once")
        if not (self.num_labels or self.problem_type or _CLASSIFIER in (self.architectures or ())):
            return 0
        count = self.num_labels or len(self.id2label or ()) or (1 if self.problem_type == "regression" else 2)
        if count == 1 and self.problem_type == "single_label_classification":
            raise UsageError("model.num_labels is 1, but single_label_classification needs at least 2")
        return count

    def architecture(self) -> Architecture:
        return self._describe(
            self.hidden_act,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=self.num_attention_heads,
            num_kv_heads=self.num_attention_heads,
            head_dim=head_size(self.hidden_size, self.num_attention_heads),
            max_positions=self.max_position_embeddings,
            causal=False,
            token_types=self.type_vocab_size,
            norm="layer",
            norm_eps=self.layer_norm_eps,
            post_norm=True,
            gated=False,
            qkv_bias=True,
            out_bias=True,
            mlp_bias=True,
            attention_dropout=self.attention_probs_dropout_prob,
            hidden_dropout=self.hidden_dropout_prob,
            embedding_dropout=self.hidden_dropout_prob,
            head_dropout=self.hidden_dropout_prob if self.classifier_dropout is None else self.classifier_dropout,
            num_labels=self._outputs(),
            problem=self.problem_type,
            init_std=self.initializer_range,
        )


class T5(Family):
    """The defaults are version 1.0's. Version 1.1 and Flan are gated, and have an output table of their own."""

    head_class = "T5ForConditionalGeneration"
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "d_model",
        "head_dim": "d_kv",
        "intermediate_size": "d_ff",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
    }
    inert = frozenset({"n_positions", "max_position_embeddings", "classifier_dropout"})
    fixed: ClassVar[dict[str, Any]] = {"is_encoder_decoder": True}
    derived = ("dense_act_fn", "is_gated_act", "scale_decoder_outputs")
    special_ids = ("eos_token_id", "pad_token_id", "decoder_start_token_id")

    vocab_size: Count = 32128
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None
    eos_token_id: Integer | list[Integer] | None = 1
    pad_token_id: Integer | None = 0
    decoder_start_token_id: Natural | None = 0
    d_model: Count = 512
    d_kv: Count = 64
    d_ff: Count = 2048
    num_layers: Count = 6
    num_decoder_layers: Count | None = None
    num_heads: Count = 8
    relative_attention_num_buckets: Annotated[Count, Field(ge=4)] = 32
    relative_attention_max_distance: Count = 128
    feed_forward_proj: Annotated[FeedForward, LowerCase] = "relu"
    dense_act_fn: Activation | None = None
    is_gated_act: bool | None = None
    dropout_rate: Fraction = 0.1
    layer_norm_epsilon: Positive = 1e-6
    initializer_factor: Positive = 1.0

    @property
    def _ties(self) -> bool:
        """transformers 5 saves every T5 as tied, and tells version 1.1 only by its unscaled output."""
        return self.tie_word_embeddings and self.scale_decoder_outputs is not False

    def config_json(self) -> dict[str, Any]:
        return super().config_json() | {"tie_word_embeddings": self._ties}

    def architecture(self) -> Architecture:
        buckets = DistanceBuckets(self.relative_attention_num_buckets, self.relative_attention_max_distance)
        if buckets.max_distance <= buckets.count // 2:
            raise UsageError(
                f"model.relative_attention_max_distance is {buckets.max_distance}, but must be above half of "
                f"relative_attention_num_buckets ({buckets.count})"
            )
        if (self.decoder_start_token_id or 0) >= self.vocab_size:
            raise UsageError(f"model.decoder_start_token_id must be below vocab_size ({self.vocab_size})")
        gate, _, activation = self.feed_forward_proj.rpartition("-")
        return self._describe(
            self.dense_act_fn or ("gelu_new" if self.feed_forward_proj == "gated-gelu" else activation),
            hidden_size=self.d_model,
            intermediate_size=self.d_ff,
            num_layers=self.num_layers + (self.num_decoder_layers or self.num_layers),
            encoder_layers=self.num_layers,
            num_heads=self.num_heads,
            num_kv_heads=self.num_heads,
            head_dim=self.d_kv,
            max_positions=_UNLIMITED,
            buckets=buckets,
            norm_eps=self.layer_norm_epsilon,
            scaled_scores=False,
            gated=bool(gate) if self.is_gated_act is None else self.is_gated_act,
            tie_embeddings=self._ties,
            scaled_output=self._ties or bool(self.scale_decoder_outputs),
            init_std=self.initializer_factor,
            bos_token_id=self.decoder_start_token_id or 0,
            **{
                f"{place}_dropout": self.dropout_rate
                for place in ("attention", "hidden", "embedding", "activation", "head")
            },
        )
