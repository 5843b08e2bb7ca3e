import re
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_seqpar.cli.main import main

CONFIG = str(Path(__file__).parents[2] / "configs" / "llama-8b-2m.yaml")


def test_the_table_needs_no_paddle():
    program = "import sys; sys.modules['paddle'] = None; from paddle_seqpar.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "plan", CONFIG, "--device", "GPU", "--memory", "80 GB"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"weights +15\.0 GiB", table)
    for word in ("optimizer", "activations", "offloaded", "Traffic", "FLOPs", "peak fits"):
        assert word in table


@pytest.mark.parametrize("goal", ["fastest", "longest"])
def test_the_flags_that_the_search_prints_give_a_run_that_fits(goal, capsys):
    assert main(["plan", CONFIG, "--devices", "16", "--memory", "40GiB", "--tflops", "300"]) == 0
    found = capsys.readouterr().out
    assert "assume 300 TFLOP/s" in found
    flags = re.search(f"For the {goal}:(.*)", found)[1].split()
    assert main(["plan", CONFIG, "--device", "cuda", "--memory", "40GiB", *flags]) == 0
    table = capsys.readouterr().out
    assert "on 16 x cuda" in table
    assert "peak fits" in table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--devices", "8"], "needs --memory"),
        (["--devices", "8", "--memory", "80"], "a size such as 80GiB"),
        (["--devices", "0", "--memory", "80GiB"], "a number from 1"),
        (["--devices", "1", "--memory", "4GiB"], "no layout fits"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(["plan", CONFIG, *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_where_the_length_does_not_fit_the_cause_and_the_fewest_devices_are_named(capsys):
    assert main(["plan", CONFIG, "--devices", "2", "--memory", "80GiB"]) == 0
    assert re.search(r"No layout fits 2,097,152.*above --host_memory.*would do are 5", capsys.readouterr().out)
