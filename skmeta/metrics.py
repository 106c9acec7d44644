"""Scorers for searches and cross-validation over tasks, and a rule to pick a candidate by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.metrics import average_precision_score, jaccard_score, matthews_corrcoef
from sklearn.utils.metadata_routing import MetadataRequest

from ._warnings import warn
from .bounds.base import check_delta
from .certification.held_out import certify
from .certification.scoring import predict_each_task
from .certification.selection import get_certificate
from .estimators.wrappers import is_ours
from .losses.names import kind_of
from .tasks.predictions import Predicted, apply_metric, group_mean
from .tasks.task import holds_tasks

__all__ = ["certificate_scorer", "prefer_certified", "task_scorer"]

# On queries of one class these answer 0, however good the model.
_NEED_TWO_CLASSES = (average_precision_score, matthews_corrcoef)


def task_scorer(
    metric: Callable[..., float],
    *,
    response_method: str = "predict",
    greater_is_better: bool = True,
    **kwargs: Any,
) -> Callable[..., float]:
    """Make a scorer that applies a row metric to each task's queries, and averages over groups.

    It scores anything that `skmeta.certify` takes.

    Tasks on which the metric is undefined, as recall is without positives, are left out with a
    warning; pass ``zero_division`` to count them. A ``sample_weight``, routed or passed directly,
    has one weight for each task.

    Parameters
    ----------
    metric : callable
        ``metric(y_true, y_pred, **kwargs)``, such as ``sklearn.metrics.f1_score``.
    response_method : {"predict", "predict_proba"}
        With probabilities, a metric that takes ``labels`` gets the task's classes, and with two
        classes it gets the column of the greater label, as from ``make_scorer``.
    greater_is_better : bool
        False negates the metric.
    """
    if not callable(metric):
        raise TypeError(f"metric must be a function, such as accuracy_score; got {metric!r}.")
    if hasattr(metric, "_score_func"):
        raise TypeError(f"metric must be a function, such as f1_score, not a scorer: {metric!r}.")
    if response_method not in ("predict", "predict_proba"):
        raise ValueError(
            f"response_method must be 'predict' or 'predict_proba'; got {response_method!r}."
        )
    return TaskScorer(metric, response_method, 1 if greater_is_better else -1, kwargs)


def certificate_scorer(
    delta: float = 0.05, *, loss: Any = None, pos_label: Any = None
) -> Callable[..., float]:
    """Make a scorer that gives minus the fitted certificate, so that a search finds the tightest.

    The scores are for choosing. Report ``get_certificate(search)``, which pays for the choice.
    A model that is not skmeta's has no fitted certificate, and is certified on the test tasks.
    """
    check_delta(delta)
    if loss is not None:
        kind_of(loss)
    return CertificateScorer(delta, loss, pos_label)


def prefer_certified(cv_results: Mapping[str, Any]) -> int:
    """Pick, for a search's ``refit``, the tightest certificate among nearly the best scores.

    Those are the scores within one standard error of the best.

    Give the search ``scoring={"accuracy": ..., "certificate": certificate_scorer()}``. The score
    is the first one that is not named "certificate". A search with one score records no
    certificates; the largest ``kl_weight``, which pays the least KL, then stands for the tightest.
    """
    names = [key.removeprefix("mean_test_") for key in cv_results if key.startswith("mean_test_")]
    score = next((name for name in names if name != "certificate"), "certificate")
    means = np.array(cv_results[f"mean_test_{score}"], dtype=float)
    tightness = _tightness(cv_results, names)
    means[np.isnan(tightness)] = np.nan
    if "iter" in cv_results:  # Successive halving scored its earlier rounds on fewer tasks.
        means[cv_results["iter"] < max(cv_results["iter"])] = np.nan
    if np.isnan(means).all():
        raise ValueError("No candidate was scored. Search with error_score='raise' to see why.")
    best = np.nanargmax(means)
    n_folds = sum(f"split{fold}_test_{score}" in cv_results for fold in range(len(cv_results)))
    standard_error = cv_results[f"std_test_{score}"][best] / np.sqrt(max(1, n_folds - 1))
    close = np.flatnonzero(means >= means[best] - standard_error)
    return int(max(close, key=lambda candidate: (tightness[candidate], means[candidate])))


@dataclass(frozen=True, eq=False)
class TaskScorer:
    """A TaskScorer applies a metric to each task, and averages. `task_scorer` makes one."""

    metric: Callable[..., float]
    response_method: str
    sign: int  # -1 if a smaller value of the metric is better.
    kwargs: dict[str, Any]
    weight_request: bool | str | None = True  # How ``sample_weight`` is routed.

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Return a copy that is routed ``sample_weight`` under another name, or not at all."""
        return replace(self, weight_request=sample_weight)

    def get_metadata_routing(self) -> MetadataRequest:
        """Tell scikit-learn's routing whether, and under which name, to pass ``sample_weight``."""
        request = MetadataRequest(owner="task_scorer")
        request.score.add_request(param="sample_weight", alias=self.weight_request)
        return request

    def __call__(self, estimator: Any, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        if not holds_tasks(X):
            raise TypeError("task_scorer scores tasks. For rows, use sklearn.metrics.make_scorer.")
        by_task, groups = predict_each_task(estimator, X, self.response_method == "predict_proba")
        values = np.array([self._score(task) for task in by_task])
        is_defined = ~np.isnan(values)
        if is_defined.any() and not is_defined.all():
            warn(
                f"The metric is undefined for {(~is_defined).sum()} of {len(values)} tasks, as AUC "
                "is for queries of one class, or recall without positives. The score leaves them "
                "out."
            )
            values = values[is_defined]
            groups = groups[is_defined]
            sample_weight = None if sample_weight is None else np.asarray(sample_weight)[is_defined]
        return self.sign * group_mean(values, groups, sample_weight)

    def _score(self, task: Predicted) -> float:
        if self.metric in _NEED_TWO_CLASSES and len(np.unique(task.y_true)) < 2:
            return np.nan
        if self.response_method == "predict":
            return self._score_answers(task.y_true, task.y_pred)
        return apply_metric(self.metric, task, self.response_method, **self.kwargs)

    def _score_answers(self, truth: np.ndarray, answers: np.ndarray) -> float:
        """Score labels. Give NaN where scikit-learn would count a division by zero as 0."""
        score = partial(self.metric, truth, answers, **self.kwargs)
        option = signature(score).parameters.get("zero_division")
        if option is None or option.default != "warn":
            return score()
        if self.metric is not jaccard_score:
            return score(zero_division=np.nan)
        # This metric refuses NaN, so see whether the value for a division by zero matters.
        least = score(zero_division=0)
        return least if least == score(zero_division=1) else np.nan


@dataclass(frozen=True)
class CertificateScorer:
    """A CertificateScorer gives minus a model's certificate. `certificate_scorer` makes one."""

    delta: float
    loss: Any = None
    pos_label: Any = None

    def __call__(self, estimator: Any, X: Any = None, y: Any = None) -> float:
        options = {"loss": self.loss, "pos_label": self.pos_label}
        if is_ours(estimator) or not holds_tasks(X):
            return -float(get_certificate(estimator, self.delta, **options))
        return -float(certify(estimator, X, self.delta, **options))


def _tightness(cv_results: Mapping[str, Any], names: list[str]) -> np.ndarray:
    """Return for each candidate a number that is greater where the certificate is tighter."""
    if "certificate" in names:
        return np.asarray(cv_results["mean_test_certificate"], dtype=float)
    weights = [_kl_weight_in(params) for params in cv_results["params"]]
    if len(names) > 1 or not all(isinstance(weight, Real) for weight in weights):
        raise ValueError(
            "prefer_certified needs a score named 'certificate', or one score and a number for "
            "each candidate's kl_weight. Search with scoring={'accuracy': "
            "task_scorer(accuracy_score), 'certificate': certificate_scorer()}."
        )
    return np.array(weights, dtype=float)


def _kl_weight_in(params: Mapping[str, Any]) -> Any:
    """Return a candidate's ``kl_weight``, whichever step it is for, or None if it sets none."""
    for key, value in params.items():
        if key.split("__")[-1] == "kl_weight":
            return value
    return None
