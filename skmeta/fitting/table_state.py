"""What a grouped model holds besides its task estimator, and the tasks that it makes of tables."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..data.frames import is_table
from ..data.ids import id_fingerprint
from ..data.rows import take_rows
from ..steps.transforming import stack_tasks
from ..tables.encoding import TableEncoder
from ..tables.id_memory import IdMemory, Labelled
from ..tables.layout import TableLayout
from ..tasks.table_tasks import TableTask, is_pair, other_fields
from ..tasks.task import Task, TracedTask, as_sequence, as_task, holds_tasks
from .tables import LabelledTable


@dataclass(frozen=True, eq=False)
class TableState:
    layout: TableLayout
    encoder: TableEncoder
    memory: IdMemory
    seed: int

    def to_document(self) -> dict[str, Any]:
        return {
            "layout": asdict(self.layout),
            "encoder": self.encoder.to_document(),
            "memory": self.memory.to_document(),
            "seed": self.seed,
        }

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "TableState":
        return cls(
            TableLayout(**document["layout"]),
            TableEncoder.from_document(document["encoder"]),
            IdMemory.from_document(document["memory"]),
            document["seed"],
        )

    def remember(self, labelled: LabelledTable, rows: np.ndarray, classes: Any) -> None:
        """``rows`` are the labelled ones, encoded. ``classes`` is None for numbers."""
        y = labelled.y if classes is None else _class_codes(labelled.y, classes)
        times = np.zeros(len(y)) if labelled.times is None else labelled.times
        new = Labelled(rows, y.astype(np.float64), times)
        self.memory.add(labelled.ids.keys, labelled.ids.of_row, new)

    def cut_tasks(self, X: Any, labelled: LabelledTable, support_size: int) -> list[Task]:
        """Tasks of the raw rows of ``X``, of which ``labelled`` was read."""
        order = labelled.support_order(self.encoder.encode(labelled.table), self.seed)
        source = take_rows(X if is_table(X) else np.asarray(X, object), labelled.positions[order])
        targets = labelled.y[order]
        sizes = np.bincount(labelled.ids.of_row)
        ends = np.cumsum(sizes)
        tasks = []
        for group in np.flatnonzero(sizes > support_size):
            start = ends[group] - sizes[group]
            middle = start + support_size
            fields = {
                "y_support": targets[start:middle],
                "y_query": targets[middle : ends[group]],
                "group": labelled.ids.keys[group],
                "shuffled": labelled.times is None,
            }
            tasks.append(TableTask.cut(source, start, middle, ends[group], fields))
        if not tasks:
            raise ValueError(
                f"No id has more than {support_size} labelled rows. Lower support_size."
            )
        return tasks

    def encode_tasks(self, raw_tasks: Any) -> list[Task]:
        """From the tasks of `cut_tasks` to those of the task estimator."""
        if not holds_tasks(raw_tasks):
            raise TypeError("Expected a list of tasks but got rows. Cut them with make_tasks.")
        raw_tasks = as_sequence(raw_tasks)
        tasks = [as_task(raw_tasks[i], i) for i in range(len(raw_tasks))]
        raw_rows, sizes = stack_tasks(tasks)
        rows = self.encoder.encode(self.layout.read(raw_rows, "the model"))
        parts = np.split(rows, np.cumsum(sizes)[:-1])
        return [
            TracedTask(support, X_query=None if is_pair(task) else queries, **other_fields(task))
            for task, support, queries in zip(tasks, parts[::2], parts[1::2], strict=True)
        ]

    def tasks_as_predicted(self, labelled: LabelledTable, classes: Any) -> list[Task]:
        """Each id's encoded rows as queries, beside what the model knows of it now.

        They come in an order that is blind to the ids, which may be sorted by how hard they are.
        """
        rows = self.encoder.encode(labelled.table)
        ids = labelled.ids
        ends = np.cumsum(np.bincount(ids.of_row))[:-1]
        nothing = Labelled(rows[:0], np.zeros(0), np.zeros(0))
        tasks = []
        for key, own in zip(ids.keys, np.split(np.argsort(ids.of_row), ends), strict=True):
            known = self.memory.by_key.get(key, nothing)
            targets = known.y if classes is None else classes[known.y.astype(int)]
            tasks.append(Task(known.rows, targets, rows[own], labelled.y[own], group=key))
        return sorted(tasks, key=lambda task: id_fingerprint(task.group))


def _class_codes(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    places = {name: place for place, name in enumerate(classes.tolist())}
    distinct, codes = np.unique(y, return_inverse=True)
    if unknown := [name for name in distinct.tolist() if name not in places]:
        raise ValueError(
            f"The labels {unknown[:10]} are not among the classes {classes[:10].tolist()}. Spell "
            "them as at fit; for a new class, fit again."
        )
    return np.array([places[name] for name in distinct.tolist()])[codes]
