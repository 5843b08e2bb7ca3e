"""The gated delta rule and its convolution, in our own C++. `kernels/recurrent.py` describes the arguments."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from ...errors import UsageError
from ..delta_rule import DeltaRule
from ..library import FLOAT_TYPES, Input, choose, expect, fields


class DeltaRuleArguments(ctypes.Structure):
    _fields_ = fields(
        inputs="q k v dout",
        pointers="g beta depth state out dstate dq dk dv dg dbeta",
        integers="batch tokens key_heads heads key_dim value_dim first_head group_size l2_norm",
        reals="scale",
    )


class ConvolutionArguments(ctypes.Structure):
    _fields_ = fields(pointers="x weight dout depth out dx dweight", integers="batch tokens channels taps")


class NativeRecurrentKernel:
    name = "native"

    def __init__(self, instruction_set: str | None = None) -> None:
        self.library = choose(instruction_set)[1]

    def delta_rule(self, rule: DeltaRule, inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        out, state = _like(inputs[2]), state.clone()
        self._delta_rule("forward", rule, inputs, state, out=out.data_ptr())
        return out, state

    def delta_rule_grad(
        self, rule: DeltaRule, inputs: Sequence[Tensor], state: Tensor, dout: Tensor, dstate: Tensor
    ) -> list[Tensor]:
        dout = expect("dout", dout, inputs[2].shape, FLOAT_TYPES)
        grads = [*map(_like, inputs), expect("dstate", dstate, state.shape).clone()]
        pointers = {name: x.data_ptr() for name, x in zip(("dq", "dk", "dv", "dg", "dbeta", "dstate"), grads)}
        self._delta_rule("backward", rule, inputs, state, dout=Input.of(dout), **pointers)
        return grads

    def convolve(self, x: Tensor, weight: Tensor, depth: np.ndarray) -> Tensor:
        out = paddle.empty([*depth.shape, x.shape[2]], paddle.float32)
        self._convolve(x, weight, depth, out=out)
        return out

    def convolve_grad(self, x: Tensor, weight: Tensor, depth: np.ndarray, dout: Tensor) -> list[Tensor]:
        dx, dweight = _like(x), _like(weight)
        self._convolve(x, weight, depth, dout=expect("dout", dout, [*depth.shape, x.shape[2]]), dx=dx, dweight=dweight)
        return [dx, dweight]

    def _delta_rule(self, way: str, rule: DeltaRule, inputs: Sequence[Tensor], state: Tensor, **more: Any) -> None:
        depth, heads, key_heads = _checked(rule.depth), rule.heads.queries.size, rule.heads.keys.size
        (batch, tokens), key_dim, value_dim = depth.shape, inputs[0].shape[-1], inputs[2].shape[-1]
        q, k = (expect(name, x, [batch, tokens, key_heads, key_dim], FLOAT_TYPES) for name, x in zip("qk", inputs))
        v = expect("v", inputs[2], [batch, tokens, heads, value_dim], FLOAT_TYPES)
        g, beta = (expect(name, x, [batch, tokens, heads]) for name, x in zip(("g", "beta"), inputs[3:]))
        state = expect("the state", state, [batch, heads, key_dim, value_dim])
        arguments = DeltaRuleArguments(
            *map(Input.of, (q, k, v)),
            g=g.data_ptr(),
            beta=beta.data_ptr(),
            depth=depth.ctypes.data,
            state=state.data_ptr(),
            batch=batch,
            tokens=tokens,
            key_heads=key_heads,
            heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            first_head=rule.heads.queries.start,
            group_size=rule.heads.group_size,
            l2_norm=rule.l2_norm,
            scale=rule.scale,
            **more,
        )
        self.library.run(f"delta_rule_{way}", arguments)

    def _convolve(self, x: Tensor, weight: Tensor, depth: np.ndarray, **tensors: Tensor) -> None:
        depth, (taps, channels) = _checked(depth), weight.shape
        batch, tokens = depth.shape
        tensors["x"] = expect("x", x, [batch, taps - 1 + tokens, channels])
        tensors["weight"] = expect("the weight", weight, [taps, channels])
        pointers = {name: each.data_ptr() for name, each in tensors.items()}
        sizes = {"batch": batch, "tokens": tokens, "channels": channels, "taps": taps}
        self.library.run("convolve", ConvolutionArguments(depth=depth.ctypes.data, **pointers, **sizes))


def _checked(depth: np.ndarray) -> np.ndarray:
    if not depth.size:
        raise UsageError("the native kernel needs at least one token")
    return np.ascontiguousarray(depth, np.int32)


def _like(x: Tensor) -> Tensor:
    return paddle.empty(x.shape, paddle.float32)
