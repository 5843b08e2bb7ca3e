from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import paddle_seqpar as sp
from paddle_seqpar import distributed
from paddle_seqpar.chunked import logits
from tests.context_parallel.cases import leaf, summed
from tests.ranks import run_on_ranks
from tests.reference import as_array, assert_close
from tests.training.support import layout_name

VOCABULARY, LENGTH = 13, 11
RANDOM = np.random.default_rng(0)
HIDDEN, WEIGHT, BIAS = (RANDOM.normal(size=shape) for shape in ((2, LENGTH, 6), (6, VOCABULARY), (VOCABULARY,)))
LABELS = np.where(RANDOM.random((2, LENGTH)) < 0.7, RANDOM.integers(VOCABULARY, size=(2, LENGTH)), -100)
LABELS[0, :8] = -100  # a prompt, which fills whole chunks
SEGMENTS = RANDOM.integers(-1, 3, (2, LENGTH))


def sequence_loss(log_probs, entropies):
    """Not linear in the sums, so each token's gradient depends on all ranks' tokens."""
    return F.softplus(log_probs[:, 0] - log_probs[:, 1]).sum() + (log_probs * entropies).mean()


def check_a_sequence_loss(temperature, own_tokens):
    dense = [leaf(x, "float64") for x in (HIDDEN, WEIGHT, BIAS)]
    every = F.log_softmax((dense[0] @ dense[1] + dense[2]) / temperature)
    chosen = paddle.to_tensor(LABELS[..., None] == np.arange(VOCABULARY)).astype("float64")
    expected = (every * chosen).sum(-1), -(every.exp() * every).sum(-1) * chosen.sum(-1)
    members = paddle.to_tensor(SEGMENTS[..., None] == np.arange(3)).astype("float64")
    expected_loss = sequence_loss(*((x.unsqueeze(-1) * members).sum(1) for x in expected))
    expected_loss.backward()

    mp, sep = distributed.mp_group(), distributed.sep_group()
    layout = sp.SequenceLayout(LENGTH, 4, mp_group=mp if own_tokens else None)
    width = -(-VOCABULARY // mp.nranks)

    def columns(x):
        padded = np.concatenate([x, np.zeros((*x.shape[:-1], width * mp.nranks - VOCABULARY))], -1)
        return padded[..., mp.rank * width :][..., :width]

    hidden, weight, bias = leaf(HIDDEN, "float32"), leaf(columns(WEIGHT), "float32"), leaf(columns(BIAS), "float32")
    local, labels = layout.shard(hidden, grad_scale="none"), layout.shard(LABELS)
    options = {"vocab_size": VOCABULARY, "mp_group": mp, "chunk_size": 4}
    results = sp.token_log_probs(local, weight, labels, bias, temperature, entropy=True, **options)
    loss = sequence_loss(layout.sum(results[0], SEGMENTS, 3), layout.sum(results[1], layout.shard(SEGMENTS), 3))
    loss.backward()

    for result, values in zip(results, expected):
        assert_close(layout.gather(result.detach()), values, 1e-5)
    assert_close(sp.token_log_probs(local, weight, labels, bias, temperature, **options), results[0], 1e-6)
    assert_close(loss, expected_loss, 1e-5)
    assert_close(hidden.grad, dense[0].grad, 1e-5)
    assert_close(summed(weight.grad, sep), columns(as_array(dense[1].grad)), 1e-5)
    assert_close(summed(bias.grad, sep), columns(as_array(dense[2].grad)), 1e-5)


@pytest.mark.parametrize("layout", [{}, {"sep": 2}, {"mp": 2, "sep": 2}], ids=layout_name)
@pytest.mark.parametrize(("temperature", "own_tokens"), [(1.0, False), (0.7, True)])
def test_a_sequence_level_loss_has_the_value_and_gradients_of_a_dense_one(layout, temperature, own_tokens):
    run_on_ranks(check_a_sequence_loss, temperature, own_tokens, **layout)


def test_a_token_that_the_bias_forbids_adds_no_entropy():
    hidden, bias = leaf(np.zeros((1, 1, 2)), "float32"), paddle.to_tensor([0.0, 0.0, -np.inf])
    log_probs, entropies = sp.token_log_probs(hidden, paddle.ones([2, 3]), [[1]], bias, entropy=True)
    entropies.sum().backward()
    assert [log_probs.item(), entropies.item()] == pytest.approx([-np.log(2), np.log(2)])
    assert np.isfinite(hidden.grad.numpy()).all()


def test_a_prompt_gets_no_logits():
    hidden = leaf(np.ones((1, 12, 2)), "bfloat16")
    with mock.patch.object(logits, "token_losses", wraps=logits.token_losses) as scored:
        sp.token_log_probs(hidden, leaf(WEIGHT[:2], "bfloat16"), [[-100] * 9 + [1] * 3], chunk_size=4).sum().backward()
    assert scored.call_count == 2  # the last chunk, forward and backward
    assert as_array(hidden.grad)[0].any(-1).tolist() == [False] * 9 + [True] * 3


def test_a_long_sum_keeps_float32s_precision():
    values = np.random.default_rng(0).normal(-3, 1, (1, 2**18)).astype("float32")
    total = sp.SequenceLayout(2**18).sum(paddle.to_tensor(values), np.zeros_like(values, int), 1)
    assert total.dtype == paddle.float32 and total.item() == np.float32(values.sum(dtype=np.float64))


@pytest.mark.parametrize("temperature", [0, -1.0, float("nan"), "1"])
def test_a_temperature_must_be_above_zero(temperature):
    with pytest.raises(sp.UsageError, match="temperature must be"):
        sp.token_log_probs(paddle.ones([1, 1, 2]), paddle.ones([2, 3]), [[1]], temperature=temperature)


@pytest.mark.parametrize(
    ("ids", "cause"), [([[0, 2, 0]], "holds 2"), ([[0, 1]], "of that shape"), ([[0.0, 1.0, 0.0]], "integers")]
)
def test_wrong_segment_ids_are_refused(ids, cause):
    with pytest.raises(sp.UsageError, match=cause):
        sp.SequenceLayout(3).sum(paddle.ones([1, 3]), ids, 2)
