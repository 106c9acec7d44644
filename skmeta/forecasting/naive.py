"""The forecast that needs no model, and that a backtest is read against: a moving mean."""

from dataclasses import dataclass

import numpy as np

from ..tables.history import Panel, Question
from ..tables.periods import Calendar
from .lags import moving_weights
from .windows import Series, Windows

WINDOW = 64
_HALF_LIVES = (0.1, 1.0, 3.0, 10.0, 1000.0)  # In periods.
_VALUES_PER_PASS = 2**20


@dataclass(frozen=True, eq=False)
class MovingMean:
    """Of an id's targets, or of its classes' flags. An id with none gets the mean of all."""

    half_life: float
    overall: np.ndarray  # One number, or each class's share.
    are_classes: bool

    @classmethod
    def fit(cls, panel: Panel, calendar: Calendar, n_classes: int | None) -> "MovingMean":
        """With the half-life that suits these rows best."""
        y = panel.rows.y
        overall = np.array([y.mean()])
        if n_classes is not None:
            overall = np.bincount(y.astype(int), minlength=n_classes) / len(y)
        places = np.arange(len(panel))[:: 1 + len(panel) // 3000]
        periods = calendar.period_of(panel.rows.times[places])
        question = panel.ask(places, calendar.start_of(periods))
        candidates = [cls(half_life, overall, n_classes is not None) for half_life in _HALF_LIVES]
        truth = candidates[0]._values(y[places])
        return min(candidates, key=lambda c: np.square(c.predict(question, calendar) - truth).sum())

    def predict(self, question: Question, calendar: Calendar) -> np.ndarray:
        past = question.past
        arrays = (
            self._values(past.y),
            past.features[:, :0],
            calendar.position_of(past.times),
            past.weights,
        )
        series = Series.padded(*arrays)
        step = max(1, _VALUES_PER_PASS // (WINDOW * len(self.overall)))
        parts = []
        for start in range(0, len(question), step):
            part = question.take(slice(start, start + step))
            size = int(np.clip(part.counts.max(), 1, WINDOW))
            windows = Windows.of(series, part, calendar.position_of(part.times), size)
            weights = moving_weights(windows, self.half_life)[:, None]
            sums = (weights @ windows.values)[:, 0] + 1e-9 * self.overall
            parts.append(sums / (weights.sum(2) + 1e-9))
        return np.concatenate(parts)

    def _values(self, y: np.ndarray) -> np.ndarray:
        if self.are_classes:
            return (y[:, None] == np.arange(len(self.overall))).astype(np.float32)
        return y[:, None]
