import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_seqpar.cli import ranks, supervisor
from paddle_seqpar.cli.arguments import parse
from paddle_seqpar.cli.display import Display
from paddle_seqpar.cli.main import main
from paddle_seqpar.config.schema import Config, load_config
from paddle_seqpar.data import open_samples
from tests.pool import GPUS, need_ranks

ROOT = Path(__file__).parents[2]
CONFIG = """
model: {model_type: llama, vocab_size: 320, hidden_size: 24, intermediate_size: 32, num_hidden_layers: 1,
        num_attention_heads: 3}
train_dataset_path: text.txt
max_seq_len: 32
chunk_size: 16
max_steps: 2
output_dir: out
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.yaml").write_text(CONFIG)
    Path("text.txt").write_text("All work and no play. " * 9)
    Path("bad.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": [1, 999]}\n')


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def losses(folder):
    return [json.loads(line).get("loss") for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("command", [[], ["train"]])
def test_help_lists_every_key_and_loads_nothing_heavy(command):
    done = python("-X", "importtime", "-m", "paddle_seqpar", *command, "--help")
    for name, key in Config.model_fields.items():
        if name not in ("keys_without_effect", "recalled"):  # no settings
            assert f"--{name} " in done.stdout and key.description in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"paddle", "numpy"}


def test_overrides_take_every_usual_form():
    words = ["--Learning-Rate=1e-3", "--bf16", "--model.hidden_size", "48", "--max_steps", "-1", "--max_seq_length"]
    words += ["64", "--output_dir", "runs/a #1: b", "--frozen_parameters", "['*embed*', head]", "--chunk_size", "null"]
    config = parse(["train", "--seed", "7", "run.yaml", *words, "--seed", "8"])[1]
    assert (config.learning_rate, config.bf16, config.max_steps, config.max_seq_len) == (1e-3, True, None, 64)
    assert (config.output_dir, config.frozen_parameters) == (Path("runs/a #1: b"), ("*embed*", "head"))
    assert (config.architecture.hidden_size, config.chunk_size, config.seed) == (48, None, 8)


@pytest.mark.parametrize("name", ["[2024] notes.txt", "[2024]", "{a}.txt", "'tis.txt", '"a" b', "[a]: b"])
def test_a_path_stays_a_path(name):
    Path("[2024]").mkdir()
    config = parse(["train", "run.yaml", "--train_dataset_path", name, "--output_dir", name])[1]
    assert (*config.train_dataset_path, config.output_dir) == (Path(name), Path(name))
    assert parse(["train", "run.yaml", "--train_dataset_path", "[a, b]"])[1].train_dataset_path == (
        Path("a"),
        Path("b"),
    )


@pytest.mark.parametrize(
    "line",
    [
        "train --bf16 run.yaml",
        "train --packing no --bf16 settings --seed 1",
        "train --bf16 true --resume_from_checkpoint run.yaml",
        "train --bf16 --model.mlp_bias run.yaml",
        "generate --bf16 --chat run.yaml --prompt Hi --output_dir null",
    ],
)
def test_a_flag_without_a_value_may_come_before_the_config(line):
    Path("settings").write_text(CONFIG)
    config = parse(line.split())[1]
    assert config.bf16 and config.max_seq_len == 32


@pytest.mark.parametrize(
    "line, cause",
    [
        ("trian run.yaml", "did you mean 'train'"),
        ("train", "required: CONFIG"),
        ("train nowhere.yaml", "cannot read nowhere.yaml"),
        ("train run.yaml extra", "unrecognized arguments: extra"),
        ("train run.yaml --output_dir", "--output_dir needs a value"),
        ("train run.yaml --output_dir null", "train needs output_dir"),
        ("train run.yaml --max_step 3", "did you mean 'max_steps'"),
        ("train run.yaml --split [1,", "split is '[1'"),
        ("train run.yaml --lr_multipliers {a", "the value of --lr_multipliers"),
        ("train --bf16 true", "required: CONFIG"),
        ("train run.yaml --tensor_parallel_degree 2", "use sep_parallel_size"),
        ("train run.yaml --train_dataset_path nowhere.txt", "nowhere.txt does not exist"),
        ("train run.yaml --eval_dataset_path bad.jsonl", "bad.jsonl, line 2: input id 999"),
        ("train run.yaml --data_cache_dir text.txt/cache", "set data_cache_dir"),
        ("train run.yaml --sep 2", "did you mean 'sep_parallel_size'"),
        ("train run.yaml --sep_parallel_size 1000000", "1,000,000 ranks, which do not fit"),
        ("train run.yaml --eval_steps 1", "needs eval_dataset_path"),
        ("train run.yaml --offload disk --offload_dir text.txt/idle", "text.txt is not a writable folder"),
        ("plan ~run.yaml", "cannot read ~run.yaml"),
        ("generate run.yaml --prompt_file ~prompt.txt --output_dir null", "cannot read ~prompt.txt"),
        ("export run.yaml --export_dir ~exported --output_dir null", "output_dir is not set"),
        ("eval run.yaml", "output_dir out does not exist"),
        ("eval run.yaml --output_dir null", "eval needs eval_dataset_path"),
        ("prepare run.yaml --output_dir null", "--output_prefix"),
    ],
)
def test_a_mistake_is_one_line_before_any_rank_starts(line, cause, capsys, monkeypatch):
    monkeypatch.setattr(supervisor, "started", lambda *_: pytest.fail("a rank was started"))
    assert main(line.split()) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ") and cause in err and err.count("\n") == 1


def test_degrees_are_checked_against_the_launcher(capsys, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "3")
    assert main(["train", "run.yaml", "--sep_parallel_size", "2"]) == 1
    assert "started 3 ranks, but sep_parallel_size 2 needs a multiple of 2" in capsys.readouterr().err


@pytest.mark.parametrize("given, threads", [("", "4"), ("3", "3")])
def test_launched_ranks_share_the_cores_unless_told_otherwise(given, threads, monkeypatch):
    variables = {"PADDLE_TRAINER_ID": "0", "PADDLE_TRAINERS_NUM": "4", "PADDLE_LOCAL_SIZE": "2"}
    for name, value in (variables | {"OMP_NUM_THREADS": given}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9)))
    ranks.prepare_process(load_config("run.yaml"))
    assert os.environ["OMP_NUM_THREADS"] == threads


def test_prepared_data_gives_the_same_samples_and_is_not_overwritten_unasked(capsys):
    line = ["prepare", "run.yaml", "--output_prefix", "my data/v1.5"]
    assert main(line) == 0
    assert capsys.readouterr().out == "my data/v1.5\n"
    assert sorted(os.listdir("my data")) == ["v1.5.bin", "v1.5.idx", "v1.5.origin"]

    def rows(path):
        samples = open_samples(load_config("run.yaml", {"train_dataset_path": path}), "train")
        return [sample["input_ids"].tolist() for sample in samples]

    assert main(line) == 1
    assert main([*line, "--overwrite_output_dir", "--train_dataset_path", "bad.jsonl"]) == 1
    for path in ("my data/v1.5", "my data/v1.5.bin", "my data/v1.5.idx", "my data"):
        assert rows(path) == rows("text.txt")


def test_a_terminal_gets_a_bar_and_text_stays_text(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("TERM", "xterm")
    display = Display()
    metrics = {"global_step": 3, "loss": 2.5, "interval_tokens_per_second_per_device": 1e3, "peak_memory_bytes": 2**29}
    metrics |= {"learning_rate": 3e-4, "step_seconds": 1.5}
    display.show({"text": "plain line", "warning": False, "metrics": metrics, "total_steps": 9})
    display.write("[bold]a :smile: \x1b]0;title\x07")
    display.end_bar()
    shown = terminal.getvalue()
    assert "3/9  loss 2.5000  lr 3.0e-04  1.5s  1,000 tok/s/rank  0.50 GiB" in shown and "plain line" not in shown
    assert "[bold]a :smile: \\x1b]0;title\\x07" in shown


def test_the_bar_keeps_its_time_left_at_80_columns(monkeypatch):
    monkeypatch.setattr(sys, "stderr", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    display = Display()
    metrics = {"global_step": 12345, "loss": 12.5, "learning_rate": 3e-4, "step_seconds": 100.5, "mfu": 0.4}
    metrics |= {"interval_tokens_per_second_per_device": 1e5, "peak_memory_bytes": 2**36}
    display.show({"text": "", "warning": False, "metrics": metrics, "total_steps": 100000})
    display.end_bar()
    last = sys.stderr.getvalue().rpartition("train")[2]
    assert "12345/100000  loss 12.5000  100,000 tok/s/rank" in last and "-:--:--" in last and "…" not in last


def test_train_then_eval():
    trained = python("-m", "paddle_seqpar", "train", "run.yaml", "--sep_parallel_size", "1" if GPUS == 1 else "2")
    assert len(losses("out")) == 2 and "LAUNCH" not in trained.stderr and not Path("log").exists()
    line = json.loads(python("-m", "paddle_seqpar", "eval", "run.yaml", "--eval_dataset_path", "text.txt").stdout)
    assert (line["global_step"], line["eval_tokens"]) == (2, 199 - 7)  # a window's first token is not predicted


@pytest.mark.slow
def test_paddles_launcher_gives_the_same_run():
    need_ranks(4)
    launcher = ["-m", "paddle.distributed.launch", "--nproc_per_node", "4", "--host", "127.0.0.1"]
    python(*launcher, str(ROOT / "tools/train.py"), "run.yaml", "--sep_parallel_size", "2")
    python("-m", "paddle_seqpar", "train", "run.yaml", "--per_device_train_batch_size", "2", "--output_dir", "alone")
    assert losses("out") == pytest.approx(losses("alone"), rel=1e-4)
