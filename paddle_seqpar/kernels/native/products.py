"""Matrix products in our own C++, plain and by expert. They read any float type, and write float32. No autograd."""

from __future__ import annotations

import ctypes

import numpy as np
import paddle
from paddle import Tensor

from ..library import FLOAT_TYPES, Input, available, choose, expect, fields

_FEW_ROWS = 4  # kFewRows in csrc/few_rows.h


class ProductArguments(ctypes.Structure):
    _fields_ = fields(inputs="a b", pointers="c", integers="rows columns depth transpose_a transpose_b adds")


class GroupedArguments(ctypes.Structure):
    _fields_ = fields(
        inputs="x y stack", pointers="x_tokens y_tokens edges", integers="experts inputs outputs transposed outer"
    )


def is_fastest(rows: int) -> bool:
    """For a plain product. With many rows it only ties with oneDNN under AVX2, and has not been timed on Intel."""
    return available() and (rows <= _FEW_ROWS or choose()[0] == "avx512bf16")


def is_fastest_by_expert() -> bool:
    """Other libraries need the rows copied first. The generic build is too narrow to gain from that."""
    return available() and choose()[0] != "generic"


def gemm(a: Tensor, b: Tensor, sizes: tuple[int, int, int], flips: tuple[bool, bool], out: Tensor, adds: bool) -> None:
    """As `onednn.gemm`, but a and b may differ in dtype."""
    choose()[1].run("product", ProductArguments(Input.of(a), Input.of(b), out.data_ptr(), *sizes, *flips, adds))


def multiply_by_expert(
    sides: tuple[Tensor, Tensor],
    tokens: tuple[Tensor | None, Tensor | None],
    stack: Tensor,
    sizes: list[int],
    transposed: bool = False,
    outer: bool = False,
) -> None:
    """With `sides` x and y: y becomes x times the stack or, with `outer`, the stack gains x transposed times y.

    A side that has `tokens` is indexed by them, and y is then added to.
    """
    edges, (inputs, outputs) = np.cumsum([0, *sizes], dtype=np.int64), (side.shape[1] for side in sides)
    shapes = [[sum(sizes) if own is None else side.shape[0], side.shape[1]] for side, own in zip(sides, tokens)]
    shapes.append([len(sizes), *((outputs, inputs) if transposed else (inputs, outputs))])
    written = "the stack" if outer else "y"
    tensors = [
        expect(name, x, shape, (paddle.float32,) if name == written else FLOAT_TYPES)
        for name, x, shape in zip(("x", "y", "the stack"), (*sides, stack), shapes)
    ]
    pointers = [*(None if own is None else own.data_ptr() for own in tokens), edges.ctypes.data]
    arguments = GroupedArguments(*map(Input.of, tensors), *pointers, len(sizes), inputs, outputs, transposed, outer)
    choose()[1].run("grouped_product", arguments)
