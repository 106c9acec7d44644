"""The plan for one fit of a table, and what it makes of the parameter ``estimator=``.

That estimator changes the settings that it names, and nothing else.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from ..data.schema import Schema
from ..estimators.base import BaseMetaEstimator, checked_recipe, plan_of
from ..fitting.plan import Plan
from ..tasks.splitting import as_seed

_MOST_FORECAST_CLASSES = 20  # Trees are grown for each class, on the history of every class.

# The task estimator's parameters, by what makes use of them.
_OF_POSTERIOR = {"kl_weight", "stability_weight", "stability_penalty", "prior_std", "predictor"}
_OF_DESCENT = {"inner_steps", "inner_lr", "first_order", "head_init"}
_OF_TRAINING = {"max_epochs", "lr", "optimizer", "optimizer_params", "callbacks", "verbose"}
_OF_FORECASTER = {"prior_size", "device", "random_state", *_OF_TRAINING}
# To name one of these is to ask for a task estimator that adapts to each id's labelled rows.
_OF_ADAPTING = {"base_learner", "module", *_OF_POSTERIOR}
_NEVER_USED = {
    "support_size": "Pass support_size to the grouped estimator itself.",
    "label_space": "A table's labels are always shared.",
    "bound": "A table's certificates are always about rows that were not labelled.",
    "max_logit_norm": "It belongs to bound='stability', which a table does not have.",
    "task_bound": "A table's model gives no certificate for one task.",
    "holdout_size": "A table's model gives no certificate for one task.",
}
_VALUES_OF_ANY_TABLE = {"kl_weight": math.inf, "label_space": "shared"}


@dataclass(frozen=True, eq=False, kw_only=True)
class TablePlan:
    """One fit of a table. A field that has a parameter's name holds that parameter."""

    schema: Schema
    classes: np.ndarray | None
    class_weight: Any
    target: str
    support_size: int | str
    horizon: int
    period: Any
    exact_ids: bool
    forecasts: bool  # Else the task estimator adapts to each id's labelled rows.
    recipe: BaseMetaEstimator  # That estimator, with a table's defaults.
    tasks: Plan  # Its own plan, whose training settings the forecaster uses too.

    @property
    def seed(self) -> int:
        """The seed of all that is random in the fit."""
        return self.recipe.random_state

    @property
    def is_in_time(self) -> bool:
        """Whether the rows have an order."""
        return self.schema.order is not None

    @property
    def least_support(self) -> int:
        """The fewest labelled rows that the predictor can be trained to work from."""
        return 0 if self.forecasts or self.tasks.learner.takes_empty_support else 1


def table_plan(
    grouped: Any, default_type: type, schema: Schema, classes: np.ndarray | None
) -> TablePlan:
    """Turn a grouped estimator's parameters into a plan, or refuse those that have no effect."""
    if schema.order is None and (grouped.horizon != 1 or grouped.period != "auto"):
        raise ValueError(
            "horizon and period need an order, and X has no column of dates that varies within "
            "an id. Name the column of time with order=."
        )
    estimator = default_type() if grouped.estimator is None else grouped.estimator
    is_task_estimator = isinstance(estimator, BaseMetaEstimator)
    if not is_task_estimator or is_classifier(estimator) != is_classifier(grouped):
        raise ValueError(
            f"estimator must be a task estimator like {default_type.__name__}, or None; got "
            f"{estimator!r}."
        )

    recipe: Any = checked_recipe(estimator)
    named = _named_parameters(recipe)
    is_default_type = type(recipe) is default_type
    has_few_classes = classes is None or len(classes) <= _MOST_FORECAST_CLASSES
    can_forecast = schema.order is not None and has_few_classes
    forecasts = can_forecast and is_default_type and not named & _OF_ADAPTING

    if is_default_type and "base_learner" not in named:
        recipe.base_learner = "bayes"
    if is_default_type and not named & _OF_POSTERIOR:
        recipe.kl_weight = math.inf
    if "max_queries" not in named:
        recipe.max_queries = 16
    _refuse_unused(recipe, named, forecasts, is_default_type)
    seed = recipe.random_state if grouped.random_state is None else grouped.random_state
    recipe.random_state = as_seed(seed)

    return TablePlan(
        schema=schema,
        classes=classes,
        class_weight=None if classes is None else grouped.class_weight,
        target=grouped.target if classes is None else "auto",
        support_size=grouped.support_size,
        horizon=int(grouped.horizon),
        period=grouped.period,
        exact_ids=bool(grouped.exact_ids),
        forecasts=forecasts,
        recipe=recipe,
        # A memory would outlive `forget`, and a blur would hide rows that the model keeps anyway.
        tasks=replace(plan_of(recipe), may_remember=False, may_blur=False),
    )


def writes_files(callback: Any) -> bool:
    """Return whether a skorch callback, which may come with a name, keeps checkpoints."""
    callback = callback[1] if isinstance(callback, tuple | list) else callback
    return hasattr(callback, "dirname") or hasattr(callback, "checkpoint")


def _named_parameters(estimator: BaseMetaEstimator) -> set[str]:
    """Return the parameters that differ from their defaults, and from what any table has."""
    defaults = {field.name: field.default for field in fields(estimator) if field.init}
    named = set()
    for name, value in estimator.get_params(deep=False).items():
        if name not in defaults:
            named.add(name)
        elif isinstance(value, str | int | float):
            if value not in (defaults[name], _VALUES_OF_ANY_TABLE.get(name)):
                named.add(name)
        elif value is not defaults[name]:
            named.add(name)
    return named


def _refuse_unused(recipe: Any, named: set[str], forecasts: bool, is_default_type: bool) -> None:
    """Raise if the user named a parameter that this fit has no use for."""
    reasons = {name: _NEVER_USED[name] for name in named & _NEVER_USED.keys()}
    if forecasts:
        remedy = (
            "With an order, the forecaster is used. For a learner that has it, name base_learner."
        )
        reasons = dict.fromkeys(named - _OF_FORECASTER, remedy) | reasons
        if any(map(writes_files, recipe.callbacks or ())):
            reasons["callbacks"] = "The forecaster trains in seconds, and keeps no checkpoints."
    elif is_default_type and recipe.base_learner != "gd":
        remedy = "Only gradient descent has it, so also pass base_learner='gd'."
        reasons |= dict.fromkeys(named & _OF_DESCENT, remedy)
    if getattr(recipe, "base_learner", None) == "memory":
        raise ValueError(
            "base_learner='memory' keeps a head for each id, which forget could not take back. Use "
            "'bayes', or pass skmeta.tasks_from_groups(X, y, ids) to the task estimator itself."
        )
    if reasons:
        name = min(reasons)
        raise ValueError(
            f"estimator's {name}={getattr(recipe, name)!r} would have no effect. {reasons[name]}"
        )
