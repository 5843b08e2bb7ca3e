"""Finding data files, and reading text and JSON Lines a bounded part at a time."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, TextIO

from ..config.types import brief
from ..errors import UsageError
from .indexed import with_suffix

MAX_LINE_CHARACTERS = 2**27
TEXT_BLOCK = 1 << 16

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNREAD_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".npy", ".npz", ".gz", ".zst", ".bz2", ".xz", ".zip")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # undecodable bytes arrive as these surrogates


def indexed_prefixes(path: Path) -> list[Path]:
    """The .bin/.idx pairs that `path` names: as either file, as their common prefix, or as a folder that has some."""
    if path.is_dir():
        return [file.with_suffix("") for file in _walk(path) if file.suffix == ".idx"]
    if not path.is_file() and with_suffix(path, ".idx").exists():
        return [path]
    return [path.with_suffix("")] if path.suffix in (".bin", ".idx") else []


def source_files(path: Path) -> list[Path]:
    """The text and JSON Lines files that `path` names, in an order that is the same on every machine."""
    if not path.exists():
        raise UsageError(f"{path} does not exist; a relative path starts from the current folder, {Path.cwd()}")
    files = _walk(path) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"the folder {path} holds no data files")
    for file in files:
        if not file.is_file():
            raise UsageError(f"{file} is not a regular file; save the data to one")
        if file.suffix.lower() in _UNREAD_SUFFIXES:
            raise UsageError(f"{file}: {file.suffix} files are not read; convert it to plain text or JSON Lines")
    return files


def _walk(folder: Path) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = [n for n in folders if not n.startswith(".") and not here.is_relative_to((here / n).resolve())]
        files += (Path(parent, name) for name in names if not name.startswith("."))
    return sorted(files)


def _unreadable(error: OSError) -> NoReturn:
    raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES


def open_text(path: Path) -> TextIO:
    """Drops a byte order mark and turns CRLF into LF."""
    try:
        return path.open(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        _unreadable(error)


def _check_text(text: str, path: str, line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line += text.count("\n", 0, found.start())
        byte = ord(found[0]) & 0xFF
        raise UsageError(f"{path}, line {line}: byte 0x{byte:02x} is not UTF-8 text; save the file as UTF-8")


def text_blocks(file: TextIO) -> Iterator[str]:
    line = 1
    while block := file.read(TEXT_BLOCK):
        _check_text(block, file.name, line)
        line += block.count("\n")
        yield block


def json_records(file: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """The number and the object of each line that is not blank. Field names are in lower case."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_duplicates, strict=False)
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        _check_text(line, file.name, number)
        with at_line(file.name, number):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UsageError(f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters; split the document")
            line = line.lstrip("\ufeff").strip()  # joined files keep their byte order marks
            record = _record(decoder, line) if line else None
        if record is not None:
            yield number, record


def first_record(files: Sequence[Path]) -> dict[str, Any]:
    """The first JSON line's fields that have a value. They tell what kind of data the files hold."""
    for path in filter(is_json_lines, files):
        with open_text(path) as file:
            for _, record in json_records(file):
                return {name: value for name, value in record.items() if value is not None}
    return {}


@contextmanager
def at_line(path: str | Path, number: int) -> Iterator[None]:
    """Says where in its file a mistake is."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}, line {number}: {error}") from None
    except (UnicodeEncodeError, TypeError) as error:  # tokenizers 0.x raises the latter
        raise UsageError(f"{path}, line {number}: the text is not valid Unicode: {error}") from None


def _record(decoder: json.JSONDecoder, line: str) -> dict[str, Any]:
    if not line.startswith("{") or line == "{":
        raise UsageError(f"{brief(line)} is not a JSON object; write one whole object on each line, like {{...}}")
    try:
        record = decoder.decode(line)
    except json.JSONDecodeError as error:
        near = brief(line[max(0, error.pos - 30) : error.pos + 30])
        raise UsageError(f"not valid JSON at column {error.colno}, near {near}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(str(error) if isinstance(error, ValueError) else "the JSON nests too deeply") from None
    return _without_duplicates([(name.strip().lower(), value) for name, value in record.items()])


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise UsageError(f"duplicate field {brief(name)}; keep only one")
        fields[name] = value
    return fields
