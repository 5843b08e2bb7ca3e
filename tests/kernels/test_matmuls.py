import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_seqpar import kernels
from paddle_seqpar.compat import onednn as found
from paddle_seqpar.kernels import library, onednn
from paddle_seqpar.kernels.native import products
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


def choose(way, monkeypatch):
    monkeypatch.setattr(onednn, "_SMALLEST_PRODUCT", 1)
    monkeypatch.setattr(products, "is_fastest", lambda _: way not in ("onednn", "numpy"))
    if way == "numpy":
        monkeypatch.setattr(onednn, "available", lambda: False)
        monkeypatch.setattr(onednn, "has_bfloat16", lambda: False)
    elif way != "onednn":
        monkeypatch.setenv(library.INSTRUCTION_SET_VARIABLE, way)


@pytest.mark.parametrize("way", ["onednn", "numpy", *library.instruction_sets()])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_products_of_any_shape_are_summed_in_float32(dtype, way, monkeypatch):
    choose(way, monkeypatch)
    random = np.random.default_rng(0)
    across_blocks = [(301, 403, 1300), (700, 200, 90), (3, 4100, 70), (2, 33, 4200), (4, 900, 2500)]
    for m, k, n in [*random.choice([1, 2, 3, 4, 5, 17, 48, 50, 131], (30, 3)), *across_blocks * 2]:
        monkeypatch.setenv("OMP_NUM_THREADS", random.choice(["1", "3"]))
        flip_a, flip_b, strided, wide = random.random(4) < 0.5
        a, b = (as_tensor(random.standard_normal(shape), dtype) for shape in ((m, k), (k, n)))
        a, expected = a.astype("float32") if wide else a, as_array(a) @ as_array(b)
        a, b = (x if not flip else x.t() if strided else x.t().contiguous() for x, flip in ((a, flip_a), (b, flip_b)))
        assert_close(kernels.product(a, b, bool(flip_a), bool(flip_b)), expected, 1e-5)
        kernels.add_matmul(total := paddle.ones([m, n]), a, b, bool(flip_a), bool(flip_b))
        assert_close(total, expected + 1, 1e-5)


@pytest.mark.parametrize("way", library.instruction_sets())
@pytest.mark.parametrize("rows", [1, 7])
def test_an_infinity_reaches_only_its_own_results(way, rows, monkeypatch):
    choose(way, monkeypatch)
    a, b = np.ones((rows, 21), np.float32), np.ones((21, 19), np.float32)
    b[-1, -1] = np.inf
    for flip in (False, True):
        found = kernels.product(paddle.to_tensor(a), paddle.to_tensor(b.T.copy() if flip else b), False, flip)
        np.testing.assert_array_equal(found, np.tile([21] * 18 + [np.inf], (rows, 1)))


def test_shapes_that_do_not_fit_never_reach_the_library():
    with pytest.raises(ValueError, match="dimension"):
        kernels.product(paddle.ones([3, 4]), paddle.ones([5, 6]))


@pytest.mark.parametrize("way", library.instruction_sets())
def test_every_half_precision_number_is_widened_exactly(way, monkeypatch):
    choose(way, monkeypatch)
    bits = np.arange(2**16 + 3).astype(np.uint16)
    for given, kind in ((bits, ml_dtypes.bfloat16), (bits.view(np.float16), np.float16)):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(kernels.widen(paddle.to_tensor(given)), bits.view(kind).astype(np.float32))


@pytest.mark.parametrize("way", library.instruction_sets())
def test_large_casts_round_to_nearest_and_have_gradients(way, monkeypatch):
    choose(way, monkeypatch)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    values = np.random.default_rng(0).standard_normal((3, 100001), np.float32)
    values[0, :6] = np.nan, np.inf, 1 + 2**-8, 1 + 3 * 2**-8, 1e-39, 3.4e38
    x = paddle.to_tensor(values, stop_gradient=False)
    there_and_back = kernels.widen(kernels.cast(x, paddle.bfloat16))
    np.testing.assert_array_equal(there_and_back, values.astype(ml_dtypes.bfloat16).astype(np.float32))
    there_and_back.backward(paddle.full(x.shape, 1.5))
    assert (x.grad == 1.5).all()
