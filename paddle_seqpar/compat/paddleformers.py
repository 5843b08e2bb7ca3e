"""Patches that PaddleFormers 1.2 needs, and its private names. tests/integrations/ runs them on the real package."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor
from paddle.distributed import collective
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import sequence_parallel_utils


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`owner.name(...)` becomes `wrapper(original, ...)`. Doing it again replaces the wrapper."""
    original = getattr(owner, name)
    original = getattr(original, "unpatched", original)

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    vars(patched)["unpatched"] = original
    # The metaclass of its models drops `return_dict` and the like from calls to a `forward` that is set on them.
    (type.__setattr__ if isinstance(owner, type) else setattr)(owner, name, patched)


def correct_trainer() -> None:
    module = import_module("paddleformers.trainer.trainer")
    # Evaluating a LoRAModel uses this name, which is imported only with PaddleFleet.
    vars(module).setdefault("GPTModel", type("GPTModel", (), {}))
    around(module.Trainer, "_wrap_distributed_optimizer", _wrap_plain_optimizer)


def _wrap_plain_optimizer(wrap: Callable[..., Any], trainer: Any, optimizer: Any) -> Any:
    """To log the gradient norm it looks inside the wrapper of amp_master_grad, even when there is none."""
    if not hasattr(optimizer, "_inner_opt"):
        trainer.optimizer = SimpleNamespace(_inner_opt=optimizer)
    return wrap(trainer, optimizer)


def skip_cuda_calls() -> None:
    """Its trainer makes these calls to accumulate, save and resume. On a CPU they raise, and have nothing to do."""
    paddle.device.synchronize = lambda device=None: None
    Tensor.cuda = lambda tensor, *_, **__: tensor


def run_parallel_layers_with(
    *,
    all_gather: Callable[[Tensor], Tensor],
    reduce_scatter: Callable[[Tensor], Tensor],
    sum_in_forward: Callable[[Tensor], Tensor],
    sum_in_backward: Callable[[Tensor], Tensor],
    gather_columns: Callable[[Tensor], Tensor],
    look_up: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """Fleet's tensor-parallel layers, and the LoRA layers built on them, call ops that a CPU lacks."""
    vars(sequence_parallel_utils).update(all_gather=all_gather, reduce_scatter=reduce_scatter)
    for module in (mp_ops, collective):
        module._mp_allreduce = lambda x, **_: sum_in_forward(x)
        module._c_identity = lambda x, **_: sum_in_backward(x)
        module._c_concat = lambda x, **_: gather_columns(x)
        module._c_lookup_table = lambda table, ids, start_index, **_: look_up(ids - start_index, table)
