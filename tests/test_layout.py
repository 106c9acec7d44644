import ast
import subprocess
import sys
from pathlib import Path

import pytest

import skmeta

ROOT = Path(skmeta.__file__).parent
LAYERS = {"_version": 0, "bounds": 1, "tasks": 2, "nn": 3, "training": 4, "estimators": 5}
TOP = 6


def imports(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.split(".")[0]
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1], *(node.module or "").split(".")]
            for alias in node.names:
                yield "." + next(part for part in [*base, alias.name] if part)


@pytest.mark.parametrize("layer", [name for name in LAYERS if name != "_version"])
def test_imports_point_downward(layer):
    found = {name for path in (ROOT / layer).rglob("*.py") for name in imports(path)}
    assert "skmeta" not in found
    assert all(LAYERS.get(name[1:], TOP) <= LAYERS[layer] for name in found if name[0] == ".")
    if layer in ("bounds", "tasks"):
        assert not found & {"torch", "skorch"}
    if layer in ("tasks", "nn"):
        assert "skorch" not in found
    if layer == "tasks":
        assert ".bounds" not in found


def test_importing_the_package_loads_neither_cvxpy_nor_matplotlib():
    code = "import sys, skmeta; print(sorted({'cvxpy', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
