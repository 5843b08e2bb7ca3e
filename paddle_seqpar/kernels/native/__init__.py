"""Our own C++ kernels for the CPU. Installing the package builds them if there is a compiler."""

from .attention import NativeKernel
from .library import available, instruction_sets

__all__ = ["NativeKernel", "available", "instruction_sets"]
