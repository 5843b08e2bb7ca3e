"""The tokenizer that needs no files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config.schema import BYTE_EOS_ID, BYTE_PAD_ID
from ..errors import UsageError
from .base_tokenizer import Tokenizer

BYTE_VOCAB_SIZE = 512  # 256 bytes, the end of a document, and room for mask and sentinel ids
_BYTE_CHAT_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>\n{{ message.content }}\n</{{ message.role }}>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
_BERT_TOKENS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
_MOST_SENTINELS = 100


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8. Id 256 ends a document, if the vocabulary has room for it.

    BERT's also has [PAD], [CLS], [SEP] and [MASK] from 257 on. T5's has <pad> there, and sentinels that count down from
    the last id.
    """

    chat_template = _BYTE_CHAT_TEMPLATE

    def __init__(self, vocab_size: int = BYTE_VOCAB_SIZE, model_type: str | None = None) -> None:
        self.vocab_size = min(vocab_size, BYTE_VOCAB_SIZE)
        self.special_tokens, self._ids, self._model_type = {}, {}, model_type
        if vocab_size > BYTE_EOS_ID:
            self.eos_id, self.suffix_ids, self._ids["<|eos|>"] = BYTE_EOS_ID, (BYTE_EOS_ID,), BYTE_EOS_ID
        if model_type == "bert":
            self.special_tokens = dict(_BERT_TOKENS)
            self._ids |= {token: BYTE_PAD_ID + number for number, token in enumerate(_BERT_TOKENS.values())}
            self.prefix_ids, self.suffix_ids = (self._ids["[CLS]"],), (self._ids["[SEP]"],)
        elif model_type == "t5":
            self.special_tokens, self._ids["<pad>"] = {"pad_token": "<pad>"}, BYTE_PAD_ID
            sentinels = range(self.vocab_size - 1, BYTE_PAD_ID, -1)[:_MOST_SENTINELS]
            self._ids |= {f"<extra_id_{number}>": token for number, token in enumerate(sentinels)}
        if max(self._ids.values(), default=0) >= vocab_size:
            raise UsageError(
                f"model.vocab_size is {vocab_size}, but {model_type}'s special tokens follow the 256 bytes; "
                f"set it to {BYTE_VOCAB_SIZE}"
            )

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(int(token) for token in ids if 0 <= token < 256).decode(errors="replace")

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    @property
    def text_vocab_size(self) -> int:
        return min(self.vocab_size, 256)

    @property
    def fingerprint(self) -> str:
        return f"bytes {self.prefix_ids} {self.suffix_ids}"

    def _save_vocabulary(self, folder: Path) -> None:
        # A byte-level BPE with no merges. transformers rebuilds Qwen2's tokenizer as one, whatever the file says.
        # Its alphabet spells a byte as the Latin-1 character if that is visible, and the others from U+0100 on.
        invisible = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
        vocabulary = {chr(256 + invisible.index(n) if n in invisible else n): n for n in range(256)} | self._ids
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        vocabulary |= {f"<unused_{n}>": n for n in set(range(max(vocabulary.values()))) - set(vocabulary.values())}
        settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **self.special_tokens}
        if self.eos_id is not None:
            settings["eos_token"] = "<|eos|>"
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        description = {
            "version": "1.0",
            "added_tokens": [{"id": n, "content": token, "special": True, **flags} for token, n in self._ids.items()],
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
        }
        if self._model_type == "bert":
            frame = {name: [token, self._ids[token]] for name, token in (("cls", "[CLS]"), ("sep", "[SEP]"))}
            description["post_processor"] = {"type": "BertProcessing", **frame}
            settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        elif self._model_type == "t5":
            end = {"SpecialToken": {"id": "<|eos|>", "type_id": 0}}
            first, second = ([{"Sequence": {"id": part, "type_id": 0}}, end] for part in "AB")
            tokens = {"<|eos|>": {"id": "<|eos|>", "ids": [self.eos_id], "tokens": ["<|eos|>"]}}
            template = {"single": first, "pair": first + second, "special_tokens": tokens}
            description["post_processor"] = {"type": "TemplateProcessing", **template}
        (folder / "tokenizer.json").write_text(json.dumps(description))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
