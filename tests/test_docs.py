import inspect
import re
from pathlib import Path

import pytest

import paddle_seqpar as sp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
