"""BERT and T5 against transformers: pretrained losses at sep=2, exports, and beams."""

import json

import numpy as np
import paddle
import pytest

import paddle_seqpar as sp
from paddle_seqpar.config.schema import load_config
from paddle_seqpar.data import open_samples
from tests.ranks import run_on_ranks

from .families import BERT, FLAN, T5

pytestmark = pytest.mark.peers

TEXTS = ["translate English to German: The house is small, but its garden is wonderful.", "Who wrote it?", "Yes"]
ANSWERS = ["Das Haus ist klein.", "Nobody knows who wrote that old book, or why.", "No"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def our_loss(config, batch):
    model = sp.build_model({"chunk_size": 8, **config})
    model.eval()
    with paddle.no_grad():
        return model(**batch).item()


def assert_same_loss(torch, theirs, folder, batch, tolerance=1e-3):
    with torch.no_grad():
        expected = theirs.eval()(**{name: torch.tensor(values) for name, values in batch.items()}).loss.item()
    losses = run_on_ranks(our_loss, {"model_name_or_path": folder}, batch, sep=2, timeout=600)
    print(f"{folder}: transformers {expected:.6f}, ours {losses[0]:.6f}")
    assert losses == pytest.approx([expected] * 2, abs=tolerance)


def masked_batch(tokenizer):
    batch = dict(tokenizer(TEXTS, ANSWERS, padding=True, return_tensors="np", return_token_type_ids=True))
    chosen = (np.random.default_rng(0).random(batch["input_ids"].shape) < 0.3) & (batch["attention_mask"] == 1)
    labels, ids = (
        np.where(chosen, batch["input_ids"], -100),
        np.where(chosen, tokenizer.mask_token_id, batch["input_ids"]),
    )
    return batch | {"input_ids": ids, "labels": labels, "next_sentence_label": np.array([0, 1, 1])}


def pair_batch(tokenizer):
    source, target = (tokenizer(texts, padding=True, return_tensors="np") for texts in (TEXTS, ANSWERS))
    labels = np.where(target["attention_mask"], target["input_ids"], -100)
    return {"input_ids": source["input_ids"], "attention_mask": source["attention_mask"], "labels": labels}


def test_pretrained_bert_has_the_same_loss_and_frame(torch, transformers, tmp_path):
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert_same_loss(torch, transformers.BertForPreTraining.from_pretrained(name), name, masked_batch(tokenizer))
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": TEXTS[0], "text_pair": TEXTS[1], "label": 1}))
    (sample,) = open_samples(
        load_config({"model_name_or_path": name, "train_dataset_path": tmp_path / "a.jsonl"}), "train"
    )
    for field in ("input_ids", "token_type_ids"):
        assert sample[field].tolist() == tokenizer(TEXTS[0], TEXTS[1])[field]


def our_text(name, **options):
    config = {"model_name_or_path": name, "chunk_size": 8}
    return sp.Engine(sp.build_model(config), config).generate(TEXTS[0], **options)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_pretrained_t5_has_the_same_loss_and_beams(name, torch, transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(name)
    assert_same_loss(torch, theirs, name, pair_batch(tokenizer))
    options = {"num_beams": 3, "max_new_tokens": 16}
    (ids,) = theirs.generate(**tokenizer(TEXTS[0], return_tensors="pt"), **options)
    assert run_on_ranks(our_text, name, **options) == [tokenizer.decode(ids, skip_special_tokens=True)]


@pytest.mark.parametrize(
    ("fields", "label", "make_batch"),
    [
        (BERT, None, masked_batch),
        (BERT | {"tie_word_embeddings": False}, None, masked_batch),
        (BERT, 2, np.array([2, 0, 1])),
        (BERT, 0.5, np.array([0.5, -1, 2], "float32")),
        (BERT, [0, 1], np.array([[0, 1], [1, 1], [0, 0]], "float32")),
        (T5, None, pair_batch),
        (FLAN, None, pair_batch),
    ],
    ids=["bert", "bert-untied", "single", "regression", "multi", "t5", "flan"],
)
def test_an_export_goes_to_transformers_and_back(fields, label, make_batch, torch, transformers, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text in TEXTS))
    paths = {"train_dataset_path": tmp_path / "a.jsonl", "output_dir": tmp_path / "run"}
    config = {"model": fields | {"max_position_embeddings": 128}, "max_seq_len": 128, "learning_rate": 0.02, **paths}
    run_on_ranks(sp.train, config)
    sp.export(config, tmp_path / "ours")

    (head_class,) = json.loads((tmp_path / "ours" / "config.json").read_text())["architectures"]
    theirs, report = getattr(transformers, head_class).from_pretrained(tmp_path / "ours", output_loading_info=True)
    report["missing_keys"] -= {"cls.predictions.bias"} if "tie_word_embeddings" in fields else set()  # unused there
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "ours")
    batch = (
        make_batch(tokenizer)
        if label is None
        else {**tokenizer(TEXTS, padding=True, return_tensors="np"), "labels": make_batch}
    )
    theirs.save_pretrained(tmp_path / "theirs")
    for folder in ("ours", "theirs"):
        assert_same_loss(torch, theirs, tmp_path / folder, batch, 1e-4)
