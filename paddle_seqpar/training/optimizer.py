"""One update over the whole mesh: reduce the gradients, clip, update float32 master weights, share the result.

Fleet's sharded optimizer deals whole tensors to the sharding group and knows nothing of sep. So each sep rank hands it
only its own share of every parameter, cut into pieces small enough to deal evenly. A piece's owner alone keeps its
master weights and state.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase, default_main_program
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import obtain_optimizer_parameters_list

from .. import distributed, kernels
from ..config.schema import Config
from ..distributed.param_group import drop_gradient, keep_float32_sum
from ..errors import UsageError
from ..models import placement
from ..planning.masks import Span
from ..sequence_parallel.hooks import reduce_marked_gradients
from .clipping import GradientClip
from .parameter_groups import make_adamw
from .shares import gather_weights, row_count, scatter_gradients, share_of, sum_in_place, view_rows

_PIECES_PER_SHARDING_RANK = 4


def is_first_copy(parameter: Tensor) -> bool:
    """Whether no lower mp rank and no earlier pipeline stage holds the same elements."""
    split = placement(parameter).axis is not None
    if not split and getattr(parameter, "is_distributed", False) and distributed.mp_group().nranks > 1:
        raise UsageError(f"{parameter.name} is_distributed but has no split_axis; set that to the axis that mp splits")
    return (split or distributed.mp_group().rank == 0) and getattr(parameter, "is_firstly_shared", True)


@dataclass(eq=False)
class Piece:
    """Some rows of a parameter."""

    name: str
    parameter: Tensor
    rows: Span
    is_first_copy: bool  # of all ranks that own these elements, one counts them in the norm and saves them
    weight: Any = None  # the rows, in the parameter's own memory
    master: Any = None  # on the owner: the rows in float32, which for a float32 parameter is the same memory

    def point_at_parameter(self) -> None:
        """Called before each use, as anyone may have given the parameter new memory."""
        view = view_rows(self.parameter, self.rows)
        view._share_underline_tensor_to(self.weight)
        if self.master is not None and self.master.dtype == view.dtype:
            view._share_underline_tensor_to(self.master)


class MeshOptimizer:
    """Runs the config's AdamW, or a user's optimizer, as if one device held the model and the whole batch."""

    def __init__(self, parameters: Mapping[str, Tensor], config: Config, own: Any = None) -> None:
        self.parameters = _trained(parameters, own)
        for parameter in self.parameters.values():
            keep_float32_sum(parameter)
        # A user's optimizer may look at a tensor as a whole, so its parameters are never cut.
        self._split_group = distributed.sep_group() if own is None else distributed.solo_group()
        self._copy_groups = (
            [distributed.dp_group()] if own is None else [distributed.sep_group(), distributed.dp_group()]
        )
        self._pieces = list(self._cut(finely=own is None))
        for index, piece in enumerate(self._pieces):
            piece.weight = _stand_in(view_rows(piece.parameter, piece.rows), f"piece_{index}")

        inner = _FleetAdapter([piece.weight for piece in self._pieces], self._update_owned)
        self._fleet = _distribute(inner)
        owned_names = {weight.name for weight in inner._parameter_list}
        self.owned = [piece for piece in self._pieces if piece.weight.name in owned_names]
        for piece in self.owned:
            name = piece.weight.name if own is None else piece.parameter.name
            piece.master = _stand_in(kernels.precise(piece.weight.detach()), name)
            piece.master.optimize_attr = dict(piece.parameter.optimize_attr)
            piece.master.regularizer = piece.parameter.regularizer

        self.clip = GradientClip(config.max_grad_norm)
        self._factor = 1.0
        if own is None:
            self.rule = make_adamw(((piece.name, piece.master) for piece in self.owned), config)
        else:
            self.rule = self._adopt(own)

    @paddle.no_grad()
    def step(self, loss_scale: float) -> float:
        """Applies the sum of all ranks' gradients over `loss_scale`, if its norm is finite, and returns the norm."""
        parameters = list(self.parameters.values())
        reduce_marked_gradients(parameters)
        self._hand_gradients_to_pieces()
        self._factor = distributed.sharding_group().nranks / loss_scale  # fleet averages over the sharding group
        with distributed.reporting_lost_ranks():
            self._fleet.step()
        for piece in self._pieces:
            piece.weight.main_grad = None
        for parameter in parameters:
            drop_gradient(parameter)
        if not self.clip.skips:
            gather_weights(parameters, self._split_group)
        return self.clip.norm

    def state(self) -> Iterator[tuple[Piece, dict[str, Tensor]]]:
        """Each owned piece with its optimizer state by name, which is created if no step has done so."""
        self.rule._create_accumulators(default_main_program().global_block(), [piece.master for piece in self.owned])
        for piece in self.owned:
            piece.point_at_parameter()
            yield piece, {slot: by_name[piece.master.name] for slot, by_name in self.rule._accumulators.items()}

    def _cut(self, finely: bool) -> Iterator[Piece]:
        sharding = distributed.sharding_group().nranks
        elements = sum(parameter.size for parameter in self.parameters.values()) // self._split_group.nranks
        largest = elements // (sharding * _PIECES_PER_SHARDING_RANK)
        for name, parameter in self.parameters.items():
            first_copy = is_first_copy(parameter) and all(group.rank == 0 for group in self._copy_groups)
            share, rows = share_of(parameter, self._split_group), row_count(parameter)
            if finely and sharding > 1:
                rows = max(1, largest * rows // parameter.size)
            for start in range(share.start, share.stop, rows):
                span = Span(start, min(start + rows, share.stop))
                yield Piece(name, parameter, span, first_copy)

    def _hand_gradients_to_pieces(self) -> None:
        shares = dict(zip(self.parameters, scatter_gradients(list(self.parameters.values()), self._split_group)))
        for piece in self._pieces:
            piece.point_at_parameter()
            first = share_of(piece.parameter, self._split_group).start
            rows = Span(piece.rows.start - first, piece.rows.stop - first)
            piece.weight.main_grad = view_rows(shares[piece.name], rows)

    def _update_owned(self) -> None:
        """What fleet calls between reducing over the sharding group and broadcasting to it."""
        gradients = [piece.weight.main_grad for piece in self.owned]
        for group in self._copy_groups:
            sum_in_place(gradients, group)
        self.clip.apply(gradients, [piece.is_first_copy for piece in self.owned], self._factor)
        if self.clip.skips or not self.owned:
            return
        for piece, gradient in zip(self.owned, gradients):
            piece.master._copy_gradient_from(gradient)
        self.rule.step()
        for piece in self.owned:
            piece.master.clear_gradient(False)
            if piece.master.dtype != piece.weight.dtype:
                paddle.assign(piece.master.astype(piece.weight.dtype), piece.weight)

    def _adopt(self, own: Any) -> Any:
        """Points a user's optimizer at this rank's master weights, and takes over its clipping by global norm."""
        masters = {piece.parameter.name: piece.master for piece in self.owned}

        def owned(parameters: list[Tensor]) -> list[Tensor]:
            return [masters[parameter.name] for parameter in parameters if parameter.name in masters]

        if isinstance(own._grad_clip, paddle.nn.ClipGradByGlobalNorm):
            self.clip.max_norm, own._grad_clip = own._grad_clip.clip_norm, None
        if isinstance(own._param_groups[0], dict):
            groups = [group | {"params": owned(group["params"])} for group in own._param_groups]
            for group in groups:
                if isinstance(group.get("grad_clip"), paddle.nn.ClipGradByGlobalNorm):
                    group["grad_clip"] = None
            own._parameter_list = own._param_groups = groups
        else:
            own._parameter_list = own._param_groups = owned(own._parameter_list)
        return own


class _FleetAdapter:
    """The part of an optimizer that fleet's wrappers use. The sharded one leaves only the owned tensors in the list."""

    _grad_clip = None

    def __init__(self, weights: list[Tensor], step: Callable[[], None]) -> None:
        self._parameter_list = self._param_groups = weights
        self.step = step

    def _apply_optimize(self, **_: Any) -> None:
        self.step()


def _distribute(inner: _FleetAdapter) -> Any:
    if (
        distributed.world_group().nranks == 1 or not inner._parameter_list
    ):  # a frozen pipeline stage has nothing to share
        return inner
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "nccl reduce_avg")  # without NCCL it scales and sums, to the same effect
        wrapped = fleet.distributed_optimizer(inner)
    # Fleet's sum over sep and dp copies every gradient first, and leaves pure dp to a reducer that PyLayers break.
    wrapped._sep_enable = wrapped._dp_enable = False
    return wrapped


def _trained(parameters: Mapping[str, Tensor], own: Any) -> dict[str, Tensor]:
    trained = {name: parameter for name, parameter in parameters.items() if not parameter.stop_gradient}
    if own is not None:
        if not isinstance(own, paddle.optimizer.Optimizer):
            raise UsageError(f"optimizer is a {type(own).__name__}; give the engine a plain paddle.optimizer.Optimizer")
        listed = {parameter.name for parameter in obtain_optimizer_parameters_list(own)}
        if strangers := listed - {parameter.name for parameter in parameters.values()}:
            raise UsageError(f"the optimizer has {min(strangers)}, which is not in the model; add it to the model")
        trained = {name: parameter for name, parameter in trained.items() if parameter.name in listed}
    if not any(distributed.gather_json(bool(trained), distributed.pp_group())):
        raise UsageError("every parameter is frozen, so there is nothing to train; narrow frozen_parameters")
    return trained


def _stand_in(tensor: Tensor, name: str) -> EagerParamBase:
    """A parameter in the tensor's memory."""
    parameter = EagerParamBase([1], tensor.dtype, name=name)
    tensor._share_underline_tensor_to(parameter)
    return parameter
