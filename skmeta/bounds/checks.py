"""Argument checks for the formulas. Each comparison is written so that NaN fails it."""

import math

import numpy as np
from numpy.typing import ArrayLike


def check_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise ValueError(
            f"delta is the chance that a bound fails and must lie strictly between 0 and 1; got "
            f"{delta!r}. For 95% confidence pass delta=0.05."
        )


def check_unit(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise ValueError(f"{name} must lie in [0, 1]; got {value!r}.")


def check_at_least(least: float, /, **values: float) -> None:
    for name, value in values.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}; got {value!r}.")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite; got {value!r}.")


def check_count(least: int, /, **values: float) -> None:
    for name, value in values.items():
        if not (least <= value < math.inf and value == int(value)):
            raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def as_losses(losses: ArrayLike, ndim: int = 1) -> np.ndarray:
    array = np.asarray(losses, dtype=np.float64)
    if array.ndim != ndim or array.size == 0:
        raise ValueError(f"losses must be a non-empty {ndim}-D array; got shape {array.shape}.")
    if not np.all((array >= 0) & (array <= 1)):
        raise ValueError("Every loss must lie in [0, 1]. Use the error rate, or scale the loss.")
    return array
