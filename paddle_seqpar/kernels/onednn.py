"""Matrix products on a CPU, by the oneDNN that Paddle ships. No autograd.

It picks its code by instruction set, where Paddle's MKL and numpy's OpenBLAS go by the processor's name. Each call runs
on one thread of our own, as OpenMP's threads spin while they wait, which is very slow on shared cores.
"""

from __future__ import annotations

import functools
from ctypes import c_char, c_float, c_int64, c_void_p

import paddle
from paddle import Tensor

from ..compat.onednn import library, single_threaded
from ..schedule.masks import Span
from .threads import in_parts

_BFLOAT16_INSTRUCTIONS = 0xE7  # dnnl_cpu_isa_avx512_core_bf16; later sets have these bits too
_SMALLEST_PRODUCT = 2**24  # multiply-adds that repay waking a thread


def available() -> bool:
    return library() is not None


@functools.cache
def has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 numbers into float32 sums."""
    return available() and library().dnnl_get_effective_cpu_isa() & _BFLOAT16_INSTRUCTIONS == _BFLOAT16_INSTRUCTIONS


def gemm(a: Tensor, b: Tensor, sizes: tuple[int, int, int], flips: tuple[bool, bool], out: Tensor, adds: bool) -> None:
    """float32 `out` becomes a times b, or `adds` that. All are contiguous; a and b are both float32 or bfloat16.

    `sizes` are the rows, the columns and the depth, and `flips` say whether a and b are transposed.
    """
    function = library().dnnl_sgemm if a.dtype == paddle.float32 else library().dnnl_gemm_bf16bf16f32
    (m, n, k), (transpose_a, transpose_b), width = sizes, flips, a.element_size()
    (a_at, b_at, out_at), a_pitch, b_pitch = (x.data_ptr() for x in (a, b, out)), a.shape[-1], b.shape[-1]

    @single_threaded()
    def part(span: Span) -> None:
        rows, columns = (span, Span(0, n)) if m >= n else (Span(0, m), span)
        _check(
            function(
                *(c_char(b"T" if transposed else b"N") for transposed in (transpose_a, transpose_b)),
                *map(c_int64, (rows.size, columns.size, k)),
                c_float(1),
                c_void_p(a_at + width * rows.start * (1 if transpose_a else a_pitch)),
                c_int64(a_pitch),
                c_void_p(b_at + width * columns.start * (b_pitch if transpose_b else 1)),
                c_int64(b_pitch),
                c_float(adds),
                c_void_p(out_at + 4 * (rows.start * n + columns.start)),
                c_int64(n),
            )
        )

    in_parts(part, max(m, n), m * n * k // _SMALLEST_PRODUCT)


def _check(status: int) -> None:
    if status:
        raise (MemoryError if status == 1 else RuntimeError)(f"oneDNN failed with status {status}")
