"""Hugging Face's tokenizers, and the choice between them and bytes."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config.files import MAX_CONFIG_BYTES, read_json, read_text
from ..config.hub import TOKENIZER_FILES, model_folder
from ..config.schema import Config
from ..errors import UsageError
from ..requirements import import_extra
from .base_tokenizer import Tokenizer
from .byte_tokenizer import ByteTokenizer


class PretrainedTokenizer(Tokenizer):
    """The tokenizer.json of a model's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._encoder = _load_encoder(folder / "tokenizer.json")
        self.vocab_size = self._encoder.get_vocab_size()
        settings = self._optional_json("special_tokens_map.json") | self._optional_json("tokenizer_config.json")
        tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
        self.special_tokens = {k: v for k, v in tokens.items() if k.endswith("_token") and isinstance(v, str)}
        self.bos_id, self.eos_id = self._special_id("bos_token"), self._special_id("eos_token")
        self.prefix_ids, self.suffix_ids = self._frame()
        self.chat_template = self._stored_template(settings.get("chat_template"))

    def encode(self, text: str) -> list[int]:
        return self._encoder.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoder.decode([int(token) for token in ids], skip_special_tokens=True)

    def token_id(self, token: str) -> int | None:
        return self._encoder.token_to_id(token)

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256((self._folder / "tokenizer.json").read_bytes()).hexdigest()
        return f"{digest} {self.suffix_ids} {sorted(self.special_tokens.items())}"

    def _save_vocabulary(self, folder: Path) -> None:
        for name in TOKENIZER_FILES:
            if (self._folder / name).is_file() and not folder.samefile(self._folder):
                shutil.copyfile(self._folder / name, folder / name)

    def _optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self._folder / name) if (self._folder / name).exists() else {}

    def _special_id(self, name: str) -> int | None:
        if name in self.special_tokens:
            return self._encoder.token_to_id(self.special_tokens[name])
        token = self._optional_json("config.json").get(f"{name}_id")  # GPT-2 names its tokens nowhere else
        if not isinstance(token, int) or not 0 <= token < self.vocab_size:
            return None
        self.special_tokens[name] = self._encoder.id_to_token(token)
        return token

    def _frame(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What the tokenizer puts around a text. A document ends with EOS if it adds nothing there itself."""
        bare, framed = self.encode("a"), self._encoder.encode("a").ids
        start = next(place for place in range(len(framed) + 1) if framed[place : place + len(bare)] == bare)
        ending = () if self.eos_id is None else (self.eos_id,)
        return tuple(framed[:start]), tuple(framed[start + len(bare) :]) or ending

    def _stored_template(self, template: Any) -> str | None:
        if (self._folder / "chat_template.jinja").exists():
            return read_text(self._folder / "chat_template.jinja", MAX_CONFIG_BYTES)
        if isinstance(template, list):
            named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
            template = named.get("default")
        return template if isinstance(template, str) else None


def _load_encoder(path: Path) -> Any:
    if not path.is_file():
        raise UsageError(f"{path.parent} has no tokenizer.json; set `tokenizer` to bytes, or to a model that has one")
    library = import_extra("tokenizers", "hub")
    try:
        loaded = library.Tokenizer.from_file(str(path))
        if hasattr(loaded, "compile"):  # tokenizers 1.x; transformers still pins 0.x
            loaded.padding = loaded.truncation = None
            return loaded.compile()
        loaded.no_padding()
        loaded.no_truncation()
        return loaded
    except Exception as error:  # the library raises plain Exception
        raise UsageError(f"{path} is not a valid tokenizer: {error}") from None


def load_tokenizer(config: Config) -> Tokenizer:
    tokenizer: Tokenizer
    if config.tokenizer_source == "bytes":
        model = config.architecture if config.has_model else None
        tokenizer = ByteTokenizer(model.vocab_size, model.model_type) if model else ByteTokenizer()
    else:
        tokenizer = PretrainedTokenizer(model_folder(config.tokenizer_source))
    if config.chat_template is not None:
        tokenizer.chat_template = read_text(config.chat_template, MAX_CONFIG_BYTES)
    return tokenizer
