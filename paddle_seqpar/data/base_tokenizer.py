"""What every tokenizer can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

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
    def token_id(self, token: str) -> int | None:
        """The id of a special token, such as "[MASK]"."""

    @property
    def text_vocab_size(self) -> int:
        """The ids that text can give lie below this."""
        return self.vocab_size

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
