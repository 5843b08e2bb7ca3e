"""Tokenizing text and JSON Lines files into an indexed corpus."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO

from ..config.types import brief
from ..errors import UsageError
from .chat import ChatFormat
from .indexed import IGNORED_LABEL, CorpusWriter
from .readers import TEXT_BLOCK, at_line, is_json_lines, json_records, open_text, text_blocks
from .tokenizer import Tokenizer

Progress = Callable[[int, int], None]  # bytes read, and bytes in all


def write_corpus(
    files: Sequence[Path],
    prefix: Path,
    tokenizer: Tokenizer,
    vocab_size: int,
    progress: Progress | None = None,
    refused: Sequence[str] = (),
) -> None:
    """Writes PREFIX.bin, .idx and, if any line has labels of its own, .labels. An empty text is an empty document.

    No line may have any of the `refused` fields.
    """
    sizes = [file.stat().st_size for file in files]
    total, finished = sum(sizes), 0
    with CorpusWriter(prefix, vocab_size) as writer:
        encoder = _DocumentEncoder(writer, tokenizer, vocab_size, refused)
        for path, size in zip(files, sizes):
            with open_text(path) as file:
                for _ in encoder.json_lines(file) if is_json_lines(path) else encoder.text_file(file):
                    if progress:
                        progress(finished + file.buffer.tell(), total)
            finished += size
        writer.finish()


class _DocumentEncoder:
    """Its file methods yield now and then, for the caller to show progress."""

    def __init__(self, writer: CorpusWriter, tokenizer: Tokenizer, vocab_size: int, refused: Sequence[str]) -> None:
        self._writer, self._tokenizer, self._vocab_size, self._refused = writer, tokenizer, vocab_size, refused

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._tokenizer)

    def text_file(self, file: TextIO) -> Iterator[None]:
        for ids in self._framed(self._tokenizer.encode_blocks(text_blocks(file))):
            self._writer.add(self._in_vocabulary(ids, f"{file.name}: token id"))
            yield
        self._writer.end_document()

    def json_lines(self, file: TextIO) -> Iterator[None]:
        for number, record in json_records(file):
            with at_line(file.name, number):
                self._record({name: value for name, value in record.items() if value is not None})
            self._writer.end_document()
            yield

    def _record(self, record: dict[str, Any]) -> None:
        if unused := [name for name in self._refused if name in record]:
            raise UsageError(
                f"the line has {unused[0]}, which this model's pre-training would ignore; to fine-tune, give train or "
                "eval a file with text and label (BERT) or source and target (T5) on every line"
            )
        if "input_ids" in record:
            self._writer.add(*self._given_ids(record))
        elif "messages" in record:
            ids, labels = self._chat.encode(record)
            self._writer.add(self._in_vocabulary(ids, "token id"), labels)
        elif "text" in record:
            for part in self._framed(encode_text(self._tokenizer, record["text"], "text")):
                self._writer.add(self._in_vocabulary(part, "token id"))
        else:
            raise UsageError(f"the line has the fields {brief(list(record))}, but needs text, messages or input_ids")

    def _framed(self, parts: Iterator[list[int]]) -> Iterator[Sequence[int]]:
        if first := next(filter(None, parts), None):
            yield from itertools.chain([self._tokenizer.prefix_ids, first], parts, [self._tokenizer.suffix_ids])

    def _given_ids(self, record: dict[str, Any]) -> tuple[list[int], list[int] | None]:
        ids = _integers(record, "input_ids")
        labels = _integers(record, "labels") if "labels" in record else None
        if "attention_mask" in record:  # padded by a tokenizer: the zeros are no part of the document
            mask = _integers(record, "attention_mask")
            ids = list(itertools.compress(ids, mask))
            labels = None if labels is None else list(itertools.compress(labels, mask))
        self._in_vocabulary(ids, "input id")
        self._in_vocabulary([label for label in labels or () if label != IGNORED_LABEL], "label")
        return ids, labels

    def _in_vocabulary(self, ids: Sequence[int], what: str) -> Sequence[int]:
        return in_vocabulary(ids, what, self._vocab_size)


def in_vocabulary(ids: Sequence[int], what: str, vocab_size: int) -> Sequence[int]:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        bad = next(token for token in ids if not 0 <= token < vocab_size)
        raise UsageError(
            f"{what} {brief(bad)} is outside the vocabulary of {vocab_size}; "
            "use the tokenizer of this model, or raise model.vocab_size"
        )
    return ids


def encode_text(tokenizer: Tokenizer, text: Any, name: str) -> Iterator[list[int]]:
    """The ids of a field's text, a part at a time."""
    if not isinstance(text, str):
        raise UsageError(f"{name} is {brief(text)}, but must be a string")
    return tokenizer.encode_blocks(text[start : start + TEXT_BLOCK] for start in range(0, len(text), TEXT_BLOCK))


def _integers(record: dict[str, Any], name: str) -> list[int]:
    values = record[name]
    if not isinstance(values, list):
        raise UsageError(f"{name} is {brief(values)}, but must be a list of integers")
    if set(map(type, values)) - {int}:
        values = [_whole_number(value, name) for value in values]
    if len(values) != len(record["input_ids"]):
        raise UsageError(f"{name} has {len(values)} values, but input_ids has {len(record['input_ids'])}")
    return values


def _whole_number(value: Any, name: str) -> int:
    """Tables export 5 as 5.0 or "5"."""
    if not re.fullmatch(r"-?[0-9]{1,18}(\.0*)?", str(value)):
        raise UsageError(f"{name} holds {brief(value)}, but must hold only integers")
    return int(str(value).partition(".")[0])
