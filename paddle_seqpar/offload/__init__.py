"""Where idle chunks wait: on the device, in pinned host memory or on disk."""

from .choice import open_store
from .disk import DiskStore
from .host import HostStore
from .store import DeviceStore, Store, Ticket

__all__ = ["DeviceStore", "DiskStore", "HostStore", "Store", "Ticket", "open_store"]
