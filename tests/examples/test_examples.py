"""Each converted example against its one-process original, and the docs against both."""

import contextlib
import difflib
import io
import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest

import paddle_seqpar as sp
from tests.ranks import run_on_fresh_ranks, run_on_ranks

DOCS = Path(__file__).parents[2] / "docs"


def train(script, *arguments):
    """The printed losses, and each parameter with the axis along which mp splits it."""
    main = runpy.run_path(str(DOCS / "examples" / script))["main"]
    with contextlib.redirect_stdout(io.StringIO()) as printed, warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(layout|shard|label)", category=UserWarning)
        model = main(list(arguments))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed.getvalue())]
    return losses, [(p.numpy(), p.split_axis if p.is_distributed else None) for p in model.parameters()]


def assert_same_training(ranks, original, mp=1):
    losses, weights = original
    assert len(losses) == 3
    for rank, (our_losses, ours) in enumerate(ranks):
        np.testing.assert_allclose(our_losses, losses, atol=2e-5, rtol=0)
        for (part, axis), (whole, _) in zip(ours, weights, strict=True):
            expected = whole if axis is None else np.split(whole, mp, axis)[rank % mp]
            np.testing.assert_allclose(part, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("limit", [pytest.param("0.5", marks=pytest.mark.slow), "1e9"])
def test_the_llama_matches_at_mp_2_and_sep_2_under_its_own_fleet(limit):
    # Clipping would hide a gradient that is too large by a factor, so one run goes without.
    originals = {each: train("llama.py", "--max_grad_norm", each) for each in ("0.5", "1e9")}
    assert abs(originals["0.5"][0][-1] - originals["1e9"][0][-1]) > 1e-2
    ranks = run_on_fresh_ranks(4, train, "llama_seqpar.py", "--mp", "2", "--max_grad_norm", limit)
    assert_same_training(ranks, originals[limit], mp=2)


def test_the_converted_llama_still_runs_in_one_process():
    assert_same_training([train("llama_seqpar.py")], train("llama.py"))


@pytest.mark.parametrize("sep", [1, 2, 3])
def test_the_diffusion_transformer_matches_on_a_length_that_does_not_divide(sep):
    assert sep == 1 or runpy.run_path(str(DOCS / "examples" / "dit.py"))["VIDEO_TOKENS"] % sep
    assert_same_training(run_on_ranks(train, "dit_seqpar.py", sep=sep), train("dit.py"))


def changed_lines(example):
    before, after = ((DOCS / "examples" / f"{example}{end}.py").read_text().splitlines() for end in ("", "_seqpar"))
    lines = list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:]
    return [line for line in lines if line[0] in "+-" and line[1:].strip()]


def test_the_docs_show_every_changed_line_of_the_llama():
    (shown,) = re.findall(r"```diff\n(.*?)```", (DOCS / "your-model.md").read_text(), re.DOTALL)
    changes = changed_lines("llama")
    assert [line for line in shown.splitlines() if line.startswith(("+", "-"))] == changes
    assert sum(line[0] == "+" for line in changes) <= 10


@pytest.mark.parametrize("example", ["llama", "dit"])
def test_the_examples_use_only_public_names(example):
    source = (DOCS / "examples" / f"{example}_seqpar.py").read_text()
    assert set() < set(re.findall(r"\bspu?\.(\w+)", source)) <= set(sp.__all__)
    assert "paddle_seqpar." not in source
