"""The harness itself: a test on ranks must be able to fail."""

import os

import paddle.distributed as dist
import pytest

from paddle_seqpar import distributed

from .ranks import run_on_fresh_ranks, run_on_ranks


def fail_while_others_wait():
    if dist.get_rank() == 1:
        raise ValueError("only here")
    distributed.barrier(distributed.sep_group())


def test_one_ranks_failure_is_reported_and_its_pool_replaced():
    first = run_on_ranks(os.getpid, sep=2)
    assert run_on_ranks(os.getpid, sep=2) == first
    with pytest.raises(pytest.fail.Exception, match=r"(?s)Rank 1 of 2 failed.*ValueError: only here"):
        run_on_ranks(fail_while_others_wait, sep=2)
    for pid in first:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    assert run_on_ranks(dist.get_rank, sep=2) == [0, 1]


def test_a_rank_that_dies_fails_the_test():
    with pytest.raises(pytest.fail.Exception, match="died:\nexit code 3"):
        run_on_fresh_ranks(1, os._exit, 3)
