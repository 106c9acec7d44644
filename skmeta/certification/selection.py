"""A fit's certificate, sets and abstention, asked for through pipelines and after a search."""

import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..bounds.base import check_count
from ..bounds.certificate import Certificate, make_certificate
from ..estimators.base import fitted_of
from ..estimators.few_shot import adapted_of, calibrate_last, ends_in_one_task
from ..estimators.passed_steps import check_unchanged
from ..estimators.searches import count_candidates
from ..estimators.wrappers import (
    Unwrapped,
    behind,
    check_fitted_and_ours,
    claim_behind,
    split_off_threshold,
    unwrap,
    unwrap_fitted,
)
from ..evidence.evidence import Evidence
from ..evidence.of_losses import Question
from ..tables.base import BaseGrouped, table_model_of
from ..tasks.task import holds_tasks
from .tables import check_takes_tasks

Model = TypeVar("Model")


def get_certificate(
    fitted: Any,
    delta: float = 0.05,
    *,
    about: str = "new_id",
    horizon: int = 1,
    loss: Any = None,
    pos_label: Any = None,
    pooled: bool = False,
    support_size: int | None = None,
    n_candidates: int = 1,
    error_above: float | None = None,
    elementary: bool = False,
) -> Certificate:
    """Return the certificate of the estimator inside a fitted pipeline or search.

    It pays for a search's candidates, except for those that differ only in the finite
    ``kl_weight`` and ``stability_weight`` of a `PACBUSMetaClassifier` or of MR-MAML. It refuses a
    pipeline in which a step learned from the certified data.

    Parameters
    ----------
    fitted : skmeta estimator, Pipeline, or one of scikit-learn's searches, nested in any way
        It may be inside a ``FixedThresholdClassifier`` with a threshold on the probability. Fix
        that threshold before you look at these ids' or rows' results, or count those that you
        tried as ``n_candidates``.
    delta, about, horizon, loss, pos_label, pooled, support_size, error_above, elementary
        As in ``certificate_``. Only grouped models take ``about``, ``horizon`` and
        ``support_size``.
    n_candidates : int
        How many such fitted objects you chose among, on top of any search inside.
    """
    check_count(1, n_candidates=n_candidates)
    if ends_in_one_task(fitted):
        names_more = any(x is not None for x in (loss, pos_label, support_size, error_above))
        if names_more or about != "new_id" or horizon != 1 or pooled or elementary:
            raise ValueError("A model of one task takes only delta and n_candidates.")
        model = _calibrated_parts(fitted, "get_certificate").estimator
        return model.certificate_(delta, n_candidates=n_candidates)
    if about != "new_id" or horizon != 1:
        if split_off_threshold(fitted)[1] is not None:
            raise ValueError(
                "The record of periods is of the model's own answers, and not of a threshold's. "
                "Leave out about= for a bound on new ids."
            )
        parts = unwrap_fitted(fitted, "get_certificate")
        n_searched = count_candidates(parts)
        if not isinstance(parts.estimator, BaseGrouped):
            raise ValueError("Only a grouped model with an order has a certificate for a period.")
        certificate = parts.estimator.certificate_(
            delta,
            about=about,
            support_size=support_size,
            horizon=horizon,
            loss=loss,
            pos_label=pos_label,
            n_candidates=n_candidates * n_searched,
            error_above=error_above,
        )
        claim = claim_behind(parts.steps, certificate.claim)
        return make_certificate(claim, certificate.bound, certificate.warnings)

    question = Question(loss, pos_label, error_above, pooled)
    evidence, n_searched = selected_evidence(fitted, question, support_size)
    n_candidates *= n_searched
    certificate = evidence.certificate(delta, n_candidates, error_above, elementary=elementary)
    searches = unwrap(fitted).searches
    if searches and not callable(searches[0].refit):
        return _with_advice_on_kl(certificate)
    return certificate


def selected_evidence(
    model: Any, question: Question, support_size: int | None = None
) -> tuple[Evidence, int]:
    """Return the fitted evidence, and how many candidates of a search it must pay for."""
    parts, threshold = split_off_threshold(model)
    check_fitted_and_ours(parts, "get_certificate")
    question = replace(question, threshold=threshold)
    estimator = parts.estimator
    if isinstance(estimator, BaseGrouped):
        evidence = table_model_of(estimator).evidence(support_size, question)
    elif support_size is None:
        evidence = fitted_of(estimator).evidence(question)
    else:
        raise ValueError(
            "Only GroupedClassifier and GroupedRegressor have a certificate for each support_size. "
            "Pass held-out tasks of that size to skmeta.certify."
        )

    if parts.steps:
        evidence = replace(evidence, doubts=replace(evidence.doubts, of_steps=()))
    return behind(parts.steps, evidence), count_candidates(parts)


def predict_set(
    fitted: Any, X: Any, alpha: float = 0.1, delta: float | None = None, **options: Any
) -> np.ndarray:
    """Call the ``predict_set`` of the classifier inside a fitted pipeline or search.

    As `get_certificate` does, it pays for a search's candidates, and refuses a pipeline in which a
    step learned from the certified data. ``options`` are those of the method.
    """
    return _call(fitted, "predict_set", X, alpha, delta, **options)


def predict_interval(
    fitted: Any, X: Any, alpha: float = 0.1, delta: float | None = None, **options: Any
) -> np.ndarray:
    """Call a regressor's ``predict_interval`` in the way that `predict_set` describes."""
    return _call(fitted, "predict_interval", X, alpha, delta, **options)


def can_answer(
    fitted: Any, X: Any, max_error: float = 0.05, delta: float = 0.05, **options: Any
) -> np.ndarray:
    """Call a model's ``can_answer`` in the way that `predict_set` describes."""
    return _call(fitted, "can_answer", X, max_error, delta, **options)


def calibrate(fitted: Model, X: Any, y: Any) -> Model:
    """Calibrate the `FewShotClassifier` or `FewShotRegressor` at the end of a pipeline or search.

    The rows pass its steps first, and no step may have learned from them. Returns ``fitted``.
    """
    calibrate_last(_one_task_parts(fitted, "calibrate"), X, y)
    return fitted


def is_known(
    fitted: Any, X: Any, alpha: float = 0.05, delta: float | None = None, **options: Any
) -> np.ndarray:
    """Call the ``is_known`` of the calibrated model at the end of a pipeline or search."""
    parts = _calibrated_parts(fitted, "is_known")
    return parts.estimator.is_known(parts.transform(X), alpha, delta, **options)


def _one_task_parts(fitted: Any, caller: str) -> Unwrapped:
    parts = unwrap(fitted)
    if not ends_in_one_task(fitted):
        raise TypeError(
            f"{caller} needs a fitted FewShotClassifier or FewShotRegressor, or a pipeline or "
            f"search that ends in one; got {type(parts.estimator).__name__}."
        )
    check_is_fitted(parts.estimator)
    return parts


def _calibrated_parts(fitted: Any, caller: str) -> Unwrapped:
    """Take apart what ends in a model of one task. Only calibration rows are new to its steps."""
    parts = _one_task_parts(fitted, caller)
    adaptation = adapted_of(parts.estimator).adaptation
    if (parts.steps or parts.searches) and adaptation.held_out is None:
        raise ValueError(
            "The pipeline or search has learned from this model's labelled rows, so only other "
            "rows can certify it. Pass those to skmeta.calibrate(fitted, X, y)."
        )
    remedy = "Pass held-out rows to skmeta.calibrate(fitted, X, y)."
    check_unchanged(parts.slots, adaptation.step_marks, remedy)
    return parts


def _call(
    fitted: Any, name: str, X: Any, *arguments: Any, n_candidates: int = 1, **options: Any
) -> np.ndarray:
    if ends_in_one_task(fitted):
        parts, n_searched = _calibrated_parts(fitted, name), 1
    else:
        parts = unwrap_fitted(fitted, name)
        n_searched = count_candidates(parts)
    if not hasattr(parts.estimator, name):
        raise TypeError(
            f"{type(parts.estimator).__name__} has no {name}: a classifier has sets, and a "
            "regressor intervals."
        )
    if isinstance(parts.estimator, BaseGrouped) and holds_tasks(X):
        check_takes_tasks(parts)
    method = getattr(parts.estimator, name)
    return method(parts.transform(X), *arguments, n_candidates=n_candidates * n_searched, **options)


def _with_advice_on_kl(certificate: Certificate) -> Certificate:
    """Add advice if the KL dominates: a search by score alone will pay any for the least gain."""
    other_nats = math.log(certificate.n_candidates / certificate.delta)
    if certificate.divergence <= 3 * other_nats or certificate.complexity <= certificate.empirical:
        return certificate
    advice = (
        f"This is far above the measured loss, mostly as the price of {certificate.divergence:.0f} "
        "nats of KL. For a candidate that pays less, search with "
        "refit=skmeta.metrics.prefer_certified."
    )
    return make_certificate(certificate.claim, certificate.bound, (*certificate.warnings, advice))
