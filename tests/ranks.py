"""Runs tests on real ranks.

    @pytest.mark.parametrize("axis", [0, 1])
    @on_ranks(mp=2, sep=2)
    def test_something(axis, tmp_path): ...                  # the body runs on every rank, after init_fleet

    losses = run_on_ranks(train, config, sep=2)              # each rank's result, in rank order
    results = run_on_fresh_ranks(2, start_fleet_by_hand)     # new processes, with no init_fleet
    finished = launch(["train.py", "config.yaml"], ranks=2)  # a script: each rank's CompletedProcess

Functions must be importable, and arguments and results picklable. One pool serves each layout for the whole run, and
is seeded again before each call. With no degrees, the function runs in this process.
"""

import functools
import math
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

import pytest

from paddle_seqpar.compat.sockets import reserved_port
from paddle_seqpar.distributed import init_fleet

from .pool import Pool, in_rank, rank_environment

TIMEOUT = 180
_pools = {}


def on_ranks(*, timeout=TIMEOUT, **layout):
    """Makes a test run on every rank of `layout`: any of dp, mp, sep, sharding and pp."""

    def decorate(test):
        @functools.wraps(test)
        def on_every_rank(*args, **kwargs):
            if in_rank():
                test(*args, **kwargs)
            else:
                call = test if math.prod(layout.values()) == 1 else on_every_rank  # pickle finds only the wrapper
                run_on_ranks(functools.partial(call, *args, **kwargs), timeout=timeout, **layout)

        return on_every_rank

    return decorate


def run_on_ranks(function, *args, dp=1, mp=1, sep=1, sharding=1, pp=1, timeout=TIMEOUT, **kwargs):
    """Each rank's `function(*args, **kwargs)`."""
    degrees = {"mp": mp, "sep": sep, "sharding": sharding, "pp": pp}
    call = functools.partial(_after_init, degrees, functools.partial(function, *args, **kwargs))
    size = dp * math.prod(degrees.values())
    if size == 1:
        return [call()]
    key = (dp, *degrees.values())
    if key not in _pools or _pools[key].closed:
        _pools[key] = Pool(size)
    return _pools[key].run(call, timeout)


def run_on_fresh_ranks(size, function, *args, timeout=TIMEOUT, may_die=(), **kwargs):
    """As run_on_ranks, in new processes that have only a launcher's environment. Ranks in `may_die` may give None."""
    pool = Pool(size)
    try:
        return pool.run(functools.partial(function, *args, **kwargs), timeout, may_die)
    finally:
        pool.close()


def launch(arguments, ranks=1, *, env=None, cwd=None, timeout=TIMEOUT):
    """Runs `python *arguments` once per rank until all end, and gives each one's CompletedProcess, with text output."""
    with ExitStack() as stack:
        port = stack.enter_context(reserved_port())
        started = []
        for rank in range(ranks):
            out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
            environment = rank_environment(rank, ranks, port) | (env or {})
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, env=environment, cwd=cwd, stdout=out, stderr=err)
            stack.callback(process.wait)
            stack.callback(process.kill)
            started.append((process, out, err))
        deadline = time.monotonic() + timeout
        try:
            for process, *_ in started:
                process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            pytest.fail(f"Still running after {timeout} s:\n" + "\n".join(_read(err) for *_, err in started))
        return [subprocess.CompletedProcess(p.args, p.returncode, _read(out), _read(err)) for p, out, err in started]


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def _after_init(degrees, call):
    init_fleet(**degrees)
    return call()


def _read(file):
    file.seek(0)
    return file.read()
