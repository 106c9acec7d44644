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
from ..networks.runtime import autograd_enabled, torch_threads
from ..tasks.seen import SeenData
from ..tasks.targets import Amounts, Classes, Numbers, Target
from .cutting import training_tasks
from .forecasting.forecaster import Forecaster
from .forecasting.links import Identity, Link, Log, Logit
from .history import MAX_ROWS_PER_ID, Panel
from .labelled import LabelledTable
from .periods import Calendar
from .plan import TablePlan, writes_files
from .predictors import AdaptingPredictor, ForecastingPredictor, RowPredictor, places_among

_WINDOW_IN_TIME = 48  # Each row has a support of its own, so their cost must be bounded.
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
    encoder, target, panel = _encode(plan, training)
    if plan.forecasts:
        return TrainedOnTable(encoder, _train_forecaster(plan, training, encoder, panel, target))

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
    encoder, target, panel = _encode(plan, labelled)
    if plan.forecasts:
        n_trees = 0
        if earlier is not None and isinstance(earlier.predictor, ForecastingPredictor):
            n_trees = max(15, round(1.25 * earlier.predictor.forecaster.trees.count))
        predictor = _train_forecaster(plan, labelled, encoder, panel, target, plan.horizon, n_trees)
        return TrainedOnTable(encoder, predictor)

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
    target: Target
    # The encoder relates levels and words to these columns.
    if plan.classes is None:
        target = _numeric_target(plan, y)
        columns = Log.of(y).series(y) if isinstance(target, Amounts) else y[:, None]
        columns = np.clip(columns, *np.quantile(columns, [0.01, 0.99]))
    else:
        target = _class_target(plan, plan.classes, y.astype(int))
        codes = np.unique(y)
        columns = y[:, None] == (codes[1:] if len(codes) == 2 else codes)
    encoder = TableEncoder.learn(labelled.table, plan.schema, columns)
    return encoder, target, labelled.panel(encoder, has_trained=True, seed=plan.seed)


def _numeric_target(plan: TablePlan, y: np.ndarray) -> Numbers:
    """Decide whether numbers are modelled as amounts."""
    if y.min() < 0:
        return Numbers()
    if plan.target != "auto":
        return Numbers(floor=0.0) if plan.target == "number" else Amounts()
    # Amounts lie close to zero for their spread, and have a long tail above.
    is_amount = y.std() > 0.45 * y.mean() and np.mean((y - y.mean()) ** 3) > 0.5 * y.std() ** 3
    can_model_amounts = plan.forecasts or plan.tasks.learner.takes_empty_support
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
    plan: TablePlan,
    labelled: LabelledTable,
    encoder: TableEncoder,
    panel: Panel,
    target: Target,
    horizon: int | None = None,
    n_trees: int = 0,
) -> ForecastingPredictor:
    """Train a forecaster for these ids' later rows or, without a ``horizon``, for other ids."""
    y = panel.rows.y
    link: Link
    if isinstance(target, Classes):
        assert plan.classes is not None and target.labels is not None
        panel = panel.with_targets(places_among(target.labels, y, plan.classes))
        link = Logit.of(panel.rows.y, len(target.labels))
    else:
        target = target.learned_from(y)
        link = Log.of(y) if isinstance(target, Amounts) else Identity(target.centre, target.scale)

    assert plan.schema.order is not None
    calendar = Calendar.of(plan.schema.order, labelled.table, plan.period)
    time_column = next(iter(encoder.columns_of(plan.schema.order_column)), None)
    training, device = plan.tasks.training, plan.tasks.device
    with autograd_enabled(), torch_threads():
        forecaster = Forecaster.fit(
            panel, link, calendar, training, device, plan.seed, horizon, time_column, n_trees
        )
    return ForecastingPredictor(forecaster, target, plan.classes)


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
