"""A quick seeded part of the coverage study: sound bounds pass it, and broken ones are caught."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmarks")
    return importlib.import_module


def test_only_the_broken_formulas_are_caught(script):
    formulas = script("coverage_formulas")
    for name in formulas.STUDIES:
        n = 20 if "groups" in name else 500
        assert formulas.study(name, n, 60)["caught"] == name.startswith("broken"), name


def test_each_misuse_of_the_tighter_bounds_is_caught_and_no_proper_use(script):
    few_groups = script("coverage_few_groups")
    for name in few_groups.STUDIES:
        trials = 1000 if any(subtle in name for subtle in ("stopped", "cross")) else 30
        assert few_groups.study(name, 20, trials)["caught"] == name.startswith("broken"), name


@pytest.mark.parametrize(
    ("name", "n", "trials"),
    [
        ("held-out prior, ragged", 20, 150),
        ("one draw, ragged", 20, 60),
        ("grouped", 20, 60),
        ("stability, no queries", 20, 30),
        ("one draw, memorising", 50, 30),
        ("pool, new rows", 50, 30),
        ("broken: KL dropped", 50, 12),
        ("broken: episodes as tasks", 50, 12),
    ],
)
def test_only_the_broken_fits_are_caught(script, name, n, trials):
    assert script("coverage_fits").study(name, n, trials)["caught"] == name.startswith("broken")


@pytest.mark.parametrize("task_bound", ["split", "pac-bayes"])
@pytest.mark.parametrize("base_learner", ["variational", "gibbs"])
def test_one_task_certificates_cover_the_exact_error(script, base_learner, task_bound):
    one_task = script("coverage_one_task")
    estimator = one_task.fit(base_learner=base_learner, task_bound=task_bound, max_epochs=5)
    result = one_task.study(estimator, 25, 1.2, 30)
    assert not result["caught"] and result["least"] < 0.4
