"""Attention on one pair of chunks through Paddle's flash-attention ops. None of this has run on a GPU yet."""

from .attention import CudaKernel
from .support import fastest_kernel, obstacle

__all__ = ["CudaKernel", "fastest_kernel", "obstacle"]
