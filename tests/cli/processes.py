"""Starting a command, and checking that it leaves nothing behind. Its ranks write their ids to `pid*` files."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextmanager
def running(folder, module, *arguments, **variables):
    scratch = folder / "scratch space"
    scratch.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"TMPDIR": str(scratch)} | variables
    command = [sys.executable, "-m", module, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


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
