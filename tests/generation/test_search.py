"""Sampling and beam search, on models that are tables."""

import itertools
from collections import Counter

import numpy as np
import pytest

from paddle_seqpar.config.generation import GenerationOptions
from paddle_seqpar.errors import UsageError
from paddle_seqpar.generation.search import beam_search, sample, token_chances

CHANCES = np.array([0.1, 0.4, 0.2, 0.3])


class Stepper:
    def __init__(self, logits_after):
        self.logits_after, self.texts = logits_after, [[]]

    def logits(self, tokens):
        self.texts = [text + new for text, new in zip(self.texts, tokens.tolist(), strict=True)]
        return np.array([self.logits_after(text) for text in self.texts])

    def select(self, rows):
        self.texts = [self.texts[row] for row in rows]


def drawn(limit, stop_ids=(), seed=0, logits=None, **options):
    logits = np.log(CHANCES) if logits is None else logits
    return sample(Stepper(lambda _: logits), [0], limit, stop_ids, GenerationOptions(**options), seed)


@pytest.mark.parametrize(
    "temperature, top_k, top_p, weights",
    [
        (1, 0, 0, [1, 4, 2, 3]),
        (0.5, 0, 0, [1, 16, 4, 9]),
        (1, 2, 0, [0, 4, 0, 3]),
        (1, 9, 1, [1, 4, 2, 3]),
        (1, 0, 0.71, [0, 4, 2, 3]),
        (1, 0, 0.69, [0, 4, 0, 3]),
        (1, 0, 1e-9, [0, 1, 0, 0]),
        (1, 2, 0.5, [0, 1, 0, 0]),
        (0.5, 0, 0.5, [0, 1, 0, 0]),
        (1e-320, 0, 0, [0, 1, 0, 0]),
    ],
)
def test_temperature_then_top_k_then_top_p(temperature, top_k, top_p, weights):
    chances = token_chances(np.log(CHANCES) + 500, temperature, top_k, top_p)
    np.testing.assert_allclose(chances, np.divide(weights, sum(weights)), atol=1e-12)


def test_draws_follow_the_chances_and_the_seed():
    counts = Counter(drawn(2000))
    np.testing.assert_allclose([counts[token] / 2000 for token in range(4)], CHANCES, atol=0.04)
    assert drawn(30, seed=1) == drawn(30, seed=1) != drawn(30, seed=2)
    assert drawn(9, top_k=1) == drawn(9, temperature=0) == [1] * 9


def test_top_p_decays_to_its_bound():
    texts = np.array([drawn(4, seed=seed, top_p=0.95, top_p_decay=0.8, top_p_bound=0.5) for seed in range(100)])
    assert [set(column) for column in texts.T] == [{0, 1, 2, 3}, {1, 2, 3}, {1, 3}, {1, 3}]
    assert set(drawn(60, top_p=0.95, top_p_decay=1e-30)[1:]) == {1}


def test_a_text_ends_at_its_limit_or_first_stop_token():
    assert [len(drawn(limit)) for limit in (0, 1, 7)] == [0, 1, 7]
    free = drawn(50)
    assert drawn(50, stop_ids=[0]) == free[: free.index(0) + 1]


def test_logits_that_are_not_finite_are_refused():
    with pytest.raises(UsageError, match="not finite"):
        drawn(1, logits=np.array([0, np.nan]), top_k=1)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.5])
def test_enough_beams_find_the_best_of_all_texts(seed, length_penalty):
    def logits_after(text):
        return 2 * np.random.default_rng([seed, *(token + 1 for token in text)]).standard_normal(3)

    def score(text):
        rows = [logits_after([2, 1, *text[:n]]) for n in range(len(text))]
        return (
            sum(row[token] - np.log(np.exp(row).sum()) for row, token in zip(rows, text)) / len(text) ** length_penalty
        )

    texts = [list(text) for n in range(1, 5) for text in itertools.product(range(3), repeat=n)]
    whole = [text for text in texts if 0 not in text[:-1] and (text[-1] == 0 or len(text) == 4)]
    options = GenerationOptions(num_beams=32, length_penalty=length_penalty)
    assert beam_search(Stepper(logits_after), [2, 1], 4, [0], options) == max(whole, key=score)
    assert beam_search(Stepper(logits_after), [2, 1], 0, [0], options) == []


def test_the_tighter_limit_holds():
    def limit(room=None, **options):
        return GenerationOptions(**options).new_token_limit(10, room)

    assert [limit(), limit(room=14), limit(max_length=10), limit(max_length=13)] == [128, 4, 0, 3]
    assert [limit(max_length=13, max_new_tokens=n) for n in (0, 2, 5)] == [0, 2, 3]
    for options in ({"max_length": 9}, {"room": 14, "max_new_tokens": 5}, {"room": 10}):
        with pytest.raises(UsageError, match="10 tokens"):
            limit(**options)
