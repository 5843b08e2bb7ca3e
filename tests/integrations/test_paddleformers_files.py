"""PaddleFormers' YAML jobs and saved folders, with its real package and with our own trainer."""

import json
import subprocess
import sys

import numpy as np
import paddle
import pytest
import yaml
from safetensors.numpy import load_file

import paddle_seqpar as sp
from tests.checkpoint.stored_models import naming
from tests.ranks import launch, run_on_fresh_ranks
from tests.reference import assert_close
from tests.training.support import read_metrics

from . import paddleformers_jobs as jobs

pytestmark = pytest.mark.paddleformers

IDS = np.random.default_rng(0).integers(1, 40, (1, 11))
FORMATS = {
    "flex": {},
    "hf": {"save_checkpoint_format": "sharding_io"},
    "paddle": {"save_checkpoint_format": "sharding_io", "save_to_hf": False, "safe_serialization": True},
}


def save_each_way(folder):
    logits = {}
    for family in ("Llama", "Ernie4_5", "Qwen2", "Qwen3"):
        config_class, model_class = jobs.classes(family)
        model = jobs.draw_weights(model_class(config_class(**jobs.SIZES, fuse_rms_norm=False)))
        logits[family] = model(paddle.to_tensor(IDS), return_dict=True).logits.numpy()
        for name, options in FORMATS.items():
            model.save_pretrained(str(folder / family / name), **options)
    return logits


def test_a_folder_that_it_saved_gives_its_logits_here(tmp_path):
    for family, expected in run_on_fresh_ranks(1, save_each_way, tmp_path)[0].items():
        for name in FORMATS:
            assert_close(sp.build_model(naming(tmp_path / family / name))(IDS), expected, 1e-5, (family, name))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The keys of its SFT examples, for a tiny ERNIE with a tokenizer of bytes."""
    folder = tmp_path_factory.mktemp("job")
    config = {"model": jobs.SIZES | {"model_type": "ernie4_5", "vocab_size": 260, "initializer_range": 0.2}}
    config["output_dir"] = folder / "start"
    sp.Engine(sp.build_model(config), config).save(folder / "start" / "checkpoint-0")
    sp.export(config, folder / "model")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    (folder / "model" / "chat_template.jinja").write_text(template + "{{ 'assistant: ' if add_generation_prompt }}")
    for name, count in (("a", 6), ("b", 6), ("eval", 2)):
        rows = [{"src": [f"Count {name} to {n}."], "tgt": [" ".join(map(str, range(n + 2)))]} for n in range(count)]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model_name_or_path": str(folder / "model"),
        "train_dataset_path": f"{folder}/a.jsonl,{folder}/b.jsonl",
        "eval_dataset_path": f"{folder}/eval.jsonl",
        **{"train_dataset_type": "erniekit,erniekit", "train_dataset_prob": "0.5,0.5", "mix_strategy": "concat"},
        **{"eval_dataset_type": "erniekit", "eval_dataset_prob": "1.0", "template_backend": "jinja"},
        **{"stage": "SFT", "fine_tuning": "full", "_attn_implementation": "flashmask", "max_seq_len": 101},
        **{"packing": True, "do_train": True, "do_eval": True, "max_steps": 2, "gradient_accumulation_steps": 2},
        **{"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "eval_accumulation_steps": 16},
        **{"evaluation_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 100},
        **{"learning_rate": 0.01, "adam_epsilon": 0.001, "logging_steps": 1, "disable_tqdm": True, "seed": 3},
        **{"use_fused_head_and_loss_fn": True, "loss_subbatch_sequence_length": 16, "sharding": "stage1"},
        **{"sharding_parallel_size": -1, "unified_checkpoint": False, "compute_type": "float32"},
        **jobs.RECOMPUTE,
    }


def run_job(job, out, sep):
    """Its mean loss."""
    command = [sys.executable, "-m", "paddle_seqpar.integrations.paddleformers_yaml"]
    ours = {"custom_register_path": subprocess.check_output(command, text=True).strip(), "chunk_size": 32}
    keys = job | ours | {"sep_parallel_size": sep, "output_dir": str(out), "fp16_opt_level": "O1"}
    out.with_suffix(".yaml").write_text(yaml.safe_dump(keys))
    for rank in launch(["-m", "paddleformers.cli.launcher", "train", out.with_suffix(".yaml")], sep, timeout=600):
        assert rank.returncode == 0, rank.stderr[-3000:]
    return json.loads((out / "train_results.json").read_text())["train_loss"]


def test_its_dpo_job_with_lora_starts_from_an_even_choice(job, tmp_path):
    pairs = [{"src": [f"Say {n}."], "tgt": [], "response": [[str(n)], ["No."]], "sort": [1, 0]} for n in range(8)]
    (data := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    keys = {"stage": "DPO", "fine_tuning": "lora", "max_steps": 1, "max_prompt_len": 50, "eval_dataset_path": str(data)}
    keys |= {"train_dataset_path": str(data), "train_dataset_type": "erniekit", "train_dataset_prob": "1.0"}
    assert run_job(job | keys, tmp_path / "out", 2) == pytest.approx(np.log(2))


def test_its_yaml_job_needs_one_more_line_and_its_result_loads_here(job, tmp_path):
    weights, logs = [], []
    for sep in (1, 2):
        logs.append(run_job(job, out := tmp_path / str(sep), sep))
        weights.append({name: x for file in out.glob("*.safetensors") for name, x in load_file(file).items()})
    start = load_file(f"{job['model_name_or_path']}/model.safetensors")
    assert_close(logs[1], logs[0], 1e-5)
    for name, values in start.items():
        assert_close(weights[1][name] - values, weights[0][name] - values, 1e-3, name)
        assert (weights[0][name] != values).any()
    loaded = sp.build_model({"model_name_or_path": tmp_path / "2"})
    assert_close(loaded.layers[1].mlp.up_proj.weight, weights[1]["model.layers.1.mlp.up_proj.weight"].T, 0)


def test_the_same_job_runs_in_our_trainer_and_reports_to_visualdl(job, tmp_path, caplog):
    from visualdl import LogReader

    sp.train(job | {"output_dir": tmp_path, "report_to": "visualdl", "logging_dir": tmp_path / "vdl"})
    assert "train_dataset_type is not used" in caplog.text
    (log,) = (tmp_path / "vdl").iterdir()
    points = LogReader(file_path=str(log)).get_data("scalar", "train/loss")
    assert [point.value for point in points] == pytest.approx([line["loss"] for line in read_metrics(tmp_path)])
    assert len(points) == 2
