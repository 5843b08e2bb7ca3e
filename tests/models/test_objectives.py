"""Every key of a batch is honoured or named, and a loss counts once."""

import warnings

import numpy as np
import paddle
import pytest

import paddle_seqpar as sp
from tests import plain
from tests.ranks import on_ranks
from tests.reference import as_array, assert_close, assert_gradients_close

from .families import BERT, CLASSIFIER, T5, bert_batch, classifier_batch, t5_batch
from .test_decoder import IDS, LLAMA, build
from .whole import whole_gradients, whole_weights

BATCHES = [(LLAMA, {"input_ids": IDS, "labels": IDS}), (BERT, bert_batch(0, 19)), (T5, t5_batch(0, 19))]


@pytest.mark.parametrize(("fields", "batch"), BATCHES, ids=["llama", "bert", "t5"])
@on_ranks(sep=2)
def test_a_loss_mask_equals_labels_that_do_not_count(fields, batch):
    mask = np.random.default_rng(1).random(batch["labels"].shape) < 0.6
    if fields == T5:  # its decoder reads the labels too
        batch = batch | {"decoder_input_ids": batch["labels"][:, ::-1]}
    masked, relabelled = (sp.build_model({"model": fields, "chunk_size": 8}) for _ in range(2))
    losses = [masked(**batch, loss_mask=mask), relabelled(**batch | {"labels": np.where(mask, batch["labels"], -100)})]
    assert_close(*losses, 1e-6)
    assert abs(float(losses[0]) - float(masked(**batch))) > 1e-3
    paddle.add_n(losses).backward()
    assert_gradients_close(whole_gradients(masked), whole_gradients(relabelled), 1e-5)


@on_ranks(mp=2, sep=2)
def test_a_loss_mask_of_weights_gives_the_weighted_mean():
    model, weights = build(), np.random.default_rng(2).choice([0, 0.25, 1.5], IDS.shape)
    logits = plain.decoder_logits(model.architecture, whole_weights(model), IDS, np.zeros_like(IDS))
    expected = np.average(as_array(plain.token_losses(logits[:, :-1], IDS[:, 1:])), weights=weights[:, 1:])
    assert sp.Engine(model).eval_step({"input_ids": IDS, "loss_mask": weights}).loss == pytest.approx(expected, 1e-5)
    with pytest.raises(sp.UsageError, match="loss_mask must hold"):
        model(IDS, IDS, loss_mask=-weights)


@pytest.mark.parametrize(
    ("fields", "batch", "key", "advice"),
    [
        (LLAMA, {"input_ids": IDS, "label": IDS}, "label", "Did you mean 'labels'"),
        (LLAMA, {"input_ids": IDS, "text": ["a", "b"]}, "text", "It reads input_ids"),
        (LLAMA, {"input_ids": IDS, "token_type_ids": IDS * 0}, "token_type_ids", ""),
        (CLASSIFIER, classifier_batch(0, 9) | {"loss_mask": np.ones((2, 9))}, "loss_mask", ""),
        (T5, t5_batch(0, 9) | {"decoder_labels": np.ones((2, 6), int)}, "decoder_labels", ""),
    ],
)
def test_a_key_that_nothing_reads_is_named_once(fields, batch, key, advice):
    sp.init_fleet()
    engine = sp.Engine(sp.build_model({"model": fields}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.eval_step([batch, batch])
    (message,) = [str(each.message) for each in caught if "does not read" in str(each.message)]
    assert repr(key) in message and advice in message


def test_packed_targets_start_afresh_however_their_documents_are_given():
    sp.init_fleet()
    model, batch = sp.build_model({"model": T5}), {name: rows[:1] for name, rows in t5_batch(0, 19).items()}
    ids = batch.pop("decoder_document_ids")
    by_position = batch | {
        "document_ids": batch["document_ids"] + 1,
        "decoder_position_ids": plain.positions_in_documents(ids),
    }
    assert_close(model(**by_position), model(**batch, decoder_document_ids=ids), 1e-6)


@on_ranks(sep=2)
def test_a_loss_that_is_already_summed_over_sep_counts_once():
    paddle.seed(0)
    head, x, labels = paddle.nn.Linear(4, 5), paddle.randn([1, 8, 4]), paddle.randint(5, shape=[1, 8])
    layout = sp.SequenceLayout(8)
    expected = float(paddle.nn.functional.cross_entropy(head(x), labels))

    def losses(**keywords):
        return sp.chunked_cross_entropy(layout.shard(x), head.weight, layout.shard(labels), head.bias, **keywords)

    def reported(loss):
        step = sp.TrainStep(count=lambda _: 8, forward=lambda *_: loss(), loss=lambda _, value, __: value)
        return sp.Engine(head, step=step).eval_step({}).loss

    for loss in (lambda: losses(reduction="sum"), lambda: losses() * 8, lambda: losses(reduction="none").sum()):
        assert reported(loss) == pytest.approx(expected, 1e-5)
    with pytest.warns(UserWarning, match="separate terms"):
        reported(lambda: losses(reduction="sum") + losses(reduction="none").sum())
