"""The byte tokenizer and Hugging Face's, behind one interface."""

from __future__ import annotations

import hashlib
import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ..spec.config import BYTE_EOS_ID, Config
from ..spec.config_file import MAX_CONFIG_BYTES, read_json, read_text
from ..spec.errors import UsageError
from ..spec.hub import TOKENIZER_FILES, model_folder
from ..spec.requirements import import_extra

BYTE_VOCAB_SIZE = 512  # 256 bytes, the end of a document, and room for mask and sentinel ids
_BYTE_CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>\n{{ message.content }}\n</{{ message.role }}>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
_CONTEXT = 256  # characters that may influence the tokens beside a cut


class Tokenizer(ABC):
    vocab_size: int
    bos_id: int | None = None
    eos_id: int | None = None
    prefix_ids: tuple[int, ...] = ()  # what starts a document, such as BOS
    suffix_ids: tuple[int, ...] = ()  # what ends one
    special_tokens: dict[str, str]  # by name, as chat templates use them
    chat_template: str | None = None

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with nothing added. A prompt is `[*prefix_ids, *encode(text)]`."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens."""

    @abstractmethod
    def _save_vocabulary(self, folder: Path) -> None: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Differs between tokenizers that encode differently."""

    def save(self, folder: Path) -> None:
        """Writes the files from which transformers loads this tokenizer into an existing folder."""
        self._save_vocabulary(folder)
        if self.chat_template is not None:
            (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")

    def encode_after(self, before: str, text: str) -> list[int]:
        """The ids of `text` where it follows `before`, which must end between two tokens."""
        context = before[-_CONTEXT:]
        return self.encode(context + text)[len(self.encode(context)) if context else 0 :]

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        """The ids of the joined blocks, a part at a time, so that a text of any size takes little memory."""
        before = pending = ""
        for block in blocks:
            if len(pending) > 4 * _CONTEXT:
                cut = self._token_boundary(pending)
                yield self.encode_after(before, pending[:cut])
                before, pending = pending[:cut], pending[cut:]
            pending += block
        yield self.encode_after(before, pending)

    def _token_boundary(self, text: str) -> int:
        """A place near the end where the text that follows changes no token before it."""
        last = len(text) - _CONTEXT
        places = range(last, last - _CONTEXT, -1)
        word_ends = [place for place in places if text[place].isspace() and text[place - 1].isalnum()]
        for cut in (*word_ends, *places):
            left = self.encode(text[cut - _CONTEXT : cut])
            if self.encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(left)] == left:
                return cut
        return last


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8. Id 256 ends a document, if the vocabulary has room for it."""

    chat_template = _BYTE_CHAT_TEMPLATE

    def __init__(self, vocab_size: int = BYTE_VOCAB_SIZE) -> None:
        self.vocab_size = min(vocab_size, BYTE_VOCAB_SIZE)
        self.special_tokens = {}
        if vocab_size > BYTE_EOS_ID:
            self.eos_id, self.suffix_ids = BYTE_EOS_ID, (BYTE_EOS_ID,)

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(token) for token in ids if 0 <= token < 256).decode(errors="replace")

    @property
    def fingerprint(self) -> str:
        return f"bytes {self.eos_id}"

    def _save_vocabulary(self, folder: Path) -> None:
        # A BPE with no merges and only fallback tokens gives every byte its own value as id.
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        settings, added = {"tokenizer_class": "PreTrainedTokenizerFast"}, []
        if self.eos_id is not None:
            settings["eos_token"], vocabulary["<|eos|>"] = "<|eos|>", self.eos_id
            flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
            added.append({"id": self.eos_id, "content": "<|eos|>", "special": True, **flags})
        description = {
            "version": "1.0",
            "added_tokens": added,
            "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
            "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        }
        (folder / "tokenizer.json").write_text(json.dumps(description))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))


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
        tokenizer = ByteTokenizer(config.architecture.vocab_size if config.has_model else BYTE_VOCAB_SIZE)
    else:
        tokenizer = PretrainedTokenizer(model_folder(config.tokenizer_source))
    if config.chat_template is not None:
        tokenizer.chat_template = read_text(config.chat_template, MAX_CONFIG_BYTES)
    return tokenizer
