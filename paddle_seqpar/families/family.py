"""What every family has: Hugging Face's fields with their defaults, and the Architecture that they describe."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from ..errors import UsageError
from ..values import Count, Integer, LowerCase, Settings
from .architecture import Architecture
from .parts import Attention, TokenTable

_SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

HiddenAct = Annotated[Literal["silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"], LowerCase]
Swish = Annotated[Literal["silu", "swish"], LowerCase]  # for a family that has no other activation


class Family(Settings):
    head_class: ClassVar[str]  # the transformers class that loads an export
    aliases: ClassVar[dict[str, str]] = {}
    inert: ClassVar[frozenset[str]] = frozenset()  # fields that change no result of this family
    fixed: ClassVar[dict[str, Any]] = {}  # fields that are supported at one value only
    derived: ClassVar[tuple[str, ...]] = ("head_dim", "layer_types")  # transformers works these out if they are absent
    special_ids: ClassVar[tuple[str, ...]] = ("bos_token_id", "eos_token_id")

    model_type: str
    vocab_size: Count
    tie_word_embeddings: bool = False
    bos_token_id: Integer | None = None
    eos_token_id: Integer | list[Integer] | None = None
    pad_token_id: Integer | None = None

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def with_ids(self, special: dict[str, int | None]) -> Family:
        """With a tokenizer's special ids, by field name, in place of the family's defaults."""
        used = {name: special[name] for name in self.special_ids if name not in self.model_fields_set}
        return self.model_copy(update=used)

    def config_json(self) -> dict[str, Any]:
        fields = self.model_dump()
        absent = [name for name in self.derived if fields.get(name) is None]  # an explicit null can fail there
        return {"architectures": [self.head_class]} | {name: fields[name] for name in fields if name not in absent}

    @classmethod
    def flat(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """The fields of a config.json, as `model:` takes them."""
        return stored

    @classmethod
    def nested(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The reverse."""
        return fields

    def padded_table(self, hidden: int) -> TokenTable:
        """As in transformers, a negative `pad_token_id` counts from the end of the vocabulary."""
        pad, size = self.pad_token_id, self.vocab_size
        return TokenTable(size, hidden, pad % size if pad is not None and -size <= pad < size else None)

    def identity(self) -> dict[str, Any]:
        """The arguments of `Architecture` that every family gives alike."""
        eos = self.eos_token_id
        return {
            "model_type": self.model_type,
            "bos_token_id": self.bos_token_id,
            "eos_token_ids": tuple(eos) if isinstance(eos, list) else () if eos is None else (eos,),
            "fields": self.config_json(),
        }


class Wrapped(Settings):
    """The first base of a family whose folders hold its text model beside others, such as a vision tower."""

    text_type: ClassVar[str]  # the `model_type` of the text model alone

    wrapper: dict[str, Any] | None = None  # config.json, without its text_config

    @classmethod
    def flat(cls, stored: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(text := stored.get("text_config"), dict):
            return stored
        outer = {name: value for name, value in stored.items() if name != "text_config"}
        ids = {name: outer[name] for name in _SPECIAL_IDS if outer.get(name) is not None}
        tie = {name: outer[name] for name in outer.keys() & {"tie_word_embeddings"}}
        return ids | text | tie | {"wrapper": outer}

    @classmethod
    def nested(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if not fields["wrapper"]:
            raise UsageError(
                f"a {fields['model_type']} folder holds more than a text model, and only model_name_or_path can give "
                f"the rest; to train from scratch, use model_type {cls.text_type}"
            )
        text = {name: value for name, value in fields.items() if name not in ("wrapper", "architectures")}
        shared = fields["wrapper"].keys() & _SPECIAL_IDS | {"tie_word_embeddings", "torch_dtype"}
        outer = {name: value for name, value in fields["wrapper"].items() if name != "dtype"}
        return (
            outer
            | {name: text[name] for name in sorted(shared)}
            | {"text_config": text | {"model_type": cls.text_type}}
        )


def activation_of(hidden_act: str) -> Any:
    return {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}.get(hidden_act, hidden_act)


def head_size(hidden_size: int, heads: int) -> int:
    if hidden_size % heads:
        raise UsageError(f"the model's hidden size {hidden_size} must be a multiple of its {heads} attention heads")
    return hidden_size // heads


def multi_head_attention(hidden: int, heads: int, dropout: float, causal: bool = True) -> Attention:
    """As in the first Transformer: the heads divide the hidden size, each has its own keys, and linears have biases."""
    sizes: dict[str, Any] = {"hidden": hidden, "heads": heads, "kv_heads": heads, "head_dim": head_size(hidden, heads)}
    return Attention(**sizes, causal=causal, qkv_bias=True, out_bias=True, dropout=dropout)
