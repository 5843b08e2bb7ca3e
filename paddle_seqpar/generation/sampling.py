"""Drawing one token after another."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..config.generation import GenerationOptions
from .stepper import Stepper, largest, log_probabilities


def sample(
    stepper: Stepper,
    prompt: Sequence[int],
    limit: int,
    stop_ids: Collection[int],
    options: GenerationOptions,
    seed: int,
    is_finished: Callable[[list[int]], bool] = lambda _: False,
) -> list[int]:
    """At most `limit` new tokens, the last of which may be a stop token. `is_finished` finds a longer ending."""
    generator = np.random.default_rng(seed)
    top_p, new = options.top_p, list[int]()
    while len(new) < limit and not (new and (new[-1] in stop_ids or is_finished(new))):
        (logits,) = stepper.logits(np.array([new[-1:] or prompt]))
        if options.is_greedy:
            new.append(int(log_probabilities(logits).argmax()))
        else:
            chances = token_chances(logits, options.temperature, options.top_k, top_p)
            new.append(int(generator.choice(chances.size, p=chances)))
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
