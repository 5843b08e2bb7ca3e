"""The token-wise checks again, through the fused ops of a pretended GPU."""

import paddle
import pytest

from paddle_seqpar import kernels

from ..doubles import gpu as doubles_gpu
from ..doubles import pretend_gpu
from ..doubles.pretend import FUSED_OPS
from . import test_tokenwise as checks


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request):
    return request.param


@pytest.mark.parametrize(("frozen", "float32_weights"), [((), False), ((0,), False), ((1,), True)])
def test_norms(dtype, frozen, float32_weights):
    with pretend_gpu() as gpu:
        checks.test_norms(dtype, frozen, float32_weights)
    assert gpu.count("fused_rms_norm_ext") == gpu.count("fused_rms_norm_ext_grad") == 1


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("angle_rows", "pairs", "fused_calls"), [(1, 4, 2), (2, 4, 2), (2, 3, 0)])
def test_rotate(dtype, interleaved, angle_rows, pairs, fused_calls):
    with pretend_gpu() as gpu:
        checks.test_rotate(dtype, interleaved, angle_rows, pairs)
    assert gpu.count("fused_rotary_position_embedding") == fused_calls


@pytest.mark.parametrize("mixed", [False, True])
def test_matmuls(dtype, mixed):
    with pretend_gpu() as gpu:
        assert kernels.fused_linear_supported()
        checks.test_matmuls(dtype, mixed)
        checks.test_weight_grad_adds_into_main_grad_without_rounding(dtype)
    assert gpu.count("fused_gemm_epilogue") == (dtype == "float32" or not mixed)
    assert gpu.count("fused_linear_param_grad_add") == (0 if dtype == "float32" else 2)


def test_activations_and_cross_entropy(dtype):
    with pretend_gpu():
        for name in ("silu", "gelu"):
            checks.test_activations(dtype, name)
        checks.test_cross_entropy_passes(dtype, 5)


def test_cross_entropy_makes_no_host_synchronisation():
    logits, labels = paddle.ones([4, 7], "bfloat16"), paddle.arange(4)
    with pretend_gpu() as gpu:
        kernels.softmax_grad(logits, 5, kernels.row_logsumexp(logits, 5), labels, paddle.ones([4]))
    assert gpu.names() == []


def test_a_build_without_the_fused_ops_computes_the_same():
    with pretend_gpu(without=FUSED_OPS):
        assert not kernels.fused_linear_supported()
        checks.test_norms("bfloat16", (), False)
        checks.test_rotate("bfloat16", False, 2, 4)
        checks.test_matmuls("bfloat16", False)


def test_tensors_too_large_for_32_bit_indices_take_plain_ops(monkeypatch):
    for module in (doubles_gpu, kernels.norms, kernels.rotation):
        monkeypatch.setattr(module, "MOST_INDEXED", 32)
    with pretend_gpu() as gpu:
        for tokens in (4, 5):
            x, angles = paddle.ones([1, tokens, 1, 8]), paddle.zeros([1, tokens, 4])
            out = kernels.rotate(kernels.rms_norm(x * 3, paddle.ones([8]), 0.0), angles.cos(), angles.sin(), False)
            assert paddle.allclose(out, x)
    assert gpu.count("fused_rms_norm_ext") == gpu.count("fused_rotary_position_embedding") == 1
