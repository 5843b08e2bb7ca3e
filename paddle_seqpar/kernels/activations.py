"""Activations, plain and gated. Backward keeps only their inputs, in the dtype they came in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor, _C_ops
from paddle.autograd import PyLayer

from ..compat.runtime import without_amp
from ..errors import UsageError
from .device import cast, widen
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
    return _Activate.apply(x, _checked(name))


def gated(gate: Tensor, up: Tensor, name: str) -> Tensor:
    """`activate(gate, name) * up`, in the shape and dtype of `gate`. With silu this is SwiGLU."""
    return _Gated.apply(gate, cast(up, gate.dtype), _checked(name))


def _checked(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise UsageError(f"there is no activation {name!r}; use one of {', '.join(_ACTIVATIONS)}")
    return name


class _Activate(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation_name = name
        with without_amp():
            return cast(_value(widen(x), name), x.dtype)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Tensor:
        (x,) = ctx.saved_tensor()
        with without_amp():
            return cast(_gradient(widen(x), widen(dout), ctx.activation_name), x.dtype)


class _Gated(PyLayer):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, name: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation_name, ctx.frozen = name, (gate.stop_gradient, up.stop_gradient)
        with without_amp():
            return cast(_gated_value(widen(gate), widen(up), name), gate.dtype)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensor()
        with without_amp():
            gradients = _gated_gradients(widen(gate), widen(up), widen(dout), ctx.activation_name)
        return tuple(None if frozen else cast(g, gate.dtype) for g, frozen in zip(gradients, ctx.frozen))


def _value(x: Tensor, name: str) -> Tensor:
    return native.activate(x, None, name) if native.takes(x) else _ACTIVATIONS[name].value(x)


def _gradient(x: Tensor, dout: Tensor, name: str) -> Tensor:
    if native.takes(x, dout):
        return native.activate_grad(x, None, dout, name)[0]
    return _ACTIVATIONS[name].gradient(x, dout)


def _gated_value(gate: Tensor, up: Tensor, name: str) -> Tensor:
    if native.takes(gate, up):
        return native.activate(gate, up, name)
    if name == "silu":
        return _C_ops.swiglu(gate, up)
    return _ACTIVATIONS[name].value(gate) * up


def _gated_gradients(gate: Tensor, up: Tensor, dout: Tensor, name: str) -> tuple[Tensor, Tensor | None]:
    if native.takes(gate, up, dout):
        return native.activate_grad(gate, up, dout, name)
    if name == "silu":
        return _C_ops.swiglu_grad(gate, up, dout)
    activation = _ACTIVATIONS[name]
    return activation.gradient(gate, dout * up), dout * activation.value(gate)
