"""Sockets between the ranks' hosts, for small values. A collective would make the host wait for all its GPU's work.

Paddle's own ways do not serve: its TCP store never frees a key and does not notice a dead rank, and Gloo listens on the
address of the host's name, which an NCCL job does not need to be right.
"""

from __future__ import annotations

import json
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ..compat.gloo_timeout import timeout_seconds
from ..compat.sockets import listener
from ..compat.stores import own_host
from ..errors import CommunicationError
from ..kernels import upload
from .collectives import all_gather
from .mesh import Group
from .transport import lost_contact

_ADDRESS_BYTES, _GREETING_SECONDS = 512, 30


class HostLinks:
    """A tree over a group, with rank 0 at its root. With a `fan_out` of 1, each rank's parent is the one before it.

    All ranks of the group make it together, with one collective. Values are JSON, and arrive in order.
    """

    def __init__(self, group: Group, fan_out: int) -> None:
        self._group = group
        self.parent = (group.rank - 1) // fan_out if group.rank else None
        self.children = range(group.nranks)[fan_out * group.rank + 1 :][:fan_out]
        self._links: dict[int, _Link] = {}
        with listener() as server:
            own = json.dumps([own_host(), server.getsockname()[1], secrets.token_hex()]).encode()
            rows = all_gather(upload(np.frombuffer(own.ljust(_ADDRESS_BYTES), np.uint8)), group).numpy()
            hosts, ports, passwords = zip(*(json.loads(row.tobytes()) for row in rows.reshape(group.nranks, -1)))
            if self.parent is not None:
                self._connect(self.parent, hosts[self.parent], ports[self.parent])
                self.send(self.parent, passwords[group.rank])
            self._accept(server, {_line(passwords[child]): child for child in self.children})

    def send(self, peer: int, value: Any) -> None:
        """Unless the value is large, it returns before the group's rank `peer` has received it."""
        line = _line(value)
        with self._using(peer) as link:
            link.socket.sendall(line)

    def receive(self, peer: int) -> Any:
        with self._using(peer) as link:
            return json.loads(link.reader.readline())

    def _connect(self, peer: int, host: str, port: int) -> None:
        try:
            self._links[peer] = _Link(socket.create_connection((host, port), timeout_seconds()))
        except OSError as error:
            ours, theirs = (self._group.ranks[rank] for rank in (self._group.rank, peer))
            raise CommunicationError(
                f"Rank {ours} cannot reach rank {theirs} at {host}:{port} ({error}). Unless that rank has died, let "
                "the nodes connect to each other on any port."
            ) from None

    def _accept(self, server: socket.socket, expected: dict[bytes, int]) -> None:
        """Whatever else has found the port is turned away."""
        server.settimeout(timeout_seconds())
        while expected:
            try:
                link = _Link(server.accept()[0])
            except OSError:
                raise lost_contact([self._group.ranks[child] for child in expected.values()]) from None
            link.socket.settimeout(_GREETING_SECONDS)
            with suppress(OSError, KeyError):
                self._links[expected.pop(link.reader.readline(_ADDRESS_BYTES))] = link

    @contextmanager
    def _using(self, peer: int) -> Iterator[_Link]:
        try:
            self._links[peer].socket.settimeout(timeout_seconds())
            yield self._links[peer]
        except (OSError, ValueError):
            for link in self._links.values():  # so the others hear at once, and no late value answers a later call
                link.close()
            may_be_passed_on = peer == self.parent and self._group.nranks > 2
            raise lost_contact([] if may_be_passed_on else [self._group.ranks[peer]]) from None


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket, self.reader = connection, connection.makefile("rb")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self.reader.close()
        self.socket.close()

    __del__ = close


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
