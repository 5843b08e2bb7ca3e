"""The groups of the hybrid mesh. Each is a real group with rank 0 at degree 1, with or without fleet."""

from __future__ import annotations

from dataclasses import dataclass

import paddle.distributed as dist
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.base.topology import HybridCommunicateGroup

from ..compat.autograd import clean_backward_errors
from ..compat.fleet_setup import hybrid_group, splits_norm_reduction
from ..compat.gloo_timeout import extend_timeouts
from ..errors import UsageError


def solo_group() -> Group:
    """A group of this rank alone."""
    return Group(0, -1, [dist.get_rank()], name="solo")


@dataclass(frozen=True)
class Mesh:
    """This rank's group along each axis. Read it once with `current`, and pass it on."""

    world: Group
    dp: Group
    sharding: Group
    pp: Group
    sep: Group
    mp: Group

    @classmethod
    def current(cls) -> Mesh:
        """Fleet's groups; before fleet starts, each axis is this rank alone."""
        hcg = _checked_hybrid_group()
        dp, sharding, pp = (
            (hcg.get_data_parallel_group(), hcg.get_sharding_parallel_group(), hcg.get_pipe_parallel_group())
            if hcg
            else (None, None, None)
        )
        return cls(world_group(), _usable(dp), _usable(sharding), _usable(pp), sep_group(), mp_group())

    @property
    def replica(self) -> tuple[int, int]:
        """(index, count) of this rank's replica among those that read different data: dp x sharding."""
        return self.dp.rank * self.sharding.nranks + self.sharding.rank, self.dp.nranks * self.sharding.nranks

    def __deepcopy__(self, memo: object) -> Mesh:
        return self  # a copy of a model runs on the same ranks


def mp_group(group: Group | None = None) -> Group:
    """The default of a public op's argument: `group` if given, else fleet's model-parallel group."""
    if group is None and (hcg := _checked_hybrid_group()):
        group = hcg.get_model_parallel_group()
    return _usable(group)


def sep_group(group: Group | None = None) -> Group:
    """Likewise, `group` if given, else fleet's sep group."""
    if group is None and (hcg := _checked_hybrid_group()) and hcg.get_sep_parallel_world_size() > 1:
        group = hcg.get_sep_parallel_group()
    return _usable(group)


def world_group() -> Group:
    return _usable(dist.get_group(0) if dist.is_initialized() else None)


def _checked_hybrid_group() -> HybridCommunicateGroup | None:
    hcg = hybrid_group()
    if hcg is not None:
        _check_clipping(hcg)
    return hcg


def _check_clipping(hcg: HybridCommunicateGroup) -> None:
    mp, sep = hcg.get_model_parallel_world_size(), hcg.get_sep_parallel_world_size()
    if mp == 1 or sep == 1 or splits_norm_reduction():
        return
    if hcg.get_data_parallel_world_size() > 1 and hcg.get_sharding_parallel_world_size() > 1:
        return  # fleet then splits the norm's reduction of its own accord
    raise UsageError(
        f"fleet was started with mp_degree={mp} and sep_degree={sep} but without split_norm_comm, so its gradient "
        f'clipping would count each sharded gradient {sep} times. Add "split_norm_comm": True to '
        "strategy.hybrid_configs, or start fleet with paddle_seqpar.init_fleet."
    )


def _usable(group: Group | None) -> Group:
    clean_backward_errors()  # every parallel op asks for its group first
    if group is None:
        return solo_group()
    if not isinstance(group, Group):
        raise UsageError(f"A group must come from fleet or paddle.distributed.new_group, or be None; got {group!r}.")
    if group.rank < 0 and dist.get_rank() not in group.ranks:
        raise UsageError(f"Rank {dist.get_rank()} was given the group of ranks {group.ranks}. Pass one that it is in.")
    if group.nranks == 1:
        return solo_group()  # Paddle's own groups of one say that their rank is -1
    extend_timeouts(group)
    return group
