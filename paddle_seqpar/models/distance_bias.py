"""T5's positions: a learned bias on each attention score, which depends only on the distance."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor, nn

from .. import distributed
from ..config.architecture import Architecture, DistanceBuckets
from ..kernels import precise, upload
from ..planning.masks import Span
from .layers import replicated


def bucket_of(distances: np.ndarray, buckets: DistanceBuckets, causal: bool) -> np.ndarray:
    """A distance is the key's place less the query's. Near ones have a bucket each, and far ones share log-sized ones.

    Two-way attention spends the upper half of the buckets on the keys that come later.
    """
    count = buckets.count if causal else buckets.count // 2
    sizes, near = (-distances).clip(0) if causal else np.abs(distances), count // 2
    growth = np.log(sizes.clip(near) / near) / np.log(buckets.max_distance / near)
    far = near + (growth * (count - near) + 1e-9).astype(np.int64)  # a bucket's edge can round to just below itself
    return np.where(sizes < near, sizes, far.clip(max=count - 1)) + (0 if causal else count * (distances > 0))


class DistanceBias(nn.Layer):
    """One table for all the layers of a stack. Each pipeline stage with some of those has a copy."""

    def __init__(self, architecture: Architecture, causal: bool, is_copy: bool) -> None:
        super().__init__()
        self.buckets: DistanceBuckets = architecture.buckets  # type: ignore[assignment]
        self.causal = causal
        self.weight = replicated(self, [self.buckets.count, architecture.num_heads])
        self.weight.is_firstly_shared = not is_copy

    def forward(self, distances: Span) -> Tensor:
        """-> float32 `[heads / mp, distances.size]`."""
        mp = distributed.mp_group()
        own_heads = precise(self.weight).t().split(mp.nranks)[mp.rank]
        return paddle.index_select(own_heads, upload(bucket_of(np.arange(*distances), self.buckets, self.causal)), 1)
