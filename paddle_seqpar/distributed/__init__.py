"""Process groups from fleet, and collectives over NCCL or Gloo."""

from .collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    reduce_scatter,
    start_all_gather,
    start_all_reduce,
    start_all_to_all,
    start_reduce_scatter,
)
from .handshake import agreement, gather_json
from .mesh import Group, Mesh, mp_group, sep_group, solo_group, world_group
from .startup import init_fleet, prepare_fleet
from .transport import Pending, reporting_lost_ranks

__all__ = [
    "Group",
    "Mesh",
    "Pending",
    "agreement",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather_json",
    "init_fleet",
    "mp_group",
    "prepare_fleet",
    "reduce_scatter",
    "reporting_lost_ranks",
    "sep_group",
    "solo_group",
    "start_all_gather",
    "start_all_reduce",
    "start_all_to_all",
    "start_reduce_scatter",
    "world_group",
]
