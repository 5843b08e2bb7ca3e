"""A checkpoint remembers its run: later commands need only what the user has changed since."""

import json
import math
import shutil
from pathlib import Path

import pytest
import tokenizers
import yaml

import paddle_seqpar as sp
from paddle_seqpar.checkpoint.manifest import read_manifest
from paddle_seqpar.cli.arguments import parse
from paddle_seqpar.data import load_tokenizer
from tests.checkpoint.stored_models import write_model

from .support import read_metrics
from .test_resume import as_format_1, run, write_rows

FORMAT_2 = Path(__file__).parents[1] / "checkpoint" / "format-2"
KEYS = {"model_name_or_path": "base", "train_dataset_path": "data.jsonl", "eval_dataset_path": "data.jsonl"}
KEYS |= {"max_seq_len": 8, "max_steps": 1, "learning_rate": 0.01, "output_dir": "out", "data_cache_dir": "cache"}
FLAGS = "--model.rope_theta 500000 --tokenizer words --chat_template chat.jinja --learning_rate 0.02"
TEMPLATE, SECRET = "{% for m in messages %}{{ m.content }} {% endfor %}", "hf_made_up_for_this_test"


def write_tokenizer(folder, words):
    folder.mkdir(exist_ok=True)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"token": SECRET}))


def write_config(keys):
    Path("run.yaml").write_text(yaml.safe_dump(keys))


def command(name, flags=""):
    return parse([name, "run.yaml", *flags.split()])[1]


@pytest.fixture
def trained(tmp_path, monkeypatch, caplog):
    """One step, with FLAGS over run.yaml."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    caplog.set_level("INFO", "paddle_seqpar")
    write_tokenizer(write_model(tmp_path / "base"), "abcd")
    write_tokenizer(tmp_path / "words", "dcba")
    write_rows(tmp_path / "data.jsonl", [{"text": "a b c d a b"}])
    Path("chat.jinja").write_text(TEMPLATE)
    write_config(KEYS)
    sp.train(command("train", f"{FLAGS} --frozen_parameters layers.0.*"))
    return tmp_path / "out"


def test_later_commands_use_the_runs_flags_and_need_none_of_its_files(trained, tmp_path):
    [line] = read_metrics(trained, "eval_loss")
    assert sp.evaluate("run.yaml") == pytest.approx(line)
    Path("chat.jinja").write_text("the next experiment")
    write_tokenizer(tmp_path / "words", "abcd")
    shutil.rmtree("base")
    assert sp.evaluate(command("eval")) == sp.evaluate({"output_dir": trained}) == pytest.approx(line)
    assert load_tokenizer(command("generate", "--prompt a")).encode("a d") == [3, 0]
    assert load_tokenizer(command("eval", "--tokenizer words")).encode("a d") == [0, 3]
    sp.export("run.yaml", "exported")
    assert json.loads(Path("exported/config.json").read_text())["rope_theta"] == 500000
    assert Path("exported/chat_template.jinja").read_text() == TEMPLATE
    assert read_manifest(trained / "checkpoint-1").run.version == sp.__version__
    assert not [path for path in trained.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    (trained / "checkpoint-1/chat_template.jinja").write_text("damage")
    with pytest.raises(sp.StorageError, match=r"chat_template\.jinja is missing or changed"):
        command("eval")


def test_a_checkpoint_without_a_config_still_gives_its_positions(trained):
    as_format_1(trained / "checkpoint-1")
    sp.export("run.yaml", "exported")
    assert json.loads(Path("exported/config.json").read_text())["rope_theta"] == 500000
    with pytest.raises(sp.UsageError, match="trained with other positions"):
        sp.load_weights(sp.build_model("run.yaml"), trained / "checkpoint-1")


def test_a_resumed_run_keeps_its_flags_until_the_user_changes_them(trained, caplog):
    def resumed(steps, flags="", **keys):
        write_config({name: value for name, value in (KEYS | {"max_steps": steps} | keys).items() if value})
        config = sp.train(command("train", f"--resume_from_checkpoint {flags}")).config
        return config.learning_rate, config.frozen_parameters, config.weight_decay

    assert resumed(2, weight_decay=0.5) == (0.02, ("layers.0.*",), 0.5)
    assert resumed(3, learning_rate=0.03) == (0.03, ("layers.0.*",), 0)
    assert "learning_rate is now 0.03; it was 0.02" in caplog.text
    assert resumed(4, "--frozen_parameters null", learning_rate=0.03) == resumed(5, learning_rate=0.03) == (0.03, (), 0)
    assert read_manifest(trained / "checkpoint-5").model["rope_theta"] == 500000


def test_a_changed_tokenizer_stops_a_resumed_run_and_a_deleted_one_does_not(trained, tmp_path):
    flags = "--resume_from_checkpoint --max_steps 4 --save_steps 1 --save_total_limit 1"
    write_tokenizer(tmp_path / "words", "abcd")
    with pytest.raises(sp.UsageError, match=r"changed since .*: the tokenizer"):
        sp.train(command("train", flags))
    shutil.rmtree("words")
    shutil.rmtree("base")
    sp.train(command("train", flags))
    first, last = (read_manifest(trained / f"checkpoint-{step}").run for step in (1, 4))
    assert last.files == first.files and last.config["tokenizer"] == "words"


def test_an_evaluation_of_something_else_stays_out_of_the_curve(trained):
    curve = [line for line in (trained / "metrics.jsonl").read_text().splitlines(True) if "eval_loss" not in line]
    (trained / "metrics.jsonl").write_text("".join(curve))
    other = sp.evaluate(command("eval", "--max_seq_len 4"))
    assert not read_metrics(trained, "eval_loss")
    assert other.items() | {("max_seq_len", 4)} <= json.loads((trained / "evaluations.jsonl").read_text()).items()
    own = sp.evaluate(command("eval"))
    assert read_metrics(trained, "eval_loss") == [own]


def test_using_an_unfinished_run_says_so_and_a_missing_one_is_refused(tmp_path, caplog):
    data = write_rows(tmp_path / "data.jsonl", [{"text": "a text"}])
    run({"train_dataset_path": data, "output_dir": tmp_path / "out", "max_steps": 2000}, stop_after=1)
    sp.export({"output_dir": tmp_path / "out"}, tmp_path / "exported")
    assert "is unfinished: it has the weights of step 1 of 2,000" in caplog.text
    mistyped = {"model_name_or_path": tmp_path / "exported", "output_dir": tmp_path / "uot", "eval_dataset_path": data}
    for use in (sp.evaluate, lambda config: sp.export(config, tmp_path / "other")):
        with pytest.raises(sp.UsageError, match=r"uot does not exist.* --output_dir null"):
            use(mistyped)


@pytest.mark.parametrize("use", ["generate --prompt a", "eval", "needle --lengths 64", "export --export_dir exported"])
def test_the_model_before_training_is_used_only_when_it_is_asked_for(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config({"model_name_or_path": str(write_model(tmp_path / "base")), "output_dir": "out"})
    name, flags = f"{use} ".split(" ", 1)
    with pytest.raises(sp.UsageError, match=r"out does not exist.* --output_dir null"):
        command(name, flags)
    assert command(name, f"{flags} --output_dir null").resume_from_checkpoint is None


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "runs"))


@pytest.mark.parametrize("name", ["plain", "lora-dpo"])
def test_a_run_of_format_2_goes_on_with_the_losses_that_its_release_gave(name, format_2):
    sp.export(f"{name}.yaml", "exported")
    sp.train(parse(["train", f"{name}.yaml", "--resume_from_checkpoint"])[1])
    ours, theirs = ([line["loss"] for line in read_metrics(folder / name)] for folder in (Path(), FORMAT_2))
    assert ours == pytest.approx(theirs, rel=1e-5) and len(ours) == 4
    assert Path("exported/config.json").exists()


def test_dpo_gets_a_fresh_reference_when_its_positions_change(format_2):
    def references(folder, *flags):
        engine = sp.train(parse(["train", "lora-dpo.yaml", "--output_dir", folder, *flags])[1])
        return engine.model.objective.reference.values

    scaled = ("--model.rope_scaling", "{rope_type: linear, factor: 8}")
    resume = ("--resume_from_checkpoint", "lora-dpo/checkpoint-2")
    stale, fresh, right = references("a", *resume), references("b", *resume, *scaled), references("c", *scaled)
    assert fresh and all(fresh[key] == pytest.approx(right[key], rel=1e-6) for key in fresh)
    assert not any(math.isclose(fresh[key][0], stale[key][0], rel_tol=1e-6) for key in fresh)


def test_a_folder_stands_in_for_the_yaml_file(trained):
    [line] = read_metrics(trained, "eval_loss")
    Path("run.yaml").unlink()
    for folder in ("out", "out/checkpoint-1/"):
        assert sp.evaluate(parse(["eval", folder])[1]) == pytest.approx(line)
    assert parse(["generate", "--chat", "out", "--prompt", "a"])[1].resume_from_checkpoint == "out/checkpoint-1"
    sp.export("out", "exported")
    again = parse(["eval", "exported", "--eval_dataset_path", "data.jsonl", "--max_seq_len", "8"])[1]
    assert sp.evaluate(again)["eval_loss"] == pytest.approx(line["eval_loss"])
    Path("words/adapter_config.json").write_text('{"base_model_name_or_path": "base"}')
    adapted = parse(["eval", "words"])[1]
    assert (adapted.model_name_or_path, adapted.lora_path) == ("base", "words")
    as_format_1(trained / "checkpoint-1")
    for source, cause in {"out": "give the YAML file", "cache": "holds no checkpoint", "a.yml": "cannot read"}.items():
        with pytest.raises(sp.UsageError, match=cause):
            parse(["eval", source])
