"""Every way to multiply groups on a CPU, at sizes that leave ragged tiles and cross each block."""

import numpy as np
import paddle
import pytest

from paddle_seqpar.kernels import grouped, library


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(1, 1, 1), (37, 261, 19), (1100, 7, 275), (300, 130, 70), (5, 40, 9)]
)
@pytest.mark.parametrize("way", ["native", "by group", "portable"])
def test_products_match_their_formulas(way, tokens, inputs, outputs, monkeypatch):
    if way == "native" and not library.available():
        pytest.skip("the native kernel is not built")
    monkeypatch.setattr(grouped.native, "is_fastest_by_expert", lambda: way == "native")
    monkeypatch.setenv("PADDLE_SEQPAR_KERNEL", "portable" if way == "portable" else "")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    random = np.random.default_rng(tokens)
    choices = np.stack([random.choice([0, 3], tokens), np.full(tokens, 2)], 1)  # expert 1 is idle
    routes, stack = grouped.Routes(choices, 4), random.normal(size=(4, inputs, outputs))
    experts, of_row = np.sort(choices.ravel()), np.argsort(choices.ravel(), kind="stable") // 2

    def tensor(array):
        return paddle.to_tensor(np.ascontiguousarray(array, np.float32))

    for spreads, collects in [(True, False), (False, True)]:
        x = random.normal(size=(tokens * (2 - spreads), inputs))
        dy = random.normal(size=(tokens * (2 - collects), outputs))
        rows, drows = x[of_row] if spreads else x, dy[of_row] if collects else dy
        products = np.concatenate([rows[experts == e] @ stack[e] for e in range(4)])
        expected = np.zeros_like(dy)
        np.add.at(expected, of_row if collects else np.arange(2 * tokens), products)
        for transposed, matrices in enumerate((stack, stack.transpose(0, 2, 1))):
            found = grouped.grouped_product(tensor(x), tensor(matrices), routes, spreads, collects, bool(transposed))
            np.testing.assert_allclose(found.numpy(), expected, atol=2e-4)
        grouped.add_grouped_outer(total := tensor(stack), tensor(x), tensor(dy), routes, spreads, collects)
        outer = [rows[experts == e].T @ drows[experts == e] for e in range(4)]
        np.testing.assert_allclose(total.numpy(), stack + outer, atol=1e-3)
