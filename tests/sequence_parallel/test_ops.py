import inspect

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import sequence_parallel_utils as stock

import paddle_seqpar as sp
from paddle_seqpar import distributed
from tests.ranks import on_ranks, run_on_ranks


def draw(shape, *key):
    return np.random.default_rng(key).normal(size=shape)


def check_ops(explicit):
    group = distributed.sep_group() if explicit else distributed.mp_group()
    size, rank = group.nranks, group.rank
    for axis in (0, 1, -1):
        shape = [2, 3, 4]
        parts = [draw(shape, r) for r in range(size)]
        wholes = [np.concatenate([draw(shape, r, to) for to in range(size)], axis) for r in range(size)]
        joined, summed = np.concatenate(parts, axis), np.split(sum(wholes), size, axis)[rank]
        cases = {  # input, output, its gradient, the input's gradient
            sp.ScatterOp: (joined, parts[rank], parts[rank], joined),
            sp.GatherOp: (parts[rank], joined, joined, parts[rank]),
            sp.AllGatherOp: (parts[rank], joined, wholes[rank], summed),
            sp.ReduceScatterOp: (wholes[rank], summed, parts[rank], joined),
        }
        for op, (given, expected, dy, dx) in cases.items():
            x = paddle.to_tensor(given, stop_gradient=False)
            y = op.apply(x, axis=axis, group=group) if explicit else op.apply(x, axis)
            (y * paddle.to_tensor(dy)).sum().backward()
            assert y.is_contiguous()
            np.testing.assert_allclose(y.numpy(), expected, atol=1e-12)
            np.testing.assert_allclose(x.grad.numpy(), dx, atol=1e-12)


@pytest.mark.parametrize(
    ("layout", "explicit"), [({}, False), ({"mp": 2}, False), ({"mp": 2, "sep": 2}, False), ({"sep": 3}, True)], ids=str
)
def test_ops_and_their_gradients(layout, explicit):
    run_on_ranks(check_ops, explicit, **layout)


@on_ranks(mp=2)
def test_plain_functions_use_axis_0_of_the_mp_group():
    x = paddle.arange(8.0).reshape([4, 2])
    part = sp.scatter(x)
    assert part.tolist() == x.split(2)[distributed.mp_group().rank].tolist()
    assert sp.all_gather(part).tolist() == x.tolist()
    assert sp.reduce_scatter(x).tolist() == (2 * part).tolist()
    with pytest.raises(sp.UsageError, match="length 3, which 2 ranks cannot share"):
        sp.ScatterOp.apply(x[:3])


def test_mp_scale_divides_only_in_forward():
    x = paddle.to_tensor([8.0], stop_gradient=False)
    y = sp.MPScale.apply(x, 4)
    y.backward()
    assert (y.item(), x.grad.item()) == (2, 1)


STOCK_NAMES = [
    name for name, value in vars(stock).items() if getattr(value, "__module__", "") == stock.__name__ and name[0] != "_"
]


@pytest.mark.parametrize("name", STOCK_NAMES)
def test_every_name_of_paddles_module_keeps_its_signature(name):
    def arguments(module):
        value = getattr(module, name)
        is_op = isinstance(value, type) and issubclass(value, paddle.autograd.PyLayer)
        return [(p.name, p.default) for p in inspect.signature(value.forward if is_op else value).parameters.values()]

    theirs, ours = arguments(stock), arguments(sp)
    assert ours[: len(theirs)] == theirs
    assert all(default is not inspect.Parameter.empty for _, default in ours[len(theirs) :])
