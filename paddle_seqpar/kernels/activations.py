"""Activations, plain and gated. Backward keeps only their inputs, in the dtype they came in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor, _C_ops

from ..compat.runtime import without_amp
from ..errors import UsageError
from .device import Op, cast, widen
from .native import tokenwise as native


class _Activation(NamedTuple):
    value: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor, Tensor], Tensor]  # from the input and the output's gradient


def _silu_gradient(x: Tensor, dout: Tensor) -> Tensor:
    x = x.clip(min=-80.0)  # the slope is nothing by then, and Paddle's CPU kernel gives NaN below -88
    return _C_ops.silu_grad(x, _C_ops.silu(x), dout)


_ACTIVATIONS = {
    "silu": _Activation(lambda x: _C_ops.silu(x), _silu_gradient),
    "gelu": _Activation(lambda x: _C_ops.gelu(x, False), lambda x, dout: _C_ops.gelu_grad(x, dout, False)),
    "gelu_tanh": _Activation(lambda x: _C_ops.gelu(x, True), lambda x, dout: _C_ops.gelu_grad(x, dout, True)),
    "relu": _Activation(lambda x: _C_ops.relu(x), lambda x, dout: _C_ops.relu_grad(x, dout)),
}


def activate(x: Tensor, name: str) -> Tensor:
    """The activation `name` (silu, gelu, gelu_tanh or relu) of each element of x."""
    return _Activate.run(x, None, _checked(name))


def gated(gate: Tensor, up: Tensor, name: str) -> Tensor:
    """`activate(gate, name) * up`, in the shape and dtype of `gate`. With silu this is SwiGLU."""
    return _Activate.run(gate, cast(up, gate.dtype), _checked(name))


def _checked(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise UsageError(f"there is no activation {name!r}; use one of {', '.join(_ACTIVATIONS)}")
    return name


class _Activate(Op):
    """The activation of x, times `up` if there is one."""

    @staticmethod
    def value(x: Tensor, up: Tensor | None, name: str) -> Tensor:
        wide, up = widen(x), None if up is None else widen(up)
        if native.takes(wide, up):
            return cast(native.activate(wide, up, name), x.dtype)
        with without_amp():
            return cast(_by_paddle(name, wide, up), x.dtype)

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor | None, name: str) -> Tensor:
        inputs = [x] if up is None else [x, up]
        ctx.save_for_backward(*inputs)
        ctx.activation_name, ctx.frozen = name, [each.stop_gradient for each in inputs]
        return _Activate.value(x, up, name)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensor()
        with without_amp():
            gradients = _gradients(ctx.activation_name, widen(dout), *map(widen, inputs))
        return tuple(None if frozen else cast(g, inputs[0].dtype) for g, frozen in zip(gradients, ctx.frozen))


def _by_paddle(name: str, x: Tensor, up: Tensor | None) -> Tensor:
    if up is None:
        return _ACTIVATIONS[name].value(x)
    return _C_ops.swiglu(x, up) if name == "silu" else _ACTIVATIONS[name].value(x) * up


def _gradients(name: str, dout: Tensor, x: Tensor, up: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    if native.takes(x, up, dout):
        return native.activate_grad(x, up, dout, name)
    value, gradient = _ACTIVATIONS[name]
    if up is None:
        return gradient(x, dout), None
    return _C_ops.swiglu_grad(x, up, dout) if name == "silu" else (gradient(x, dout * up), dout * value(x))
