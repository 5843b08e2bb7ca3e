"""The reference's hand-written gradients agree with finite differences of its output."""

import numpy as np

from . import reference


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    inputs = {
        "q": rng.normal(size=(2, 5, 4, 3)),
        "k": rng.normal(size=(2, 6, 2, 3)),
        "v": rng.normal(size=(2, 6, 2, 3)),
        "bias": rng.normal(size=(4, 10)),
    }
    options = {
        "window": 3,
        "document_ids": [[0, 0, 0, 1, -1]] * 2,
        "kv_document_ids": [[0, 0, 1, 1, 1, -1]] * 2,
        "keep": reference.dropout_keep(2**40 + 5, 0.3, 2, 4, 5, 6),
        "dropout": 0.3,
    }
    dout = rng.normal(size=inputs["q"].shape)
    result = reference.attention(**inputs, dout=dout, **options)
    for name, x in inputs.items():
        step = 1e-6 * rng.normal(size=x.shape)
        above, below = (reference.attention(**{**inputs, name: y}, **options).out for y in (x + step, x - step))
        np.testing.assert_allclose((getattr(result, f"d{name}") * step).sum(), ((above - below) * dout).sum() / 2, 1e-6)


def test_dropout_keeps_its_share_independently_along_every_axis():
    keep = reference.dropout_keep(12345, 0.3, 4, 4, 64, 64)
    assert abs(keep.mean() - 0.7) < 0.01
    for axis in range(4):
        assert abs((keep & np.roll(keep, 1, axis)).mean() - 0.49) < 0.01
