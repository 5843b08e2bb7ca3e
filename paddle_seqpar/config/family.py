"""What the model families have in common."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from ..errors import UsageError
from .architecture import Architecture
from .types import Count, Integer, LowerCase, Settings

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
