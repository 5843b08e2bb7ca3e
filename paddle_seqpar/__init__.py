"""Sequence parallelism and chunked attention for PaddlePaddle.

Names load on first use, so that importing the package, `--help` and `plan` never import Paddle.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_PUBLIC_NAMES: dict[str, tuple[str, ...]] = {
    "comm": ("CommunicationError", "init_fleet", "prepare_fleet"),
    "offload": ("DeviceStore", "DiskStore", "HostStore", "Store"),
    "spec.errors": ("StorageError", "UsageError"),
}
_MODULE_OF = {name: module for module, names in _PUBLIC_NAMES.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULE_OF[name]
    if not module.startswith("spec."):
        import_module(".spec.requirements", __name__).require_paddle()
    globals()[name] = value = getattr(import_module(f".{module}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
