"""The ops other than attention, against their formulas in numpy. Gradients come from differences of those formulas."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from ... import distributed, kernels
from ...chunked.loss import chunked_cross_entropy
from ...context_parallel.delta_net import gated_delta_rule
from ...context_parallel.layout import SequenceLayout
from ...kernels.grouped import Routes
from ...kernels.updates import adamw_
from ...models.feed_forwards.experts import grouped_linear
from ...sequence_parallel.linear_ops import column_linear
from .probe import Probe, computed_dtypes, draw_leaves, on_device, on_host, worst_error

_TOKENS, _WIDTH, _COLUMNS = 5, 16, 11
_EPSILON, _STEP = 1e-5, 1e-5
_ANGLES = np.arange(_TOKENS * _WIDTH // 2).reshape(1, _TOKENS, -1) * 0.37
_LABELS = np.array([3, 0, -100, _COLUMNS - 1, 3])
_EXPERTS = np.array([[0, 2], [3, 0], [2, 3], [0, 3], [3, 0]])  # of each token; one is idle
_ROWS, _WEIGHT = (_TOKENS, _WIDTH), (_WIDTH, _COLUMNS)


class _Op(NamedTuple):
    shapes: Sequence[Sequence[int]]
    ours: Callable[..., Tensor]
    formula: Callable[..., np.ndarray]


def _rms_scaled(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + _EPSILON)


def _rotary(interleaved: bool) -> _Op:
    def ours(x: Tensor) -> Tensor:
        cos, sin = (on_device(table(_ANGLES), "float32") for table in (np.cos, np.sin))
        return kernels.rotate(x, cos, sin, interleaved)

    def formula(x: np.ndarray) -> np.ndarray:
        real, imaginary = (x[..., ::2], x[..., 1::2]) if interleaved else np.split(x, 2, -1)
        turned = (real + 1j * imaginary) * np.exp(1j * _ANGLES)[:, :, None]
        return np.stack([turned.real, turned.imag], -1 if interleaved else -2).reshape(x.shape)

    return _Op([(1, _TOKENS, 2, _WIDTH)], ours, formula)


def _cross_entropy(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    logits, labels = x[_LABELS >= 0] @ weight, _LABELS[_LABELS >= 0]
    return np.mean(np.logaddexp.reduce(logits, 1) - logits[np.arange(labels.size), labels])


def _our_delta_rule(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    layout = SequenceLayout(_TOKENS, 3, distributed.solo_group(), "interleaved")
    return gated_delta_rule(q, k, v, -0.1 * kernels.precise(a).square(), kernels.precise(b).sigmoid(), layout, scale=1)


def _delta_rule(q: np.ndarray, k: np.ndarray, v: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    state, outs = np.zeros((q.shape[-1], v.shape[-1])), []
    for query, key, value, of_decay, of_beta in zip(*(x[0, :, 0] for x in (q, k, v, a, b))):
        state = state * np.exp(-0.1 * of_decay**2)
        state = state + np.outer(key, value - key @ state) / (1 + np.exp(-of_beta))
        outs.append(query @ state)
    return np.reshape(outs, v.shape)


_OPS = {
    "RMSNorm": _Op([_ROWS, [_WIDTH]], partial(kernels.rms_norm, eps=_EPSILON), lambda x, gain: _rms_scaled(x) * gain),
    "LayerNorm": _Op(
        [_ROWS, [_WIDTH], [_WIDTH]],
        partial(kernels.layer_norm, eps=_EPSILON),
        lambda x, gain, bias: _rms_scaled(x - x.mean(-1, keepdims=True)) * gain + bias,
    ),
    "rotary": _rotary(False),
    "interleaved rotary": _rotary(True),
    "SwiGLU": _Op(
        [_ROWS, _ROWS], partial(kernels.gated, name="silu"), lambda gate, up: gate * up / (1 + np.exp(-gate))
    ),
    "linear": _Op(
        [_ROWS, _WEIGHT, [_COLUMNS]],
        lambda x, weight, bias: column_linear(x, weight, bias, distributed.solo_group(), fused=True),
        lambda x, weight, bias: x @ weight + bias,
    ),
    "gated delta rule": _Op([*[(1, _TOKENS, 1, _WIDTH)] * 3, *[(1, _TOKENS, 1)] * 2], _our_delta_rule, _delta_rule),
    "experts' linear": _Op(
        [_ROWS, (4, _WIDTH, 8)],
        lambda x, stack: grouped_linear(x, stack, Routes(_EXPERTS, 4), spreads=True, collects=True),
        lambda x, stack: np.einsum("ti,teio->to", x, stack[_EXPERTS]),
    ),
    "cross entropy": _Op(
        [_ROWS, _WEIGHT],
        lambda x, w: chunked_cross_entropy(
            x, w, paddle.to_tensor(_LABELS), chunk_size=2, group=distributed.solo_group()
        ),
        _cross_entropy,
    ),
}


def tokenwise_probes() -> Iterator[Probe]:
    for name, op in _OPS.items():
        for dtype in computed_dtypes():
            yield Probe(name, dtype, partial(_error, op, dtype), kernels.kernel_tolerance(dtype))
    yield Probe("AdamW", "float32", _update_error, kernels.kernel_tolerance("float32"))


def _update_error() -> float:
    """The training steps further on have this op on both sides, so they cannot tell."""
    weight, gradient, mean, root = (x.detach() for x in draw_leaves([_ROWS] * 4, "float32"))
    rate, (beta1, beta2), decay = 0.5, (0.8, 0.9), 0.3
    new_mean = beta1 * on_host(mean) + (1 - beta1) * on_host(gradient)
    new_square = beta2 * on_host(root) ** 2 + (1 - beta2) * on_host(gradient) ** 2
    direction = new_mean / (1 - beta1) / (np.sqrt(new_square / (1 - beta2)) + _EPSILON)
    wanted = on_host(weight) * (1 - rate * decay) - rate * direction
    state = {"moment1": mean, "moment2": root * root}
    for n, beta in enumerate((beta1, beta2), 1):
        state[f"beta{n}_pow_acc"] = paddle.to_tensor([beta], "float32", paddle.CPUPlace())
    adamw_(weight, gradient, 1, state, rate, (beta1, beta2), _EPSILON, decay)
    return worst_error([weight, mean, state["moment2"]], [wanted, new_mean, new_square])


def _error(op: _Op, dtype: str) -> float:
    inputs = draw_leaves(op.shapes, dtype)
    arrays, out = [on_host(x) for x in inputs], op.ours(*inputs)
    dout = on_device(np.asarray(np.random.default_rng(1).standard_normal(out.shape)), out.dtype)
    out.backward(dout)
    weights = on_host(dout)
    slopes = [_slopes(lambda: np.sum(op.formula(*arrays) * weights), array) for array in arrays]
    return worst_error([out, *(x.grad for x in inputs)], [np.asarray(op.formula(*arrays)), *slopes])


def _slopes(total: Callable[[], float], array: np.ndarray) -> np.ndarray:
    """The gradient of `total()` by an array that it reads."""
    slopes = np.zeros_like(array)
    for place, value in np.ndenumerate(array.copy()):
        for step in (_STEP, -_STEP):
            array[place] = value + step
            slopes[place] += total() / (2 * step)
        array[place] = value
    return slopes
