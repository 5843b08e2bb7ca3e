"""Strict stand-ins for what only a GPU has, so that the package's real CUDA-side code runs on a CPU.

    with pretend_gpu(capability=(9, 0)) as gpu:
        ...                   # attention takes the cuda kernel, collectives the NCCL transport, offload a copy stream
    gpu.count("flash_attn")   # `gpu.events` has every call, copy, wait and host synchronisation, in order

They follow Paddle's source, not a run on a GPU. What a GPU would refuse or get wrong raises `Violation`.
"""

from .gpu import Event, Violation
from .pretend import pretend_gpu

__all__ = ["Event", "Violation", "pretend_gpu"]
