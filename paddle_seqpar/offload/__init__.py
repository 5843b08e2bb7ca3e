"""Where idle chunks wait: on the device, in pinned host memory or on disk."""

from __future__ import annotations

import os

from ..errors import UsageError
from .chunked_tensor import ChunkedTensor
from .disk import DiskStore
from .host import HostStore
from .store import DeviceStore, Store

__all__ = ["ChunkedTensor", "DeviceStore", "DiskStore", "HostStore", "Offload", "Store", "open_store"]

Offload = str | Store | None


def open_store(offload: Offload, directory: str | os.PathLike[str] | None = None, device_budget: int = 0) -> Store:
    """The store for None, "none", "device", "host" or "disk" (in `directory`); a Store is returned as it is."""
    if isinstance(offload, Store):
        return offload
    name = offload.strip().lower() if isinstance(offload, str) else None
    if offload is None or name in ("none", "device"):
        return DeviceStore()
    if name == "host":
        return HostStore(device_budget)
    if name == "disk":
        return DiskStore(directory, device_budget)
    raise UsageError(f'offload is {offload!r}; use None, "host", "disk" or a Store')
