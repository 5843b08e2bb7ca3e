"""Our own C++ kernels for the CPU. Installing the package builds them if there is a compiler."""

from ..library import available, instruction_sets
from .attention import NativeKernel

__all__ = ["NativeKernel", "available", "instruction_sets"]
