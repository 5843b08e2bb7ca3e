"""Starting a job's ranks on this machine: through Paddle's launcher, or as one plain process."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..compat.sockets import reserved_port
from ..requirements import has_gpu_build
from .ranks import threads_per_rank
from .worker import die_with_parent

LAUNCHER_LOG = "launcher.log"

_SCRIPT = """import sys
sys.path[:] = {path!a}
from pathlib import Path
from paddle_seqpar.cli.worker import work
sys.exit(work(Path(__file__).parent))
"""
# The launcher lets these override its arguments, and clusters set them for jobs on many nodes.
_CLUSTER_VARIABLES = (
    "POD_IP",
    "DISTRIBUTED_TRAINER_ENDPOINTS",
    *(f"PADDLE_{name}" for name in ("MASTER", "NNODES", "NPROC_PER_NODE", "IPS", "START_PORT", "RANK", "RUN_MODE")),
    *(f"PADDLE_{name}" for name in ("LOG_DIR", "LOG_LEVEL", "TRAINER_ENDPOINTS", "TRAINER_ID", "TRAINERS_NUM")),
)


def rank_log(folder: Path, rank: int, ranks: int) -> Path:
    return folder / (f"workerlog.{rank}" if ranks > 1 else LAUNCHER_LOG)


@contextmanager
def started(folder: Path, ranks: int) -> Iterator[subprocess.Popen[bytes]]:
    """The launcher's process, or the only rank's. Leaving the block ends it, and its ranks with it."""
    script = folder / "rank.py"
    script.write_text(_SCRIPT.format(path=sys.path))
    with reserved_port() as port, (folder / LAUNCHER_LOG).open("wb") as output:
        launcher = [
            *("-m", "paddle.distributed.launch", "--nproc_per_node", str(ranks), "--log_dir", str(folder)),
            *("--host", "127.0.0.1", "--ips", "127.0.0.1", "--start_port", str(port)),
            *("--enable_gpu_log", "false"),
        ]
        with subprocess.Popen(
            [sys.executable, "-u", *(launcher if ranks > 1 else []), str(script)],
            env=_environment(ranks),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=_tie_to_command,
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def _tie_to_command() -> None:
    die_with_parent()
    # On SIGTERM, which schedulers send to every process, the launcher would kill ranks that are still saving.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])


def _environment(ranks: int) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _CLUSTER_VARIABLES}
    environment["OMP_NUM_THREADS"] = environment.get("OMP_NUM_THREADS") or threads_per_rank(ranks)
    environment["HF_HUB_OFFLINE"] = "1"  # the command has fetched all that the ranks need
    if not has_gpu_build():
        environment.pop("CUDA_VISIBLE_DEVICES", None)  # the launcher would deal these out even to a CPU build
    return environment
