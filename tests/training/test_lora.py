import json

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

import paddle_seqpar as sp
from paddle_seqpar.checkpoint.manifest import read_manifest
from paddle_seqpar.config.schema import load_config
from paddle_seqpar.training.startup import load_engine
from tests.checkpoint.stored_models import naming, stored_tensors, write_model
from tests.models import families
from tests.ranks import run_on_ranks
from tests.reference import assert_close

from .support import config_here, layout_name, llama_engine, local_weights, own_rows, token_batch, write_documents

LORA = {"lora": True, "lora_rank": 3, "model": {"num_hidden_layers": 2}}
IDS = token_batch(0, length=8)["input_ids"]


def three_steps(folder, keys):
    """The third comes after a save and a load."""
    engine = llama_engine(**LORA | keys)
    results = [engine.train_step(own_rows(token_batch(seed))) for seed in range(2)]
    engine.save(folder)
    engine = llama_engine(**LORA | keys)
    engine.load(folder)
    results.append(engine.train_step(own_rows(token_batch(2))))
    return [(result.loss, result.grad_norm) for result in results], engine.eval_step(own_rows(token_batch(3))).loss


@pytest.mark.parametrize(
    ("layout", "keys"),
    [
        ({"mp": 2, "sep": 2}, {"recompute": True}),
        ({"sep": 2}, {"offload_model": True, "offload": "disk", "recompute": True}),
        pytest.param({"sep": 2}, {"sharding": "stage2"}, marks=pytest.mark.slow),
        pytest.param({"pp": 2}, {}, marks=pytest.mark.slow),
        pytest.param({"sharding": 2, "sep": 2}, {"sharding": "stage3"}, marks=pytest.mark.slow),
    ],
    ids=layout_name,
)
def test_every_layout_trains_saves_and_resumes_as_one_process_does(layout, keys, tmp_path):
    engine = llama_engine(**LORA)
    results = [engine.train_step(token_batch(seed)) for seed in range(3)]
    for steps, loss in run_on_ranks(three_steps, tmp_path / "saved", keys, **layout):
        np.testing.assert_allclose(steps, [(result.loss, result.grad_norm) for result in results], rtol=2e-5)
        assert loss == pytest.approx(engine.eval_step(token_batch(3)).loss, rel=2e-5)
    alone = llama_engine(**LORA)
    alone.load(tmp_path / "saved")
    assert alone.train_step(token_batch(2)).loss == pytest.approx(results[2].loss, rel=2e-5)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_checkpoint_holds_the_adapters_alone_and_needs_its_base(bf16, tmp_path):
    engine = llama_engine(**LORA, bf16=bf16)
    before = local_weights(engine.model)
    for seed in range(2):  # lora_A has no gradient while lora_B is zero
        engine.train_step(token_batch(seed))
    engine.save(tmp_path / "saved")
    manifest, after = read_manifest(tmp_path / "saved"), local_weights(engine.model)
    changed = {name for name in before if (before[name][1] != after[name][1]).any()}
    assert changed == set(manifest.weights) == {name for name in before if "lora_" in name}
    assert {name.partition("/")[0] for name in manifest.optimizer} == changed

    base = sp.build_model(config_here(model=LORA["model"]))
    sp.load_weights(base, tmp_path / "saved")
    assert_close(base(IDS), engine.model(IDS), 3e-2 if bf16 else 1e-6)
    for keys, cause in (
        ({"seed": 1}, "trained on other base weights: .* from the seed 42"),
        ({"lora_alpha": 5}, "rank 3 and alpha 6 there, and rank 3 and alpha 5 here"),
        ({"lora_target_modules": "q_proj"}, "no adapter here"),
        ({"lora": False}, "no adapter here"),
    ):
        with pytest.raises(sp.UsageError, match=cause):
            llama_engine(**LORA | keys).load(tmp_path / "saved")


@pytest.mark.parametrize(("keys", "cause"), [({"lora": True}, "has no adapters"), ({"stage": "dpo"}, "made with it")])
def test_an_engine_refuses_keys_that_its_model_was_not_built_with(keys, cause):
    with pytest.raises(sp.UsageError, match=cause):
        sp.Engine(sp.build_model(config_here()), keys)


def test_a_whole_checkpoint_does_not_resume_as_adapters(tmp_path):
    llama_engine(model=LORA["model"]).save(tmp_path / "saved")
    with pytest.raises(sp.UsageError, match="holds a whole model and no LoRA adapters"):
        llama_engine(**LORA).load(tmp_path / "saved")


def train_adapters(tmp_path, family="llama", **keys):
    """-> the config without the LoRA keys, and the trained model's logits."""
    config = naming(write_model(tmp_path / "base", family), output_dir=tmp_path / "run")
    data = write_documents(tmp_path / "data.jsonl", 6)
    config |= {"train_dataset_path": data, "eval_dataset_path": data, "max_steps": 2, "learning_rate": 0.05}
    engine = sp.train(config | {"lora": True, "lora_rank": 2, "lora_alpha": 3} | keys)
    engine.model.eval()
    return config, engine.model(IDS)


def logits_of(config):
    model = sp.build_model(config)
    model.eval()
    return model(IDS)


@pytest.mark.parametrize(("family", "targets"), [("qwen2", ()), ("gpt2", ("q_proj", "v_proj", "c_fc"))])
def test_evaluation_and_both_exports_have_the_trained_adapters(family, targets, tmp_path):
    config, trained = train_adapters(tmp_path, family, lora_target_modules=targets)
    fresh = config | {"output_dir": None}
    assert not np.allclose(logits_of(fresh), trained, atol=0.1)
    logged = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert sp.evaluate(config)["eval_loss"] == pytest.approx(logged["eval_loss"], rel=1e-6)

    sp.export(config, tmp_path / "merged")
    sp.export(config, tmp_path / "peft", merge_lora=False)
    sp.export(fresh | {"lora_path": tmp_path / "peft"}, tmp_path / "merged later")
    assert not (tmp_path / "peft" / "model.safetensors").exists()
    assert_close(logits_of(fresh | {"lora_path": tmp_path / "peft"}), trained, 1e-5)
    for name in ("merged", "merged later"):
        assert_close(logits_of(naming(tmp_path / name)), trained, 1e-5)
    count = 8 if family == "gpt2" else 24  # this GPT-2 has 10 positions
    texts = [
        load_engine(load_config(keys))[0].generate([97, 98], max_new_tokens=count, random_seed=0)
        for keys in (config, naming(tmp_path / "merged"), fresh)
    ]
    assert texts[0] == texts[1] != texts[2]

    write_model(tmp_path / "base", family, {name: x * 1.01 for name, x in stored_tensors(family).items()})
    for command in (sp.evaluate, lambda keys: sp.export(keys, tmp_path / "other")):
        with pytest.raises(sp.UsageError, match=f"other base weights.*model_name_or_path {tmp_path / 'base'}"):
            command(config)


@pytest.mark.parametrize(("fields", "batch"), [(families.CLASSIFIER, "classifier_batch"), (families.FLAN, "t5_batch")])
def test_an_encoders_adapters_merge_into_weights_that_came_from_a_seed(fields, batch, tmp_path):
    batch, config = getattr(families, batch)(0, 13), config_here(model=fields, lora=True, seed=3)
    engine = sp.Engine(sp.build_model(config), config)
    before = engine.train_step(batch).loss
    engine.save(tmp_path / "saved")
    assert ("head.output.weight" in read_manifest(tmp_path / "saved").weights) == ("num_labels" in fields)
    sp.export({"model": fields, "resume_from_checkpoint": tmp_path / "saved"}, tmp_path / "merged")
    exported = sp.Engine(sp.build_model(naming(tmp_path / "merged")))
    assert before > exported.eval_step(batch).loss == pytest.approx(engine.eval_step(batch).loss, rel=1e-5)


QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


def peft_folder(tmp_path, settings=None, tensors=None):
    """As peft documents it: lora_A is [r, in] and lora_B [out, r]."""
    folder, random = tmp_path / "peft", np.random.default_rng(0)
    folder.mkdir()
    pair = {
        f"{QUERIES}.lora_{m}.weight": random.normal(size=s).astype("f4") for m, s in (("A", (4, 12)), ("B", (12, 4)))
    }
    save_file(
        {name: x for name, x in (pair | (tensors or {})).items() if x is not None}, folder / "adapter_model.safetensors"
    )
    fields = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "bias": "none", "use_dora": False} | (settings or {})
    (folder / "adapter_config.json").write_text(json.dumps(fields))
    return naming(write_model(tmp_path / "base"), lora_path=folder)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 1.5),
        ({"use_rslora": True}, 3),
        ({"r": 8, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"0.self_attn.q_proj": 2}}, 0.5),
    ],
)
def test_a_peft_folder_gives_the_update_that_its_config_says(settings, scale, tmp_path):
    config = peft_folder(tmp_path, settings)
    a, b = (load_file(tmp_path / "peft" / "adapter_model.safetensors")[f"{QUERIES}.lora_{m}.weight"] for m in "AB")
    tensors = stored_tensors("llama")
    tensors["model.layers.0.self_attn.q_proj.weight"] += scale * b @ a
    assert_close(logits_of(config), logits_of(naming(write_model(tmp_path / "merged", tensors=tensors))), 1e-5)


@pytest.mark.parametrize(
    ("settings", "tensors", "keys", "cause"),
    [
        ({"use_dora": True}, {}, {}, "'use_dora': True, but only plain LoRA"),
        ({"init_lora_weights": "pissa"}, {}, {}, "'init_lora_weights'"),
        ({"bias": "all"}, {}, {}, "'bias'"),
        ({"peft_type": "IA3"}, {}, {}, "only LORA"),
        ({"lora_alpha": "16"}, {}, {}, "not a number"),
        ({"rank_pattern": {"(a+)+b": 2}}, {}, {}, "must map layers' names"),
        ({"r": 8}, {}, {}, r"needs floats \[8, 12\]"),
        ({}, {f"{QUERIES}.lora_B.weight": None}, {}, "only pairs of lora_A and lora_B"),
        ({}, {"base_model.model.lm_head.weight": np.ones((259, 12), "f4")}, {}, "lm_head.weight"),
        ({}, {}, {"lora_rank": 8}, "lora_rank is 8, but lora_path .* has 4"),
        ({}, {}, {"lora": False}, "lora is false, but lora_path is set"),
    ],
)
def test_what_a_peft_folder_has_is_honoured_or_refused(settings, tensors, keys, cause, tmp_path):
    with pytest.raises(sp.UsageError, match=cause):
        sp.build_model(peft_folder(tmp_path, settings, tensors) | keys)


def test_only_adapters_can_be_exported_alone(tmp_path):
    with pytest.raises(sp.UsageError, match="no LoRA adapters to export"):
        sp.export(naming(write_model(tmp_path / "base")), tmp_path / "peft", merge_lora=False)


def test_a_users_own_model_saves_its_adapters_and_what_it_unfroze(tmp_path):
    def engine(seed):
        paddle.seed(seed)
        model = sp.add_lora(paddle.nn.Sequential(paddle.nn.Linear(3, 3), paddle.nn.LayerNorm(3)))
        model[1].weight.stop_gradient = False
        step = sp.TrainStep(count=len, forward=lambda model, x: model(x), loss=lambda _, y, x: (y * x).sum())
        return sp.Engine(model, {"learning_rate": 0.1}, step=step)

    x, trained, loaded = paddle.arange(6.0).reshape([2, 3]), engine(0), engine(0)
    trained.train_step(x)
    trained.save(tmp_path / "saved")
    loaded.load(tmp_path / "saved")
    assert set(read_manifest(tmp_path / "saved").weights) == {"0.lora_A", "0.lora_B", "1.weight"}
    assert loaded.eval_step(x).loss == trained.eval_step(x).loss != engine(0).eval_step(x).loss
    with pytest.raises(sp.UsageError, match="other base weights"):
        engine(1).load(tmp_path / "saved")
