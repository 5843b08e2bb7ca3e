"""A run that is stopped, changed and resumed loses no sample, no evaluation and no good checkpoint."""

import json
import math
import os
import shutil
import signal
from contextlib import nullcontext
from unittest import mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_seqpar import Engine, StorageError, UsageError, evaluate, export, train
from paddle_seqpar.checkpoint.manifest import DataRecord, Progress, read_manifest, sealed
from paddle_seqpar.config.schema import load_config
from paddle_seqpar.data.fingerprint import changes, data_fingerprint
from paddle_seqpar.training.saving import Saver
from paddle_seqpar.training.schedule import Timeline
from tests.checkpoint.stored_models import FIELDS, write_model
from tests.models.families import BERT

from .support import config_here, read_metrics


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def keys(tmp_path):
    """8 samples, told apart by their first byte."""
    data = write_rows(tmp_path / "data.jsonl", [{"text": f"{n} is a number"} for n in range(8)])
    folders = {"output_dir": tmp_path / "out", "data_cache_dir": tmp_path / "cache"}
    return {"train_dataset_path": data, "packing": False, "learning_rate": 0.008, **folders}


def run(keys, stop_after=None, **more):
    """The samples that were trained on, in order."""
    seen, train_step = [], Engine.train_step

    def watched(engine, batches):
        seen.extend(int(row[0]) for batch in batches for row in batch["input_ids"] if row[0])
        if engine.global_step + 1 == stop_after:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(engine, batches)

    with (
        mock.patch.object(Engine, "train_step", watched),
        pytest.raises(SystemExit, match="75") if stop_after else nullcontext(),
    ):
        train(config_here(**keys | more))
    return seen


def listing(keys):
    return sorted(path.name for path in keys["output_dir"].iterdir() if path.is_dir())


def as_format_1(checkpoint):
    later = {"data", "total_steps", "has_updated", "by_clock", "loss", "best", "unlogged"}
    fields = read_manifest(checkpoint).model_dump(
        exclude={"adapters": True, "reference": True, "run": True, "progress": later}
    )
    if facts := fields["architecture"]:
        facts["rope"] = {name: facts.pop(name) for name in ("theta", "scaling") if name in facts}
    (checkpoint / "manifest.json").write_text(sealed(fields | {"format": 1}))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_resumed_run_keeps_the_rows_that_its_split_held_out(keys, version):
    """Before format 3 those were always the last."""
    keys, half = keys | {"split": "3,1"}, keys["output_dir"] / "checkpoint-2"
    whole = run(keys, save_steps=2, **{"split_seed": -1} if version < 3 else {})
    (trained,) = read_metrics(keys["output_dir"], "eval_loss")
    assert (sorted(whole) == list(b"012345")) == (version < 3)
    if version < 3:
        data = read_manifest(half).progress.data.model_dump()
        as_format_1(half)
    if version == 2:
        fields = json.loads((half / "manifest.json").read_text())
        del fields["crc32"], data["fingerprint"]["split_seed"]
        fields["progress"]["data"] = data
        (half / "manifest.json").write_text(sealed(fields | {"format": 2}))
    assert run(keys, resume_from_checkpoint=half) == whole[2:]
    assert evaluate(config_here(**keys)) == trained


@pytest.mark.parametrize("version", [1, 3])
def test_a_larger_batch_trains_the_other_samples_at_their_rates(keys, version):
    whole, half = run(keys, save_steps=4), keys["output_dir"] / "checkpoint-4"
    if version == 1:
        as_format_1(half)
    assert run(keys, resume_from_checkpoint=half, gradient_accumulation_steps=2) == whole[4:]
    rates = [line["learning_rate"] for line in read_metrics(keys["output_dir"])]
    assert rates == pytest.approx([0.008, 0.007, 0.006, 0.005, 0.004, 0.002])
    assert listing(keys) == ["checkpoint-4", "checkpoint-6", "superseded-1"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.integers(1, 20), st.lists(st.integers(1, 7), min_size=3, max_size=3), st.floats(0.1, 3), st.integers(1, 5))
def test_any_batch_sizes_end_at_the_same_sample_with_the_same_rates(samples, sizes, epochs, stop):
    config = load_config({"num_train_epochs": epochs, "warmup_steps": 2})

    def steps(size, resumed, most):
        counts = {"epoch_samples": samples, "first_epoch_samples": samples, "batch_size": size}
        timeline = Timeline(config, DataRecord(fingerprint={}, first_batch_size=size, **counts), resumed)
        step, place, rates = resumed.global_step if resumed else 0, timeline.start, {}
        while step < timeline.total_steps and len(rates) < most:
            assert place < timeline.end
            rates[place] = timeline.learning_rate(step)
            step, place = step + 1, min(place + size, (place // samples + 1) * samples, timeline.end)
        return Progress(global_step=step, consumed_samples=place, seed=0, optimizer="", data=timeline.data), rates

    (unbroken, expected), progress = steps(sizes[0], None, 100), None
    assert len(expected) == math.ceil(epochs * math.ceil(samples / sizes[0]))
    for size, most in zip(sizes, [stop, stop, 100]):
        progress, rates = steps(size, progress, most)
        assert all(rates[place] == expected[place] for place in rates.keys() & expected.keys())
    assert progress.consumed_samples == unbroken.consumed_samples


def test_a_run_on_changed_data_is_refused_or_keeps_its_share_of_the_epoch(keys, caplog):
    caplog.set_level("INFO", "paddle_seqpar")
    run(keys, stop_after=6)
    write_rows(keys["train_dataset_path"], [{"text": f"{n} is a number"} for n in range(4)])
    with pytest.raises(UsageError, match=r"the content of train_dataset_path.* --allow_data_change true"):
        run(keys)
    assert len(run(keys, allow_data_change=True)) == 1
    assert "the content of train_dataset_path, the samples in an epoch (from 8 to 4)" in caplog.text
    assert read_metrics(keys["output_dir"])[-1]["learning_rate"] == pytest.approx(0.002)
    assert not run(keys, resume_from_checkpoint="latest")
    assert "Nothing is left to train" in caplog.text and caplog.text.count("data changed") == 1


def test_each_change_in_the_data_is_named_and_a_move_is_none(keys, tmp_path):
    def changed(**more):
        return ", ".join(changes(saved, data_fingerprint(config_here(**keys | more))))

    saved, data = data_fingerprint(config_here(**keys)), keys["train_dataset_path"]
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    assert changed(train_dataset_path=shutil.copy(data, tmp_path / "moved.jsonl"), learning_rate=1) == ""
    assert changed(packing=True, max_seq_len=16) == "max_seq_len (from 32 to 16), packing (from false to true)"
    assert "train_dataset_prob" in changed(train_dataset_path=[data, data], train_dataset_prob=[1, 2])
    assert changed(model={"vocab_size": 256}) == "the tokenizer"
    assert changed(chat_template=tmp_path / "chat.jinja") == "the chat template"
    data.write_text(data.read_text().replace("7 is", "9 is"))
    assert changed() == "the content of train_dataset_path"


def test_a_checkpoints_classes_keep_their_numbers(keys):
    def classes_after(names, steps, **model):
        write_rows(keys["train_dataset_path"], [{"text": "a text", "label": name} for name in names])
        resume = {"resume_from_checkpoint": "latest", "allow_data_change": True} if steps > 1 else {}
        run(keys, model=BERT | {"vocab_size": 300} | model, max_steps=steps, **resume)
        return list(read_manifest(keys["output_dir"] / f"checkpoint-{steps}").model["id2label"].values())

    assert classes_after(["bad", "good"], 1) == classes_after(["good"], 2) == ["bad", "good"]
    with pytest.raises(UsageError, match="'poor' is none of the classes"):
        classes_after(["poor", "good"], 3)
    with pytest.raises(UsageError, match="other numbers for these classes"):
        classes_after(["bad", "good"], 3, id2label={0: "good", 1: "bad"})
    assert classes_after(["poor", "good"], 4, label2id={"poor": 0, "good": 1}) == ["poor", "good"]


@pytest.mark.parametrize(("save_steps", "max_steps"), [(1, 8), (None, 8), (None, 3)])
def test_a_diverged_run_stops_and_keeps_the_last_good_checkpoint(keys, save_steps, max_steps):
    keys |= {"save_total_limit": 1, "save_steps": save_steps}
    run(keys, max_steps=2)
    with pytest.raises(UsageError, match=r"diverged: .*\(1e\+30\).* last good checkpoint is \S*checkpoint-2,"):
        run(keys, max_steps=max_steps, learning_rate=1e30, resume_from_checkpoint="latest")
    assert listing(keys) == ["checkpoint-2", "diverged-1"]


def failing_at(*steps):
    """The gradients of these steps are not finite."""
    train_step = Engine.train_step

    def poisoned(engine, batches):
        fails = engine.global_step + 1 in steps
        with mock.patch.object(engine._optimizer, "step", return_value=float("nan")) if fails else nullcontext():
            return train_step(engine, batches)

    return mock.patch.object(Engine, "train_step", poisoned)


def test_a_batch_that_is_not_finite_is_left_out_only_with_fp16_or_when_that_is_asked_for(keys, tmp_path):
    def skipped():
        return [line["global_step"] for line in read_metrics(keys["output_dir"]) if line.get("step_was_skipped")]

    keys |= {"bf16": True, "max_steps": 7, "save_steps": 2}
    with failing_at(4, 5):
        with pytest.raises(UsageError, match=r"since step 4; .* --skip_non_finite_steps true\. .*checkpoint-2,"):
            run(keys)
        assert skipped() == [4]
        assert len(run(keys, skip_non_finite_steps=True)) == 5  # from the checkpoint on
        assert skipped() == [4, 5]

    keys |= {"bf16": False, "fp16": True, "scale_loss": 1, "output_dir": tmp_path / "fp16"}
    with failing_at(1, 3, 4, 5), pytest.raises(UsageError, match=r"since step 3; .* the data\. This run has no"):
        run(keys)
    assert skipped() == [1, 3, 4, 5]


def test_a_checkpoint_from_which_no_step_succeeds_replaces_no_other(keys):
    keys |= {"save_total_limit": 1, "save_steps": 1, "warmup_steps": 1, "learning_rate": 1e30}
    with mock.patch.object(Saver, "_weights_work"), pytest.raises(UsageError, match="not been finite since step 3"):
        run(keys)
    assert listing(keys) == ["checkpoint-1", "diverged-1"]


def test_a_pretrained_table_grows_to_the_tokenizer_for_every_later_command(keys, tmp_path):
    folder, rows = write_model(tmp_path / "model"), FIELDS["llama"]["vocab_size"]
    words = {f"w{n}": n for n in range(rows + 2)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    data = write_rows(keys["train_dataset_path"], [{"text": f"w1 w{rows + 1} w2"}])
    keys |= {"model_name_or_path": folder, "max_seq_len": 8, "max_steps": 1, "eval_dataset_path": data}
    train(keys)
    train(keys | {"max_steps": 2, "resume_from_checkpoint": "latest"})
    assert evaluate(keys)["global_step"] == 2
    export(keys, tmp_path / "exported")
    assert json.loads((tmp_path / "exported/config.json").read_text())["vocab_size"] == rows + 2


def test_an_earlier_run_stays_until_the_new_one_has_a_checkpoint(keys):
    run(keys, max_steps=2, save_steps=1)
    metrics = read_metrics(keys["output_dir"])
    for restart in ({"overwrite_output_dir": True}, {"resume_from_checkpoint": keys["output_dir"] / "checkpoint-1"}):
        with mock.patch.object(Engine, "save", side_effect=StorageError("full")), pytest.raises(StorageError):
            run(keys, max_steps=2, learning_rate=0.1, **restart)
        assert listing(keys) == ["checkpoint-1", "checkpoint-2"]
    run(keys, max_steps=2, resume_from_checkpoint="latest")
    assert read_metrics(keys["output_dir"]) == metrics


@pytest.mark.parametrize("stop_after", [2, 4])
def test_an_evaluation_that_a_stop_cut_short_is_made_up_once(keys, stop_after):
    keys |= {"eval_dataset_path": write_rows(keys["data_cache_dir"].with_name("eval.jsonl"), [{"text": "a number"}])}
    keys |= {"max_steps": 4, "eval_steps": 2}
    run(keys, stop_after)
    run(keys, resume_from_checkpoint="latest")
    run(keys, resume_from_checkpoint="latest")
    assert [line["global_step"] for line in read_metrics(keys["output_dir"], "eval_loss")] == [2, 4]


def test_eval_gives_its_result_without_a_folder_to_write_to(keys, caplog):
    run(keys, max_steps=1)
    keys |= {
        "resume_from_checkpoint": keys["output_dir"] / "checkpoint-1",
        "eval_dataset_path": keys["train_dataset_path"],
    }
    line = evaluate(config_here(**keys | {"output_dir": keys["train_dataset_path"] / "out"}))
    assert line["eval_tokens"] == 8 * len("0 is a number")
    assert "The result is not stored" in caplog.text


@pytest.mark.parametrize(
    "start", [{}, {"resume_from_checkpoint": "latest"}, {"overwrite_output_dir": True}, "a path"], ids=str
)
def test_the_same_call_starts_a_run_and_continues_it(keys, start, tmp_path):
    keys, first = keys | {"max_steps": 4}, 0
    whole = run(keys, output_dir=tmp_path / "whole", save_steps=1)
    if start == "a path":
        start, first = {"resume_from_checkpoint": tmp_path / "whole/checkpoint-1"}, 1
    assert run(keys | start, stop_after=2) + run(keys | start) == whole[first:]
    assert [line["loss"] for line in read_metrics(keys["output_dir"])] == [
        line["loss"] for line in read_metrics(tmp_path / "whole")
    ][first:]
    if not start:
        assert not run(keys)


def test_overwriting_starts_afresh_once_the_data_has_changed(keys):
    keys |= {"overwrite_output_dir": True, "max_steps": 2}
    run(keys, stop_after=1)
    write_rows(keys["train_dataset_path"], [{"text": "a"}, {"text": "b"}])
    assert sorted(run(keys)) == list(b"ab")


def test_the_clock_saves_and_its_newest_two_stay(keys):
    write_rows(keys["train_dataset_path"], [{"text": "the loss of one text only falls"}])
    run(keys, save_minutes=1e-9, save_steps=2, max_steps=8)
    assert listing(keys) == [f"checkpoint-{step}" for step in (2, 4, 5, 6, 7, 8)]


@pytest.mark.parametrize("max_steps", [3, 5])
def test_the_best_checkpoint_outlives_a_loss_that_explodes(keys, max_steps):
    keys |= {"save_total_limit": 1, "save_steps": 1}
    run(keys, max_steps=2)
    run(keys, max_steps=max_steps, learning_rate=3, resume_from_checkpoint="latest")
    assert listing(keys) == ["checkpoint-2", f"checkpoint-{max_steps}"]


def test_the_checkpoint_with_the_lowest_evaluation_loss_stays(keys):
    write_rows(keys["train_dataset_path"], [{"text": "aaaaaaaa"}])
    held_out = write_rows(keys["data_cache_dir"].with_name("eval.jsonl"), [{"text": "aaab"}])
    run(
        keys, eval_dataset_path=held_out, eval_steps=1, save_steps=1, save_total_limit=1, max_steps=8, learning_rate=0.2
    )
    best = min(read_metrics(keys["output_dir"], "eval_loss"), key=lambda line: line["eval_loss"])["global_step"]
    assert best < 7 and {f"checkpoint-{best}", "checkpoint-8"} <= set(listing(keys)) and len(listing(keys)) <= 3


def test_a_new_run_sets_aside_the_curves_of_one_that_left_no_checkpoint(keys):
    logs = ["metrics.jsonl", "tensorboard/events.out.tfevents.1"]
    (keys["output_dir"] / "tensorboard").mkdir(parents=True)
    for name in logs:
        write_rows(keys["output_dir"] / name, [{"global_step": 1, "loss": 9}])
    run(keys, max_steps=1)
    assert all('"loss": 9' in (keys["output_dir"] / "superseded-1" / name).read_text() for name in logs)
    assert len(read_metrics(keys["output_dir"])) == 1


def test_a_single_step_learns_despite_a_warm_up_and_a_run_that_learns_nothing_fails(keys, tmp_path):
    run(keys, per_device_train_batch_size=8, warmup_ratio=0.1)
    assert [line["learning_rate"] for line in read_metrics(keys["output_dir"])] == [0.008]
    with pytest.raises(UsageError, match="none of the run's 2 steps changed a weight"):
        run(keys, output_dir=tmp_path / "idle", learning_rate=0, max_steps=2)
