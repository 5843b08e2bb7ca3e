"""Small host values between ranks, and the handshake that stops every rank when one has bad input."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from ..errors import CommunicationError, StorageError, UsageError
from ..schedule.seeds import derive_seed
from .host_links import HostLinks
from .mesh import Group


class RankFailed(CommunicationError):
    """Another rank raised. It is still in touch, so an enclosing agreement passes the cause on."""


_SHARED_ERRORS = {"UsageError": UsageError, "StorageError": StorageError, "RankFailed": RankFailed}
_FAILED = 0  # derive_seed never gives it
_FAN_OUT = 16
_is_repeat = ContextVar("is_repeat", default=False)


def gather_json(value: Any, group: Group) -> list[Any]:
    """Every rank's `value`, in rank order, as JSON carries it. Only a group's first call uses the device."""
    value = json.loads(json.dumps(value))
    if group.nranks == 1:
        return [value]
    links, values = _links_of(group), {str(group.rank): value}
    for child in links.children:
        values |= links.receive(child)
    if links.parent is not None:
        links.send(links.parent, values)
        values = links.receive(links.parent)
    for child in links.children:
        links.send(child, values)
    return [values[str(rank)] for rank in range(group.nranks)]


@contextmanager
def agreement(group: Group, subject: str) -> Iterator[dict[str, Any]]:
    """Checks, in one small exchange on exit, that no rank failed in the block and that all noted the same facts.

    Otherwise every rank raises with the cause. The block itself must not communicate over `group`.
    """
    facts: dict[str, Any] = {}
    if group.nranks == 1 or _is_repeat.get():
        yield facts
        return
    failure = None
    try:
        yield facts
    except Exception as error:
        if isinstance(error, CommunicationError) and not isinstance(error, RankFailed):
            raise
        failure = error
    text = json.dumps({"call": subject, **facts}, sort_keys=True, default=str)
    digests = set(gather_json(_FAILED if failure is not None else derive_seed(text), group))
    if _FAILED in digests:
        failure = _first_failure(failure, group, subject)
    elif len(digests) > 1:
        failure = UsageError(_describe_difference(gather_json(json.loads(text), group), group, subject))
    if failure is not None:
        vars(failure).setdefault("told_groups", set()).add(group.id)
        raise failure


@contextmanager
def repeating(is_repeat: bool) -> Iterator[None]:
    """Leaves out the block's handshakes, if every rank knows that it has just made the same ones."""
    token = _is_repeat.set(is_repeat)
    try:
        yield
    finally:
        _is_repeat.reset(token)


@contextmanager
def telling_of_failure(groups: Sequence[Group], subject: str) -> Iterator[None]:
    """For a block that may hold agreements, and is followed by one over these groups, innermost first.

    A rank that fails answers whichever of those the others reach next, so that they do not wait for it.
    """
    try:
        yield
    except Exception as error:
        with ExitStack() as stack:
            for group in reversed(groups):
                if group.id not in getattr(error, "told_groups", ()):
                    stack.enter_context(agreement(group, subject))
            raise


@cache
def _links_of(group: Group) -> HostLinks:
    return HostLinks(group, _FAN_OUT)


def _first_failure(failure: Exception | None, group: Group, subject: str) -> Exception:
    kind = next((name for name, error in _SHARED_ERRORS.items() if isinstance(failure, error)), type(failure).__name__)
    reports = gather_json(None if failure is None else [kind, str(failure)], group)
    if failure is not None:
        return failure
    rank, (kind, message) = next((rank, report) for rank, report in zip(group.ranks, reports) if report)
    if kind in _SHARED_ERRORS:
        return _SHARED_ERRORS[kind](f"On rank {rank}: {message}")
    return RankFailed(f"Rank {rank} failed in {subject} with {kind}: {message}")


def _describe_difference(facts: list[dict[str, Any]], group: Group, subject: str) -> str:
    def shown(rank: int, name: str) -> str:
        return json.dumps(facts[rank][name], ensure_ascii=False) if name in facts[rank] else "not given"

    differences = []
    for name in dict.fromkeys(name for noted in facts for name in noted):
        other = next((rank for rank in range(group.nranks) if shown(rank, name) != shown(0, name)), None)
        if other is not None:
            first, second = group.ranks[0], group.ranks[other]
            differences.append(f"{name} is {shown(0, name)} on rank {first} but {shown(other, name)} on rank {second}")
    return f"Ranks disagree in {subject}: {'; '.join(differences)}. Give every rank of the group the same."
