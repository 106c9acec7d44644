"""How samples relate to the model that was scored on them, which decides the bound that holds.

The choice of an inequality never depends on the losses.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..bounds.base import Inequality
from ..bounds.dirichlet import MOST_SAMPLES
from ..bounds.kl import binomial_bound, held_out_bound, kl_inverse
from ..bounds.pac_bayes import log_form_bound, monte_carlo_bounds, pac_bayes_budget
from ..bounds.planning import choose_inequality
from ..losses.base import Loss

_MONTE_CARLO_SHARE = 0.2  # Of delta.


class MeanBound(NamedTuple):
    """An upper bound on the mean of losses in [0, 1]."""

    value: float
    kl_value: float  # What the plain kl-inverse gives.
    method: str


@dataclass(frozen=True, kw_only=True)
class Design(ABC):
    """A design knows which bound holds for its samples."""

    per_row: bool = False  # The samples are rows, not tasks.
    stopped: bool = False  # A stopping rule set their number.
    divergence: float = 0.0  # In nats, of a posterior that trained on them; 0 if none did.

    @abstractmethod
    def inequality(self, n: int, elementary: bool) -> Inequality:
        """Return the inequality for ``n`` samples. ``elementary`` avoids any from a preprint."""

    @abstractmethod
    def bound(
        self, losses: np.ndarray, delta: float, are_coins: bool, elementary: bool
    ) -> MeanBound:
        """Bound the expected loss from ``losses`` of shape (passes, samples).

        ``are_coins`` says that a loss can only be 0 or 1.
        """

    def is_exchangeable(self) -> bool:
        """Return whether, given the model, a new sample is just like a certified one."""
        return False

    def check_covers(self, loss: Loss) -> None:
        """Raise if these samples cannot certify the loss."""
        if self.per_row and not loss.is_mean_of_rows:
            raise ValueError(
                f"The loss {loss.name!r} is measured within tasks, and fit(X, y) has only rows. "
                "Use '1-recall' for each class, or 'brier'. For the AUC, pass pooled=True."
            )

    def check_calibrates(self) -> None:  # noqa: B027
        """Raise if these samples cannot calibrate sets, intervals or abstention."""


@dataclass(frozen=True, kw_only=True)
class HeldOut(Design):
    """Independent samples from one distribution, which the model never saw."""

    def inequality(self, n: int, elementary: bool) -> Inequality:
        return choose_inequality(n, stopped=self.stopped, elementary=elementary)

    def bound(
        self, losses: np.ndarray, delta: float, are_coins: bool, elementary: bool
    ) -> MeanBound:
        (samples,) = losses
        n = len(samples)
        kl_value = held_out_bound(float(samples.mean()), n, delta)
        name = "held-out rows" if self.per_row else "held-out tasks"
        if are_coins and not self.stopped:
            value = binomial_bound(int(samples.sum()), n, delta)
            return MeanBound(value, kl_value, f"{name}, binomial")
        inequality = self.inequality(n, elementary)
        return MeanBound(inequality.bound(samples, delta), kl_value, f"{name}, {inequality.name}")

    def is_exchangeable(self) -> bool:
        return not self.stopped


@dataclass(frozen=True, kw_only=True)
class HeldOutQuotas(Design):
    """Held-out rows that fill a quota for each class, and so differ in distribution."""

    def inequality(self, n: int, elementary: bool) -> Inequality:
        return choose_inequality(n, stopped=self.stopped, identical=False)

    def bound(
        self, losses: np.ndarray, delta: float, are_coins: bool, elementary: bool
    ) -> MeanBound:
        # On coins of unequal bias, no mixture of bets beats the kl-inverse.
        value = held_out_bound(float(losses.mean()), losses.shape[1], delta)
        return MeanBound(value, value, "held-out rows, kl-inverse")


@dataclass(frozen=True, kw_only=True)
class OneDraw(Design):
    """A posterior was trained on the samples, and the model is one draw from it.

    The divergence is ``log(posterior / prior)`` at that draw.
    """

    def inequality(self, n: int, elementary: bool) -> Inequality:
        return choose_inequality(n, stopped=self.stopped, divergence=self.divergence)

    def bound(
        self, losses: np.ndarray, delta: float, are_coins: bool, elementary: bool
    ) -> MeanBound:
        (samples,) = losses
        n = len(samples)
        budget = pac_bayes_budget(self.divergence, n, delta, stopped=self.stopped)
        kl_value = kl_inverse(float(samples.mean()), budget)
        if self.places_bets(n):
            value = self.inequality(n, elementary).bound(samples, delta)
            return MeanBound(value, kl_value, "PAC-Bayes, one draw, weighted bets")
        value = min(kl_value, log_form_bound(samples, budget))
        return MeanBound(value, kl_value, "PAC-Bayes, one draw")

    def places_bets(self, n: int) -> bool:
        """Return whether fixed bets are used. They gain nothing on rows, or on very many tasks."""
        return not self.per_row and (n <= MOST_SAMPLES or self.stopped)


@dataclass(frozen=True, kw_only=True)
class DrawPerTask(Design):
    """A posterior was trained on the samples, and each task gets its own draw from it.

    The divergence is the KL from posterior to prior. Each pass over the samples draws anew.
    """

    def inequality(self, n: int, elementary: bool) -> Inequality:
        raise ValueError("This needs one set of weights. Fit with predictor='draw'.")

    def bound(
        self, losses: np.ndarray, delta: float, are_coins: bool, elementary: bool
    ) -> MeanBound:
        delta_of_draws = _MONTE_CARLO_SHARE * delta
        budget = pac_bayes_budget(
            self.divergence, losses.shape[1], delta - delta_of_draws, stopped=self.stopped
        )
        kl_value, log_form = monte_carlo_bounds(losses, budget, delta_of_draws)
        return MeanBound(min(kl_value, log_form), kl_value, "PAC-Bayes, a draw per task")
