"""Which ranks this command starts, and the environment that tells each its place. Paddle's launcher sets the same."""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ..compat.sockets import LOOPBACK, address_towards, reserved_port
from ..errors import UsageError
from .ranks import is_launched, threads_per_rank

COMMANDS_ON_NODES = ("train", "eval", "needle", "generate", "launch")
# Clusters set these for jobs on many nodes, and Paddle would read them.
_CLUSTER_VARIABLES = re.compile(r"MASTER_(ADDR|PORT)|PADDLE_(MASTER|NNODES|CURRENT_ENDPOINT|TRAINER_\w+|TRAINERS_NUM)")


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    index: int = 0
    master: str = ""

    def local_ranks(self, world_size: int) -> range:
        if world_size % self.count:
            raise UsageError(
                f"the degrees multiply to {world_size}, which {self.count} nodes cannot share evenly; "
                "raise data_parallel_size or another degree"
            )
        each = world_size // self.count
        return range(self.index * each, (self.index + 1) * each)

    @contextmanager
    def environments(self, world_size: int) -> Iterator[dict[int, dict[str, str]]]:
        """For each rank of this node."""
        ranks = self.local_ranks(world_size)
        shared = {name: value for name, value in os.environ.items() if not _CLUSTER_VARIABLES.fullmatch(name)}
        shared["OMP_NUM_THREADS"] = shared.get("OMP_NUM_THREADS") or threads_per_rank(len(ranks))
        if world_size == 1:
            yield {0: shared}
            return
        with reserved_port() as port:
            master = self.master if self.count > 1 else f"{LOOPBACK}:{port}"
            own = _endpoint_towards(master) if self.index else master
            yield {rank: shared | rank_variables(rank, world_size, len(ranks), master, own) for rank in ranks}


def rank_variables(rank: int, world_size: int, local_size: int, master: str, own: str) -> dict[str, str]:
    """Of the endpoints, only the master's is ever opened. `own` gives this node's address."""
    local = rank % local_size
    variables = {
        "PADDLE_MASTER": master,
        "PADDLE_CURRENT_ENDPOINT": own,
        "PADDLE_TRAINER_ENDPOINTS": ",".join([master] * world_size),
        "PADDLE_NNODES": world_size // local_size,
        "PADDLE_LOCAL_SIZE": local_size,
        **dict.fromkeys(("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"), rank),
        **dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"), world_size),
        **dict.fromkeys(("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE", "FLAGS_selected_gpus"), local),
    }
    return {name: str(value) for name, value in variables.items()}


def _endpoint_towards(master: str) -> str:
    host, port = master.split(":")
    try:
        return f"{address_towards(host, int(port))}:{port}"
    except OSError as error:
        raise UsageError(f"cannot reach --master {master}: {error.strerror}; give node 0's address") from None


def add_node_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("several nodes", "Run the same command on each, with its own --node_rank.")
    group.add_argument("--nnodes", type=int, default=1, metavar="N", help="how many nodes share the ranks")
    group.add_argument("--node_rank", type=int, metavar="I", help="this node's number, from 0")
    group.add_argument("--master", metavar="HOST:PORT", help="the address of node 0, and a free port on it")


_chosen: ContextVar[Nodes] = ContextVar("nodes")


def chosen_nodes() -> Nodes:
    return _chosen.get(Nodes())


@contextmanager
def choosing_nodes(options: Namespace) -> Iterator[None]:
    count, index, master = (getattr(options, name, None) for name in ("nnodes", "node_rank", "master"))
    nodes = Nodes()
    if count not in (None, 1) or index:
        if is_launched():
            raise UsageError("a launcher has already started this rank; leave out either it or --nnodes")
        if count is None or index is None or not 0 <= index < count:
            raise UsageError("give --nnodes N, and on each node its own --node_rank, from 0 to N - 1")
        if not ((found := re.fullmatch(r"[\w.-]{1,253}:(\d{1,5})", master or "")) and 0 < int(found[1]) < 2**16):
            raise UsageError("several nodes need --master HOST:PORT, which is node 0's address and a free port on it")
        nodes = Nodes(count, index, found[0])
    token = _chosen.set(nodes)
    try:
        yield
    finally:
        _chosen.reset(token)
