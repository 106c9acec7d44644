"""Looking through scikit-learn's pipelines and searches to the estimator inside."""

from dataclasses import dataclass
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ..tasks.task import holds_tasks
from .base import BaseMetaEstimator
from .grouped_base import BaseGrouped


@dataclass(frozen=True)
class Unwrapped:
    steps: list[Any]  # The transformers in front, in order.
    searches: list[Any]
    estimator: Any

    @property
    def grouped(self) -> BaseGrouped | None:
        return self.estimator if isinstance(self.estimator, BaseGrouped) else None

    def transform(self, X: Any) -> Any:
        """Tasks or rows as the estimator takes them."""
        if self.grouped is not None and self.steps and holds_tasks(X):
            raise ValueError(
                "Tasks cannot pass through the steps in front of a grouped model. Pass that model "
                "alone, with pipeline[-1].make_tasks(pipeline[:-1].transform(X), y)."
            )
        for step in self.steps:
            X = step.transform(X)
        return X


def unwrap(model: Any) -> Unwrapped:
    steps = []
    searches = []
    while True:
        if isinstance(model, FrozenEstimator):
            model = model.estimator
        elif isinstance(model, Pipeline):
            steps += _flattened([step for _, step in model.steps[:-1]])
            model = model.steps[-1][1]
        elif hasattr(model, "best_estimator_"):
            searches.append(model)
            model = model.best_estimator_
        else:
            return Unwrapped(steps, searches, model)


def is_search(model: Any) -> bool:
    return hasattr(model, "refit") and hasattr(model, "estimator")


def unwrap_fitted(model: Any, caller: str) -> Unwrapped:
    """As `unwrap`, for a model that must end in a fitted estimator of this package."""
    found = unwrap(model)
    if is_search(found.estimator):
        check_is_fitted(found.estimator)
        raise ValueError(f"{caller} needs the search's final fit. Run it with refit=True.")
    if not isinstance(found.estimator, BaseMetaEstimator | BaseGrouped):
        raise TypeError(
            f"{caller} needs a fitted skmeta estimator, or a pipeline or search that ends in one; "
            f"got {type(found.estimator).__name__}."
        )
    check_is_fitted(found.estimator)
    return found


def _flattened(steps: list[Any]) -> list[Any]:
    flat = []
    for step in steps:
        if isinstance(step, Pipeline):
            flat += _flattened([inner for _, inner in step.steps])
        elif step is not None and not isinstance(step, str):
            flat.append(step)
    return flat
