"""Two ways to fit effects to residuals that move with them: by trees, and by lines."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .trees import TREE_SETTINGS, Trees

_SETTINGS = TREE_SETTINGS | {
    "objective": "none",
    "num_leaves": 31,
    "learning_rate": 0.2,
    "feature_fraction": 1.0,
    "min_gain_to_split": 10.0,  # In variances of the noise, so that chance seldom makes a split.
}
_MOST_TREES = 150
_PATIENCE = 12
_MORE_ROWS = 1.3  # The final trees have so many times the trial's rows, and so are more.
_REAL_GAIN = 0.99
_MOST_LINEAR_COLUMNS = 64
_LINEAR_SHRINKAGES = (2.0, 20.0)  # In rows.
_LINEAR_ROUNDS = 4
_FARTHEST = 4  # In median residuals. Rows past it count less, so a one-off leaves no effect.

# Given each row's effect and its say in its neighbours' level, this returns what the effects
# leave unexplained, and 1 where that is known.
Residuals = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Problem(NamedTuple):
    """The rows that effects are learned from."""

    inputs: np.ndarray
    residuals: Residuals
    weights: np.ndarray
    is_held_out: np.ndarray
    earlier: np.ndarray  # The effects that are known already.
    share_of_zeros: float  # Among many zeros, the errors' median understates their size.

    def errors(self, effects: np.ndarray, says: np.ndarray) -> "_Errors":
        """Return what the effects leave unexplained."""
        errors, is_known = self.residuals(self.earlier + effects, says)
        sizes = np.abs(errors)
        usual = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        usual /= np.sqrt(1.001 - self.share_of_zeros)
        heeded = np.minimum(_FARTHEST * usual / np.maximum(sizes, 1e-300), 1)
        return _Errors(errors, usual, heeded * is_known, np.maximum(heeded**2, 1e-3))

    def held_out_loss(self, errors: "_Errors", usual: float) -> float:
        """Return a loss that, unlike the squared error, is not decided by a few one-offs."""
        losses = np.log1p(np.square(errors.values / (_FARTHEST * usual)))
        return float((self.weights * self.is_held_out) @ losses)


class _Errors(NamedTuple):
    values: np.ndarray
    usual: float  # Their median size.
    heeded: np.ndarray  # Each row's weight in the next step, which is lower far out.
    says: np.ndarray  # And its weight in its neighbours' level.


def boost(problem: Problem, lone_column: int | None) -> Trees | None:
    """Grow as many trees as help on the held-out rows, or return None if none clearly does."""
    settings = dict(_SETTINGS)
    if lone_column is not None:
        others = [column for column in range(problem.inputs.shape[1]) if column != lone_column]
        settings["interaction_constraints"] = [[lone_column], others]

    n_rows = len(problem.inputs)
    trial = _Boosting(problem, settings, problem.weights * ~problem.is_held_out, np.ones(n_rows))
    usual = trial.errors.usual
    losses: list[float] = []
    while len(losses) < _MOST_TREES and trial.booster is not None:
        has_grown = trial.grow()
        losses.append(problem.held_out_loss(trial.errors, usual))  # From before that tree.
        if not has_grown or len(losses) - np.argmin(losses) > _PATIENCE:
            break
    if not losses or min(losses) >= _REAL_GAIN * losses[0]:
        return None

    says = trial.errors.says  # The trial has shown which rows are one-offs.
    final = _Boosting(problem, settings, problem.weights * says, says)
    for _ in range(round(_MORE_ROWS * int(np.argmin(losses)))):
        final.grow()
    return Trees.of(final.booster, problem.inputs)


class _Boosting:
    def __init__(
        self, problem: Problem, settings: dict[str, Any], weights: np.ndarray, says: np.ndarray
    ) -> None:
        import lightgbm

        inputs = problem.inputs
        data = lightgbm.Dataset(inputs, np.zeros(len(inputs)), params=settings).construct()
        can_split = any(data.feature_num_bin(column) for column in range(inputs.shape[1]))
        self.booster: Any = lightgbm.Booster(settings, data) if can_split else None
        self.problem = problem
        self.weights = weights
        self.errors = problem.errors(np.zeros(len(inputs)), says)

    def grow(self) -> bool:
        """Add a tree, and return whether it has a split."""
        return not self.booster.update(fobj=self._gradients)

    def _gradients(self, effects: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        errors = self.errors = self.problem.errors(effects, self.errors.says)
        weights = self.weights * errors.heeded / max(1.48 * errors.usual, 1e-4) ** 2
        return -weights * errors.values, weights + 1e-9


@dataclass(frozen=True, eq=False)
class LinearEffects:
    """A line through some columns, or one such line for each phase of the season."""

    columns: np.ndarray
    lows: np.ndarray  # With the next, what puts each column between 0 and 1.
    spans: np.ndarray
    slopes: np.ndarray  # (phases, 1 + columns)

    @classmethod
    def fit(cls, problem: Problem, is_used: np.ndarray, n_phases: int) -> "LinearEffects | None":
        """Learn lines through the columns in the mask, or return None if they do not help."""
        lows, highs = np.quantile(problem.inputs, [0.01, 0.99], axis=0)
        columns = np.flatnonzero(is_used & (lows < highs))[:_MOST_LINEAR_COLUMNS]
        if len(columns) == 0:
            return None
        lows, highs = lows[columns], highs[columns]
        # The ends are rounded, as each may be an id's value.
        steps = 2 ** np.floor(np.log2(highs - lows) - 3)
        lows, highs = np.floor(lows / steps) * steps, np.ceil(highs / steps) * steps
        blank = cls(columns, lows, highs - lows, np.zeros((n_phases, 1 + len(columns))))
        zeros = np.zeros(len(problem.inputs))
        before = problem.errors(zeros, zeros + 1)

        losses = {}
        for shrinkage in _LINEAR_SHRINKAGES:
            weights = problem.weights * ~problem.is_held_out
            errors = blank._fitted(problem, weights, shrinkage)[1]
            losses[shrinkage] = problem.held_out_loss(errors, before.usual)
        best = min(losses, key=lambda shrinkage: losses[shrinkage])
        without = problem.held_out_loss(problem.errors(zeros, before.says), before.usual)
        if losses[best] >= _REAL_GAIN**2 * without:
            return None
        return blank._fitted(problem, problem.weights, best)[0]

    def of(self, inputs: np.ndarray) -> np.ndarray:
        """Return each row's effect."""
        return (self._design(inputs) * self.slopes[self._phases(inputs)]).sum(1)

    def _fitted(
        self, problem: Problem, weights: np.ndarray, shrinkage: float
    ) -> tuple["LinearEffects", _Errors]:
        """Take a few Newton steps of a ridge regression for each phase."""
        design, phases = self._design(problem.inputs), self._phases(problem.inputs)
        fitted = replace(self, slopes=self.slopes.copy())
        errors = problem.errors(np.zeros(len(design)), np.ones(len(design)))
        for _ in range(_LINEAR_ROUNDS):
            for phase, slopes in enumerate(fitted.slopes):
                rows = np.flatnonzero(phases == phase)
                weighted = design[rows].T * (weights[rows] * errors.heeded[rows])
                gram = weighted @ design[rows] + shrinkage * np.eye(len(slopes))
                slopes += np.linalg.solve(gram, weighted @ errors.values[rows] - shrinkage * slopes)
            errors = problem.errors(fitted.of(problem.inputs), errors.says)
        return fitted, errors

    def _phases(self, inputs: np.ndarray) -> np.ndarray:
        return inputs[:, -1].astype(int) % len(self.slopes)

    def _design(self, inputs: np.ndarray) -> np.ndarray:
        scaled = ((inputs[:, self.columns] - self.lows) / self.spans).clip(0, 1)
        return np.column_stack([np.ones(len(inputs)), scaled])
