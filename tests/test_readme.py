import re
from pathlib import Path

import pytest

from tests.ranks import launch, run_on_ranks

ROOT = Path(__file__).parents[1]


def example_of(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def printed_by(program):
    printed = []
    exec(program, {"print": printed.append})
    return printed


def test_the_readme_example_learns_the_same_on_one_rank_and_two():
    program = example_of("README.md")
    (alone,) = run_on_ranks(printed_by, program)
    assert alone[-1] < alone[0]
    for losses in run_on_ranks(printed_by, program, sep=2):
        assert losses == pytest.approx(alone, rel=1e-4)


def test_the_package_works_with_no_extra_no_fleet_and_no_launcher():
    program = """
import sys
sys.modules.update(dict.fromkeys(["tokenizers", "huggingface_hub", "jinja2", "tensorboardX"]))
import paddle_seqpar as sp
assert "paddle" not in sys.modules
import paddle
[getattr(sp, name) for name in sp.__all__]
x = paddle.ones([1, 5, 2, 4])
print(sp.fpdt_attention(x, x, x, sp.SequenceLayout(5, 2)).mean().item())
try:
    sp.build_model({"model_name_or_path": "openai-community/gpt2"})
except Exception as error:
    print(error)
"""
    (finished,) = launch(["-c", program])
    mean, error = finished.stdout.splitlines()
    assert float(mean) == pytest.approx(1)
    assert "`hub` extra" in error


def test_a_missing_paddle_is_named():
    program = "import sys; sys.modules['paddle'] = None; import paddle_seqpar as sp; sp.init_fleet"
    (finished,) = launch(["-c", program])
    assert "paddle_seqpar needs PaddlePaddle" in finished.stderr
