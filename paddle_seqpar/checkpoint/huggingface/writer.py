"""Writing parameters as transformers stores them, with one shard in memory at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ...errors import UsageError
from .files import INDEX_NAME, SINGLE_NAME
from .names import Weight, stored_shape

DTYPES = {"float32": np.dtype(np.float32), "bfloat16": np.dtype(ml_dtypes.bfloat16), "float16": np.dtype(np.float16)}

Read = Callable[[Weight], np.ndarray]


def write_weights(folder: Path, tensors: dict[str, list[Weight]], read: Read, dtype: str, shard_bytes: int) -> None:
    """`tensors` is a name table by stored name, and `read` gives a whole parameter. No tensor is split over shards."""
    sizes = {name: math.prod(stored_shape(parts)) * DTYPES[dtype].itemsize for name, parts in tensors.items()}
    shards = _deal(sizes, shard_bytes)
    file_of = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else SINGLE_NAME
        try:
            save_file({name: _stored(tensors[name], read, dtype) for name in names}, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
        file_of.update(dict.fromkeys(names, file))
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": file_of}
        (folder / INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n")


def _deal(sizes: dict[str, int], limit: int) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = limit
        shards[-1].append(name)
        room -= size
    return shards


def _stored(parts: Sequence[Weight], read: Read, dtype: str) -> np.ndarray:
    whole = np.concatenate([read(part) for part in parts], axis=-1) if parts[1:] else read(parts[0])
    largest = max(whole.max(), -whole.min())
    if largest > float(ml_dtypes.finfo(DTYPES[dtype]).max):
        raise UsageError(f"{parts[0].stored} holds {largest:.3g}, too large for {dtype}; choose a wider --export_dtype")
    return (whole.T if parts[0].transposed else whole).astype(DTYPES[dtype], order="C", copy=False)
