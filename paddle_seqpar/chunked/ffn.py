"""Any token-wise layer, a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from ..context_parallel.fpdt import Offload
from ..context_parallel.layout import positive_int
from ..errors import UsageError
from ..kernels import device_kind, narrow
from ..offload import Store, open_store
from ..planning.masks import Span
from ..planning.order import cut_into, default_piece_size
from ..sequence_parallel.pieces import Assembly
from ..streaming.arguments import Arguments
from ..streaming.job import Job
from ..streaming.lookahead import fetched_ahead
from ..streaming.operands import Operand, operands_beside
from ..streaming.piecewise import Piecewise


def chunked_ffn(
    fn: Callable[..., Any],
    x: Tensor,
    *extras: Tensor,
    chunk_size: int | None = None,
    axis: int = -2,
    per_token: Sequence[bool] | None = None,
    offload: Offload = None,
) -> Any:
    """`fn(x, *extras)` for an `fn` that treats each token alone, on `chunk_size` of this rank's tokens at a time.

    Only the inputs are kept, in the `offload` store if there is one; backward runs each chunk again, with the same
    dropout. Dropout differs between chunks and ranks.

    Args:
        fn: a layer or function that returns a tensor, or a tuple of them, with its tokens along the same axis.
        x: `[batch, tokens, hidden]` or flat `[tokens, hidden]`. For `[tokens, batch, hidden]`, pass `axis=0`.
        extras: tensors, which get their gradients. One as long as x along the axis is cut with it. Any other, such as
            adaLN's `[batch, 1, hidden]`, goes whole to every chunk. `per_token`, a bool for each, overrides that, and
            is needed for a float table `[tokens, ...]` that has no batch axis.
    """
    if not isinstance(x, Tensor) or not -x.ndim <= axis < x.ndim:
        given = f"shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise UsageError(f"x must be a tensor with tokens along axis {axis}, got {given}")
    size = default_piece_size(device_kind()) if chunk_size is None else positive_int(chunk_size, "chunk_size")
    if not x.shape[axis]:
        return fn(x, *extras)
    axis %= x.ndim
    spans = cut_into(x.shape[axis], size)
    nests: list[Arguments] = []

    def on_piece(index: int, *pieces: Tensor) -> Sequence[Tensor]:
        nests[:] = [Arguments(fn(*pieces))]
        outputs = nests[0].take_tensors()
        if not outputs or any(y.ndim <= axis or y.shape[axis] != spans[index].size for y in outputs):
            shapes = [list(y.shape) for y in outputs]
            raise UsageError(f"fn must return tensors with {spans[index].size} tokens along axis {axis}, got {shapes}")
        return outputs

    operands = operands_beside(x, extras, axis, spans, per_token)
    outputs = _ChunkedFfn(fn, on_piece, operands, axis, spans, open_store(offload)).run()
    return nests[0].filled(outputs)


class _ChunkedFfn(Job):
    def __init__(
        self,
        fn: Callable[..., Any],
        on_piece: Callable[..., Sequence[Tensor]],
        operands: Sequence[Operand],
        axis: int,
        spans: Sequence[Span],
        store: Store,
    ) -> None:
        super().__init__([fn], operands, store, recompute=True)
        self._function = Piecewise(self, "ffn", on_piece, operands)
        self._axis, self._spans = axis, spans

    def forward(self) -> list[Tensor]:
        results: dict[int, Assembly] = {}
        for index in range(len(self._spans)):
            for number, piece in enumerate(self._function.forward(index)):
                results.setdefault(number, Assembly(self._axis, self._spans)).add(index, piece)
        return [result.take() for result in results.values()]

    def backward(self, grads: Sequence[Tensor]) -> None:
        for index in fetched_ahead(range(len(self._spans)), self._function.prefetch):
            self._function.backward(index, [narrow(grad, self._axis, self._spans[index]) for grad in grads])
            self._function.free(index)
