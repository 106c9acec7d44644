"""A fit on a flat table: divide its groups, encode it, and hand its tasks to the pipeline."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from ..data.ids import id_fingerprint
from ..data.labels import warn_of_spellings
from ..networks.runtime import Stream, derive_seed
from ..tables.columns import RawTable
from ..tables.encoding import TableEncoder
from ..tables.grouped_rows import GroupedRows, in_support_order
from ..tables.layout import Ids, TableLayout
from ..tasks.splitting import reserve_groups
from ..tasks.targets import Classes, Numbers, Target
from . import auto, pipeline
from .fitted import Fitted
from .plan import Plan
from .table_scheme import TableScheme

MAX_CLASSES = 200


@dataclass(frozen=True, eq=False)
class LabelledTable:
    """The rows that have a target."""

    positions: np.ndarray  # In the user's table.
    table: RawTable
    ids: Ids
    y: np.ndarray
    times: np.ndarray | None

    @classmethod
    def of(
        cls, table: RawTable, layout: TableLayout, rows: np.ndarray, y: np.ndarray
    ) -> "LabelledTable":
        return cls(
            rows, table.take(rows), layout.ids(table).take(rows), y, layout.times(table, rows)
        )

    def take(self, values: Any) -> Any:
        """Of values for each row of the user's table, those for these rows."""
        return None if values is None else np.asarray(values)[self.positions]

    def support_order(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """``rows`` are these, encoded."""
        return in_support_order(self.ids.keys, self.ids.of_row, rows, self.y, self.times, seed)


@dataclass(frozen=True, eq=False)
class TableFit:
    fitted: Fitted
    encoder: TableEncoder
    rows: np.ndarray  # Encoded, in the table's order.
    support_size: int


def fit_table(
    plan: Plan,
    labelled: LabelledTable,
    layout: TableLayout,
    support_size: int | str,
    class_weight: Any,
) -> TableFit:
    """The plan's ``random_state`` must be an integer."""
    sizes = np.bincount(labelled.ids.of_row)
    is_held = _hold_groups(plan, len(sizes))
    least_support = 0 if plan.learner.takes_empty_support else 1
    main_size = auto.support_size(support_size, sizes[~is_held], least_support)
    _check_sizes(main_size, least_support, sizes[~is_held])
    prior_rows = np.flatnonzero(~is_held[labelled.ids.of_row])
    target = _learn_target(plan.target, labelled.y, prior_rows, class_weight)
    encoder, rows = _encode(labelled, layout, prior_rows, target)
    order = labelled.support_order(rows, plan.random_state)
    is_in_time = labelled.times is not None
    table = GroupedRows(rows[order], labelled.y[order], labelled.ids.keys, sizes, is_in_time)
    tasks, group_of_task = table.training_tasks(main_size, least_support, is_held)
    ladder = auto.support_ladder(main_size, sizes[~is_held])
    scheme = TableScheme(
        table, is_held, group_of_task, main_size, ladder, _noun(layout), encoder.derived_columns()
    )
    fitted = pipeline.fit(replace(plan, target=target, label_space="shared", scheme=scheme), tasks)
    # An id too small to make a task has still been seen by the encoder.
    names = np.array([id_fingerprint(key) for key in table.keys], np.uint64)
    fitted = replace(fitted, seen=replace(fitted.seen, group_names=names))
    return TableFit(fitted, encoder, rows, main_size)


def _hold_groups(plan: Plan, n_groups: int) -> np.ndarray:
    if plan.prior_size == 0:
        raise ValueError("A table's encoding is learned from the prior's ids: set prior_size > 0.")
    share = 1.0 if n_groups == 1 else auto.prior_size_of_table(plan.prior_size)
    rng = np.random.default_rng(derive_seed(plan.random_state, Stream.SPLIT))
    return ~reserve_groups(np.ones(n_groups, bool), share, rng)


def _check_sizes(support_size: int, least_support: int, prior_sizes: np.ndarray) -> None:
    if support_size < least_support:
        raise ValueError("support_size=0 needs base_learner='bayes'. Pass at least 1.")
    if prior_sizes.max() <= support_size:
        remedy = "Lower support_size" if support_size > 1 else "Use base_learner='bayes'"
        raise ValueError(
            f"A support of {support_size} rows leaves none to predict: the {len(prior_sizes)} ids "
            f"that train have at most {prior_sizes.max()} labelled rows. {remedy}, and check that "
            "group names the right column."
        )


def _learn_target(
    target: Target, y: np.ndarray, prior_rows: np.ndarray, class_weight: Any
) -> Target:
    if isinstance(target, Numbers):
        return target
    classes = np.unique(y)
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes):,} classes; the limit is {MAX_CLASSES}. For numbers use "
            "GroupedRegressor; if each id has classes of its own, use PACBUSMetaClassifier."
        )
    labels = np.unique(y[prior_rows])
    warn_of_spellings(classes)
    if len(labels) < len(classes):
        warnings.warn(
            f"The classes {np.setdiff1d(classes, labels)[:10].tolist()} occur only among the ids "
            "that were set aside to certify, and will never be predicted. Merge rare classes.",
            stacklevel=4,
        )
    if class_weight is None:
        return Classes(labels)
    if isinstance(class_weight, dict):
        if unknown := [name for name in class_weight if name not in classes.tolist()]:
            raise ValueError(f"class_weight names {unknown}; the classes are {classes.tolist()}.")
        class_weight = {name: class_weight.get(name, 1.0) for name in labels.tolist()}
    weights = compute_class_weight(class_weight, classes=labels, y=y[prior_rows])
    if not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ValueError("class_weight must hold finite weights, none negative and not all zero.")
    return Classes(labels, weights)


def _encode(
    labelled: LabelledTable, layout: TableLayout, prior_rows: np.ndarray, target: Target
) -> tuple[TableEncoder, np.ndarray]:
    prior_table = labelled.table.take(prior_rows)
    groups = labelled.ids.of_row[prior_rows]
    targets = labelled.y[prior_rows, None]
    if isinstance(target, Classes):
        assert target.labels is not None
        targets = targets == (target.labels[1:] if len(target.labels) == 2 else target.labels)
    else:
        targets = np.clip(targets, *np.quantile(targets, [0.01, 0.99]))
    encoder = TableEncoder.learn(layout.features(prior_table), targets, groups)
    rows = encoder.encode(labelled.table)
    rows[prior_rows] = encoder.cross_fitted(rows[prior_rows], prior_table, targets, groups)
    return encoder, rows


def _noun(layout: TableLayout) -> str:
    return " and ".join(layout.id_columns) if layout.has_names else "id"
