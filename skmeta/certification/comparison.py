"""`compare`: by how much a model is better than a baseline."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..bounds import Certificate
from ..bounds.base import check_count, check_delta
from ..bounds.evidence import Evidence
from ..estimators.wrappers import unwrap
from ..evidence.claims import proviso_of
from ..losses.classes import OneMinusPrecision
from ..tasks.splitting import check_support_size
from ..tasks.task import as_sequence
from .held_out import trial_of
from .stand_ins import stand_ins, with_pairs_split
from .trial import choose_loss


def compare(
    model: Any,
    baseline: Any,
    tasks: Any,
    delta: float = 0.05,
    *,
    loss: Any = None,
    pos_label: Any = None,
    n_candidates: int = 1,
    support_size: int | float | None = None,
    n_jobs: int | None = None,
    elementary: bool = False,
) -> Certificate:
    """Bound the model's expected loss minus the baseline's. Below zero, it is provably better.

    Both are scored on the same rows, so a steady gain shows with fewer tasks than two separate
    certificates would need. Even so, a gain of 5 points takes 62 tasks at the least.

    Parameters
    ----------
    model, baseline
        Anything that `certify` takes. A scikit-learn model is refitted on each task's support,
        unless it is wrapped in ``sklearn.frozen.FrozenEstimator``.
    tasks : list of tasks
        Held out from both.
    delta, loss, pos_label, n_candidates, support_size, n_jobs, elementary
        As in `certify`. Precision cannot be compared, as it is not measured on the same rows.
    """
    check_delta(delta)
    check_count(1, n_candidates=n_candidates)
    check_support_size(support_size)
    for either in (model, baseline):
        support_size = support_size or _own_support_size(either)
    tasks = as_sequence(tasks)
    tasks = with_pairs_split(tasks, stand_ins(tasks, support_size)[1])
    first = trial_of(model, tasks, loss, n_jobs=n_jobs)
    second = trial_of(baseline, tasks, loss, n_jobs=n_jobs, target=first.target)
    if first.target != second.target:
        raise TypeError(
            f"The model predicts {first.target} and the baseline {second.target}. Compare two "
            "classifiers, or two regressors."
        )
    if second.target == "classes":
        second.check_labels(second.labels())
    chosen, positions = choose_loss([first, second], loss, pos_label)
    if isinstance(chosen, OneMinusPrecision):
        raise ValueError(
            "Each model's precision is measured on the rows that it flags, so the two do not pair. "
            "Certify each, or compare a skmeta.losses.Cost."
        )
    own, other = (trial.evidence(chosen, positions) for trial in (first, second))
    return _difference(own, other).certificate(delta, n_candidates, elementary=elementary)


def _own_support_size(model: Any) -> Any:
    found = unwrap(model)
    return None if found.grouped else getattr(found.estimator, "support_size", None)


def _difference(own: Evidence, other: Evidence) -> Evidence:
    """The paired losses ``(1 + own - other) / 2`` lie in [0, 1], like any others."""
    if not np.array_equal(own.totals, other.totals):  # type: ignore[arg-type]
        raise ValueError("The two models have different classes, so their AUCs do not pair.")
    totals = 1.0 if own.totals is None else own.totals
    low, high = own.range
    about = own.about
    if proviso_of(other) not in about:
        about = about.removesuffix(",") + proviso_of(other)
    own_remarks = [_about("model", text) for text in own.remarks]
    other_remarks = [_about("baseline", text) for text in other.remarks]
    if other.loss == "error" and 1 - other.losses.mean() < 0.25 * (1 - other.chance):
        doubt = "The baseline is far worse than guessing. Check that its labels mean what y's do."
        other = replace(other, warnings=(*other.warnings, doubt))
    return replace(
        own,
        losses=(totals + own.losses - other.losses) / 2,
        about=about,
        loss=f"{own.loss} minus the baseline's",
        phrase=own._phrase(),
        limits=(low - high, high - low),
        form="number gap" if own.form == "number" else "rate gap",
        chance=np.inf,
        remarks=tuple(dict.fromkeys(own_remarks + other_remarks)),
        warnings=tuple(dict.fromkeys(own.warnings + other.warnings)),
    )


def _about(role: str, remark: str) -> str:
    return remark.replace("This is about a", f"The {role} is a", 1)
