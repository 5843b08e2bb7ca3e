import itertools

import numpy as np
import paddle
import pytest

import paddle_seqpar as sp
from paddle_seqpar import distributed
from tests.ranks import on_ranks, run_on_ranks

layouts = pytest.mark.parametrize("layout", [{}, {"sep": 2}, {"sep": 4}], ids=str)
VOCAB_SIZES = (8, 5)  # 5 on four ranks leaves the last with padding only


def share(whole, group, axis, fill):
    padding = [(0, 0)] * whole.ndim
    padding[axis] = (0, -whole.shape[axis] % group.nranks)
    return np.split(np.pad(whole, padding, constant_values=fill), group.nranks, axis)[group.rank]


def check_embedding():
    group, rng = distributed.sep_group(), np.random.default_rng(0)
    paddle.set_default_dtype("float64")
    for vocab, axis in itertools.product(VOCAB_SIZES, (None, 0, 1)):
        weight, ids, dy = rng.normal(size=[vocab, 3]), rng.integers(0, vocab, [4, 8]), rng.normal(size=[4, 8, 3])
        dweight = np.zeros_like(weight)
        np.add.at(dweight, ids, dy)
        expected, dy = (t if axis is None else share(t, group, axis, 0) for t in (weight[ids], dy))
        layer = sp.VocabParallelEmbedding(vocab, 3, mp_group=group, sequence_axis=axis)
        layer.weight.set_value(share(weight, group, 0, 99))
        y = layer(paddle.to_tensor(ids))
        y.backward(paddle.to_tensor(dy))
        np.testing.assert_array_equal(y.numpy(), expected)
        np.testing.assert_allclose(layer.weight.grad.numpy(), share(dweight, group, 0, 0), atol=1e-12)
    paddle.set_default_dtype("float32")


def check_cross_entropy():
    group, rng = distributed.sep_group(), np.random.default_rng(0)
    for vocab, dtype, ignored in itertools.product(VOCAB_SIZES, ("float64", "float32", "bfloat16"), (-100, 0)):
        logits = paddle.to_tensor(rng.normal(200, 3, [2, 7, vocab])).astype(dtype).astype("float64").numpy()
        labels, scale = rng.integers(0, vocab, [2, 7]), rng.normal(size=[2, 7])
        labels[0, :3] = ignored
        counted, onehot = labels != ignored, labels[..., None] == np.arange(vocab)
        log_p = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
        dlogits = (np.exp(log_p) - onehot) * (scale * counted)[..., None]

        local = paddle.to_tensor(share(logits, group, 2, 999)).astype(dtype).requires_grad_()
        before = local.numpy().copy()
        losses = sp.vocab_parallel_cross_entropy(local, paddle.to_tensor(labels), vocab, group, ignored)
        losses.backward(paddle.to_tensor(scale).astype(losses.dtype))
        exact = dtype == "float64"
        assert losses.dtype == (paddle.float64 if exact else paddle.float32)
        np.testing.assert_allclose(losses.numpy(), -(log_p * onehot).sum(-1) * counted, atol=1e-10 if exact else 1e-4)
        atol = {"float64": 1e-10, "float32": 1e-4, "bfloat16": 2e-2}[dtype]
        np.testing.assert_allclose(local.grad.astype("float64").numpy(), share(dlogits, group, 2, 0), atol=atol)
        np.testing.assert_array_equal(local.numpy(), before)


@layouts
def test_embedding(layout):
    run_on_ranks(check_embedding, **layout)


@layouts
def test_cross_entropy(layout):
    run_on_ranks(check_cross_entropy, **layout)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@on_ranks(mp=2)
def test_a_frequent_token_adds_up_in_main_grad(dtype):
    paddle.set_default_dtype(dtype)
    layer = sp.VocabParallelEmbedding(2, 2, paddle.nn.initializer.Constant(1.0), sequence_axis=0)
    layer.weight.main_grad = None
    for _ in range(2):
        layer(paddle.to_tensor([0, 1] * 2501)).astype("float32").sum().backward()
    assert layer.weight.grad is None
    assert layer.weight.main_grad.tolist() == [[5002, 5002]]


@on_ranks(mp=2)
def test_ids_outside_the_vocabulary_are_refused():
    with pytest.raises(sp.UsageError, match="Token id 5 is outside the vocabulary, 0 to 4"):
        sp.VocabParallelEmbedding(5, 2)(paddle.to_tensor([0, 5]))
    with pytest.raises(sp.UsageError, match="Label -1 is outside"):
        sp.vocab_parallel_cross_entropy(paddle.ones([2, 3]), paddle.to_tensor([-100, -1]), 5)
    with pytest.raises(sp.UsageError, match="do not cover a vocabulary of 7"):
        sp.vocab_parallel_cross_entropy(paddle.ones([2, 3]), paddle.to_tensor([0, 1]), 7)
