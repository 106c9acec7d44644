"""What the other ids' targets were at rows like this one. Only a short history asks it."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..history import Panel
from .job import ForecastJob
from .trees import Trees
from .units import Units

_SETTINGS = {"learning_rate": 0.15, "num_leaves": 6, "feature_fraction": 1.0, "lambda_l2": 0.0}
_MOST_ROWS = 10_000
_MOST_COLUMNS = 256  # For the line. The trees get them all.
_SHRINKAGE = 10  # In samples.
_FENCE = 3  # In widths of the range that most ids stay within.


@dataclass(frozen=True, eq=False)
class PooledModel:
    """A line and trees from a row's features to its target, on one scale for all ids."""

    knee: float  # For amounts, the size from which that scale is logarithmic; else 0.
    step: float  # The unit of the trees' steps on that scale.
    columns: np.ndarray  # Those of the line, with their centres and scales.
    centres: np.ndarray
    scales: np.ndarray
    slopes: np.ndarray
    intercept: float
    trees: Trees | None = None
    error: float = 1.0  # The usual size of its errors, on the common scale.

    @classmethod
    def fit(cls, job: ForecastJob, inputs: np.ndarray, units: Units) -> "PooledModel":
        """Learn from a sample of the panel's rows, whose features are ``inputs``."""
        panel = job.panel
        varies = panel.varies_within_ids(inputs)
        low, high = _fences(panel)
        sample = job.rng.permutation(len(panel))
        if not units.are_amounts:  # No logarithm tames a giant id here.
            sample = sample[((low <= panel.rows.y) & (panel.rows.y <= high))[sample]]
        sample = sample[:_MOST_ROWS]
        inputs, y, weights = inputs[sample], panel.rows.y[sample], panel.rows.weights[sample]
        large = min(np.quantile(y, 0.995), high)
        deviations = inputs.std(0, dtype=np.float64)
        columns = np.flatnonzero(deviations > 1e-6)[:_MOST_COLUMNS]
        model = cls(
            # Among many zeros, a logarithm would hide the amounts that make up the mean.
            knee=units.are_amounts * (0.2 * units.level + np.mean(y == 0) * large),
            step=1.0 if units.are_amounts else units.change,
            columns=columns,
            centres=inputs[:, columns].mean(0, dtype=np.float64),
            scales=deviations[columns],
            slopes=np.zeros(len(columns)),
            intercept=0.0,
        )

        # For a column that describes the id, each id is one sample.
        rows_per_sample = np.where(varies[columns], 1, max(1, len(y) / len(panel.keys)))
        values = model.on_scale(np.clip(y, *np.quantile(y, [0.005, 0.995])))
        intercept = float(np.average(values, weights=weights))
        standardised = model._standardised(inputs)
        weighted = standardised.T * weights
        gram = weighted @ standardised + np.diag(_SHRINKAGE * rows_per_sample)
        slopes = np.linalg.solve(gram, weighted @ (values - intercept))
        model = replace(model, slopes=slopes, intercept=intercept)

        labels = (values - model.predict(inputs)) / model.step
        is_held_out = job.id_folds(4)[sample] == 0
        trees = Trees.fit(inputs, labels, _SETTINGS, weights=weights, is_held_out=is_held_out)
        model = replace(model, trees=trees)
        error = np.quantile(np.abs(model.on_scale(y) - model.predict(inputs)), 0.68)
        least = np.ptp(model.on_scale(units.level + np.array([0, 0.1 * units.change])))
        return replace(model, error=float(error + least))

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        """Return the rows' values on the common scale."""
        line = self.intercept + self._standardised(inputs) @ self.slopes
        return line if self.trees is None else line + self.step * self.trees.steps(inputs)[:, 0]

    def on_scale(self, y: np.ndarray) -> np.ndarray:
        """Put targets on the common scale."""
        return np.arcsinh(y / self.knee) if self.knee else y

    def in_units(self, values: np.ndarray) -> np.ndarray:
        """Undo `on_scale`."""
        return self.knee * np.sinh(values.clip(-100, 100)) if self.knee else values

    def errors_at(self, values: np.ndarray) -> np.ndarray:
        """Return the usual size of the errors at these values, in the target's units."""
        slopes = np.hypot(self.knee, self.in_units(values)) if self.knee else np.ones(len(values))
        return self.error * slopes

    def _standardised(self, inputs: np.ndarray) -> np.ndarray:
        return ((inputs[:, self.columns] - self.centres) / self.scales).clip(-5, 5)


def _fences(panel: Panel) -> tuple[float, float]:
    """Return limits for the targets that a few ids cannot move, however large those are."""
    by_id = pd.Series(panel.rows.y).groupby(panel.owners)
    low, high = by_id.min().quantile(0.1, "higher"), by_id.max().quantile(0.9, "lower")
    margin = _FENCE * (high - low) if high > low else np.inf
    return low - margin, high + margin
