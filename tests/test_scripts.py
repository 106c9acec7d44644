"""The docs' code, the examples, and each benchmark's quick mode all run."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BENCHMARKS = ROOT / "examples" / "benchmarks"
BLOCK = re.compile(r"(<!-- not run -->\n+)?```python\n(.*?)```", re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if BLOCK.search(p.read_text())
]
NEED_DATA = (
    "cifar",
    "clinc",
    "clinc_deployed",
    "clinc_words",
    "grouped_tables",
    "mnist",
    "omniglot",
    "panels",
    "omniglot_fixed",
    "omniglot_full",
    "paper_adaptation",
    "paper_mini_wiki",
    "sets_on_tables",
)
NEED_NONE = (
    "budget",
    "circles",
    "coverage_claims",
    "coverage_claims_fits",
    "coverage_few_groups",
    "coverage_fits",
    "coverage_formulas",
    "coverage_one_task",
    "coverage_tables",
    "digits",
    "gaussian_head",
    "gpu",
    "grouped_simulation",
    "inference",
    "kinds",
    "paper_circles",
    "preparing",
    "scale",
    "speed",
)
# A figure that even a quick run must get right, and its range. Guessing falls outside it.
FIGURES = {
    "budget": (r"10000 tasks.*: error ([\d.]+)", 0.05, 0.4),
    "cifar": (r"CIFAR-FS \d+-shot: accuracy ([\d.]+)", 0.28, 1),
    "circles": (r"Circles (?:gibbs|no-queries): error ([\d.]+)", 0.05, 0.35),
    "clinc_words": (r"; 5-shot, PACBUSMetaClassifier ([\d.]+)", 0.5, 1),
    "coverage_few_groups": (r"broken: Student.*\| ([\d.]+)% !", 30, 100),
    "coverage_fits": (r"broken: episodes as tasks.*: ([\d.]+)%", 100, 100),
    "coverage_formulas": (r"broken: best of 200, unpaid \| ([\d.]+)%", 30, 100),
    "coverage_one_task": (r"\| calibrated \| ([\d.]+)%", 0, 25),
    "coverage_tables": (r"\n(?:sets|intervals) +([\d.]+)", 0.03, 0.14),
    "digits": (r"Digits: accuracy ([\d.]+)", 0.8, 1),
    "kinds": (r"oracle ([\d.]+)", 0.65, 1),
    "omniglot": (r"5-way 1-shot: accuracy ([\d.]+)", 0.45, 1),
    "omniglot_fixed": (r"prototypes: .*5-shot ([\d.]+)", 0.2, 1),
    "paper_circles": (r"Circles PAC-BUS.*: error ([\d.]+)", 0.05, 0.4),
    "sets_on_tables": (r"Coverage with .*: ([\d.]+)", 0.8, 1),
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": "page"}
    for skipped, code in BLOCK.findall(page.read_text()):
        program = compile(code, page.name, "exec")
        if not skipped:
            exec(program, namespace)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *(ROOT / "docs").glob("*.md")], ids=lambda page: page.name
)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    "name",
    [
        "bounds.betting",
        "bounds.dirichlet",
        "bounds.kl",
        "bounds.planning",
        "estimators.grouped",
        "estimators.pacbus",
        "estimators.meta_adapt",
    ],
)
def test_docstring_examples_give_what_they_show(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"skmeta.{name}"))
    assert failed == 0 < attempted


@pytest.mark.parametrize("name", ["grouped_table", "one_task", "own_learner", "search"])
def test_an_example_prints_a_certificate_better_than_guessing(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "With probability 95%" in printed and "Warning" not in printed


@pytest.mark.parametrize("name", NEED_NONE + NEED_DATA)
def test_a_benchmark_runs_in_quick_mode(name, request, monkeypatch, capsys):
    if name in NEED_DATA:
        request.getfixturevalue("data_folder")
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", [name, "--quick"])
    runpy.run_path(str(BENCHMARKS / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed) and not re.search(r"\bnan\b", printed)
    for share in re.findall(r"\b(?:accuracy|error certificate) (-?[\d.]+)", printed):
        assert 0 < float(share) <= 1
    if name in FIGURES:
        pattern, least, most = FIGURES[name]
        figures = [float(figure) for figure in re.findall(pattern, printed)]
        assert figures and least <= min(figures) <= max(figures) <= most, figures
