import json
import string

import pytest

from .helpers import write


@pytest.fixture
def folder(tmp_path):
    """A small tokenizer like Llama 2's: it starts a text with <s> and a space, and has no pre-tokenizer."""
    merges = [["t", "h"], ["th", "e"], [" ", "the"], ["i", "n"], [" ", " "], ["e", "n"], [" the", " "]]
    tokens = ["<s>", "</s>", "<unk>", *string.printable, *map("".join, merges)]
    flags = {"special": True} | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    description = {
        "version": "1.0",
        "truncation": {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
        "added_tokens": [{"id": n, "content": tokens[n], **flags} for n in range(2)],
        "normalizer": {"type": "Prepend", "prepend": " "},
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Fuse"},
    }
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (tmp_path / "model").mkdir()
    write(tmp_path / "model/tokenizer.json", json.dumps(description))
    write(tmp_path / "model/tokenizer_config.json", json.dumps(settings))
    return tmp_path / "model"
