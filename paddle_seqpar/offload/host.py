"""The store in host memory."""

from __future__ import annotations

import logging
from functools import cache

from paddle import Tensor

from . import transfers
from .store import Fetch, InPlace, Slot, Store


class HostStore(Store):
    """Keeps tensors in host memory. On a GPU that memory is pinned, and copies overlap compute."""

    def _keep(self, tensor: Tensor) -> Slot:
        link = transfers.link_of(tensor)
        if link.is_host:
            _say_it_saves_nothing()
            return InPlace(tensor)
        return _OnHost(tensor, link)


class _OnHost:
    def __init__(self, tensor: Tensor, link: transfers.Link) -> None:
        self._link = link
        self._host = link.to_host(tensor).tensor

    def start_fetch(self) -> Fetch:
        return self._link.to_device(self._host)

    def fetch_now(self) -> Tensor:
        return self.start_fetch()()


@cache
def _say_it_saves_nothing() -> None:
    logging.getLogger("paddle_seqpar").warning(
        "Host offload saves nothing on a CPU, whose tensors are already in host memory; use disk offload instead"
    )
