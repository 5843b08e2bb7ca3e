"""From a config to a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import paddle

from .. import comm
from ..offload import open_store
from ..spec.config import ConfigSource, load_config
from ..spec.errors import UsageError
from .decoder import Decoder, Settings
from .parameters import initialize


def build_model(config: ConfigSource) -> Decoder:
    """The model of a YAML file or mapping, on the mp and sep groups that fleet has now.

    Its weights depend on the config's seed alone. It is ready for `fleet.distributed_model`; under mp, train it with
    `Engine` or call `register_sequence_parallel_allreduce_hooks` on it.
    """
    config = load_config(config)
    architecture = config.architecture
    for key, group in (("tensor_model_parallel_size", comm.mp_group()), ("sep_parallel_size", comm.sep_group())):
        if getattr(config, key) not in (1, group.nranks):
            raise UsageError(
                f"the config has {key} {getattr(config, key)}, but fleet's is {group.nranks}; "
                "call init_fleet with the config's degrees first"
            )
    settings = Settings(
        config.chunk_size, config.recompute, open_store(config.offload, config.offload_dir), config.kernel
    )
    with _default_dtype("bfloat16" if config.bf16 else "float16" if config.fp16 else "float32"):
        model = Decoder(architecture, settings)
    initialize(model, config.seed, architecture.init_std)
    return model


@contextmanager
def _default_dtype(dtype: str) -> Iterator[None]:
    outer = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype(outer)
