"""What a back end provides to the collectives, and what they give back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

import paddle.distributed as dist
from paddle import Tensor

from ..compat.gloo_timeout import timeout_seconds
from ..errors import CommunicationError

T = TypeVar("T")
U = TypeVar("U")

REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


@contextmanager
def reporting_lost_ranks(ranks: Sequence[int] = ()) -> Iterator[None]:
    """Turns Gloo's errors for a lost peer into CommunicationError; also fit to wrap fleet's own collectives."""
    try:
        yield
    except (RuntimeError, OSError, ValueError) as error:
        if "gloo/transport" not in str(error):
            raise
        raise lost_contact(ranks) from None


def lost_contact(ranks: Sequence[int]) -> CommunicationError:
    peers = " or ".join(str(rank) for rank in ranks if rank != dist.get_rank())
    return CommunicationError(
        f"Rank {dist.get_rank()} lost contact with {f'rank {peers}' if peers else 'another rank'}, which has "
        f"died or did not answer within {timeout_seconds():g} s. If it was only slow, raise ddp_timeout "
        "(in your own program, init_fleet's timeout)."
    )


class Pending(Generic[T]):
    """A collective under way. Leave its input unchanged until `wait` returns."""

    _result: T

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    @staticmethod
    def done(result: U) -> "Pending[U]":
        return Pending(lambda: result)

    def wait(self) -> T:
        if self._finish is not None:
            self._result = self._finish()
            self._finish = None
        return self._result

    def then(self, convert: Callable[[T], U]) -> "Pending[U]":
        return Pending(lambda: convert(self.wait()))


class Queued(Pending[Tensor]):
    """A back end's task, whose result is the first of its tensors.

    The allocator does not know that another stream works on those. So this holds them, and waits even if it is dropped.
    """

    def __init__(self, task: Any, *tensors: Tensor) -> None:
        def finish() -> Tensor:
            task.wait()
            return tensors[0]

        super().__init__(finish)

    def __del__(self) -> None:
        self.wait()


class Transport(Protocol):
    """Collectives on a group of two or more. Tensors are detached, and those named `x` contiguous and not empty."""

    def all_gather(self, x: Tensor) -> Pending[Tensor]:
        """[n] -> [ranks * n]."""

    def reduce_scatter(self, parts: Tensor) -> Pending[Tensor]:
        """[ranks, ...], perhaps strided -> the sum of every rank's `parts[this rank]`."""

    def all_reduce(self, x: Tensor, op: str) -> Pending[Tensor]:
        """[n] -> [n]: `x` itself, overwritten, or a new tensor."""

    def broadcast(self, x: Tensor, root: int) -> Pending[Tensor]:
        """[n], in place."""

    def all_to_all(self, parts: list[Tensor], shapes: list[list[int]]) -> Pending[list[Tensor]]:
        """Sends `parts[r]`, perhaps strided or empty, to rank r, and receives a tensor of `shapes[r]` from it."""
