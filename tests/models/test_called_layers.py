"""Layers are called, so hooks and wrappers take effect, and they cost no collectives."""

import copy
from collections import Counter
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_seqpar as sp
from paddle_seqpar import distributed, kernels
from paddle_seqpar.context_parallel import layout as layouts
from paddle_seqpar.distributed import collectives
from tests.ranks import on_ranks
from tests.reference import as_array, assert_close, assert_gradients_close

from .families import BERT, T5, bert_batch, t5_batch
from .test_decoder import IDS, LLAMA, build
from .whole import whole_gradients

FAMILIES = {
    "llama": (LLAMA, {"input_ids": IDS, "labels": IDS}),
    "bert": (BERT, bert_batch(0, 19)),
    "t5": (T5, t5_batch(0, 19)),
}


def linears(model):
    kinds = (nn.Linear, sp.ColumnSequenceParallelLinear, sp.RowSequenceParallelLinear)
    return {name: layer for name, layer in model.named_sublayers() if isinstance(layer, kinds)}


@pytest.mark.parametrize(("family", "recompute"), [("llama", False), ("llama", True), ("bert", True), ("t5", False)])
@on_ranks(mp=2, sep=2)
def test_a_hook_that_scales_each_linear_equals_scaling_its_weight(family, recompute):
    fields, batch = FAMILIES[family]
    hooked, scaled = (sp.build_model({"model": fields, "chunk_size": 12, "recompute": recompute}) for _ in range(2))
    factors = {name: 0.5 + 0.03 * number for number, name in enumerate(linears(hooked))}
    for name, factor in factors.items():
        linears(hooked)[name].register_forward_post_hook(lambda _, __, y, factor=factor: y * factor)
        linears(scaled)[name].weight.set_value(linears(scaled)[name].weight * factor)
    losses = [model(**batch) for model in (hooked, scaled)]
    assert_close(*losses, 1e-5)
    paddle.add_n(losses).backward()
    expected = {name: grad * factors.get(name.rpartition(".")[0], 1) for name, grad in whole_gradients(scaled).items()}
    assert_gradients_close(whole_gradients(hooked), expected, 1e-4)


class Adapter(nn.Layer):
    def __init__(self, base):
        super().__init__()
        self.base, self.delta = base, self.create_parameter(base.weight.shape, is_bias=True)

    def forward(self, x):
        return self.base(x) + x @ self.delta


@pytest.mark.parametrize("name", ["q_proj", "k_proj", "v_proj", "o_proj"])
def test_a_wrapper_in_a_frozen_attention_layer_gets_the_weights_gradient(name):
    layer, layout, x = sp.FPDTAttention(8, 4, 2), sp.SequenceLayout(11, 4), paddle.randn([2, 11, 8])
    layer(x, layout).square().sum().backward()
    expected = as_array(getattr(layer, name).weight.grad)
    for parameter in layer.parameters():
        parameter.stop_gradient = True
    setattr(layer, name, adapter := Adapter(getattr(layer, name)))
    layer(x, layout).square().sum().backward()
    assert_close(adapter.delta.grad, expected, 1e-5)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_hook_trains_a_parameter_that_a_frozen_model_does_not_own(recompute):
    sp.init_fleet()
    model = build(recompute=recompute)
    model(IDS, IDS).backward()
    layer = model.layers[0].mlp.gate_proj
    expected, delta = as_array(layer.weight.grad), paddle.zeros_like(layer.weight).requires_grad_()
    for parameter in model.parameters():
        parameter.stop_gradient = True
    layer.register_forward_post_hook(lambda _, inputs, y: y + inputs[0] @ delta)
    model(IDS, IDS).backward()
    assert_close(delta.grad, expected, 1e-5)


@on_ranks(mp=2)
def test_linears_that_share_an_input_share_its_collectives():
    def counted(layers):
        model, calls, real = (
            build(model=LLAMA | {"num_hidden_layers": layers}, chunk_size=99),
            [],
            collectives.transport_for,
        )

        def spy(group):
            calls.append(mock.Mock(wraps=real(group)))
            return calls[-1]

        with mock.patch.object(collectives, "transport_for", spy):
            model(IDS, IDS).backward()
        return Counter(call[0] for transport in calls for call in transport.method_calls)

    assert distributed.mp_group().nranks == 2
    # Attention and the feed-forward: each gathers and sums once in forward; backward has one more gather.
    assert counted(2) - counted(1) == {"all_gather": 6, "reduce_scatter": 4}


def test_all_layers_of_a_batch_share_one_schedule():
    sp.init_fleet()
    attention, layout, x = sp.FPDTAttention(8, 2), sp.SequenceLayout(11, 4), paddle.randn([1, 11, 8])
    with mock.patch.object(layouts, "make_schedule", wraps=layouts.make_schedule) as made:
        build(recompute=True)(IDS, IDS).backward()
        assert made.call_count == 1
        for edge in (5, 5, 6):
            attention(x, layout, document_ids=np.arange(11)[None] // edge)
        assert made.call_count == 3


@pytest.mark.parametrize("hooked", [False, True])
def test_recompute_makes_again_only_the_products_that_a_gradient_needs(hooked):
    sp.init_fleet()
    grads, products = [], []
    for recompute in (False, True):
        model = build(recompute=recompute, chunk_size=99)
        for layer in linears(model).values() if hooked else ():
            layer.register_forward_post_hook(lambda _, __, y: y.tanh())
        with mock.patch.object(kernels, "linear", wraps=kernels.linear) as linear:
            model(IDS, IDS).backward()
        grads.append(whole_gradients(model))
        products.append(linear.call_count / len(model.layers))
    assert_gradients_close(grads[1], grads[0], 1e-5)
    assert products == [7, 17 if hooked else 13]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hook_on_a_block_sees_whole_hidden_states(family):
    sp.init_fleet()
    fields, batch = FAMILIES[family]
    plain = sp.build_model({"model": fields, "chunk_size": 12, "offload": "disk"})
    expected = plain(**batch)
    hooked, inputs, outputs = copy.deepcopy(plain), [], []
    for block in hooked.layers:
        block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
        block.register_forward_post_hook(lambda _, __, y: outputs.append(y))
    loss = hooked(**batch)
    assert_close(loss, expected, 1e-6)
    (loss + expected).backward()
    assert_gradients_close(whole_gradients(hooked), whole_gradients(plain), 1e-5)
    assert_close(outputs[-1], plain.encode(plain.prepare(batch)), 1e-6)
    assert_close(inputs[-1], outputs[-2], 1e-6)
