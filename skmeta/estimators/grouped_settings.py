"""What a grouped estimator makes of ``estimator=``: it changes what it names, and nothing else."""

import math
from dataclasses import fields
from typing import Any

from sklearn.base import is_classifier

from ..grouped.training import writes_files
from ..tasks.splitting import as_seed
from .base import BaseMetaEstimator

MOST_FORECAST_CLASSES = 20  # Trees are grown for each class, on the history of every class.
_OF_POSTERIOR = {"kl_weight", "stability_weight", "stability_penalty", "prior_std", "predictor"}
# To name one of these is to ask for a task estimator that adapts to each id's labelled rows.
_OF_ADAPTING = {"base_learner", "module", *_OF_POSTERIOR}
_OF_FORECASTER = {
    *("prior_size", "max_epochs", "lr", "optimizer", "optimizer_params", "callbacks"),
    *("device", "verbose", "random_state"),
}
_OF_DESCENT = {"inner_steps", "inner_lr", "first_order", "head_init"}
_NEVER_USED = {
    "support_size": "Pass support_size to the grouped estimator itself.",
    "label_space": "A table's labels are always shared.",
    "bound": "A table's certificates are always about rows that were not labelled.",
    "max_logit_norm": "It belongs to bound='stability', which a table does not have.",
    "task_bound": "A table's model gives no certificate for one task.",
    "holdout_size": "A table's model gives no certificate for one task.",
}


def table_recipe(grouped: Any, default: type, may_forecast: bool) -> tuple[BaseMetaEstimator, bool]:
    """The task estimator with a table's defaults, and whether the forecaster takes its place."""
    estimator = default() if grouped.estimator is None else grouped.estimator
    if not isinstance(estimator, BaseMetaEstimator) or is_classifier(estimator) != is_classifier(
        grouped
    ):
        raise ValueError(
            f"estimator must be a task estimator like {default.__name__}, or None; got "
            f"{estimator!r}."
        )
    recipe: Any = estimator._checked_recipe()
    named = _named(recipe)
    is_default_kind = type(recipe) is default
    forecasts = may_forecast and is_default_kind and not named & _OF_ADAPTING
    if is_default_kind and "base_learner" not in named:
        recipe.base_learner = "bayes"
    if is_default_kind and not named & _OF_POSTERIOR:
        recipe.kl_weight = math.inf
    if "max_queries" not in named:
        recipe.max_queries = 16
    _refuse_idle(recipe, named, forecasts, is_default_kind)
    seed = recipe.random_state if grouped.random_state is None else grouped.random_state
    recipe.random_state = as_seed(seed)
    return recipe, forecasts


def _named(estimator: BaseMetaEstimator) -> set[str]:
    """The parameters that differ from their defaults, and from what a table has anyway."""
    defaults = {field.name: field.default for field in fields(estimator) if field.init}
    anyway = {"kl_weight": math.inf, "label_space": "shared"}

    def is_plain(name: str, value: Any) -> bool:
        is_scalar = isinstance(value, str | int | float)
        return value is defaults[name] or (
            is_scalar and value in (defaults[name], anyway.get(name))
        )

    params = estimator.get_params(deep=False)
    return {
        name for name, value in params.items() if name not in defaults or not is_plain(name, value)
    }


def _refuse_idle(recipe: Any, named: set[str], forecasts: bool, is_default_kind: bool) -> None:
    idle = {name: _NEVER_USED[name] for name in named & _NEVER_USED.keys()}
    if forecasts:
        remedy = (
            "With an order, the forecaster is used. For a learner that has it, name base_learner."
        )
        idle = dict.fromkeys(named - _OF_FORECASTER, remedy) | idle
        if any(map(writes_files, recipe.callbacks or ())):
            idle["callbacks"] = "The forecaster trains in seconds, and keeps no checkpoints."
    elif is_default_kind and recipe.base_learner != "gd":
        remedy = "Only gradient descent has it, so also pass base_learner='gd'."
        idle |= dict.fromkeys(named & _OF_DESCENT, remedy)
    if idle:
        name = min(idle)
        raise ValueError(
            f"estimator's {name}={getattr(recipe, name)!r} would have no effect. {idle[name]}"
        )
