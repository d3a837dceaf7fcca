"""The package's layout: each folder imports only those before it, and no modules import each other."""

import ast
import graphlib

from tests.support import ROOT

ORDER = ["program", "data", "engines", "training", "storage", "columns", "tabular", "estimators", "command"]
FOR_ALL = {"cache", "checks", "errors"}  # the other files of the root rank with the estimators
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "gpunn").rglob("*.py")
}


def imports(path):
    """Wherever they stand: at the top, in a function, or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in FILES else node.module


GRAPH = {module: set(imports(path)) & FILES.keys() for module, path in FILES.items()}


def rank(module):
    part = module.partition(".")[2].partition(".")[0]
    if part == "__main__":
        return len(ORDER)
    return -1 if part in FOR_ALL else ORDER.index(part if part in ORDER else "estimators")


def test_no_import_points_to_a_later_folder():
    assert sum(map(len, GRAPH.values())) > 500
    assert [(one, other) for one in GRAPH for other in GRAPH[one] if rank(other) > rank(one)] == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(FILES)


def test_one_name_means_one_class():
    trees = (ast.parse(path.read_text("utf-8")) for path in FILES.values())
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert sorted({name for name in names if names.count(name) > 1}) == []
