"""Scoring a grouped model: on tasks of raw rows, or on rows as `predict` meets them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.containers import count_rows
from ..data.fingerprints import hash_names
from ..data.ids import Ids
from ..data.labels import join_labels, read_targets
from ..estimators.wrappers import Unwrapped, behind
from ..evidence.claims import tasks_as_samples
from ..evidence.designs import HeldOut
from ..evidence.evidence import CertifiedSamples
from ..evidence.scoring import AlreadyPredicted, PredictionSource, Scores
from ..losses.base import Loss
from ..tables.base import table_model_of
from ..tables.cutting import checked_tasks, encoded_task
from ..tables.history import HistoryRows, Panel
from ..tables.labelled import LabelledTable
from ..tables.model import TableModel
from ..tables.predictors import frozen_part_of
from ..tasks.predictions import Predicted, outcomes_of
from ..tasks.summary import TaskSummary
from ..tasks.task import Task, as_task, holds_tasks
from ..tasks.transforming import stack_tasks
from .model_on_tasks import ModelOnTasks
from .stand_ins import with_pairs_split

_NOTABLE_SHARE = 0.01


@dataclass(frozen=True, eq=False, kw_only=True)
class TableOnTasks(ModelOnTasks):
    """A grouped model, whose predictions for all queries are made at once."""

    parts: Unwrapped
    # For each query row, task by task:
    predicted: Predicted
    y: np.ndarray
    counts: np.ndarray  # Of its labelled rows.
    weights: np.ndarray
    # For all:
    doubts: tuple[str, ...]
    has_fitted_ids: bool

    @classmethod
    def of_tasks(
        cls, parts: Unwrapped, tasks: Any, support_size: Any, takes_known_groups: bool
    ) -> "TableOnTasks":
        """Predict each task from its own support alone."""
        model = table_model_of(parts.estimator)
        tasks = _with_queries(parts, tasks, support_size)
        labelled, sizes = _read_as_one_table(model, tasks)
        ids = labelled.table.ids
        if not takes_known_groups:
            _check_ids_are_new(model, ids)

        task_of_row = np.repeat(np.arange(len(tasks)), sizes.sum(1))
        is_query = np.repeat(np.tile([False, True], len(tasks)), sizes.ravel())
        predicted, counts = _predict_from_supports(model, labelled, task_of_row, is_query)

        rows = labelled.rows(model.for_new_ids.encoder, has_trained=False)
        encoded = []
        start = 0
        for task, (n_support, n_queries) in zip(tasks, sizes.tolist(), strict=True):
            middle, end = start + n_support, start + n_support + n_queries
            encoded.append(
                encoded_task(
                    rows.take(slice(start, middle)),
                    rows.take(slice(middle, end)),
                    model.classes,
                    group=ids.keys[ids.of_row[start]] if task.group is None else task.group,
                    certifiable=task.certifiable,
                    shuffled=getattr(task, "shuffled", False),
                )
            )
            start = end
        return cls._of(parts, encoded, predicted, rows.take(is_query), counts, ids)

    @classmethod
    def of_rows(cls, parts: Unwrapped, labelled: LabelledTable) -> "TableOnTasks":
        """Make one task of each id's rows, predicted from what the model knows of that id now."""
        model = table_model_of(parts.estimator)
        ids = labelled.table.ids
        # The ids may be sorted by how hard they are, so they come in the order of their hashes.
        id_of_task = np.argsort(hash_names(ids.keys))
        task_of_row = np.argsort(id_of_task)[ids.of_row]
        labelled = labelled.take(np.argsort(task_of_row, kind="stable"))
        predicted, counts = model.predict(labelled.table)

        rows = labelled.rows(model.for_new_ids.encoder, has_trained=False)
        no_support = rows.take(slice(0))
        ends = np.cumsum(np.bincount(task_of_row)).tolist()
        tasks = [
            encoded_task(no_support, rows.take(slice(start, end)), model.classes, ids.keys[place])
            for place, start, end in zip(id_of_task, [0, *ends], ends, strict=False)
        ]
        scorable = cls._of(parts, tasks, predicted, rows, counts, ids)
        doubts = _doubts_of_labelled_rows(model, labelled, scorable.summary)
        return replace(scorable, doubts=scorable.doubts + doubts)

    @classmethod
    def _of(
        cls,
        parts: Unwrapped,
        encoded: list[Task],
        predicted: Predicted,
        queries: HistoryRows,
        counts: np.ndarray,
        ids: Ids,
    ) -> "TableOnTasks":
        model = table_model_of(parts.estimator)
        checked = checked_tasks(encoded, model.for_new_ids.encoder, model.classes is not None)
        summary = checked.summary
        has_fitted_ids = bool(model.is_fitted_id(ids).any())
        could_be_renamed = summary.distinctive and not has_fitted_ids
        least_size = int(model.certificates.size_reached(counts.min()))
        return cls(
            checked=checked,
            is_certifiable=summary.certifiable[summary.groups],
            target="numbers" if model.classes is None else "classes",
            cap=model.certificates.at(least_size).cap,
            parts=parts,
            predicted=predicted,
            y=queries.y,
            counts=counts,
            weights=queries.weights,
            doubts=_doubts_of_renamed_rows(model, queries) if could_be_renamed else (),
            has_fitted_ids=has_fitted_ids,
        )

    @property
    def model(self) -> TableModel:
        """The model inside the grouped estimator."""
        return table_model_of(self.parts.estimator)

    @property
    def task_of_row(self) -> np.ndarray:
        """The position of each query's task."""
        return np.repeat(self.all_positions(), self.summary.n_query)

    @property
    def total_weights(self) -> np.ndarray:
        """The total weight of each task's queries."""
        return np.bincount(self.task_of_row, self.weights)

    @property
    def is_weighted(self) -> bool:
        """Whether some rows count more than others."""
        return bool(np.ptp(self.weights) > 0)

    def labels(self) -> list[Any]:
        return [] if self.model.classes is None else self.model.classes.tolist()

    def predictions(self, positions: np.ndarray, needs_probabilities: bool) -> PredictionSource:
        rows = np.flatnonzero(np.isin(self.task_of_row, positions))
        sizes = self.summary.n_query[positions]
        predicted = self.predicted.take(rows).as_tasks(sizes, self.y[rows])
        if not self.is_weighted:
            return AlreadyPredicted(predicted)
        shares = self.weights / self.total_weights[self.task_of_row]
        return AlreadyPredicted(replace(outcomes_of(predicted), weights=shares[rows]))

    def score(self, loss: Loss, positions: np.ndarray) -> Scores:
        scores = super().score(loss, positions)
        counts = scores.kept.row_counts
        if not self.is_weighted or counts is None or len(counts) < len(positions):
            return scores
        return replace(scores, kept=replace(scores.kept, row_counts=self.total_weights[positions]))

    def samples(self, positions: np.ndarray, scores: Scores) -> CertifiedSamples:
        model = self.model
        samples = tasks_as_samples(self.summary, positions, HeldOut(), self.doubts)
        if model.schema.order is not None:
            samples = samples.with_claim(caveats=("later rows",))
        if self.is_weighted:
            samples = replace(samples, claim=samples.claim.with_caveat("weighted rows"))
        if model.has_forgotten:
            samples = samples.with_proviso("the model, through an id that it has since forgotten,")
        samples = samples.with_proviso(frozen_part_of(model.for_new_ids.predictor))
        return behind(self.parts.steps, samples)


def check_takes_tasks(parts: Unwrapped) -> None:
    """Raise if a grouped model has steps in front of it, which take only rows."""
    if parts.steps:
        raise ValueError(
            "Tasks cannot pass through the steps in front of a grouped model. Pass that model "
            "alone, with pipeline[-1].make_tasks(pipeline[:-1].transform(X), y)."
        )


def _with_queries(parts: Unwrapped, tasks: Any, support_size: Any) -> list[Task]:
    """Return the tasks as a list, with any pairs split."""
    if not holds_tasks(tasks):
        raise TypeError("Expected a list of tasks but got rows. Cut them with make_tasks.")
    check_takes_tasks(parts)
    tasks = [as_task(tasks[position], position) for position in range(len(tasks))]
    if all(task.y_query is not None for task in tasks):
        return tasks
    split = with_pairs_split(tasks, support_size)
    return [split[position] for position in range(len(tasks))]


def _read_as_one_table(model: TableModel, tasks: list[Task]) -> tuple[LabelledTable, np.ndarray]:
    """Read each task's support and then its queries. Also return their sizes, as (tasks, 2)."""
    X, sizes = stack_tasks(tasks)
    targets = []
    for task, (n_support, n_queries) in zip(tasks, sizes.tolist(), strict=True):
        targets += [read_targets(task.y_support, n_support), read_targets(task.y_query, n_queries)]
    labelled = model.read_labelled(X, join_labels(targets))
    if len(labelled.y) < count_rows(X):
        raise ValueError("Some targets in the tasks are gaps. Drop those rows.")
    return labelled, sizes


def _check_ids_are_new(model: TableModel, ids: Ids) -> None:
    fitted = ids.of_row[model.is_fitted_id(ids)]
    if len(fitted):
        raise ValueError(
            f"These tasks are not held out: {len(np.unique(fitted))} of their ids were seen in "
            f"fit, such as {ids.keys[fitted[0]]!r}. Pass new ids, or use the fitted certificate. "
            "For later rows of known ids, use skmeta.Monitor."
        )


def _predict_from_supports(
    model: TableModel, labelled: LabelledTable, task_of_row: np.ndarray, is_query: np.ndarray
) -> tuple[Predicted, np.ndarray]:
    """Predict the queries. Also return how many labelled rows each of them had."""
    parts = []
    counts = np.zeros(len(is_query), np.int64)
    for id_model, positions in model.by_model(labelled.table.ids):
        is_asked = is_query[positions]
        if not is_asked.any():
            continue
        part = labelled.take(positions)
        rows = part.rows(id_model.encoder, id_model.has_trained)
        # Tasks of one id keep its name, which orders the rows of one time as `update` would.
        _, firsts, tasks = np.unique(task_of_row[positions], return_index=True, return_inverse=True)
        keys = [part.table.ids.keys[place] for place in part.table.ids.of_row[firsts]]
        supports = Panel.of(keys, tasks[~is_asked], rows.take(~is_asked), id_model.history.seed)

        queries = rows.take(is_asked)
        cutoffs = queries.times if id_model.history.is_in_time else np.full(is_asked.sum(), np.inf)
        asked = supports.as_history_of(tasks[is_asked], queries, cutoffs)
        parts.append((positions[is_asked], id_model.predictor.predict(asked)))
        counts[positions[is_asked]] = asked.counts
    return Predicted.gather(parts), counts[is_query]


def _doubts_of_renamed_rows(model: TableModel, queries: HistoryRows) -> tuple[str, ...]:
    """Warn if rows of new ids are rows of the fitted table."""
    fitted = [rows.labelled_hashes() for rows in model.for_fitted_ids.history.by_key.values()]
    share = np.isin(queries.labelled_hashes(), np.concatenate(fitted)).mean() if fitted else 0.0
    if share <= _NOTABLE_SHARE:
        return ()
    return (
        f"{share:.0%} of these rows were seen in fit, under other ids. Use rows that fit "
        "never saw.",
    )


def _doubts_of_labelled_rows(
    model: TableModel, labelled: LabelledTable, summary: TaskSummary
) -> tuple[str, ...]:
    """Warn if the model already holds the rows that it is scored on."""
    share = model.share_already_held(labelled)
    is_distinctive = summary.distinctive or summary.distinctive_targets
    is_unlikely_by_chance = is_distinctive or model.schema.order is not None
    if share <= (2 * _NOTABLE_SHARE if is_unlikely_by_chance else 0.999):
        return ()
    return (
        f"{share:.0%} of the scored rows are copies of a labelled row of their own id, so their "
        "loss is too low. Give rows to the monitor before you give them to the model.",
    )
