"""One `fit` of a grouped estimator: the model for new ids, and then the one for the table's own."""

from dataclasses import replace

import numpy as np

from ..data.ids import Spellings
from ..data.schema import RawTable
from ..networks.runtime import SeedUse, derive_seed
from ..tasks.predictions import outcomes_of, ranks_within
from ..tasks.splitting import reserve_groups
from .backtest import backtest
from .certifying import certify_support_sizes
from .history import History, Panel
from .labelled import LabelledTable
from .model import TableModel
from .plan import TablePlan
from .predictors import IdModel, RowPredictor
from .support_certificates import IdOutcomes
from .training import TrainedOnTable, train_for_fitted_ids, train_for_new_ids

MOST_CERTIFIED = 500  # More would hardly tighten a bound, and are better spent on training.
_MOST_HELD_OUT_ROWS = 1500
# Unless all do, no held-out row may stand for more than one in so many of the ids.
_FEWEST_EFFECTIVE_ROWS = 50


def fit_table(
    plan: TablePlan, raw: RawTable, labelled: LabelledTable, fills_record: bool = True
) -> TableModel:
    """Train and certify a model for new ids, and then train one on all ids.

    Nothing flows from the second model to the first, so the certificates owe it nothing. Without
    ``fills_record``, the record of periods stays empty.
    """
    ids = labelled.table.ids
    spellings = Spellings(plan.exact_ids)
    spellings.resolve(ids)  # This refuses ids that look like one id, spelled in two ways.

    is_certified = certified_ids(plan.tasks.prior_size, len(ids.keys), plan.seed)[ids.of_row]
    weight_unit = float(labelled.weights[~is_certified].mean())
    labelled = replace(labelled, weights=labelled.weights / weight_unit)
    # Certified ids are read as new ones will be, and have no say in the zones.
    plan_for_new, as_new, schema_for_new = plan, labelled, None
    if (schema := plan.schema.with_zones_of(raw, labelled.positions[~is_certified])) != plan.schema:
        plan_for_new, schema_for_new = replace(plan, schema=schema), schema
        as_new = replace(labelled, table=schema.read(raw, False).take(labelled.positions))
    training = as_new.take(np.flatnonzero(~is_certified))
    certified = as_new.take(np.flatnonzero(is_certified)) if is_certified.any() else None
    support_size = _support_size(plan, np.bincount(training.table.ids.of_row))

    for_new = train_for_new_ids(plan_for_new, training, certified, support_size)
    certificates = certify_support_sizes(plan_for_new, for_new, training, certified, support_size)

    record = naive = held_out_rows = None
    if plan.is_in_time:
        record, naive, earlier = backtest(plan, labelled, support_size, fills_record)
        for_fitted = train_for_fitted_ids(plan, labelled, support_size, earlier)
        panel = labelled.panel(for_fitted.encoder, True, plan.seed)
    else:
        is_held_out = _rows_to_hold_out(plan, labelled)
        rest = labelled.take(np.flatnonzero(~is_held_out))
        for_fitted = train_for_fitted_ids(plan, rest, support_size)
        panel = labelled.panel(for_fitted.encoder, True, plan.seed, is_extra=is_held_out)
        if is_held_out.any():
            held_out_rows = _score_held_out_rows(for_fitted.predictor, panel)

    return TableModel(
        plan.schema,
        spellings,
        plan.classes,
        weight_unit,
        _id_model(plan, for_new, None),
        _id_model(plan, for_fitted, panel),
        certificates,
        held_out_rows,
        record,
        naive,
        schema_for_new_ids=schema_for_new,
    )


def certified_ids(prior_size: float | str, n_ids: int, seed: int) -> np.ndarray:
    """Return a mask of the sorted ids that are set aside to certify, blind to their rows."""
    if prior_size == 0:
        raise ValueError(
            "A table's encoding is learned from the ids that train: set prior_size > 0."
        )
    share = max(0.5, 1 - MOST_CERTIFIED / n_ids) if isinstance(prior_size, str) else prior_size
    rng = np.random.default_rng(derive_seed(seed, SeedUse.SPLIT))
    return ~reserve_groups(np.ones(n_ids, bool), 1.0 if n_ids == 1 else share, rng)


def _support_size(plan: TablePlan, sizes: np.ndarray) -> int:
    """Choose or check the main support size, given the rows of each id that trains."""
    size, least = plan.support_size, plan.least_support
    if isinstance(size, str):
        at_least = max(least, 1 if sizes.max() > 1 else 0)
        size = min(10, max(int(np.median(sizes)) // 2, at_least))
    if size < least:
        raise ValueError("support_size=0 needs base_learner='bayes'. Pass at least 1.")
    if sizes.max() <= size:
        remedy = "Lower support_size" if size > 1 else "Use base_learner='bayes'"
        raise ValueError(
            f"A support of {size} rows leaves none to predict: the {len(sizes)} ids that train "
            f"have at most {sizes.max()} labelled rows. {remedy}, and check that group names the "
            "right column."
        )
    return int(size)


def _rows_to_hold_out(plan: TablePlan, labelled: LabelledTable) -> np.ndarray:
    """Return a mask of about a tenth of the rows, to calibrate on and not to train.

    Each id is to count once, so all give equally many, or a random choice of them gives one each.
    """
    order, rng = labelled.order(plan.seed), np.random.default_rng(plan.seed)
    owners = labelled.table.ids.of_row[order]
    sizes = np.bincount(owners)
    budget = min(len(order) // 10, _MOST_HELD_OUT_ROWS)
    quotas = np.minimum(max(1, round(budget / len(sizes))), np.ceil(sizes / 4))
    quotas[rng.permutation(len(sizes))[budget:]] = 0
    is_held_out = np.empty(len(order), bool)
    is_held_out[order] = ranks_within(owners, rng.random(len(order))) < quotas[owners]

    most_rows_left = np.bincount(labelled.table.ids.of_row, ~is_held_out).max()
    if most_rows_left <= plan.least_support:
        return np.zeros(len(order), bool)
    if plan.classes is not None:  # A class's only rows must train.
        is_held_out &= np.isin(labelled.y, labelled.y[~is_held_out])
    return is_held_out


def _score_held_out_rows(predictor: RowPredictor, panel: Panel) -> IdOutcomes:
    """Predict each held-out row from its id's training rows. Each is a sample of its own."""
    held_out = panel.take(panel.rows.is_extra)
    training = panel.take(~panel.rows.is_extra)
    rows = training.as_history_of(held_out.owners, held_out.rows, np.full(len(held_out), np.inf))
    predicted = predictor.predict(rows).as_tasks(np.ones(len(held_out), int), held_out.rows.y)

    # An id's rows share one vote. With few ids, one that gave few rows gets less than a whole one.
    mean_weights = np.bincount(panel.owners, panel.rows.weights) / panel.sizes
    n_rows = held_out.sizes[held_out.owners]
    fewest = min(_FEWEST_EFFECTIVE_ROWS / np.count_nonzero(held_out.sizes), n_rows.max())
    votes = 1 / (np.maximum(n_rows, fewest) * mean_weights[held_out.owners])
    largest = np.maximum.reduceat(panel.rows.weights, np.cumsum(panel.sizes) - panel.sizes)
    weights = votes * held_out.rows.weights / np.max(votes * largest[held_out.owners])
    return IdOutcomes(
        outcomes_of(predicted),
        groups=np.arange(len(held_out)),
        is_whole=True,
        pooling_weights=None if np.ptp(weights) == 0 else weights,
        ids=[panel.keys[owner] for owner in held_out.owners],
    )


def _id_model(plan: TablePlan, trained: TrainedOnTable, panel: Panel | None) -> IdModel:
    """Give a predictor the rows of the ids that it trained on and will answer, if any."""
    history = History(trained.encoder.width, plan.is_in_time, plan.seed)
    if panel is not None:
        history = history.with_rows(panel)
    return IdModel(trained.encoder, trained.predictor, history, has_trained=panel is not None)
