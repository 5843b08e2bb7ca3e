"""Token-wise ops and matmuls against float64 numpy, with gradients by finite differences."""

import math

import numpy as np
import paddle
import pytest

from paddle_seqpar import kernels
from paddle_seqpar.errors import UsageError
from paddle_seqpar.sequence_parallel.linear_ops import weight_grad

from ..reference import as_array, as_tensor, assert_close

TOLERANCES = {"float64": 1e-6, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


@pytest.fixture(params=TOLERANCES)
def dtype(request):
    return request.param


def draw(dtype, *shapes):
    rng = np.random.default_rng(len(shapes))
    return [as_tensor(rng.normal(size=shape), dtype) for shape in shapes]


def assert_rounded(got, want, dtype):
    assert_close(got, want, TOLERANCES[dtype])
    np.testing.assert_allclose(as_array(got), want, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def check_with_gradients(op, formula, inputs, dtype, frozen=()):
    for index, x in enumerate(inputs):
        x.stop_gradient = index in frozen
    arrays = [as_array(x) for x in inputs]
    out = op(*inputs)
    assert out.dtype == inputs[0].dtype
    assert_rounded(out, formula(*arrays), dtype)
    dout = as_tensor(np.random.default_rng(9).normal(size=out.shape), dtype)
    out.backward(dout)
    for x, array in zip(inputs, arrays):
        np.testing.assert_array_equal(as_array(x), array)
        if x.stop_gradient:
            assert x.grad is None
        else:
            assert x.grad.dtype == x.dtype
            assert_rounded(x.grad, finite_differences(formula, arrays, array, as_array(dout)), dtype)


def finite_differences(formula, arrays, varied, dout, step=1e-6):
    gradient = np.zeros_like(varied)
    for place in np.ndindex(varied.shape):
        nudge = np.zeros_like(varied)
        nudge[place] = step
        above, below = (formula(*(a + sign * nudge if a is varied else a for a in arrays)) for sign in (1, -1))
        gradient[place] = ((above - below) * dout).sum() / (2 * step)
    return gradient


def rms_formula(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-3) * weight


@pytest.mark.parametrize("frozen", [(), (0,), (1,)])
@pytest.mark.parametrize("float32_weights", [False, True])
def test_norms(dtype, frozen, float32_weights):
    weight_dtype = "float32" if float32_weights and dtype != "float64" else dtype
    check_with_gradients(
        lambda x, weight: kernels.rms_norm(x, weight, 1e-3),
        rms_formula,
        draw(dtype, (2, 3, 8)) + draw(weight_dtype, 8),
        dtype,
        frozen,
    )
    check_with_gradients(
        lambda x, weight, bias: kernels.layer_norm(x, weight, bias, 1e-3),
        lambda x, weight, bias: rms_formula(x - x.mean(-1, keepdims=True), weight) + bias,
        draw(dtype, (2, 3, 8)) + draw(weight_dtype, 8, 8),
        dtype,
        frozen,
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(dtype, name):
    formula = ACTIVATIONS[name]
    check_with_gradients(lambda x: kernels.activate(x, name), formula, draw(dtype, (3, 7)), dtype)
    for frozen in [(), (0,), (1,)]:
        inputs = draw(dtype, (3, 7), (3, 7))
        check_with_gradients(lambda g, u: kernels.gated(g, u, name), lambda g, u: formula(g) * u, inputs, dtype, frozen)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_far_from_zero(name, monkeypatch):
    monkeypatch.setenv("PADDLE_SEQPAR_KERNEL", "portable")
    for op in (lambda x: kernels.activate(x, name), lambda x: kernels.gated(x, paddle.ones([2]), name)):
        x = paddle.to_tensor([-200.0, 200.0], stop_gradient=False)
        op(x).sum().backward()
        assert_rounded(x.grad, [0, 1], "float32")


def test_an_unknown_activation_lists_the_known_ones():
    with pytest.raises(UsageError, match=r"'mish'.*gelu_tanh"):
        kernels.activate(paddle.ones([2]), "mish")


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("angle_rows", "pairs"), [(1, 4), (2, 4), (2, 3)])
def test_rotate(dtype, interleaved, angle_rows, pairs):
    angles = np.random.default_rng(0).uniform(0, 7, (angle_rows, 3, pairs))
    cos, sin = as_tensor(np.cos(angles), "float32"), as_tensor(np.sin(angles), "float32")
    real = 2 * np.arange(pairs) if interleaved else np.arange(pairs)
    imaginary = real + (1 if interleaved else pairs)

    def formula(x):
        turned = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles[:, :, None])
        out = x.copy()
        out[..., real], out[..., imaginary] = turned.real, turned.imag
        return out

    check_with_gradients(lambda x: kernels.rotate(x, cos, sin, interleaved), formula, draw(dtype, (2, 3, 2, 8)), dtype)


@pytest.mark.parametrize("mixed", [False, True])
def test_matmuls(dtype, mixed):
    x, dy = draw(dtype, (2, 3, 4), (2, 3, 5))
    weight, bias = draw("float32" if mixed else dtype, (4, 5), 5)
    results = [
        (kernels.matmul(dy, weight, transpose_b=True), as_array(dy) @ as_array(weight).T),
        (kernels.matmul(x[0], dy[0], transpose_a=True), as_array(x)[0].T @ as_array(dy)[0]),
        (kernels.linear(x, weight), as_array(x) @ as_array(weight)),
        (kernels.linear(x, weight, bias), as_array(x) @ as_array(weight) + as_array(bias)),
        (kernels.linear(x, weight, bias, fused=True), as_array(x) @ as_array(weight) + as_array(bias)),
    ]
    for got, want in results:
        assert got.dtype == x.dtype
        assert_rounded(got, want, dtype)


def test_weight_grad_adds_into_main_grad_without_rounding(dtype):
    x, dy, weight = draw(dtype, (2, 3, 4), (2, 3, 5), (4, 5))
    want = np.einsum("bsi,bso->io", as_array(x), as_array(dy))
    plain = weight_grad(x, dy, weight)
    assert plain.dtype == weight.dtype
    assert_rounded(plain, want, dtype)
    weight.main_grad = None
    for _ in range(2):
        assert weight_grad(x, dy, weight) is None
    assert_rounded(weight.main_grad, 2 * want, "float32")


@pytest.mark.parametrize("valid_columns", [7, 5])
def test_cross_entropy_passes(dtype, valid_columns):
    values = np.random.default_rng(0).normal(size=(4, 7)) + np.array([[0], [100], [-100], [0]])
    values[:, valid_columns:] = 1000
    logits = as_tensor(values, dtype)
    valid = as_array(logits)[:, :valid_columns]
    want_lse = np.logaddexp.reduce(valid, axis=-1)
    lse = kernels.row_logsumexp(logits, valid_columns)
    assert_rounded(lse, want_lse, "float32")
    labels, weights = np.array([4, -100, 0, 7]), np.array([0.5, 2, -1, 3])
    want = np.pad(np.exp(valid - want_lse[:, None]), [(0, 0), (0, 7 - valid_columns)])
    want -= labels[:, None] == np.arange(7)
    grad = kernels.softmax_grad(logits, valid_columns, lse, paddle.to_tensor(labels), as_tensor(weights, "float32"))
    assert grad.dtype == logits.dtype
    assert_rounded(grad, want * weights[:, None], dtype)


def test_logits_with_no_valid_column_add_nothing():
    logits, ones = paddle.ones([2, 3]), paddle.ones([2])
    assert np.isneginf(as_array(kernels.row_logsumexp(logits, 0))).all()
    assert not as_array(kernels.softmax_grad(logits, 0, ones, paddle.full([2], -5, "int64"), ones)).any()


def test_the_default_generator_replays_draws():
    state = kernels.default_generator().get_state()
    first = paddle.rand([4]).numpy()
    kernels.default_generator().set_state(state)
    np.testing.assert_array_equal(paddle.rand([4]).numpy(), first)


def test_without_amp_suspends_a_callers_auto_cast(monkeypatch):
    amp, levels = paddle.base.core._get_amp_attrs(), paddle.base.core.AmpLevel
    monkeypatch.setattr(amp, "_amp_level", levels.O1)  # on a CPU, auto_cast itself leaves it off
    with kernels.without_amp():
        assert amp._amp_level == levels.O0
    assert amp._amp_level == levels.O1
