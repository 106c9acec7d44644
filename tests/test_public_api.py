"""Programs written against a release must keep working, and every public name is documented.

released_apis/ holds each release's own record of its signatures, which is never edited. A later
change that breaks one must be listed in `BREAKS`, with its upgrade step in the changelog.
released_api.json records the present signatures, and is copied there at the next release.
"""

import hashlib
import inspect
import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest

import skmeta
from skmeta.losses.base import Loss

ROOT = Path(__file__).parents[1]
RECORDED = json.loads((ROOT / "tests" / "released_api.json").read_text())
# The digest of each release's record, so that an edit cannot hide a break.
DIGESTS = {
    "release_1": "8713784ebc403284",  # Commit 7f3aa3d.
    "release_2": "17542a0b74fbee19",  # Commit 3dff500.
    "release_3": "ed645cc73fc685e6",  # Commit a710fce.
}
RELEASES = {
    release: json.loads((ROOT / "tests" / "released_apis" / f"{release}.json").read_text())
    for release in DIGESTS
}
MODULES = (skmeta, *(m for name in skmeta.__all__ if inspect.ismodule(m := getattr(skmeta, name))))


def public_callables():
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value) or value is skmeta.CertificateWarning:
                continue
            yield f"{module.__name__}.{name}", value
            for own, method in inspect.getmembers(value, inspect.isfunction):
                is_hook = own in vars(Loss)  # Users only build a loss. The reference hides these.
                if own[0] != "_" and not is_hook and method.__module__.startswith("skmeta"):
                    yield f"{module.__name__}.{name}.{own}", method


def arguments(function):
    """Those that go by position, in order, and then the others after a star."""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    keywords = [str(p) for p in bare if p.kind is p.KEYWORD_ONLY]
    return [str(p) for p in bare if p.kind is not p.KEYWORD_ONLY] + ["*", *keywords]


CURRENT = {name: arguments(function) for name, function in public_callables()}


class Break(NamedTuple):
    """A deliberate change to released signatures."""

    then: str  # The argument as it was released.
    now: str | None  # What it has become; None if it is gone.
    names: tuple[str, ...]  # The callables that it concerns, without "skmeta.".
    change: str  # Words from the changelog's "Change" column.
    step: str  # Words from the "What to do" column of that row.


PACBUS = ("PACBUSMetaClassifier", "PACBUSMetaRegressor")
META_ADAPT = ("MetaAdaptClassifier", "MetaAdaptRegressor")
GROUPED = ("GroupedClassifier", "GroupedRegressor")
BASELINES = tuple(
    f"baselines.{method}Classifier"
    for method in ("FLIBatch", "MAML", "MLAP", "MRMAML", "Prototypical", "Variational")
)
BREAKS = [
    Break(
        "stages=1",
        None,
        (*PACBUS, *META_ADAPT, "baselines.VariationalClassifier"),
        change="`stages` is gone",
        step="Drop it",
    ),
    Break(
        "task_bound='split'",
        "task_bound='auto'",
        META_ADAPT,
        change="`task_bound` defaults to",
        step='Pass `"split"`',
    ),
    Break("order=None", "order='auto'", GROUPED, change="`order` defaults to", step="`order=None`"),
    # The next two mean what they did, except inside a grouped estimator.
    Break(
        "base_learner='gd'",
        "base_learner='auto'",
        PACBUS,
        change="`estimator=` keeps the table's defaults",
        step='`base_learner="gd"`',
    ),
    Break(
        "max_queries=64",
        "max_queries='auto'",
        (*PACBUS, *META_ADAPT, *BASELINES),
        change="`estimator=` keeps the table's defaults",
        step="`max_queries=64`",
    ),
]


def after_listed_breaks(name, released):
    """A released signature, as the listed breaks leave it."""
    changes = {b.then: b.now for b in BREAKS if name.removeprefix("skmeta.") in b.names}
    changed = [changes.get(argument, argument) for argument in released]
    return [argument for argument in changed if argument is not None]


def is_compatible(then, now):
    """Whether every call that was written for the first signature means the same to the second."""
    n_positions = then.index("*")
    # A required argument may gain a default.
    now = [name if (name := each.partition("=")[0]) in then else each for each in now]
    return (
        now[:n_positions] == then[:n_positions]
        and set(then) <= set(now)
        and all("=" in added for added in set(now) - set(then))
    )


def test_no_name_is_removed_or_exported_unrecorded():
    assert sorted(CURRENT) == sorted(RECORDED)


def test_the_record_for_the_next_release_has_the_present_signatures():
    assert {name: text.split("; ") for name, text in RECORDED.items()} == CURRENT


@pytest.mark.parametrize("release", RELEASES)
def test_the_record_of_a_release_was_not_edited(release):
    text = json.dumps(RELEASES[release], sort_keys=True)
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == DIGESTS[release]


@pytest.mark.parametrize("release", RELEASES)
def test_released_calls_keep_their_arguments_and_defaults(release):
    for name, text in RELEASES[release].items():
        assert name in CURRENT
        then = after_listed_breaks(name, text.split("; "))
        assert is_compatible(then, CURRENT[name]), (name, set(then) ^ set(CURRENT[name]))


@pytest.mark.parametrize(
    "now",
    ["X; *; delta=0.05", "y; X; *; delta=0.05", "X; y; *; delta=0.1", "X; y; *; delta=0.05; z"],
)
def test_a_lost_moved_changed_or_required_argument_would_be_seen(now):
    assert not is_compatible(["X", "y", "*", "delta=0.05"], now.split("; "))


@pytest.mark.parametrize("listed", BREAKS, ids=lambda listed: listed.then)
def test_a_listed_break_really_happened(listed):
    for name in (f"skmeta.{name}" for name in listed.names):
        assert any(listed.then in api.get(name, "").split("; ") for api in RELEASES.values()), name
        assert listed.then not in CURRENT[name], name


@pytest.mark.parametrize("listed", BREAKS, ids=lambda listed: listed.then)
def test_a_listed_break_has_its_upgrade_step(listed):
    rows = re.findall(r"^\| (.+) \| (.+) \|$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert any(listed.change in change and listed.step in step for change, step in rows)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_reference_covers_every_public_name(module):
    listed = set(re.findall(r"auto\w+:: (\S+)", (ROOT / "docs" / "api.md").read_text()))
    for name in set(module.__all__) - {"__version__"}:
        assert {module.__name__, f"{module.__name__}.{name}"} & listed, name
        assert getattr(module, name).__doc__, name
