"""The stores' GPU side, on a pretended copy stream."""

import numpy as np
import paddle
import pytest

from paddle_seqpar.offload import HostStore, open_store, transfers

from ..doubles import pretend_gpu
from . import test_stores as checks


@pytest.mark.parametrize("home", ["host", "disk"])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_calls(home, seed, tmp_path, writes_finished):
    with pretend_gpu() as gpu:
        store = open_store(home, tmp_path)
        checks.exercise(store, seed, steps=120)
        checks.test_every_dtype_and_view_comes_back(store, "bfloat16", writes_finished)
    assert gpu.count("offload") > 20 and gpu.count("reload") > 20


def test_the_host_never_waits_and_a_prefetch_is_one_copy():
    x = paddle.arange(6, dtype="float32")
    with pretend_gpu() as gpu:
        ticket = HostStore().put(x)
        ticket.prefetch()
        ticket.prefetch()
        assert gpu.events == [("offload", 24), ("reload", 24)]
        got = ticket.take()
    assert gpu.names() == ["offload", "reload", "reload_wait"]
    np.testing.assert_array_equal(got.numpy(), x.numpy())


def test_pinned_memory_is_let_go_once_its_copies_are_done():
    with pretend_gpu() as gpu:
        store = HostStore()
        for _ in range(50):
            store.put(paddle.ones([4])).take()
        assert len(gpu._pinned) < 10


def test_the_host_does_not_run_far_ahead_of_the_copies(monkeypatch):
    monkeypatch.setattr(transfers, "IN_FLIGHT_BYTES", 20 * 16)
    with pretend_gpu() as gpu:
        store = HostStore()
        for count in range(1, 51):
            store.put(paddle.ones([4]))
            assert gpu.count("host_sync") == max(count - 20, 0)
        assert len(gpu._pinned) == 20
