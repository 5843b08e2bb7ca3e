"""The doubles can fail: each mistake here is planted in the package's real code, and must be caught."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import _C_ops

from paddle_seqpar import distributed, kernels
from paddle_seqpar.distributed import nccl
from paddle_seqpar.kernels.cuda import CudaKernel
from paddle_seqpar.kernels.cuda import attention as cuda_attention
from paddle_seqpar.offload import HostStore, disk, open_store, transfers

from ..kernels import test_tokenwise
from ..kernels.cases import Problem, check_kernel
from ..offload.test_stores import exercise
from ..ranks import on_ranks
from . import Violation, pretend_gpu

WRONG_NUMBERS = "Not equal to tolerance|Arrays are not equal"


def swap(patch, name, first, second):
    op = getattr(_C_ops, name)

    def swapped(*args):
        args = list(args)
        args[first], args[second] = args[second], args[first]
        return op(*args)

    patch.setattr(_C_ops, name, swapped)


@pytest.mark.parametrize(
    ("version", "name", "first", "second"),
    [
        (2, "flash_attn", 1, 2),  # k and v
        (2, "flash_attn", 6, 8),  # causal and is_test
        (2, "flash_attn_grad", 3, 7),  # out and dout
        (2, "flashmask_attention", 3, 4),  # the mask and the seed
        (2, "flashmask_attention_grad", 4, 7),  # out and dout
        (3, "flash_attn_v3", 8, 13),  # causal and a packing flag
        (3, "flash_attn_v3_grad", 3, 5),  # out and dout
        (3, "flashmask_attention_v2_grad", 5, 6),  # the two masks
    ],
)
def test_swapped_attention_arguments(version, name, first, second):
    problem = Problem(dtype="bfloat16", window=20)
    with pretend_gpu((9, 0)), pytest.MonkeyPatch.context() as patch:
        check_kernel(CudaKernel(version), problem)
        swap(patch, name, first, second)
        with pytest.raises(AssertionError):
            check_kernel(CudaKernel(version), problem)


def test_swapped_rotary_tables():
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        swap(patch, "fused_rotary_position_embedding", 3, 4)
        with pytest.raises(AssertionError, match=WRONG_NUMBERS):
            test_tokenwise.test_rotate("bfloat16", False, 1, 4)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_unmapped_infinity(monkeypatch):
    monkeypatch.setattr(cuda_attention, "_where_empty", lambda lse, value: lse)
    with pretend_gpu(), pytest.raises(AssertionError):
        check_kernel(CudaKernel(2), Problem(dtype="bfloat16", window=4))


@pytest.mark.parametrize(("name", "first", "second"), [("flash_attn", 6, 8), ("flashmask_attention_grad", 4, 7)])
def test_the_start_up_check_sees_a_swap_too(name, first, second):
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        swap(patch, name, first, second)
        assert kernels.verify_kernel(CudaKernel(2), "bfloat16", 8) > 0.1


def test_a_reload_without_its_wait(monkeypatch):
    monkeypatch.setattr(transfers._Reload, "__call__", lambda self: self._tensor)
    with pytest.raises(AssertionError, match=WRONG_NUMBERS), pretend_gpu():
        np.testing.assert_array_equal(HostStore().put(paddle.ones([4])).get().numpy(), np.ones(4))


def test_an_abandoned_prefetch_without_its_wait(monkeypatch):
    monkeypatch.delattr(transfers._Reload, "__del__")
    with pytest.raises(Violation, match="target of reload was freed"), pretend_gpu():
        HostStore().put(paddle.ones([4])).prefetch()


def test_pinned_memory_that_is_not_held(monkeypatch):
    monkeypatch.setattr(transfers.GpuLink, "_hold", lambda *_: None)
    with pytest.raises(Violation, match=r"pinned memory .* was freed"), pretend_gpu():
        exercise(HostStore(), seed=0)


def test_a_disk_write_without_its_wait(monkeypatch, tmp_path):
    monkeypatch.setattr(transfers, "HostCopy", lambda tensor, wait, real=transfers.HostCopy: real(tensor, int))
    with pytest.raises(AssertionError, match=WRONG_NUMBERS), pretend_gpu():
        store = open_store("disk", tmp_path)
        ticket = store.put(paddle.ones([4]))
        disk.worker().submit(int).result()
        np.testing.assert_array_equal(ticket.get().numpy(), np.ones(4))


def test_a_thread_that_does_not_set_its_device(monkeypatch, tmp_path):
    with ThreadPoolExecutor(1) as plain, pytest.raises(Violation, match="context on GPU 0"), pretend_gpu():
        monkeypatch.setattr(disk, "worker", lambda: plain)
        ticket = open_store("disk", tmp_path).put(paddle.ones([4]))
        plain.submit(int).result()
        ticket.get()


def test_a_source_overwritten_after_put():
    with pytest.raises(Violation, match="source of offload was overwritten"), pretend_gpu():
        x = paddle.ones([4])
        ticket = HostStore().put(x)
        x.zero_()
        ticket.get()


def exchange_unevenly(group):
    """Rank r sends r + 2 * peer + 1 copies of its number to each peer."""
    ranks = range(group.nranks)
    parts = [paddle.full([group.rank + 2 * peer + 1], group.rank, "float32") for peer in ranks]
    received = distributed.all_to_all(parts, [[peer + 2 * group.rank + 1] for peer in ranks], group)
    for peer, part in enumerate(received):
        np.testing.assert_array_equal(part.numpy(), np.full(peer + 2 * group.rank + 1, peer))


@on_ranks(sep=2)
def test_mistakes_with_collectives():
    group, real = distributed.sep_group(), dist.stream.alltoall_single
    with pretend_gpu():
        exchange_unevenly(group)

    with pytest.raises(AssertionError, match=WRONG_NUMBERS), pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(nccl, "Queued", lambda task, out, x: distributed.Pending.done(out))
        exchange_unevenly(group)

    def with_splits_swapped(out, x, out_split_sizes, in_split_sizes, **options):
        return real(out, x, in_split_sizes, out_split_sizes, **options)

    with pytest.raises(Violation, match="do not add up"), pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist.stream, "alltoall_single", with_splits_swapped)
        exchange_unevenly(group)

    with pytest.raises(Violation, match="source of all_gather was overwritten"), pretend_gpu():
        x = paddle.ones([4])
        pending = distributed.start_all_gather(x, group)
        x.zero_()
        pending.wait()

    with pretend_gpu():
        distributed.start_all_gather(paddle.ones([4]), group)  # dropped, as a weight that was fetched in vain is

    with pytest.raises(Violation, match="all_gather was freed"), pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.delattr(nccl.Queued, "__del__")
        distributed.start_all_gather(paddle.ones([4]), group)

    with pytest.raises(Violation, match="NCCL would hang"), pretend_gpu():
        distributed.all_reduce(paddle.ones([1 + group.rank]), group)
