import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_seqpar import kernels
from paddle_seqpar.compat import onednn as found
from paddle_seqpar.kernels import onednn
from tests.reference import as_array, as_tensor, assert_close

pytestmark = pytest.mark.skipif(kernels.device_kind() != "cpu", reason="about a CPU")


@pytest.mark.skipif(not paddle.base.core.is_compiled_with_mkldnn(), reason="this build has no oneDNN")
def test_paddle_still_ships_the_library_and_its_threads_can_be_limited():
    runtime = found._openmp()
    runtime.omp_set_num_threads(3)
    with found.single_threaded():
        assert runtime.omp_get_max_threads() == 1
    assert runtime.omp_get_max_threads() == 3
    runtime.omp_set_num_threads(1)
    assert onednn.available()


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("library", [True, False], ids=["onednn", "numpy"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_products_of_any_shape_are_summed_in_float32(dtype, library, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr(onednn, "_SMALLEST_PRODUCT", 1)
    if not library:
        monkeypatch.setattr(onednn, "available", lambda: False)
        monkeypatch.setattr(onednn, "has_bfloat16", lambda: False)
    random = np.random.default_rng(0)
    for _ in range(20):
        (m, k, n), (flip_a, flip_b, strided) = random.choice([1, 2, 17, 50, 131], 3), random.random(3) < 0.5
        a, b = (as_tensor(random.standard_normal(shape), dtype) for shape in ((m, k), (k, n)))
        expected = as_array(a) @ as_array(b)
        a, b = (x if not flip else x.t() if strided else x.t().contiguous() for x, flip in ((a, flip_a), (b, flip_b)))
        assert_close(kernels.product(a, b, bool(flip_a), bool(flip_b)), expected, 1e-5)
        kernels.add_matmul(total := paddle.ones([m, n]), a, b, bool(flip_a), bool(flip_b))
        assert_close(total, expected + 1, 1e-5)


def test_shapes_that_do_not_fit_never_reach_the_library():
    with pytest.raises(ValueError, match="dimension"):
        kernels.product(paddle.ones([3, 4]), paddle.ones([5, 6]))


@pytest.mark.parametrize("threads", ["1", "3"])
def test_large_casts_round_to_nearest_and_have_gradients(threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr(onednn, "_SMALLEST_CAST", 1)
    values = np.random.default_rng(0).standard_normal((3, 30001), np.float32)
    values[0, :3] = np.nan, np.inf, 1 + 2**-8
    x = paddle.to_tensor(values, stop_gradient=False)
    there_and_back = kernels.widen(kernels.cast(x, paddle.bfloat16))
    np.testing.assert_array_equal(there_and_back, values.astype(ml_dtypes.bfloat16).astype(np.float32))
    there_and_back.backward(paddle.full(x.shape, 1.5))
    assert (x.grad == 1.5).all()
