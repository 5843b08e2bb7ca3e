"""The GRPO example against each answer as a dense sequence of its own."""

import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_seqpar as sp
from tests import plain
from tests.models.whole import whole_weights
from tests.ranks import run_on_ranks
from tests.training.support import layout_name

EXAMPLE = str(Path(__file__).parents[2] / "docs" / "examples" / "grpo.py")


def example_steps(degrees):
    return [(result.loss, result.grad_norm) for result in runpy.run_path(EXAMPLE)["main"](**degrees)]


def dense_steps():
    example = runpy.run_path(EXAMPLE)
    model, prompt, rewards = sp.build_model(example["CONFIG"]), example["PROMPT"], np.array(example["REWARDS"])
    weights = whole_weights(model)
    moments, lines, clipped = {name: [0, 0] for name in weights}, [], 0

    def log_probs(answer):
        ids = np.array([prompt + answer])
        logits = plain.decoder_logits(model.architecture, weights, ids, np.zeros_like(ids))
        return -plain.token_losses(logits[:, len(prompt) - 1 : -1] / 0.8, [answer])

    starts = [log_probs(answer).detach() for answer in example["ANSWERS"]]
    for step in (1, 2, 3):
        loss = 0
        for answer, start, advantage in zip(
            example["ANSWERS"], starts, (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        ):
            ratio = (log_probs(answer) - start).exp()
            bounded = ratio.clip(max=1.2) if advantage > 0 else ratio.clip(min=0.8)
            clipped += int((bounded != ratio).sum())
            loss += (0.04 * (1 / ratio + ratio.log() - 1) - bounded * float(advantage)).mean() / len(rewards)
        grads = [grad.numpy() for grad in paddle.grad(loss, list(weights.values()))]
        norm = sum((grad**2).sum() for grad in grads) ** 0.5
        lines.append((float(loss), norm))
        for (name, weight), grad in zip(weights.items(), grads):
            grad, (mean, square) = grad / max(norm, 1), moments[name]
            moments[name] = mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
            weight.set_value(
                weight.numpy() - 1e-3 * mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)) ** 0.5 + 1e-8)
            )
    assert clipped
    return np.array(lines)


@pytest.mark.parametrize("layout", [{"sep": 1}, {"mp": 2, "sep": 2}], ids=layout_name)
def test_the_policy_loss_and_its_gradient_are_those_of_separate_rows(layout):
    expected = dense_steps()
    for lines in map(np.array, run_on_ranks(example_steps, layout, **layout)):
        np.testing.assert_allclose(lines[:, 1], expected[:, 1], rtol=1e-4)
        np.testing.assert_allclose(lines[1:, 0], expected[1:, 0], rtol=1e-4)
        assert abs(lines[0, 0]) < 1e-6  # the advantages, of size 1, cancel
