import numpy as np
import paddle
import pytest

from paddle_seqpar.errors import UsageError
from paddle_seqpar.kernels import library, native
from paddle_seqpar.kernels.native import one_token

from ..pool import cpu_only
from ..reference import as_array, as_tensor

pytestmark = [cpu_only("the native kernel reads host memory"), pytest.mark.skipif(not native.available(), reason="C++")]


def check(rng, rows, lengths, hidden, kv_heads, group, dim, value_dim, dtype="float32", scale=0.3):
    def draw(*shape):
        return as_tensor(rng.standard_normal(shape, np.float32), dtype)

    def exact(x):
        return np.broadcast_to(as_array(x), (rows, *x.shape[1:]))

    q = draw(rows, 1, kv_heads * group, dim)
    parts = [[draw(rows if n else 1, keys, kv_heads, d) for d in (dim, value_dim)] for n, keys in enumerate(lengths)]
    state = one_token.attend(q, parts, hidden, scale)
    k, v = (np.concatenate([exact(x) for x in side], 1)[:, hidden:].repeat(group, 2) for side in zip(*parts))
    scores = np.einsum("rhd,rkhd->rhk", exact(q)[:, 0], k) * scale
    lse = np.logaddexp.reduce(scores, -1, keepdims=True)
    np.testing.assert_allclose(state.lse.numpy(), lse, rtol=2e-6, atol=2e-6)
    out = np.einsum("rhk,rkhd->rhd", np.exp(scores - lse), v)
    np.testing.assert_allclose(state.out.numpy()[:, 0], out, atol=5e-6 * max(1, np.abs(lse).max()))


@pytest.mark.parametrize("instruction_set", native.instruction_sets())
def test_random_caches(monkeypatch, instruction_set):
    monkeypatch.setenv(library.INSTRUCTION_SET_VARIABLE, instruction_set)
    rng = np.random.default_rng(0)
    for dtype in ["float32", "bfloat16", "float16"] * 6:
        rows, kv_heads, group, *dims = rng.integers(1, [4, 4, 7, 70, 70]).tolist()
        lengths = rng.integers(1, 300, rng.integers(1, 4)).tolist()
        check(rng, rows, lengths, int(rng.integers(sum(lengths))), kv_heads, group, *dims, dtype)


@pytest.mark.parametrize("rows", [1, 2])
def test_threads_share_heads_and_rows(monkeypatch, rows):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    check(np.random.default_rng(1), rows, [5000, 3], 0, 5, 1, 64, 64)


def test_huge_scores_do_not_overflow():
    check(np.random.default_rng(2), 1, [300], 0, 2, 2, 16, 16, scale=100.0)


def test_a_key_that_is_not_finite_shows_in_the_result():
    q, k = paddle.ones([1, 1, 1, 4]), np.ones((1, 200, 1, 4), np.float32)
    k[0, 7, 0, 1] = np.nan
    assert np.isnan(one_token.attend(q, [(paddle.to_tensor(k), paddle.ones(k.shape))], 0, 1.0).out.numpy()).all()


def test_keys_of_another_shape_are_refused():
    with pytest.raises(UsageError, match="needs k"):
        one_token.attend(paddle.ones([1, 1, 2, 4]), [(paddle.ones([1, 3, 2, 5]), paddle.ones([1, 3, 2, 4]))], 0, 1.0)
