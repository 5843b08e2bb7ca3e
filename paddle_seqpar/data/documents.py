"""Tokenizing the rows of data files into an indexed corpus."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..config.schema import Config
from ..config.types import brief
from ..errors import UsageError
from .chat import ChatFormat
from .converters import check_unicode, convert, string
from .indexed import IGNORED_LABEL, CorpusWriter
from .readers import TEXT_BLOCK, Progress, Row, at, is_text_file, read_rows
from .tokenizer import Tokenizer

_MOST_NAMED_FIELDS = 100


def restores_text(config: Config) -> bool:
    """Whether the model is BERT or T5, whose pre-training makes its own labels."""
    return config.has_model and not config.architecture.is_language_model


class UnreadFields:
    """The names of the fields that nothing reads, each with the number of rows that have it."""

    def __init__(self) -> None:
        self._rows = Counter[str]()

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            self._rows[brief(name) if brief(name) in self._rows or len(self._rows) < _MOST_NAMED_FIELDS else "..."] += 1

    @property
    def warnings(self) -> Counter[str]:
        return Counter({f"the field {name} is not read, and has no effect": rows for name, rows in self._rows.items()})


class DocumentWriter:
    """Writes PREFIX.bin, .idx and, if any row has labels of its own, .labels. An empty text is an empty document."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._encoding, self._only_text = tokenizer, config.encoding, restores_text(config)
        self._vocab_size = config.architecture.vocab_size if config.has_model else tokenizer.vocab_size
        self._chat: ChatFormat | None = None
        self.identity = [tokenizer.fingerprint, tokenizer.chat_template, self._vocab_size, self._only_text]

    def write(self, files: Sequence[Path], prefix: Path, progress: Progress | None = None) -> Counter[str]:
        """-> warnings for the log, each with the number of rows that it holds for."""
        unread = UnreadFields()
        with CorpusWriter(prefix, self._vocab_size) as corpus:
            for place, row in read_rows(files, self._encoding, progress):
                with at(place):
                    self._check_task(row)
                    documents, names = convert(row)
                    unread.add(names)
                    for document in documents:
                        self._check_task(document)
                        for ids, labels in self._parts(document):
                            corpus.add(in_vocabulary(ids, "token id", self._vocab_size), labels)
                        corpus.end_document()
            corpus.finish()
        return unread.warnings + (self._chat.warnings if self._chat else Counter())

    def _check_task(self, row: Row) -> None:
        for name in ("label", "labels", "messages", "target", "completion") if self._only_text else ():
            if row.get(name) not in (None, ""):
                raise UsageError(
                    f"the line has {name}, which this model's pre-training would ignore; to fine-tune, give train or "
                    "eval a file with text and label (BERT) or source and target (T5) on every line"
                )

    def _parts(self, document: Row) -> Iterator[tuple[Sequence[int], Sequence[int] | None]]:
        """The document's ids and its own labels, if any, a part at a time."""
        if "input_ids" in document:
            labels = document.get("labels")
            in_vocabulary(document["input_ids"], "input id", self._vocab_size)
            in_vocabulary([label for label in labels or () if label != IGNORED_LABEL], "label", self._vocab_size)
            yield document["input_ids"], labels
        elif "messages" in document:
            check_unicode(document, "the conversation")
            self._chat = self._chat or ChatFormat(self._tokenizer)
            yield self._chat.encode(document)
        elif "prompt" in document:
            yield self._completion(document["prompt"], document["text"])
        else:
            blocks = document["text"] if is_text_file(document) else text_blocks(document["text"], "text")
            yield from ((ids, None) for ids in self._framed(blocks))

    def _completion(self, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        """A token that spans the end of the prompt is trained."""
        ids = list(itertools.chain(*self._framed(text_blocks(prompt + completion, "text"))))
        alone = self._tokenizer.started(self._tokenizer.encode(prompt))
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(alone, ids)))
        return ids, [IGNORED_LABEL] * shared + ids[shared:]

    def _framed(self, blocks: Iterable[str]) -> Iterator[Sequence[int]]:
        parts = self._tokenizer.unframed(self._tokenizer.encode_blocks(blocks))
        if first := next(filter(None, parts), None):
            yield from itertools.chain([self._tokenizer.prefix_ids, first], parts, [self._tokenizer.suffix_ids])


def in_vocabulary(ids: Sequence[int], what: str, vocab_size: int) -> Sequence[int]:
    if ids and (min(ids) < 0 or max(ids) >= vocab_size):
        bad = next(token for token in ids if not 0 <= token < vocab_size)
        raise UsageError(
            f"{what} {brief(bad)} is outside the vocabulary of {vocab_size}; "
            "use the tokenizer of this model, or raise model.vocab_size"
        )
    return ids


def text_blocks(value: Any, name: str) -> Iterator[str]:
    """A field's text, a part at a time."""
    text = string(value, name)
    return (text[start : start + TEXT_BLOCK] for start in range(0, len(text), TEXT_BLOCK))
