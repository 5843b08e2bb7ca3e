import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.pool import cpu_only, need_ranks

ROOT = Path(__file__).parents[2]
slow = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(ranks, scene, folder=tmp_path):
        need_ranks(ranks)
        scratch = folder / "scratch space"
        scratch.mkdir(parents=True)
        environment = os.environ | {"TMPDIR": str(scratch), "OMP_NUM_THREADS": "", "PADDLE_NNODES": "4"}
        command = [sys.executable, "-m", "tests.cli.jobs", str(ranks), scene, str(folder)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def job_pids(folder):
    return {int(pid) for file in folder.glob("pid*") for pid in file.read_text().split()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def assert_no_process_is_left(folder):
    pids, deadline = job_pids(folder), time.monotonic() + 30
    assert pids
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def finish(process, folder):
    out, err = process.communicate(timeout=180)
    assert_no_process_is_left(folder)
    assert not list((folder / "scratch space").glob("paddle_seqpar*"))
    return process.returncode, out, err.splitlines()


@pytest.mark.parametrize("ranks, number", [(2, signal.SIGTERM), pytest.param(1, signal.SIGINT, marks=slow)])
def test_a_signal_asks_every_rank_to_stop_and_waits_for_them(start, tmp_path, ranks, number):
    process = start(ranks, "wait")
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    assert process.stderr.readline() == f"ready on rank 0 with {threads} threads\n"  # live, and without chatter
    for pid in {process.pid} | (job_pids(tmp_path) if number == signal.SIGTERM else set()):  # as a scheduler does
        os.kill(pid, number)
    code, out, err = finish(process, tmp_path)
    assert (code, out) == (0, f"gathered {list(range(ranks))}\n")
    assert len(err) == 1 and err[0].startswith("stopping")
    assert len(list(tmp_path.glob("saved*"))) == ranks


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=slow)])
def test_a_mistake_on_the_last_rank_is_one_safe_line(start, tmp_path, ranks):
    code, out, err = finish(start(ranks, "mistake"), tmp_path)
    assert (code, out) == (1, "")
    assert [line for line in err if not line.startswith("ready")] == ["error: a bad value \\x1b[31m"]


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=slow), pytest.param(4, marks=slow)])
def test_a_killed_rank_is_named_and_not_its_waiting_peer(start, tmp_path, ranks):
    code, _, err = finish(start(ranks, "killed"), tmp_path)
    assert code == 1
    assert err[-1].startswith(f"error: rank {ranks - 1} was killed by SIGKILL") and len(err) <= 2


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_a_bug_keeps_its_traceback(start, tmp_path, ranks):
    code, _, err = finish(start(ranks, "bug"), tmp_path)
    assert code == 1 and err.count("Traceback (most recent call last):") == 1
    assert err[-1] == f"error: rank {ranks - 1} failed: KeyError: 'lost key'"


def test_ranks_die_with_a_killed_command(start, tmp_path):
    process = start(2, "wait")
    assert process.stderr.readline().startswith("ready")
    process.kill()
    assert_no_process_is_left(tmp_path)
    assert not list(tmp_path.glob("saved*"))


@slow
@cpu_only("the time-out is Gloo's")
def test_a_stalled_rank_ends_the_job_after_the_time_out(start, tmp_path):
    code, _, err = finish(start(2, "stalled"), tmp_path)
    assert code == 1 and len(err) == 2 and err[-1].startswith("error: rank 0 failed: ")


@slow
def test_a_second_interrupt_quits_at_once(start, tmp_path):
    process = start(2, "wait")
    process.stderr.readline()
    for pid in job_pids(tmp_path):
        os.kill(pid, signal.SIGSTOP)
    process.send_signal(signal.SIGINT)
    assert process.stderr.readline().startswith("stopping")
    time.sleep(0.6)
    process.send_signal(signal.SIGINT)
    assert finish(process, tmp_path) == (130, "", ["error: stopped by SIGINT before the work was done"])


@slow
def test_two_runs_at_once_keep_apart(start, tmp_path):
    runs = [(start(2, "plain", tmp_path / name), tmp_path / name) for name in "ab"]
    assert [finish(*run)[:2] for run in runs] == [(0, "gathered [0, 1]\n")] * 2
