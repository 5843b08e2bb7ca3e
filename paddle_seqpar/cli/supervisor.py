"""Running a function on every rank: in this process if a launcher started it, and otherwise in new ones.

For new ones, this shows rank 0's log, passes on requests to stop, and finds the first real cause of a failure.
"""

from __future__ import annotations

import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..compat.sockets import reserved_port
from ..config.files import check_writable
from ..config.hub import model_folder
from ..config.schema import Config
from ..errors import UsageError
from ..requirements import has_gpu_build
from .display import current_display, print_result
from .failures import SAVING_MEMORY, JobFailed, ending_signals
from .ranks import RankFunction, die_with_parent, is_launched, prepare_process, run_here, threads_per_rank

_ENDED_RANK = re.compile(r"^Container rank (\d+) status failed .* code (-?\d+) log ", re.MULTILINE)
_SECONDS_AFTER_FAILURE = 20  # for the launcher to end the other ranks
_DETAIL_LINES = 30
_LEAST_RANK_BYTES = 128 * 2**20  # an idle rank needs more
_LAUNCHER_LOG = "launcher.log"

_SCRIPT = """import sys
sys.path[:] = {path!a}
from pathlib import Path
from paddle_seqpar.cli.ranks import work
sys.exit(work(Path(__file__).parent))
"""
# The launcher lets these override its arguments, and clusters set them for jobs on many nodes.
_CLUSTER_VARIABLES = (
    "POD_IP",
    "DISTRIBUTED_TRAINER_ENDPOINTS",
    *(f"PADDLE_{name}" for name in ("MASTER", "NNODES", "NPROC_PER_NODE", "IPS", "START_PORT", "RANK", "RUN_MODE")),
    *(f"PADDLE_{name}" for name in ("LOG_DIR", "LOG_LEVEL", "TRAINER_ENDPOINTS", "TRAINER_ID", "TRAINERS_NUM")),
)


def run_on_ranks(function: RankFunction, config: Config, **options: Any) -> None:
    """Calls `function(config, **options)` on each of the config's ranks, and prints the text that rank 0 returns.

    The function must be a module's own, and `options` must be JSON. Raises JobFailed with the first real cause.
    """
    prepare_process(config)
    if config.offload == "disk" and config.offload_dir:
        check_writable(config.offload_dir, "offload_dir")
    if config.tokenizer_source != "bytes":
        model_folder(config.tokenizer_source)
    if not is_launched():
        _check_room_for(config.world_size)
        _supervise(function, config, options)
    elif (text := run_here(function, config, options)) is not None:
        print_result(text)


def _check_room_for(ranks: int) -> None:
    """A slip in a degree would otherwise start processes until the machine stops answering."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if ranks * _LEAST_RANK_BYTES > memory:
        raise UsageError(
            f"the degrees multiply to {ranks:,} ranks, which do not fit in this machine's {memory / 2**30:.0f} GiB; "
            "lower them, or start Paddle's launcher on several nodes"
        )


def _supervise(function: RankFunction, config: Config, options: dict[str, Any]) -> None:
    job = {
        "function": f"{function.__module__}:{function.__qualname__}",
        "config": config.model_dump(exclude_unset=True),
        "options": options,
    }
    current_display().end_bar()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="paddle_seqpar-")))
        (folder / "job.json").write_text(json.dumps(job, default=os.fspath))
        os.mkfifo(folder / "events")
        pipe = os.open(folder / "events", os.O_RDWR)  # as a writer too, so that it never reads as ended
        stack.callback(os.close, pipe)
        supervisor = _Supervisor(folder, config.world_size)
        for number in (signal.SIGINT, *ending_signals()):
            stack.callback(signal.signal, number, signal.signal(number, supervisor.note_signal))
        with started(folder, config.world_size) as process:
            supervisor.watch(process, pipe)
        if process.returncode or supervisor.failures:
            raise supervisor.first_cause(process.returncode)
    if supervisor.result is not None:
        print_result(supervisor.result)


class _Supervisor:
    def __init__(self, folder: Path, ranks: int) -> None:
        self._folder, self._ranks = folder, ranks
        self._display = current_display()
        self._pids: list[int] = []
        self._signals: list[tuple[int, float]] = []
        self._asked_to_stop = False
        self._deadline = float("inf")
        self.failures: list[dict[str, Any]] = []
        self.result: str | None = None

    def note_signal(self, number: int, _frame: object) -> None:
        self._signals.append((number, time.monotonic()))

    def watch(self, process: subprocess.Popen[bytes], pipe: int) -> None:
        for event in _events(process, pipe):
            if event is not None:
                self._handle(event)
            if self._signals and not self._asked_to_stop:
                self._ask_to_stop()
            if time.monotonic() > self._deadline or self._user_insists():
                return

    def _handle(self, event: dict[str, Any]) -> None:
        if event["kind"] == "started":
            self._pids.append(event["pid"])
        elif event["kind"] == "result":
            self.result = event["text"]
        elif event["kind"] == "failed":
            self.failures.append(event)
            self._deadline = min(self._deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
        elif not self.failures:
            self._display.show(event)

    def _ask_to_stop(self) -> None:
        self._asked_to_stop = True
        if len(self._pids) < self._ranks:
            self._deadline = 0  # no work has been done yet
            return
        self._display.write("stopping; training saves a checkpoint first (Ctrl-C again quits without one)")
        for pid in self._pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def _user_insists(self) -> bool:
        """A second Ctrl-C. Tools such as `timeout` send one signal twice at once, which does not count."""
        return any(number == signal.SIGINT and when > self._signals[0][1] + 0.5 for number, when in self._signals)

    def first_cause(self, exit_code: int) -> JobFailed:
        output = (self._folder / _LAUNCHER_LOG).read_text(errors="replace")
        ended = _ENDED_RANK.search(output) if self._ranks > 1 else None
        rank, code = (int(ended[1]), int(ended[2])) if ended else (0, exit_code)
        silent = (ended or self._ranks == 1) and all(failure["rank"] != rank for failure in self.failures)
        causes = [failure for failure in self.failures if not failure["echo"]]
        if mistake := next((failure for failure in causes[:1] if not failure["details"]), None):
            return JobFailed(mistake["text"])
        if self._signals and (code == -signal.SIGTERM or self._deadline == 0 or self._user_insists()):
            number = self._signals[0][0]
            return JobFailed(f"stopped by {_signal_name(number)} before the work was done", exit_code=128 + number)
        if silent and not (causes and code == -signal.SIGABRT):  # Gloo may abort a rank whose peer has failed
            return self._silent_end(rank, code)
        if self.failures:
            first = (causes or self.failures)[0]
            return JobFailed(f"rank {first['rank']} failed: {first['text']}", first["details"])
        if "selected_dev_list[i]" in output:
            return JobFailed(f"the degrees need {self._ranks} devices, but fewer are visible; lower them")
        if "No module named 'paddle'" in output:
            return JobFailed("PaddlePaddle is not installed; install this package's `cpu` extra, or Paddle's GPU build")
        return JobFailed(f"Paddle's launcher {_ending(exit_code)}", _last_lines(output) if exit_code > 0 else "")

    def _silent_end(self, rank: int, code: int) -> JobFailed:
        message = f"rank {rank} {_ending(code)}"
        if code == -signal.SIGKILL:
            return JobFailed(f"{message}; if the system ran out of memory, {SAVING_MEMORY}")
        output = _rank_log(self._folder, rank, self._ranks).read_text(errors="replace")
        return JobFailed(message, "" if code == -signal.SIGTERM else _last_lines(output))


def _events(process: subprocess.Popen[bytes], pipe: int) -> Iterator[dict[str, Any] | None]:
    """The ranks' events until the process has ended, with None a few times a second while there are none."""
    unfinished = b""
    while True:
        running = process.poll() is None
        if select.select([pipe], [], [], 0.1 if running else 0)[0]:
            *lines, unfinished = (unfinished + os.read(pipe, 1 << 16)).split(b"\n")
            for line in lines:
                with suppress(json.JSONDecodeError):  # from a rank that was killed as it wrote
                    yield json.loads(line)
        elif running:
            yield None
        else:
            return


def _ending(code: int) -> str:
    return f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _last_lines(text: str) -> str:
    return "\n".join(text.splitlines()[-_DETAIL_LINES:])


def _rank_log(folder: Path, rank: int, ranks: int) -> Path:
    return folder / (f"workerlog.{rank}" if ranks > 1 else _LAUNCHER_LOG)


@contextmanager
def started(folder: Path, ranks: int) -> Iterator[subprocess.Popen[bytes]]:
    """The launcher's process, or the only rank's. Leaving the block ends it, and its ranks with it."""
    script = folder / "rank.py"
    script.write_text(_SCRIPT.format(path=sys.path))
    with reserved_port() as port, (folder / _LAUNCHER_LOG).open("wb") as output:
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
