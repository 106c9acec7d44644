"""The evidence for one given task's certificate, from its support alone."""

import numpy as np

from ..bounds._evidence import Evidence, Refusal
from ..nn.learners.base import Adapted
from ..nn.predictor import Predictor
from ..tasks.packed import PackedTasks
from ..tasks.repeats import rows_are_distinctive
from .claims import repeated_rows, row_evidence
from .fitted import Fitted
from .one_task import predict_rows, with_truth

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
    "holdout_size, or fit with task_bound='pac-bayes'."
)


def one_task_evidence(
    fitted: Fitted,
    predictor: Predictor,
    support: PackedTasks,
    y: np.ndarray,
    adapted: Adapted,
    labels: np.ndarray | None,
) -> Evidence | Refusal:
    """``labels`` are those of the adapted outputs; None for numbers."""
    if "scored" not in adapted.report:
        return _NOT_FOR_ONE_TASK
    if fitted.seen.saw_support(support):
        return _SEEN_IN_FIT
    scored = np.flatnonzero(adapted.report["scored"][0].numpy())
    if len(scored) == 0:
        return _NO_SPARE_ROW
    predictions = predict_rows(predictor, adapted.weights, labels, support.rows[scored])
    about, assumptions = _wording(None if labels is None else y[scored])
    is_distinctive = fitted.seen.distinctive and rows_are_distinctive(support)
    return row_evidence(
        "draw" if "divergence" in adapted.report else "held-out rows",
        with_truth(predictions, y[scored]),
        fitted.yardstick,
        about=about,
        assumptions=assumptions,
        warnings=(
            *fitted.seen.doubts(support.hashes),
            *repeated_rows(support.hashes, is_distinctive),
        ),
        divergence=float(adapted.report.get("divergence", 0.0)),
        n_classes=len(np.unique(y[scored])),
    )


def _wording(scored_labels: np.ndarray | None) -> tuple[str, tuple[str, ...]]:
    """What the certificate is about, and what it assumes."""
    if scored_labels is None:
        alike = "The support's rows and future ones are independent and alike."
        return "new rows of this task", (alike,)
    names, counts = np.unique(scored_labels, return_counts=True)
    mix = ", ".join(f"{name!r}: {n}" for name, n in zip(names.tolist(), counts, strict=True))
    about = f"new rows of this task, under the class mix of its {len(scored_labels)} scored rows,"
    return about, (
        "Within each class, the support's rows and future ones are independent and alike.",
        f"Future rows have the class mix of the scored ones ({mix}).",
    )
