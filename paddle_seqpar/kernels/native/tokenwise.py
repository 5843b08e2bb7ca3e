"""float32 token-wise ops in our own C++, where Paddle's CPU kernels are many times slower. No autograd.

The public functions in the modules above call these when `takes` says so.
"""

from __future__ import annotations

import ctypes
import math

import paddle
from paddle import Tensor

from ..device import fast_paths_apply, host_empty
from ..library import available, choose, expect, fields

_CURVES = ("silu", "gelu", "gelu_tanh", "relu")  # in the order of Curve in csrc/activations.h


class ActivationArguments(ctypes.Structure):
    _fields_ = fields(pointers="x up dout out dx dup", integers="count curve")


class NormArguments(ctypes.Structure):
    _fields_ = fields(pointers="x weight bias dout out dx dweight dbias", integers="rows columns centred", reals="eps")


class RotationArguments(ctypes.Structure):
    _fields_ = fields(pointers="x cos sin out", integers="rows heads dim angle_rows pairs interleaved")


class SoftmaxArguments(ctypes.Structure):
    _fields_ = fields(pointers="logits lse labels weights", integers="rows columns valid_columns")


def takes(*tensors: Tensor | None) -> bool:
    """Whether the functions here can stand in for Paddle's ops on these tensors."""
    return fast_paths_apply(*tensors) and available()


def activate(x: Tensor, up: Tensor | None, name: str) -> Tensor:
    """The activation `name` of x, times `up` of the same shape if it is given."""
    out = _like(x)
    tensors = {**_shaped(x.shape, x=x, up=up), "out": out}
    _run("activate", ActivationArguments, tensors, count=math.prod(x.shape), curve=_CURVES.index(name))
    return out


def activate_grad(x: Tensor, up: Tensor | None, dout: Tensor, name: str) -> tuple[Tensor, Tensor | None]:
    """The gradients of x and `up`; the second is None without `up`."""
    dx, dup = _like(x), None if up is None else _like(x)
    tensors = {**_shaped(x.shape, x=x, up=up, dout=dout), "dx": dx, "dup": dup}
    _run("activate", ActivationArguments, tensors, count=math.prod(x.shape), curve=_CURVES.index(name))
    return dx, dup


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    """LayerNorm if `centred` and RMSNorm if not, of x `[..., hidden]`; weight and bias are `[hidden]`."""
    out, hidden = _like(x), x.shape[-1]
    tensors = {**_shaped(x.shape, x=x), **_shaped([hidden], weight=weight, bias=bias), "out": out}
    _run(
        "norm_forward",
        NormArguments,
        tensors,
        rows=math.prod(x.shape) // hidden,
        columns=hidden,
        centred=centred,
        eps=eps,
    )
    return out


def norm_grad(x: Tensor, weight: Tensor, dout: Tensor, eps: float, centred: bool) -> list[Tensor]:
    """The gradients of x, the weight and the bias."""
    gradients, hidden = {"dx": _like(x), "dweight": _like(weight), "dbias": _like(weight)}, x.shape[-1]
    tensors = {**_shaped(x.shape, x=x, dout=dout), **_shaped([hidden], weight=weight), **gradients}
    _run(
        "norm_backward",
        NormArguments,
        tensors,
        rows=math.prod(x.shape) // hidden,
        columns=hidden,
        centred=centred,
        eps=eps,
    )
    return list(gradients.values())


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x `[batch, tokens, heads, dim]` turned by cos and sin `[batch or 1, tokens, at most dim / 2]`."""
    (batch, tokens, heads, dim), out = x.shape, _like(x)
    angle_batch, pairs = 1 if cos.shape[0] == 1 else batch, min(cos.shape[-1], dim // 2)
    tensors = {**_shaped(x.shape, x=x), **_shaped([angle_batch, tokens, pairs], cos=cos, sin=sin), "out": out}
    sizes = {"rows": batch * tokens, "heads": heads, "dim": dim, "angle_rows": angle_batch * tokens, "pairs": pairs}
    _run("rotate", RotationArguments, tensors, interleaved=interleaved, **sizes)
    return out


def row_logsumexp(logits: Tensor, valid_columns: int) -> Tensor:
    """`[n]`, over the first `valid_columns` of logits `[n, v]`."""
    lse = paddle.empty(logits.shape[:1], paddle.float32)
    _run_on_logits("row_logsumexp", logits, valid_columns, {"lse": lse})
    return lse


def softmax_grad(logits: Tensor, valid_columns: int, lse: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """`(softmax - onehot) * weights`, written over logits `[n, v]` if they are contiguous."""
    labels = expect("labels", labels, logits.shape[:1], (paddle.int64,))
    tensors = {**_shaped(labels.shape, lse=lse, weights=weights), "labels": labels}
    return _run_on_logits("softmax_grad", logits, valid_columns, tensors)


def _run_on_logits(operation: str, logits: Tensor, valid_columns: int, tensors: dict[str, Tensor]) -> Tensor:
    (rows, columns), logits = logits.shape, expect("logits", logits, logits.shape)
    sizes = {"rows": rows, "columns": columns, "valid_columns": max(0, min(valid_columns, columns))}
    _run(operation, SoftmaxArguments, {**tensors, "logits": logits}, **sizes)
    return logits


def _like(x: Tensor) -> Tensor:
    return host_empty(x.shape)


def _shaped(shape: list[int], **tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: expect(name, x, shape) for name, x in tensors.items() if x is not None}


def _run(operation: str, structure: type[ctypes.Structure], tensors: dict[str, Tensor], **numbers: float) -> None:
    pointers = {name: x.data_ptr() for name, x in tensors.items() if x is not None}
    choose()[1].run(operation, structure(**pointers, **numbers))
