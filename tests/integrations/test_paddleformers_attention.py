"""The entry for PaddleFormers' attention registry, called as their models call it."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_seqpar as sp
from paddle_seqpar import distributed
from paddle_seqpar.context_parallel import layout as layouts
from paddle_seqpar.distributed import handshake
from tests import reference
from tests.context_parallel.cases import draw_row_indices, leaf, shared_prompt
from tests.doubles import pretend_gpu
from tests.ranks import on_ranks
from tests.reference import as_tensor, assert_close

DOCUMENTS = np.array([[0] * 3 + [1] * 7 + [-1] * 2, [-1] + [0] * 11])
STOPS = np.array([[3] * 3 + [10] * 7 + [10, 11], [0] + [12] * 11], np.int32)
WINDOWED = np.minimum(STOPS, np.arange(12) + 4)


def check(indices, mask, length=12, order="contiguous", module=None, **options):
    rng, layout = np.random.default_rng(0), sp.SequenceLayout(length, 4, order=order)
    arrays = [rng.standard_normal((2, length, heads, 8)) for heads in (4, 2, 2, 4)]
    expected = reference.attention(*arrays, scale=0.3, **{"causal": True, **mask})
    inputs = [leaf(x) for x in arrays[:3]]
    query, key, value = (layout.shard(x).transpose([0, 2, 1, 3]) for x in inputs)
    out, weights = sp.paddleformers_attention(
        module or nn.Layer(),
        query=query,
        key=key,
        value=value,
        attention_mask=None,
        attn_mask_startend_row_indices=indices(layout) if callable(indices) else indices,
        scaling=0.3,
        chunk_size=4,
        **options,
        **({} if order == "contiguous" else {"order": order}),
    )
    assert weights is None
    whole = layout.gather(out)
    whole.backward(as_tensor(arrays[3]).flatten(2))
    assert_close(whole, expected.out.reshape(2, length, -1), 2e-4)
    for x, grad in zip(inputs, (expected.dq, expected.dk, expected.dv)):
        assert_close(x.grad, grad, 2e-4)


@on_ranks(sep=2)
def test_their_masks_match_the_dense_reference_whole_or_cut():
    two_way = nn.Layer()
    two_way.is_causal = False
    check(None, {})
    check(None, {"causal": False}, module=two_way)
    check(None, {"causal": False}, is_causal=False, use_cache=True, output_attentions=False)
    check(None, {"window": 3}, sliding_window=3)
    check(None, {"sinks": np.arange(4)}, sink=as_tensor(np.arange(4)))
    two_way.eval()
    check(None, {}, module=two_way, is_causal=True, dropout=0.5)
    check(paddle.to_tensor(STOPS[:, None, :, None]), {"document_ids": DOCUMENTS})
    check(paddle.to_tensor(STOPS[:1, None]), {"document_ids": DOCUMENTS[[0, 0]]})
    check(paddle.to_tensor(WINDOWED), {"document_ids": DOCUMENTS, "window": 4})
    check(STOPS[:, :11], {"document_ids": DOCUMENTS[:, :11]}, length=11)
    for order in ("contiguous", "interleaved"):
        check(lambda layout: layout.shard(STOPS), {"document_ids": DOCUMENTS}, order=order)


@on_ranks(sep=2)
def test_any_flashmask_matches_the_dense_reference_whole_or_cut():
    answers = shared_prompt(5, 3, 4)[0]
    check(answers[..., 0], {"startend_row_indices": answers})
    for seed, causal in enumerate([True, False] * 3):
        indices = draw_row_indices(np.random.default_rng(seed), 2, 1 + seed // 4, 12, 12, causal)
        mask = {"startend_row_indices": indices, "causal": causal}
        check(indices, mask, is_causal=causal if indices.shape[3] == 2 else None)
        check(lambda layout, whole=indices: layout.shard(whole, 2), mask, order="interleaved", is_causal=causal)


def call(**changes):
    x = paddle.ones([2, 2, 6, 4])
    return sp.paddleformers_attention(nn.Layer(), **{"query": x, "key": x, "value": x, **changes})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": paddle.zeros([2, 1, 6, 6])}, "dense mask"),
        ({"sink": paddle.zeros([3])}, r"sinks must be a float tensor \[2\]"),
        ({"softcap": 30.0}, "cannot honour softcap"),
        ({"output_attentions": True}, "cannot honour output_attentions"),
        ({"cu_seq_lens_q": paddle.to_tensor([0, 6])}, "cannot honour cu_seq_lens_q"),
        (dict.fromkeys(("key", "value"), paddle.ones([2, 2, 9, 4])), "Decoding from a cache"),
        ({"query": paddle.ones([2, 6, 8])}, r"query must be a tensor \[batch, heads"),
        ({"attn_mask_startend_row_indices": np.full((2, 1, 6, 3), 6)}, "1, 2 or 4"),
        ({"attn_mask_startend_row_indices": np.full((2, 1, 6, 4), 7)}, "from 0 to 6"),
        ({"attn_mask_startend_row_indices": np.full((2, 5), 5)}, "covers 5 keys"),
    ],
)
def test_what_it_cannot_honour_is_refused(change, message):
    with pytest.raises(sp.UsageError, match=message):
        call(**change)


@on_ranks(sep=2)
def test_every_rank_stops_at_a_mask_that_is_not_of_the_whole_sequence():
    with pytest.raises(sp.UsageError, match="dense mask"):
        call(attention_mask=paddle.zeros([2, 1, 6, 6]) if distributed.sep_group().rank else None)
    with pytest.raises(sp.UsageError, match="before itself"):  # each rank counts from its own first token
        call(attn_mask_startend_row_indices=np.full((2, 6), 6))
    with pytest.raises(sp.UsageError, match="queries from 0"):
        call(attn_mask_startend_row_indices=np.full((2, 1, 6, 2), 6))
    with pytest.raises(sp.UsageError, match=r"before itself|not the end of its document"):
        call(attn_mask_startend_row_indices=sp.SequenceLayout(12, 4).shard(STOPS))


class TheirAttention(nn.Layer):
    def forward(self, indices=None, position_embeddings=None, position_ids=None):
        x = paddle.ones([1, 2, 6, 4])
        return sp.paddleformers_attention(self, x, x, x, attn_mask_startend_row_indices=indices)[0]


@pytest.mark.parametrize("as_tables", [False, True])
@on_ranks(sep=2)
def test_slices_that_are_each_numbered_from_zero_are_refused(as_tables):
    def attend(positions, indices=None):
        angles = positions.astype("float32").unsqueeze(-1) * paddle.to_tensor([1, 0.01])
        given = {"position_embeddings": (angles.cos(), angles.sin())} if as_tables else {"position_ids": positions}
        return TheirAttention()(indices, **given)

    from_zero = paddle.arange(6)[None]
    for indices in (None, STOPS[:1]):
        with pytest.raises(sp.UsageError, match=r"position_ids=layout\.shard"):
            attend(from_zero, indices)
    assert_close(attend(from_zero + 6 * distributed.sep_group().rank), np.ones((1, 6, 8)), 1e-6)
    assert_close(attend(from_zero, np.repeat([[6, 12]], 6, 1)), np.ones((1, 6, 8)), 1e-6)  # a document on each rank


@on_ranks(sep=2)
def test_only_the_first_layer_of_a_batch_shakes_hands_and_makes_the_schedule():
    layers, layout = [nn.Layer() for _ in range(3)], sp.SequenceLayout(12, order="contiguous")
    values, indices = np.random.default_rng(0).standard_normal((1, 12, 2, 8)), np.zeros((1, 12), np.int32)
    x = layout.shard(as_tensor(values)).transpose([0, 2, 1, 3])
    with pretend_gpu() as gpu, mock.patch.object(layouts, "make_schedule", wraps=layouts.make_schedule) as scheduled:
        for row in (0, 1, 0):
            indices[:], waits = STOPS[row], []  # a loader may fill the same array again
            expected = reference.attention(*[values] * 4, causal=True, document_ids=DOCUMENTS[[row]])
            scheduled.reset_mock()
            for layer in layers:
                gpu.events.clear()
                with mock.patch.object(handshake, "gather_json", wraps=handshake.gather_json) as shaken:
                    out, _ = sp.paddleformers_attention(layer, x, x, x, attn_mask_startend_row_indices=indices)
                waits.append(gpu.count("host_sync", "all_gather") + shaken.call_count)
                assert_close(layout.gather(out), expected.out.reshape(1, 12, -1), 2e-4)
    assert waits[0] and waits[1:] == [0, 0] and scheduled.call_count == 1


@on_ranks(sep=2)
def test_a_fused_rotary_is_refused():
    layer = TheirAttention()
    layer.config = SimpleNamespace(apply_rope_fusion=True)
    with pytest.raises(sp.UsageError, match="apply_rope_fusion"):
        layer()


def test_an_untested_version_of_paddleformers_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.3.0")
    with pytest.raises(sp.UsageError, match=r"1\.2\.0 only\. This is 1\.3\.0"):
        sp.enable_paddleformers()
