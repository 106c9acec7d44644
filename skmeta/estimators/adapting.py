"""Making an `AdaptedModel` from one task's labelled rows, adding rows to it, and calibrating it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..bounds.claim import Claim, ThisTask
from ..data.containers import count_rows
from ..data.fingerprints import hash_rows
from ..data.labels import are_renumbered, check_known_labels, join_labels
from ..evidence.claims import doubts_of_copied_rows, frozen_part, rows_as_samples
from ..evidence.designs import Design, HeldOutQuotas, OneDraw
from ..evidence.evidence import CalibratedEvidence, Doubts, Evidence, Refusal, required
from ..evidence.scoring import AlreadyPredicted, measure
from ..fitting.calibrated_scheme import evidence_for_task
from ..fitting.fitted import Fitted
from ..learners.base import Adapted
from ..learners.family import FamilyLearner
from ..learners.predictor import Predictor
from ..tasks.packed import PackedTasks
from ..tasks.summary import rows_are_distinctive
from ..tasks.targets import Classes, Target
from ..tasks.transforming import transform_rows
from .adapted import (
    Adaptation,
    AdaptedModel,
    LabelledRows,
    MetaTrained,
    check_held_out,
    check_informative,
)
from .held_out_rows import HeldOutRows
from .multilabel import LabelHeads, is_multilabel, label_names, read_indicators

_MULTILABEL = Refusal("fit certified tasks with one label to a row.")


def adapt_to_numbers(source: MetaTrained, X: Any, y: Any) -> AdaptedModel:
    """Adapt a regressor to the user's labelled rows."""
    target = source.fitted.blueprint.target
    y = target.read(y, count_rows(X))
    support = source.pack(transform_rows(source.steps, X), y)
    return AdaptedModel(source, _adapt(source, support, y, target, outputs=None))


def adapt_to_classes(source: MetaTrained, X: Any, y: Any, may_be_renumbered: bool) -> AdaptedModel:
    """Adapt a classifier to the user's labelled rows.

    With ``may_be_renumbered``, the labels 0 to k - 1 stand for those of a shared head with k.
    """
    if is_multilabel(y):
        names = label_names(y)
        return _with_several_labels(source, _read_labelled(source, X, y, names), names)
    labelled = _read_labelled(source, X, y, None)
    head = source.fitted.shared_labels
    if may_be_renumbered and head is not None and are_renumbered(np.unique(labelled.y), head):
        head = np.arange(len(head))
    return _with_one_label(source, labelled, head)


def adapt_again(model: AdaptedModel, X: Any, y: Any) -> AdaptedModel:
    """Adapt a classifier anew, to its labelled rows together with these."""
    if model.labelled is None:
        raise ValueError(
            "This model was loaded without its labelled rows, which partial_fit needs. Call "
            "its fit with the earlier rows and the new ones together."
        )
    source, adaptation = model.source, model.adaptation
    names = adaptation.classes if model.is_multilabel else None
    labelled = model.labelled.followed_by(_read_labelled(source, X, y, names))
    if names is not None:
        return _with_several_labels(source, labelled, names)
    head = None if source.fitted.shared_labels is None else adaptation.outputs
    return _with_one_label(source, labelled, head)


def calibrated(model: AdaptedModel, X: Any, y: Any) -> AdaptedModel:
    """Return the classifier with the evidence and thresholds that these held-out rows give."""
    source, fitted = model.source, model.source.fitted
    support_hashes = required(model.adaptation.support_hashes)
    classes = model.adaptation.classes
    assert support_hashes is not None and classes is not None

    labelled = _read_labelled(source, X, y, classes if model.is_multilabel else None)
    truth = labelled.y if model.is_multilabel else _class_mask(labelled.y, classes)
    rows = fitted.read_rows(labelled.rows)
    packed = source.pack(labelled.rows, truth.argmax(1) if model.is_multilabel else labelled.y)
    doubts = check_held_out(fitted, support_hashes, packed)

    held_out = HeldOutRows.of(model.predict(rows), truth, model.familiarity_of(rows))
    evidence = held_out.evidence(truth, doubts).with_proviso(frozen_part(fitted.predictor.model))
    adaptation = replace(model.whole_adaptation, evidence=evidence, held_out=held_out)
    return replace(model, adaptation=adaptation)


def _read_labelled(source: MetaTrained, X: Any, y: Any, names: np.ndarray | None) -> LabelledRows:
    """Return a copy of the rows after the steps. ``names`` are a multi-label target's columns."""
    blueprint = source.fitted.blueprint
    if names is None:
        y = blueprint.target.read(y, count_rows(X))
    else:
        y = read_indicators(y, count_rows(X), names)
    rows = blueprint.row_format.numbers(transform_rows(source.steps, X))
    return LabelledRows(rows.copy(), y.copy())


def _adapt(
    source: MetaTrained,
    support: PackedTasks,
    y: np.ndarray,
    target: Target,
    outputs: np.ndarray | None,
) -> Adaptation:
    """Run the base learner on one support, and gather the evidence about that task."""
    predictor = source.predictor
    adapted = predictor.adapt_one(target.encode(support))
    evidence = one_task_evidence(source.fitted, predictor, support, y, adapted, outputs)
    report: dict[str, Any] = {
        name: value[0].numpy() if value.ndim > 1 else value.item()
        for name, value in adapted.report.items()
        if name != "divergence"
    }
    if isinstance(predictor.model.learner, FamilyLearner):
        report |= predictor.model.learner.description()
    return Adaptation(adapted.weights, evidence, report, outputs, n_support=len(y))


def _with_one_label(
    source: MetaTrained, labelled: LabelledRows, head: np.ndarray | None
) -> AdaptedModel:
    """Adapt to rows of one class each. ``head`` has the labels of a shared head, if any."""
    support = source.pack(labelled.rows, labelled.y)
    target = source.fitted.blueprint.target
    outputs = classes = support.labels[0]
    if head is None:
        check_informative(support, labelled.y)
    else:
        _check_shared_labels(classes, head)
        outputs, classes = head, np.unique(join_labels([head, classes]))
        if head is not source.fitted.shared_labels:
            target = Classes(head)

    adaptation = _adapt(source, support, labelled.y, target, outputs)
    hashes = hash_rows(source.fitted.read_rows(labelled.rows))
    return AdaptedModel(
        source, replace(adaptation, classes=classes, support_hashes=hashes), labelled
    )


def _with_several_labels(
    source: MetaTrained, labelled: LabelledRows, names: np.ndarray
) -> AdaptedModel:
    """Fit a head for each label on the network's features. The base learner has no part in it."""
    rows = source.fitted.read_rows(labelled.rows)
    has_row = labelled.y.any(0)
    if not has_row.all():
        raise ValueError(
            f"No row has the labels {names[~has_row][:10].tolist()}. Give each label a row, or "
            "drop its column."
        )
    check_informative(source.pack(labelled.rows, labelled.y.argmax(1)), labelled.y)

    predictor = source.fitted.predictor
    weights = {}
    if predictor.weights is None:  # Other tasks draw theirs. Any will do, as nothing is claimed.
        gaussian = predictor.model.gaussian
        weights = gaussian.named(gaussian.prior_mean.detach().clone())
    heads = LabelHeads.of(source.from_features(weights, torch.clone, rows), labelled.y)
    adaptation = Adaptation(
        weights, _MULTILABEL, {}, names, names, support_hashes=hash_rows(rows), heads=heads
    )
    return AdaptedModel(source, adaptation, labelled)


def _check_shared_labels(labels: np.ndarray, head: np.ndarray) -> None:
    remedy = "For new labels, fit with label_space='per_task'."
    if labels.dtype.kind in "iu" and labels[0] == 0 and labels[-1] < len(head):
        remedy += " A tool that renumbers y needs rows of every class."
    check_known_labels(labels.tolist(), head, remedy)


def _class_mask(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return labels as a mask of shape (rows, classes), or refuse those that the model lacks."""
    places = {label: place for place, label in enumerate(classes.tolist())}
    unknown = sorted(set(y.tolist()) - set(places), key=str)
    if unknown:
        raise ValueError(
            f"The labels {unknown[:10]} are not among the model's {len(places)} classes, such "
            f"as {classes[:3].tolist()}. Add them with partial_fit, or drop their rows."
        )
    return np.array([places[label] for label in y.tolist()])[:, None] == np.arange(len(places))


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
