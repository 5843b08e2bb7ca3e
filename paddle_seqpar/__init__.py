"""Sequence parallelism and chunked attention for PaddlePaddle."""
