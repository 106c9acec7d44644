"""Penalised logistic and ridge regression of one task, with every choice made on left-out rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

_N_FOLDS = 5
_ENOUGH_LEFT_OUT = 2000  # Rows. Once so many are scored, no further fold is fitted.
_MOST_TO_ROTATE = 4096  # Rows or columns, whichever are fewer. Past that, it costs too much.
# For rows of mean square length 1, and a loss that is summed over them. The strongest comes first.
_LOGISTIC_PENALTIES = 10 ** np.arange(0.5, -5.1, -0.5)
_RIDGE_PENALTIES = 10 ** np.arange(2.0, -6.1, -0.5)
_USUAL_PENALTY = 0.01  # If no row can be left out.
_PATIENCE = 2  # So many penalties in a row that do no better end the search.
_MOST_STEPS = 200


@dataclass(frozen=True, eq=False)
class _Coordinates:
    """Rows, centred and scaled to a mean square length of 1, in coordinates that solve quickly."""

    values: Any  # Less `offset`, which is kept apart so that sparse rows stay sparse.
    offset: np.ndarray
    to_columns: Callable[[np.ndarray], np.ndarray]  # From slopes here to slopes on the columns.
    centre: np.ndarray  # Of the columns.

    @classmethod
    def of(cls, rows: Any, scales: np.ndarray) -> "_Coordinates":
        """Multiply the columns by the scales, and turn to their principal axes if that is cheap."""
        centre = _column_means(rows)
        if sparse.issparse(rows):
            scaled, offset = rows @ sparse.diags(scales), centre * scales
        else:
            scaled, offset = (rows - centre) * scales, np.zeros(len(centre))
        n_rows, n_columns = rows.shape
        if min(n_rows, n_columns) > _MOST_TO_ROTATE or (sparse.issparse(rows) and n_rows > 2048):
            return cls(scaled, offset, lambda slopes: scales[:, None] * slopes, centre)

        if n_columns <= n_rows:
            _, axes = _main_axes(_dense(scaled.T @ scaled) - n_rows * np.outer(offset, offset))
            values = scaled @ axes - offset @ axes
            return cls(values, 0 * values[0], lambda w: scales[:, None] * (axes @ w), centre)
        along = scaled @ offset
        gram = _dense(scaled @ scaled.T) - along - along[:, None] + offset @ offset
        lengths, axes = _main_axes(gram)

        def to_columns(slopes: np.ndarray) -> np.ndarray:
            return scales[:, None] * (scaled.T @ (axes / lengths @ slopes))

        return cls(axes * lengths, 0 * lengths, to_columns, centre)

    def head(self, slopes: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Return a solution as a head (outputs, columns + 1) on the rows as they came."""
        slopes = self.to_columns(slopes)
        return np.column_stack([slopes.T, bias - self.centre @ slopes])


class LinearFit(NamedTuple):
    """A linear model, beside how it did on rows that it had not seen."""

    head: np.ndarray  # (outputs, columns + 1); the last column is the bias.
    scales: np.ndarray  # The factors that put the columns on one footing.
    left_out: np.ndarray  # The places of those rows, fold after fold.
    outputs: np.ndarray
    first_fold_size: int


class _Choice(NamedTuple):
    loss: float  # On left-out rows.
    penalty: float
    sharpness: float
    outputs: np.ndarray


def fit_linear(
    rows: Any, targets: np.ndarray, are_classes: bool, starts: np.ndarray | None = None
) -> LinearFit:
    """Fit targets (rows, outputs), which are one-hot for classes.

    The head's outputs add to any ``starts``, of the same shape.
    """
    rows = rows.astype(np.float64)
    folds = _folds(targets, are_classes)
    left_out = np.concatenate([np.zeros(0, int), *map(np.flatnonzero, folds)])
    candidates = []
    for scales in column_scalings(rows):
        coordinates = _Coordinates.of(rows, scales)
        problem = _Problem(coordinates.values, coordinates.offset, targets, are_classes, starts)
        choice = _choose(problem, folds) if folds else _Choice(0, _USUAL_PENALTY, 1, targets[:0])
        candidates.append((choice, problem, coordinates, scales))

    choice, problem, coordinates, scales = min(candidates, key=lambda each: each[0].loss)
    solution = choice.sharpness * problem.solve(choice.penalty)
    head = coordinates.head(solution[:-1], solution[-1] + problem.constant)
    return LinearFit(head, scales, left_out, choice.outputs, int(np.sum(folds[:1])))


def _choose(whole: "_Problem", folds: list[np.ndarray]) -> _Choice:
    """Lower the penalty until the loss on left-out rows has stopped falling."""
    parts = [(whole.take(~out), whole.take(out)) for out in folds]
    truth = np.concatenate([held.targets for _, held in parts])
    starts = np.concatenate([held.starts + fitted.constant for fitted, held in parts])
    penalties = _LOGISTIC_PENALTIES if whole.are_classes else _RIDGE_PENALTIES
    best, n_misses = None, 0
    for penalty in penalties.tolist():
        moves = np.concatenate([held.moves(fitted.solve(penalty)) for fitted, held in parts])
        loss, sharpness = float(np.mean((starts + moves - truth) ** 2)), 1.0
        if whole.are_classes:
            loss, sharpness = best_sharpness(moves, truth, starts)
        n_misses += 1
        if best is None or loss < best.loss:
            best, n_misses = _Choice(loss, penalty, sharpness, starts + sharpness * moves), 0
        if n_misses >= _PATIENCE:
            break
    assert best is not None
    return best


def best_sharpness(
    logits: np.ndarray, truth: np.ndarray, offsets: np.ndarray | float = 0.0
) -> tuple[float, float]:
    """Return the least log-loss that a factor on the logits gives, and that factor.

    One row's worth of each target is spread over all classes. Otherwise a few rows that were all
    right would make the model certain.
    """
    doubt = 1 / (len(truth) + 2)
    smoothed = (1 - doubt) * truth + doubt / truth.shape[1]

    def loss(log_factor: float) -> float:
        logs = log_softmax(np.exp(log_factor) * logits + offsets, axis=1)
        return float(-(smoothed * logs).sum(1).mean())

    best = minimize_scalar(loss, bounds=(-2.0, 5.0), method="bounded", options={"xatol": 1e-3})
    return float(best.fun), float(np.exp(best.x))


class _Problem:
    """One set of rows to fit, under ever lower penalties. Each solution starts from the last."""

    def __init__(
        self,
        values: Any,
        offset: np.ndarray,
        targets: np.ndarray,
        are_classes: bool,
        starts: np.ndarray | None,
    ) -> None:
        self.values, self.offset, self.targets = values, offset, targets
        self.are_classes, self._given_starts = are_classes, starts
        self.starts = np.zeros_like(targets) if starts is None else starts
        self.constant = np.zeros(targets.shape[1])  # The best one, which is not penalised.
        if starts is None:
            self.constant = _log_shares(targets) if are_classes else targets.mean(0)
        self._sums_of_squares = len(targets) * np.append(_variances(values), 1)
        self._solution = np.zeros((values.shape[1] + 1, targets.shape[1]))

    def take(self, mask: np.ndarray) -> "_Problem":
        """Return the problem of these rows alone."""
        starts = None if self._given_starts is None else self.starts[mask]
        values, targets = self.values[mask], self.targets[mask]
        return _Problem(values, self.offset, targets, self.are_classes, starts)

    def moves(self, solution: np.ndarray) -> np.ndarray:
        """Return what a solution adds to the rows' outputs."""
        return self.values @ solution[:-1] + (solution[-1] - self.offset @ solution[:-1])

    def solve(self, penalty: float) -> np.ndarray:
        """Return the slopes (coordinates, outputs), and below them the bias."""
        n_outputs, starts = self.targets.shape[1], self.starts + self.constant
        curvature = min(1, 10 * penalty**0.5) / (4 * n_outputs) if self.are_classes else 1
        # In these units, the loss bends about alike in all directions.
        units = (curvature * self._sums_of_squares + penalty)[:, None] ** -0.5

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            solution = units * flat.reshape(-1, n_outputs)
            loss, residuals = self._loss(starts + self.moves(solution))
            total = residuals.sum(0)
            gradient = np.vstack([self.values.T @ residuals - np.outer(self.offset, total), total])
            loss += penalty * np.square(solution).sum() / 2
            return loss, (units * (gradient + penalty * solution)).ravel()

        options = {"maxiter": _MOST_STEPS, "ftol": 1e-5 if self.are_classes else 1e-10, "maxcor": 5}
        start = (self._solution / units).ravel()
        best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        self._solution = units * best.x.reshape(-1, n_outputs)
        return self._solution

    def _loss(self, outputs: np.ndarray) -> tuple[float, np.ndarray]:
        if not self.are_classes:
            return np.square(outputs - self.targets).sum() / 2, outputs - self.targets
        logs = log_softmax(outputs, axis=1)
        return -np.vdot(self.targets, logs), np.exp(logs) - self.targets


def _folds(targets: np.ndarray, are_classes: bool) -> list[np.ndarray]:
    """Return masks of the rows to leave out in turn. A class's only row is never among them."""
    classes = targets.argmax(1) if are_classes else np.zeros(len(targets), int)
    shuffled = np.random.default_rng(0).permutation(len(targets))
    order = shuffled[np.argsort(classes[shuffled], kind="stable")]
    order = order[np.bincount(classes)[classes[order]] > 1]
    masks = [np.isin(np.arange(len(targets)), order[n::_N_FOLDS]) for n in range(_N_FOLDS)]
    n_folds = -(-_N_FOLDS * _ENOUGH_LEFT_OUT // len(targets))
    return [mask for mask in masks[:n_folds] if mask.any()]


def column_scalings(rows: Any) -> Iterator[np.ndarray]:
    """Yield factors for the columns: each its own, and one for all, which keeps their angles.

    Rows of length 1, such as embeddings, get only the latter.
    """
    variances = _variances(rows)
    varies = variances > 1e-14 * np.square(_column_means(rows))
    if not are_unit_rows(rows):
        yield varies / np.sqrt(np.where(varies, variances, 1) * max(1, varies.sum()))
    yield varies / np.sqrt(variances.sum() or 1.0)


def are_unit_rows(rows: Any) -> bool:
    """Return whether nearly all rows have length 1."""
    return bool(np.mean(np.abs(np.asarray(_squared(rows).sum(1)) - 1) < 0.02) > 0.9)


def _main_axes(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the roots of the eigenvalues that are more than rounding, and their eigenvectors."""
    values, vectors = np.linalg.eigh(gram)
    is_real = values > 1e-10
    return np.sqrt(values[is_real]), vectors[:, is_real]


def _log_shares(targets: np.ndarray) -> np.ndarray:
    counts = np.maximum(targets.sum(0), 0.5)  # A shared head may have a class that no row has.
    return np.log(counts / counts.sum())


def _variances(rows: Any) -> np.ndarray:
    if not sparse.issparse(rows):
        return rows.var(0)
    return np.maximum(_column_means(_squared(rows)) - _column_means(rows) ** 2, 0)


def _column_means(rows: Any) -> np.ndarray:
    return np.asarray(rows.mean(0)).ravel()


def _squared(rows: Any) -> Any:
    return rows.power(2) if sparse.issparse(rows) else np.square(rows)


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix
