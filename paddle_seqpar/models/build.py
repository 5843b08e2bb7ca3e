"""From a config to a model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import paddle

from .. import distributed
from ..checkpoint.huggingface import PretrainedWeights
from ..config.architecture import Architecture
from ..config.schema import Config, ConfigSource, load_config
from ..distributed import Mesh
from ..errors import UsageError
from ..offload import open_store
from .bert import Classifier, PretrainingHead
from .block import Settings
from .objectives import CausalLM, Classification, MaskedLM
from .parameters import initialize, placement, set_own_part
from .t5 import T5
from .transformer import Transformer


def build_model(config: ConfigSource, *, weights: bool = True) -> Transformer:
    """The model of a YAML file or mapping, on the mp, sep and pp groups that fleet has now.

    Its weights are those of `model_name_or_path`, or else depend on the config's seed alone. Pass `weights=False` to
    skip them when a checkpoint is about to be loaded. It is ready for `fleet.distributed_model`; under mp, train it
    with `Engine` or call `register_sequence_parallel_allreduce_hooks` on it.
    """
    config = load_config(config)
    architecture, mesh = config.architecture, Mesh.current()
    groups = {"tensor_model": mesh.mp, "sep": mesh.sep, "pipeline_model": mesh.pp}
    for key, group in ((f"{axis}_parallel_size", group) for axis, group in groups.items()):
        if getattr(config, key) not in (1, group.nranks):
            raise UsageError(
                f"the config has {key} {getattr(config, key)}, but fleet's is {group.nranks}; "
                "call init_fleet with the config's degrees first"
            )
    settings = Settings(
        config.chunk_size,
        config.recompute,
        open_store(config.offload, config.offload_dir, config.offload_device_budget),
        config.kernel,
    )
    with _default_dtype(config.dtype):
        model = _new_model(architecture, settings, mesh)
    if weights and config.model_name_or_path:
        _load_pretrained(model, config)
    elif weights:
        initialize(model.named_parameters(), config.seed, architecture.init_std)
    return model


def _new_model(architecture: Architecture, settings: Settings, mesh: Mesh) -> Transformer:
    if architecture.encoder_layers:
        return T5(architecture, settings, mesh)
    if architecture.causal:
        return Transformer(architecture, settings, mesh, CausalLM())
    if not architecture.num_labels:
        return Transformer(architecture, settings, mesh, MaskedLM(), PretrainingHead)
    return Transformer(
        architecture, settings, mesh, Classification(), lambda a, _: Classifier(a, a.num_labels, a.head_dropout)
    )


def _load_pretrained(model: paddle.nn.Layer, config: Config) -> None:
    """Each rank reads its own part of the parameters that it holds."""
    with distributed.agreement(distributed.world_group(), "loading the pretrained weights"):
        pretrained = PretrainedWeights.of(config)
        for name, parameter in model.named_parameters():
            if name in pretrained.fresh:
                initialize([(name, parameter)], config.seed, config.architecture.init_std)
            else:
                set_own_part(parameter, pretrained.read(name, placement(parameter).slices))
    if distributed.world_group().rank == 0:
        pretrained.report()


@contextmanager
def _default_dtype(dtype: str) -> Iterator[None]:
    outer = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype(outer)
