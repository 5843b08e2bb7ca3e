"""Conversations as tokens, laid out by a sandboxed chat template. Only the assistant's turns are labelled."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

from ..config.types import brief
from ..errors import UsageError
from ..requirements import import_extra
from .indexed import IGNORED_LABEL
from .tokenizer import Tokenizer

ROW_FIELDS = ("messages", "tools")  # what `ChatFormat.encode` reads of a row
MAX_MESSAGES = 4096
MAX_RENDERED_CHARACTERS = 2**27
_MAX_RANGE_ITEMS = 2**24
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

Message = dict[str, Any]


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template is None:
            raise UsageError(
                "`messages` need a chat template, and the tokenizer has none; set chat_template to a Jinja file, "
                "or `tokenizer` to a chat model"
            )
        self._tokenizer = tokenizer
        self._range_items = 0
        # Warnings for the log, each with the number of conversations that it holds for.
        self.warnings = Counter[str]()
        # transformers' own tag only marks the assistant's text, which is found here without it.
        source = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], tokenizer.chat_template)
        environment = _sandbox()
        environment.globals.update(tokenizer.special_tokens, range=self._range, raise_exception=_refuse)
        try:
            self._template = environment.from_string(source)
        except Exception as error:  # a template is the user's program, and may fail in any way
            raise UsageError(f"the chat template is not valid Jinja: {error}") from None

    def encode(self, row: dict[str, Any]) -> tuple[list[int], list[int]]:
        """The conversation's ids, and labels that are the same ids in the assistant's turns and -100 elsewhere."""
        messages, tools = _checked(row["messages"]), row.get("tools")
        text = self.render(messages, tools)
        ids = self._tokenizer.encode(text)
        labels = [IGNORED_LABEL] * len(ids)
        cursor = _TokenCursor(self._tokenizer, text, ids)
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                start, end = self._turn_span(text, messages[: turn + 1], tools)
                first, _ = cursor.advance(start)
                last, inside_token = cursor.advance(end)
                labels[first : last + inside_token] = ids[first : last + inside_token]
        return ids, labels

    def render(self, messages: list[Message], tools: Any = None, *, add_generation_prompt: bool = False) -> str:
        self._range_items = size = 0
        parts = []
        try:
            for part in self._template.generate(
                messages=messages, tools=tools, add_generation_prompt=add_generation_prompt
            ):
                size += len(part)
                if size > MAX_RENDERED_CHARACTERS:
                    _refuse(f"it writes more than the limit of {MAX_RENDERED_CHARACTERS:,} characters")
                parts.append(part)
        except Exception as error:
            raise UsageError(f"the chat template failed: {error}") from None
        return "".join(parts)

    def _turn_span(self, text: str, messages: list[Message], tools: Any) -> tuple[int, int]:
        """Where in `text` the last of `messages` lies: after its header, and through its end-of-turn marker."""
        prompt = self.render(messages[:-1], tools, add_generation_prompt=True) if messages[1:] else None
        through = self.render(messages, tools)
        if prompt is not None and through.startswith(prompt) and text.startswith(through):
            return len(prompt), len(through)
        # Some templates write a turn differently when it is the last, such as by keeping its reasoning.
        written = messages[-1]["content"] or through[_shared_length(prompt or "", through) :]
        content = written.rpartition("</think>")[2].strip()
        if content and content in through:
            earliest = through.rindex(content) if prompt is None else _shared_length(prompt, text)
            start = text.find(content, earliest)
            if start >= 0:
                end, closing = start + len(content), through.rpartition(content)[2]
                return start, end + _shared_length(closing, text[end:])
        raise UsageError(f"the chat template does not show where message {len(messages)}, the assistant's, lies")

    def _range(self, *bounds: int) -> range:
        items = range(*bounds)
        self._range_items += len(items)
        if self._range_items > _MAX_RANGE_ITEMS:
            _refuse(f"it loops more than the limit of {_MAX_RANGE_ITEMS:,} times")
        return items


class _TokenCursor:
    """Turns rising character offsets into token offsets, in time linear in the text."""

    def __init__(self, tokenizer: Tokenizer, text: str, ids: list[int]) -> None:
        self._tokenizer, self._text, self._ids = tokenizer, text, ids
        self._character = self._token = 0  # the last place known to lie between two tokens

    def advance(self, character: int) -> tuple[int, bool]:
        """How many tokens end at or before `character`, and whether the next one starts before it."""
        part = self._tokenizer.encode_after(self._text[: self._character], self._text[self._character : character])
        known = self._ids[self._token : self._token + len(part)]
        if part != known:
            return self._token + _shared_length(part, known), True
        self._character, self._token = character, self._token + len(part)
        return self._token, False


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return next((place for place, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))


def _checked(messages: Any) -> list[Message]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages) or not messages:
        raise UsageError(f"messages is {brief(messages)}, but must be a list of objects with role and content")
    if len(messages) > MAX_MESSAGES:
        raise UsageError(f"{len(messages):,} messages are more than the limit of {MAX_MESSAGES:,}")
    checked = []
    for number, message in enumerate(messages, 1):
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str) or role.lower() not in _ROLES:
            raise UsageError(f"message {number} has role {brief(role)}, but must have one of {', '.join(_ROLES)}")
        if not (isinstance(content, str) or (content is None and message.get("tool_calls"))):
            raise UsageError(f"message {number} has content {brief(content)}, but must have a string")
        checked.append(message | {"role": role.lower(), "content": content or ""})
    return checked


def _refuse(message: str) -> NoReturn:
    raise UsageError(message)


def _sandbox() -> Any:
    """Jinja as transformers sets it up. It has no clock, so that the same data always gives the same tokens."""
    environment = import_extra("jinja2.sandbox", "hub").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **({"ensure_ascii": False} | options))
    environment.intercepted_binops = frozenset({"*", "**"})
    environment.call_binop = _bounded_product
    return environment


def _bounded_product(_context: Any, operator: str, left: Any, right: Any) -> Any:
    a, b = (abs(value) if isinstance(value, int | float) else len(value) for value in (left, right))
    if a * b > MAX_RENDERED_CHARACTERS or (operator == "**" and b > 64):
        _refuse(f"its `{operator}` gives too large a value")
    return left * right if operator == "*" else left**right
