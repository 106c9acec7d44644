"""One `fit` of a grouped estimator: the model for new ids, and then the one for the table's own."""

from dataclasses import replace

import numpy as np

from ..data.ids import Spellings
from ..networks.runtime import SeedUse, derive_seed
from ..tables.history import History, Panel
from ..tables.labelled import LabelledTable
from ..tasks.splitting import reserve_groups
from .backtest import backtest
from .certifying import measure_further_rows, measure_ladder
from .model import LATER, Branch, TableModel
from .training import TablePlan, Trained, train_for_known_ids, train_for_new_ids

MOST_CERTIFIED = 500  # More would hardly tighten a bound, and are better spent on training.
_MOST_HELD_ROWS = 1500


def fit_table(plan: TablePlan, labelled: LabelledTable) -> TableModel:
    """Nothing flows from the second model to the first, so the certificates owe it nothing."""
    ids = labelled.table.ids
    spellings = Spellings(plan.exact_ids)
    spellings.add(spellings.resolve(ids).keys)
    is_certified = certified_ids(plan.tasks.prior_size, len(ids.keys), plan.seed)[ids.of_row]
    weight_unit = float(labelled.weights[~is_certified].mean())
    labelled = replace(labelled, weights=labelled.weights / weight_unit)

    training = labelled.take(np.flatnonzero(~is_certified))
    certified = labelled.take(np.flatnonzero(is_certified)) if is_certified.any() else None
    support_size = _support_size(plan, np.bincount(training.table.ids.of_row))
    for_new = train_for_new_ids(plan, training, certified, support_size)
    ladder = measure_ladder(plan, for_new, training, certified, support_size)

    record = naive = further = None
    if plan.schema.order is not None:
        record, naive, earlier = backtest(plan, labelled, support_size)
        for_known = train_for_known_ids(plan, labelled, support_size, earlier)
        panel = labelled.panel(for_known.encoder, True, plan.seed)
    else:
        labelled = _with_held_rows(labelled, plan)
        is_held = labelled.table.times == LATER
        for_known = train_for_known_ids(plan, labelled.take(np.flatnonzero(~is_held)), support_size)
        panel = labelled.panel(for_known.encoder, True, plan.seed)
        is_held = panel.rows.times == LATER
        if is_held.any():
            parts = panel.take(~is_held), panel.take(is_held)
            further = measure_further_rows(for_known.answerer, *parts, plan.classes)
    new = Branch(for_new.encoder, for_new.answerer, _history(plan, for_new, None), False)
    known = Branch(for_known.encoder, for_known.answerer, _history(plan, for_known, panel), True)
    evidence = {"ladder": ladder, "further": further, "record": record, "naive": naive}
    return TableModel(plan.schema, spellings, plan.classes, weight_unit, new, known, **evidence)  # type: ignore[arg-type]


def certified_ids(prior_size: float | str, n_ids: int, seed: int) -> np.ndarray:
    """A mask over the sorted ids, which is blind to their rows."""
    if prior_size == 0:
        raise ValueError(
            "A table's encoding is learned from the ids that train: set prior_size > 0."
        )
    share = max(0.5, 1 - MOST_CERTIFIED / n_ids) if isinstance(prior_size, str) else prior_size
    rng = np.random.default_rng(derive_seed(seed, SeedUse.SPLIT))
    return ~reserve_groups(np.ones(n_ids, bool), 1.0 if n_ids == 1 else share, rng)


def _support_size(plan: TablePlan, sizes: np.ndarray) -> int:
    """From the rows of each id that trains."""
    size, least = plan.support_size, plan.least_support
    if isinstance(size, str):
        size = min(10, max(int(np.median(sizes)) // 2, least, int(sizes.max() > 1)))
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


def _with_held_rows(labelled: LabelledTable, plan: TablePlan) -> LabelledTable:
    """Up to a tenth of the rows, at random, are marked to calibrate and not to train."""
    order = labelled.order(plan.seed)
    share = min(0.1, _MOST_HELD_ROWS / len(order))
    is_held = np.empty(len(order), bool)
    is_held[order] = np.random.default_rng(plan.seed).random(len(order)) < share
    kept = np.bincount(labelled.table.ids.of_row, ~is_held)
    loses_class = plan.classes is not None and len(np.unique(labelled.y[~is_held])) < len(
        plan.classes
    )
    if loses_class:  # A class's only rows must train.
        is_held &= np.isin(labelled.y, labelled.y[~is_held])
    is_held &= kept.max() > plan.least_support
    return labelled.with_times(LATER * is_held)


def _history(plan: TablePlan, trained: Trained, panel: Panel | None) -> History:
    empty = History(trained.encoder.width, plan.schema.order is not None, plan.seed)
    return empty if panel is None else empty.with_rows(panel)
