"""The trial of a grouped model: on tasks of raw rows, or on rows as `predict` meets them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..bounds.evidence import Evidence
from ..data.containers import count_rows
from ..data.fingerprints import hash_name
from ..data.labels import join_labels, read_targets
from ..estimators.wrappers import Unwrapped
from ..evidence.claims import task_evidence, with_frozen_weights, with_proviso
from ..evidence.kept import Mapper
from ..grouped.answering import Adapting, Answers
from ..grouped.cutting import as_task, reading_of
from ..grouped.model import TableModel
from ..steps.transforming import stack_tasks
from ..tables.history import Panel, Rows
from ..tables.labelled import LabelledTable
from ..tasks.task import as_task as read_task
from ..tasks.task import holds_tasks
from .frozen import with_frozen_steps
from .stand_ins import stand_ins, with_pairs_split
from .trial import Trial

_NOTABLE_SHARE = 0.01


@dataclass(frozen=True, eq=False)
class TableTrial(Trial):
    found: Unwrapped
    # For each query row, task by task:
    answers: Answers
    y: np.ndarray
    counts: np.ndarray  # Of labelled rows.
    doubts: tuple[str, ...]
    has_fitted_ids: bool

    @classmethod
    def of_tasks(
        cls, found: Unwrapped, tasks: Any, support_size: Any, takes_known_groups: bool
    ) -> "TableTrial":
        """Each task is predicted from its own support alone."""
        grouped = found.estimator
        model = grouped._model
        if not holds_tasks(found.transform(tasks)):
            raise TypeError("Expected a list of tasks but got rows. Cut them with make_tasks.")
        tasks = [read_task(tasks[i], i) for i in range(len(tasks))]
        if any(task.y_query is None for task in tasks):
            split = with_pairs_split(tasks, stand_ins(tasks, support_size)[1])
            tasks = [split[i] for i in range(len(tasks))]
        raw, sizes = stack_tasks(tasks)
        sizes = np.reshape(sizes, (-1, 2))
        parts = [y for task in tasks for y in (task.y_support, task.y_query)]
        y = join_labels(
            [read_targets(part, size) for part, size in zip(parts, sizes.flat, strict=True)]
        )
        labelled = grouped._labelled(raw, y)
        if len(labelled.y) < count_rows(raw):
            raise ValueError("Some targets in the tasks are gaps. Drop those rows.")
        ids = labelled.table.ids
        is_known = model.is_known(ids)
        if is_known.any() and not takes_known_groups:
            raise ValueError(
                f"These tasks are not held out: {len(np.unique(ids.of_row[is_known]))} of their "
                f"ids were seen in fit, such as {ids.keys[ids.of_row[is_known][0]]!r}. Pass new "
                "ids, or use the fitted certificate. For later rows of known ids, use "
                "skmeta.Monitor."
            )
        task_of_row = np.repeat(np.arange(len(tasks)), sizes.sum(1))
        is_query = np.repeat(np.tile([False, True], len(tasks)), sizes.ravel())
        answers, counts = _from_supports(model, labelled, task_of_row, is_query)
        rows = labelled.rows(model.new.encoder, has_trained=False)
        pieces = [rows.take(part) for part in np.split(np.arange(len(y)), sizes.cumsum()[:-1])]
        encoded = []
        for number, task in enumerate(tasks):
            key = ids.keys[ids.of_row[task_of_row.searchsorted(number)]]
            marks = {"certifiable": task.certifiable, "shuffled": getattr(task, "shuffled", False)}
            group = key if task.group is None else task.group
            encoded.append(
                as_task(pieces[2 * number], pieces[2 * number + 1], model.classes, group, **marks)
            )
        return cls._of(found, encoded, answers, rows.take(is_query), counts, bool(is_known.any()))

    @classmethod
    def of_rows(cls, found: Unwrapped, labelled: LabelledTable) -> "TableTrial":
        """Each id's rows are one task, predicted from what the model knows of it now.

        They come in an order that is blind to the ids, which may be sorted by how hard they are.
        """
        model = found.estimator._model
        ids = labelled.table.ids
        turns = np.argsort(np.argsort([hash_name(key) for key in ids.keys]))
        labelled = labelled.take(np.argsort(turns[ids.of_row], kind="stable"))
        answers, counts = model.answer(labelled.table)
        rows = labelled.rows(model.new.encoder, has_trained=False)
        ends = np.cumsum(np.bincount(turns[ids.of_row])).tolist()
        tasks = []
        for place, start, end in zip(np.argsort(turns), [0, *ends], ends, strict=False):
            queries = rows.take(slice(start, end))
            tasks.append(as_task(rows.take(slice(0)), queries, model.classes, ids.keys[place]))
        trial = cls._of(found, tasks, answers, rows, counts, bool(model.is_known(ids).any()))
        return replace(trial, doubts=trial.doubts + _doubts_of_labelled(model, labelled, trial))

    @classmethod
    def _of(
        cls,
        found: Unwrapped,
        tasks: list[Any],
        answers: Answers,
        queries: Rows,
        counts: np.ndarray,
        has_fitted_ids: bool,
    ) -> "TableTrial":
        model = found.estimator._model
        reading = reading_of(tasks, model.new.encoder, model.classes is not None)
        summary = reading.summary
        doubts: tuple[str, ...] = ()
        if summary.distinctive and not has_fitted_ids:
            fitted = [queries.marks[:0], *map(Rows.outcomes, model.known.history.by_key.values())]
            if (
                share := np.isin(queries.outcomes(), np.concatenate(fitted)).mean()
            ) > _NOTABLE_SHARE:
                doubts = (
                    f"{share:.0%} of these rows were seen in fit, under other ids. "
                    "Use rows that fit never saw.",
                )
        target = "numbers" if model.classes is None else "classes"
        is_certifiable = summary.certifiable[summary.groups]
        cap = model.ladder.at(int(model.ladder.reached(counts.min()))).cap
        return cls(
            reading,
            is_certifiable,
            target,
            cap,
            found,
            answers,
            queries.y,
            counts,
            doubts,
            has_fitted_ids,
        )

    @property
    def model(self) -> TableModel:
        return self.found.estimator._model

    @property
    def task_of_row(self) -> np.ndarray:
        n_query = self.reading.summary.n_query
        return np.repeat(np.arange(len(n_query)), n_query)

    def labels(self) -> list[Any]:
        return [] if self.model.classes is None else self.model.classes.tolist()

    def mapper(self, positions: np.ndarray, needs_probabilities: bool = False) -> Mapper:
        rows = np.flatnonzero(np.isin(self.task_of_row, positions))
        sizes = self.reading.summary.n_query[positions]
        predictions = self.answers.take(rows).scored(sizes, self.y[rows], self.model.classes)

        def map_once(job: Callable[..., Any], *notes: np.ndarray) -> list[Any]:
            return [job(predictions, *notes)]

        return map_once

    def _stated(self, positions: np.ndarray, losses: np.ndarray) -> Evidence:
        model = self.model
        evidence = task_evidence(
            "held-out", self.reading.summary, positions, warnings=self.doubts, losses=losses
        )
        if model.schema.order is not None:
            remark = "That is a mean over all its later rows, on dates like these tasks' own."
            evidence = replace(evidence, remarks=(remark,))
        if model.has_forgotten:
            evidence = with_proviso(
                evidence, "the model, through an id that it has since forgotten,"
            )
        if isinstance(model.new.answerer, Adapting):
            evidence = with_frozen_weights(evidence, model.new.answerer.estimator._fitted.predictor)
        return with_frozen_steps(evidence, self.found.steps)


def _from_supports(
    model: TableModel, labelled: LabelledTable, task_of_row: np.ndarray, is_query: np.ndarray
) -> tuple[Answers, np.ndarray]:
    """For the queries: their answers, and their counts of labelled rows."""
    parts = []
    counts = np.zeros(len(is_query), np.int64)
    is_known = model.is_known(labelled.table.ids)
    for branch, mask in ((model.known, is_known), (model.new, ~is_known)):
        if not (mask & is_query).any():
            continue
        own = labelled.take(np.flatnonzero(mask))
        rows = own.rows(branch.encoder, branch.has_trained)
        # Tasks of one id keep its name, which orders the rows of one time as `update` would.
        _, firsts, owners = np.unique(task_of_row[mask], return_index=True, return_inverse=True)
        keys = [own.table.ids.keys[place] for place in own.table.ids.of_row[firsts]]
        asked = is_query[mask]
        supports = Panel.of(keys, owners[~asked], rows.take(~asked), branch.history.seed)
        queries = rows.take(asked)
        cutoffs = queries.times if branch.history.is_in_time else np.full(asked.sum(), np.inf)
        question = supports.ask_about(owners[asked], queries, cutoffs)
        places = np.flatnonzero(mask)[asked]
        parts.append((places, branch.answerer.answer(question)))
        counts[places] = question.counts
    return Answers.gather(parts), counts[is_query]


def _doubts_of_labelled(
    model: TableModel, labelled: LabelledTable, trial: TableTrial
) -> tuple[str, ...]:
    share = model.share_held(labelled)
    summary = trial.reading.summary
    is_unlikely = (
        summary.distinctive or summary.distinctive_targets or model.schema.order is not None
    )
    if share <= (2 * _NOTABLE_SHARE if is_unlikely else 0.999):
        return ()
    return (
        f"{share:.0%} of the scored rows are copies of a labelled row of their own id, so their "
        "loss is too low. Give rows to the monitor before you give them to the model.",
    )
