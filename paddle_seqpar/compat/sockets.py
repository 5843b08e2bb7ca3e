"""Corrections to the sockets of Paddle's TCP stores, through which ranks find each other. This imports no Paddle."""

import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free port that the system gives to no one else meanwhile, but on which a Paddle store can still listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def on_loopback() -> bool:
    """Whether the launcher gave every rank a loopback address, so that no other machine needs to reach the job."""
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    return sys.platform == "linux" and all(re.fullmatch(r"(localhost|127\.0\.0\.1):\d+", each) for each in endpoints)


@contextmanager
def connecting(create: Callable[[], Any]) -> Iterator[Any]:
    """The store that `create()` gives. All of its clients must have connected by the end of the block.

    Its sockets would hold each small write back for 40 ms, which costs seconds a group. And its server listens on every
    interface, whatever host it was given, so in a job on loopback it stops listening when the block ends.
    """
    before = open_sockets()
    store = create()
    listeners, ports = {}, set()
    for descriptor, _ in open_sockets() - before:
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
            if copy.gettimeout() is not None:
                copy.setblocking(True)  # a program's socket.setdefaulttimeout has just changed the original too
            copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                listeners[descriptor] = copy.getsockname()[1]
            else:
                ports.add(copy.getpeername()[1])
    yield store
    for descriptor, port in listeners.items():
        if on_loopback() and port in ports:  # a store is a client of its own server, but not of another thread's
            idle = os.eventfd(0)  # the server keeps a descriptor to wait on, and to close
            os.dup2(idle, descriptor, inheritable=False)
            os.close(idle)


def open_sockets() -> set[tuple[int, int]]:
    """This process's, as (descriptor, inode)."""
    found = set()
    for entry in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if entry.is_socket():
                found.add((int(entry.name), entry.stat().st_ino))
    return found
