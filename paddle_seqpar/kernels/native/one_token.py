"""Attention of one new token, in our own C++. The tiled kernel would spend its time packing keys that it reads once."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from paddle import Tensor

from ..device import host_empty, host_floats
from ..interface import KeyValue, SoftmaxState
from ..library import FLOAT_TYPES, Input, available, choose, expect, fields


class CachedKeys(ctypes.Structure):
    _fields_ = fields(inputs="k v", integers="rows keys")


class OneTokenArguments(ctypes.Structure):
    _fields_ = fields(
        inputs="q",
        pointers="parts out lse",
        integers="part_count hidden rows heads kv_heads dim value_dim",
        reals="scale",
    )


def takes(q: Tensor) -> bool:
    return q.shape[1] == 1 and 0 not in q.shape and host_floats(q) and available()


def attend(q: Tensor, parts: Sequence[KeyValue], hidden: int, scale: float) -> SoftmaxState:
    """q `[rows, 1, heads, dim]` sees all but the first `hidden` keys of the parts.

    Each k and v is `[rows or 1, keys, key/value heads, dim]`, and those heads serve equally many of q's.
    """
    (rows, _, heads, dim), (_, _, kv_heads, value_dim) = q.shape, parts[0][1].shape
    q, kept, table = expect("q", q, [rows, 1, heads, dim], FLOAT_TYPES), [], (CachedKeys * len(parts))()
    for n, (k, v) in enumerate(parts):
        own_rows, keys, *_ = k.shape
        sizes = [1 if own_rows == 1 else rows, keys, kv_heads]
        kept.append((expect("k", k, [*sizes, dim], FLOAT_TYPES), expect("v", v, [*sizes, value_dim], FLOAT_TYPES)))
        table[n] = CachedKeys(*map(Input.of, kept[n]), own_rows, keys)
    out, lse = host_empty([rows, 1, heads, value_dim]), host_empty([rows, heads, 1])
    pointers = ctypes.addressof(table), out.data_ptr(), lse.data_ptr()
    arguments = OneTokenArguments(
        Input.of(q), *pointers, len(parts), hidden, rows, heads, kv_heads, dim, value_dim, scale
    )
    choose()[1].run("attend_one_token", arguments)
    return SoftmaxState(out, lse)
