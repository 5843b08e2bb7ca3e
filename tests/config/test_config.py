from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_seqpar.config.files import MAX_CONFIG_BYTES, parse_yaml
from paddle_seqpar.config.keys import OTHER_NAMES
from paddle_seqpar.config.model import resolve_family
from paddle_seqpar.config.schema import Config, load_config
from paddle_seqpar.errors import UsageError
from paddle_seqpar.families import FAMILIES

MODEL = {"model_type": "llama", "hidden_size": 72, "num_attention_heads": 6, "intermediate_size": 100}
CLEAN = "learning_rate: 0.0001\nmax_seq_len: 1000\nbf16: true\noffload: disk\noutput_dir: données/a b\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "run.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


@pytest.mark.parametrize(
    "messy",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "---\n" + CLEAN + "---\n",
        CLEAN.replace("0.0001", "1e-4").replace("1000", "1e3"),
        CLEAN.replace("0.0001", "'0.0001'").replace("1000", '"1000"').replace("true", "'true'"),
        CLEAN.replace("1000", "1_000").replace("true", "Yes").replace("disk", "DISK"),
        CLEAN.replace("1000", "01000"),
        CLEAN.replace("learning_rate", "Learning-Rate").replace("max_seq_len", "max_seq_length"),
        CLEAN.replace("bf16: true", "<<: {bf16: true, offload: host}") + "seed:\n",
    ],
)
def test_a_file_as_people_type_it_equals_a_clean_one(load, messy):
    assert load(messy) == load(CLEAN)
    assert (load(CLEAN).learning_rate, load(CLEAN).max_seq_len) == (1e-4, 1000)


def test_values_mean_what_their_key_needs(load):
    config = load("output_dir: 1.10\noffload: off\noffload_dir: ~/x\nsplit: 98, 2\nreport_to: none\nmax_steps: -1")
    assert (config.output_dir, config.offload, config.offload_dir) == (Path("1.10"), "none", Path.home() / "x")
    assert (config.split, config.report_to, config.max_steps, config.chunk_size) == ((98, 2), (), None, None)
    assert load("resume_from_checkpoint: true").resume_from_checkpoint == "latest"


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))
BAD_FILES = {
    "did you mean 'learning_rate'": "learning_rat: 1",
    "line 3: duplicate key 'seed'": "seed: 1\nbf16: true\nseed: 2",
    "are the same key": "sep_parallel_size: 2\nsep_parallel_degree: 4",
    "indent it under `model:`": "hidden_size: 8",
    "max_seq_len is '4,096', but must be a valid integer": "max_seq_len: 4,096",
    "sep_parallel_size is '0', but must be greater than or equal to 1": "sep_parallel_size: 0",
    "learning_rate is 'nan', but must be a finite": "learning_rate: nan",
    "must be 'none', 'host' or 'disk'": "offload: ssd",
    "choose one": "bf16: true\nfp16: true",
    "one weight for each of the 2": "train_dataset_path: [a, b]\ntrain_dataset_prob: 1",
    "line 2: not UTF-8": "seed: 1\n# é".encode("latin-1"),
    "line 1: not UTF-8": "seed: 1".encode("utf-16"),
    "not tabs": "model:\n\tmodel_type: llama",
    "a space after each colon": "seed:1",
    "no-break spaces": "seed:\xa01\nbf16: true",
    "put quotes around": "train_dataset_path: [2024] notes.txt",
    "is empty": "# nothing\n",
    "2 YAML documents": "seed: 1\n---\nseed: 2",
    "is not supported": "seed: !!python/object/apply:os.getpid []",
    "larger than the limit": "#" * (MAX_CONFIG_BYTES + 1),
    "nests deeper": "seed: " + "[" * 5000,
    "aliases nest deeper": "seed: &a [*a]",
    "limit of 100,000 values": LAUGHS,
    "limit of 1,000,000 characters": f"output_dir: &a {'x' * 100_000}\nfrozen_parameters: [{'*a,' * 50}]",
    "num_train_epochs is '1e308', but the limit is 1,000,000": "num_train_epochs: 1e308",
    "adam_epsilon is '1e-300', but the limit": "adam_epsilon: 1e-300",
    "the limit is 65,536": "gradient_accumulation_steps: 1e9",
    "do not fit the limit of 65,536": "sep_parallel_size: 1e3\ndata_parallel_size: 1e3",
    "learned positions, but the limit": "model: {model_type: gpt2, n_positions: 1e9}",
    "at most 20 characters": f"offload_device_budget: {'9' * 400}GiB",
    "lora_rank would have no effect (it needs lora: true)": "lora_rank: 8",
    "label_smoothing would have no effect": "stage: sft\nlabel_smoothing: 0.1",
    "beta would have no effect": "beta: 0.3",
    "lora_path decides the layers": "lora_path: a\nlora_target_modules: q_proj",
    "mlm_probability would have no effect": "model: {model_type: llama}\nmlm_probability: 0.3",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_with_the_cause(load, cause):
    with pytest.raises(UsageError) as error:
        load(BAD_FILES[cause])
    assert cause in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    "layout, cause",
    [
        ({"tensor_parallel_degree": 4}, "6 query heads; use sep_parallel_size"),
        ({"tensor_model_parallel_size": 3}, "intermediate size 100"),
        ({"pipeline_parallel_degree": 33}, "32 layers"),
        ({"model.head_dim": 512}, "at most 256"),
    ],
)
def test_an_impossible_layout_is_refused(layout, cause):
    with pytest.raises(UsageError, match=cause):
        load_config({"model": MODEL}, layout)


def test_all_unknown_keys_and_bad_values_are_named_at_once():
    unknown = {f"extra_{n}": 1 for n in range(19)}
    with pytest.raises(UsageError) as error:
        load_config(unknown | {"hidden_size": 8, "model": MODEL | {"hiden_act": "relu", "colour": 1}})
    assert all(f"'{name}'" in str(error.value) for name in [*unknown, "model.hiden_act", "model.colour", "hidden_act"])
    assert "hidden_size belongs to the model" in str(error.value)
    with pytest.raises(UsageError, match=r"'sed'.*offload is 'ssd'.*seed is 'x'"):
        load_config({"sed": 1, "seed": "x", "offload": "ssd"})


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ("gradient_checkpointing", "recompute"),
        ("cutoff_len", "max_seq_len"),
        ("adapter_name_or_path", "lora_path"),
        ("pref_loss", "loss_type"),
        ("deepspeed", "sharding"),
    ],
)
def test_another_trainers_key_is_answered_with_ours(theirs, ours):
    with pytest.raises(UsageError, match=f"^unknown key '{theirs}'; ours is {ours}"):
        load_config({theirs: 1})


def test_a_hint_is_a_key_of_ours_and_never_a_far_guess():
    assert {ours.partition(",")[0] for ours in OTHER_NAMES.values()} <= Config.model_fields.keys()
    assert not OTHER_NAMES.keys() & Config.model_fields.keys()
    for name in ("plot_loss", "save_only_model", "overwrite_cache"):
        with pytest.raises(UsageError, match=f"^unknown key '{name}'$"):
            load_config({name: 1})


def test_a_key_that_asks_for_no_other_result_is_only_named():
    config = load_config({"lora": True, "lora_rank": 4, "scale_loss": 8}, {"lora": False})
    assert sorted(config.unused_keys()) == ["lora_rank", "scale_loss"]


def test_unset_data_parallelism_takes_the_launchers_other_ranks():
    config = load_config({"sep_parallel_size": 3, "sharding_parallel_degree": 2})
    assert config.world_size == 6
    config.check_world_size(12)
    with pytest.raises(UsageError, match="a multiple of 6"):
        config.check_world_size(9)
    with pytest.raises(UsageError, match="exactly 6"):
        load_config(config, {"data_parallel_size": 1}).check_world_size(12)


def test_overrides_win_over_aliases_and_leave_their_source_alone():
    source = {"model": dict(MODEL), "max_seq_length": 8}
    config = load_config(source, {"max_seq_len": 16, "model.hidden_size": 36, "lr_multipliers.layers.0.*": 2})
    assert (config.max_seq_len, config.architecture.hidden_size, config.lr_multipliers) == (16, 36, {"layers.0.*": 2})
    assert source["model"] == MODEL


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_numbers_and_switches_may_be_typed_as_text(name):
    fields = {key: x.default for key, x in FAMILIES[name].model_fields.items() if isinstance(x.default, int | float)}
    typed = {key: str(value).lower() for key, value in fields.items()}
    assert resolve_family(typed | {"model_type": name}, None) == resolve_family(fields | {"model_type": name}, None)


def test_config_json_is_read_once_and_again_for_a_copy_with_another_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 2}')
    config = load_config({"model_name_or_path": tmp_path})
    assert config == load_config({"model_name_or_path": tmp_path})
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 3}')
    assert config.model_copy(update={"seed": 1}).architecture is config.architecture
    assert config.architecture.num_layers == config.hf_fields["num_hidden_layers"] == 2
    assert config.model_copy(update={"model": {"num_hidden_layers": 4}}).architecture.num_layers == 4
    assert config.model_copy(update={"tokenizer": "bytes"}).architecture.eos_token_ids == (256,)


def test_the_default_length_is_within_the_models_range():
    assert load_config({"model": MODEL}).sequence_length == 2048
    assert (
        load_config({"model": MODEL}, {"model.rope_scaling": {"rope_type": "yarn", "factor": 4}}).sequence_length
        == 4096
    )
    assert load_config({"model": {"model_type": "gpt2"}}).sequence_length == 1024


def test_shipped_configs_load():
    for name in ("demo", "bert", "t5"):
        assert load_config(Path(__file__).parents[2] / f"configs/{name}.yaml").world_size == 2


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/config.md").read_text()
    assert [name for name in Config.model_fields if f"`{name}`" not in manual] == ["keys_without_effect", "recalled"]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text("01e-.,~/ax\0", max_size=5)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=4
)
KEYS = [
    *Config.model_fields.keys() - {"model_name_or_path"},
    "model.model_type",
    "model.rope_scaling",
    "model.head_dim",
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(KEYS)), VALUES, st.text("ab:-[]{},&*!|>'\"#?<=% \t\n1", max_size=14))
def test_any_value_or_text_is_taken_or_refused_in_one_line(key, value, text):
    for attempt in (lambda: load_config({"model": MODEL}, {key: value}), lambda: parse_yaml(text, "text")):
        try:
            attempt()
        except UsageError as error:
            assert "\n" not in str(error)
