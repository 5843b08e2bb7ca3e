"""The TCP stores in which ranks meet.

Paddle's server listens on every interface for the whole run, whatever host it was given. So its C++ class is started
here, on a socket of ours, and every rank is only a client. Paddle's client also sleeps 3 s if it comes too early, and
then waits without a limit.
"""

import atexit
import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import mock

from paddle.base import core
from paddle.distributed import collective

from ..errors import CommunicationError, UsageError
from .chatter import WARNING, glog_level
from .gloo_timeout import timeout_seconds
from .sockets import LOOPBACK, POLL_SECONDS, address_towards, listener, on_loopback, starts_listening, without_delay

_stock_global_store = core.create_or_get_global_tcp_store
_NAMESPACE = "_ZN3phi11distributed6detail"
_SERVER_METHODS = ("12MasterDaemon12createDaemonEiii", "12DaemonThread5startEv", "12MasterDaemonD0Ev")
_REMEDY = (
    "Start every node with the same --master and --nnodes, and with a rank of its own. If one was only slow, raise "
    "ddp_timeout (in your own program, init_fleet's timeout)."
)


class _UniquePointer(ctypes.Structure):
    """Padded, because C returns only a large structure through memory, as C++ does a std::unique_ptr."""

    _fields_ = (("target", ctypes.c_void_p), ("padding", ctypes.c_char * 64))


def correct_global_store() -> None:
    """On any device. A job on one machine then stays on loopback, whichever address its launcher gave it."""
    core.create_or_get_global_tcp_store = global_store
    if on_loopback():
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def own_host() -> str:
    """Where other ranks reach this one. A launcher's guess may be wrong, as NCCL never uses it."""
    host, port = _master()
    own = address_towards(host, port)
    return host if own.startswith("127.") else own  # a machine's own name often stands for its loopback


def _master() -> tuple[str, int]:
    host, port = (os.environ.get("PADDLE_MASTER") or os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")[0]).split(":")
    return LOOPBACK if on_loopback() else host, int(port)


@cache
def global_store() -> Any:
    """The one that starts the job. On rank 0, it returns when every rank has connected."""
    if collective._default_store is not None:  # the program has started Paddle's own
        return collective._default_store
    rank, size = int(os.environ["PADDLE_TRAINER_ID"]), int(os.environ["PADDLE_TRAINERS_NUM"])
    (host, port), seconds = _master(), timeout_seconds()
    with ExitStack() as stack:
        if rank == 0:
            stack.enter_context(serving(port))
        elif not starts_listening(host, port, seconds):
            raise CommunicationError(f"Rank 0 did not answer at {host}:{port} within {seconds:g} s. {_REMEDY}")
        with without_delay(), mock.patch.dict(os.environ, PADDLE_MASTER=f"{host}:{port}", PADDLE_TRAINER_ID="1"):
            store = _stock_global_store()
        if store.add(f"paddle_seqpar/rank/{rank}", 1) > 1:
            raise UsageError(f"Two processes are both rank {rank}. Give each node a rank of its own.")
        deadline, absent = time.monotonic() + seconds, list(range(size if rank == 0 else 0))
        while absent := [each for each in absent if not store.add(f"paddle_seqpar/rank/{each}", 0)]:
            if time.monotonic() > deadline:
                raise CommunicationError(f"Ranks {absent} did not join within {seconds:g} s. {_REMEDY}")
            time.sleep(POLL_SECONDS)
    return store


def client_of(host: str, port: int) -> Any:
    with without_delay():
        return core.TCPStore(host, port, False, 0)


@contextmanager
def serving(port: int = 0) -> Iterator[int]:
    """Serves a store until the process ends, and gives its port. It takes new clients only during the block."""
    try:
        create, start, delete = (ctypes.CDLL(core.libpaddle.__file__)[_NAMESPACE + name] for name in _SERVER_METHODS)
    except AttributeError:
        raise UsageError("Ranks cannot meet on this build of Paddle. Install Paddle 3.3 for Linux.") from None
    try:
        listening = listener(port)
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror}. Give --master another port.") from None
    listening.setblocking(True)
    port, descriptor = listening.getsockname()[1], listening.detach()
    create.restype = _UniquePointer
    server = ctypes.c_void_p(create(descriptor, 0, 0).target)
    start(server)
    atexit.register(glog_level(WARNING)(lambda: delete(server)))  # its thread must end before Paddle is unloaded
    try:
        yield port
    finally:
        idle = os.eventfd(0)  # the server keeps a descriptor to wait on, and to close
        os.dup2(idle, descriptor, inheritable=False)
        os.close(idle)
