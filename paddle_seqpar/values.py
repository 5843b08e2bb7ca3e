"""The value types of settings, and validation whose failure is one line."""

from __future__ import annotations

import difflib
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .errors import UsageError

_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 80
brief = _REPR.repr  # a user's value as it appears in a message: escaped, and cut short

_MOST_FAULTS = 50  # that one message names
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a user's file must not drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _fits_float32(value: float) -> float:
    if value and not 1e-38 <= abs(value) <= 1e38:
        raise ValueError("the limit of a number's size is 1e-38 to 1e38")
    return value


def at_most(limit: int) -> AfterValidator:
    def check(value: float) -> float:
        if value > limit:
            raise ValueError(f"the limit is {limit:,}")
        return value

    return AfterValidator(check)


def _false(value: bool) -> bool:
    if value:
        raise ValueError("only false is supported")
    return value


def _integer(value: Any) -> Any:
    """Also takes 1e6."""
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return _number(value)


def expand_path(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if not text.strip() or "\0" in text:
        raise ValueError("must be a name or a path")
    return os.path.expanduser(text)


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, this takes a `~name` that is no user for a plain name."""
    return Path(os.path.expanduser(path))


def lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def comma_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else as_list(value)


Integer = Annotated[int, Field(lt=2**63), BeforeValidator(_integer)]
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_integer)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_integer)]
Real = Annotated[float, BeforeValidator(_number), AfterValidator(_fits_float32)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number), AfterValidator(_fits_float32)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number), AfterValidator(_fits_float32)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number), AfterValidator(_fits_float32)]
Off = Annotated[bool, AfterValidator(_false)]  # unlike Literal[False], it takes the text that YAML and flags give
UserPath = Annotated[Path, BeforeValidator(expand_path)]
NameOrPath = Annotated[str, BeforeValidator(expand_path)]
LowerCase = BeforeValidator(lower_case)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


S = TypeVar("S", bound=Settings)


def suggestion(name: str, known: Iterable[str]) -> str:
    known = list(known)
    longer = [each for each in known if f"_{name}_" in f"_{each}_" and len(name) > 2]  # as `sep` or `batch_size`
    close = difflib.get_close_matches(name[:100], known, n=1, cutoff=0.8) or longer
    return f"; did you mean {close[0]!r}?" if close else ""


def unknown_keys(names: Sequence[str], known: Collection[str], prefix: str = "") -> list[str]:
    """One fault that names them all, each with the key that may be meant; none if there are no `names`."""
    if not names[1:]:
        return [f"unknown key {brief(prefix + name)}{suggestion(name, known)}" for name in names]
    hints = {name: suggestion(name, known).removeprefix("; ") for name in names[:_MOST_FAULTS]}
    listed = ", ".join(brief(prefix + name) + (f" ({hint})" if hint else "") for name, hint in hints.items())
    return [f"{len(names)} unknown keys: {listed}{', ...' if names[_MOST_FAULTS:] else ''}"]


def canonical_keys(values: Mapping[Any, Any], aliases: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    """The same values under lower-case names, with aliases resolved. Two spellings of one key must agree."""
    result: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for given, value in values.items():
        name = str(given).strip().lower().replace("-", "_")
        name = aliases.get(name, name)
        if name in result and result[name] != value:
            raise UsageError(f"{prefix}{spelling[name]} and {prefix}{given} are the same key; keep only one")
        result[name], spelling[name] = value, given
    return result


def validate(kind: type[S], values: Mapping[str, Any], prefix: str = "", faults: Sequence[str] = ()) -> S:
    """An instance of `kind`, or a UsageError that names every bad key and value after the caller's own `faults`."""
    faults = [*faults, *unknown_keys([n for n in values if n not in kind.model_fields], kind.model_fields, prefix)]
    try:
        settings = kind.model_validate({name: value for name, value in values.items() if name in kind.model_fields})
    except ValidationError as errors:
        first_by_key = {error["loc"][:1]: error for error in reversed(errors.errors())}
        faults += [_fault(error, prefix) for error in reversed(first_by_key.values())]
    if faults:
        raise UsageError("; also, ".join(faults[:_MOST_FAULTS]))
    return settings


def _fault(error: Mapping[str, Any], prefix: str) -> str:
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, UsageError):
        return str(cause)
    key = prefix + ".".join(str(part) for part in error["loc"][:1])
    if error["type"] == "missing":
        return f"{key} is required"
    rule = str(cause) if isinstance(cause, ValueError) else error["msg"].replace("Input should", "must")
    return f"{key} is {brief(error['input'])}, but {rule.partition(', unable to')[0]}"
