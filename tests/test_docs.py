import doctest
import re

import pytest

import gpunn
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_examples_run(page, tmp_path):
    code = "\n".join([*EXAMPLES[page], "print('ran')"])
    assert run_python(code, cwd=tmp_path, MPLBACKEND="Agg").endswith("ran\n")


def test_the_docstrings_examples_run():
    result = doctest.testmod(gpunn.network)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text("utf-8")
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    paths = [ROOT / path for path in re.findall(r"`((?:gpunn|kernels|tests|bench)/[\w/]+\.\w+)`", text)]
    assert [path for path in links + paths if not path.exists()] == []


def test_the_reference_names_everything_public_and_the_readme_every_page():
    reference, readme = (path.read_text("utf-8") for path in (ROOT / "docs" / "reference.md", PAGES[0]))
    assert [name for name in gpunn.__all__ if f"`{name}" not in reference] == []
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
