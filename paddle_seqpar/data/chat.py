"""Conversations as tokens. The labels are the assistant's turns, at the places where the chat template wrote them."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..config.types import brief
from ..errors import UsageError
from .chat_template import NO_MESSAGE, ChatTemplate, Message
from .indexed import IGNORED_LABEL
from .tokenizer import Tokenizer

ROW_FIELDS = ("messages", "system", "tools", "label", "chat_template_kwargs")  # what `ChatFormat.encode` reads
MAX_MESSAGES = 4096
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_LOSS_FIELDS = ("loss", "weight", "train")  # of a message, as ms-swift, OpenAI and Axolotl spell it
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SAMPLE_QUESTION = {"role": "user", "content": "Question"}
_SAMPLE_ANSWER = {"role": "assistant", "content": "7f3a9c"}  # a text that no template holds

Span = tuple[int, int]


class EndOfTurn(NamedTuple):
    """What ends an answer: one token, or else a text of several. A template may have neither."""

    token: int | None = None
    text: str | None = None


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat_template is None:
            raise UsageError(
                "`messages` need a chat template, and the tokenizer has none; set chat_template to a Jinja file, "
                "or `tokenizer` to a chat model"
            )
        self._tokenizer = tokenizer
        self._sources = {"default": source} if isinstance(source := tokenizer.chat_template, str) else source
        self._templates: dict[str, ChatTemplate] = {}
        # Warnings for the log, each with the number of conversations that it holds for.
        self.warnings = Counter[str]()

    def encode(self, row: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """The conversation's ids, and labels that are the same ids in the trained answers and -100 elsewhere."""
        warnings: list[str] = []
        messages, skipped = _messages(row, warnings)
        variables = _variables(row)
        conversation = _Conversation(self._template(variables), messages, variables)
        self.warnings.update(dict.fromkeys([*warnings, *conversation.losses()], 1))

        ids, spans = self._tokenizer.encode(conversation.text), conversation.trained_spans(skipped)
        labels, special = [IGNORED_LABEL] * len(ids), self._tokenizer.special_ids
        for first, last in self._tokenizer.token_spans(conversation.text, ids, spans):
            # Where a template closes no answer, the model ends one with the special token that comes next.
            if last < len(ids) and ids[last] in special and special.isdisjoint(ids[max(first, last - 2) : last]):
                last += conversation.leaves_answers_open
            labels[first:last] = ids[first:last]
        return ids, labels

    def prompt(self, text: str) -> str:
        """A user's message, and the header of the answer."""
        return self._template({}).render([{"role": "user", "content": text}], {}, prompt=True).text

    def end_of_turn(self) -> EndOfTurn:
        text = self._template({}).render([_SAMPLE_QUESTION, _SAMPLE_ANSWER], {}).text
        closing = text.partition(_SAMPLE_ANSWER["content"])[2].rstrip()
        ids = self._tokenizer.encode(closing)
        token = next((token for token in ids if token in self._tokenizer.special_ids), None)
        if token is None and len(ids) == 1 and closing in self._tokenizer.added_tokens:
            token = ids[0]
        return EndOfTurn(token, closing if closing and token is None else None)

    def _template(self, variables: Mapping[str, Any]) -> ChatTemplate:
        name = "tool_use" if variables.get("tools") and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise UsageError(
                f"the tokenizer has the chat templates {brief(list(self._sources))}, but no default; "
                "set chat_template to a Jinja file"
            )
        if name not in self._templates:
            self._templates[name] = ChatTemplate(self._sources[name], self._tokenizer.special_tokens)
        return self._templates[name]


class _Conversation:
    """Rendered messages. Finding all the answers takes a few renderings, however many turns there are."""

    def __init__(self, template: ChatTemplate, messages: list[Message], variables: dict[str, Any]) -> None:
        self._template, self._messages, self._variables = template, messages, variables
        self._answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        self._headers: dict[str, str] = {}
        try:
            self.text, self._owners, self._generated = template.render(messages, variables)
        except UsageError:  # a tool call may have no content, and many templates need a string there
            self._messages = [{"content": ""} | message for message in messages]
            self.text, self._owners, self._generated = template.render(self._messages, variables)
        self._turns = _turns(self.text, self._owners)
        if (last := len(messages) - 1) not in self._turns and last - 1 in self._turns:  # written after the loop
            self._owners[self._turns[last - 1][-1][1] :] = last
            self._turns = _turns(self.text, self._owners)

    def trained_spans(self, skipped: set[int]) -> list[Span]:
        """In characters: the assistant's messages, but for those `skipped`, each from the end of its header."""
        if self._template.has_generation_tags:
            trained = self._generated
            if skipped:
                self._require_places(skipped)
                # The whole block goes, since it may reach into the next header or past the last message.
                kept = set(self._answers) - skipped
                for start, end, tagged in _runs(trained):
                    if tagged and skipped.intersection(owners := self._owners[start:end].tolist()):
                        trained[start:end] = [owner in kept for owner in owners]
            return [(start, end) for start, end, tagged in _runs(trained) if tagged]
        answers = [index for index in self._answers if index not in skipped]
        self._require_places(set(answers))
        spans = []
        for index in filter(self._turns.__contains__, answers):
            (start, end), *rest = self._turns[index]
            spans += [(start + self._header_length(index, start, self.text[start:end]), end), *rest]
        return sorted(spans)

    def losses(self) -> Iterator[str]:
        """Names what the row gives and the rendered text lacks."""
        for name in sorted(self._variables.keys() - self._template.names):
            yield f"the chat template does not use {brief(name)}"
        for index, message in enumerate(self._messages):
            # A message with no place of its own is written with its neighbours, or anywhere if it is the system's.
            near = [span for other in range(index - 1, index + 2) for span in self._turns.get(other, ())]
            whole = not near or index < 2 or message["role"] in ("system", "developer")
            text = self.text if whole else self.text[min(near)[0] : max(near)[1]]
            if not _holds(text, message.get("content", "")):
                yield f"the chat template drops or changes the content of {message['role']} messages"
            if not all(_holds(text, message.get(name, "")) for name in _REASONING_FIELDS):
                yield "the chat template drops the reasoning (reasoning_content or thinking) of some or all messages"
            for name in sorted(message.keys() - {"role", "content", *_REASONING_FIELDS}):
                is_read = name in self._template.names or f'"{name}"' in text  # or the whole message is written as JSON
                if message[name] not in ("", [], {}) and not (is_read and _holds(text, message[name])):
                    yield f"the chat template does not write the message field {brief(name)}"

    @cached_property
    def leaves_answers_open(self) -> bool:
        return not self._template.has_generation_tags and not self._sample[2].strip()

    def _require_places(self, indices: set[int]) -> None:
        for index in sorted(indices - self._turns.keys()):
            if self._messages[index].get("content", "").strip() or "tool_calls" in self._messages[index]:
                raise UsageError(
                    f"the chat template does not show where message {index + 1}, the assistant's, lies; "
                    "write each message in a loop over `messages`, or mark the answers with {% generation %} tags"
                )

    def _header_length(self, index: int, start: int, turn: str) -> int:
        """How much of an answer's `turn`, which begins at `start`, the model is given when it is asked for it."""
        indent = len(turn) - len(turn.lstrip())
        if index:
            role = self._messages[index - 1]["role"]  # the header may depend on it, as after a tool's result
            if role not in self._headers:
                self._headers[role] = self._header(self._messages[:index], self.text[:start])
            if not (header := self._headers[role].lstrip()):
                return 0
            if turn.startswith(header, indent):
                return indent + len(header)
        # The prompt also opens something that this answer lacks, such as reasoning. Or the answer comes first, and
        # its turn may begin with a default system message.
        header, opening, _ = self._sample
        shared = _common_prefix(header.lstrip(), opening.lstrip())
        if not index and shared in turn:
            return turn.index(shared) + len(shared)
        return indent + length if (length := len(_common_prefix(shared, turn[indent:]))) else 0

    def _header(self, history: list[Message], written: str) -> str:
        """What the generation prompt adds to `history`, which the whole conversation renders as `written`."""
        prompt = self._template.render(history, self._variables, prompt=True).text
        if prompt.startswith(written):
            return prompt[len(written) :]
        # The template writes a message differently while it is the last, or while no question follows it.
        text, owners, _ = self._template.render(history, self._variables)
        end = np.flatnonzero(owners != NO_MESSAGE)[-1:].sum() + 1
        return prompt[min(end, len(_common_prefix(prompt, text))) :]

    @cached_property
    def _sample(self) -> tuple[str, str, str]:
        """For a plain answer in the middle of a chat: its header, and what its turn holds before and after it."""
        history = self._messages[: self._answers[0]] or [_SAMPLE_QUESTION]
        messages = [*history, _SAMPLE_ANSWER, _SAMPLE_QUESTION, _SAMPLE_ANSWER]
        text, owners, _ = self._template.render(messages, self._variables)
        start, end = _turns(text, owners).get(len(history), [(0, 0)])[0]
        opening, _, closing = text[start:end].partition(_SAMPLE_ANSWER["content"])
        return self._header(history, text[:start]), opening, closing


def _common_prefix(first: str, second: str) -> str:
    return first[: next((place for place, (a, b) in enumerate(zip(first, second)) if a != b), len(second))]


def _runs(values: np.ndarray) -> list[tuple[int, int, int]]:
    """The start, end and value of each stretch of equal values."""
    edges = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return [(start, end, int(values[start])) for start, end in itertools.pairwise(edges) if start < end]


def _turns(text: str, owners: np.ndarray) -> dict[int, list[Span]]:
    """Where each message was written. White space alone comes from a loop that only looks at the messages."""
    turns = defaultdict(list)
    for start, end, owner in _runs(owners):
        if owner != NO_MESSAGE and not text[start:end].isspace():
            turns[owner].append((start, end))
    return dict(turns)


def _holds(text: str, value: Any) -> bool:
    """Templates trim a text, cut it at its reasoning tags, or write it as JSON, and lose nothing by that."""
    if isinstance(value, list):
        return all(_holds(text, item) for item in value)
    if not isinstance(value, str):  # a tool call is known by its name
        return not isinstance(value, dict) or _holds(text, value.get("function", value.get("name")))
    parts = [part.strip() for part in re.split("</?think>", value)]
    return all(part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text for part in parts)


def _messages(row: Mapping[str, Any], warnings: list[str]) -> tuple[list[Message], set[int]]:
    """A row's messages as templates expect them, and the indices of the answers that must not be trained."""
    given = row["messages"]
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given) or not given:
        raise UsageError(f"messages is {brief(given)}, but must be a list of objects with role and content")
    if len(given) > MAX_MESSAGES:
        raise UsageError(f"{len(given):,} messages are more than the limit of {MAX_MESSAGES:,}")
    messages = [_message(message, number) for number, message in enumerate(given, 1)]

    trained = []
    for number, message in enumerate(messages, 1):
        flags = [_flag(message.pop(name), f"message {number}'s {name}") for name in _LOSS_FIELDS if name in message]
        if message["role"] == "assistant":
            trained.append(all(flags))
        elif any(flags):
            warnings.append(f"{message['role']} messages ask to be trained, but only the assistant's are")
    if isinstance(label := row.get("label"), str) and label.lstrip().startswith("["):
        label = _parsed(label, "label")
    if isinstance(label, list):
        if len(label) != len(trained):
            raise UsageError(f"label has {len(label)} values, but needs one for each of the {len(trained)} answers")
        trained = [_flag(value, "a label") and kept for value, kept in zip(label, trained)]
    elif label is not None:
        warnings.append("'label' is ignored, as it is not a list with a 0 or 1 for each answer")

    if system := row.get("system"):
        if not isinstance(system, str):
            raise UsageError(f"system is {brief(system)}, but must be a string")
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0].get("content") != system:
            warnings.append("'system' is ignored, as the messages start with another system message")
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return messages, {index for index, kept in zip(answers, trained) if not kept}


def _message(given: Message, number: int) -> Message:
    message = {name: value for name, value in given.items() if value is not None}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise UsageError(f"message {number} has role {brief(role)}, but must have one of {', '.join(_ROLES)}")
    if "tool_calls" in message:
        message["tool_calls"] = _parsed(message["tool_calls"], f"message {number}'s tool_calls")
        if not message["tool_calls"]:  # Llama 3.1 takes any message with this field for a call
            del message["tool_calls"]
    if names := [name for name in _REASONING_FIELDS if name in message]:  # each template reads one of these
        message = {"thinking": message[names[0]], **message, "reasoning_content": message[names[0]]}
    if not (isinstance(content, str) or (content is None and ("tool_calls" in message or names))):
        raise UsageError(f"message {number} has content {brief(content)}, but must have a string")
    return message | {"role": role.strip().lower()}


def _variables(row: Mapping[str, Any]) -> dict[str, Any]:
    """What the template gets beside the messages."""
    variables = _parsed(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict) or variables.keys() & {"messages", "add_generation_prompt"}:
        raise UsageError(
            f"chat_template_kwargs is {brief(variables)}, but must be an object "
            "that sets neither messages nor add_generation_prompt"
        )
    if not (tools := _parsed(row.get("tools"), "tools")):
        return variables
    tools = [_parsed(tool, "a tool") for tool in tools] if isinstance(tools, list) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UsageError(f"tools is {brief(tools)}, but must be a list of JSON schemas")
    return {"tools": tools} | variables


def _parsed(value: Any, name: str) -> Any:
    """Tables keep a nested value as its JSON."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is the text {brief(value)}, which is not valid JSON: {error}") from None


def _flag(value: Any, name: str) -> bool:
    if not (match := re.fullmatch(r"(true|1(\.0*)?)|false|0(\.0*)?", str(value).strip().lower())):
        raise UsageError(
            f"{name} is {brief(value)}, but must be 0, 1, false or true: an answer counts fully or not at all"
        )
    return bool(match[1])
