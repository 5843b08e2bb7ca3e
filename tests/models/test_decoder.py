import zlib

import numpy as np
import paddle
import pytest

import paddle_seqpar as sp
from paddle_seqpar import distributed
from paddle_seqpar.models import own_part
from tests import allocator, plain
from tests.context_parallel.cases import shared_prompt
from tests.ranks import on_ranks, run_on_ranks
from tests.reference import as_array, as_tensor, assert_close, assert_gradients_close
from tests.tiny import DECODERS, tiny

from .families import BERT, CLASSIFIER, T5
from .whole import whole_gradients, whole_weights

LLAMA = {
    "model_type": "llama",
    "vocab_size": 67,
    "hidden_size": 24,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "initializer_range": 0.2,
}
MODELS = {
    "llama": LLAMA,
    "tied": {**LLAMA, "num_key_value_heads": 2, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {**LLAMA, "model_type": "mistral", "sliding_window": 5},
    "qwen3": {**LLAMA, "model_type": "qwen3", "head_dim": 8},
    "ernie": {**LLAMA, "model_type": "ernie4_5", "head_dim": 8, "use_bias": True, "pad_token_id": 42},
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": 67,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 32,
        "initializer_range": 0.2,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    },
}
WIDE = {"vocab_size": 1024, "hidden_size": 96, "intermediate_size": 384, "num_hidden_layers": 3}
LAYOUTS = [{}, {"sep": 2}, pytest.param({"sep": 4}, marks=pytest.mark.slow), {"mp": 2}, {"mp": 2, "sep": 2}]
IDS = np.random.default_rng(0).integers(67, size=(2, 27))
DOCUMENTS = np.array([[0] * 11 + [1] * 16, [0] * 20 + [-1] * 7])


def build(name="llama", **keys):
    return sp.build_model({"model": MODELS[name], "chunk_size": 12, **keys})


def build_family(name, fields=None, **keys):
    """A family's tiny model, whose norms and biases are random too."""
    model = build(model=tiny(name, **fields or {}), **keys)
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1:
            noise = np.random.default_rng(zlib.crc32(key.encode())).normal(0, 0.2, own_part(parameter).whole_shape)
            parameter.set_value(as_tensor(as_array(parameter) + noise[own_part(parameter).slices], parameter.dtype))
    return model


def check_against_plain(model, tolerance=2e-5):
    labels = np.where(np.arange(27) % 5 == 3, -100, IDS)
    loss = model(IDS, labels, DOCUMENTS)
    loss.backward()

    weights = whole_weights(model)
    logits = (decoder := plain.PlainDecoder(model.architecture.fields, weights, DOCUMENTS)).logits(IDS)
    targets = np.where((DOCUMENTS[:, 1:] == DOCUMENTS[:, :-1]) & (DOCUMENTS[:, 1:] >= 0), labels[:, 1:], -100)
    expected = plain.token_losses(logits[:, :-1], targets).sum() / int((targets != -100).sum())
    coefficient = decoder.fields.get("router_aux_loss_coef") if decoder.experts.routed else 0
    (expected + coefficient * decoder.experts.balance(DOCUMENTS >= 0)[0] if coefficient else expected).backward()

    assert_close(loss, float(expected), tolerance)
    grads = whole_gradients(model)
    assert set(grads) == {name for name, p in model.named_parameters() if not p.stop_gradient}
    assert_gradients_close(grads, {name: weight.grad for name, weight in weights.items()}, tolerance)
    real = paddle.to_tensor(DOCUMENTS >= 0)
    assert_close(model(IDS, document_ids=DOCUMENTS)[real], as_array(logits[real]), tolerance)


def check_families_and_settings():
    settings = [
        {},
        {"recompute": True},
        {"recompute": True, "offload": "disk"},
        {"offload": "disk"},
        {"chunk_size": 99},
    ]
    turn = distributed.mp_group().nranks + 2 * distributed.sep_group().nranks  # another for each layout
    for index, name in enumerate(DECODERS):
        if distributed.world_group().nranks == 1 or (index + turn) % 3 == 0:  # each family in one layout of the three
            check_against_plain(build_family(name, **settings[(index + turn) % 5]))
    check_against_plain(build(bf16=True, recompute=True), 5e-2)
    check_against_plain(build("tied", fp16=True), 1e-2)
    return {name: as_array(weight) for name, weight in whole_weights(build()).items()}


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_loss_logits_and_gradients_match_a_plain_model_from_the_same_weights(layout):
    first, *_ = run_on_ranks(check_families_and_settings, **layout)
    (alone,) = run_on_ranks(lambda: whole_weights(build()))
    for name, weight in alone.items():
        np.testing.assert_array_equal(first[name], as_array(weight), name)


@pytest.mark.parametrize("recompute", [False, True])
@on_ranks(mp=2, sep=2)
def test_frozen_parameters_get_no_gradient_and_the_rest_get_theirs(recompute):
    model = build("tied", recompute=recompute)
    for name, parameter in model.named_parameters():
        parameter.stop_gradient = name.startswith("embedding") or name.endswith("proj.weight")
    check_against_plain(model)


@pytest.mark.parametrize(("name", "bounds"), [("llama", 1), ("gpt2", 2)])
@on_ranks(sep=2)
def test_answers_that_share_a_prompt_train_as_separate_rows(name, bounds):
    model, (indices, positions) = build(name, recompute=bounds == 2), shared_prompt(11, 7, 9)
    indices = np.concatenate([indices, np.full_like(indices, 27)], -1)[..., :bounds]
    mask = {"attn_mask_startend_row_indices": indices, "position_ids": positions}
    logits = model(IDS[:1], **mask)
    loss = model(IDS[:1], IDS[:1], **mask)
    loss.backward()

    weights, first, second = whole_weights(model), IDS[:1, :18], np.delete(IDS[:1], slice(11, 18), 1)
    rows = [plain.decoder_logits(model.architecture, weights, ids, np.zeros_like(ids)) for ids in (first, second)]
    joined = paddle.concat([rows[0], rows[1][:, 11:]], 1)
    predicting = paddle.concat([rows[0][:, :-1], rows[1][:, 10:-1]], 1)  # the prompt's last token, for both answers
    expected = plain.token_losses(predicting, IDS[:1, 1:]).mean()
    expected.backward()
    assert_close(logits, as_array(joined), 2e-5)
    assert_close(loss, float(expected), 2e-5)
    assert_gradients_close(whole_gradients(model), {name: weight.grad for name, weight in weights.items()}, 2e-5)


@pytest.mark.parametrize(
    ("model", "bounds", "takes"),
    [(LLAMA, [9, 12, 0, 0], "a causal one"), (BERT, [9], "a two-way one"), (T5, [9, 1], "only")],
)
@on_ranks()
def test_a_mask_of_the_wrong_kind_for_the_model_is_refused(model, bounds, takes):
    indices = np.tile(bounds, (2, 1, 27, 1))
    indices[:, :, 0, 0] = 27
    with pytest.raises(sp.UsageError, match=f"cannot honour; it takes {takes}"):
        build(model=model)(IDS % 20, IDS % 20, attn_mask_startend_row_indices=indices)


@on_ranks()
def test_bert_takes_a_two_way_mask():
    model, ids = build(model=BERT), IDS[:1] % 20
    model.eval()
    blind = np.tile([27, 0], (1, 1, 27, 1))
    blind[:, :, 11:, 1] = 11  # the first 11 tokens do not see the others
    found = model(ids, attn_mask_startend_row_indices=blind)
    assert_close(found[:, :11], as_array(model(ids[:, :11])), 2e-5)


@on_ranks(sep=2)
def test_a_packed_document_has_the_logits_that_it_has_alone():
    model = build()
    packed = model(IDS[:1], document_ids=DOCUMENTS[:1])
    for part in (slice(11), slice(11, None)):
        assert_close(packed[:, part], as_array(model(IDS[:1, part])), 1e-5)


@on_ranks(mp=2, sep=2)
def test_recompute_and_offload_replay_every_dropout():
    fields = {**MODELS["gpt2"], **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.3)}
    results = []
    for keys in ({}, {"recompute": True, "offload": "disk"}):
        model = sp.build_model({"model": fields, "chunk_size": 12, **keys})
        paddle.seed(1)
        model(IDS, IDS).backward()
        results.append(whole_gradients(model))
        assert len(model.execution.store) == 0
    assert_gradients_close(results[1], results[0], 1e-6)
    model.eval()
    assert float(model(IDS, IDS)) == float(model(IDS, IDS))


def bytes_per_token(training, fields=LLAMA | WIDE, **keys):
    """How much the allocator's peak grows for each further token of the sequence."""
    model = sp.build_model({"model": fields, "chunk_size": 128, **keys})
    peaks = []
    for length in (128, 768, 1536):  # the first makes the gradients
        ids = np.zeros((1, length), int)
        with paddle.set_grad_enabled(training), allocator.measured() as memory:
            loss = model(ids, np.zeros(1, int) if "num_labels" in fields else ids)
            if training:
                loss.backward()
        peaks.append(memory.peak)
    return (peaks[2] - peaks[1]) / 768


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="reads the host allocator")
@on_ranks(sep=2)
def test_doubling_the_length_adds_only_a_few_local_hidden_states():
    # Logits would be 10 of them, the feed-forward's activations 12 a layer, and one head's scores over 100.
    hidden_state = 96 * 4 / 2
    assert bytes_per_token(training=False) < 5 * hidden_state
    assert bytes_per_token(training=True, recompute=True) < 12 * hidden_state


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="reads the host allocator")
@pytest.mark.parametrize("family", ["llama", "bert", "classifier", "t5"])
@on_ranks(sep=2)
def test_with_recompute_and_offload_no_hidden_state_is_ever_whole(family):
    encoder = {"hidden_size": 96, "max_position_embeddings": 1536, "hidden_dropout_prob": 0.1, "num_hidden_layers": 1}
    fields = {"llama": LLAMA | WIDE, "bert": BERT | encoder, "classifier": CLASSIFIER | encoder}
    fields = fields.get(family, T5 | {"d_model": 96, "num_layers": 1})
    for training in (True, False):  # this rank's part of one hidden state would be 192
        assert bytes_per_token(training, fields, recompute=True, offload="disk") < 40


@on_ranks(mp=2, sep=2)
def test_one_ranks_bad_batch_stops_all_with_the_cause():
    model, last = build(), distributed.world_group().rank == 3
    with pytest.raises(sp.UsageError, match="input_ids holds 67"):
        model(np.full((1, 8), 67 if last else 0))
    with pytest.raises(sp.UsageError, match=r"disagree.*shape"):
        model(np.zeros((1, 9 if last else 8), int))


def test_a_config_for_other_degrees_is_refused():
    sp.init_fleet()
    with pytest.raises(sp.UsageError, match="sep_parallel_size 2, but fleet's is 1"):
        build(sep_parallel_size=2)
