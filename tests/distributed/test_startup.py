import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer, get_rng_state_tracker

import paddle_seqpar as sp
from paddle_seqpar import distributed
from tests.pool import GPUS
from tests.ranks import launch, on_ranks, run_on_fresh_ranks, run_on_ranks


def draws(seed, layout):
    sp.init_fleet(**layout, seed=seed)
    found = {"replica": distributed.Mesh.current().replica, "default": paddle.rand([1]).item()}
    for name in ("global_seed", "local_seed", "model_parallel_rng"):
        with get_rng_state_tracker().rng_state(name):
            found[name] = paddle.rand([1]).item()
    return found


@pytest.mark.parametrize(("dp", "layout"), [(2, {"sep": 2}), (1, {"mp": 2, "sep": 2})], ids=str)
def test_generators_are_shared_within_a_replica_and_local_ones_are_not(dp, layout):
    ranks = run_on_ranks(draws, 7, layout, dp=dp, **layout)
    assert [rank["replica"] for rank in ranks] == [(index * dp // 4, dp) for index in range(4)]
    for name in ("default", "global_seed"):
        assert len({rank[name] for rank in ranks}) == len({(rank["replica"], rank[name]) for rank in ranks}) == dp
    assert len({rank[name] for rank in ranks for name in ("local_seed", "model_parallel_rng")}) == 8
    assert ranks[0]["default"] == draws(7, {})["default"] != draws(8, {})["default"]


@on_ranks(mp=2, sep=2)
def test_groups_follow_the_mesh():
    rank = dist.get_rank()
    assert distributed.mp_group().ranks == [rank // 2 * 2, rank // 2 * 2 + 1]
    assert distributed.sep_group().ranks == [rank % 2, rank % 2 + 2]
    assert distributed.world_group().ranks == [0, 1, 2, 3]
    mesh = distributed.Mesh.current()
    for group in (mesh.dp, mesh.pp, mesh.sharding, distributed.solo_group()):
        assert (group.rank, group.nranks, group.ranks) == (0, 1, [rank])
    with pytest.raises(sp.UsageError, match="already runs with mp=2 x sep=2, and cannot change to sep=4"):
        sp.init_fleet(sep=4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mp": 2, "sep": 3}, "mp=2 x sep=3 needs a multiple of 6 ranks, but this job has 1"),
        ({"sep": 0}, "sep is 0"),
        ({"pp": "2"}, "pp is '2'"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"timeout": 0}, "timeout is 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(sp.UsageError, match=message):
        sp.init_fleet(**arguments)


def start_with_other_degrees():
    with pytest.raises(sp.UsageError, match="sep is 1 on rank 0 but 2 on rank 1"):
        sp.init_fleet(sep=dist.get_rank() + 1)


def test_ranks_that_ask_for_different_layouts_all_stop():
    run_on_fresh_ranks(2, start_with_other_degrees)


def start_without_split_norm_comm():
    sp.prepare_fleet()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "sep_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
    with pytest.raises(sp.UsageError, match='"split_norm_comm": True'):
        sp.ColumnSequenceParallelLinear(2, 2)
    # The fault itself: a gradient of norm 2 over the two mp ranks should be clipped to half.
    weight = paddle.nn.Linear(2, 1, paddle.nn.initializer.Constant(0.0), bias_attr=False).weight
    weight.is_distributed = True
    optimizer = paddle.optimizer.SGD(1.0, [weight], grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0))
    (weight.sum() / 2).backward()
    fleet.distributed_optimizer(optimizer).step()
    return weight[0, 0].item()


def test_a_users_fleet_that_would_clip_wrongly_is_refused():
    assert run_on_fresh_ranks(4, start_without_split_norm_comm) == pytest.approx([-0.5 / 2**0.5] * 4, abs=1e-5)


def pipeline_step(stages):
    strategy = fleet.DistributedStrategy()
    strategy.pipeline_configs = {"accumulate_steps": 4, "micro_batch_size": 1}
    mesh = sp.init_fleet(pp=stages, strategy=strategy)
    rng = np.random.default_rng(0)
    layers = [paddle.nn.Linear(3, 3, paddle.nn.initializer.Assign(rng.normal(size=[3, 3]))) for _ in range(4)]
    x, y = paddle.to_tensor(rng.normal(size=[2, 4, 3]), "float32")
    model = PipelineLayer(layers, topology=mesh.topology(), loss_fn=paddle.nn.MSELoss())
    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.01, model.parameters()))
    model = fleet.distributed_model(model)
    return [model.train_batch([x, y], optimizer).item() for _ in range(3)]


def test_a_pipeline_of_four_matches_one_process():
    (expected,) = run_on_fresh_ranks(1, pipeline_step, 1)
    np.testing.assert_allclose(run_on_fresh_ranks(4, pipeline_step, 4), [expected] * 4, rtol=1e-5)


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_script_starts_quietly_and_trains(ranks):
    script = """
import sys, paddle, paddle_seqpar as sp
from paddle.distributed import fleet
print("imported", file=sys.stderr)
sp.init_fleet(sep=paddle.distributed.get_world_size())
layer = paddle.nn.Linear(1, 1)
model, optimizer = fleet.distributed_model(layer), paddle.optimizer.SGD(1.0, layer.parameters())
model(paddle.ones([1])).backward()
fleet.distributed_optimizer(optimizer).step()
print(layer.bias.item())
"""
    for finished in launch(["-c", script], ranks, env={"GLOG_minloglevel": "0"}):
        assert finished.stdout == f"-{ranks}.0\n", finished.stderr
        assert GPUS or finished.stderr.endswith("imported\n")  # Paddle announces a GPU when it first uses it
