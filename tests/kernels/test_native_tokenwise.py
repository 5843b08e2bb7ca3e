"""The CPU's fast paths, in every build and switched off, against Paddle's own ops in float64."""

import numpy as np
import paddle
import pytest

from paddle_seqpar import kernels
from paddle_seqpar.errors import UsageError
from paddle_seqpar.kernels import library, native
from paddle_seqpar.kernels.native import tokenwise

from ..pool import cpu_only
from ..reference import as_array, as_tensor, assert_close, largest

pytestmark = cpu_only("a GPU takes none of these paths")
SIZES = [(1, 1), (3, 7), (70, 33), (300, 1030)]  # the last is enough for two threads
needs_library = pytest.mark.skipif(not native.available(), reason="the native kernel is not built")


@pytest.fixture(params=[*native.instruction_sets(), "portable"])
def build(request, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("PADDLE_SEQPAR_KERNEL", "portable" if request.param == "portable" else "auto")
    monkeypatch.setenv("PADDLE_SEQPAR_ISA", request.param)
    if tokenwise.takes(paddle.ones([1])) != (request.param != "portable"):
        pytest.fail(f"the fast paths ignore the choice of {request.param}")


def compare_with_float64(op, *arrays):
    """float64 never takes a fast path, and test_tokenwise.py checks it against formulas."""
    results = {}
    for dtype in ("float32", "float64"):
        inputs = [as_tensor(np.float32(array), dtype) for array in arrays]
        for x in inputs:
            x.stop_gradient = False
        out = op(*inputs)
        out.backward(as_tensor(np.random.default_rng(1).normal(size=out.shape), dtype))
        results[dtype] = [as_array(out), *(as_array(x.grad) for x in inputs)]
    for got, want in zip(*results.values()):
        size = largest(want) or 1  # a layer norm over one column has no gradient: terms of size 1 cancel
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=5e-6 * size)


@pytest.mark.parametrize(("rows", "columns"), SIZES)
def test_norms(build, rows, columns):
    rng = np.random.default_rng(0)
    x, weight, bias = rng.normal(1, size=(rows, columns)), rng.normal(size=columns), rng.normal(size=columns)
    compare_with_float64(lambda x, weight: kernels.rms_norm(x, weight, 0.01), x, weight)
    compare_with_float64(lambda x, weight, bias: kernels.layer_norm(x, weight, bias, 0.01), x, weight, bias)
    compare_with_float64(lambda x, weight: kernels.layer_norm(x, weight, None, 0.01), x, weight)


@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations(build, name):
    rng = np.random.default_rng(0)
    for x in [*(rng.normal(0, 2, size) for size in SIZES), np.array([-80, -20, 0, 20, 200, 1e4])]:
        compare_with_float64(lambda x: kernels.activate(x, name), x)
        compare_with_float64(lambda gate, up: kernels.gated(gate, up, name), x, rng.normal(size=x.shape))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("angle_rows", "pairs", "dim"), [(1, 1, 3), (2, 19, 38), (1, 32, 80)])
def test_rotate(build, interleaved, angle_rows, pairs, dim):
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 7, (angle_rows, 70, pairs))
    cos, sin = as_tensor(np.cos(angles)), as_tensor(np.sin(angles))
    x = rng.normal(size=(2, 70, 5, dim))
    compare_with_float64(lambda x: kernels.rotate(x[:, :, 1:4], cos, sin, interleaved), x)


@pytest.mark.parametrize(("rows", "columns"), SIZES)
def test_cross_entropy_passes(build, rows, columns):
    rng = np.random.default_rng(0)
    values, valid = np.float32(rng.normal(-50, 3, (rows, columns))), max(1, columns - 2)
    values[:, 1::5], values[:, valid:] = -np.inf, np.nan
    labels, weights = rng.integers(-3, columns + 3, rows), rng.normal(size=rows)
    want_lse = np.logaddexp.reduce(np.float64(values[:, :valid]), axis=-1)
    want = np.nan_to_num(np.exp(values - want_lse[:, None])) - (labels[:, None] == np.arange(columns))
    lse = kernels.row_logsumexp(as_tensor(values), valid)
    grad = kernels.softmax_grad(as_tensor(values), valid, lse, paddle.to_tensor(labels), as_tensor(weights))
    np.testing.assert_allclose(as_array(lse), want_lse, rtol=1e-6)
    assert_close(grad, want * weights[:, None], 1e-5)


@needs_library
def test_a_large_vocabulary_keeps_its_small_terms():
    values = np.random.default_rng(0).normal(0, 3, (2, 250_000)).astype(np.float32)
    want = np.logaddexp.reduce(np.float64(values), axis=-1)
    np.testing.assert_allclose(as_array(tokenwise.row_logsumexp(as_tensor(values), 250_000)), want, rtol=2e-7)


@needs_library
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations_are_flat_far_from_zero(name):
    x = as_tensor([-6e4, -200, 200, 6e4])
    np.testing.assert_array_equal(as_array(tokenwise.activate(x, None, name)), [0, 0, 200, 6e4])
    np.testing.assert_array_equal(as_array(tokenwise.activate_grad(x, None, paddle.ones([4]), name)[0]), [0, 0, 1, 1])


def test_an_overflow_reaches_the_loss(build):
    logits = as_tensor([[0, np.nan, 1], [0, np.inf, 1]])
    assert not np.isfinite(as_array(kernels.row_logsumexp(logits, 3))).any()


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_matmul_of_views(build, transpose_a, transpose_b):
    whole = as_tensor(np.random.default_rng(0).normal(size=(80, 90)))
    for a, b in [(whole[3:43, 5:45], whole[::2, 1:81:2]), (whole[:40, :40].T, whole[40:, 50:])]:
        got = kernels.matmul(a, b, transpose_a, transpose_b)
        left, right = as_array(a), as_array(b)
        want = (left.T if transpose_a else left) @ (right.T if transpose_b else right)
        np.testing.assert_allclose(as_array(got), want, atol=2e-5)


@needs_library
def test_mismatched_shapes_are_refused_before_memory_is_touched():
    x = paddle.ones([1, 4, 2, 8])
    with pytest.raises(UsageError, match=r"needs weight .* \[8\], got .* \[7\]"):
        tokenwise.norm(x, paddle.ones([7]), None, 1e-5, False)
    with pytest.raises(UsageError, match=r"needs cos .* \[1, 4, 4\], got .* \[1, 4, 5\]"):
        tokenwise.rotate(x, paddle.ones([1, 4, 5]), paddle.ones([1, 4, 5]), False)
    with pytest.raises(UsageError, match="needs up"):
        tokenwise.activate(x, x[:, :3], "silu")


def test_without_the_library_the_ops_still_run(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "path_of", lambda name: tmp_path / name)
    for cached in ("_open", "_chosen"):
        monkeypatch.setattr(library, cached, getattr(library, cached).__wrapped__)
    assert native.instruction_sets() == []
    compare_with_float64(lambda gate, up: kernels.gated(gate, up, "silu"), np.arange(3), np.ones(3))
    with pytest.raises(UsageError, match="not built; install a C"):
        native.NativeKernel()
