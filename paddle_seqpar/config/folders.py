"""Folders that a run will write to."""

import os
from pathlib import Path

from ..errors import UsageError


def check_writable(folder: Path, key: str) -> None:
    """Refuses a folder that can be neither written to nor made, without making it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UsageError(f"{key} is {folder}, but {nearest} is not a writable folder; choose another")
