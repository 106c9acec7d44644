"""Scorers for searches and cross-validation over tasks."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np

from .bounds._checks import check_delta
from .certification.selection import get_certificate
from .estimators.wrappers import unwrap_fitted
from .tasks.labels import join_labels
from .tasks.predictions import TaskPredictions, group_mean, over_classes
from .tasks.task import holds_tasks

__all__ = ["certificate_scorer", "task_scorer"]


def task_scorer(
    metric: Callable[..., float],
    *,
    response_method: str = "predict",
    greater_is_better: bool = True,
    **kwargs: Any,
) -> Callable[..., float]:
    """A scorer that applies a row metric to each task's queries, and averages over groups.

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
    return _TaskScorer(metric, response_method, 1 if greater_is_better else -1, kwargs)


def certificate_scorer(delta: float = 0.05) -> Callable[..., float]:
    """A scorer that gives minus the fitted certificate, so that a search finds the tightest.

    The scores are for choosing. Report ``get_certificate(search)``, which pays for the choice.
    """
    check_delta(delta)
    return _CertificateScorer(delta)


@dataclass(frozen=True, eq=False)
class _TaskScorer:
    metric: Callable[..., float]
    response_method: str
    sign: int
    kwargs: dict[str, Any]

    def __call__(self, estimator: Any, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        if not holds_tasks(X):
            raise TypeError("task_scorer scores tasks. For rows, use sklearn.metrics.make_scorer.")
        found = unwrap_fitted(estimator, "task_scorer")
        tasks = found.estimator._read(found.transform(X), "score")
        groups = tasks.groups
        by_task = [task for chunk in tasks.predictions() for task in chunk.by_task()]
        values = np.array([self._score(task) for task in by_task])
        defined = ~np.isnan(values)
        if defined.any() and not defined.all():
            warnings.warn(
                f"The metric is undefined for {(~defined).sum()} of {len(values)} tasks, as AUC is "
                "for queries of one class. The score leaves them out.",
                stacklevel=2,
            )
            values, groups = values[defined], groups[defined]
            sample_weight = None if sample_weight is None else np.asarray(sample_weight)[defined]
        return self.sign * group_mean(values, groups, sample_weight)

    def _score(self, task: TaskPredictions) -> float:
        if self.response_method == "predict":
            return self.metric(task.truth, task.answers, **self.kwargs)
        if task.classes is None or task.probabilities is None:
            raise ValueError("A regressor has no probabilities. Use response_method='predict'.")
        assert task.truth is not None
        classes = np.unique(join_labels([task.classes, task.truth]))
        values = over_classes(task.probabilities, task.classes, classes)
        extra = {"labels": classes} if "labels" in signature(self.metric).parameters else {}
        return self.metric(
            task.truth, values[:, 1] if len(classes) == 2 else values, **extra | self.kwargs
        )


@dataclass(frozen=True)
class _CertificateScorer:
    delta: float

    def __call__(self, estimator: Any, X: Any = None, y: Any = None) -> float:
        return -float(get_certificate(estimator, self.delta))
