"""Making an `AdaptedModel` from one task's labelled rows, adding rows to it, and calibrating it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .._warnings import warn
from ..data.containers import count_rows
from ..data.fingerprints import hash_rows
from ..data.labels import are_renumbered, check_known_labels, join_labels
from ..data.schema import check_targets_beside
from ..evidence.claims import frozen_part
from ..evidence.evidence import CalibratedEvidence, Evidence, Refusal, required
from ..fitting.untrained import NO_EARLIER_TASKS
from ..learners.blurring import Blur, Kept
from ..learners.family import FamilyLearner
from ..learners.linear import SCALES
from ..learners.linear_heads import column_scalings
from ..networks.modules import WIDE
from ..networks.runtime import torch_settings
from ..tasks.packed import PackedTasks
from ..tasks.targets import Classes, Target
from .adapted import (
    SUPPORT_WAS_NOT_KEPT,
    Adaptation,
    AdaptedModel,
    LabelledRows,
)
from .front_steps import check_new_to_steps
from .held_out_rows import HeldOutNumbers, HeldOutRows, check_held_out, numbers_evidence
from .multilabel import LabelHeads, is_multilabel, label_names, read_indicators
from .one_task import one_task_evidence
from .passed_steps import try_steps
from .sources import MetaTrained, Source
from .step_marks import still_true
from .wrappers import Unwrapped, behind, claim_behind

_MULTILABEL = Refusal("fit certified tasks with one label to a row.")
_NEW_WORDS = (
    "If they are texts, the vectoriser knows none of their words: use a sentence encoder, or "
    "HashingVectorizer(analyzer='char_wb', ngram_range=(3, 5), n_features=4096)."
)


def adapt_to_numbers(source: Source, X: Any, y: Any) -> AdaptedModel:
    """Adapt a regressor to the user's labelled rows."""
    return _with_numbers(source, _read_labelled(source, X, y, None))


def adapt_to_classes(source: Source, X: Any, y: Any, may_be_renumbered: bool) -> AdaptedModel:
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
    """Adapt a model anew, to its labelled rows together with these."""
    if model.labelled is None:
        raise ValueError(
            "This model was loaded without its labelled rows, which partial_fit needs. Call "
            "its fit with the earlier rows and the new ones together."
        )
    source, adaptation = model.source, model.adaptation
    names = adaptation.classes if model.is_multilabel else None
    labelled = model.labelled.followed_by(_read_labelled(source, X, y, names))
    if adaptation.classes is None:
        return _with_numbers(source, labelled)
    if names is not None:
        return _with_several_labels(source, labelled, names)
    head = None if source.fitted.shared_labels is None else adaptation.outputs
    return _with_one_label(source, labelled, head)


def calibrated(model: AdaptedModel, X: Any, y: Any, front: Unwrapped) -> AdaptedModel:
    """Return the model with the evidence and thresholds that these held-out rows give.

    They first pass the steps of ``front``.
    """
    source, fitted, classes = model.source, model.source.fitted, model.adaptation.classes
    known_hashes = model.adaptation.support_hashes
    support_hashes = required(SUPPORT_WAS_NOT_KEPT if known_hashes is None else known_hashes)

    are_new = check_new_to_steps(model.adaptation.front, front.steps, X)
    marks = required(try_steps(front.slots, X))
    X = front.transform(X)
    names = classes if model.is_multilabel else None
    labelled = _read_labelled(source, X, y, names)
    inner = source.steps if isinstance(source, MetaTrained) else []
    required(try_steps(inner, X))
    truth = labelled.y
    if classes is not None and not model.is_multilabel:
        truth = _class_mask(labelled.y, classes)
    rows = fitted.read_rows(labelled.rows)
    packed = source.pack(labelled.rows, truth.argmax(1) if model.is_multilabel else labelled.y)
    doubts = check_held_out(fitted, support_hashes, packed)

    held_out: HeldOutRows | HeldOutNumbers
    predicted, familiarity = model.predict(rows), model.familiarity_of(rows)
    if classes is None:
        held_out = HeldOutNumbers.of(predicted, truth, familiarity)
        evidence = numbers_evidence(predicted, truth, fitted.default_loss, doubts)
    else:
        held_out = HeldOutRows.of(predicted, truth, familiarity)
        evidence = held_out.evidence(truth, doubts)
    evidence = evidence.with_proviso(frozen_part(fitted.predictor.model))
    steps = front.steps + [step.transformer for step in inner]
    evidence = behind(steps, evidence, None if are_new else "the steps in front")
    adaptation = replace(model.whole_adaptation, evidence=evidence, held_out=held_out)
    marks = list(map(still_true, marks, front.slots))
    return replace(model, adaptation=replace(adaptation, step_marks=marks))


def _read_labelled(source: Source, X: Any, y: Any, names: np.ndarray | None) -> LabelledRows:
    """Return a copy of the rows after the steps. ``names`` are a multi-label target's columns."""
    check_targets_beside(X, y)
    blueprint = source.fitted.blueprint
    if names is None:
        y = blueprint.target.read(y, count_rows(X))
    else:
        y = read_indicators(y, count_rows(X), names)
    rows = blueprint.row_format.numbers(source.transform(X))
    return LabelledRows(rows.copy(), y.copy())


def _adapt(
    source: Source,
    support: PackedTasks,
    y: np.ndarray,
    target: Target,
    outputs: np.ndarray | None,
) -> Adaptation:
    """Run the base learner on one support, and gather the evidence about that task."""
    predictor = source.predictor
    adapted = predictor.adapt_one(target.encode(support))
    evidence: Evidence | CalibratedEvidence | Refusal = NO_EARLIER_TASKS
    if isinstance(source, MetaTrained):
        evidence = one_task_evidence(source.fitted, predictor, support, y, adapted, outputs)
        if not isinstance(evidence, Refusal):
            steps = [step.transformer for step in source.steps]
            evidence = replace(evidence, claim=claim_behind(steps, evidence.claim))
    report: dict[str, Any] = {
        name: value[0].numpy() if value.ndim > 1 else value.item()
        for name, value in adapted.report.items()
        if name != "divergence"
    }
    if isinstance(predictor.model.learner, FamilyLearner):
        report |= predictor.model.learner.description()
    return Adaptation(adapted.weights, evidence, report, outputs, n_support=len(y))


def _with_one_label(
    source: Source, labelled: LabelledRows, head: np.ndarray | None
) -> AdaptedModel:
    """Adapt to rows of one class each. ``head`` has the labels of a shared head, if any."""
    support = source.pack(labelled.rows, labelled.y)
    target = source.fitted.blueprint.target
    outputs = classes = support.labels[0]
    if head is None:
        _check_informative(support, labelled.y)
    else:
        _check_shared_labels(classes, head)
        outputs, classes = head, np.unique(join_labels([head, classes]))
        if head is not source.fitted.shared_labels:
            target = Classes(head)

    adaptation = _adapt(source, support, labelled.y, target, outputs)
    return _beside_rows(source, replace(adaptation, classes=classes), labelled)


def _with_numbers(source: Source, labelled: LabelledRows) -> AdaptedModel:
    source = source.for_targets(labelled.y)
    support, target = source.pack(labelled.rows, labelled.y), source.fitted.blueprint.target
    return _beside_rows(source, _adapt(source, support, labelled.y, target, None), labelled)


def _beside_rows(source: Source, adaptation: Adaptation, labelled: LabelledRows) -> AdaptedModel:
    hashes = hash_rows(source.fitted.read_rows(labelled.rows))
    is_double = labelled.rows.dtype == np.float64
    adaptation = replace(adaptation, support_hashes=hashes, is_double=is_double)
    return AdaptedModel(source, adaptation, labelled)


def _with_several_labels(source: Source, labelled: LabelledRows, names: np.ndarray) -> AdaptedModel:
    """Fit a head for each label on the network's features. The base learner has no part in it."""
    rows = source.fitted.read_rows(labelled.rows)
    has_row = labelled.y.any(0)
    if not has_row.all():
        raise ValueError(
            f"No row has the labels {names[~has_row][:10].tolist()}. Give each label a row, or "
            "drop its column."
        )
    _check_informative(source.pack(labelled.rows, labelled.y.argmax(1)), labelled.y)

    predictor = source.fitted.predictor
    weights = {}
    if predictor.weights is None:  # Other tasks draw theirs. Any will do, as nothing is claimed.
        gaussian = predictor.model.gaussian
        weights = gaussian.named(gaussian.prior_mean.detach())
    features = source.from_features(weights, lambda features, _: features, rows)
    scales = np.ones(features.shape[1])
    if source.fitted.blueprint.is_linear:  # No network has put the columns on one footing.
        scales = next(column_scalings(features))
        weights[SCALES] = torch.from_numpy(scales)[None]
    with torch_settings():
        heads = LabelHeads.of(features * scales, labelled.y)
        heads = replace(heads, slopes=heads.slopes * scales[:, None], centre=features.mean(0))
        if predictor.model.network.blurs:
            heads = heads.blurred(features, Blur.of_one(rows, Kept.LABEL_HEADS))
    return _beside_rows(source, Adaptation(weights, _MULTILABEL, {}, names, names, heads), labelled)


def _check_informative(support: PackedTasks, y: np.ndarray) -> None:
    """Raise if the rows cannot tell their classes apart, and warn of classes with empty rows."""
    if (y == y[0]).all():
        return
    if len(np.unique(support.hashes)) == 1:
        raise ValueError(
            f"All {len(y)} labelled rows have the same features, so nothing tells their classes "
            f"apart. {_NEW_WORDS}"
        )
    if y.ndim == 1 and support.rows.ndim == 2 and support.rows.shape[1] >= WIDE:
        is_empty = support.hashes == hash_rows(np.zeros((1, 1)))
        blank = np.setdiff1d(y, y[~is_empty])
        if len(blank):
            warn(
                f"Every row of {len(blank)} classes, such as {blank[:3].tolist()}, is all zeros. "
                + _NEW_WORDS
            )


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
