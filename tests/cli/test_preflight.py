"""`train` looks at the node's room for offload before any rank starts."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from paddle_seqpar.cli import preflight
from paddle_seqpar.config.schema import load_config
from paddle_seqpar.errors import UsageError
from tests.training.support import LLAMA

GIB = 2**30
TWO_MILLION = Path(__file__).parents[2] / "configs" / "llama-8b-2m.yaml"


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Makes this a GPU machine of that much memory, in a container with that limit."""

    def pretend(memory, container="max"):
        (tmp_path / "memory.max").write_text(f"{container}\n")
        monkeypatch.setattr(preflight, "_CGROUP_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
        monkeypatch.setattr(preflight, "_physical_memory", lambda: memory)
        monkeypatch.setattr(preflight, "has_gpu_build", lambda: True)

    return pretend


@pytest.mark.parametrize(("memory", "container"), [(512 * GIB, "max"), (2048 * GIB, 512 * GIB)])
def test_two_million_tokens_are_refused_on_a_node_with_too_little_memory(node, memory, container):
    node(memory, container)
    with pytest.raises(UsageError, match=r"8 ranks would offload at least .* only 512.0 GiB .* offload: disk"):
        preflight.check_offload_room(load_config(TWO_MILLION), 2**21)


@pytest.mark.parametrize(
    ("memory", "first_length", "warns"),
    [(2048, 2**21, False), (1024, 2**21, True), (512, 2**16, True), (64, None, True)],
)
def test_a_job_that_may_fit_is_not_refused(node, caplog, memory, first_length, warns):
    node(memory * GIB)
    preflight.check_offload_room(load_config(TWO_MILLION), first_length)
    assert ("At max_seq_len, this node's 8 ranks" in caplog.text) == warns


def test_only_the_ranks_of_this_node_count_and_each_may_pin_half_of_it(node, monkeypatch, caplog):
    node(256 * GIB)
    for name, value in {"TRAINER_ID": "0", "TRAINERS_NUM": "8", "LOCAL_SIZE": "1"}.items():
        monkeypatch.setenv(f"PADDLE_{name}", value)
    preflight.check_offload_room(load_config(TWO_MILLION), 2**21)
    assert "pin only half" in caplog.text


def test_the_disk_must_hold_the_first_rows_of_the_data_and_not_max_seq_len(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(preflight.shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))

    def check(length):
        data = tmp_path / f"{length}.jsonl"
        data.write_text(json.dumps({"input_ids": [1] * length}))
        keys = {"max_seq_len": 4096, "offload": "disk", "offload_dir": tmp_path / "not" / "yet"}
        model = LLAMA | {"max_position_embeddings": 4096}
        preflight.check_job(load_config({"model": model, "train_dataset_path": data, **keys}), "train", None)

    check(10)
    assert "set offload_dir to a larger disk" in caplog.text
    with pytest.raises(UsageError, match=r"in step 1, .*yet has only"):
        check(4096)
