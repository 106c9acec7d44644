"""The evidence about one given task, from the support that a model has just been adapted to."""

import numpy as np

from ..bounds.claim import Claim, ThisTask
from ..evidence.claims import doubts_of_copied_rows, frozen_part, rows_as_samples
from ..evidence.designs import Design, HeldOutQuotas, OneDraw
from ..evidence.evidence import CalibratedEvidence, Doubts, Evidence, Refusal
from ..evidence.scoring import AlreadyPredicted, measure
from ..fitting.calibrated_scheme import evidence_for_task
from ..fitting.fitted import Fitted
from ..learners.base import Adapted
from ..learners.predictor import Predictor
from ..tasks.packed import PackedTasks
from ..tasks.summary import rows_are_distinctive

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
    """Return the evidence about the task that a predictor has just been adapted to.

    ``labels`` are those of the adapted outputs, or None for numbers.
    """
    report = adapted.report
    if "scored" not in report:
        return _NOT_FOR_ONE_TASK
    if isinstance(fitted.measured.step_marks, Refusal):  # The support has passed those steps too.
        return fitted.measured.step_marks
    if fitted.seen.saw_support(support):
        return _SEEN_IN_FIT
    is_distinctive = fitted.seen.distinctive and rows_are_distinctive(support)
    copies = doubts_of_copied_rows(support.hashes, is_distinctive)
    scored = np.flatnonzero(report["scored"][0].numpy())

    task_bound = fitted.plan.settings.get("task_bound")
    if task_bound == "calibrated" or (task_bound == "auto" and len(scored) == 0):
        evidence = evidence_for_task(fitted.measured.for_one_task, len(y), report, copies)
        problem = fitted.size_mismatch(support.n_support, support.n_classes, is_one_task=True)
        if problem and not isinstance(evidence, Refusal):
            return Refusal(f"{problem} Fit on tasks like this one, or use task_bound='split'.")
        return evidence
    if len(scored) == 0:
        return _NO_SPARE_ROW

    design: Design = HeldOutQuotas()
    if "divergence" in report:  # The scored rows were adapted to as well.
        design = OneDraw(divergence=float(report["divergence"]))
    scope = ThisTask()
    doubts = (*fitted.seen.doubts(support.hashes), *copies)
    names, counts = np.unique(y[scored], return_counts=True)
    if labels is not None:
        scope = ThisTask(
            len(np.unique(y)), tuple(zip(names.tolist(), counts.tolist(), strict=True))
        )
        doubts += _doubts_of_classes(y, scored)
    samples = rows_as_samples(Claim(scope), design, len(scored), len(names), Doubts(doubts))

    predicted = predictor.predict_rows(adapted.weights, labels, support.rows[scored])
    loss = fitted.default_loss
    measured = measure(AlreadyPredicted(predicted.row_by_row(y[scored])), loss.measures())
    return loss.evidence(samples.with_proviso(frozen_part(predictor.model)), measured[None])


def _doubts_of_classes(y: np.ndarray, scored: np.ndarray) -> tuple[str, ...]:
    """Warn if classes that were never scored have a notable share of the rows."""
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
