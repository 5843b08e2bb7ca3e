"""Parity with transformers: logits, loss, greedy text, beams and exports."""

from pydoc_data.topics import topics

import numpy as np
import pytest

import paddle_seqpar as sp
from tests.checkpoint.stored_models import GPT2, LLAMA, naming
from tests.ranks import run_on_ranks
from tests.reference import assert_close

pytestmark = pytest.mark.peers

BASE = LLAMA | {"hidden_size": 48, "max_position_embeddings": 64}
LENGTH = {"original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | LENGTH
YARN = {"rope_type": "yarn", "factor": 4.0} | LENGTH
SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
TINY = {
    "llama3": BASE | {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": BASE | {"model_type": "mistral", "sliding_window": 5, "head_dim": 4},
    "qwen2": BASE | SLIDING | {"model_type": "qwen2", "rope_scaling": YARN, "tie_word_embeddings": True},
    "qwen3": BASE | SLIDING | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 500.0},
    "ernie4_5": BASE | {"model_type": "ernie4_5", "head_dim": 16, "use_bias": True},
    "gpt2": GPT2 | {"n_positions": 64, "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2},
}
IDS = np.random.default_rng(0).integers(3, 259, (1, 37))


def load(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model.eval().requires_grad_(False)


def save_random(name, folder, **fields):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY[name], **fields)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.25 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="30KB")
    return model


def run(model, ids):
    import torch

    return model(torch.tensor(ids), labels=torch.tensor(ids))


def continued(model, ids, **options):
    import torch

    return model.generate(torch.tensor([ids]), do_sample=False, pad_token_id=0, **options)[0].tolist()


def our_logits(model):
    model.eval()
    return model(IDS).numpy()


def use_then_train(config):
    engine = sp.Engine(sp.build_model(config), config)
    before = our_logits(engine.model), engine.generate(IDS[0], top_k=1, max_new_tokens=8, stop_token=[])
    engine.train_step({"input_ids": IDS})
    engine.save(config["output_dir"] + "/checkpoint-1")
    return *before, our_logits(engine.model)


@pytest.mark.parametrize("name", TINY)
def test_a_tiny_model_matches_when_imported_and_again_when_trained_and_exported(name, tmp_path):
    from transformers import AutoTokenizer

    theirs = save_random(name, tmp_path / "in")
    config = naming(tmp_path / "in", chunk_size=16, output_dir=str(tmp_path / "run"), learning_rate=0.01)
    logits, greedy, trained = run_on_ranks(use_then_train, config, mp=2, sep=2)[0]
    np.testing.assert_allclose(logits, run(theirs, IDS).logits, atol=2e-4)
    assert greedy == continued(theirs, IDS[0].tolist(), max_new_tokens=8, eos_token_id=None)

    sp.export(config, tmp_path / "out", max_shard_size=30_000)
    np.testing.assert_allclose(trained, run(load(tmp_path / "out"), IDS).logits, atol=2e-4)
    assert np.abs(trained - logits).max() > 0.05
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("né a") == list("né a".encode())


@pytest.mark.parametrize("name", TINY)
def test_the_pad_token_gets_the_gradient_that_it_gets_there(name, tmp_path):
    pad = int(IDS[0, 3])
    theirs = save_random(name, tmp_path, pad_token_id=pad).requires_grad_(True)
    run(theirs, IDS).loss.backward()
    ours = sp.build_model(naming(tmp_path))
    ours.eval()
    ours(IDS, IDS).backward()
    assert_close(ours.embedding.tokens.weight.grad, theirs.get_input_embeddings().weight.grad.numpy(), 1e-4)


def test_beams_match(tmp_path):
    theirs, config = save_random("qwen3", tmp_path), naming(tmp_path)
    engine, lengths = sp.Engine(sp.build_model(config), config), set()
    for seed in range(24):
        random = np.random.default_rng(seed)
        prompt, stops = random.integers(3, 259, 5).tolist(), random.permutation(259)[: (1, 12, 40)[seed % 3]].tolist()
        options = {"num_beams": 2 + seed % 4, "length_penalty": random.choice([-1, 0, 0.7, 1, 2]), "max_new_tokens": 9}
        ours = engine.generate(prompt, stop_token=stops, **options)
        assert ours == continued(theirs, prompt, eos_token_id=stops, **options), seed
        lengths.add(len(ours))
    assert len(lengths) > 3


def loss_and_text(config, batch, prompt):
    engine = sp.Engine(sp.build_model(config), config)
    return engine.eval_step(batch).loss, engine.generate(prompt, top_k=1, max_new_tokens=12)


@pytest.mark.parametrize(
    "name, extension",
    [
        ("HuggingFaceTB/SmolLM2-135M", {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ("openai-community/gpt2", {"max_position_embeddings": 2048}),
    ],
    ids=["smollm2", "gpt2"],
)
def test_a_real_model_matches_on_packed_documents_and_in_greedy_text(name, extension, tmp_path):
    from transformers import AutoTokenizer

    theirs, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
    documents = [tokenizer.encode(topics[topic][:size]) for topic, size in [("assert", 300), ("if", 90), ("pass", 200)]]
    batch = {
        "input_ids": np.concatenate(documents)[None],
        "document_ids": np.repeat(range(3), [len(ids) for ids in documents])[None],
    }
    config, prompt = {"model_name_or_path": name, "chunk_size": 64}, "The three largest cities of Europe are"
    loss, text = run_on_ranks(loss_and_text, config, batch, prompt, sep=2, timeout=600)[0]
    losses = [run(theirs, [ids]).loss.item() for ids in documents]
    expected = np.average(losses, weights=[len(ids) - 1 for ids in documents])
    print(f"{name}: loss {loss:.7f}, transformers {expected:.7f}, {batch['input_ids'].size} tokens; {text!r}")
    assert loss == pytest.approx(expected, abs=1e-3)
    assert text == tokenizer.decode(continued(theirs, tokenizer.encode(prompt), max_new_tokens=12))

    extended = config | {"model": extension}
    sp.export(extended, tmp_path / "out")
    exported = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.encode(prompt) == tokenizer.encode(prompt) and exported.eos_token_id == tokenizer.eos_token_id
    ours = sp.Engine(sp.build_model(extended), extended).eval_step({"input_ids": np.array(documents[:1])}).loss
    assert ours == pytest.approx(run(load(tmp_path / "out"), documents[:1]).loss.item(), abs=1e-3)
