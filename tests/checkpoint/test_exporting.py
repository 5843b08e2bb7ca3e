import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import paddle_seqpar as sp
from paddle_seqpar.checkpoint.huggingface import files
from paddle_seqpar.cli.main import main
from paddle_seqpar.config import files as config_file
from tests.checkpoint.stored_models import FIELDS, LLAMA, as_stored, naming, stored_tensors, write_model
from tests.models.whole import whole
from tests.ranks import run_on_ranks
from tests.tiny import tiny

from ..training.support import token_batch

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def assert_holds(folder, tensors, dtype="float32"):
    found = {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}
    assert found.keys() == tensors.keys()
    for name, values in tensors.items():
        assert found[name].dtype.name == dtype
        np.testing.assert_array_equal(found[name].astype("float32"), values, name)


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("family", FIELDS)
def test_pretrained_weights_come_back_as_they_were(family, tmp_path):
    config, out = naming(write_model(tmp_path / "in", family), bf16=True), tmp_path / "a b/out"
    sp.export(config, out, max_shard_size=3000)
    assert_holds(out, stored_tensors(family), "bfloat16")
    file_of = read(out / "model.safetensors.index.json")["weight_map"]
    assert all(name in load_file(out / file) for name, file in file_of.items()) and len(set(file_of.values())) > 1
    assert read(out / "config.json")["torch_dtype"] == "bfloat16"
    assert sp.build_model(naming(out)).architecture == sp.build_model(config).architecture


@pytest.mark.parametrize(
    ("family", "predictor", "count", "lost"),
    [
        ("deepseek_v3", "model.layers.2.enorm.weight", "num_nextn_predict_layers", "."),
        ("ernie4_5_moe", "model.mtp_emb_norm.0.weight", "num_nextn_predict_layers", "model.safetensors"),
        ("qwen3_next", "mtp.norm.weight", "mtp_num_hidden_layers", "."),
    ],
)
def test_predictor_layers_are_left_out_only_when_asked(family, predictor, count, lost, tmp_path, monkeypatch, capsys):
    def save(config, name):
        sp.Engine(sp.build_model(config), config).save(name)

    def export(folder, *flags):
        return main(["export", "tuned", "--export_dir", folder, *flags])

    monkeypatch.chdir(tmp_path)
    save({"model": tiny(family)}, "first")
    sp.export("first", base := tmp_path / "base")
    trained = load_file(base / "model.safetensors")
    save_file(whole := trained | {predictor: np.arange(24, dtype="float32")}, base / "model.safetensors")
    save(naming(base), "tuned")
    shutil.copytree(base, "moved")
    (shutil.rmtree if lost == "." else os.remove)(base / lost)

    assert export("out") == 1 and not os.path.exists("out")
    assert f"--model.{count} 0" in capsys.readouterr().err
    assert export("whole", "--model_name_or_path", "moved") == export("out", f"--model.{count}", "0") == 0
    assert_holds(tmp_path / "whole", whole)
    assert_holds(tmp_path / "out", trained)
    assert read(tmp_path / "out/config.json")[count] == 0


def test_the_chat_template_and_its_end_of_turn_are_exported(tmp_path):
    (tmp_path / "chat.jinja").write_text(template := "{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    sp.export(naming(write_model(tmp_path / "in"), chat_template=str(tmp_path / "chat.jinja")), tmp_path / "out")
    assert read(tmp_path / "out/generation_config.json")["stop_strings"] == ["<end>"]
    assert (tmp_path / "out/chat_template.jinja").read_text() == template


def train_and_save(config):
    engine = sp.Engine(sp.build_model(config), config)
    engine.train_step(token_batch(0, length=9))
    engine.save(f"{config['output_dir']}/checkpoint-1")
    return {name: whole(p, p) for name, p in engine.model.named_parameters()}


def test_a_checkpoint_of_many_ranks_is_exported_with_its_extended_positions(tmp_path):
    source = write_model(tmp_path / "in")
    config = naming(source, model={"rope_scaling": YARN}, output_dir=str(tmp_path / "run"), learning_rate=0.1)
    (source / "generation_config.json").write_text('{"top_p": 0.5, "eos_token_id": 2}')
    trained = run_on_ranks(train_and_save, config, mp=2, sep=2)[0]
    (source / "model.safetensors").unlink()
    sp.export(config, tmp_path / "out")
    assert_holds(tmp_path / "out", as_stored("llama", trained))
    assert read(tmp_path / "out/config.json")["rope_scaling"] == YARN
    assert read(tmp_path / "out/generation_config.json") == {"top_p": 0.5, "eos_token_id": 256}
    assert (tmp_path / "out/tokenizer.json").exists()
    with pytest.raises(sp.UsageError, match="comes from another model: num_layers is 2 there and 1 here"):
        sp.export(config | {"model": {"num_hidden_layers": 1}}, tmp_path / "other")


def test_a_resumed_run_does_not_read_the_pretrained_weights(tmp_path):
    (tmp_path / "text.txt").write_text("All work and no play.")
    source, data = write_model(tmp_path / "in"), str(tmp_path / "text.txt")
    config = naming(source, output_dir=str(tmp_path / "run"), train_dataset_path=data, eval_dataset_path=data)
    sp.train(config | {"max_steps": 1})
    (source / "model.safetensors").unlink()
    assert sp.train(config | {"max_steps": 2, "resume_from_checkpoint": "latest"}).global_step == 2
    assert sp.evaluate(config)["global_step"] == 2


def test_memory_follows_the_shard_not_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(
        config_file.read_json, "__defaults__", (1000,)
    )  # a read reserves that much, though it touches little
    model = LLAMA | {"hidden_size": 192, "intermediate_size": 192, "num_hidden_layers": 8}
    config = {"model": model, "output_dir": str(tmp_path / "run")}
    sp.Engine(sp.build_model(config), config).save(tmp_path / "run/checkpoint-0")
    tracemalloc.start()
    sp.export(config, tmp_path / "out", max_shard_size=400_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < read(tmp_path / "out/model.safetensors.index.json")["metadata"]["total_size"] / 3


def test_nothing_is_overwritten_unasked(tmp_path):
    config, out = naming(write_model(tmp_path / "in")), tmp_path / "out"
    out.mkdir()
    sp.export(config, out, max_shard_size=3000)
    with pytest.raises(sp.UsageError, match="--overwrite_export_dir"):
        sp.export(config, out)
    sp.export(config, out, dtype="float16", overwrite=True)
    assert_holds(out, stored_tensors("llama"), "float16")
    assert not (out / "model.safetensors.index.json").exists()
    (out / "notes.txt").write_text("mine")
    for target, cause in [
        (out, "holds 'notes.txt'"),
        (out / "notes.txt", "is a file"),
        (tmp_path / "in", "comes from"),
    ]:
        with pytest.raises(sp.UsageError, match=cause):
            sp.export(config, target, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_failed_export_leaves_the_earlier_one_and_nothing_else(fault, tmp_path, monkeypatch):
    config, out, save_file = naming(write_model(tmp_path / "in")), tmp_path / "out", files.save_file
    sp.export(config, out)

    def fail_at_the_second_shard(tensors, path, metadata):
        if "00002-of" in path.name:
            raise fault
        save_file(tensors, path, metadata)

    monkeypatch.setattr(files, "save_file", fail_at_the_second_shard)
    with pytest.raises(sp.StorageError if isinstance(fault, OSError) else KeyboardInterrupt):
        sp.export(config, out, dtype="float16", max_shard_size=3000, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]
    assert_holds(out, stored_tensors("llama"))


def test_a_weight_that_the_dtype_cannot_hold_is_named(tmp_path):
    folder = write_model(tmp_path / "in", tensors=stored_tensors("llama") | {"model.norm.weight": np.full(12, -1e5)})
    with pytest.raises(sp.UsageError, match=r"model\.norm\.weight holds 1e\+05, too large for float16"):
        sp.export(naming(folder), tmp_path / "out", dtype="float16")
