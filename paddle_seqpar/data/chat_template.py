"""A Jinja chat template, rendered in a sandbox as transformers does it, with a record of which message wrote what.

Whatever a template writes while one of its loops or macros holds a message belongs to that message. The record travels
beside the text and never in it, so a template that trims, splits or tests its content behaves as it does elsewhere.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..errors import UsageError
from ..requirements import import_extra

MAX_RENDERED_CHARACTERS = 2**27
NO_MESSAGE = -1
_MAX_RANGE_ITEMS = 2**25
_GENERATION = -2  # in place of a message's number: the text of a {% generation %} block
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

Message = dict[str, Any]


class Rendering(NamedTuple):
    text: str
    owners: np.ndarray  # [characters]: the index of the message that wrote each, or NO_MESSAGE
    generated: np.ndarray  # [characters]: whether it lies between {% generation %} tags


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._range_items = 0
        environment, nodes = _sandbox(), import_extra("jinja2.nodes", "hub")
        environment.globals.update(
            special_tokens, range=self._range, raise_exception=_refuse, strftime_now=datetime.now().strftime
        )
        source = _GENERATION_TAG.sub(lambda m: m[1] + ("endfilter" if m[2] else "filter _generation") + m[3], source)
        try:
            tree = environment.parse(source)
            self.has_generation_tags = any(node.name == "_generation" for node in tree.find_all(nodes.Filter))
            # Every variable and field that the template could read.
            self.names = {node.name for node in tree.find_all(nodes.Name)}
            self.names |= {node.attr for node in tree.find_all(nodes.Getattr)}
            self.names |= {node.value for node in tree.find_all(nodes.Const)}
            self._template = environment.from_string(_with_tracing(tree, [], nodes).set_environment(environment))
        except Exception as error:  # a template is the user's program, and may fail in any way
            raise UsageError(f"the chat template is not valid Jinja: {error}") from None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], *, prompt: bool = False) -> Rendering:
        """With `prompt`, the template also opens the assistant's next turn."""
        self._range_items = size = 0
        numbered = [message | {"role": _Role(message["role"], index)} for index, message in enumerate(messages)]
        given = {"tools": None, "documents": None, **variables, "messages": numbered, "add_generation_prompt": prompt}
        parts = []
        try:
            for part in self._template.generate(given):
                size += len(part)
                if size > MAX_RENDERED_CHARACTERS:
                    _refuse(f"it writes more than the limit of {MAX_RENDERED_CHARACTERS:,} characters")
                parts.append(part)
        except Exception as error:
            raise UsageError(f"the chat template failed: {error}") from None
        text = _joined(parts)
        owners, generated = np.full(size, NO_MESSAGE, np.int16), np.zeros(size, bool)
        # In nested loops the later message wins: a turn may write the tool results that follow it, but what it
        # looks up in an earlier message, such as the name of a tool, is part of its own text.
        for start, end, owner in sorted(_spans(text), key=lambda span: span[2]):
            if owner == _GENERATION:
                generated[start:end] = True
            else:
                owners[start:end] = owner
        return Rendering(str.__str__(text), owners, generated)

    def _range(self, *bounds: int) -> range:
        items = range(*bounds)
        self._range_items += len(items)
        if self._range_items > _MAX_RANGE_ITEMS:
            _refuse(f"it loops more than the limit of {_MAX_RANGE_ITEMS:,} times")
        return items


class _Role(str):
    """A role that knows its message's index, which so survives where a template copies or rebuilds the message."""

    _index: int

    def __new__(cls, role: str, index: int) -> _Role:
        self = super().__new__(cls, role)
        self._index = index
        return self


class _Traced(str):
    """Written text with its (start, end, owner) spans. They survive macros, blocks, concatenation and trimming."""

    _spans: list[tuple[int, int, int]]

    def __new__(cls, text: str, spans: list[tuple[int, int, int]]) -> _Traced:
        self = super().__new__(cls, text)
        self._spans = spans
        return self

    def __str__(self) -> str:
        return self

    def __add__(self, other: Any) -> Any:
        return _joined([self, other]) if type(other) in (str, _Role, _Traced) else str.__str__(self) + other

    def __radd__(self, other: Any) -> Any:
        return _joined([other, self]) if type(other) in (str, _Role) else other + str.__str__(self)

    def lstrip(self, chars: str | None = None) -> str:
        cut = len(self) - len(text := super().lstrip(chars))
        return _Traced(text, [(max(start - cut, 0), max(end - cut, 0), owner) for start, end, owner in self._spans])

    def rstrip(self, chars: str | None = None) -> str:
        size = len(text := super().rstrip(chars))
        return _Traced(text, [(min(start, size), min(end, size), owner) for start, end, owner in self._spans])

    def strip(self, chars: str | None = None) -> str:
        return self.lstrip(chars).rstrip(chars)


def _spans(text: str) -> list[tuple[int, int, int]]:
    return text._spans if isinstance(text, _Traced) else []


def _joined(parts: Iterable[Any]) -> str:
    texts = [str(part) for part in parts]
    offsets = itertools.accumulate(map(len, texts), initial=0)
    spans = [(at + start, at + end, owner) for text, at in zip(texts, offsets) for start, end, owner in _spans(text)]
    return _Traced("".join(texts), spans) if spans else "".join(texts)


def _written(text: Any, held: Iterable[Any], before: Any = "") -> Any:
    """`text`, with what it adds to `before` given to the messages among the `held` values."""
    if not (isinstance(text, str) and isinstance(before, str)):
        return text
    spans = []
    for value in held:
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], list) and isinstance(value[1], int):
            value = value[0][value[1]] if 0 <= value[1] < len(value[0]) else None  # messages[i]
        if isinstance(value, dict) and isinstance(role := value.get("role"), _Role):
            spans.append((len(before), len(text), role._index))
    return _Traced(text, [*_spans(text), max(spans)]) if spans else text


def _with_tracing(node: Any, held: list[Any], nodes: Any) -> Any:
    """A part of a parsed template, with all its writes passing `_written`. `held` is what the loops around it hold."""

    def call(name: str, value: Any, *arguments: Any) -> Any:
        return nodes.Filter(value, name, list(arguments), [], None, None).set_lineno(value.lineno)

    def load(name: str) -> Any:
        return nodes.Name(name, "load")

    if isinstance(node, nodes.For):
        names = [name.name for name in getattr(node.target, "items", [node.target]) if isinstance(name, nodes.Name)]
        indexed = {  # a loop over range() holds the messages[i] that it reads
            (item.node.name, item.arg.name): None
            for item in node.find_all(nodes.Getitem)
            if isinstance(item.node, nodes.Name) and isinstance(item.arg, nodes.Name) and item.arg.name in names
        }
        held = [*map(load, names), *(nodes.Tuple([*map(load, pair)], "load") for pair in indexed), *held]
    elif isinstance(node, nodes.Macro):
        held = [load(argument.name) for argument in node.args]
    # Text is also built up, by `{% set ns.text = ns.text + ... %}`.
    first = node.node if isinstance(node, nodes.Assign) and isinstance(node.target, nodes.NSRef) else None
    while isinstance(first, nodes.Add | nodes.Concat):
        first = next(first.iter_child_nodes())
    for field, value in node.iter_fields():
        if isinstance(value, list):
            value[:] = [_with_tracing(part, held, nodes) if isinstance(part, nodes.Node) else part for part in value]
        elif isinstance(value, nodes.Node):
            setattr(node, field, _with_tracing(value, held, nodes))
    if isinstance(node, nodes.Concat):  # `~` would drop the spans
        return call("_joined", nodes.List(node.nodes, lineno=node.lineno))
    if held and isinstance(node, nodes.Output):
        node.nodes = [call("_written", call("string", part), nodes.List(held)) for part in node.nodes]
    elif held and first is not None and first == nodes.Getattr(load(node.target.name), node.target.attr, "load"):
        node.node = call("_written", node.node, nodes.List(held), first)
    return node


def _sandbox() -> Any:
    jinja = import_extra("jinja2", "hub")
    environment = import_extra("jinja2.sandbox", "hub").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.concat = _joined
    environment.filters.update(
        tojson=lambda value, ensure_ascii=False, **options: json.dumps(value, ensure_ascii=ensure_ascii, **options),
        _joined=_joined,
        _written=_written,
        # Asking for the context keeps Jinja from folding a constant block into a plain string.
        _generation=jinja.pass_context(lambda _, text: _Traced(text, [*_spans(text), (0, len(text), _GENERATION)])),
    )
    environment.intercepted_binops = frozenset({"*", "**"})
    environment.call_binop = _bounded_product
    return environment


def _bounded_product(_context: Any, operator: str, left: Any, right: Any) -> Any:
    a, b = (abs(value) if isinstance(value, int | float) else len(value) for value in (left, right))
    if a * b > MAX_RENDERED_CHARACTERS or (operator == "**" and b > 64):
        _refuse(f"its `{operator}` gives too large a value")
    return left * right if operator == "*" else left**right


def _refuse(message: str) -> NoReturn:
    raise UsageError(message)
