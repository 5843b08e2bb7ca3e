"""The replaceable parts of a step, and the one place where micro-batches run through a model."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from .. import distributed, kernels
from ..errors import UsageError
from ..models.balancing import BALANCE_TERMS, balance_sums
from ..models.objectives.base import Objective
from ..sequence_parallel.ops import noting_sums

_ONLY_TERM = "loss"
_UNCLEAR = "neither a share nor a total"  # travels with the sums, so that every rank hears of it


def _part(owner: Any, name: str, part: str) -> Any:
    if not hasattr(owner, name):
        raise UsageError(f"a {type(owner).__name__} has no `{name}`; give the engine step=TrainStep({part}=...)")
    return getattr(owner, name)


class _OwnModel(Objective):
    """For a model that `build_model` did not make: it has no metrics or state, and may have a `prepare`."""

    def __init__(self) -> None:
        pass

    def prepare(self, model: Any, batch: Any) -> Any:
        return model.prepare(batch) if hasattr(model, "prepare") else batch


def objective_of(model: Any) -> Objective:
    own = getattr(model, "objective", None)
    return own if isinstance(own, Objective) else _OwnModel()


@dataclass(frozen=True, kw_only=True)
class TrainStep:
    """An objective from four functions. Each defaults to what a model from `build_model` does.

    prepare(model, batch) -> inputs
    count(inputs) -> how many labels count in the whole micro-batch, the same on every sep and mp rank
    forward(model, inputs) -> outputs
    loss(model, outputs, inputs) -> a scalar: the sum of the losses of this sep rank's labels, the same on mp ranks.
        A sum over all sep ranks, as `chunked_cross_entropy` gives, is counted once.
    loss_is_share: True says that each term is this sep rank's own share, even if the step also sums over those ranks.

    A step's loss is all its sums over all its counts. For several terms, each with a count of its own, `count` and
    `loss` return dicts with the same keys, and the step's loss adds the terms' means.

    In a pipeline, each rank's model is its own stage. `forward` then returns a tensor or a tuple of them, which the
    next stage's gets as further arguments, and only the last stage runs `loss`.
    """

    prepare: Callable[[Any, Any], Any] = lambda model, batch: objective_of(model).prepare(model, batch)
    count: Callable[[Any], float | Mapping[str, float]] = lambda inputs: _part(inputs, "counts", "count")
    forward: Callable[..., Any] = lambda model, *inputs: _part(model, "encode", "forward")(*inputs)
    loss: Callable[[Any, Any, Any], Tensor | Mapping[str, Tensor]] = lambda model, outputs, inputs: _part(
        model, "loss_sums", "loss"
    )(outputs, inputs)
    loss_is_share: bool = False


@dataclass(frozen=True)
class Losses:
    """Summed losses and their label counts by term, over all ranks. Adding two weighs them by their counts."""

    sums: Mapping[str, float]
    counts: Mapping[str, float]

    @property
    def loss(self) -> float:
        counts = {term: count for term, count in self.counts.items() if count and term not in BALANCE_TERMS}
        return sum((self.sums.get(term, 0.0) / count for term, count in counts.items()), 0.0)

    @property
    def tokens(self) -> int:
        """The labels that the first term counts."""
        return round(next(iter(self.counts.values()), 0))

    @property
    def metrics(self) -> dict[str, float]:
        """The sums that are no part of the loss, such as rewards, as means over their count or the first term's."""
        first = next(iter(self.counts.values()), 0)
        names = [name for name in self.sums if name not in self.counts or name in BALANCE_TERMS]
        return {name: self.sums[name] / count for name in names if (count := self.counts.get(name, first))}

    def __add__(self, other: Losses) -> Losses:
        return Losses(add_by_term([self.sums, other.sums]), add_by_term([self.counts, other.counts]))


@dataclass(frozen=True)
class StepResult(Losses):
    grad_norm: float  # before clipping
    learning_rate: float
    step_was_skipped: bool


def step_for(model: Any, step: TrainStep | None) -> TrainStep:
    """A built-in model's objective keeps hidden states in chunks. A user's parts give and take whole tensors."""
    if step or isinstance(own := objective_of(model), _OwnModel):
        return step or TrainStep()
    return TrainStep(count=own.count, forward=own.forward, loss=own.loss)


class Sums(NamedTuple):
    """A micro-batch's summed losses by term, still on the device."""

    terms: dict[str, Tensor]
    may_be_totals: list[str]  # these came after a sum over the sep ranks, so each may be their total and not a share


class MicroBatch(NamedTuple):
    inputs: Any
    seed: int


def by_term(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {_ONLY_TERM: value}


def count_of(value: Any) -> float:
    """Labels with weights count in fractions."""
    return int(value) if float(value).is_integer() else float(value)


def add_by_term(parts: list[Mapping[str, Any]]) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)


def run_micro_batches(
    model: Any, step: TrainStep, waiting: deque[MicroBatch], weights: Mapping[str, float] | None
) -> dict[str, float]:
    """This rank's summed losses by term. With `weights`, also adds the gradient of their weighted sum."""
    sums = []
    while waiting:
        sums.append(_run_one(model, step, waiting.popleft(), weights))
    return read_sums(sums)


def read_sums(sums: list[Sums]) -> dict[str, float]:
    """Reading waits for the device, so this reads once, after all the work is queued."""
    tensors = [value.reshape([1]).astype("float64") for each in sums for value in each.terms.values()]
    numbers = iter(paddle.concat(tensors).tolist() if tensors else ())
    parts: list[Mapping[str, Any]] = []
    for terms, may_be_totals in sums:
        part = {term: next(numbers) for term in terms}
        parts.append(part | (_shares_of({term: part[term] for term in may_be_totals}) if may_be_totals else {}))
    return add_by_term(parts)


def _run_one(model: Any, step: TrainStep, batch: MicroBatch, weights: Mapping[str, float] | None) -> Sums:
    kernels.default_generator().manual_seed(batch.seed)
    with noting_sums() as summed_over:
        outputs = [step.forward(model, batch.inputs)]
    loss, sums = score(model, step, outputs.pop(), batch.inputs, weights, summed_over)
    if loss is not None:
        loss.backward()
    return sums


def score(
    model: Any,
    step: TrainStep,
    outputs: Any,
    inputs: Any,
    weights: Mapping[str, float] | None,
    summed_over: list[distributed.Group],
) -> tuple[Tensor | None, Sums]:
    """The weighted sum to run backward from, if there is one, and the summed losses by term."""
    with noting_sums() as in_loss:
        terms = by_term(step.loss(model, outputs, inputs))
    metrics = objective_of(model).metrics
    for term, value in terms.items():
        if not isinstance(value, Tensor) or value.size != 1:
            given = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise UsageError(f"the loss part returned {given} for {term!r}; return the sum, as a scalar tensor")
        if weights is not None and term not in weights and term not in metrics:
            raise UsageError(f"the loss part returned the term {term!r}, but the count part only {list(weights)}")
    groups = [] if step.loss_is_share else summed_over + in_loss
    summed_over_sep = any(group.nranks > 1 and group.ranks == distributed.sep_group().ranks for group in groups)
    may_be_totals, terms = list(terms) if summed_over_sep else [], {**terms, **balance_sums(model, inputs)}
    sums = Sums({term: kernels.precise(value.detach()) for term, value in terms.items()}, may_be_totals)
    if weights is None or not terms:
        return None, sums
    first, *others = (kernels.precise(value) * weights[term] for term, value in terms.items() if term in weights)
    return sum(others, first), sums


def check_sums(sums: Mapping[str, float]) -> None:
    """For the sums of all ranks."""
    if _UNCLEAR in sums:
        raise UsageError(
            "This step sums over the sep ranks, but its loss differs between them. If the loss adds this rank's own "
            "term to such a sum, return the two as separate terms. If all of it is this rank's own share, pass "
            "TrainStep(loss_is_share=True)."
        )


def _shares_of(sums: dict[str, float]) -> dict[str, float]:
    """After an op summed over sep: a term that is the same on all those ranks is their total, and not a share."""
    sep = distributed.sep_group()
    values = distributed.gather_json(sums, sep)
    totals = [term for term in sums if all(math.isclose(each[term], values[0][term], rel_tol=1e-6) for each in values)]
    if not totals and all(math.isfinite(x) for each in values for x in each.values()):
        return {_UNCLEAR: 1.0}
    return {term: value / sep.nranks if term in totals else value for term, value in sums.items()}
