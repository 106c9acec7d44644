"""The simple rules that need no model. A backtest is read against the best of them."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from .forecasting.examples import latest_rows
from .forecasting.seasons import season_of
from .forecasting.windows import PaddedSeries, Windows, medians, moving_weights
from .history import Panel, RowsWithHistory
from .periods import Calendar

_HALF_LIVES = (0.1, 1.0, 3.0, 10.0, 1000.0)  # In periods.
_LEAST_WINDOW = 64
_VALUES_PER_PASS = 2**17


@dataclass(frozen=True, eq=False)
class SimpleRule:
    """A forecast from an id's earlier targets alone, or from the flags of its classes.

    An id that has no labelled row gets the mean of all ids.
    """

    half_life: float
    overall: np.ndarray  # One number, or each class's share.
    are_classes: bool
    season: int = 0  # If not 0, the mean is over the rows that lie whole seasons back.
    kind: Literal["mean", "mean with drift", "median"] = "mean"

    @classmethod
    def best(
        cls, panel: Panel, calendar: Calendar, n_classes: int | None, horizon: int
    ) -> "SimpleRule":
        """Return the rule that best predicts the panel's last periods, up to ``horizon`` ahead."""
        y = panel.rows.y
        if n_classes is None:
            plain = cls(1.0, np.array([y.mean()]), False)
        else:
            plain = cls(1.0, np.bincount(y.astype(int), minlength=n_classes) / len(y), True)
        rules = [replace(plain, half_life=half_life) for half_life in _HALF_LIVES]
        if season := season_of(panel, calendar):
            rules += [replace(plain, half_life=n * season, season=season) for n in (0.1, 2)]
        if n_classes is None:
            latest = [rule for rule in rules if rule.half_life <= 0.1 * max(1, rule.season)]
            rules += [replace(rule, kind="mean with drift") for rule in latest]
            rules.append(replace(plain, kind="median"))

        places, rows = latest_rows(panel, calendar, horizon)
        truth, power = plain._values(y[places]), 2 if plain.are_classes else 1
        return min(
            rules, key=lambda rule: np.sum(np.abs(rule.predict(rows, calendar) - truth) ** power)
        )

    @property
    def name(self) -> str:
        """The rule in a few words."""
        if self.kind == "median":
            return "a moving median"
        is_one_value = self.half_life <= 0.1 * max(1, self.season)
        if self.season:
            words = "the value a season earlier" if is_one_value else "the mean of earlier seasons"
        else:
            words = "the latest value" if is_one_value else "a moving mean"
        return words if self.kind == "mean" else f"{words} plus the trend"

    @property
    def window(self) -> int:
        """The most labelled rows that the rule looks at."""
        return max(_LEAST_WINDOW, 2 * self.season + 1)

    def predict(self, rows: RowsWithHistory, calendar: Calendar) -> np.ndarray:
        """Return each row's forecast, with one column for a number, or one for each class."""
        past = rows.past
        positions = calendar.position_of(past.times)
        series = PaddedSeries.of(
            self._values(past.y), past.features[:, :0], positions, past.weights
        )
        step = max(1, _VALUES_PER_PASS // (self.window * len(self.overall)))
        forecasts = []
        for start in range(0, len(rows), step):
            chunk = rows.take(slice(start, start + step))
            size = int(np.clip(chunk.counts.max(), 1, self.window))
            forecasts.append(self._of_windows(Windows.of(series, chunk, calendar, size)))
        return np.concatenate(forecasts)

    def _of_windows(self, windows: Windows) -> np.ndarray:
        if self.kind == "median":
            known = np.where(windows.weights > 0, windows.values[..., 0], np.nan)
            return np.nan_to_num(medians(known[:, -12:]), nan=self.overall[0])[:, None]
        weights = moving_weights(windows, self.half_life)
        if self.season:
            # Other rows count only where no row lies whole seasons back.
            is_in_phase = windows.ages.round().astype(int) % self.season == 0
            weights = weights * np.where(is_in_phase, 1e12, 1)
        values = windows.values
        if self.kind == "mean with drift":
            values = values + (self._slopes(windows)[:, None] * windows.ages)[..., None]
        # The overall mean's tiny weight counts only where a window is empty.
        sums = (weights[:, None] @ values)[:, 0] + 1e-9 * self.overall
        return sums / (weights.sum(1, keepdims=True) + 1e-9)

    def _slopes(self, windows: Windows) -> np.ndarray:
        """Return the mean rise for each period, over the latest season or ten rows."""
        n_back = np.minimum(np.count_nonzero(windows.weights, axis=1) - 1, self.season or 10)
        firsts = (np.arange(len(n_back)), -1 - np.maximum(n_back, 0))
        rises = windows.values[:, -1, 0] - windows.values[..., 0][firsts]
        return rises / np.maximum(windows.ages[firsts] - windows.ages[:, -1], 1)

    def _values(self, y: np.ndarray) -> np.ndarray:
        if self.are_classes:
            return (y[:, None] == np.arange(len(self.overall))).astype(np.float32)
        return y[:, None]
