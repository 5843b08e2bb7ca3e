"""Runs the NCCL transport on CPU ranks. Stand-ins for Paddle's calls check their contract, and act only on `wait`."""

import inspect
import itertools
from types import SimpleNamespace
from unittest import mock

import paddle
import paddle.distributed as dist
import pytest

from paddle_seqpar import comm
from paddle_seqpar.comm import collectives, nccl
from paddle_seqpar.comm.gloo import GlooTransport
from paddle_seqpar.comm.transport import REDUCE_OPS
from tests.pool import GPUS
from tests.ranks import on_ranks

from .test_collectives import check_all_to_all, check_collectives

pytestmark = pytest.mark.skipif(GPUS > 0, reason="the other tests then run NCCL itself")


def deferred(real, compute):
    """A stand-in with the signature of `real`, which fills its first argument with `compute`'s result on `wait`."""

    def start(*args, **kwargs):
        call = inspect.signature(real).bind(*args, **kwargs).arguments
        assert call.pop("sync_op") is False
        tensors = [value for value in call.values() if isinstance(value, paddle.Tensor)]
        assert all(tensor.is_contiguous() and tensor.size for tensor in tensors)
        gloo = GlooTransport(call.pop("group"))
        return SimpleNamespace(wait=lambda: collectives.overwrite(args[0], compute(gloo, *call.values())))

    return start


def all_to_all_single(gloo, out, x, out_sizes, in_sizes):
    assert (out.shape, x.shape) == ([sum(out_sizes)], [sum(in_sizes)])
    return paddle.concat(gloo.all_to_all(x.split(in_sizes), [[size] for size in out_sizes]).wait())


STAND_INS = {
    "all_gather": lambda gloo, out, x: gloo.all_gather(x).wait(),
    "reduce_scatter": lambda gloo, out, x, op: gloo.reduce_scatter(x.reshape([gloo.group.nranks, -1])).wait(),
    "all_reduce": lambda gloo, x, op: gloo.all_reduce(x, next(k for k, v in REDUCE_OPS.items() if v == op)).wait(),
    "broadcast": lambda gloo, x, source: gloo.broadcast(x, gloo.group.ranks.index(source)).wait(),
    "alltoall_single": all_to_all_single,
}


@on_ranks(mp=2, sep=2)
def test_nccl_transport_gives_the_same_results():
    stream = SimpleNamespace(**{name: deferred(getattr(dist.stream, name), run) for name, run in STAND_INS.items()})
    with (
        mock.patch.object(nccl, "dist", SimpleNamespace(stream=stream)),
        mock.patch.object(collectives, "transport_for", nccl.NcclTransport),
    ):
        for group, (axis, dtype) in itertools.product(
            [comm.sep_group(), comm.world_group()], enumerate(["float32", "bfloat16"])
        ):
            check_collectives(group, dtype, [2, 3], axis, strided=bool(axis))
            for seed in range(3):
                check_all_to_all(group, dtype, seed)
