"""Ordinary ops in half precision, which a GPU has and a CPU lacks: computed in float32, then rounded."""

import paddle
from paddle import _C_ops

from .gpu import require

_HALF = (paddle.float16, paddle.bfloat16)
_ARITHMETIC = "matmul add subtract multiply scale gather gather_nd index_select where layer_norm"
_ACTIVATIONS = "silu silu_grad gelu gelu_grad relu relu_grad swiglu swiglu_grad"
_METHODS = "__add__ __radd__ __sub__ __mul__ __rmul__ __truediv__ __matmul__ sum clip sigmoid"
_NEVER_MIXED = ("matmul", "__matmul__", "where", "swiglu", "swiglu_grad", "silu_grad", "gelu_grad", "relu_grad")


def _rounding(name, op):
    def run(*args, **kwargs):
        dtypes = {x.dtype for x in args if isinstance(x, paddle.Tensor) and x.is_floating_point()}
        if not dtypes & set(_HALF):
            return op(*args, **kwargs)
        require(len(dtypes) == 1 or name not in _NEVER_MIXED, f"{name} of mixed dtypes {dtypes}")
        wide = [x.astype("float32") if isinstance(x, paddle.Tensor) and x.dtype in _HALF else x for x in args]
        result = op(*wide, **kwargs)
        if len(dtypes) > 1 or kwargs.get("dtype"):
            return result
        (dtype,) = dtypes
        return result.astype(dtype) if isinstance(result, paddle.Tensor) else [x.astype(dtype) for x in result]

    return run


def install(patch):
    for owner, names in ((_C_ops, _ARITHMETIC), (_C_ops, _ACTIVATIONS), (paddle.Tensor, _METHODS), (paddle, "matmul")):
        for name in names.split():
            patch.setattr(owner, name, _rounding(name, getattr(owner, name)))
    add = _rounding("add_", paddle.add)
    real_add_ = _C_ops.add_

    def add_(x, y):
        return paddle.assign(add(x, y), x) if x.dtype in _HALF else real_add_(x, y)

    real_concat = _C_ops.concat

    def concat(parts, axis, out=None):
        if parts[0].dtype != paddle.bfloat16 or all(part.stop_gradient for part in parts):
            return real_concat(parts, axis, out=out)
        return real_concat([part.astype("float32") for part in parts], axis).astype("bfloat16")  # for its backward

    patch.setattr(_C_ops, "add_", add_)
    patch.setattr(_C_ops, "concat", concat)
