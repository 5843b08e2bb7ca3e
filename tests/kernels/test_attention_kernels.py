"""Every kernel that runs on this device, against the dense reference."""

import numpy as np
import paddle
import pytest

from paddle_seqpar import kernels
from paddle_seqpar.kernels.portable import PortableKernel

from .cases import TOLERANCES, Problem, Run, check_kernel, draw_problem


def kernel_for(name, problem):
    if name == "portable":
        return PortableKernel(tile_size=(7, 16, None)[problem.seed % 3])
    work = {"dtype": getattr(paddle, problem.dtype), "head_dim": problem.dim, "bias": problem.bias}
    if obstacle := kernels.kernel_obstacle(name, **work):
        pytest.skip(obstacle)
    return kernels.attention_kernel(**work, dropout=bool(problem.dropout), name=name)


@pytest.fixture(params=["portable", "cuda" if kernels.device_kind() == "cuda" else "native"])
def name(request):
    return request.param


@pytest.mark.parametrize("seed", range(40))
def test_drawn_problems(name, seed):
    # Flash attention has half precision only, no bias, and its own dropout draws.
    fixed = {"bias": False, "dropout": 0.0} if name == "cuda" else {}
    dtypes = {"portable": [*TOLERANCES, "float32"], "native": ["float32", "float32", "float16", "bfloat16"]}
    choices = dtypes.get(name, ["float16", "bfloat16"])
    problem = draw_problem(seed, dtype=choices[seed % len(choices)], **fixed)
    check_kernel(kernel_for(name, problem), problem)


def test_log_sum_exps_far_apart(name):
    problem = Problem(dtype="float16" if name == "cuda" else "float32", causal=False, key_gain=80)
    run = Run(problem)
    assert run.expected().lse.max() > 150
    check_kernel(kernel_for(name, problem), problem, 10 * TOLERANCES[problem.dtype])


def test_portable_skips_masked_tiles_and_never_holds_a_whole_block(monkeypatch):
    products, matmul = [], paddle.matmul
    monkeypatch.setattr(paddle, "matmul", lambda *a, **k: products.append(matmul(*a, **k)) or products[-1])
    cuts = (0, 64)
    check_kernel(PortableKernel(tile_size=8), Problem(query_cuts=cuts, key_cuts=cuts, window=8, dim=4))
    tiles = 1 + 7 * 2  # of 64
    assert len(products) == tiles * (2 + 5)
    assert max(np.prod(x.shape) for x in products) == 2 * 4 * 8 * 8
