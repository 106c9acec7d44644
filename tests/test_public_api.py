"""Programs written against a release must keep working, and every public name is documented."""

import inspect
import json
import re
from pathlib import Path

import pytest

import skmeta

ROOT = Path(__file__).parents[1]
# Only ever add to this file.
RELEASED = json.loads((ROOT / "tests" / "released_api.json").read_text())
MODULES = (skmeta, *(m for name in skmeta.__all__ if inspect.ismodule(m := getattr(skmeta, name))))


def public_callables():
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value) or value is skmeta.CertificateWarning:
                continue
            yield f"{module.__name__}.{name}", value
            for own, method in inspect.getmembers(value, inspect.isfunction):
                if own[0] != "_" and method.__module__.startswith("skmeta"):
                    yield f"{module.__name__}.{name}.{own}", method


def arguments(function):
    """Those that go by position, in order, and then the others after a star."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    keywords = [str(p) for p in bare if p.kind is p.KEYWORD_ONLY]
    return [str(p) for p in bare if p.kind is not p.KEYWORD_ONLY] + ["*", *keywords]


CURRENT = {name: arguments(function) for name, function in public_callables()}


def test_no_name_is_removed_or_exported_unrecorded():
    assert sorted(CURRENT) == sorted(RELEASED)


def test_released_calls_keep_their_arguments_and_defaults():
    for name, text in RELEASED.items():
        then, now = text.split("; "), CURRENT[name]
        n_positions = then.index("*")
        assert now[:n_positions] == then[:n_positions], name
        assert set(then) <= set(now), name
        assert all("=" in added for added in set(now) - set(then)), name


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_reference_covers_every_public_name(module):
    listed = set(re.findall(r"auto\w+:: (\S+)", (ROOT / "docs" / "api.md").read_text()))
    for name in set(module.__all__) - {"__version__"}:
        assert {module.__name__, f"{module.__name__}.{name}"} & listed, name
        assert getattr(module, name).__doc__, name
