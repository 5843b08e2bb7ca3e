"""BERT: two-way attention, norms after the sums, and a head for pre-training or for classes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ..errors import UsageError
from ..values import Count, Fraction, Integer, LowerCase, Natural, Off, Positive
from .architecture import Architecture
from .family import Family, HiddenAct, activation_of, multi_head_attention
from .names import Names, in_blocks
from .parts import Activation, Block, Branch, Dense, Embedding, LanguageHead, LayerNorm, Linear, Part, Placement
from .parts.cost import Extent

ProblemType = Literal["regression", "single_label_classification", "multi_label_classification"]

MAX_LABELS = 2**16
_CLASSIFIER = "BertForSequenceClassification"
_BLOCK_NAMES = {
    **{f"attention.{role[0]}_proj": f"attention.self.{role}" for role in ("query", "key", "value")},
    "attention.o_proj": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp.up_proj": "intermediate.dense",
    "mlp.down_proj": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_NAMES = in_blocks("bert.encoder.layer.{n}", _BLOCK_NAMES) | {
    "embedding.tokens": "bert.embeddings.word_embeddings",
    "embedding.positions": "bert.embeddings.position_embeddings.weight",
    "embedding.types": "bert.embeddings.token_type_embeddings.weight",
    "embedding.norm": "bert.embeddings.LayerNorm",
    "head.pooler": "bert.pooler.dense",
    "head.output": "classifier",
    "head.order.pooler": "bert.pooler.dense",
    "head.order.output": "cls.seq_relationship",
    "head.dense": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "head": "cls.predictions",
}
_UNUSED = ["embeddings.position_ids", "embeddings.token_type_ids", "cls.*", "classifier.*", "qa_outputs.*"]
_OLDER_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclass(frozen=True)
class Classifier(Part):
    """From a document's first token to `num_labels` numbers."""

    hidden: int
    num_labels: int
    dropout: float = 0.0
    problem: ProblemType | None = None  # its loss; without it, each batch's labels decide

    def children(self) -> dict[str, Linear]:
        sizes = {"pooler": self.hidden, "output": self.num_labels}
        return {name: Linear(self.hidden, size, bias=True, shardable=False) for name, size in sizes.items()}

    def products(self, extent: Extent) -> float:
        return 0


@dataclass(frozen=True)
class PretrainingHead(LanguageHead):
    """Masked tokens, and the order of a document's two parts."""

    activation: Activation = "gelu"

    def children(self) -> dict[str, Part | Placement | None]:
        hidden = self.tokens.hidden
        return super().children() | {
            "dense": Linear(hidden, hidden, bias=True, shardable=False),
            "bias": Placement((self.tokens.vocab_size,), 0.0, split=0, rows="tokens"),
            "order": Classifier(hidden, 2),
        }


class Bert(Family):
    """A classifier if it has `num_labels` or `problem_type`, or was saved as one; else it pre-trains."""

    head_class = "BertForPreTraining"
    inert = frozenset(
        {"directionality", "pooler_type", "layer_norm_type"}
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
    hidden_act: HiddenAct = "gelu"
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    initializer_range: Positive = 0.02
    layer_norm_eps: Positive = 1e-12
    hidden_dropout_prob: Fraction = 0.1
    attention_probs_dropout_prob: Fraction = 0.1
    classifier_dropout: Fraction | None = None
    is_decoder: Off = Field(default=False, exclude=True)
    architectures: list[str] | None = Field(default=None, exclude=True)
    num_labels: Annotated[Count, Field(le=MAX_LABELS)] | None = None
    problem_type: Annotated[ProblemType, LowerCase] | None = None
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

    def _names(self) -> Names:
        stored, tied, words = _NAMES, {}, "cls.predictions"
        if not self.tie_word_embeddings:
            stored = _NAMES | {"head.tokens": f"{words}.decoder", "head.bias": f"{words}.decoder.bias"}
        elif not self._outputs():
            tied = {
                f"{words}.decoder.weight": f"{_NAMES['embedding.tokens']}.weight",
                f"{words}.decoder.bias": f"{words}.bias",
            }
        return Names(stored, ("bert.",), tied, _UNUSED, _OLDER_ENDINGS, optional=("head.",))

    def architecture(self) -> Architecture:
        hidden, heads, rate = self.hidden_size, self.num_attention_heads, self.hidden_dropout_prob
        norm, table, outputs = LayerNorm(hidden, self.layer_norm_eps), self.padded_table(hidden), self._outputs()
        attention = multi_head_attention(hidden, heads, self.attention_probs_dropout_prob, causal=False)
        mlp = Dense(hidden, self.intermediate_size, activation_of(self.hidden_act), gated=False, bias=True)
        branches = (
            Branch("attention", attention, sum_norm=norm, dropout=rate),
            Branch("mlp", mlp, sum_norm=norm, dropout=rate),
        )
        head: Part = PretrainingHead(norm, table, self.tie_word_embeddings, activation=mlp.activation)
        if outputs:
            head_rate = rate if self.classifier_dropout is None else self.classifier_dropout
            head = Classifier(hidden, outputs, head_rate, self.problem_type)
        return Architecture(
            task="classification" if outputs else "masked_lm",
            embedding=Embedding(table, self.max_position_embeddings, self.type_vocab_size, norm, rate),
            blocks=(Block(hidden, branches),) * self.num_hidden_layers,
            head=head,
            position_range=self.max_position_embeddings,
            init_std=self.initializer_range,
            names=self._names(),
            **self.identity(),
        )
