import pytest

from paddle_seqpar.config.schema import load_config
from paddle_seqpar.errors import UsageError

MODEL = {"model": {"model_type": "ernie4_5"}}


def test_keys_under_other_names_are_honoured():
    theirs = {"recompute_granularity": "Full", "compute_type": "bf16", "do_eval": "False", "fine_tuning": "FULL"}
    ours = {"recompute": True, "bf16": True, "evaluation_strategy": "no"}
    assert load_config(theirs | {"sharding_parallel_size": "-1", "sep_parallel_degree": -1}) == load_config(ours)
    tuned = load_config(MODEL | {"stage": "DPO", "fine_tuning": "LoRA", "reference_free": "no", "lora_alpha": -1})
    assert (tuned.stage, tuned.lora, load_config({"stage": "SFT"}).stage) == ("dpo", True, "sft")
    assert not load_config(theirs, {"recompute": "false"}).recompute


def test_sharding_without_a_degree_takes_the_launchers_other_ranks():
    def degree(**keys):
        return load_config({"sep_parallel_size": 2, **keys}).for_ranks(8).sharding_parallel_size

    assert degree(sharding="stage2") == degree(sharding="stage1", sharding_parallel_size=-1) == 4
    assert degree() == degree(sharding="stage2", data_parallel_size=4) == 1
    assert degree(sharding="stage2", sharding_parallel_size=2) == 2


def test_each_key_without_an_effect_is_named_also_after_overrides():
    keys = {"train_dataset_path": "a", "train_dataset_prob": "1.0", "mix_strategy": "concat", "attn_impl": "flashmask"}
    config = load_config(load_config(MODEL | keys | {"logging_dir": "logs", "template": None}), {"disable_tqdm": True})
    assert sorted(config.unused_keys()) == ["attn_impl", "disable_tqdm", "logging_dir", "train_dataset_prob"]
    assert not config.train_dataset_prob
    assert load_config(keys | {"mix_strategy": "random"}).train_dataset_prob == (1,)


@pytest.mark.parametrize(
    "keys, cause",
    [
        ({"fp16_opt_level": "O1"}, "fp16_opt_level is 'O1', but only o2"),
        ({"mix_strategy": "interleave_over"}, "only concat or random"),
        ({"continue_training": False}, "only true"),
        ({"compute_type": "wint4"}, "compute_type is 'wint4'"),
        ({"compute_type": "float32", "bf16": "true"}, "compute_type is 'float32', but bf16"),
        ({"recompute_granularity": "full", "recompute": False}, "keep only one"),
        ({"fine_tuning": "full", "lora": True}, "keep only one"),
        ({"eval_dataset_prob": "1.0, 0.0"}, "remove that path from eval_dataset_path"),
        ({"mix_strategy": "concat", "train_dataset_prob": [0, 1]}, "remove that path from train_dataset_path"),
    ],
)
def test_a_value_that_would_change_the_result_is_refused(keys, cause):
    with pytest.raises(UsageError, match=cause):
        load_config(keys)


def test_commas_separate_paths_unless_they_are_part_of_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b", "a,c"):
        (tmp_path / name).touch()
    for text, paths in {"a, b": ["a", "b"], "a,c": ["a,c"], "a,absent": ["a", "absent"], "x,y": ["x,y"]}.items():
        assert list(map(str, load_config({"train_dataset_path": text}).train_dataset_path)) == paths
