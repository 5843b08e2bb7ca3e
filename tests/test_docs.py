import inspect
import re
import shlex
from pathlib import Path

import pytest

import paddle_seqpar as sp
from paddle_seqpar.cli.arguments import parse
from tests.ranks import run_on_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL)


# A Python example is a whole program if it imports the package, and a fragment otherwise.
PROGRAMS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(blocks_of(page, "python"), 1)
    if "import paddle_seqpar" in block
}
COMMANDS = [
    line
    for page in PAGES
    for block in blocks_of(page, "sh|bash")
    for line in block.replace("\\\n", " ").splitlines()
    if line.startswith("paddle-seqpar ")
]


def printed_by(program):
    printed = []
    exec(program, {"print": printed.append})
    return printed


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_example_runs_and_prints_the_same_on_two_ranks(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = PROGRAMS[name]
    (alone,) = run_on_ranks(printed_by, program)
    if "loss" in program and alone:
        assert alone[-1] < alone[0]
    if axis := re.search(r"init_fleet\((\w+)=paddle.distributed.get_world_size", program):
        first, second = run_on_ranks(printed_by, program, **{axis[1]: 2})
        assert first == second and len(first) == len(alone) > 0
        if axis[1] == "sep":  # Paddle's initializers draw each mp rank's shard on its own
            assert first == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_has_real_options_and_keys(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("paddle_seqpar.config.schema.Config.has_model", False)  # or a hub name would be fetched
    command, *words = shlex.split(re.sub(r"\brun\.yaml", "configs/bench.yaml", line), comments=True)[1:]
    assert parse([command, *words])[0].__name__.endswith(command)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text())) == {page.name for page in PAGES[1:]}


def test_the_api_page_has_every_public_name_with_its_real_arguments():
    text = (ROOT / "docs" / "api.md").read_text()
    assert not [name for name in sp.__all__ if not re.search(rf"`{name}[`(]", text)]
    for name, arguments in re.findall(r"\| `(\w+)\((.+?)\)`", text):
        documented = re.findall(r"(?:^|, )\**(\w+)", arguments)
        assert set(documented) <= set(inspect.signature(getattr(sp, name)).parameters), name
