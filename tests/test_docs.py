"""Every snippet in the README, the docs and the docstrings runs, and prints what it shows."""

import doctest
import re
import runpy
from pathlib import Path

import pytest
import torch

import datapipes_ext as dx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCES = sorted(Path(dx.__file__).parent.rglob("*.py"))


def run(text, path, names):
    test = doctest.DocTestParser().get_doctest(text, names, path.name, str(path), 0)
    assert test.examples
    assert doctest.DocTestRunner().run(test).failed == 0


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=str
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert all(block.startswith(">>> ") for block in blocks)
    run("\n".join(blocks), page, {})


@pytest.mark.parametrize(
    "source", [path for path in SOURCES if ">>> " in path.read_text()], ids=str
)
def test_docstrings(source):
    docstrings = re.findall(r'"""(.*?)"""', source.read_text(), re.DOTALL)
    run("\n\n".join(docstrings), source, {"torch": torch} | {n: getattr(dx, n) for n in dx.__all__})


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [title.lower().replace(" ", "-") for title in titles]
            assert anchor in anchors or anchors.count(anchor.removesuffix("-1")) > 1


def test_the_reference_is_made_from_todays_docstrings():
    generator = runpy.run_path(ROOT / "docs/reference.py")
    is_current = generator["PAGE"].read_text(encoding="utf-8") == generator["page"]()
    assert is_current, "docs/reference.md is out of date. Run `make reference`."


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = (ROOT / "docs").glob("*.md")
    assert [page.name for page in pages if f"(docs/{page.name}" not in readme] == []


def test_the_index_of_recipes_lists_every_page():
    index = (ROOT / "docs/recipes.md").read_text()
    pages = (ROOT / "docs/recipes").glob("*.md")
    assert [page.name for page in pages if f"(recipes/{page.name})" not in index] == []
