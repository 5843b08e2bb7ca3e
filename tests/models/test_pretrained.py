import numpy as np
import pytest

import paddle_seqpar as sp
from paddle_seqpar import distributed
from paddle_seqpar.checkpoint.huggingface import PretrainedWeights
from paddle_seqpar.models import build
from tests.checkpoint.stored_models import FIELDS, naming, random_parameters, write_model
from tests.ranks import on_ranks, run_on_ranks

from .whole import whole


def check_loaded(root):
    for family in FIELDS:
        model, expected = sp.build_model(naming(root / family, bf16=family == "qwen3")), random_parameters(family)
        assert {name for name, _ in model.named_parameters()} == set(expected)
        for name, parameter in model.named_parameters():
            np.testing.assert_array_equal(whole(parameter, parameter), expected[name], name)


@pytest.mark.parametrize("layout", [{}, {"mp": 2}], ids=str)
def test_every_rank_gets_its_part_of_every_family(layout, tmp_path):
    for family in FIELDS:
        write_model(tmp_path / family, family, dtype="bfloat16", shards=2)
    run_on_ranks(check_loaded, tmp_path, **layout)


def test_only_what_the_files_lack_is_drawn(tmp_path, monkeypatch):
    real = PretrainedWeights.of

    def lacking_the_head(config):
        weights = real(config)
        weights.fresh.append("head.tokens.weight")
        return weights

    monkeypatch.setattr(build.PretrainedWeights, "of", lacking_the_head)
    drawn, stored = sp.build_model({"model": FIELDS["llama"]}).state_dict(), random_parameters("llama")
    for name, parameter in sp.build_model(naming(write_model(tmp_path))).named_parameters():
        np.testing.assert_array_equal(parameter, drawn[name] if name == "head.tokens.weight" else stored[name])


@on_ranks(mp=2)
def test_a_file_that_one_rank_lacks_stops_all(tmp_path):
    folder = write_model(tmp_path / str(distributed.mp_group().rank))
    if distributed.mp_group().rank == 1:
        (folder / "model.safetensors").unlink()
    with pytest.raises(sp.UsageError, match=r"has no model\.safetensors"):
        sp.build_model(naming(folder))
