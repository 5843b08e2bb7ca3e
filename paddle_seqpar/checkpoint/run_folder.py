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
from .manifest import MANIFEST_NAME, check_files, read_manifest

LOCK_NAME = ".lock"
METRICS_NAME = "metrics.jsonl"
LOG_NAME = "train.log"
_BOARD_LOGS = {"tensorboard": "events.out.tfevents.*", "visualdl": "vdlrecords.*.log"}
_EARLIER_METRICS = ".metrics-of-earlier-run.jsonl"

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


def warn_of_no_checkpoint(config: Config) -> None:
    """With a mistyped output_dir, the untrained model's results would pass for the trained one's."""
    folder = config.output_dir
    if folder is None:
        return
    cause, remedy = "holds no checkpoint" if os.path.isdir(folder) else "does not exist", "correct output_dir"
    if os.path.isfile(folder / MANIFEST_NAME):
        cause, remedy = "is a checkpoint, not a run's folder", "give it as --resume_from_checkpoint"
    weights = (
        f"the pretrained weights of {config.model_name_or_path}" if config.model_name_or_path else "random weights"
    )
    logger.warning(
        f"output_dir {folder} {cause}, so {weights} are used, without your training; for a trained model, {remedy}"
    )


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
    if found and not config.overwrite_output_dir and not lies_in(resumed, folder):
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


def outdated_checkpoints(folder: Path, resumed: Path | None, step: int) -> list[Path]:
    """Those that do not lead up to `step`. They stay until `replace_outdated` has the first one of the new run."""
    first = step + 1 if lies_in(resumed, folder) else 0
    return [path for at, path in checkpoints(folder).items() if at >= first]


def tidy_up(folder: Path) -> None:
    """Undoes what an earlier run left unfinished: a save, a deletion, or the replacing of another run."""
    with writing(f"clear {folder}"):
        for leftover in folder.glob(".*checkpoint-*.partial"):
            shutil.rmtree(leftover)
        if (folder / _EARLIER_METRICS).exists():
            (folder / _EARLIER_METRICS).replace(folder / METRICS_NAME)


def keep_earlier_metrics(folder: Path) -> None:
    """The metrics of outdated checkpoints stay as long as those do."""
    with writing(f"copy {folder / METRICS_NAME}"):
        (folder / METRICS_NAME).touch()
        shutil.copy((folder / METRICS_NAME).replace(folder / _EARLIER_METRICS), folder / METRICS_NAME)


def replace_outdated(outdated: list[Path], checkpoint: Path, delete: bool) -> None:
    """Puts the new checkpoint, which is whole at its `partial_path`, in the place of the outdated ones."""
    folder = checkpoint.parent
    with writing(f"replace the earlier checkpoints in {folder}"):
        aside = unused_path(folder, "superseded")
        aside.mkdir()
        for path in filter(os.path.lexists, reversed(outdated)):
            path.rename(aside / path.name)
        (folder / _EARLIER_METRICS).rename(aside / METRICS_NAME)
        partial_path(checkpoint).rename(checkpoint)
        make_durable(folder)
        if delete:
            shutil.rmtree(aside.rename(partial_path(outdated[0])))
        else:
            logger.warning(f"Moved {', '.join(path.name for path in outdated)} to {aside}, as this run replaces them")


def delete_board_logs(folder: Path) -> None:
    for board, pattern in _BOARD_LOGS.items():
        with writing(f"clear {folder / board}"):
            for log in (folder / board).glob(pattern):
                log.unlink()


def unused_path(folder: Path, stem: str) -> Path:
    return next(path for n in itertools.count(1) if not os.path.lexists(path := folder / f"{stem}-{n}"))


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


def lies_in(checkpoint: Path | None, folder: Path) -> bool:
    return checkpoint is not None and any(checkpoint.samefile(path) for path in checkpoints(folder).values())


def _delete(checkpoint: Path) -> None:
    if checkpoint.is_symlink():
        checkpoint.unlink()
    else:
        shutil.rmtree(checkpoint.rename(partial_path(checkpoint)))
