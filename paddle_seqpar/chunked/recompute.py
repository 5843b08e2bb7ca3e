"""Recompute a block in backward, without running its attention again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from ..context_parallel.fpdt import Offload
from ..context_parallel.tape import Tape, running_tape
from ..errors import UsageError
from ..offload import Store, open_store
from ..streaming.arguments import Arguments
from ..streaming.conditions import Conditions
from ..streaming.job import Job
from ..streaming.operands import Cut
from ..streaming.piecewise import Piecewise


class StreamedBlock(nn.Layer):
    """A block that is one chunk loop, whose forward takes `recompute` and `offload`.

    It keeps what `recompute` keeps, and in backward has only one chunk's activations at a time.
    """


def recompute(
    fn: Callable[..., Any],
    *args: Any,
    offload: Offload = None,
    use_reentrant: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`fn(*args, **kwargs)`, keeping only its tensor arguments and its attention's outputs and log-sum-exps.

    Those wait in the `offload` store, if there is one. Backward runs `fn` again with the same dropout, and there each
    `fpdt_attention` or `FPDTAttention` in it returns what it kept. `use_reentrant` and `preserve_rng_state` are there
    so that a call of fleet's `recompute` carries over; they change nothing.
    """
    if isinstance(fn, StreamedBlock):
        return fn(*args, recompute=True, offload=offload, **kwargs)
    if not paddle.is_grad_enabled() or running_tape():  # an outer call already covers this one
        return fn(*args, **kwargs)
    tape, arguments = Tape(open_store(offload)), Arguments((args, kwargs), wanted=Tensor.is_floating_point)
    nests: list[Arguments] = []

    def block(_: int, *tensors: Tensor) -> Sequence[Tensor]:
        args, kwargs = arguments.filled(tensors)
        with tape.running():
            nests[:] = [Arguments(fn(*args, **kwargs), wanted=Tensor.is_floating_point)]
        outputs = nests[0].take_tensors()
        if not outputs:
            raise UsageError("fn must return float tensors, alone or in tuples, lists, dicts or dataclasses")
        return outputs

    outputs = _Recompute(fn, block, [Cut(x) for x in arguments.take_tensors()], tape.store).run()
    return nests[0].filled(outputs)


class _Recompute(Job):
    def __init__(
        self, fn: Callable[..., Any], block: Callable[..., Sequence[Tensor]], operands: Sequence[Cut], store: Store
    ) -> None:
        super().__init__([fn], operands, store, recompute=True)
        self.conditions = Conditions(local=False)  # the block draws just what it would without recompute
        self._block = Piecewise(self, "block", block, operands)

    def forward(self) -> list[Tensor]:
        return self._block.forward(0)

    def backward(self, grads: Sequence[Tensor]) -> None:
        self._block.backward(0, grads)
        self._block.free(0)
