"""The two ways in which a row is answered from its id's labelled rows."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..adaptation.one_task import predict_rows
from ..data.fingerprints import hash_rows, mix
from ..forecasting.forecaster import Forecaster
from ..networks.runtime import torch_threads
from ..tables.history import Question
from ..tasks.packed import PackedTasks
from ..tasks.predictions import (
    ClassPredictions,
    NumberPredictions,
    Predictions,
    TaskPredictions,
    over_classes,
)
from ..tasks.targets import Amounts, Classes, Target

_ENTRIES_PER_PACK = 2**20
_LONG_SUPPORT = 512
_MOST_REMEMBERED = 256


class Answers(NamedTuple):
    values: np.ndarray  # (rows, 1) numbers, or (rows, classes) probabilities of all classes.
    deviations: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Answers":
        return Answers(
            self.values[rows], None if self.deviations is None else self.deviations[rows]
        )

    @classmethod
    def gather(cls, parts: list[tuple[np.ndarray, "Answers"]]) -> "Answers":
        """From parts, each with the positions of its rows."""
        positions, answers = zip(*parts, strict=True)
        values, deviations = zip(*answers, strict=True)
        joined = None if deviations[0] is None else np.concatenate(deviations)
        return cls(np.concatenate(values), joined).take(np.argsort(np.concatenate(positions)))

    def for_rules(self, classes: np.ndarray | None) -> TaskPredictions:
        if classes is None:
            return TaskPredictions(self.values[:, 0], None, deviations=self.deviations)
        return TaskPredictions(classes[self.values.argmax(1)], None, classes, self.values)

    def scored(self, sizes: np.ndarray, y: np.ndarray, classes: np.ndarray | None) -> Predictions:
        """As tasks of these sizes. ``y`` holds numbers, or places among the classes."""
        if classes is None:
            return NumberPredictions(sizes, self.values[:, 0], y, self.deviations)
        labels = classes
        if (y < 0).any():  # A class that fit never saw is always missed.
            labels, y = (
                np.array([*classes.tolist(), None], object),
                np.where(y < 0, len(classes), y),
            )
        return ClassPredictions(sizes, self.values, y.astype(int), [labels] * len(sizes), classes)

    def errors(self, y: np.ndarray, are_classes: bool) -> np.ndarray:
        """Their sizes, or 1 for a wrong class."""
        if are_classes:
            return (self.values.argmax(1) != y).astype(np.float64)
        return np.abs(self.values[:, 0] - y)


class Answerer(Protocol):
    @property
    def window(self) -> int:
        """The most labelled rows that an answer uses: the latest."""

    @property
    def target(self) -> Target: ...

    def answer(self, question: Question) -> Answers: ...

    def forget(self) -> None:
        """Drop whatever was remembered of labelled rows."""


@dataclass(frozen=True, eq=False)
class Forecasting:
    forecaster: Forecaster
    target: Target
    classes: np.ndarray | None  # All of the table's. The target has those that it trained on.

    @property
    def window(self) -> int:
        return self.forecaster.reader.window

    def answer(self, question: Question) -> Answers:
        target = self.target
        if not isinstance(target, Classes):
            with torch_threads():
                means, scales = self.forecaster.predict(question)
            return Answers(
                means if target.floor is None else np.maximum(means, target.floor), scales
            )
        assert target.labels is not None and self.classes is not None
        past = question.past._replace(y=own_codes(question.past.y, self.classes, target.labels))
        with torch_threads():
            probabilities = self.forecaster.predict(replace(question, past=past))[0]
        probabilities = probabilities[:, : len(target.labels)]
        probabilities = target.weighted(probabilities / probabilities.sum(1, keepdims=True))
        return Answers(over_classes(probabilities, target.labels, self.classes), None)

    def forget(self) -> None:
        pass


def own_codes(y: np.ndarray, classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """From places among the classes to places among some of them; -1 for the others."""
    places = np.where(np.isin(classes, labels), labels.searchsorted(classes), -1)
    return np.append(places, -1)[y.astype(int)].astype(np.float64)


@dataclass(frozen=True, eq=False)
class Adapting:
    """A task estimator, for which an id's labelled rows are a support."""

    estimator: Any
    classes: np.ndarray | None
    window: int
    # Adapting to a long support takes long, so its result is kept, by the support's fingerprint.
    _adapted: dict[int, Any] = field(default_factory=dict, init=False)

    @property
    def target(self) -> Target:
        return self.estimator._fitted.predictor.model.target

    def answer(self, question: Question) -> Answers:
        n_support = np.minimum(question.counts, self.window)
        # Rows that have the same labelled rows are one task.
        runs, task = np.unique(
            question.ends * (n_support > 0) * (self.window + 1) + n_support, return_inverse=True
        )
        ends, sizes = np.divmod(runs, self.window + 1)
        is_long = (sizes > _LONG_SUPPORT) & (np.sum(sizes > _LONG_SUPPORT) <= _MOST_REMEMBERED)
        parts = []
        for number in np.flatnonzero(is_long):
            rows = np.flatnonzero(task == number)
            parts.append((rows, self._from_long(question.take(rows), ends[number], sizes[number])))
        packs = np.where(is_long, -1, np.cumsum(sizes * ~is_long) // _ENTRIES_PER_PACK)
        for pack in np.unique(packs[~is_long]):
            rows = np.flatnonzero(packs[task] == pack)
            own = np.unique(task[rows], return_inverse=True)[1]
            chosen = packs == pack
            packed, order = self._pack(question.take(rows), own, ends[chosen], sizes[chosen])
            fitted = self.estimator._fitted
            chunks = fitted.predict_packed(packed, self.estimator.device, self.estimator.n_jobs)
            parts.append((rows[order], self._joined(chunks)))
        return Answers.gather(parts)

    def forget(self) -> None:
        self._adapted.clear()

    def _from_long(self, question: Question, end: int, size: int) -> Answers:
        fitted = self.estimator._fitted
        predictor = fitted.predictor.on(self.estimator.device)
        own = question.past.take(slice(end - size, end))
        contents = mix(own.marks + own.y.view(np.uint64)) + own.weights.view(np.uint64)
        key = int(mix(contents).sum())
        if (weights := self._adapted.get(key)) is None:
            first = question.take(slice(1))
            packed = self._pack(first, np.zeros(1, int), np.array([end]), np.array([size]))[0]
            weights = predictor.adapt_one(self.target.encode(packed)).weights
            if len(self._adapted) >= _MOST_REMEMBERED:
                self._adapted.clear()
            self._adapted[key] = weights
        return self._joined(
            [predict_rows(predictor, weights, fitted.shared_labels, question.features)]
        )

    def _joined(self, chunks: list[Any]) -> Answers:
        target = self.target
        if isinstance(target, Classes):
            assert target.labels is not None and self.classes is not None
            probabilities = np.concatenate([chunk.probabilities for chunk in chunks])
            return Answers(over_classes(probabilities, target.labels, self.classes), None)
        values = np.concatenate([chunk.answers for chunk in chunks])[:, None]
        if chunks[0].deviations is None:
            return Answers(values, None)
        return Answers(values, np.concatenate([chunk.deviations for chunk in chunks]))

    def _pack(
        self, question: Question, task: np.ndarray, ends: np.ndarray, sizes: np.ndarray
    ) -> tuple[PackedTasks, np.ndarray]:
        """And the order that the queries came to be in."""
        n_queries = len(question)
        entries = np.repeat(ends - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
        used, entries = np.unique(entries, return_inverse=True)
        past = question.past.take(used)
        rows = np.concatenate([question.features, past.features])
        y = np.append(np.full(n_queries, np.nan), past.y)
        hashes = hash_rows(rows)
        index = np.append(np.arange(n_queries), n_queries + entries)
        is_query = index < n_queries
        owners = np.append(task, np.repeat(np.arange(len(sizes)), sizes))
        index = index[np.lexsort((hashes[index] * is_query, is_query, owners))]
        are_numbers = self.classes is None
        if isinstance(self.target, Amounts):
            y = np.maximum(y, 0)
        labels = np.zeros(1, int) if self.classes is None else self.classes
        weights = np.append(np.ones(n_queries), past.weights)
        packed = PackedTasks(
            rows=rows,
            index=index,
            codes=np.where(np.isnan(y), -1, 0 if are_numbers else y).astype(np.int32)[index],
            hashes=hashes[index],
            n_support=sizes,
            n_query=np.bincount(task),
            n_classes=np.full(len(sizes), len(labels)),
            labels=[labels] * len(sizes),
            shuffled=np.zeros(len(sizes), bool),
            in_order=np.zeros(len(sizes), bool),
            numbers=y[index] if are_numbers else None,
            weights=None if (weights == 1).all() else weights[index],
        )
        return packed, index[index < n_queries]
