"""From an `offload` setting to a store."""

from __future__ import annotations

import os

from ..errors import UsageError
from .disk import DiskStore
from .host import HostStore
from .store import DeviceStore, Store


def open_store(offload: str | Store | None, directory: str | os.PathLike[str] | None = None) -> Store:
    """The store for None, "none", "device", "host" or "disk" (in `directory`); a Store is returned as it is."""
    if isinstance(offload, Store):
        return offload
    name = offload.strip().lower() if isinstance(offload, str) else None
    if offload is None or name in ("none", "device"):
        return DeviceStore()
    if name == "host":
        return HostStore()
    if name == "disk":
        return DiskStore(directory)
    raise UsageError(f'offload is {offload!r}; use None, "host", "disk" or a Store')
