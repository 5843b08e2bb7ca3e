import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_seqpar as sp
from paddle_seqpar import distributed
from tests.context_parallel.cases import leaf, summed
from tests.ranks import on_ranks
from tests.reference import as_array, assert_close


class Modulated(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.unused = nn.Linear(6, 20), nn.Linear(10, 6), nn.Linear(2, 2)

    def forward(self, x, scale=0.0, gate=1.0):
        return gate * self.down(F.swiglu(self.up(x * (1 + scale))))


def random(*shape):
    return leaf(np.random.default_rng(sum(shape)).standard_normal(shape))


def assert_same_gradients(plain, chunked, tensors):
    results = []
    for run in (plain, chunked):
        y = run()
        (y**2).sum().backward()
        results.append([y, *(None if t.grad is None else t.grad.clone() for t in tensors)])
        for t in tensors:
            t.clear_gradient(False)
    for expected, actual in zip(*results):
        assert (expected is None) == (actual is None)
        if expected is not None:
            assert_close(actual, as_array(expected), 1e-5)


@pytest.mark.parametrize("offload", [None, "disk"])
@pytest.mark.parametrize(("shape", "axis"), [((2, 11, 6), -2), ((11, 6), -2), ((11, 2, 6), 0), ((2, 3, 6), 1)])
def test_a_residual_leaves_x_unchanged_and_gets_the_plain_gradients(shape, axis, offload):
    layer, x = Modulated(), random(*shape)
    assert_same_gradients(
        lambda: x + layer(x),
        lambda: x + sp.chunked_ffn(layer, x, chunk_size=4, axis=axis, offload=offload),
        [x, *layer.parameters()],
    )
    np.testing.assert_array_equal(x, random(*shape))


def test_per_sample_and_per_token_extras_get_their_gradients():
    layer, x, scale, gate = Modulated(), random(2, 11, 6), random(2, 1, 6), random(2, 11, 1)
    assert_same_gradients(
        lambda: layer(x, scale * 2, gate),
        lambda: sp.chunked_ffn(lambda *pieces: layer(*pieces[:3]), x, scale * 2, gate, scale * 3, chunk_size=4),
        [x, scale, gate, *layer.parameters()],
    )


@pytest.mark.parametrize("hide", [False, True])
def test_a_frozen_input_and_weight_leave_the_bias_its_gradient(hide):
    layer, x = Modulated(), random(2, 11, 6)
    x.stop_gradient = layer.up.weight.stop_gradient = True
    hidden = {"layer": layer}
    function = (lambda piece: hidden["layer"](piece)) if hide else layer
    assert_same_gradients(lambda: layer(x), lambda: sp.chunked_ffn(function, x, chunk_size=4), [x, *layer.parameters()])


def test_several_outputs_and_the_identity():
    x = random(2, 5, 6)
    for size in (2, 9):
        assert_same_gradients(
            lambda: x * x.exp(),
            lambda n=size: paddle.multiply(*sp.chunked_ffn(lambda p: (p, p.exp()), x, chunk_size=n)),
            [x],
        )


@on_ranks(sep=2)
def test_dropout_is_replayed_and_local_while_noise_stays_common():
    group, x = distributed.sep_group(), leaf(np.ones((1, 4, 64)))
    y = sp.chunked_ffn(nn.Dropout(0.5), x, chunk_size=2)
    y.sum().backward()
    np.testing.assert_array_equal(x.grad, y)
    with sp.local_rng():
        by_hand = F.dropout(x, 0.5)
    masks = distributed.all_gather(
        paddle.concat([y, sp.chunked_ffn(nn.Dropout(0.5), x), by_hand], 1).detach(), group, 1
    )
    assert len(np.unique(masks.numpy()[0], axis=0)) == 24
    assert len(set(distributed.gather_json(float(paddle.randn([])), group))) == 1


def test_without_dropout_the_default_generator_does_not_move():
    draws = []
    for work in (lambda: None, lambda: sp.chunked_ffn(F.gelu, random(2, 11, 6), chunk_size=4).sum().backward()):
        paddle.seed(3)
        work()
        draws.append(float(paddle.rand([])))
    assert draws[0] == draws[1]


def test_half_precision_gradients_are_summed_in_float32():
    layer = nn.Layer()
    layer.bias = layer.create_parameter([1], dtype="bfloat16")
    sp.chunked_ffn(lambda x: x + layer.bias.astype("float32"), paddle.ones([320, 1]), chunk_size=1).sum().backward()
    assert as_array(layer.bias.grad) == 320  # bfloat16 stops counting at 256


@on_ranks(dp=2, sep=2)
def test_data_parallel_sees_each_parameter_once():
    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(6, 6, weight_attr=nn.initializer.Constant(0.1))

        def forward(self, x):
            return sp.chunked_ffn(lambda piece: self.linear(piece), x, chunk_size=2)

    group, model = fleet.get_hybrid_communicate_group().get_data_parallel_group(), Model()
    x = random(5, 6) * (group.rank + 1)
    wrapped = paddle.DataParallel(model, group=group)
    wrapped(x).sum().backward()
    assert_close(model.linear.weight.grad, as_array(summed(x.sum(0), group))[:, None].repeat(6, 1) / 2, 1e-6)


def test_mistakes_are_named():
    x = random(2, 6, 6)
    computed = x.sum() * 2
    with pytest.raises(sp.UsageError, match="pass that tensor as an argument"):
        sp.chunked_ffn(lambda piece: piece * computed, x)
    with pytest.raises(sp.UsageError, match="per_token="):
        sp.chunked_ffn(lambda piece, scale: piece, x, random(2, 6))
    with pytest.raises(sp.UsageError, match="fn must return tensors with 4 tokens"):
        sp.chunked_ffn(lambda piece: piece.mean(1, keepdim=True), x, chunk_size=4)


@pytest.mark.parametrize("earlier", [None, 1.0])
def test_a_weight_that_is_used_both_by_name_and_through_its_layer_keeps_its_gradient(earlier):
    layer = nn.Linear(4, 4)
    MixPrecisionLayer(layer, "float16")
    weight = layer.weight
    weight.main_grad = earlier and paddle.full([4, 4], earlier)
    function = lambda h: h @ weight + h @ layer.weight + layer.bias  # noqa: E731
    sp.chunked_ffn(function, paddle.ones([6, 4]), chunk_size=2).sum().backward()
    np.testing.assert_array_equal(weight.main_grad, np.full([4, 4], 12 + (earlier or 0)))
    np.testing.assert_array_equal(layer.bias.main_grad, np.full([4], 6))


def test_a_computed_global_is_refused_only_if_it_is_used():
    names = {"exp": random(3) * 2, "computed": random(6) * 2}
    sp.chunked_ffn(eval("lambda piece: piece.exp()", names), random(5, 6), chunk_size=2).sum().backward()
    with pytest.raises(sp.UsageError, match="pass that tensor as an argument"):
        sp.chunked_ffn(eval("lambda piece: piece * computed", names), random(5, 6), chunk_size=2).sum().backward()
