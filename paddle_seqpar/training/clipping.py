"""The global gradient norm, and the two decisions that follow from it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor, _C_ops

from .. import distributed


class GradientClip:
    """Records the norm, decides whether the step is skipped, and clips. All ranks get the same answers."""

    def __init__(self, max_norm: float) -> None:
        self.max_norm = max_norm
        self.norm = 0.0

    @property
    def skips(self) -> bool:
        return not math.isfinite(self.norm)

    def apply(self, gradients: Sequence[Tensor], counted: Sequence[bool], factor: float) -> None:
        """Multiplies the gradients by `factor` and clips them, in one pass.

        Of all ranks' copies of an element, exactly one must be `counted`.
        """
        squares = [_C_ops.squared_l2_norm(gradient) for gradient, counts in zip(gradients, counted) if counts]
        total = paddle.concat([paddle.zeros([1], "float64"), *(square.astype("float64") for square in squares)])
        self.norm = (
            math.sqrt(distributed.all_reduce(total.sum(keepdim=True), distributed.world_group()).item()) * factor
        )
        if self.skips:
            return
        if 0 < self.max_norm < self.norm:
            factor *= self.max_norm / self.norm
        if factor != 1:
            for gradient in gradients:
                gradient.scale_(factor)
