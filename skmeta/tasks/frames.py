"""Tasks whose rows are raw frames, with text, dates and gaps. They are read as a table's are."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from ..data.containers import count_rows, is_table
from ..data.encoding import TableEncoder
from ..data.fields import Field
from ..data.ids import Ids
from ..data.labels import join_labels
from ..data.schema import RawTable, Schema, Table
from .packing import naming_task
from .targets import Numbers, Target
from .task import TableTask, Task, other_fields, peek
from .transforming import spans_of, stack_tasks, stackable_runs

_MOST_ENCODED_CLASSES = 20


@dataclass(frozen=True, eq=False)
class FrameEncoder:
    """A FrameEncoder turns frames into numbers, in a way that was learned from some tasks."""

    schema: Schema
    encoder: TableEncoder

    @classmethod
    def learn(
        cls, table: RawTable, y: np.ndarray, groups: np.ndarray, target: Target
    ) -> "FrameEncoder":
        """Learn from the rows of some tasks, given each row's target and its group's number."""
        fields = [Field.of(name, column) for name, column in table.columns.items()]
        schema = Schema(list(table.columns), table.has_names, [], None, fields)
        if isinstance(target, Numbers):
            targets = np.clip(y, *np.quantile(y, [0.01, 0.99]))[:, None]
        else:
            labels, counts = np.unique(y, return_counts=True)
            common = labels[np.argsort(-counts, kind="stable")[:_MOST_ENCODED_CLASSES]]
            targets = y[:, None] == (common[1:] if len(common) == 2 else common)
        return cls(schema, TableEncoder.learn(_read(schema, table, groups), schema, targets))

    def encode(self, X: Any, groups: np.ndarray | None = None) -> np.ndarray:
        """Return rows as numbers. Give each row's ``groups`` if the encoder learned from those."""
        if count_rows(X) == 0:
            return np.empty((0, self.encoder.width), np.float32)
        schema = self.schema
        table = RawTable.of(X).named_as(schema.columns, schema.has_names, "the model")
        ids = np.zeros(len(table), int) if groups is None else groups
        return self.encoder.encode(_read(schema, table, ids), has_trained=groups is not None)

    def encode_tasks(
        self, learned_from: Mapping[int, int], tasks: Sequence[Task], positions: Sequence[int]
    ) -> list[Task]:
        """Return tasks with encoded rows. ``positions`` are their places in the user's list.

        ``learned_from`` gives, by such a place, the group of each task that taught the encoder.
        """
        done: dict[int, Task] = {}
        for has_taught in (False, True):
            places = [i for i, at in enumerate(positions) if (at in learned_from) == has_taught]
            for run in stackable_runs([tasks[i] for i in places]):
                chosen = [places[i] for i in run]
                groups = [learned_from[positions[i]] for i in chosen] if has_taught else None
                with suppress(ValueError, TypeError):  # It is met again alone, where it is named.
                    encoded = self._encode_together([tasks[i] for i in chosen], groups)
                    done.update(zip(chosen, encoded, strict=True))
        for i, position in enumerate(positions):
            if i not in done:
                with naming_task(position):
                    done[i] = self._encode_alone(peek(tasks[i]), learned_from.get(position))
        return [done[i] for i in range(len(tasks))]

    def _encode_together(self, tasks: list[Task], groups: list[int] | None) -> list[Task]:
        rows, sizes = stack_tasks(tasks)
        table = self.encode(rows, None if groups is None else np.repeat(groups, sizes.sum(1)))
        return [
            TableTask.cut(table, start, middle, end, other_fields(task))
            for task, (start, middle, end) in zip(tasks, spans_of(sizes), strict=True)
        ]

    def _encode_alone(self, task: Task, group: int | None) -> Task:
        encoded: dict[str, Any] = {}
        for name in ("X_support", "X_query"):
            X = getattr(task, name)
            if X is not None:
                groups = None if group is None else np.full(count_rows(X), group)
                encoded[name] = self.encode(X, groups)
        return replace(task, **encoded)


def _read(schema: Schema, table: RawTable, groups: np.ndarray) -> Table:
    values = {field.name: field.read(table.columns[field.name]) for field in schema.fields}
    keys, codes = np.unique(groups, return_inverse=True)
    return Table(Ids.of(keys.tolist(), codes), values, np.zeros(len(table)), None)


def has_frames(task: Task) -> bool:
    """Return whether a task's rows come as a dataframe."""
    task = peek(task)
    return is_table(task.X_support) or is_table(task.X_query)


def is_plain(X: Any) -> bool:
    """Return whether a frame's columns are all numbers or flags, without gaps."""
    frame = nw.from_native(X, eager_only=True)
    if not all(dtype.is_numeric() or dtype == nw.Boolean for dtype in frame.schema.dtypes()):
        return False
    return not pd.isna(frame.to_numpy()).any()


def labelled_blocks(
    tasks: Mapping[int, Task], target: Target
) -> tuple[list[tuple[int, Any]], np.ndarray]:
    """Return the supports and queries that have rows, each after its position, and all targets."""
    blocks, targets = [], []
    for position, task in tasks.items():
        task = peek(task)
        for X, y in ((task.X_support, task.y_support), (task.X_query, task.y_query)):
            with naming_task(position):
                if X is not None and y is not None and count_rows(X):
                    targets.append(target.read(y, count_rows(X)))
                    blocks.append((position, X))
    return blocks, join_labels(targets) if targets else np.empty(0)


def joined(blocks: Sequence[tuple[int, Any]]) -> RawTable:
    """Return frames end to end, with their columns matched to those of the first."""
    tables: list[RawTable] = []
    for position, X in blocks:
        with naming_task(position):
            table = RawTable.of(X)
            first = tables[0] if tables else table
            tables.append(table.named_as(list(first.columns), first.has_names, "the first task"))
    columns = {}
    for name in tables[0].columns:
        parts = [table.columns[name] for table in tables]
        columns[name] = pd.concat(parts, ignore_index=True)
        if all(isinstance(part.dtype, pd.CategoricalDtype) for part in parts):
            columns[name] = columns[name].astype("category")  # Their categories may differ.
    return RawTable(columns, tables[0].has_names)
