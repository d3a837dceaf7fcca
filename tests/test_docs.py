import doctest
import importlib.util
import inspect
import re
import shlex

import pytest

import gpunn
from tests.command.houses import houses
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_COMMAND = re.compile(r"^gpunn ((?:fit|predict) .*)", re.M)


def examples(page):
    """A page's Python blocks, and the `gpunn fit` and `gpunn predict` of its shell blocks, as one program."""
    parts = []
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.S):
        if language == "python":
            parts.append(block)
        else:
            for line in _COMMAND.findall(block.replace("\\\n", " ")):
                parts.append(f"__import__('gpunn.command').command.main({shlex.split(line, comments=True)})")
    return "\n".join(parts)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    code = examples(page)
    for name in set(re.findall(r"^(?:import|from) (torch|skl2onnx|shap)\b", code, re.M)):
        if not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed")
    # The files that the manual supposes its reader to have.
    houses(300).to_csv(tmp_path / "train.csv", index=False)
    houses(20, seed=1).drop(columns="price").to_csv(tmp_path / "new.csv", index=False)
    assert run_python(f"{code}\nprint('ran')", cwd=tmp_path, MPLBACKEND="Agg").endswith("ran\n")


def test_the_docstrings_examples_run():
    result = doctest.testmod(gpunn.network)
    assert result.attempted
    assert not result.failed


CLASSES = [one for name in gpunn.__all__ if inspect.isclass(one := getattr(gpunn, name))]


@pytest.mark.parametrize("cls", [one for one in CLASSES if not issubclass(one, Exception)])
def test_the_docstring_of_a_public_class_lists_every_parameter(cls):
    listed = re.findall(r"\w+", " ".join(re.findall(r"^ *([\w, ]+) : ", cls.__doc__, re.M)))
    assert [name for name in inspect.signature(cls).parameters if name not in listed] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = prose(page)
    links = [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    paths = [ROOT / path for path in re.findall(r"`((?:gpunn|kernels|tests|bench)/[\w/]+\.\w+)`", text)]
    assert [path for path in links + paths if not path.exists()] == []
    sections = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", text)
    assert [
        (link, name) for link, name in sections if name not in anchors(page.parent / (link or page.name))
    ] == []


def test_the_reference_names_everything_public_and_the_readme_every_page():
    reference, readme = (path.read_text("utf-8") for path in (ROOT / "docs" / "reference.md", PAGES[0]))
    assert [name for name in gpunn.__all__ if f"`{name}" not in reference] == []
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
