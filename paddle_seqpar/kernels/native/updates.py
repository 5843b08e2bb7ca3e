"""The update of float32 weights in our own C++, on all threads. Each function writes into contiguous tensors."""

from __future__ import annotations

import ctypes
import math

import paddle
from paddle import Tensor

from ..library import Input, choose, expect, fields


class AdamWArguments(ctypes.Structure):
    _fields_ = fields(
        pointers="weight moment1 moment2 gradient",
        integers="count",
        reals="factor rate beta1 beta2 power1 power2 epsilon decay",
    )


class FollowArguments(ctypes.Structure):
    _fields_ = fields(inputs="weight", pointers="master", integers="count")


def adamw_(weight: Tensor, moments: list[Tensor], gradient: Tensor, *settings: float) -> None:
    """`settings` are the reals of `AdamWArguments`."""
    tensors = [expect("the optimizer's state", x, weight.shape) for x in (weight, *moments, gradient)]
    choose()[1].run("adamw", AdamWArguments(*(x.data_ptr() for x in tensors), math.prod(weight.shape), *settings))


def follow_(master: Tensor, weight: Tensor) -> None:
    weight = expect("the weight", weight, master.shape, (paddle.bfloat16,))
    choose()[1].run("follow", FollowArguments(Input.of(weight), master.data_ptr(), math.prod(master.shape)))
