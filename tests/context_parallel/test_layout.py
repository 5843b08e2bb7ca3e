import numpy as np
import paddle
import pytest

import paddle_seqpar as sp
from paddle_seqpar import distributed
from tests.context_parallel.cases import leaf, summed
from tests.ranks import on_ranks
from tests.reference import as_tensor, assert_close


@pytest.mark.parametrize("order", ["interleaved", "contiguous"])
@on_ranks(mp=2, sep=2)
def test_shard_and_gather_undo_each_other_and_scale_gradients(order):
    rng = np.random.default_rng(0)
    for length, chunk, axis, mp in [(1, 4, 0, False), (3, 99, 1, True), (17, 5, 2, False), (29, 8, -2, True)]:
        layout = sp.SequenceLayout(length, chunk, order=order, mp_group=distributed.mp_group() if mp else None)
        x, dy = (np.moveaxis(each, 0, axis) for each in rng.standard_normal((2, length, 3, 2)))
        real, places = layout.valid.numpy(), layout.positions.numpy()
        ranks = 2  # fleet sums over sep alone
        for scale, factor in [(None, 1), ("none", 1), ("up", ranks), ("Down", 1 / ranks)]:
            whole = leaf(x)
            local = layout.shard(whole, axis, grad_scale=scale)
            assert_close(local, np.moveaxis(np.moveaxis(x, axis, -1)[..., places] * real, -1, axis), 1e-6)
            again = layout.gather(local, axis, grad_scale=scale)
            again.backward(as_tensor(dy))
            assert_close(again, x, 1e-6)
            assert_close(whole.grad, dy * factor**2, 1e-6)


@on_ranks(sep=2)
def test_contiguous_order_is_a_trainers_plain_split():
    x = paddle.arange(24).reshape([2, 12])
    local = sp.SequenceLayout(12, 4, order="contiguous").shard(x)
    np.testing.assert_array_equal(local, paddle.split(x, 2, axis=1)[distributed.sep_group().rank])


@on_ranks(sep=3)
def test_mean_counts_real_tokens_once_and_ignores_what_padding_holds():
    layout = sp.SequenceLayout(7, 3)
    values, mask = np.random.default_rng(0).standard_normal((2, 7, 4)), np.arange(14).reshape(2, 7) % 3 == 0
    weight = leaf(2.0)
    local = layout.shard(as_tensor(values)) * weight + 1 / layout.valid.astype("float32")[:, None] - 1
    loss = layout.mean(local, mask=layout.shard(paddle.to_tensor(mask)))
    loss.backward()
    assert_close(loss, 2 * values[mask].mean(), 1e-6)
    assert_close(summed(weight.grad, layout.group), values[mask].mean(), 1e-6)
    assert_close(layout.mean(local), 2 * values.mean(), 1e-6)
    assert float(layout.mean(local, mask=paddle.zeros([2, 3]))) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sp.SequenceLayout(0), "seq_len must be"),
        (lambda: sp.SequenceLayout(8, 2.5), "chunk_size must be"),
        (lambda: sp.SequenceLayout(8, order="zigzag"), "use interleaved or contiguous"),
        (lambda: sp.SequenceLayout(8).shard(paddle.ones([8, 2])), "needs 8 tokens along axis 1"),
        (lambda: sp.SequenceLayout(8).gather(paddle.ones([2, 8]), grad_scale="half"), "grad_scale is 'half'"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(sp.UsageError, match=message):
        call()


@on_ranks(sep=2)
def test_arrays_lists_flat_losses_and_masks_by_token_or_by_sample():
    layout, values = sp.SequenceLayout(7, 4), np.arange(21.0).reshape(3, 7)
    local = layout.shard(values.tolist(), fill=-100)
    assert local.dtype == paddle.float32
    assert (local.numpy()[:, ~layout.valid.numpy()] == -100).all()
    assert_close(layout.mean(local.flatten(), mask=local.flatten() > 9), 15, 1e-6)
    assert_close(layout.mean(local, mask=layout.positions.numpy() < 2), values[:, :2].mean(), 1e-6)
    assert_close(layout.mean(local, mask=[0, 1, 0]), values[1].mean(), 1e-6)
    with pytest.raises(sp.UsageError, match="this rank's tokens"):
        layout.mean(local, mask=values > 0)
    with pytest.raises(sp.UsageError, match="by sample or by token"):
        layout.mean(paddle.ones([4, 4]), mask=layout.valid)
    with pytest.raises(sp.UsageError, match="rows of different lengths"):
        layout.shard([[1, 2], [3]])
