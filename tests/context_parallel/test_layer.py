import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_seqpar as sp
from paddle_seqpar import distributed
from tests import plain
from tests.models.whole import whole_gradients, whole_weights
from tests.ranks import on_ranks, run_on_ranks
from tests.reference import as_array, as_tensor, assert_close, attention

from .cases import draw_row_indices, leaf, summed

DOCUMENTS = np.array([[0] * 9 + [1] * 14, [4] * 19 + [-1] * 4])


def check_layer(kv_heads, order, flat, offload):
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 2, 23, 24))
    rotary = sp.RotaryEmbedding(4)
    layer = sp.FPDTAttention(24, 6, kv_heads, qkv_bias=True, out_bias=True, rotary=rotary, window=12, offload=offload)
    layout = sp.SequenceLayout(23, 8, order=order, mp_group=layer.mp_group)
    whole = leaf(x)
    local = layout.shard(whole)
    y = layer(local.flatten(0, 1) if flat else local, layout, document_ids=DOCUMENTS)
    assert y.ndim == 3 - flat
    y = layout.gather(y.reshape(local.shape))
    y.backward(as_tensor(dy))

    weights, source = whole_weights(layer), leaf(x, "float64")
    q, k, v = (
        (source @ weights[f"{r}_proj.weight"] + weights[f"{r}_proj.bias"]).reshape([2, 23, -1, 4]) for r in "qkv"
    )
    q, k = (plain.rotary(t, plain.positions_in_documents(DOCUMENTS)) for t in (q, k))
    attended = plain.dense_attention(q, k, v, causal=True, window=12, document_ids=DOCUMENTS)
    expected = attended.flatten(2) @ weights["o_proj.weight"] + weights["o_proj.bias"]
    expected.backward(as_tensor(dy, "float64"))

    assert_close(y, as_array(expected), 2e-5)
    assert_close(whole.grad, as_array(source.grad), 2e-5)
    grads = whole_gradients(layer)
    for name, weight in weights.items():
        assert_close(grads[name], as_array(weight.grad), 2e-5, name)


def check_row_indices_positions_v_heads_and_sinks():
    rng = np.random.default_rng(0)
    x, positions = rng.standard_normal((2, 23, 24)), rng.integers(50, size=(2, 23))
    indices = draw_row_indices(rng, 2, 3, 23, 23, causal=True)
    layer = sp.FPDTAttention(24, 6, 3, v_head_dim=7, rotary=sp.RotaryEmbedding(4))
    layout = sp.SequenceLayout(23, 8, mp_group=layer.mp_group)
    sinks = rng.standard_normal(6)
    own_sinks = leaf(sinks[slice(*layer.heads.queries)])
    y = layer(layout.shard(as_tensor(x)), layout, startend_row_indices=indices, position_ids=positions, sinks=own_sinks)
    y = layout.gather(y)
    y.backward(as_tensor(x))

    weights = whole_weights(layer)
    q, k, v = (as_tensor(x, "float64") @ weights[f"{r}_proj.weight"] for r in "qkv")
    q, k = (as_array(plain.rotary(t.reshape([2, 23, -1, 4]), positions)) for t in (q, k))
    output = as_array(weights["o_proj.weight"])
    v, dout = (t.reshape(2, 23, -1, 7) for t in (as_array(v), x @ output.T))
    expected = attention(q, k, v, dout, causal=True, startend_row_indices=indices, sinks=sinks)
    assert_close(y, expected.out.reshape(2, 23, -1) @ output, 2e-5)
    assert_close(summed(own_sinks.grad, layout.group), expected.dsinks[slice(*layer.heads.queries)], 2e-5)
    dweight = x.reshape(46, -1).T @ expected.dv.reshape(46, -1)
    assert_close(whole_gradients(layer)["v_proj.weight"], dweight, 2e-5)


def check_layers():
    check_row_indices_positions_v_heads_and_sinks()
    check_layer(2, "interleaved", False, None)
    check_layer(3, "contiguous", True, "disk")
    check_layer(1, "interleaved", True, None)


@pytest.mark.parametrize("layout", [{}, {"sep": 3}, {"mp": 2}, {"mp": 2, "sep": 2}], ids=str)
def test_the_layer_matches_one_process(layout):
    run_on_ranks(check_layers, **layout)


class Projection(nn.Layer):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm, self.longest = nn.Linear(8, 24), nn.LayerNorm(4), 0

    def forward(self, x, positions, scale):
        self.longest = max(self.longest, x.shape[1])
        q, k, v = self.qkv(x * scale).reshape([0, 0, 3, 2, 4]).unbind(2)
        return self.norm(q) * positions.astype("float32").cos()[..., None, None], k, v


@on_ranks(sep=2)
def test_a_users_projection_gets_pieces_positions_and_extras():
    rng = np.random.default_rng(0)
    x, scale, projection = leaf(rng.standard_normal((2, 23, 8))), leaf(rng.standard_normal((2, 1, 8))), Projection()
    tensors = [x, scale, *projection.parameters()]
    expected = plain.dense_attention(*projection(x, paddle.arange(23).tile([2, 1]), scale)).flatten(2)
    (expected**2).mean().backward()
    grads = [as_array(t.grad) for t in tensors]
    for t in tensors:
        t.clear_gradient()

    layout, projection.longest = sp.SequenceLayout(23, 8), 0
    layer = sp.FPDTAttention(8, 2, project=projection, output=False, causal=False)
    y = layer(layout.shard(x, grad_scale="down"), layout, scale)
    layout.mean(y**2).backward()

    assert projection.longest == 4
    assert_close(layout.gather(y), as_array(expected), 2e-5)
    for t, grad in zip(tensors, grads):
        assert_close(summed(t.grad, layout.group), grad, 2e-5)


@on_ranks(mp=2)
def test_a_layout_that_ignores_mp_is_refused():
    with pytest.raises(sp.UsageError, match=r"mp_group=layer\.mp_group"):
        sp.FPDTAttention(8, 2)(paddle.ones([1, 4, 8]), sp.SequenceLayout(8))
    with pytest.raises(sp.UsageError, match="use sep"):
        sp.FPDTAttention(9, 3)
    with pytest.raises(sp.UsageError, match="without mp_group"):
        sp.fpdt_attention(*[paddle.ones([1, 4, 2, 4])] * 3, sp.SequenceLayout(8, mp_group=distributed.mp_group()))


def test_a_projection_of_the_wrong_shape_is_named():
    sp.init_fleet()
    with pytest.raises(sp.UsageError, match=r"must return q, k, v of shapes \[\[1, 4, 2, 4\]"):
        sp.FPDTAttention(8, 2, project=lambda x, positions: (x, x, x))(paddle.ones([1, 4, 8]), sp.SequenceLayout(4))
