"""The groups of the hybrid mesh. Each is a real group with rank 0 at degree 1, with or without fleet."""

import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.base.topology import HybridCommunicateGroup

from ..compat.gloo_timeout import extend_timeouts
from ..errors import UsageError


def solo_group() -> Group:
    """A group of this rank alone."""
    return Group(0, -1, [dist.get_rank()], name="solo")


def mp_group(group: Group | None = None) -> Group:
    """`group` if given, else fleet's model-parallel group."""
    if group is None and (mesh := _mesh()):
        group = mesh.get_model_parallel_group()
    return _usable(group)


def sep_group(group: Group | None = None) -> Group:
    """`group` if given, else fleet's sep group."""
    if group is None and (mesh := _mesh()) and mesh.get_sep_parallel_world_size() > 1:
        group = mesh.get_sep_parallel_group()
    return _usable(group)


def dp_group() -> Group:
    mesh = _mesh()
    return _usable(mesh and mesh.get_data_parallel_group())


def sharding_group() -> Group:
    mesh = _mesh()
    return _usable(mesh and mesh.get_sharding_parallel_group())


def pp_group() -> Group:
    mesh = _mesh()
    return _usable(mesh and mesh.get_pipe_parallel_group())


def world_group() -> Group:
    return _usable(dist.get_group(0) if dist.is_initialized() else None)


def replica() -> tuple[int, int]:
    """(index, count) of this rank's replica among those that read different data: dp x sharding."""
    dp, sharding = dp_group(), sharding_group()
    return dp.rank * sharding.nranks + sharding.rank, dp.nranks * sharding.nranks


def current_mesh() -> HybridCommunicateGroup | None:
    """Fleet's hybrid communicate group, or None before fleet.init."""
    return getattr(fleet.fleet, "_hcg", None)


def _mesh() -> HybridCommunicateGroup | None:
    mesh = current_mesh()
    if mesh is not None:
        _check_clipping(mesh)
    return mesh


def _check_clipping(mesh: HybridCommunicateGroup) -> None:
    mp, sep = mesh.get_model_parallel_world_size(), mesh.get_sep_parallel_world_size()
    if mp == 1 or sep == 1 or fleet.fleet._user_defined_strategy.strategy.hybrid_configs.split_norm_comm:
        return
    if mesh.get_data_parallel_world_size() > 1 and mesh.get_sharding_parallel_world_size() > 1:
        return  # fleet then splits the norm's reduction of its own accord
    raise UsageError(
        f"fleet was started with mp_degree={mp} and sep_degree={sep} but without split_norm_comm, so its gradient "
        f'clipping would count each sharded gradient {sep} times. Add "split_norm_comm": True to '
        "strategy.hybrid_configs, or start fleet with paddle_seqpar.init_fleet."
    )


def _usable(group: Group | None) -> Group:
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
