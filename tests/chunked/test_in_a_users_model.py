"""The chunked ops together, called in the ways that users' programs call them."""

import functools
import random
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_seqpar as sp
from paddle_seqpar import distributed
from tests import plain
from tests.context_parallel.cases import leaf, summed
from tests.ranks import on_ranks
from tests.reference import as_array, as_tensor, assert_close


class Model(nn.Layer):
    def __init__(self):
        super().__init__()
        self.qkv, self.mlp, self.head = nn.Linear(8, 24), nn.Linear(8, 8), nn.Linear(8, 5)
        self.attention = sp.FPDTAttention(8, 2, project=self.project, rotary=sp.RotaryEmbedding(4))

    def project(self, x, positions=None):
        return self.qkv(x).reshape([0, 0, 3, 2, 4]).unbind(2)

    def block(self, x, layout):
        x = x + self.attention(x, layout)
        x = x + sp.fpdt_attention(*self.project(x), layout).flatten(2)
        return x + sp.chunked_ffn(lambda h: self.mlp(h).tanh(), x, chunk_size=2)

    def forward(self, x, labels, layout):
        x = sp.recompute(self.block, layout.shard(x), layout, use_reentrant=False)
        return sp.chunked_cross_entropy(x, self.head.weight, layout.shard(labels), self.head.bias)

    def plain(self, x, labels):
        q, k, v = self.project(x)
        q, k = (plain.rotary(t, np.arange(x.shape[1])[None]) for t in (q, k))
        x = x + plain.dense_attention(q, k, v, causal=True).flatten(2) @ self.attention.o_proj.weight
        x = x + plain.dense_attention(*self.project(x), causal=True).flatten(2)
        return plain.token_losses(self.head(x + self.mlp(x).tanh()), labels).mean()


@pytest.mark.parametrize("kind", ["length 1", "strided", "frozen", "main_grad", "auto_cast"])
@on_ranks(sep=2)
def test_two_accumulated_passes_give_the_plain_gradients(kind):
    rng, length, model = np.random.default_rng(0), 1 if kind == "length 1" else 7, Model()
    x, labels = as_tensor(rng.standard_normal((8, 3, length))), rng.integers(5, size=(3, length)).astype(np.int32)
    layout = sp.SequenceLayout(np.int64(length), np.int32(4))
    if kind == "frozen":
        model.qkv.weight.stop_gradient = model.head.weight.stop_gradient = True
    expected_loss = model.plain(x.transpose([1, 2, 0]), labels.astype(np.int64))
    (2 * expected_loss).backward()
    expected = [None if p.grad is None else as_array(p.grad) for p in model.parameters()]
    model.clear_gradients(False)

    run = MixPrecisionLayer(model, "bfloat16") if kind == "main_grad" else model
    for _ in range(2):
        with paddle.amp.auto_cast(kind == "auto_cast", dtype="bfloat16"):
            loss = run(x.transpose([1, 2, 0]), labels.tolist() if kind == "strided" else labels, layout)
        loss.backward()
    with paddle.no_grad():
        assert_close(model(x.transpose([1, 2, 0]), labels, layout), as_array(expected_loss), 1e-5)
    tolerance = 5e-2 if kind == "auto_cast" and paddle.get_device() != "cpu" else 1e-5  # a CPU ignores auto_cast
    assert_close(loss, as_array(expected_loss), tolerance)
    for parameter, wanted in zip(model.parameters(), expected):
        grad = parameter.main_grad if kind == "main_grad" else parameter.grad
        assert (grad is None) == (wanted is None)
        if grad is not None:
            assert_close(summed(grad, layout.group), wanted, tolerance)


@pytest.mark.parametrize("is_split", [True, False])
@on_ranks(mp=2, sep=2)
def test_the_loss_takes_labels_that_the_mp_ranks_share_out(is_split):
    rng, mp = np.random.default_rng(0), distributed.mp_group()
    h, w, labels = rng.standard_normal((2, 9, 5)), rng.standard_normal((5, 12)), rng.integers(12, size=(2, 9))
    layout = sp.SequenceLayout(9, 8, mp_group=mp)
    own = (lambda x: np.split(x, 2, 1)[mp.rank]) if is_split else (lambda x: x)
    options = {"mp_group": mp} if is_split else {}
    for reduction in ("mean", "none"):
        whole = leaf(h), leaf(w)
        expected = plain.token_losses(whole[0] @ whole[1], labels)
        expected.mean().backward()
        hidden, weight = leaf(h), leaf(own(w))
        local = sp.shard_batch({"labels": labels}, layout, shift_labels=False)["labels"]
        loss, each = sp.chunked_cross_entropy(
            layout.shard(hidden), weight, local, reduction=reduction, return_per_token=True, chunk_size=4, **options
        )
        loss = layout.mean(loss) if reduction == "none" else loss
        loss.backward()
        assert_close(loss, as_array(expected.mean()), 1e-5)
        assert_close(layout.gather(each), as_array(expected), 1e-5)
        assert_close(hidden.grad, as_array(whole[0].grad), 1e-5)
        assert_close(summed(weight.grad, layout.group, *[mp] * (not is_split)), own(as_array(whole[1].grad)), 1e-5)
    flat = layout.shard(hidden).flatten(0, 1), weight, layout.shard(labels).flatten()
    assert_close(sp.chunked_cross_entropy(*flat, layout=layout, **options), as_array(loss), 1e-5)
    if is_split:
        with pytest.raises(sp.UsageError, match="pass layout="):
            sp.chunked_cross_entropy(*flat, **options)


@dataclass(frozen=True)
class Hidden:
    states: paddle.Tensor
    note: str = ""


def test_recompute_follows_tensors_into_dataclasses_and_ordered_dicts():
    x = leaf([1.0, 2.0])
    out = sp.recompute(lambda given: OrderedDict(a=Hidden(given.states**2, given.note)), Hidden(3 * x, "kept"))
    out["a"].states.sum().backward()
    assert (x.grad.tolist(), out["a"].note) == ([18, 36], "kept")
    with pytest.raises(sp.UsageError, match="must return float tensors"):
        sp.recompute(lambda x: {x}, x)


def test_recompute_replays_pythons_and_numpys_draws():
    x = leaf([1.0])
    y = sp.recompute(lambda x: x * random.random() * np.random.rand(), x)
    random.seed(1)
    y.backward()
    assert x.grad.item() == pytest.approx(y.item())
    assert random.random() == random.Random(1).random()


def test_a_global_that_shares_a_name_with_an_attribute_is_not_taken_for_captured():
    x = leaf([[1.0], [2.0]])
    script = {"mlp": 2 * x, "model": nn.Sequential(("mlp", nn.Linear(1, 1)))}
    exec("fn = lambda h: model.mlp(h)", script)
    sp.chunked_ffn(script["fn"], x, chunk_size=1).sum().backward()
    assert script["model"].mlp.weight.grad.item() == 3
    with pytest.raises(sp.UsageError, match="closes over a computed tensor"):
        sp.chunked_ffn(lambda h, scale=2 * x: h * scale, x)


def test_extras_without_a_batch_axis_are_cut_with_the_tokens():
    x, places, table = paddle.ones([2, 5, 3]), paddle.arange(5), paddle.rand([5, 3])
    chunked = functools.partial(sp.chunked_ffn, chunk_size=2)
    assert chunked(lambda h, p: h * p.astype("float32")[:, None], x, places)[1, :, 0].tolist() == [0, 1, 2, 3, 4]
    assert_close(chunked(paddle.multiply, x, table, per_token=[True])[1], table.numpy(), 0)


def test_integer_results_come_through():
    x = leaf(np.eye(3))
    doubled, best = sp.chunked_ffn(lambda h: (2 * h, h.argmax(-1, keepdim=True)), x, chunk_size=2)
    doubled.sum().backward()
    assert (best.flatten().tolist(), x.grad.sum().item()) == ([0, 1, 2], 18)


@pytest.mark.parametrize("op", ["ffn", "recompute", "attention"])
def test_an_input_changed_in_place_is_an_error_not_a_wrong_gradient(op):
    x = leaf(np.ones((1, 4, 2, 2))) * 2
    y = {
        "ffn": lambda: sp.chunked_ffn(paddle.square, x, axis=1),
        "recompute": lambda: sp.recompute(paddle.square, x),
        "attention": lambda: sp.fpdt_attention(x, x, x, sp.SequenceLayout(4)),
    }[op]()
    with pytest.raises(sp.UsageError, match="changed in place"):
        x.add_(y).sum().backward()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@on_ranks(sep=2)
def test_half_precision_shared_tokens_and_masks_as_lists(dtype):
    rng, layout = np.random.default_rng(0), sp.SequenceLayout(5, 4)
    results = []
    arrays = [as_array(as_tensor(rng.standard_normal((1, n, 2, 4)), dtype)) for n in (5, 5, 5, 3, 3, 3)]
    for each in ("float32", dtype):
        inputs = [leaf(x, each) for x in arrays]
        video, text = sp.fpdt_attention(
            *map(layout.shard, inputs[:3]), layout, False, shared=inputs[3:], shared_mask=[[1, 0, 1]]
        )
        (layout.mean(video, mask=layout.valid) + text.astype("float32").sum()).backward()
        results.append([video, text, *(x.grad for x in inputs)])
    for wide, half in zip(*results):
        assert_close(half, as_array(wide), 3e-2)
