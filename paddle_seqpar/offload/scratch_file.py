"""One nameless file that holds many tensors' bytes, and reuses the space of those that are freed."""

from __future__ import annotations

import bisect
import logging
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ..errors import StorageError

_PAGE = 4096  # writing part of a page makes the system read the rest first


class ScratchFile:
    """The system deletes it when it is closed, however the process ends. It grows to the peak of what is live."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with self._explained("create a file"):
            directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, dir=directory, prefix="paddle_seqpar-")  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        _warn_if_in_memory(directory)
        self._gaps: list[tuple[int, int]] = []  # (start, stop), in order and never touching
        self._end = 0
        self._released: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()

    def reserve(self, nbytes: int) -> int:
        """The offset of the first free space that is large enough."""
        size = _whole_pages(nbytes)
        with self._lock:
            while self._released:
                self._add_gap(*self._released.popleft())
            for index, (start, stop) in enumerate(self._gaps):
                if stop - start >= size:
                    self._gaps[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                    return start
            self._end += size
            return self._end - size

    def release(self, offset: int, nbytes: int) -> None:
        # The garbage collector calls this on any thread at any moment, so it must not take the lock.
        self._released.append((offset, offset + _whole_pages(nbytes)))

    def write(self, data: memoryview, offset: int) -> None:
        with self._explained("write"):
            while data:
                count = os.pwrite(self._file.fileno(), data, offset)
                data, offset = data[count:], offset + count

    def read_into(self, data: memoryview, offset: int) -> None:
        with self._explained("read"):
            while data:
                count = os.preadv(self._file.fileno(), [data], offset)
                if not count:
                    raise OSError("the file is shorter than what was written")
                data, offset = data[count:], offset + count

    def _add_gap(self, start: int, stop: int) -> None:
        index = bisect.bisect(self._gaps, (start, stop))
        if index < len(self._gaps) and self._gaps[index][0] == stop:
            _, stop = self._gaps.pop(index)
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start, _ = self._gaps.pop(index)
        if stop == self._end:
            self._end = start
        else:
            self._gaps.insert(index, (start, stop))

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"disk offload could not {action} in {self.directory}: {error.strerror or error}; "
                "set offload_dir to a writable folder on a disk with enough free space"
            ) from error


def _whole_pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE) * _PAGE


@cache
def _warn_if_in_memory(directory: Path) -> None:
    mounts = Path("/proc/self/mountinfo")
    if not mounts.exists():
        return
    device = directory.stat().st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    kinds = {line.split(b" - ")[1].split()[0] for line in mounts.read_bytes().splitlines() if line.split()[2] == number}
    if kinds & {b"tmpfs", b"ramfs"}:
        logging.getLogger("paddle_seqpar").warning(
            "%s is kept in memory (tmpfs), so offloading to it saves no host memory; set offload_dir to a real disk",
            directory,
        )
