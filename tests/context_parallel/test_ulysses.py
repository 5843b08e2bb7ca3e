import functools

import numpy as np
import paddle
import pytest

import paddle_seqpar as sp
from paddle_seqpar import distributed
from tests import reference
from tests.plain import dense_attention
from tests.ranks import on_ranks, run_on_ranks
from tests.reference import as_tensor, assert_close

from .cases import leaf, summed


def own(array, axis, group):
    return np.array_split(array, group.nranks, axis)[group.rank]


@pytest.mark.parametrize(("tokens", "heads"), [(6, 6), (7, 5), (2, 2)])
@pytest.mark.parametrize("token_axis", [0, 1])
@on_ranks(sep=3)
def test_all_to_all_puts_every_element_where_the_contract_says(token_axis, tokens, heads):
    group = distributed.sep_group()
    whole = np.arange(3 * tokens * heads * 2.0).reshape(3, tokens, heads, 2).swapaxes(token_axis, 1)
    x = leaf(own(whole, token_axis, group))
    there = sp.all_to_all(x, scatter_idx=2, gather_idx=token_axis)
    np.testing.assert_array_equal(there, own(whole, 2, group))
    lengths = [len(part) for part in np.array_split(range(tokens), 3)]
    back = sp.all_to_all(there, scatter_idx=token_axis, gather_idx=2, scatter_sizes=lengths)
    np.testing.assert_array_equal(back, x)
    if tokens > 2:
        back.backward(x.detach() * 2)
        np.testing.assert_array_equal(x.grad, x * 2)


def check_ulysses(length, heads, kv_heads, given_group=None, seed=0):
    group, rng = given_group or distributed.sep_group(), np.random.default_rng(seed)
    q, k, v, dout = (rng.standard_normal((3, length, n, 4)) for n in (heads, kv_heads, kv_heads, heads))
    expected = reference.attention(q, k, v, dout, causal=True, scale=0.3)
    for token_axis, overlap in np.ndindex(2, 2):

        def local(q, k, v, scale, *, causal, axis=token_axis):
            q, k, v = (x.transpose([1 - axis, axis, 2, 3]) for x in (q, k, v))
            return dense_attention(q * scale * 2, k, v, causal=causal).transpose([1 - axis, axis, 2, 3]), None

        def mine(array, axis=token_axis):
            return own(array, 1, group).swapaxes(axis, 1)

        inputs, scale = [leaf(mine(x)) for x in (q, k, v)], leaf(0.3)
        attention = sp.DistributedAttention(local, given_group, gather_idx=token_axis, overlap=bool(overlap))
        out = attention(*inputs, scale, causal=True)
        out.backward(as_tensor(mine(dout)))
        assert_close(out, mine(expected.out), 2e-5)
        for x, grad in zip(inputs, expected[2:]):
            if x.size:
                assert_close(x.grad, mine(grad), 2e-5, if_zero=1)  # a rank may hold just the query that sees one key
        dscale = paddle.zeros([]) if scale.grad is None else scale.grad
        assert_close(summed(dscale, group), (expected.dq * q).sum() / 0.3, 1e-4)


@pytest.mark.parametrize(
    ("sep", "length", "heads", "kv_heads"),
    [(1, 5, 4, 2), (2, 8, 4, 4), (2, 11, 9, 3), (3, 10, 14, 2), (4, 9, 8, 1), (4, 3, 2, 2)],
)
def test_any_local_attention_matches_one_process(sep, length, heads, kv_heads):
    run_on_ranks(check_ulysses, length, heads, kv_heads, sep=sep)


@on_ranks(mp=2, sep=2)
def test_a_group_of_the_users_own_is_honoured():
    """The pairs are neither sep's nor mp's, and each pair has its own data."""
    pairs = [paddle.distributed.new_group(ranks) for ranks in ([0, 3], [1, 2])]
    pair = int(paddle.distributed.get_rank() in (1, 2))
    check_ulysses(7, 3, 1, pairs[pair], seed=pair)


@on_ranks(sep=3)
def test_layers_with_unlike_head_splits_are_alive_at_once():
    """All forward passes run before the one backward pass, so no layer may use the split that another has left."""
    group, rng, layout = distributed.sep_group(), np.random.default_rng(0), sp.SequenceLayout(12, 6, order="contiguous")
    ulysses = [sp.DistributedAttention(dense_attention, gather_idx=1) for _ in range(2)]
    fpdt = functools.partial(sp.fpdt_attention, layout=layout)
    loss, checks = 0, []
    for layer, heads, kv_heads in [
        (ulysses[0], 7, 7),
        (fpdt, 5, 1),
        (ulysses[1], 4, 2),
        (fpdt, 6, 3),
        (ulysses[0], 2, 1),
    ]:
        q, k, v, dout = (rng.standard_normal((2, 12, n, 4)) for n in (heads, kv_heads, kv_heads, heads))
        inputs = [leaf(own(x, 1, group)) for x in (q, k, v)]
        out = layer(*inputs, causal=False)
        loss += (out * as_tensor(own(dout, 1, group))).sum()
        checks.append((out, inputs, reference.attention(q, k, v, dout)))
    loss.backward()
    for out, inputs, expected in checks:
        for actual, whole in zip([out, *(x.grad for x in inputs)], [expected.out, *expected[2:5]]):
            assert_close(actual, own(whole, 1, group), 2e-5)


@on_ranks(sep=3)
def test_dropout_differs_by_rank_and_the_default_generator_stays_in_step():
    attention = sp.DistributedAttention(lambda q, k, v: paddle.nn.functional.dropout(v, 0.5), gather_idx=1)
    out = attention(*[paddle.ones([1, 16, 2, 8])] * 3).numpy()
    assert (out[:, :, 0] != out[:, :, 1]).any()
    assert len(set(distributed.gather_json(float(paddle.rand([])), distributed.sep_group()))) == 1


@on_ranks(sep=2)
def test_ranks_that_differ_in_heads_all_stop():
    x = paddle.ones([4, 1, 2 + distributed.sep_group().rank, 8])
    with pytest.raises(sp.UsageError, match=r"disagree.*query"):
        sp.DistributedAttention(dense_attention)(x, x, x)


@on_ranks(sep=2)
def test_a_rank_with_no_heads_has_gradients_of_zero():
    class Scaled(paddle.nn.Linear):
        def forward(self, q, k, v):
            return super().forward(q * k + v)

    local, x = Scaled(4, 4), paddle.ones([1, 3, 1, 4])
    sp.DistributedAttention(local, gather_idx=1)(x, x, x).sum().backward()
    np.testing.assert_array_equal(local.weight.grad, np.full([4, 4], 0 if paddle.distributed.get_rank() else 12))
