"""Sequence parallelism and chunked attention for PaddlePaddle.

Names load on first use, so that importing the package, `--help` and `plan` never import Paddle.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_PUBLIC_NAMES: dict[str, tuple[str, ...]] = {
    "comm": ("CommunicationError", "init_fleet", "prepare_fleet"),
    "offload": ("DeviceStore", "DiskStore", "HostStore", "Store"),
    "sequence.hooks": (
        "create_fused_allreduce_gradient_hook",
        "create_non_fused_allreduce_gradient_hook",
        "is_sequence_parallel_parameter",
        "mark_as_sequence_parallel_parameter",
        "register_sequence_parallel_allreduce_hooks",
    ),
    "sequence.linear": (
        "ColumnSequenceParallelLinear",
        "RowSequenceParallelLinear",
        "SPInnerOverlapLinear",
        "is_fused_linear_param_grad_add_supported",
        "is_fused_matmul_bias_supported",
    ),
    "sequence.ops": (
        "AllGatherOp",
        "GatherOp",
        "MPScale",
        "ReduceScatterOp",
        "ScatterOp",
        "all_gather",
        "reduce_scatter",
        "scatter",
    ),
    "sequence.vocab": ("VocabParallelEmbedding", "vocab_parallel_cross_entropy"),
    "attention.functional": ("fpdt_attention",),
    "attention.layer": ("FPDTAttention",),
    "attention.registry": ("paddleformers_attention",),
    "attention.rotary": ("RotaryEmbedding",),
    "attention.ulysses": ("DistributedAttention", "all_to_all"),
    "chunked.ffn": ("chunked_ffn",),
    "chunked.loss": ("chunked_cross_entropy",),
    "chunked.recompute": ("recompute",),
    "models": ("build_model",),
    "sequence.batch": ("shard_batch",),
    "sequence.row_indices": ("document_ids_from_row_indices",),
    "sequence.layout": ("SequenceLayout",),
    "streaming.conditions": ("local_rng",),
    "training": ("Engine", "TrainStep", "evaluate", "export", "load_weights", "train"),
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
