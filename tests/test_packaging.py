"""The last commit, installed as users install it and run outside the checkout. Dependencies are this Python's."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.pool import cpu_only

pytestmark = [pytest.mark.slow, cpu_only("the native kernel is the CPU's")]

ROOT = Path(__file__).parents[1]
CONFIG = """
model: {model_type: llama, vocab_size: 320, hidden_size: 32, intermediate_size: 32, num_hidden_layers: 1,
        num_attention_heads: 2}
train_dataset_path: text.txt
max_seq_len: 32
max_steps: 2
output_dir: out
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=folder / "clone")
    return {"sdist": next(folder.glob("*.tar.gz")), "git": f"git+{(folder / 'clone').as_uri()}"}


def install_and_train(requirement, folder, *options, **variables):
    """What the command writes on stderr."""
    home = folder / "environment"
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-cache-dir", requirement, cwd=folder, **variables)
    (packages,) = home.glob("lib/python*/site-packages")
    # Python does not read the .pth files of a folder that it adds this way, so the checkout stays out of sight.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = run(home / "bin/python", "-c", "import paddle_seqpar; print(*paddle_seqpar.__path__)", cwd=folder).stdout
    assert Path(where.strip()) == packages / "paddle_seqpar"
    assert (packages / "paddle_seqpar/py.typed").exists() and not (packages / "tests").exists()

    (folder / "run.yaml").write_text(CONFIG)
    (folder / "text.txt").write_text("All work and no play. " * 9)
    done = run(home / "bin/paddle-seqpar", "train", "run.yaml", *options, cwd=folder)
    lines = (folder / "out/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx([5.77, 5.77], abs=0.2)  # ln 320
    return done.stderr


def test_a_wheel_needs_no_compiler_and_trains_on_two_ranks(sources, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sources["sdist"], cwd=tmp_path)
    log = install_and_train(next(tmp_path.glob("*.whl")), tmp_path, "--sep_parallel_size", "2", CC="false", CXX="false")
    assert "Attention runs on the native kernel" in log


def test_without_a_compiler_it_installs_and_says_what_runs(sources, tmp_path):
    missing = str(tmp_path / "no-compiler")
    log = install_and_train(sources["sdist"], tmp_path, CC=missing, CXX=missing)
    assert "warning: Attention runs on the portable kernel" in log and "install a C++17 compiler" in log


@pytest.mark.parametrize("source", ["git", "sdist"])
def test_pip_builds_the_native_kernel(sources, tmp_path, source):
    assert "Attention runs on the native kernel" in install_and_train(sources[source], tmp_path)
