"""A weight's update, in every native build and by Paddle's ops, against its formula in float64."""

import numpy as np
import paddle
import pytest

from paddle_seqpar.kernels import library, updates

from ..pool import cpu_only
from ..reference import as_array, as_tensor

pytestmark = cpu_only("a GPU has only Paddle's op")


@pytest.fixture(params=["portable", *library.instruction_sets()], autouse=True)
def way(request, monkeypatch):
    variable = "PADDLE_SEQPAR_KERNEL" if request.param == "portable" else library.INSTRUCTION_SET_VARIABLE
    monkeypatch.setenv(variable, request.param)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")


@pytest.mark.parametrize("shape", [(1,), (7, 5), (301, 1003)])
def test_adamw_follows_its_formula(shape):
    random, (beta1, beta2), rate, epsilon, decay = np.random.default_rng(0), (0.8, 0.95), 0.01, 1e-3, 0.3
    weight = as_tensor(random.standard_normal(shape), "float32")
    state = {"moment1": paddle.zeros(shape), "moment2": paddle.zeros(shape)}
    state |= {"beta1_pow_acc": paddle.to_tensor([beta1]), "beta2_pow_acc": paddle.to_tensor([beta2])}
    expected, mean, square = as_array(weight), 0, 0
    for step, factor in enumerate((1, 0.01, 3), 1):
        gradient = random.standard_normal(shape)
        updates.adamw_(weight, as_tensor(gradient, "float32"), factor, state, rate, (beta1, beta2), epsilon, decay)
        mean = beta1 * mean + (1 - beta1) * factor * gradient
        square = beta2 * square + (1 - beta2) * (factor * gradient) ** 2
        direction = mean / (1 - beta1**step) / (np.sqrt(square / (1 - beta2**step)) + epsilon)
        expected = expected * (1 - rate * decay) - rate * direction
        for name, found, wanted in [("weight", weight, expected), *zip(state, state.values(), (mean, square))]:
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6, err_msg=name)
    assert state["beta2_pow_acc"].item() == pytest.approx(beta2**4)


@pytest.mark.parametrize("epsilon", [1e-8, 1e-12, 1e-20, 1e-37])
def test_a_tiny_gradient_takes_no_huge_step(epsilon):
    gradient, weight = np.array([0, 1e-18, -1e-15, 1e-12], np.float32), paddle.zeros([4])
    state = {"moment1": paddle.zeros([4]), "moment2": paddle.zeros([4])}
    state |= {"beta1_pow_acc": paddle.to_tensor([0.9]), "beta2_pow_acc": paddle.to_tensor([0.999])}
    updates.adamw_(weight, paddle.to_tensor(gradient), 1, state, 1.0, (0.9, 0.999), epsilon, 0)
    np.testing.assert_allclose(weight, -gradient / (np.abs(gradient) + epsilon), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_master_follows_only_the_weights_that_were_set(dtype):
    master = np.random.default_rng(0).standard_normal(300_007, np.float32)
    weight, expected = as_tensor(master, dtype), master.copy()
    weight[::1001] = expected[::1001] = 7
    weight[-1] = expected[-1] = -9
    kept = paddle.to_tensor(master)
    np.testing.assert_array_equal(updates.following(weight, kept, in_place=False), expected)
    np.testing.assert_array_equal(kept, master)
    np.testing.assert_array_equal(updates.following(weight, kept, in_place=True), expected)
