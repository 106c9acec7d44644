"""Losses for numbers. Without a cap, one unseen task could have any effect on the mean."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..bounds.base import check_at_least, check_positive
from ..bounds.claim import ClaimedLoss
from ..tasks.predictions import Outcomes
from .base import Guess, Loss


class _OfErrors(Loss):
    """A loss that follows from the size of each row's error."""

    target = "numbers"

    @abstractmethod
    def _of_sizes(self, errors: np.ndarray) -> np.ndarray: ...

    def of_rows(self, rows: Any) -> np.ndarray:
        return self._of_sizes(np.abs(rows.answers - rows.truth))

    def best_guess(self, outcomes: Outcomes, shares: np.ndarray) -> Guess:
        truth = outcomes.truth
        median = np.quantile(truth, 0.5, weights=shares, method="inverted_cdf")
        guesses = [
            Guess(f"always answering the {name}", shares @ self._of_sizes(np.abs(truth - value)))
            for name, value in {"mean": shares @ truth, "median": median}.items()
        ]
        return min(guesses, key=lambda guess: guess.loss)


@dataclass(frozen=True)
class Capped(_OfErrors):
    """A loss in which an error counts at most as one of size ``cap``."""

    cap: float
    form = "number"

    def __post_init__(self) -> None:
        check_positive(cap=self.cap)

    @property
    def limits(self) -> tuple[float, float]:
        return 0.0, float(self._of_sizes(np.float64(self.cap)))  # type: ignore[arg-type]

    @property
    def claimed(self) -> ClaimedLoss:
        return replace(super().claimed, cap=self.limits[1])


@dataclass(frozen=True)
class AbsoluteError(Capped):
    """The size of a row's error, in the target's units, counting at most ``cap``.

    ``loss="absolute_error"`` chooses the cap for you.
    """

    name = "absolute error"

    def _of_sizes(self, errors: np.ndarray) -> np.ndarray:
        return np.minimum(errors, self.cap)


@dataclass(frozen=True)
class SquaredError(Capped):
    """The square of `AbsoluteError`: ``cap`` is in the target's units, and is squared too."""

    name = "squared error"

    def _of_sizes(self, errors: np.ndarray) -> np.ndarray:
        return np.minimum(errors, self.cap) ** 2


@dataclass(frozen=True)
class Tolerance(_OfErrors):
    """The share of rows whose prediction is off by more than ``size``, in the target's units."""

    size: float

    def __post_init__(self) -> None:
        check_at_least(0, size=self.size)

    @property
    def name(self) -> str:
        return f"share of errors above {self.size:g}"

    def _of_sizes(self, errors: np.ndarray) -> np.ndarray:
        return errors > self.size
