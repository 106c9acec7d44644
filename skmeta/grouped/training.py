"""Training one answerer, with its encoder, on some of a table's rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from ..bounds.evidence import Evidence, Refusal
from ..fitting import pipeline
from ..fitting.fitted import Fitted
from ..fitting.plan import Plan, PosteriorPlan
from ..fitting.scheme import Measured, Scheme
from ..forecasting.forecaster import Forecaster
from ..forecasting.links import Identity, Link, Log, Logit
from ..independence.seen import SeenData
from ..networks.runtime import autograd_enabled, torch_threads
from ..tables.encoding import TableEncoder
from ..tables.history import MAX_ROWS_PER_ID, Panel
from ..tables.labelled import LabelledTable
from ..tables.periods import Calendar
from ..tables.schema import Schema
from ..tasks.targets import Amounts, Classes, Numbers, Target
from .answering import Adapting, Answerer, Forecasting, own_codes
from .cutting import training_tasks

_WINDOW_IN_TIME = 48  # Each row has a support of its own, so their cost must be bounded.
ASK_THE_TABLES_MODEL = Refusal(
    "This estimator is part of a grouped model, which holds the certificates. Ask that."
)


@dataclass(frozen=True, eq=False, kw_only=True)
class TablePlan:
    """All that a grouped estimator's parameters say."""

    schema: Schema
    classes: np.ndarray | None
    class_weight: Any
    target: str  # For numbers: "auto", "number", "count" or "amount".
    support_size: int | str
    horizon: int
    period: Any
    exact_ids: bool
    seed: int
    tasks: Plan  # Of the task estimator.
    forecasts: bool  # Else that estimator adapts to each id's labelled rows.
    adopt: Any  # From a `Fitted` to the fitted task estimator.

    @property
    def least_support(self) -> int:
        return 0 if self.forecasts or self.tasks.learner.takes_empty_support else 1


@dataclass(frozen=True, eq=False)
class Trained:
    encoder: TableEncoder
    answerer: Answerer
    # If a posterior learned from the certified ids: what its bound pays, and its prior's answerer.
    design: Evidence | Refusal | None = None
    at_prior: Answerer | None = None


def train_for_new_ids(
    plan: TablePlan, training: LabelledTable, certified: LabelledTable | None, support_size: int
) -> Trained:
    """Only a posterior, which pays for it, may learn from the ``certified`` ids."""
    encoder, target, panel = _prepare(plan, training)
    if plan.forecasts:
        return Trained(encoder, _forecasting(plan, training, encoder, panel, target, None))
    is_held = np.zeros(len(panel.keys), bool)
    if certified is not None and plan.tasks.posterior.kl_weight != np.inf:
        others = certified.panel(encoder, has_trained=False, seed=plan.seed)
        is_held = np.append(is_held, np.ones(len(others.keys), bool))
        panel = panel.followed_by(others)
    fitted = _fit_tasks(plan, plan.tasks, panel, target, support_size, is_held)
    if not is_held.any():
        return Trained(encoder, _adapting(plan, fitted), plan.tasks.refusal)
    mean = fitted.predictor.model.gaussian.prior_mean.detach()
    prior = replace(fitted, predictor=replace(fitted.predictor, fixed=mean))
    return Trained(encoder, _adapting(plan, fitted), fitted.evidence, _adapting(plan, prior))


def train_for_known_ids(
    plan: TablePlan, labelled: LabelledTable, support_size: int, earlier: Trained | None = None
) -> Trained:
    """``earlier`` was trained on fewer periods, and has found out how many trees pay."""
    encoder, target, panel = _prepare(plan, labelled)
    if plan.forecasts:
        n_trees = 0
        if earlier is not None and isinstance(earlier.answerer, Forecasting):
            n_trees = max(15, round(1.25 * earlier.answerer.forecaster.trees.count))
        return Trained(
            encoder, _forecasting(plan, labelled, encoder, panel, target, plan.horizon, n_trees)
        )
    # Checkpoints belong to the fit for new ids, which would refuse those of another.
    callbacks = [c for c in plan.tasks.training.callbacks if not writes_files(c)]
    training = replace(plan.tasks.training, callbacks=callbacks)
    tasks = replace(plan.tasks, training=training, posterior=PosteriorPlan(kl_weight=np.inf))
    is_held = np.zeros(len(panel.keys), bool)
    return Trained(
        encoder, _adapting(plan, _fit_tasks(plan, tasks, panel, target, support_size, is_held))
    )


def writes_files(callback: Any) -> bool:
    callback = callback[1] if isinstance(callback, tuple | list) else callback
    return hasattr(callback, "dirname") or hasattr(callback, "checkpoint")


def _prepare(plan: TablePlan, labelled: LabelledTable) -> tuple[TableEncoder, Target, Panel]:
    y = labelled.y
    if plan.classes is None:
        target: Target = _numeric_target(plan, y)
        series = Log.of(y).series(y) if isinstance(target, Amounts) else y[:, None]
        series = np.clip(series, *np.quantile(series, [0.01, 0.99]))
    else:
        codes = np.unique(y)
        target = _class_target(plan, y.astype(int))
        series = y[:, None] == (codes[1:] if len(codes) == 2 else codes)
    encoder = TableEncoder.learn(labelled.table, plan.schema, series)
    return encoder, target, labelled.panel(encoder, has_trained=True, seed=plan.seed)


def _numeric_target(plan: TablePlan, y: np.ndarray) -> Numbers:
    if plan.target == "number" or y.min() < 0:
        return Numbers(floor=0.0 if y.min() >= 0 else None)
    # Amounts lie close to zero for their spread, and have a long tail above.
    deviations = y - y.mean()
    is_amount = y.std() > 0.45 * y.mean() and np.mean(deviations**3) > 0.5 * y.std() ** 3
    can_be_amount = plan.forecasts or plan.tasks.learner.takes_empty_support
    if plan.target == "auto" and not (is_amount and can_be_amount):
        return Numbers(floor=0.0)
    return Amounts()


def _class_target(plan: TablePlan, codes: np.ndarray) -> Classes:
    assert plan.classes is not None
    labels = plan.classes[np.unique(codes)]
    weight = plan.class_weight
    if weight is None:
        return Classes(labels)
    if isinstance(weight, dict):
        names = plan.classes.tolist()
        if unknown := [name for name in weight if name not in names]:
            raise ValueError(f"class_weight names {unknown}; the classes are {names}.")
        weight = {name: weight.get(name, 1.0) for name in labels.tolist()}
    weights = compute_class_weight(weight, classes=labels, y=plan.classes[codes])
    if not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ValueError("class_weight must hold finite weights, none negative and not all zero.")
    return Classes(labels, weights)


def _forecasting(
    plan: TablePlan,
    labelled: LabelledTable,
    encoder: TableEncoder,
    panel: Panel,
    target: Target,
    horizon: int | None,
    n_trees: int = 0,
) -> Forecasting:
    y = panel.rows.y
    link: Link
    if isinstance(target, Classes):
        assert plan.classes is not None and target.labels is not None
        y = own_codes(y, plan.classes, target.labels)
        panel = replace(panel, rows=panel.rows._replace(y=y))
        link = Logit.of(y, len(target.labels))
    else:
        target = target.learned_from(y)
        link = Log.of(y) if isinstance(target, Amounts) else Identity(target.centre, target.scale)
    assert plan.schema.order is not None
    calendar = Calendar.of(plan.schema.order, labelled.table, plan.period)
    time_column = next(iter(encoder.columns_of(plan.schema.order_column)), None)
    with autograd_enabled(), torch_threads():
        forecaster = Forecaster.fit(
            panel,
            link,
            calendar,
            plan.tasks.training,
            plan.tasks.device,
            plan.seed,
            horizon,
            time_column,
            n_trees,
        )
    return Forecasting(forecaster, target, plan.classes)


def _fit_tasks(
    plan: TablePlan, tasks_plan: Plan, panel: Panel, target: Target, size: int, is_held: np.ndarray
) -> Fitted:
    if isinstance(target, Amounts):
        panel = replace(panel, rows=panel.rows._replace(y=np.maximum(panel.rows.y, 0)))
    is_in_time = plan.schema.order is not None
    tasks = training_tasks(panel, size, plan.least_support, is_held, is_in_time, plan.classes)
    # The marks on the tasks have divided them, so the prior's share must top nothing up.
    shared = replace(
        tasks_plan, target=target, label_space="shared", scheme=Scheme(), prior_size=1e-9
    )
    return pipeline.fit(shared, tasks)


def _adapting(plan: TablePlan, fitted: Fitted) -> Adapting:
    window = MAX_ROWS_PER_ID if plan.schema.order is None else _WINDOW_IN_TIME
    return Adapting(plan.adopt(without_rows(fitted)), plan.classes, window)


def without_rows(fitted: Fitted) -> Fitted:
    """Nothing of an id may stay where `forget` does not reach."""
    measured = Measured(ASK_THE_TABLES_MODEL, fitted.measured.error_cap)
    return replace(fitted, measured=measured, seen=SeenData.nothing())
