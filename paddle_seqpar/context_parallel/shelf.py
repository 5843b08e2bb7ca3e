"""Where one attention call keeps its tiles."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from paddle import Tensor

from ..offload import DeviceStore, Store, Ticket


class Shelf:
    """Groups of tensors in a store, by kind and place."""

    def __init__(self, store: Store) -> None:
        self._store, self._device = store, DeviceStore()
        self._tickets: dict[tuple[str, Hashable], list[Ticket]] = {}

    def put(self, kind: str, place: Hashable, tensors: Sequence[Tensor], needed_now: bool = False) -> None:
        store = self._device if needed_now else self._store
        self._tickets[kind, place] = [store.put(x) for x in tensors]

    def prefetch(self, kinds: Sequence[str], place: Hashable) -> None:
        """Start fetching those of the kinds that are here."""
        for kind in kinds:
            for ticket in self._tickets.get((kind, place), ()):
                ticket.prefetch()

    def get(self, kind: str, place: Hashable) -> list[Tensor]:
        return [ticket.get() for ticket in self._tickets[kind, place]]

    def take(self, kind: str, place: Hashable) -> list[Tensor]:
        """Remove the tensors, which the caller may then write to. Empty if there are none."""
        return [ticket.take() for ticket in self._tickets.pop((kind, place), ())]

    def free(self, kinds: Sequence[str], place: Hashable) -> None:
        for kind in kinds:
            for ticket in self._tickets.pop((kind, place), ()):
                ticket.free()
