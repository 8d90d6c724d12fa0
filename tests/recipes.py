"""Running one recipe of the docs, as a reader who pastes only that one would."""

import doctest
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PAGES = sorted((DOCS / "recipes").glob("*.md"))


def _recipes(page):
    """Each section that has code, after the lines with which its page begins."""
    setup, *sections = re.split(r"^## ", page.read_text(), flags=re.MULTILINE)
    return [(text.partition("\n")[0], setup + text) for text in sections if "```python" in text]


_FOUND = [recipe for page in PAGES for recipe in _recipes(page)]
RECIPES = dict(_FOUND)
assert len(RECIPES) == len(_FOUND), "Two recipes have one title."


def run_recipe(title):
    """Check what the recipe prints, and return the names that it defines."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", RECIPES[title], re.DOTALL))
    test = doctest.DocTestParser().get_doctest(code, {}, title, title, 0)
    assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0
    return test.globs
