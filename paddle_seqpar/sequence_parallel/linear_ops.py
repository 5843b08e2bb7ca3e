"""The arithmetic of the column and row linears. s is the sequence length and n the group's size."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from .. import distributed, kernels
from ..distributed import Group
from ..distributed.param_group import gradient_sum
from ..errors import UsageError
from ..kernels import autocast_dtype, cast
from .pieces import add


def column_linears(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None,
    group: Group | None,
    axis: int = 0,
    fused: bool = False,
) -> list[Tensor]:
    """x `[s / n, ..., in]` -> one `[s, ..., out / n]` for each weight `[in, out / n]` and bias `[out / n]`.

    One gather along `axis` feeds them all. Only x's shard is kept for backward, which gathers it again.
    """
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    parameters = [parameter for pair in pairs for parameter in pair]
    return list(_ColumnLinears.apply(x, distributed.mp_group(group), axis, fused, *parameters))


def row_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: Group | None, axis: int = 0, fused: bool = False
) -> Tensor:
    """x `[s, ..., in / n]` with weight `[in / n, out]` and bias `[out]` -> `[s / n, ..., out]`, split along `axis`.

    The bias gets the gradient of this rank's tokens only, so mark it as sequence-parallel.
    """
    return _RowLinear.apply(x, weight, bias, distributed.mp_group(group), axis, fused)


class _ColumnLinears(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, axis: int, fused: bool, *parameters: Any) -> tuple[Tensor, ...]:
        x = _remember(ctx, x, parameters, group, axis)
        whole = distributed.all_gather(x, group, axis)
        with kernels.without_amp():
            return tuple(
                kernels.linear(whole, _operand(ctx, weight), _operand(ctx, bias), fused)
                for weight, bias in zip(parameters[::2], parameters[1::2])
            )

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensor()
        weights, biases = ctx.parameters[::2], ctx.parameters[1::2]
        weights_train, biases_train = ctx.trains[::2], ctx.trains[1::2]
        # The gather runs under the matmuls for dx, and dx's reduce-scatter under those for the weights.
        gather = distributed.start_all_gather(x, ctx.group, ctx.axis) if any(weights_train) else None
        with kernels.without_amp():
            dx = _start_input_grad(ctx, dys, weights) if ctx.input_trains else None
            whole = gather.wait() if gather else None
            grads = []
            for dy, weight, bias, weight_trains, bias_trains in zip(dys, weights, biases, weights_train, biases_train):
                grads.append(weight_grad(whole, dy, weight) if weight_trains else None)
                if bias is not None:
                    grads.append(_bias_grad(dy, bias) if bias_trains else None)
        return (cast(dx.wait(), ctx.input_dtype) if dx else None, *grads)


class SPInnerOverlapLinear(PyLayer):
    """x `[s / n, ..., in]` -> `[s, ..., out / n]`: the column linear, under the name of Paddle's overlapping one.

    It always gathers x again in backward, and adds into `main_grad` with the fused op where there is one, so the two
    flags that ask for those change nothing.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        fuse_matmul_bias: bool,
        recompute_allgather: bool,
        mp_fused_linear_param_grad_add: bool,
        model_parallel_group: Group | None,
    ) -> Tensor:
        return _ColumnLinears.forward(
            ctx, x, distributed.mp_group(model_parallel_group), 0, fuse_matmul_bias, weight, bias
        )[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _ColumnLinears.backward(ctx, dy)


class _RowLinear(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, axis: int, fused: bool
    ) -> Tensor:
        x = _remember(ctx, x, (weight, bias), group, axis)
        weight, bias = _operand(ctx, weight), _operand(ctx, bias)
        inside = fused or group.nranks == 1
        with kernels.without_amp():
            # A bias inside the matmul comes before the sum over ranks, so only one of them adds it.
            partial = kernels.linear(x, weight, bias if inside and group.rank == 0 else None, fused)
            out = distributed.reduce_scatter(partial, group, axis)
            return out if inside or bias is None else add(out, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensor()
        (weight, bias), (weight_trains, bias_trains) = ctx.parameters, ctx.trains
        gather = distributed.start_all_gather(dy, ctx.group, ctx.axis) if ctx.input_trains or weight_trains else None
        dx = dweight = None
        with kernels.without_amp():
            dbias = _bias_grad(dy, bias) if bias_trains else None
            whole = gather.wait() if gather else None
            if ctx.input_trains:
                dx = cast(kernels.matmul(whole, _operand(ctx, weight), transpose_b=True), ctx.input_dtype)
            if weight_trains:
                dweight = weight_grad(x, whole, weight)
        return (dx, dweight) if bias is None else (dx, dweight, dbias)


def _remember(ctx: Any, x: Tensor, parameters: Sequence[Any], group: Group, axis: int) -> Tensor:
    """Checks shapes, notes what backward needs, and gives x in the dtype to compute in."""
    if x.ndim < 2 or not -x.ndim <= axis < x.ndim or axis % x.ndim == x.ndim - 1:
        raise UsageError(
            f"The input has shape {list(x.shape)} and its sequence axis is given as {axis}. "
            "The features must come last, and the sequence on an axis before them."
        )
    for weight in parameters[::2]:
        if x.shape[-1] != weight.shape[0]:
            raise UsageError(
                f"The input has {x.shape[-1]} features, but this rank's weight of shape {list(weight.shape)} takes "
                f"{weight.shape[0]}. Check in_features, gather_output and input_is_parallel."
            )
    ctx.group, ctx.axis, ctx.input_dtype, ctx.input_trains = group, axis, x.dtype, not x.stop_gradient
    ctx.parameters = parameters  # not saved tensors: recompute would hand back copies that lack main_grad
    ctx.trains = [parameter is not None and not parameter.stop_gradient for parameter in parameters]
    ctx.autocast = None if x.dtype == paddle.float64 else autocast_dtype()
    x = _operand(ctx, x)
    ctx.save_for_backward(x)
    return x


def _operand(ctx: Any, x: Any) -> Any:
    return x if x is None or ctx.autocast is None else cast(x, ctx.autocast)


def _start_input_grad(ctx: Any, dys: Sequence[Tensor], weights: Sequence[Tensor]) -> distributed.Pending[Tensor]:
    total = None
    for dy, weight in zip(dys, weights):
        term = kernels.matmul(dy, _operand(ctx, weight), transpose_b=True)
        total = term if total is None else add(total, term)
    return distributed.start_reduce_scatter(total, ctx.group, ctx.axis)


def weight_grad(x: Tensor, dy: Tensor, weight: Tensor) -> Tensor | None:
    """From x `[..., in]` and dy `[..., out]`. None if it went into the weight's float32 sum."""
    x, dy = (each.reshape([-1, each.shape[-1]]) for each in (x, dy))
    total = gradient_sum(weight)
    if total is None:
        return cast(kernels.matmul(kernels.widen(x), dy, transpose_a=True), weight.dtype)
    kernels.add_matmul(total, x, dy, transpose_a=True)
    return None


def _bias_grad(dy: Tensor, bias: Tensor) -> Tensor:
    rows = kernels.widen(dy).reshape([-1, dy.shape[-1]])
    return cast(rows.sum(0, dtype=kernels.accumulator_dtype(dy)), bias.dtype)
