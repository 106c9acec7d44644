"""Training one predictor, with its encoder, on some of a table's rows."""

from dataclasses import dataclass, field, replace

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from ..data.encoding import TableEncoder
from ..estimators.base import FitRecord, adopt_fit, unfitted_copy
from ..evidence.designs import Design, HeldOut
from ..evidence.evidence import Refusal
from ..fitting.fit import run_fit
from ..fitting.fitted import Fitted
from ..fitting.plan import Plan, PosteriorPlan
from ..fitting.scheme import MarkedScheme, Measured
from ..networks.runtime import torch_settings
from ..tasks.predictions import deviations_of
from ..tasks.seen import SeenData
from ..tasks.targets import Amounts, Classes, Numbers, Target
from .cutting import training_tasks
from .forecasting.classes import ClassForecaster
from .forecasting.examples import latest_rows
from .forecasting.job import ForecastJob
from .forecasting.lines import find_lines
from .forecasting.numbers import NumberForecaster
from .forecasting.units import Units
from .history import MAX_ROWS_PER_ID, Panel
from .labelled import LabelledTable
from .periods import Calendar, whole_unit
from .plan import TablePlan, writes_files
from .predictors import AdaptingPredictor, ForecastingPredictor, RowPredictor, places_among

_WINDOW_IN_TIME = 48  # Each row has a support of its own, so their cost must be bounded.
_IDS_FOR_SCALE = 2000
_ASK_THE_TABLES_MODEL = Refusal(
    "This estimator is part of a grouped model, which holds the certificates. Ask that."
)


@dataclass(frozen=True, eq=False)
class TrainedOnTable:
    """A predictor and its encoder, with how they relate to the ids that will certify them."""

    encoder: TableEncoder
    predictor: RowPredictor
    design: Design | Refusal = field(default_factory=HeldOut)
    at_prior: RowPredictor | None = None  # If a posterior learned from those ids: its prior's mean.


def train_for_new_ids(
    plan: TablePlan, training: LabelledTable, certified: LabelledTable | None, support_size: int
) -> TrainedOnTable:
    """Train the model for new ids. Only a posterior may see the certified ids, for its KL."""
    if plan.forecasts:
        return _train_forecaster(plan, training)

    encoder, target, panel = _encode(plan, training)
    if certified is None or plan.tasks.posterior.kl_weight == np.inf:
        fitted = _run_fit(plan, plan.tasks, panel, target, support_size)
        return TrainedOnTable(encoder, _adapting(plan, fitted), plan.tasks.refusal or HeldOut())

    held_out = certified.panel(encoder, has_trained=False, seed=plan.seed)
    both = panel.followed_by(held_out)
    fitted = _run_fit(plan, plan.tasks, both, target, support_size, len(held_out.keys))
    evidence = fitted.measured.evidence
    at_prior = replace(fitted, predictor=fitted.predictor.at_prior_mean())
    return TrainedOnTable(
        encoder,
        _adapting(plan, fitted),
        design=evidence if isinstance(evidence, Refusal) else evidence.design,
        at_prior=_adapting(plan, at_prior),
    )


def train_for_fitted_ids(
    plan: TablePlan,
    labelled: LabelledTable,
    support_size: int,
    earlier: TrainedOnTable | None = None,
) -> TrainedOnTable:
    """Train the model that answers the table's own ids.

    ``earlier`` was trained on fewer periods, and has found out how many trees pay.
    """
    if plan.forecasts:
        n_trees = 0
        if earlier is not None and isinstance(earlier.predictor, ForecastingPredictor):
            n_trees = max(15, round(1.25 * earlier.predictor.forecaster.trees.count))
        trained = _train_forecaster(plan, labelled, plan.horizon, n_trees)
        return trained if earlier is None else with_deviations_of(earlier, trained, labelled, plan)

    encoder, target, panel = _encode(plan, labelled)
    # Checkpoints belong to the fit for new ids, which would refuse those of another.
    callbacks = [each for each in plan.tasks.training.callbacks if not writes_files(each)]
    tasks_plan = replace(
        plan.tasks,
        training=replace(plan.tasks.training, callbacks=callbacks),
        posterior=PosteriorPlan(kl_weight=np.inf),
    )
    fitted = _run_fit(plan, tasks_plan, panel, target, support_size)
    return TrainedOnTable(encoder, _adapting(plan, fitted))


def _encode(plan: TablePlan, labelled: LabelledTable) -> tuple[TableEncoder, Target, Panel]:
    """Learn the encoding and the kind of target from these rows, and return them as a panel."""
    y = labelled.y
    target = (
        _numeric_target(plan, y)
        if plan.classes is None
        else _class_target(plan, plan.classes, y.astype(int))
    )
    columns = _target_columns(plan, y, isinstance(target, Amounts))
    unit = whole_unit(plan.schema.order, labelled.table, plan.period)
    encoder = TableEncoder.learn(labelled.table, plan.schema, columns, unit)
    return encoder, target, labelled.panel(encoder, has_trained=True, seed=plan.seed)


def _target_columns(plan: TablePlan, y: np.ndarray, are_amounts: bool) -> np.ndarray:
    """Return the targets as the columns to which an encoder relates levels and words."""
    if plan.classes is not None:
        codes = np.unique(y)
        return y[:, None] == (codes[1:] if len(codes) == 2 else codes)
    if are_amounts and (y > 0).any():
        small_amount = float(f"{np.quantile(y[y > 0], 0.02):.1g}")
        y = np.log1p(np.maximum(y, 0) / small_amount)
    return np.clip(y, *np.quantile(y, [0.01, 0.99]))[:, None]


def _numeric_target(plan: TablePlan, y: np.ndarray) -> Numbers:
    """Decide whether a task estimator models numbers as amounts."""
    if y.min() < 0:
        return Numbers()
    if plan.target != "auto":
        return Numbers(floor=0.0) if plan.target == "number" else Amounts()
    # Amounts lie close to zero for their spread, and have a long tail above.
    is_amount = y.std() > 0.45 * y.mean() and np.mean((y - y.mean()) ** 3) > 0.5 * y.std() ** 3
    can_model_amounts = plan.tasks.learner.takes_empty_support
    return Amounts() if is_amount and can_model_amounts else Numbers(floor=0.0)


def _class_target(plan: TablePlan, classes: np.ndarray, codes: np.ndarray) -> Classes:
    """Return the classes that these rows have, with any weights that the user gave them."""
    labels = classes[np.unique(codes)]
    weight = plan.class_weight
    if weight is None:
        return Classes(labels)
    if isinstance(weight, dict):
        names = classes.tolist()
        unknown = [name for name in weight if name not in names]
        if unknown:
            raise ValueError(f"class_weight names {unknown}; the classes are {names}.")
        weight = {name: weight.get(name, 1.0) for name in labels.tolist()}
    weights = compute_class_weight(weight, classes=labels, y=classes[codes])
    if not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ValueError("class_weight must hold finite weights, none negative and not all zero.")
    return Classes(labels, weights)


def _train_forecaster(
    plan: TablePlan, labelled: LabelledTable, horizon: int | None = None, n_trees: int = 0
) -> TrainedOnTable:
    """Train a forecaster for these ids' later rows or, without a ``horizon``, for other ids."""
    order = plan.schema.order
    assert order is not None
    unit = whole_unit(order, labelled.table, plan.period)
    table, y = labelled.table.in_whole(unit), labelled.y
    # Lines are found from the targets on their scale, so this comes before the lines' own units.
    are_amounts = (
        plan.classes is None
        and Units.fit(labelled.panel(None, True, plan.seed), plan.target).are_amounts
    )
    columns = _target_columns(plan, y, are_amounts)
    line_columns, lines = find_lines(table, order.name, columns)
    encoder = TableEncoder.learn_for_forecasts(
        labelled.table, plan.schema, columns, unit, line_columns
    )
    job = ForecastJob(
        panel=lines.of_panel(labelled.panel(encoder, has_trained=True, seed=plan.seed)),
        calendar=Calendar.of(order, table, plan.period),
        horizon=horizon,
        time_column=next(iter(encoder.columns_of(order.name)), None),
        workdays_column=encoder.workdays_column(),
        n_trees=n_trees,
        training=plan.tasks.training,
        device=plan.tasks.device,
        rng=np.random.default_rng(plan.seed),
    )
    with torch_settings():
        forecaster, target = (
            _fit_numbers(plan, job)
            if plan.classes is None
            else _fit_classes(plan, job, plan.classes)
        )
    return TrainedOnTable(encoder, ForecastingPredictor(forecaster, target, plan.classes, lines))


def with_deviations_of(
    earlier: TrainedOnTable, trained: TrainedOnTable, labelled: LabelledTable, plan: TablePlan
) -> TrainedOnTable:
    """Scale a forecaster's deviations to those of the earlier one, on the latest rows.

    The record holds errors over the earlier deviations. The new ones have learned from those very
    errors, so intervals would count them twice.
    """
    predictor = trained.predictor
    if not isinstance(predictor, ForecastingPredictor):
        return trained
    if not isinstance(predictor.forecaster, NumberForecaster):
        return trained
    calendar = predictor.forecaster.reader.calendar
    ids = labelled.table.ids
    labelled = labelled.take(np.flatnonzero(ids.of_row % -(-len(ids.keys) // _IDS_FOR_SCALE) == 0))
    logs = []
    for each in (earlier, trained):
        panel = labelled.panel(each.encoder, True, plan.seed)
        predicted = each.predictor.predict(latest_rows(panel, calendar, plan.horizon)[1])
        logs.append(np.log(deviations_of(predicted)))
    scale = predictor.forecaster.deviation_scale * float(np.exp(np.median(logs[0] - logs[1])))
    forecaster = replace(predictor.forecaster, deviation_scale=scale)
    return replace(trained, predictor=replace(predictor, forecaster=forecaster))


def _fit_numbers(plan: TablePlan, job: ForecastJob) -> tuple[NumberForecaster, Target]:
    y = job.panel.rows.y
    units = Units.fit(job.panel, plan.target)
    kind = Amounts if units.are_amounts else Numbers
    target = kind(scale=Numbers.standardising(y).scale, floor=0.0 if y.min() >= 0 else None)
    return NumberForecaster.fit(job, units), target


def _fit_classes(
    plan: TablePlan, job: ForecastJob, classes: np.ndarray
) -> tuple[ClassForecaster, Target]:
    y = job.panel.rows.y
    target = _class_target(plan, classes, y.astype(int))
    assert target.labels is not None
    job = replace(job, panel=job.panel.with_targets(places_among(target.labels, y, classes)))
    return ClassForecaster.fit(job, len(target.labels)), target


def _run_fit(
    plan: TablePlan,
    tasks_plan: Plan,
    panel: Panel,
    target: Target,
    support_size: int,
    n_held_out: int = 0,
) -> Fitted:
    """Fit the task estimator on a panel. Its last ``n_held_out`` ids train only the posterior."""
    if isinstance(target, Amounts):
        panel = panel.with_targets(np.maximum(panel.rows.y, 0))
    is_held_out = np.arange(len(panel.keys)) >= len(panel.keys) - n_held_out
    tasks = training_tasks(
        panel, support_size, plan.least_support, is_held_out, plan.is_in_time, plan.classes
    )
    tasks_plan = replace(tasks_plan, target=target, label_space="shared", scheme=MarkedScheme())
    return run_fit(tasks_plan, tasks)


def _adapting(plan: TablePlan, fitted: Fitted) -> AdaptingPredictor:
    record = FitRecord(plan.recipe, without_rows(fitted))
    window = _WINDOW_IN_TIME if plan.is_in_time else MAX_ROWS_PER_ID
    return AdaptingPredictor(adopt_fit(unfitted_copy(plan.recipe), record), plan.classes, window)


def without_rows(fitted: Fitted) -> Fitted:
    """Drop a fit's evidence and fingerprints: nothing may stay where `forget` does not reach."""
    measured = Measured(_ASK_THE_TABLES_MODEL, fitted.measured.error_cap)
    return replace(fitted, measured=measured, seen=SeenData.nothing())
