"""An output folder: who may write there, and which checkpoints it holds. It needs no Paddle."""

from __future__ import annotations

import fcntl
import itertools
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..config.files import check_writable
from ..config.schema import Config
from ..errors import StorageError, UsageError
from .manifest import check_files, read_manifest

LOCK_NAME = ".lock"
METRICS_NAME = "metrics.jsonl"
TENSORBOARD_NAME = "tensorboard"

logger = logging.getLogger("paddle_seqpar")


def checkpoint_path(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def partial_path(checkpoint: Path) -> Path:
    """Where a checkpoint lies while it is being written or deleted, so that nobody takes it for a whole one."""
    return checkpoint.with_name(f".{checkpoint.name}.partial")


def checkpoints(output_dir: Path) -> dict[int, Path]:
    """By step, oldest first."""
    names = (re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name) for path in output_dir.glob("checkpoint-*"))
    return dict(sorted((int(name[1]), output_dir / name[0]) for name in names if name))


def find_checkpoint(config: Config) -> Path | None:
    """The checkpoint that a config means: `resume_from_checkpoint`, else the latest in `output_dir`, else none."""
    if config.resume_from_checkpoint not in (None, "latest"):
        return Path(str(config.resume_from_checkpoint))
    found = checkpoints(config.output_dir) if config.output_dir else {}
    if config.resume_from_checkpoint and not found:
        raise UsageError(
            f"resume_from_checkpoint is latest, but output_dir ({config.output_dir}) holds no checkpoint; "
            "correct output_dir, or remove resume_from_checkpoint to start afresh"
        )
    return found[max(found)] if found else None


def check_run(config: Config) -> None:
    """Refuses a training run whose folder is busy or holds another run, or whose checkpoint is missing or cut short."""
    folder = output_dir(config)
    if os.path.lexists(folder / LOCK_NAME):
        with locked(folder):
            pass
    checkpoint_to_resume(config)


def output_dir(config: Config) -> Path:
    if config.output_dir is None:
        raise UsageError("training needs output_dir; set it in the config or pass --output_dir")
    check_writable(config.output_dir, "output_dir")
    return config.output_dir


def checkpoint_to_resume(config: Config) -> Path | None:
    folder = output_dir(config)
    resumed = find_checkpoint(config) if config.resume_from_checkpoint else None
    if resumed:
        check_files(resumed, read_manifest(resumed), with_optimizer=True)
    found = checkpoints(folder)
    if found and not config.overwrite_output_dir and not _lies_in(resumed, folder):
        raise UsageError(
            f"output_dir {folder} already holds {found[max(found)].name} of another run; continue it with "
            "--resume_from_checkpoint latest, delete it with --overwrite_output_dir true, or choose another output_dir"
        )
    return resumed


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock however its holder ends, so a lock is never stale."""
    with writing(f"use output_dir {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / LOCK_NAME).open("a")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"output_dir {folder} is in use by another run; wait for it, or choose another") from None
        except OSError as error:
            logger.warning(f"{folder} cannot be locked ({error.strerror}), so a second run there would go unnoticed")
        yield


def make_room(folder: Path, resumed: Path | None, step: int) -> None:
    """Leaves in the folder only what leads up to `step`. `checkpoint_to_resume` has checked that the user wants it."""
    with writing(f"clear {folder}"):
        for leftover in folder.glob(".checkpoint-*.partial"):
            shutil.rmtree(leftover)
        if not _lies_in(resumed, folder):
            for old in checkpoints(folder).values():
                _delete(old)
            (folder / METRICS_NAME).unlink(missing_ok=True)
            for events in (folder / TENSORBOARD_NAME).glob("events.out.tfevents.*"):
                events.unlink()
        elif later := [path for at, path in checkpoints(folder).items() if at > step]:
            aside = next(path for n in itertools.count(1) if not (path := folder / f"superseded-{n}").exists())
            aside.mkdir()
            if (folder / METRICS_NAME).exists():
                shutil.copy(folder / METRICS_NAME, aside)
            for path in later:
                path.rename(aside / path.name)
            logger.warning(f"Moved the checkpoints after step {step} to {aside}, as this run will write those steps")


def prune(folder: Path, keep: int | None) -> None:
    with writing(f"delete old checkpoints in {folder}"):
        for path in list(checkpoints(folder).values())[:-keep] if keep else ():
            _delete(path)


def make_durable(path: Path) -> None:
    """Returns once a file's bytes, or a folder's names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(action: str) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"cannot {action}: {error.strerror or error}; check the disk's free space and permissions"
        ) from None


def _lies_in(checkpoint: Path | None, folder: Path) -> bool:
    return checkpoint is not None and any(checkpoint.samefile(path) for path in checkpoints(folder).values())


def _delete(checkpoint: Path) -> None:
    if checkpoint.is_symlink():
        checkpoint.unlink()
    else:
        shutil.rmtree(checkpoint.rename(partial_path(checkpoint)))
