"""The coverage study can tell a wrong claim from a right one."""

import runpy
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "examples" / "benchmarks"
SHOWS_LATE = {"broken: undefined recall counts as perfect": 1000}


def test_every_broken_variant_is_caught_and_no_other(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = runpy.run_path(str(BENCHMARKS / "coverage_claims.py"))
    for name in script["STUDIES"]:
        is_broken = name.startswith("broken")
        n, trials = (SHOWS_LATE.get(name, 200), 40) if is_broken else (50, 25)
        assert script["study"](name, n, trials)["caught"] == is_broken, name
