"""The docs' code, the examples, and each benchmark's quick mode all run."""

import doctest
import importlib
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from skmeta import CertificateWarning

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
    "clinc_alone",
    "clinc_deployed",
    "clinc_words",
    "competitions",
    "grouped_tables",
    "mnist",
    "omniglot",
    "panels",
    "omniglot_fixed",
    "omniglot_full",
    "paper_adaptation",
    "paper_mini_wiki",
    "reading_back",
    "sets_on_tables",
    "task_lists",
)
NEED_NONE = (
    "budget",
    "circles",
    "coverage_claims",
    "coverage_claims_fits",
    "coverage_few_groups",
    "coverage_fits",
    "coverage_formulas",
    "coverage_memory",
    "coverage_one_task",
    "coverage_operation",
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
    "serving",
    "speed",
)
# For each benchmark, figures that even a quick run must get right: a pattern, and the range of all
# its matches. Guessing, a model that does not adapt, or a bound of 0 or 1 falls outside.
FIGURES = {
    "budget": [(r"10000 tasks.*: error ([\d.]+)", 0.05, 0.4)],
    "cifar": [(r"CIFAR-FS \d+-shot: accuracy ([\d.]+)", 0.28, 1)],
    "circles": [(r"Circles (?:gibbs|no-queries): error ([\d.]+)", 0.05, 0.35)],
    "clinc": [(r"-shot: accuracy ([\d.]+)", 0.9, 1), (r"; certificate ([\d.]+)", 0.1, 0.55)],
    "clinc_alone": [
        (r": FewShotClassifier ([\d.]+)", 80, 100),
        (r"by score_samples ([\d.]+)", 15, 100),
    ],
    "clinc_deployed": [
        (r"; (?:PACBUSMeta|MetaAdapt)Classifier ([\d.]+)", 0.6, 1),
        (r"calibrated: .*; certificate ([\d.]+)", 0.02, 0.15),
        (r"covered at 0.05 ([\d.]+)", 0.9, 0.985),
        (r"F1 at 400, ours ([\d.]+)", 0.55, 1),
    ],
    "clinc_words": [(r"; 5-shot, PACBUSMetaClassifier ([\d.]+)", 0.5, 1)],
    "coverage_claims": [
        (r"\| (?:recall|precision|AUC|compare|abstention) \| ([\d.]+)%", 0, 20),
        (r"\| sets, rows missed \| ([\d.]+)%", 5, 11),
        (r"broken: shift by the reverse KL \| ([\d.]+)%", 40, 100),
        (r"to 0.2: alarm after ([\d.]+)", 15, 80),
    ],
    "coverage_claims_fits": [
        (r"(?:classifier|regressor) 10, .*rows missed: ([\d.]+)%", 1, 25),
        (r"(?:brier|absolute_error): ([\d.]+)%", 0, 0),
    ],
    "coverage_few_groups": [(r"broken: Student.*\| ([\d.]+)% !", 30, 100)],
    "coverage_fits": [(r"broken: episodes as tasks.*: ([\d.]+)%", 100, 100)],
    "coverage_formulas": [(r"broken: best of 200, unpaid \| ([\d.]+)%", 30, 100)],
    "coverage_memory": [(r"broken.*: ([\d.]+)%", 100, 100), (r"defaults.*: ([\d.]+)%", 0, 0)],
    "coverage_one_task": [(r"\| calibrated \| ([\d.]+)%", 0, 25)],
    "coverage_operation": [
        (r"\nall rows +([\d.]+)", 0.05, 0.2),
        (r"over the real one +([\d.]+)", 0.99, 1.01),
        (r"rows counting alike +([\d.]+)", 0.18, 1),
    ],
    "coverage_tables": [(r"\n(?:sets|intervals) +([\d.]+)", 0.03, 0.14)],
    "digits": [(r"Digits: accuracy ([\d.]+)", 0.8, 1)],
    "gaussian_head": [
        (r"2 classes: .*error ([\d.]+)", 0.15, 0.34),
        (r"numbers: .*error ([\d.]+)", 0.7, 1.2),
    ],
    "gpu": [(r"accuracy ([\d.]+)", 0.68, 1)],
    "grouped_simulation": [
        (r"above Bayes at 10? rows (-?[\d.]+)", -10, 14),
        (r"classifier, .*\((-?[\d.]+)\)", 0.01, 0.4),
    ],
    "grouped_tables": [
        (r"at random[\s\S]*?\nlogloss\n.*\n.*\ncatsup +[\d.]+ +([\d.]+)", 0.6, 0.865)
    ],
    "inference": [(r"agreement ([\d.]+)", 0.99, 1), (r"accuracy ([\d.]+)", 0.62, 1)],
    "kinds": [(r"oracle ([\d.]+)", 0.65, 1)],
    "mnist": [(r"5-shot accuracy ([\d.]+)", 0.6, 1), (r"5-shot certificate ([\d.]+)", 0.25, 0.78)],
    "omniglot": [(r"5-way 1-shot: accuracy ([\d.]+)", 0.45, 1)],
    "omniglot_fixed": [(r"prototypes: .*5-shot ([\d.]+)", 0.2, 1)],
    "omniglot_full": [(r"5-way 5-shot ([\d.]+)", 0.55, 1), (r"20-way 5-shot ([\d.]+)", 0.3, 1)],
    "competitions": [(r"m3_yearly +\S+ +\S+ +([\d.]+)", 1, 6)],
    "panels": [
        (r"ratio to the best peer: ([\d.]+)", 0.9, 1.03),
        (r"broke their bound: ([\d.]+)", 0, 0.3),
    ],
    "paper_adaptation": [(r"-from-means, .*: accuracy ([\d.]+)", 0.27, 0.6)],
    "paper_circles": [(r"Circles PAC-BUS.*: error ([\d.]+)", 0.05, 0.4)],
    "paper_mini_wiki": [(r"accuracy on new intents ([\d.]+)", 0.5, 1)],
    "preparing": [
        (r"largest difference ([\d.]+)", 0, 0.0001),
        (r"adapt: accuracy ([\d.]+)", 0.5, 1),
    ],
    "reading_back": [
        (r"no noise: .* whole ([\d.]+)", 0.9, 1),
        (r"default: .* whole ([\d.]+)", 0, 0.1),
    ],
    "scale": [
        (r"episodes, .*error certificate ([\d.]+)", 0.02, 0.3),
        (r"lazy, .*error certificate ([\d.]+)", 0.2, 0.6),
    ],
    "serving": [(r"largest MB ([\d.]+)", 0.3, 2)],
    "sets_on_tables": [(r"Coverage with .*: ([\d.]+)", 0.8, 1)],
    "speed": [(r"(?:circles|mlp|linear), .*accuracy ([\d.]+)", 0.65, 1)],
    "task_lists": [(r"tuning: ratio ([\d.]+)", 0.8, 0.95)],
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
        "tables.estimators",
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


def test_the_drug_example_goes_from_molecules_to_a_certified_model(tmp_path, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    groups = ["O", "N", "F", "Cl", "Br", "C#N", "C(=O)O", "S", "c1ccccc1", "C1CC1", "OC", "I"]
    chosen = rng.integers(len(groups), size=(1500, 3))
    smiles = ["C({})CC({})CC{}".format(*(groups[i] for i in row)) for row in chosen]
    table = pd.DataFrame({"smiles": ["no molecule", *smiles[1:]]})
    potencies = 6 + rng.normal(size=len(groups))[chosen].sum(1) / 2
    for target in range(25):  # A target has measured some molecules, and has 0 for the others.
        table[f"CHEMBL{target}"] = np.where(np.arange(1500) // 60 == target, potencies, 0)
    table.to_csv(tmp_path / "chembl.csv.gz", index=False)
    monkeypatch.setattr(sys, "argv", ["drug_targets", "--file", str(tmp_path / "chembl.csv.gz")])
    with pytest.warns(CertificateWarning, match="about this pool only"):  # Molecules recur.
        runpy.run_path(str(ROOT / "examples" / "drug_targets.py"), run_name="__main__")
    printed = capsys.readouterr().out
    ours, of_mean = re.search(r"mean error ([\d.]+), against ([\d.]+)", printed).groups()
    assert "With probability 95%" in printed and float(ours) < float(of_mean) / 2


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
    for pattern, least, most in FIGURES[name]:
        figures = [float(figure) for figure in re.findall(pattern, printed)]
        assert figures and least <= min(figures) <= max(figures) <= most, (pattern, figures)


def test_every_benchmark_is_run_and_has_a_figure():
    scripts = {
        path.stem for path in BENCHMARKS.glob("*.py") if "options(__doc__" in path.read_text()
    }
    assert scripts == {*NEED_NONE, *NEED_DATA} == {name for name in FIGURES if FIGURES[name]}


def test_a_downloaded_panel_with_other_targets_is_refused(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    sources = importlib.import_module("data_sources")
    panel = pd.DataFrame({"step": [0, 0, 1], "y": [1.5, 2, 3]})
    monkeypatch.setitem(sources.DIGESTS, "corn", sources.digest(panel))
    sources.check("corn", panel[::-1])
    with pytest.raises(OSError, match="not those"):
        sources.check("corn", panel.assign(y=[1.5, 2, 3.01]))
