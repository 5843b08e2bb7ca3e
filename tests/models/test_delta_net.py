"""What only a model with a recurrent mixer can get wrong. The tables of all the families cover the rest."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

import paddle_seqpar as sp
from paddle_seqpar.config.model import resolve_family
from paddle_seqpar.families.parts import DeltaNet, Rope
from paddle_seqpar.generation.decoder import DecoderStepper
from paddle_seqpar.models.lora import adapters_of
from tests import plain
from tests.doubles import pretend_gpu
from tests.ranks import on_ranks, run_on_ranks
from tests.reference import as_array, assert_close, assert_gradients_close
from tests.tiny import tiny

from .test_decoder import WIDE, build_family, bytes_per_token, check_against_plain
from .whole import whole_gradients, whole_weights

IDS = np.random.default_rng(0).integers(40, size=(2, 27))
# For each row, the paths from a first token to a last one. A token is seen until the last path through it ends.
PATHS = [
    [[*range(18)], [*range(11), *range(18, 20)], [*range(11), *range(20, 27)]],
    [[*range(4)], [0, 4, 5], [*range(6, 15)], [*range(6, 12), *range(15, 19)], [*range(6, 12), 15, *range(19, 27)]],
]


def build(**keys):
    """With a slow decay, so that a wrong state shows."""
    model = build_family("qwen3_5_text", **keys)
    rates = model.layers[0].linear_attention.A_log
    rates.set_value((rates.astype("float32") - 4).astype(rates.dtype))
    return model


def check_shared_prompts(keys):
    model, (stops, positions) = build(**keys), np.zeros((2, *IDS.shape), int)
    for row, paths in enumerate(PATHS):
        for path in paths:
            stops[row, path], positions[row, path] = path[-1] + 1, range(len(path))
    dlogits = paddle.to_tensor(np.random.default_rng(1).standard_normal((*IDS.shape, 271)))
    logits = model(IDS, attn_mask_startend_row_indices=stops[:, None, :, None], position_ids=positions)
    (logits * dlogits.astype("float32")).sum().backward()

    weights, found = whole_weights(model), {}
    for row, paths in enumerate(PATHS):
        for path in paths:
            alone = plain.decoder_logits(
                model.architecture, weights, IDS[[row]][:, path], np.zeros((1, len(path)), int)
            )
            found |= {(row, place): each for place, each in zip(path, alone[0].unbind())}
    expected = paddle.stack([found[at] for at in sorted(found)]).reshape(logits.shape)
    (expected * dlogits).sum().backward()
    assert_close(logits, as_array(expected), 5e-5)
    grads = {name: grad for name, grad in whole_gradients(model).items() if not name.startswith("head")}
    assert_gradients_close(grads, {name: weight.grad for name, weight in weights.items()}, 1e-4)


@pytest.mark.parametrize(("layout", "keys"), [({}, {}), ({"sep": 3}, {"recompute": True, "offload": "disk"})], ids=str)
def test_every_answer_starts_from_its_prompts_state(layout, keys):
    run_on_ranks(check_shared_prompts, keys, **layout)


@pytest.mark.parametrize("bounds", [[np.arange(27) + 5], [np.arange(27) + 2, np.arange(27) + 4]], ids=["window", "gap"])
@on_ranks()
def test_a_mask_that_no_state_can_follow_is_refused(bounds):
    indices = np.stack(bounds, -1).clip(max=27)[None, None]
    with pytest.raises(sp.UsageError, match="take only packed documents, and answers that share a prompt"):
        build()(IDS, attn_mask_startend_row_indices=indices)


@pytest.mark.parametrize(("precision", "eps", "tolerance"), [("bf16", 1e-3, 0.1), ("fp16", 1e-6, 3e-2)])
@on_ranks(mp=2, sep=2)
def test_half_precision_and_frozen_weights(precision, eps, tolerance):
    """A head so small can give almost zero, whose norm magnifies rounding up to the limit that eps sets.

    At 1e-6, the reference's own gradients move by 0.11 if only its q, k and v are rounded to bfloat16.
    """
    model = build(fields={"rms_norm_eps": eps}, recompute=True, **{precision: True})
    model.layers[0].linear_attention.k_conv.stop_gradient = True
    check_against_plain(model, tolerance)


@on_ranks()
def test_lora_targets_mean_what_they_do_in_peft():
    adapted = adapters_of(sp.add_lora(build(), targets=["q_proj", "v_proj", "in_proj_z"]))
    assert set(adapted) == {"layers.0.linear_attention.in_proj_z", *(f"layers.1.attention.{n}_proj" for n in "qv")}


@pytest.mark.parametrize("recompute", [False, True])
@on_ranks(sep=2)
def test_on_a_gpu_the_host_waits_for_no_layer(recompute):
    with pretend_gpu() as gpu:
        model = build(bf16=True, recompute=recompute, offload="host")
        model(IDS, IDS).backward()
        inputs = model.prepare({"input_ids": IDS})  # here the ranks agree on the batch, and the host waits for that
        gpu.events = []
        model.loss_sums(model.hidden_states(inputs)[0], inputs)["tokens"].backward()
    assert gpu.count("upload") and not gpu.count("host_sync")


@on_ranks(sep=3)
def test_the_cache_gives_the_logits_of_the_whole_text_and_does_not_grow():
    model = build()
    model.eval()
    stepper, texts = DecoderStepper(model), IDS[:1, :14]
    stepper.logits(texts)
    for rows, tokens in [([0, 0, 0], [3, 4, 5]), ([2, 0, 2], [6, 7, 8]), ([1, 1, 0], [9, 10, 11])]:
        stepper.select(rows)
        size, texts = stepper.caches[0][0].nbytes, np.c_[texts[rows], tokens]
        assert_close(stepper.logits(texts[:, -1:]), as_array(model(texts))[:, -1], 5e-5)
        assert stepper.caches[0][0].nbytes == size


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="reads the host allocator")
@on_ranks(sep=2)
def test_with_recompute_and_offload_the_device_holds_nothing_for_each_token():
    fields = tiny("qwen3_5_text", **WIDE | {"num_hidden_layers": 1}, linear_value_head_dim=32)
    assert bytes_per_token(True, fields, recompute=True, offload="disk") < 40


def test_a_released_config_is_read_and_written_back_with_its_rotary_sections(tmp_path):
    sections = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"}
    text = {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
    text |= {
        "mtp_num_hidden_layers": 1,
        "rope_parameters": sections | {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    }
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    family = resolve_family({}, str(tmp_path))
    mixers = [block.branches[0].part for block in family.architecture().blocks]
    assert [isinstance(mixer, DeltaNet) for mixer in mixers] == [True, True, True, False] * 8
    assert mixers[3].rope == Rope(64, 1e7)
    written = family.nested(family.config_json() | {"torch_dtype": "bfloat16"})["text_config"]
    assert (written["rope_scaling"], written["mtp_num_hidden_layers"]) == (sections, 1)


@on_ranks()
def test_a_bf16_run_exports_its_float32_weights_unrounded_and_needs_its_base_for_a_vision_tower():
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)

        def saved(config, name):
            sp.Engine(sp.build_model(config), config).save(root / name)
            return root / name

        def exported(checkpoint, name):
            sp.export(checkpoint, root / name)
            return load_file(root / name / "model.safetensors")

        tensors = exported(saved({"model": tiny("qwen3_5_text", num_hidden_layers=1)}, "first"), "base")
        exact = {
            name: x + np.float32(1e-3) for name, x in tensors.items() if name.endswith(("A_log", "attn.norm.weight"))
        }
        save_file(tensors | exact, root / "base/model.safetensors")
        fields = json.loads((root / "base/config.json").read_text())
        shutil.copytree(root / "base", root / "wrapped")
        (root / "wrapped/config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": fields}))
        alone, wrapped = (
            saved({"model_name_or_path": str(root / base), "tokenizer": "bytes", "bf16": True}, f"of-{base}")
            for base in ("base", "wrapped")
        )
        shutil.rmtree(root / "base")
        found = exported({"resume_from_checkpoint": str(alone), "model": {"mtp_num_hidden_layers": 0}}, "out")
        assert len(exact) == 2 and found["model.norm.weight"].itemsize == 2
        np.testing.assert_equal({name: found[name] for name in exact}, exact)

        (root / "wrapped").rename(root / "moved")
        with pytest.raises(sp.UsageError, match="vision tower; give that model with --model_name_or_path"):
            exported(wrapped, "whole")
        moved = {"resume_from_checkpoint": str(wrapped), "model_name_or_path": str(root / "moved")}
        assert exported(moved, "whole").keys() == tensors.keys()
