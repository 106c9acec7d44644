import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import skmeta

ROOT = Path(skmeta.__file__).parent
WITHOUT_TORCH = [
    "_version",
    "_warnings",
    "_pickling",
    "_files",
    "_sharing",
    "bounds",
    "data",
    "tasks",
    "losses",
]
WITHOUT_SKORCH = [*WITHOUT_TORCH, "networks", "learners", "evidence"]
LAYERS = [
    *WITHOUT_SKORCH,
    "fitting",
    "estimators",
    "baselines",
    "tables",
    "certification",
    "metrics",
    "datasets",
    "plot",
    "validation",
    "storage",
]
FORBIDDEN = dict.fromkeys(WITHOUT_SKORCH, frozenset({"skorch"}))
FORBIDDEN |= dict.fromkeys(WITHOUT_TORCH, frozenset({"torch", "skorch"}))


def import_graph(root):
    """What each file imports, also inside functions and under TYPE_CHECKING."""
    files = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in root.rglob("*.py")
    }
    modules = {name.removesuffix(".__init__") for name in files}
    return {
        name.removesuffix(".__init__"): set(imports(path, name.rpartition(".")[0], modules))
        for name, path in files.items()
    }


def imports(path, package, modules):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{source}.{alias.name}" for alias in node.names)
            yield from (name if name in modules else source for name in names)


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


GRAPH = import_graph(ROOT)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_downward(layer):
    allowed = [f"skmeta.{name}" for name in LAYERS[: LAYERS.index(layer) + 1]]
    for importer in (name for name in GRAPH if is_within(name, f"skmeta.{layer}")):
        for name in GRAPH[importer]:
            assert not any(is_within(name, other) for other in FORBIDDEN.get(layer, ())), importer
            if is_within(name, "skmeta"):
                assert any(is_within(name, lower) for lower in allowed), (importer, name)


def test_every_part_has_a_layer():
    assert {name.split(".")[1] for name in GRAPH if name != "skmeta"} == set(LAYERS)


def test_no_files_import_each_other_in_a_circle():
    TopologicalSorter(GRAPH).prepare()


@pytest.mark.parametrize("hiding", ["if TYPE_CHECKING:", "def later():"])
def test_a_hidden_circle_would_be_seen(hiding, tmp_path):
    (tmp_path / "first.py").write_text("from . import second")
    (tmp_path / "second.py").write_text(f"{hiding}\n    from .first import Thing")
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(tmp_path)).prepare()


def test_importing_the_package_loads_neither_cvxpy_nor_matplotlib():
    code = "import sys, skmeta; print(sorted({'cvxpy', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
