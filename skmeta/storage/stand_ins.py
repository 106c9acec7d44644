"""Dataclasses that are stored in place of objects that cannot be stored field by field."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..bounds.tracking import Step
from ..certification.monitor import Monitor, current_fit, follow_refit, follows_current_fit
from ..certification.watches import PeriodWatch, TaskWatch
from ..estimators.adapted import Adaptation
from ..fitting.building import Blueprint
from ..fitting.fitted import Fitted
from ..fitting.scheme import Measured
from ..learners.predictor import Predictor
from ..tables.arrivals import Clock, LateLabels, LateRows
from ..tables.forecasting.perceptron import PerceptronEnsemble
from ..tables.forecasting.process import TimeProcess
from ..tables.history import History, HistoryRows, Panel
from ..tables.model import TableModel
from ..tables.periods import Calendar
from ..tables.record import PeriodRecord, StartingScores, TrackerKey
from ..tables.recorded_rows import RecordedRows
from ..tasks.seen import SeenData
from .legacy import EncodedHistory, StagedPredictor

# Parts of a model, in files and in pickles


class StoredPart(ABC):
    """A stand-in that can turn back into its object without any code from the user."""

    @abstractmethod
    def restored(self) -> Any:
        """Return the object that this stands for."""


def part_to_stand_in(value: Any) -> Any:
    """Return the stand-in for a part of a model, or the value itself if it needs none."""
    if isinstance(value, Tensor):
        return StoredTensor(value.detach().numpy())
    if isinstance(value, History):
        return StoredHistory.of(value)
    if isinstance(value, PeriodRecord):
        return StoredRecord.of(value)
    if isinstance(value, TimeProcess):
        return StoredProcess(value.season, _single_precision_weights(value))
    if isinstance(value, PerceptronEnsemble):
        return StoredEnsemble(value.n_inputs, value.n_outputs, _single_precision_weights(value))
    return value


def part_from_stand_in(value: Any) -> Any:
    """Undo `part_to_stand_in`."""
    return value.restored() if isinstance(value, StoredPart) else value


@dataclass(frozen=True)
class StoredTensor(StoredPart):
    """A tensor, as an array."""

    array: np.ndarray

    def restored(self) -> Tensor:
        return torch.tensor(self.array)


@dataclass(frozen=True)
class StoredHistory(StoredPart):
    """A `History`, with all ids' rows end to end instead of in thousands of small arrays."""

    is_in_time: bool
    seed: int
    keys: list[Hashable]
    sizes: np.ndarray
    rows: HistoryRows
    is_known_by_encoding: bool = False

    @classmethod
    def of(cls, history: History) -> "StoredHistory":
        """Gather a history's rows."""
        by_key = dict(history.by_key)
        return cls(
            history.is_in_time,
            history.seed,
            list(by_key),
            np.array([len(rows.y) for rows in by_key.values()], np.int64),
            HistoryRows.join([HistoryRows.none(history.width), *by_key.values()]),
            isinstance(history, EncodedHistory),
        )

    def restored(self) -> History:
        if any(len(column) != self.sizes.sum() for column in self.rows):
            raise ValueError("the ids do not match their rows")
        panel = Panel(self.keys, np.repeat(np.arange(len(self.keys)), self.sizes), self.rows)
        by_key = {key: rows.copy() for key, rows in panel.by_id()}
        kind = EncodedHistory if self.is_known_by_encoding else History
        return kind(self.rows.features.shape[1], self.is_in_time, self.seed, by_key)


@dataclass(frozen=True)
class StoredRecord(StoredPart):
    """A `PeriodRecord`, with each horizon's rows end to end."""

    calendar: Calendar
    horizon: int
    are_classes: bool
    usual_size: float
    began_after: int
    last_fitted: int
    clock: Clock
    fitted_clock: Clock
    rows: list[tuple[np.ndarray, RecordedRows] | None]  # For each horizon: periods, and rows.
    late_labels: LateRows | None = None
    forecast_at: tuple[np.ndarray, np.ndarray] | None = None  # Hashes of ids, and clocks.
    starting_scores: StartingScores | None = None
    reserve_until: float = -math.inf
    longest_holiday: int = 0
    n_forgiven: int = 0
    has_medians: bool = False
    sets_hold_answer: bool = False
    dropped_until: float = -math.inf
    # Each tracker's key and steps. Until periods are dropped, a replay gives the steps again.
    trackers: list[tuple[TrackerKey, np.ndarray]] = field(default_factory=list)

    @classmethod
    def of(cls, record: PeriodRecord) -> "StoredRecord":
        """Gather a record's rows."""
        clocks = dict(record.forecast_at)
        gathered: dict[str, Any] = {
            "forecast_at": (np.fromiter(clocks, np.uint64), np.fromiter(clocks.values(), np.int64)),
            "rows": [_end_to_end(record.by_period(h + 1)) for h in range(record.horizon)],
            "late_labels": record.late_labels.end_to_end(),
            "trackers": [
                (key, np.array(steps if record.dropped_until > -math.inf else [], np.float64))
                for each in record.steps
                for key, steps in dict(each).items()
            ],
        }
        names = [part.name for part in fields(cls) if part.name not in gathered]
        return cls(**{name: getattr(record, name) for name in names}, **gathered)

    def restored(self) -> PeriodRecord:
        late = LateLabels().with_rows(self.late_labels) if self.late_labels else LateLabels()
        parts: dict[str, Any] = {"rows": [{} for _ in self.rows], "late_labels": late}
        columns = (each.tolist() for each in self.forecast_at or ())
        parts["forecast_at"] = dict(zip(*columns, strict=True))
        plain = {name: value for name, value in vars(self).items() if name != "trackers"}
        record = PeriodRecord(**plain | parts)
        for horizon, stored in enumerate(self.rows, start=1):
            if stored is not None:
                record.add(horizon, *stored)
        for key, steps in self.trackers:
            record.steps[key.horizon - 1][key] = [Step(*step) for step in steps.tolist()]
        return record


def _end_to_end(by_period: dict[int, RecordedRows]) -> tuple[np.ndarray, RecordedRows] | None:
    if not by_period:
        return None
    periods = np.repeat(list(by_period), [rows.size for rows in by_period.values()])
    return periods, RecordedRows.join(by_period.values())


@dataclass(frozen=True)
class StoredProcess(StoredPart):
    """The forecaster's `TimeProcess`."""

    season: int
    weights: dict[str, np.ndarray]

    def restored(self) -> nn.Module:
        varies, n_outputs = self.weights["varies"], len(self.weights["centre"])
        process = TimeProcess(varies, n_outputs, self.season, np.random.default_rng(0))
        return _with_weights(process, self.weights)


@dataclass(frozen=True)
class StoredEnsemble(StoredPart):
    """The forecaster's `PerceptronEnsemble`."""

    n_inputs: int
    n_outputs: int
    weights: dict[str, np.ndarray]

    def restored(self) -> nn.Module:
        if self.n_inputs * self.n_outputs > sum(array.size for array in self.weights.values()):
            raise ValueError("the network is larger than the weights stored")
        ensemble = PerceptronEnsemble(self.n_inputs, self.n_outputs, np.random.default_rng(0))
        return _with_weights(ensemble, self.weights)


def _single_precision_weights(module: nn.Module) -> dict[str, np.ndarray]:
    """Return weights that were trained in single precision, and predict in double."""
    return {name: value.numpy().astype(np.float32) for name, value in module.state_dict().items()}


def _with_weights(module: nn.Module, weights: dict[str, np.ndarray]) -> nn.Module:
    module.load_state_dict(as_tensors(weights))
    return module.double()


def as_arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Return named tensors as arrays."""
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    """Return named arrays as tensors."""
    return {name: torch.tensor(array) for name, array in arrays.items()}


# What can be restored only beside a plan, a module or a model


@dataclass(frozen=True)
class StoredFit:
    """A `Fitted`, without its plan and its module's code."""

    blueprint: Blueprint
    trainable: list[str]  # The names of the module's parameters that are not frozen.
    state: dict[str, np.ndarray]  # Of the whole model: the module, the prior and the posterior.
    weights: Tensor | None  # Those that predict; with stages, a row for each.
    seed: int
    stage_shares: list[int]
    measured: Measured
    seen: SeenData
    choices: dict[str, Any]
    histories: dict[str, list[Any]]  # The epochs of each phase.

    @classmethod
    def of(cls, fitted: Fitted) -> "StoredFit":
        """Take a fit apart."""
        predictor: Predictor = fitted.predictor
        weights, shares = predictor.weights, []
        if isinstance(predictor, StagedPredictor):
            weights, shares = predictor.stage_weights, list(predictor.shares)
        return cls(
            fitted.blueprint,
            predictor.model.network.body.names,
            as_arrays(predictor.model.state_dict()),
            weights,
            predictor.seed,
            shares,
            fitted.measured,
            fitted.seen,
            fitted.choices,
            {phase: net.history.to_list() for phase, net in fitted.nets.items()},
        )


@dataclass(frozen=True)
class MonitorState:
    """All of a `Monitor` but its model."""

    delta: float
    horizon: int
    loss: Any
    pos_label: Any
    about: str
    level: float
    given_level: float | None
    levels_by_support: dict[int, float]
    watch: TaskWatch | PeriodWatch
    is_of_current_fit: bool  # The model has not been fitted again since the monitor started.

    @classmethod
    def of(cls, monitor: Monitor) -> "MonitorState":
        """Read a monitor's attributes."""
        if is_current := follows_current_fit(monitor):
            follow_refit(monitor)
        attributes = vars(monitor)
        return cls(
            **{field: attributes[name] for field, name in _MONITOR_ATTRIBUTES.items()},
            is_of_current_fit=is_current,
        )

    def attributes(self, model: Any) -> dict[str, Any]:
        """Return the attributes of a monitor of this model."""
        attributes = {name: getattr(self, field) for field, name in _MONITOR_ATTRIBUTES.items()}
        fit = current_fit(model) if self.is_of_current_fit else object()
        return attributes | {"model": model, "_fit": fit}


_MONITOR_ATTRIBUTES = {
    "delta": "delta",
    "horizon": "horizon",
    "loss": "loss",
    "pos_label": "pos_label",
    "about": "about",
    "level": "level_",
    "given_level": "_given_level",
    "levels_by_support": "_levels_by_support",
    "watch": "_watch",
}


# Whole models, in files only. `saving.py` makes these, and `loading.py` builds models from them.


@dataclass(frozen=True)
class SavedEstimator:
    """A fitted task estimator."""

    kind: str  # The name of its class.
    params: dict[str, Any]
    fit_params: dict[str, Any]  # As they were at `fit`.
    module: dict[str, Any] | None  # A description of the user's module, if there is one.
    learner: dict[str, Any] | None  # The same for a learner of the user's own.
    check: np.ndarray  # The module's features of made-up rows, to recognise its code by.
    attributes: dict[str, Any]
    requests: dict[str, Any]  # The metadata that scikit-learn routes to it.
    fit: StoredFit


@dataclass(frozen=True)
class UnfittedEstimator:
    """A task estimator that was only passed as a parameter, to a search or a grouped model."""

    kind: str
    params: dict[str, Any]
    code: list[str]  # The parameters that hold code, which it shares with its fitted twin.
    requests: dict[str, Any]


@dataclass(frozen=True)
class SavedTable:
    """A fitted grouped estimator."""

    kind: str
    params: dict[str, Any]
    estimator: UnfittedEstimator | None
    requests: dict[str, Any]
    model: TableModel


@dataclass(frozen=True)
class SavedTableOfFormat2:
    """A grouped estimator as format 2 held it, which is migrated once its estimator is built."""

    estimator: Any
    table: dict[str, Any]
    requests: dict[str, Any]


@dataclass(frozen=True)
class SavedWrapper:
    """A pipeline or search."""

    archive: np.ndarray  # The bytes that skops wrote of scikit-learn's objects.
    estimators: list[Any]  # Ours, which the archive refers to by number.


@dataclass(frozen=True)
class SavedAdapted:
    """A model that was adapted to one task."""

    source: Any  # The estimator or pipeline that it was adapted from, or an `Untrained`.
    adaptation: Adaptation
    attributes: dict[str, Any]


@dataclass(frozen=True)
class SavedMonitor:
    """A monitor, with its model."""

    model: Any
    state: MonitorState
