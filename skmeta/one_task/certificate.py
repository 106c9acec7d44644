"""The evidence for one given task's certificate, from its support alone."""

import numpy as np

from ..adaptation.one_task import predict_rows, with_truth
from ..adaptation.predictor import Predictor
from ..bounds.calibrated_evidence import CalibratedEvidence
from ..bounds.evidence import Evidence, Refusal
from ..evidence.claims import repeated_rows, row_evidence, with_frozen_weights
from ..fitting.fitted import Fitted
from ..independence.summary import rows_are_distinctive
from ..learners.base import Adapted
from ..tasks.packed import PackedTasks
from .calibration import for_task
from .sizes import size_mismatch

_NOTABLE_SHARE = 0.02
_NOT_FOR_ONE_TASK = Refusal(
    "Only MetaAdaptClassifier, MetaAdaptRegressor and the baselines built on them certify one "
    "given task. For the average new task, pass the estimator that this was adapted from to "
    "certify or get_certificate."
)
_SEEN_IN_FIT = Refusal(
    "The estimator saw these rows in fit, so they cannot certify it. Adapt to a task that was left "
    "out of meta-training."
)
_NO_SPARE_ROW = Refusal(
    "No class has a row to spare for the certificate. Give at least two rows of a class, raise "
    "holdout_size, or fit with task_bound='calibrated'."
)


def one_task_evidence(
    fitted: Fitted,
    predictor: Predictor,
    support: PackedTasks,
    y: np.ndarray,
    adapted: Adapted,
    labels: np.ndarray | None,
) -> Evidence | CalibratedEvidence | Refusal:
    """``labels`` are those of the adapted outputs; None for numbers."""
    if "scored" not in adapted.report:
        return _NOT_FOR_ONE_TASK
    if fitted.seen.saw_support(support):
        return _SEEN_IN_FIT
    is_distinctive = fitted.seen.distinctive and rows_are_distinctive(support)
    scored = np.flatnonzero(adapted.report["scored"][0].numpy())
    task_bound = fitted.plan.settings.get("task_bound")
    if task_bound == "calibrated" or (task_bound == "auto" and len(scored) == 0):
        doubts = repeated_rows(support.hashes, is_distinctive)
        evidence = for_task(fitted.measured.for_one_task, len(y), adapted.report, doubts)
        problem = size_mismatch(fitted, support.n_support, support.n_classes, is_one_task=True)
        if problem and not isinstance(evidence, Refusal):
            return Refusal(f"{problem} Fit on tasks like this one, or use task_bound='split'.")
        return evidence
    if len(scored) == 0:
        return _NO_SPARE_ROW
    predictions = predict_rows(predictor, adapted.weights, labels, support.rows[scored])
    about, assumptions = _wording(None if labels is None else y, scored)
    of_rows = row_evidence(
        "draw" if "divergence" in adapted.report else "held-out rows",
        with_truth(predictions, y[scored]),
        fitted.default_loss,
        about=about,
        assumptions=assumptions,
        warnings=(
            *fitted.seen.doubts(support.hashes),
            *repeated_rows(support.hashes, is_distinctive),
            *(() if labels is None else _doubts_of_classes(y, scored)),
        ),
        divergence=float(adapted.report.get("divergence", 0.0)),
        n_classes=len(np.unique(y[scored])),
    )
    return with_frozen_weights(of_rows, predictor)


def _doubts_of_classes(y: np.ndarray, scored: np.ndarray) -> tuple[str, ...]:
    unscored = y[~np.isin(y, y[scored])]
    share = len(unscored) / len(y)
    if share <= _NOTABLE_SHARE:
        return ()
    names = np.unique(unscored).tolist()
    return (
        f"{len(names)} classes, with {share:.0%} of the labelled rows, have no row to spare and "
        f"were never scored, such as {names[:3]}. The error may be far higher on them, and on "
        "classes that the support lacks. Label more rows of each.",
    )


def _wording(y: np.ndarray | None, scored: np.ndarray) -> tuple[str, tuple[str, ...]]:
    """What the certificate is about, and what it assumes."""
    if y is None:
        alike = "The support's rows and future ones are independent and alike."
        return "new rows of this task", (alike,)
    names, counts = np.unique(y[scored], return_counts=True)
    mix = ", ".join(f"{name!r}: {n}" for name, n in zip(names.tolist(), counts, strict=True))
    n_classes = len(np.unique(y))
    rows = "new rows of this task"
    if len(names) < n_classes:
        rows += f" from {len(names)} of its {n_classes} classes"
    about = f"{rows}, under the class mix of its {len(scored)} scored rows,"
    return about, (
        "Within each class, the support's rows and future ones are independent and alike.",
        f"Future rows have the class mix of the scored ones ({mix}).",
    )
