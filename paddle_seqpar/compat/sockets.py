"""The sockets through which ranks find each other. This imports no Paddle."""

import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.02


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free port that the system gives to no one else meanwhile, but on which a store can still listen."""
    with _reusable_socket() as holder:
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


def on_loopback() -> bool:
    """Whether all ranks are on this machine, so that no other needs to reach the job."""
    if os.environ.get("PADDLE_LOCAL_SIZE", "") == os.environ.get("PADDLE_TRAINERS_NUM"):
        return True
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    return all(re.fullmatch(r"(localhost|127\.0\.0\.1):\d+", each) for each in endpoints)


def listener(port: int = 0) -> socket.socket:
    """For the job's other ranks."""
    return socket.create_server((LOOPBACK if on_loopback() else "", port), backlog=socket.SOMAXCONN)


def address_towards(host: str, port: int) -> str:
    """This machine's, on the network by which it reaches that host."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((host, port))  # sends nothing
        return route.getsockname()[0]


def starts_listening(host: str, port: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        with suppress(OSError), _reusable_socket() as probe:
            probe.settimeout(min(left, 10))
            probe.connect((host, port))
            return True
        time.sleep(POLL_SECONDS)
    return False


@contextmanager
def without_delay() -> Iterator[None]:
    """Sockets opened in the block send small writes at once. A store's would hold each back for 40 ms."""
    before = open_sockets()
    yield
    for descriptor, _ in open_sockets() - before:
        with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
            if copy.gettimeout() is not None:
                copy.setblocking(True)  # a program's socket.setdefaulttimeout has just changed the original too
            copy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def open_sockets() -> set[tuple[int, int]]:
    """This process's, as (descriptor, inode)."""
    found = set()
    for entry in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if entry.is_socket():
                found.add((int(entry.name), entry.stat().st_ino))
    return found


def _reusable_socket() -> socket.socket:
    made = socket.socket()
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return made
