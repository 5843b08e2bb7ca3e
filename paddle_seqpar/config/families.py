"""Each model family's Hugging Face fields, with their defaults, and the Architecture that they describe."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from ..errors import UsageError
from .architecture import Architecture, DistanceBuckets, ProblemType, Rope
from .rope import checked_scaling
from .types import Count, Fraction, Integer, LowerCase, Natural, Positive, Settings

MAX_LABELS = 2**16
_CLASSIFIER = "BertForSequenceClassification"
_UNLIMITED = 2**31 - 1

FeedForward = Literal["relu", "gelu", "gelu_new", "silu", "gated-relu", "gated-gelu", "gated-gelu_new", "gated-silu"]
Activation = Annotated[Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"], LowerCase]
_ACTIVATION_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}


class Family(Settings):
    """The fields that every family has. A subclass adds its own and is listed in FAMILIES."""

    head_class: ClassVar[str]  # the transformers class that loads an export
    aliases: ClassVar[dict[str, str]] = {}
    inert: ClassVar[frozenset[str]] = frozenset()  # fields that change no result of this family
    fixed: ClassVar[dict[str, Any]] = {}  # fields that are supported at one value only
    derived: ClassVar[tuple[str, ...]] = ("head_dim", "layer_types")
    special_ids: ClassVar[tuple[str, ...]] = ("bos_token_id", "eos_token_id")

    model_type: str
    vocab_size: Count
    tie_word_embeddings: bool = False
    bos_token_id: Integer | None = None
    eos_token_id: Integer | list[Integer] | None = None
    pad_token_id: Integer | None = None

    def with_ids(self, special: dict[str, int | None]) -> Family:
        """With a tokenizer's special ids, by field name, in place of the family's defaults."""
        used = {name: special[name] for name in self.special_ids if name not in self.model_fields_set}
        return self.model_copy(update=used)

    def config_json(self) -> dict[str, Any]:
        fields = self.model_dump()
        # transformers derives these when they are absent, and some of its families fail on an explicit null.
        absent = [name for name in self.derived if fields.get(name) is None]
        return {"architectures": [self.head_class]} | {name: fields[name] for name in fields if name not in absent}

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def _padding_idx(self) -> int | None:
        """As in transformers, a negative id counts from the end of the vocabulary."""
        pad, size = self.pad_token_id, self.vocab_size
        return pad % size if pad is not None and -size <= pad < size else None

    def _describe(self, activation: str, **rest: Any) -> Architecture:
        eos = self.eos_token_id
        rest["activation"] = _ACTIVATION_SYNONYMS.get(activation, activation)
        rest.setdefault("tie_embeddings", self.tie_word_embeddings)
        rest.setdefault("bos_token_id", self.bos_token_id)
        return Architecture(
            model_type=self.model_type,
            vocab_size=self.vocab_size,
            eos_token_ids=tuple(eos) if isinstance(eos, list) else () if eos is None else (eos,),
            **rest,
        )


def head_size(hidden_size: int, heads: int) -> int:
    if hidden_size % heads:
        raise UsageError(f"the model's hidden size {hidden_size} must be a multiple of its {heads} attention heads")
    return hidden_size // heads


class _RotaryDecoder(Family):
    inert = frozenset({"pretraining_tp", "is_llama_config"})
    fixed: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 1.0, "rope_interleaved": False, "use_mrope": False}

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: Count = 2048
    initializer_range: Positive = 0.02
    rms_norm_eps: Positive = 1e-6
    attention_dropout: Fraction = 0.0
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None

    @field_validator("rope_scaling")
    @classmethod
    def _check_scaling(cls, scaling: dict[str, Any] | None, info: ValidationInfo) -> dict[str, Any] | None:
        return checked_scaling(scaling, info.data.get("max_position_embeddings", 1))

    def _decoder(self, **rest: Any) -> Architecture:
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads or heads
        head_dim = self.head_dim or head_size(self.hidden_size, heads)
        if heads % kv_heads:
            raise UsageError(f"model.num_key_value_heads is {kv_heads}, but must divide num_attention_heads ({heads})")
        if head_dim % 2:
            raise UsageError(f"each head has {head_dim} elements, but rotary needs an even number; set model.head_dim")
        return self._describe(
            self.hidden_act,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            max_positions=self.max_position_embeddings,
            rope=Rope(head_dim, self.rope_theta, self.rope_scaling),
            init_std=self.initializer_range,
            norm_eps=self.rms_norm_eps,
            attention_dropout=self.attention_dropout,
            padding_idx=self._padding_idx(),
            **rest,
        )


class Llama(_RotaryDecoder):
    head_class = "LlamaForCausalLM"

    bos_token_id: Integer | None = 1
    eos_token_id: Integer | list[Integer] | None = 2
    attention_bias: bool = False
    mlp_bias: bool = False

    def architecture(self) -> Architecture:
        return self._decoder(qkv_bias=self.attention_bias, out_bias=self.attention_bias, mlp_bias=self.mlp_bias)


class Mistral(_RotaryDecoder):
    head_class = "MistralForCausalLM"
    fixed: ClassVar[dict[str, Any]] = _RotaryDecoder.fixed | {"attention_bias": False, "mlp_bias": False}

    bos_token_id: Integer | None = 1
    eos_token_id: Integer | list[Integer] | None = 2
    intermediate_size: Count = 14336
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096

    def architecture(self) -> Architecture:
        return self._decoder(windows=(self.sliding_window,) * self.num_hidden_layers if self.sliding_window else ())


class Qwen2(_RotaryDecoder):
    head_class = "Qwen2ForCausalLM"

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Natural = 28
    layer_types: list[Annotated[Literal["full_attention", "sliding_attention"], LowerCase]] | None = None

    def _windows(self) -> tuple[int | None, ...]:
        layers = self.num_hidden_layers
        if self.layer_types is not None and len(self.layer_types) != layers:
            raise UsageError(
                f"model.layer_types lists {len(self.layer_types)} layers, but num_hidden_layers is {layers}; "
                "list each layer, or set it to null"
            )
        if not (self.use_sliding_window and self.sliding_window):
            if "sliding_attention" in (self.layer_types or ()):
                raise UsageError("model.layer_types has sliding layers; set use_sliding_window and sliding_window too")
            return ()
        if self.layer_types is None:
            return tuple(self.sliding_window if layer >= self.max_window_layers else None for layer in range(layers))
        return tuple(self.sliding_window if kind == "sliding_attention" else None for kind in self.layer_types)

    def architecture(self) -> Architecture:
        return self._decoder(qkv_bias=True, windows=self._windows())


class Qwen3(Qwen2):
    head_class = "Qwen3ForCausalLM"

    head_dim: Count | None = 128
    attention_bias: bool = False

    def architecture(self) -> Architecture:
        bias = self.attention_bias
        return self._decoder(qkv_bias=bias, out_bias=bias, qk_norm=True, windows=self._windows())


class Ernie(_RotaryDecoder):
    """ERNIE 4.5 without experts."""

    head_class = "Ernie4_5ForCausalLM"
    fixed: ClassVar[dict[str, Any]] = _RotaryDecoder.fixed | {
        "rope_interleaved": True,
        "use_rmsnorm": True,
        "hidden_dropout_prob": 0.0,
        "attention_dropout_prob": 0.0,
    }
    special_ids = ("bos_token_id", "eos_token_id", "pad_token_id")

    vocab_size: Count = 103424
    tie_word_embeddings: bool = True
    bos_token_id: Integer | None = 1
    eos_token_id: Integer | list[Integer] | None = 2
    pad_token_id: Integer | None = 0
    hidden_size: Count = 1024
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 18
    num_attention_heads: Count = 16
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    max_position_embeddings: Count = 131072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 500000.0
    use_bias: bool | None = False

    def config_json(self) -> dict[str, Any]:
        return super().config_json() | {"head_dim": self.architecture().head_dim}  # an absent one would mean 128

    def architecture(self) -> Architecture:
        if self.attention_dropout:
            raise UsageError("model.attention_dropout is set, but ernie4_5 has no dropout; remove it")
        bias = bool(self.use_bias)
        return self._decoder(qkv_bias=bias, out_bias=bias, mlp_bias=bias, interleaved_rope=True)


class GPT2(Family):
    head_class = "GPT2LMHeadModel"
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    inert = frozenset(
        {"n_ctx", "reorder_and_upcast_attn"}
        | {f"summary_{name}" for name in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")}
    )
    fixed: ClassVar[dict[str, Any]] = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}

    vocab_size: Count = 50257
    tie_word_embeddings: bool = True
    bos_token_id: Integer | None = 50256
    eos_token_id: Integer | list[Integer] | None = 50256
    initializer_range: Positive = 0.02
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: Activation = "gelu_new"
    resid_pdrop: Fraction = 0.1
    embd_pdrop: Fraction = 0.1
    attn_pdrop: Fraction = 0.1
    layer_norm_epsilon: Positive = 1e-5

    def architecture(self) -> Architecture:
        return self._describe(
            self.activation_function,
            hidden_size=self.n_embd,
            intermediate_size=self.n_inner or 4 * self.n_embd,
            num_layers=self.n_layer,
            num_heads=self.n_head,
            num_kv_heads=self.n_head,
            head_dim=head_size(self.n_embd, self.n_head),
            max_positions=self.n_positions,
            init_std=self.initializer_range,
            norm="layer",
            norm_eps=self.layer_norm_epsilon,
            gated=False,
            qkv_bias=True,
            out_bias=True,
            mlp_bias=True,
            attention_dropout=self.attn_pdrop,
            hidden_dropout=self.resid_pdrop,
            embedding_dropout=self.embd_pdrop,
        )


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
            padding_idx=self._padding_idx(),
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


FAMILIES: dict[str, type[Family]] = {
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "ernie4_5": Ernie,
    "gpt2": GPT2,
    "bert": Bert,
    "t5": T5,
}
