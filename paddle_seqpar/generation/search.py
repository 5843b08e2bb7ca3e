"""Sampling and beam search, on the host. Beams are ranked and ended as transformers does by default."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import numpy as np

from ..config.generation import GenerationOptions
from ..errors import UsageError


class Stepper(Protocol):
    """Texts of equal length, one a row, that grow a few tokens at a time. It starts with one empty row."""

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        """Appends `tokens` `[rows, n]`, and gives the next token's logits `[rows, vocabulary]`, equal on all ranks."""

    def select(self, rows: Sequence[int]) -> None:
        """Goes on with these rows, in this order. A row may be named twice."""


def sample(
    stepper: Stepper,
    prompt: Sequence[int],
    limit: int,
    stop_ids: Collection[int],
    options: GenerationOptions,
    seed: int,
    is_finished: Callable[[list[int]], bool] = lambda _: False,
    on_token: Callable[[list[int]], None] = lambda _: None,
) -> list[int]:
    """At most `limit` new tokens, the last of which may be a stop token. `is_finished` finds a longer ending."""
    generator = np.random.default_rng(seed)
    top_p, new = options.top_p, list[int]()
    while len(new) < limit and not (new and (new[-1] in stop_ids or is_finished(new))):
        (logits,) = stepper.logits(np.array([new[-1:] or prompt]))
        if options.is_greedy:
            new.append(int(_finite(logits).argmax()))
        else:
            chances = token_chances(logits, options.temperature, options.top_k, top_p)
            new.append(int(generator.choice(chances.size, p=chances)))
        on_token(new)
        if options.top_p_decay:
            top_p = max(top_p * options.top_p_decay, options.top_p_bound, np.finfo(float).tiny)  # 0 would mean all
    return new


def token_chances(logits: np.ndarray, temperature: float, top_k: int, top_p: float) -> np.ndarray:
    """Each token's probability after temperature, then top-k, then top-p."""
    chances = np.exp(log_probabilities(logits, temperature))
    if not (top_k or top_p):
        return chances
    kept = largest(chances, top_k or chances.size)
    if top_p:
        totals = np.cumsum(chances[kept])
        kept = kept[: np.searchsorted(totals, top_p * totals[-1]) + 1]
    limited = np.zeros_like(chances)
    limited[kept] = chances[kept] / chances[kept].sum()
    return limited


def beam_search(
    stepper: Stepper,
    prompt: Sequence[int],
    limit: int,
    stop_ids: Collection[int],
    options: GenerationOptions,
    is_finished: Callable[[list[int]], bool] = lambda _: False,
) -> list[int]:
    """The best text of at most `limit` new tokens, the last of which may be a stop token."""
    width = options.num_beams
    beams: list[list[int]] = [[]]
    totals = np.zeros(1)  # each beam's log-probability
    finished: list[tuple[float, list[int]]] = []  # the best `width`, best first
    for length in range(1, limit + 1):
        scores = totals[:, None] + log_probabilities(stepper.logits(np.array([b[-1:] or prompt for b in beams])))
        divisor = length**options.length_penalty
        going_on = []
        # Enough candidates that `width` go on even if every beam's stop tokens and longer ending are among them.
        for rank, place in enumerate(largest(scores.ravel(), width * (2 + len(stop_ids)))):
            row, token = divmod(int(place), scores.shape[1])
            if token not in stop_ids and length < limit and not is_finished([*beams[row], token]):
                going_on.append((row, token))
            elif rank < width:
                finished.append((scores[row, token] / divisor, [*beams[row], token]))
        finished, going_on = sorted(finished, key=lambda text: -text[0])[:width], going_on[:width]
        if not going_on or (len(finished) == width and scores[going_on[0]] / divisor <= finished[-1][0]):
            break
        beams = [[*beams[row], token] for row, token in going_on]
        totals = np.array([scores[choice] for choice in going_on])
        stepper.select([row for row, _ in going_on])
    return finished[0][1] if finished else []


def log_probabilities(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """float64, along the last axis."""
    with np.errstate(over="ignore"):
        shifted = (_finite(logits).astype(np.float64) - logits.max(-1, keepdims=True)) / temperature
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest values, largest first. The earlier of two equal ones wins."""
    count = min(count, values.size)
    places = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UsageError("the model's logits are not finite; its training may have diverged, or fp16 overflowed")
    return logits
