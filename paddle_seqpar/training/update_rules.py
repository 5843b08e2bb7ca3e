"""From summed and clipped gradients to new weights on all ranks: the config's AdamW, or a user's own optimizer."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.nn import ClipGradByGlobalNorm, ClipGradByNorm

from .. import distributed, kernels
from ..compat import optimizers
from ..compat.tensors import share_gradient, view_rows
from ..config.schema import Config
from ..distributed.collectives import overwrite
from ..distributed.sharding import Slab, broadcast_from, buckets, is_split, row_count, shard_rank, start_gather
from ..errors import UsageError
from ..kernels.updates import adamw_, following
from ..models import own_part
from ..offload import ChunkedTensor
from ..schedule.masks import Span


class State(NamedTuple):
    """What a rank keeps for some rows of a parameter."""

    name: str
    parameter: Tensor
    rows: Span
    master: Tensor  # the rows in float32, which for a float32 parameter is the same memory
    slots: dict[str, Tensor]


class Clip(NamedTuple):
    """The gradients under one label are clipped by their joint norm. A `max_norm` of 0 leaves them as they are."""

    label: str
    max_norm: float


NO_CLIP = Clip("none", 0.0)
_MOMENTS = ("moment1", "moment2")
_HOST = paddle.CPUPlace()


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


class AdamW:
    """Each rank updates its own slabs, one at a time. A slab's master weights and moments wait in its store."""

    name = "AdamW"

    def __init__(self, slabs: Mapping[Slab, str], config: Config, mesh: distributed.Mesh) -> None:
        self._names, self._config, self._mesh = slabs, config, mesh
        self._betas = config.adam_beta1, config.adam_beta2
        self.clips = dict.fromkeys(slabs.values(), Clip("all", config.max_grad_norm))
        self._kept = {slab: ChunkedTensor(slab.kept.store) for slab in slabs if slab.rows.size}
        self._powers = {  # Paddle's op takes these on the host, and checkpoints hold its names for them
            slab: {
                f"beta{n}_pow_acc": paddle.to_tensor([beta], kernels.accumulator_dtype(slab.parameter), _HOST)
                for n, beta in enumerate(self._betas, 1)
            }
            for slab in self._kept
        }

    def update(self, learning_rate: float, factors: Mapping[str, float]) -> None:
        """Applies each slab's gradient times its parameter's factor. One without a factor stays as it is."""
        due = [slab for slab in self._kept if self._names[slab] in factors]
        upcoming = dict(itertools.pairwise(due))
        for slab in due:
            if ahead := upcoming.get(slab):
                for key in ("gradient", "master", "weight", *_MOMENTS):
                    ahead.kept.prefetch(key)
                    self._kept[ahead].prefetch(key)
            self._update(slab, learning_rate, factors[self._names[slab]])
        whole = [slab for slab in self._names if not is_split(slab.parameter)]
        for bucket in buckets(whole) if shard_rank(self._mesh)[1] > 1 else ():
            owned = [view_rows(slab.parameter, *slab.rows) if slab.rows.size else None for slab in bucket]
            for slab, rows in zip(bucket, start_gather(bucket, owned, bucket[0].parameter.dtype, self._mesh).wait()):
                overwrite(view_rows(slab.parameter, *slab.slice), rows)

    def states(self, changing: bool = False) -> Iterator[State]:
        """One slab's at a time. With `changing`, what the caller writes into the tensors is kept."""
        for slab in self._kept:
            state = self._read(slab, changing)
            try:
                yield state
            finally:
                if changing:
                    self._keep(slab, state)

    def _update(self, slab: Slab, learning_rate: float, factor: float) -> None:
        config, state = self._config, self._read(slab, changing=True)
        name, parameter, _, master, slots = state
        gradient = slab.kept.pop("gradient")
        if parameter.regularizer is not None:
            gradient, factor = gradient.scale_(factor) + parameter.regularizer(master, gradient, gradient.block), 1.0
        multipliers = [factor for pattern, factor in config.lr_multipliers.items() if fnmatchcase(name, pattern)]
        rate = learning_rate * (multipliers[-1] if multipliers else parameter.optimize_attr.get("learning_rate", 1.0))
        decay = 0.0 if matches(name, config.no_decay_parameters) else config.weight_decay
        adamw_(master, gradient, factor, slots, rate, self._betas, config.adam_epsilon, decay)
        self._keep(slab, state)
        if is_split(parameter):
            slab.kept["weight"] = kernels.cast(master, parameter.dtype)
        else:
            overwrite(view_rows(parameter, *slab.rows), kernels.cast(master, parameter.dtype))

    def _read(self, slab: Slab, changing: bool) -> State:
        parameter, kept = slab.parameter, self._kept[slab]
        # A new view each time, as anyone may have given the parameter new memory.
        weight = slab.read("weight") if is_split(parameter) else view_rows(parameter, *slab.rows)
        master = following(weight, kept["master"], changing) if "master" in kept else kernels.precise(weight)
        moments = {key: kept[key] if key in kept else paddle.zeros_like(master) for key in _MOMENTS}
        return State(self._names[slab], parameter, slab.rows, master, moments | self._powers[slab])

    def _keep(self, slab: Slab, state: State) -> None:
        for key in _MOMENTS:
            self._kept[slab][key] = state.slots[key]
        if state.master.dtype != slab.parameter.dtype:
            self._kept[slab]["master"] = state.master


class OwnOptimizer:
    """A user's optimizer may look at a tensor as a whole, so each parameter is updated whole, by one rank."""

    def __init__(self, slabs: Mapping[Slab, str], config: Config, mesh: distributed.Mesh, optimizer: Any) -> None:
        self.name = type(optimizer).__name__
        self._names, self._mesh, self._optimizer = slabs, mesh, optimizer
        self._parameters = {name: slab.parameter for slab, name in slabs.items()}
        rank, ranks = shard_rank(mesh)
        self._owners, loads = {}, [0] * ranks
        for name, parameter in sorted(self._parameters.items(), key=lambda entry: -entry[1].size):
            self._owners[name] = owner = loads.index(min(loads))
            loads[owner] += parameter.size
        self._masters = {name: _master(p) for name, p in self._parameters.items() if self._owners[name] == rank}

        # Clipping by a global norm is ours to do, as the optimizer will see only this rank's parameters.
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        groups, default = optimizers.parameter_groups(optimizer), optimizers.default_clip(optimizer)
        self.clips: dict[str, Clip] = {}
        with distributed.agreement(mesh.world, "the optimizer") as facts:
            for index, group in enumerate(groups):
                members = [names[id(parameter)] for parameter in group["params"] if id(parameter) in names]
                self._check_whole(members, group["grad_clip"])
                clip = _clip_of(index, group["grad_clip"], default, config)
                self.clips |= dict.fromkeys(members, clip)
                if clip.label.startswith("group"):
                    facts[f"the clip of {clip.label}"] = clip.max_norm
                if isinstance(group["grad_clip"], ClipGradByGlobalNorm):
                    group["grad_clip"] = None
                group["params"] = [self._masters[name] for name in members if name in self._masters]
        optimizers.set_parameter_groups(optimizer, groups)
        self._step, optimizer.step = optimizer.step, _refuse_step

    def update(self, learning_rate: float, factors: Mapping[str, float]) -> None:
        slices: list[Tensor] = []
        for bucket in buckets(list(self._names)):
            dtype, owned = kernels.accumulator_dtype(bucket[0].parameter), [slab.read("gradient") for slab in bucket]
            for slab, rows in zip(bucket, start_gather(bucket, owned, dtype, self._mesh).wait()):
                name = self._names[slab]
                slab.kept.discard("gradient")
                if name in self._masters and name in factors:
                    slices.append(rows)
                    if slab.is_last:
                        gradient, slices = paddle.concat(slices).scale_(factors[name]), []
                        share_gradient(self._masters[name], gradient.reshape(slab.parameter.shape))
        if optimizers.scheduler_of(self._optimizer) is None:
            self._optimizer.set_lr(learning_rate)
        if self._masters:
            self._follow_weights()
            self._step()
        for name, parameter in self._parameters.items():
            if name in self._masters:
                self._masters[name].clear_gradient(False)
                if self._masters[name] is not parameter:
                    overwrite(parameter, kernels.cast(self._masters[name], parameter.dtype))
            broadcast_from(self._owners[name], parameter, self._mesh)

    def states(self, changing: bool = False) -> Iterator[State]:
        if changing:
            self._follow_weights()
        for name, master in self._masters.items():
            parameter, slots = self._parameters[name], optimizers.state_of(self._optimizer, master)
            if not changing and master is not parameter:
                master = following(parameter.detach(), master.detach(), in_place=False)
            yield State(name, parameter, Span(0, row_count(master)), master, slots)

    def _follow_weights(self) -> None:
        for name, master in self._masters.items():
            if master is not self._parameters[name]:
                overwrite(master, following(self._parameters[name].detach(), master.detach(), in_place=True))

    def _check_whole(self, names: list[str], clip: Any) -> None:
        split = [name for name in names if own_part(self._parameters[name]).axis is not None]
        for setting in (clip, self._optimizer):
            if split and (
                isinstance(setting, ClipGradByNorm | paddle.optimizer.Lamb) or "Lars" in type(setting).__name__
            ):
                raise UsageError(
                    f"{type(setting).__name__} takes the norm of each whole tensor, but mp splits {split[0]}; "
                    "use sep in place of mp, or ClipGradByGlobalNorm and an optimizer that works element by element"
                )


def listed_in(optimizer: Any, parameters: Mapping[str, Tensor]) -> set[str]:
    """The names of the parameters that a user's optimizer trains. Refuses one that the engine cannot take over."""
    kind = type(optimizer).__name__
    if not isinstance(optimizer, paddle.optimizer.Optimizer):
        raise UsageError(f"optimizer is a {kind}; give the engine a plain paddle.optimizer.Optimizer")
    if isinstance(optimizer, paddle.optimizer.LBFGS):
        raise UsageError(f"{kind} runs the model several times in a step, which the engine cannot; use another one")
    if optimizer.step is _refuse_step:
        raise UsageError(f"another Engine has taken this {kind} over; give each engine a new one")
    if optimizers.has_master_weights(optimizer):
        raise UsageError(
            f"this {kind} already has master weights, whose state would be lost; give the engine a new one"
        )
    names = {id(parameter): name for name, parameter in parameters.items()}
    listed = [parameter for group in optimizers.parameter_groups(optimizer) for parameter in group["params"]]
    if strangers := [parameter.name for parameter in listed if id(parameter) not in names]:
        raise UsageError(f"the optimizer has {min(strangers)}, which is not in the model; add it to the model")
    return {names[id(parameter)] for parameter in listed}


def _clip_of(index: int, clip: Any, default: Any, config: Config) -> Clip:
    """A group's own clip replaces its optimizer's, and a clip by global norm replaces `max_grad_norm`."""
    if isinstance(clip, ClipGradByGlobalNorm):
        return Clip("all" if clip is default else f"group {index}", clip.clip_norm)
    return NO_CLIP if isinstance(default, ClipGradByGlobalNorm) else Clip("all", config.max_grad_norm)


def _refuse_step() -> None:
    raise UsageError(
        "an Engine has split this optimizer over the ranks, and steps it in train_step; remove your step()"
    )


def _master(parameter: Tensor) -> Tensor:
    dtype = kernels.accumulator_dtype(parameter)
    return parameter if parameter.dtype == dtype else optimizers.stand_in(parameter, parameter.detach().astype(dtype))
