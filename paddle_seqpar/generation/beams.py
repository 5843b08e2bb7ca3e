"""Beam search, which ranks and ends its beams as transformers does by default."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..config.generation import GenerationOptions
from .stepper import Stepper, largest, log_probabilities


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
