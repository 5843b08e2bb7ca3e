"""Casts on a CPU in our own C++, ten times as fast as Paddle's. No autograd."""

from __future__ import annotations

import ctypes
import math

import paddle
from paddle import Tensor, _C_ops

from .library import Input, choose, fields

CASTS = {(paddle.float32, paddle.bfloat16), (paddle.bfloat16, paddle.float32), (paddle.float16, paddle.float32)}


class CastArguments(ctypes.Structure):
    _fields_ = fields(inputs="source target", integers="count")


def convert(x: Tensor, dtype: paddle.dtype) -> Tensor:
    """A contiguous x on the host, for one of the `CASTS`."""
    out = _C_ops.empty(x.shape, dtype, x.place)
    choose()[1].run("cast", CastArguments(Input.of(x), Input.of(out), math.prod(x.shape)))
    return out
