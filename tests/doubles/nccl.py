"""NCCL's process group, under Paddle's real `stream` functions. The bytes travel over Gloo, and land at the wait."""

import copy
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.base.core import ReduceOp

from paddle_seqpar.compat import gloo_groups
from paddle_seqpar.distributed import collectives, nccl, startup

from ..reference import as_array, as_tensor
from .gpu import Task, bytes_of, require

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce", "broadcast", "all_to_all")
TRANSFERS = (*COLLECTIVES, "send", "recv")
_REDUCTIONS = {ReduceOp.SUM: np.sum, ReduceOp.MAX: np.max, ReduceOp.MIN: np.min}
_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")


class ProcessGroup:
    def __init__(self, gpu, group):
        self.gpu, self.group = gpu, group

    def all_gather_into_tensor(self, out, x, sync_op):
        return self._run("all_gather", out, x, bytes_of, np.concatenate)

    def reduce_scatter_tensor(self, out, x, op, sync_op):
        require(x.size == out.size * self.group.nranks, "reduce_scatter needs an input of ranks times its output")

        def own_part(values):
            return _reduced(values, op, x.dtype).reshape(self.group.nranks, -1)[self.group.rank]

        return self._run("reduce_scatter", out, x, _numbers, own_part, op)

    def all_reduce(self, x, op, sync_op):
        return self._run("all_reduce", x, x, _numbers, lambda values: _reduced(values, op, x.dtype), op)

    def broadcast(self, x, root, sync_op):
        return self._run("broadcast", x, x, bytes_of, lambda values: values[root], root)

    def all_to_all_single(self, out, x, out_rows, in_rows, sync_op):
        for tensor, rows in ((out, out_rows), (x, in_rows)):
            require(len(rows) == self.group.nranks, "all_to_all needs one split size a rank")
            require(sum(rows) == tensor.shape[0], f"split sizes {rows} do not add up to {tensor.shape[0]} rows")

        def split(x):
            return np.split(bytes_of(x).reshape(x.shape[0], -1), np.cumsum(in_rows)[:-1])

        def own_parts(values):
            parts = [sent[self.group.rank] for sent in values]
            require([len(part) for part in parts] == list(out_rows), "a rank sends other sizes than its peer expects")
            return np.concatenate(parts)

        return self._run("all_to_all", out, x, split, own_parts)

    def send(self, x, peer, sync_op):
        return self._with_peer("send", x, peer, sync_op)

    def recv(self, x, peer, sync_op):
        return self._with_peer("recv", x, peer, sync_op)

    def _with_peer(self, verb, x, peer, sync_op):
        """Gloo blocks here, so an order that would hang a pair's one stream hangs this too."""
        require(x.is_contiguous() and x.size, f"{verb} needs a contiguous tensor that is not empty")
        with self.gpu.doing(verb, bytes_of(x).size):
            moved, sent = x.clone(), paddle.full([1], bytes_of(x).size, "int64")
            gloo_groups.send_or_receive(verb, None, sent, peer, self.group)
            require(sent.item() == bytes_of(x).size, "a rank sends another size than its peer expects")
            gloo_groups.send_or_receive(verb, None, moved, peer, self.group)
            task = Task(self.gpu, verb, x, x if verb == "recv" else moved, bytes_of(moved))
        if sync_op:
            task.deliver()
        # Any wait on the group makes the allocator forget that its streams use these.
        task.must_outlive(x, "buffer", until="delivered")
        return Work(task)

    def _run(self, name, out, x, contribution, combine, setting=None):
        for tensor in (out, x):
            require(tensor.is_contiguous() and tensor.size, f"{name} needs contiguous tensors that are not empty")
        require(out.dtype == x.dtype and str(x.dtype).removeprefix("paddle.") in _DTYPES, f"{name} of {x.dtype}")
        with self.gpu.doing(name, bytes_of(x).size):
            call = (name, str(x.dtype), str(setting), None if name == "all_to_all" else int(x.size))
            gathered = []
            dist.all_gather_object(gathered, (call, contribution(x)), self.group)
            calls, values = zip(*gathered)
            require(len(set(calls)) == 1, f"NCCL would hang: the ranks call {calls}")
            result = combine(values)
            require(result.nbytes == bytes_of(out).size, f"the output of {name} has the wrong size")
            task = Task(self.gpu, name, x, out, result)
            task.must_outlive(out, "output", until="delivered")
            return Work(task)


class Work:
    def __init__(self, task):
        self.task = task

    def wait(self):
        self.task.wait()

    def is_completed(self):
        self.task.gpu.call_cuda("is_completed")
        return True  # every rank has made the call


def _numbers(x):
    return as_array(x) if x.is_floating_point() else x.numpy()


def _reduced(values, op, dtype):
    total = _REDUCTIONS[op](values, axis=0)
    floating = total.dtype.kind == "f"
    tensor = as_tensor(total, str(dtype).removeprefix("paddle.")) if floating else paddle.to_tensor(total, dtype)
    return bytes_of(tensor).copy()


def install(patch, gpu):
    def over_nccl(group):
        other = copy.copy(group)
        other._pg = ProcessGroup(gpu, group)
        return other

    def send_or_receive(verb, stock, x, peer, group, *modes):
        return nccl.send_or_receive(verb, stock, x, peer, over_nccl(group), *modes)

    patch.setattr(collectives, "transport_for", lambda group: nccl.NcclTransport(over_nccl(group)))
    patch.setattr(startup, "gloo_groups", SimpleNamespace(**vars(gloo_groups) | {"send_or_receive": send_or_receive}))
