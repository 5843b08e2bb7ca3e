"""Finds the compiled library for this processor, and calls into it."""

from __future__ import annotations

import ctypes
import functools
import os
import warnings
from pathlib import Path

import paddle
from paddle import Tensor

from ..errors import UsageError
from .threads import thread_count

INTERFACE_VERSION = 5
INSTRUCTION_SET_VARIABLE = "PADDLE_SEQPAR_ISA"
FLOAT_TYPES = (paddle.float32, paddle.float16, paddle.bfloat16)  # in the order of Type in native/csrc/arrays.h
_NARROWEST_FIRST = ("generic", "avx2", "avx512", "avx512bf16")


class Input(ctypes.Structure):
    """A contiguous tensor that the library reads as float32. The caller keeps the tensor alive."""

    _fields_ = (("data", ctypes.c_void_p), ("type", ctypes.c_int64))

    @classmethod
    def of(cls, x: Tensor) -> Input:
        return cls(x.data_ptr(), FLOAT_TYPES.index(x.dtype))


def fields(**names_by_kind: str) -> list[tuple[str, type]]:
    """The `_fields_` of a structure, from space-separated names, in the order given."""
    kinds = {
        "inputs": Input,
        "pointers": ctypes.c_void_p,
        "integers": ctypes.c_int64,
        "unsigned": ctypes.c_uint64,
        "reals": ctypes.c_double,
    }
    return [(name, kinds[kind]) for kind, names in names_by_kind.items() for name in names.split()]


class Library:
    """One build of native/csrc/library.cpp."""

    def __init__(self, path: Path) -> None:
        self.functions = ctypes.CDLL(str(path))
        if self.functions.seqpar_interface_version() != INTERFACE_VERSION:
            raise OSError(f"{path} was built from another version of the source")

    def run(self, operation: str, arguments: ctypes.Structure) -> None:
        """Run `operation` on `thread_count()` threads, without the GIL."""
        if getattr(self.functions, f"seqpar_{operation}")(ctypes.byref(arguments), ctypes.c_int64(thread_count())):
            raise MemoryError(f"no memory is left for the native {operation}; use a smaller chunk_size")


def path_of(name: str) -> Path:
    """Where setup.py puts the library `name`, if it could build it."""
    return Path(__file__).with_name("native") / f"{name}.kernels.so"


@functools.cache
def _open(instruction_set: str) -> Library | None:
    path = path_of(instruction_set)
    if not path.exists():
        return None
    try:
        return Library(path)
    except OSError as error:
        warnings.warn(f"the native kernel is not used: {error}; install paddle_seqpar again", stacklevel=2)
        return None


def instruction_sets() -> list[str]:
    """The builds that exist and that this processor can run, fastest first."""
    generic = _open("generic")
    level = generic.functions.seqpar_processor_level() if generic else 0
    return [name for name in reversed(_NARROWEST_FIRST[:level]) if _open(name)]


def available() -> bool:
    """Whether the native kernel was built when the package was installed."""
    return _open("generic") is not None


def choose(instruction_set: str | None = None) -> tuple[str, Library]:
    """The build asked for, else the one that PADDLE_SEQPAR_ISA names, else the fastest; with its name."""
    return _chosen(instruction_set, os.environ.get(INSTRUCTION_SET_VARIABLE, ""))


def obstacle() -> str:
    """Why the native kernel is not `available`, and the remedy."""
    if path_of("generic").exists():
        return "the native kernel was built from another version, or does not load; install paddle_seqpar again"
    return "the native kernel is not built; install a C++17 compiler, then install paddle_seqpar again"


@functools.cache
def _chosen(instruction_set: str | None, variable: str) -> tuple[str, Library]:
    usable = instruction_sets()
    if not usable:
        raise UsageError(obstacle())
    name = (instruction_set or variable).strip().lower() or usable[0]
    library = _open(name) if name in usable else None
    if library is None:
        source = "instruction_set" if instruction_set else INSTRUCTION_SET_VARIABLE
        raise UsageError(f"{source} is {name!r}, but this machine runs only {', '.join(usable)}; choose one of those")
    return name, library


def expect(name: str, x: Tensor, shape: list[int], dtypes: tuple[paddle.dtype, ...] = (paddle.float32,)) -> Tensor:
    """`x`, contiguous, after the checks that make it safe to hand its address to the library."""
    if x.shape != shape or x.dtype not in dtypes or not x.place.is_cpu_place():
        raise UsageError(
            f"the native kernel needs {name} on the CPU as {' or '.join(map(str, dtypes))} {list(shape)}, "
            f"got {x.dtype} {list(x.shape)} on {x.place}"
        )
    return x if x.is_contiguous() else x.contiguous()
