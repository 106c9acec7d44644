"""The two ways to predict a row from its id's labelled rows, and the `IdModel` that uses one."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from .._warnings import warn
from ..data.encoding import TableEncoder
from ..data.fingerprints import hash_rows, mix
from ..data.schema import Table
from ..estimators.base import BaseMetaEstimator, fitted_of
from ..evidence.claims import frozen_part
from ..networks.body import Weights
from ..networks.runtime import torch_settings
from ..tasks.packed import PackedTasks
from ..tasks.packing import TaskStore
from ..tasks.predictions import Predicted
from ..tasks.targets import Amounts, Classes, Numbers, Target
from .forecasting.classes import ClassForecaster
from .forecasting.gaps import with_latest_values, with_possible_values
from .forecasting.lines import Lines
from .forecasting.numbers import NumberForecaster
from .history import History, HistoryRows, RowsWithHistory
from .labelled import LabelledTable

_ENTRIES_PER_PACK = 2**20
_LONG_SUPPORT = 512
_MOST_CACHED = 256


@dataclass(frozen=True, eq=False)
class ForecastingPredictor:
    """Predicts with the forecaster, which reads an id's earlier rows as a series in time."""

    forecaster: ClassForecaster | NumberForecaster
    target: Target
    classes: np.ndarray | None  # All of the table's. The target has those that it trained on.
    lines: Lines = field(default_factory=Lines)

    @property
    def window(self) -> int:
        """The most labelled rows that a prediction uses."""
        return self.lines.rows_to_fetch(self.forecaster.window)

    def own_rows(self, rows: RowsWithHistory) -> RowsWithHistory:
        """Give each row the labels of its own series."""
        return self.lines.own_rows(rows, self.forecaster.window)

    def predict(self, rows: RowsWithHistory) -> Predicted:
        """Predict the rows. Probabilities are over all of the table's classes."""
        return self._predict_around_gaps(rows)[0]

    def possible_values(self, rows: RowsWithHistory) -> Iterator[np.ndarray]:
        """Yield the rows' predicted values, and what they would be with the gaps filled."""
        predicted, blank, others = self._predict_around_gaps(rows)
        yield predicted.values
        for other in others:
            values = predicted.values.copy()
            values[blank] = other.values
            yield values

    def _predict_around_gaps(
        self, rows: RowsWithHistory
    ) -> tuple[Predicted, np.ndarray, list[Predicted]]:
        """Return predictions, the places of the rows with gaps, and theirs under some fillings.

        A gap takes its series' latest value, and might be any other recent one. A deviation grows
        by as much as those move the forecast, and probabilities go half the way to theirs.
        """
        own, window = self.own_rows(rows), self.forecaster.window
        predicted = self._predict(with_latest_values(own, window))
        if predicted.deviations is not None:
            predicted.deviations[:] += self.lines.doubts(own)
        blank = np.flatnonzero(np.isnan(own.features).any(1))
        if len(blank) == 0:
            return predicted, blank, []

        others = list(map(self._predict, with_possible_values(own.take(blank), window)))
        if predicted.deviations is not None:
            shifts = [np.abs(other.centres - predicted.centres[blank]) for other in others]
            predicted.deviations[blank] += np.max(shifts, 0)
        else:
            predicted.values[blank] += np.mean([other.values for other in others], 0)
            predicted.values[blank] /= 2
        return predicted, blank, others

    def _predict(self, rows: RowsWithHistory) -> Predicted:
        with torch_settings():
            if isinstance(self.target, Classes):
                return self._predict_classes(rows, self.target)
            return self._predict_numbers(rows, self.target)

    def _predict_numbers(self, rows: RowsWithHistory, target: Numbers) -> Predicted:
        assert isinstance(self.forecaster, NumberForecaster)
        means, medians, deviations = self.forecaster.predict(rows)
        floor = -np.inf if target.floor is None else target.floor
        medians = None if medians is None else np.maximum(medians, floor)
        return Predicted.of_rows(np.maximum(means, floor), None, deviations, medians)

    def _predict_classes(self, rows: RowsWithHistory, target: Classes) -> Predicted:
        labels = target.labels
        assert labels is not None and self.classes is not None
        assert isinstance(self.forecaster, ClassForecaster)
        past = rows.past._replace(y=places_among(labels, rows.past.y, self.classes))
        probabilities = self.forecaster.predict(replace(rows, past=past))[:, : len(labels)]
        probabilities = target.weighted(probabilities / probabilities.sum(1, keepdims=True))
        return Predicted.of_rows(probabilities, labels).over(self.classes)


def places_among(labels: np.ndarray, y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Turn places among the classes into places among some of them, with -1 for the others."""
    places = np.where(np.isin(classes, labels), labels.searchsorted(classes), -1)
    return np.append(places, -1)[y.astype(int)].astype(np.float64)


@dataclass(frozen=True, eq=False)
class AdaptingPredictor:
    """Predicts with a task estimator, for which an id's labelled rows are a support."""

    estimator: BaseMetaEstimator
    classes: np.ndarray | None  # All of the table's.
    window: int  # The most labelled rows that a prediction uses: the latest.
    # Adapting to a long support takes long, so its result is kept, by the support's fingerprint.
    cache: dict[int, Weights] = field(default_factory=dict, init=False)

    @property
    def target(self) -> Target:
        """What the estimator was trained to predict."""
        return fitted_of(self.estimator).blueprint.target

    def own_rows(self, rows: RowsWithHistory) -> RowsWithHistory:
        """Return the rows as they are: all of an id's labels are its support."""
        return rows

    def possible_values(self, rows: RowsWithHistory) -> Iterator[np.ndarray]:
        """Yield the rows' predicted values alone, as they are encoded without gaps."""
        yield self.predict(rows).values

    def predict(self, rows: RowsWithHistory) -> Predicted:
        """Predict the rows. Probabilities are over all of the table's classes."""
        task_of_row, ends, sizes = rows.distinct_windows(self.window)
        is_long = sizes > _LONG_SUPPORT
        is_cached = is_long & (is_long.sum() <= _MOST_CACHED)

        parts = []
        for task in np.flatnonzero(is_cached):
            places = np.flatnonzero(task_of_row == task)
            parts.append((places, self._predict_cached(rows.take(places), ends[task], sizes[task])))

        pack_of_task = np.cumsum(np.where(is_cached, 0, sizes)) // _ENTRIES_PER_PACK
        for pack in np.unique(pack_of_task[~is_cached]):
            is_in_pack = (pack_of_task == pack) & ~is_cached
            places = np.flatnonzero(is_in_pack[task_of_row])
            tasks = np.unique(task_of_row[places], return_inverse=True)[1]
            packed, order = self._pack(
                rows.take(places), tasks, ends[is_in_pack], sizes[is_in_pack]
            )
            parts.append((places[order], self._predict_packed(packed)))

        predicted = Predicted.gather(parts)
        return predicted if self.classes is None else predicted.over(self.classes)

    def _predict_packed(self, packed: PackedTasks) -> Predicted:
        estimator = self.estimator
        store = TaskStore.holding(packed)
        runner = fitted_of(estimator).runner(
            store, packed.sizes, packed.n_classes, estimator.device, estimator.n_jobs
        )
        return Predicted.concatenate(runner.predictions())

    def _predict_cached(self, rows: RowsWithHistory, end: int, size: int) -> Predicted:
        """Predict rows that share one support, adapting to it only if that was not done before."""
        fitted = fitted_of(self.estimator)
        predictor = fitted.predictor.on(self.estimator.device)
        support = rows.past.take(slice(end - size, end))
        contents = mix(support.row_hashes + support.y.view(np.uint64))
        key = int(mix(contents + support.weights.view(np.uint64)).sum())

        weights = self.cache.get(key)
        if weights is None:
            first_row = rows.take(slice(1))
            packed, _ = self._pack(first_row, np.zeros(1, int), np.array([end]), np.array([size]))
            weights = predictor.adapt_one(self.target.encode(packed)).weights
            if len(self.cache) >= _MOST_CACHED:
                self.cache.clear()
            self.cache[key] = weights
        return predictor.predict_rows(weights, fitted.shared_labels, rows.features)

    def _pack(
        self, rows: RowsWithHistory, task_of_row: np.ndarray, ends: np.ndarray, sizes: np.ndarray
    ) -> tuple[PackedTasks, np.ndarray]:
        """Pack the rows as the queries of tasks. Also return the permutation of the queries."""
        n_queries = len(rows)
        # The positions from end - size to end - 1 of every support, laid end to end.
        support_entries = np.repeat(ends - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
        used, support_entries = np.unique(support_entries, return_inverse=True)
        past = rows.past.take(used)

        # The queries come first among the distinct rows, and then the labelled ones.
        features = np.concatenate([rows.features, past.features])
        y = np.append(np.full(n_queries, np.nan), past.y)
        if isinstance(self.target, Amounts):
            y = np.maximum(y, 0)
        weights = np.append(np.ones(n_queries), past.weights)
        hashes = hash_rows(features)

        # Within a task, the support keeps its order, and queries follow in that of their hashes.
        index = np.append(np.arange(n_queries), n_queries + support_entries)
        is_query = index < n_queries
        tasks = np.append(task_of_row, np.repeat(np.arange(len(sizes)), sizes))
        index = index[np.lexsort((hashes[index] * is_query, is_query, tasks))]

        are_numbers = self.classes is None
        labels = np.zeros(1, int) if self.classes is None else self.classes
        packed = PackedTasks(
            rows=features,
            index=index,
            codes=np.where(np.isnan(y), -1, 0 if are_numbers else y).astype(np.int32)[index],
            hashes=hashes[index],
            n_support=sizes,
            n_query=np.bincount(task_of_row),
            n_classes=np.full(len(sizes), len(labels)),
            labels=[labels] * len(sizes),
            shuffled=np.zeros(len(sizes), bool),
            in_order=np.zeros(len(sizes), bool),
            numbers=y[index] if are_numbers else None,
            weights=None if (weights == 1).all() else weights[index],
        )
        return packed, index[index < n_queries]


RowPredictor = ForecastingPredictor | AdaptingPredictor


def frozen_part_of(predictor: RowPredictor) -> str | None:
    """Name the part of a predictor that was trained elsewhere, if any, for a claim's proviso."""
    if isinstance(predictor, ForecastingPredictor):
        return None
    return frozen_part(fitted_of(predictor.estimator).predictor.model)


@dataclass(frozen=True, eq=False)
class IdModel:
    """A predictor with its encoder, and the labelled rows of the ids that it answers."""

    encoder: TableEncoder
    predictor: RowPredictor
    history: History
    has_trained: bool  # On these ids.

    def __post_init__(self) -> None:
        if self.history.width != self.encoder.width:
            raise ValueError("the table's encoding does not match its rows")

    def bare_rows(self, labelled: LabelledTable) -> HistoryRows:
        """Return rows as the history would hold them, but without features."""
        return labelled.in_whole(self.encoder.whole_unit).rows(None, self.has_trained)

    def with_history(self, table: Table) -> RowsWithHistory:
        """Encode a table's rows, and give each its id's labels, as `History.as_history_of` does."""
        table = table.in_whole(self.encoder.whole_unit)
        features = self.encoder.encode(table, self.has_trained)
        self.warn_if_blank(features)
        return self.history.as_history_of(
            table.ids.keys, table.ids.of_row, features, table.times, self.predictor.window
        )

    def warn_if_blank(self, features: np.ndarray) -> None:
        """Warn of columns that have turned blank in these encoded rows."""
        if blank := self.encoder.mostly_blank(features):
            warn(
                f"The columns {blank} had hardly any gaps in fit, and are blank in most of these "
                "rows. Each draws on its id's recent values, and gets a wider interval or set."
            )
