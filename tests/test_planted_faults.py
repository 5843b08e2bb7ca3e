"""The suite's own checks: each passes on the real code, and fails once a fault is planted in the attention kernel."""

from dataclasses import replace

import numpy as np
import paddle
import pytest

from paddle_seqpar.kernels.portable import PortableKernel

from .context_parallel.cases import Case, check_attention
from .kernels.cases import Problem, check_kernel
from .models.test_decoder import LLAMA, build, check_against_plain
from .ranks import on_ranks
from .reference import assert_close

FORWARD, BACKWARD = PortableKernel.forward, PortableKernel.backward


def scaled(name, factor):
    """Each block adds `factor` times its true share to the gradient `name`."""

    def backward(self, q, kv, block, state, dout, grads):
        share = replace(grads, **{name: paddle.zeros_like(getattr(grads, name))})
        BACKWARD(self, q, kv, block, state, dout, share)
        setattr(share, name, getattr(grads, name) + factor * getattr(share, name))
        vars(grads).update(vars(share))

    return {"backward": backward}


def skipping(method):
    """The second chunk's queries miss the first chunk's keys."""

    def run(self, q, kv, block, *rest):
        if not block.keys.start == 0 < block.queries.start < 2 * block.queries.size:
            method(self, q, kv, block, *rest)

    return run


FAULTS = {
    "dq is zero": scaled("dq", 0.0),
    "dk is off by 10%": scaled("dk", 1.1),
    "backward drops a chunk pair": {"backward": skipping(BACKWARD)},
    "both passes drop a chunk pair": {"forward": skipping(FORWARD), "backward": skipping(BACKWARD)},
}
# Small scores make dq and dk far smaller than bfloat16's tolerance, so only a relative comparison sees them.
CHECKS = {
    "kernel": lambda: check_kernel(PortableKernel(), Problem(dtype="bfloat16", scale=1e-3)),
    "attention": lambda: check_attention(Case(length=32, dtype="bfloat16", scale=1e-3, kernel="portable")),
    "model": lambda: check_against_plain(
        build(model=LLAMA | {"initializer_range": 0.02, "num_hidden_layers": 1}, bf16=True, kernel="portable"), 5e-2
    ),
}


@pytest.mark.parametrize("name", CHECKS)
@on_ranks()
def test_a_check_fails_on_each_planted_fault(name):
    CHECKS[name]()
    missed = []
    for fault, methods in FAULTS.items():
        with pytest.MonkeyPatch.context() as patch:
            for method, faulty in methods.items():
                patch.setattr(PortableKernel, method, faulty)
            try:
                CHECKS[name]()
                missed.append(fault)
            except AssertionError as error:
                assert "Not equal to tolerance" in str(error), fault
    assert missed == []


@pytest.mark.parametrize(
    ("actual", "expected", "if_zero"),
    [
        ([0, 0], [1e-12, -2e-12], 0),
        ([0, 0], [1e-5, -2e-5], 1),  # small, but not zero
        ([1e-30, 0], [0, 0], 0),
        ([0.1, 0], [0, 0], 1),
        ([1, np.nan], [1, np.nan], 0),
        ([2, -np.inf], [1, -np.inf], 0),
        ([1, 1], 1, 0),
    ],
)
def test_no_size_or_shape_of_a_reference_hides_an_error(actual, expected, if_zero):
    with pytest.raises(AssertionError):
        assert_close(actual, expected, 6e-2, if_zero=if_zero)
