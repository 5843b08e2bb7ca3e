import ast
from pathlib import Path

import pytest

import paddle_seqpar as sp
from tests.ranks import launch


def test_type_checkers_see_the_public_names():
    stub = ast.parse(Path(sp.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    modules = {name.asname: f"paddle_seqpar.{node.module}" for node in imports for name in node.names}
    assert modules == {name: getattr(sp, name).__module__ for name in sp.__all__}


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
