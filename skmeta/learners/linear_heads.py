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


class _Choice(NamedTuple):
    loss: float  # On left-out rows.
    penalty: float
    sharpness: float = 1.0


def linear_head(rows: Any, targets: np.ndarray, are_classes: bool) -> np.ndarray:
    """Return the head (outputs, columns + 1) for these rows, whose last column is the bias.

    ``targets`` has the shape (rows, outputs), and is one-hot for classes.
    """
    rows = rows.astype(np.float64)
    penalties = _LOGISTIC_PENALTIES if are_classes else _RIDGE_PENALTIES
    folds = _folds(targets, are_classes)
    candidates = []
    for scales in _scalings(rows):
        coordinates = _Coordinates.of(rows, scales)
        choice = _Choice(0.0, _USUAL_PENALTY)
        if folds:
            choice = _choose(coordinates, targets, are_classes, folds, penalties)
        candidates.append((choice, coordinates))

    choice, coordinates = min(candidates, key=lambda candidate: candidate[0].loss)
    problem = _Problem(coordinates.values, coordinates.offset, targets, are_classes)
    slopes, bias = problem.solve(choice.penalty)
    if are_classes:  # Sharpening is for the evidence, and must not bend the classes' shares.
        shares = _log_shares(targets)
        slopes, bias = choice.sharpness * slopes, choice.sharpness * (bias - shares) + shares
    return coordinates.head(slopes, bias)


def _choose(
    coordinates: _Coordinates,
    targets: np.ndarray,
    are_classes: bool,
    folds: list[np.ndarray],
    penalties: np.ndarray,
) -> _Choice:
    """Lower the penalty until the loss on left-out rows has stopped falling."""
    values, offset = coordinates.values, coordinates.offset
    problems = [_Problem(values[~out], offset, targets[~out], are_classes) for out in folds]
    truth = np.concatenate([targets[out] for out in folds])
    shares = np.concatenate([np.tile(_log_shares(targets[~out]), (out.sum(), 1)) for out in folds])
    choices: list[_Choice] = []
    for penalty in penalties.tolist():
        parts = []
        for problem, out in zip(problems, folds, strict=True):
            slopes, bias = problem.solve(penalty)
            parts.append(values[out] @ slopes - offset @ slopes + bias)
        outputs = np.concatenate(parts)
        if are_classes:
            loss, sharpness = best_sharpness(outputs - shares, truth, shares)
        else:
            loss, sharpness = float(np.mean((outputs - truth) ** 2)), 1.0
        choices.append(_Choice(loss, penalty, sharpness))
        if min(choices) not in choices[-_PATIENCE:] and min(choices).loss < 0.99 * choices[0].loss:
            break
    return min(choices)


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

    def __init__(self, values: Any, offset: np.ndarray, targets: np.ndarray, are_classes: bool):
        self.values, self.offset, self.targets = values, offset, targets
        self.are_classes = are_classes
        self.sums_of_squares = len(targets) * _variances(values)
        self.start = _log_shares(targets) if are_classes else targets.mean(0)
        self.solution = np.zeros((values.shape[1] + 1, targets.shape[1]))

    def solve(self, penalty: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the slopes (coordinates, outputs) and the bias."""
        n_rows, n_outputs = self.targets.shape
        curvature = min(1, 10 * penalty**0.5) / (4 * n_outputs) if self.are_classes else 1
        # In these units, the loss bends about alike in all directions.
        units = (curvature * np.append(self.sums_of_squares, n_rows) + penalty)[:, None] ** -0.5

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            solution = units * flat.reshape(self.solution.shape)
            slopes, bias = solution[:-1], solution[-1]
            outputs = self.values @ slopes + (self.start + bias - self.offset @ slopes)
            loss, residuals = self._loss(outputs)
            total = residuals.sum(0)
            gradient = np.vstack([self.values.T @ residuals - np.outer(self.offset, total), total])
            loss += penalty * np.square(solution).sum() / 2
            return loss, (units * (gradient + penalty * solution)).ravel()

        options = {"maxiter": _MOST_STEPS, "ftol": 1e-5 if self.are_classes else 1e-10, "maxcor": 5}
        start = (self.solution / units).ravel()
        best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
        self.solution = units * best.x.reshape(self.solution.shape)
        return self.solution[:-1], self.start + self.solution[-1]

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


def _scalings(rows: Any) -> Iterator[np.ndarray]:
    """Yield factors for the columns: each its own, and one for all, which keeps their angles.

    Rows of one length, such as embeddings, get only the latter.
    """
    variances = _variances(rows)
    varies = variances > 1e-14 * np.square(_column_means(rows))
    lengths = np.asarray(_squared(rows).sum(1)).ravel()
    if np.mean(np.abs(lengths - np.median(lengths)) < 0.02 * np.median(lengths)) < 0.9:
        yield varies / np.sqrt(np.where(varies, variances, 1) * max(1, varies.sum()))
    yield varies / np.sqrt(variances.sum() or 1.0)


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
