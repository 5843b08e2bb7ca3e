"""Attention on one pair of chunks through Paddle's flash-attention ops. None of this has run on a GPU yet."""

from .attention import CudaKernel
from .support import choose, obstacle

__all__ = ["CudaKernel", "choose", "obstacle"]
