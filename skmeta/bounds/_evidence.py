"""From measured losses to a `Certificate`: the one place that picks and combines bounds."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import numpy as np

from ._betting import even_betting
from ._certificate import SCALED_LOSS, Certificate, CertificateWarning
from ._checks import check_count, check_delta
from ._choice import choose_inequality
from ._dirichlet import MOST_SAMPLES
from ._held_out import binomial_bound, held_out_bound
from ._inequality import Inequality
from ._kl import kl_inverse
from ._pac_bayes import log_form_bound, monte_carlo_bounds, pac_bayes_budget
from ._stability import cross_entropy_range, error_from_scaled_loss

# "held-out" samples are i.i.d. "held-out rows" fill a quota for each class. With "stages", each
# sample was scored by a model trained on earlier ones.
Kind = Literal["held-out", "held-out rows", "stages", "draw", "gibbs"]
_MONTE_CARLO_SHARE = 0.2  # Of delta.


@dataclass(frozen=True)
class Refusal:
    """Stands in for `Evidence` where no certificate can be given."""

    reason: str  # With what to do about it.

    def certificate(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(self.reason)


@dataclass(frozen=True, eq=False)
class Evidence:
    """All that a certificate needs, at any ``delta``."""

    kind: Kind
    losses: np.ndarray  # (passes, tasks); only "gibbs" has more than one pass.
    groups: np.ndarray  # For each task, the independent sample that it is part of: 0, 1, ...
    about: str  # Completes "the expected error on ...".
    chance: float  # The loss of guessing, on the scale of `losses`.
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    divergence: float = 0.0
    stopped: bool = False  # A stopping rule set the number of groups.
    per_row: bool = False  # The samples are rows, not tasks.
    stability: float = 0.0
    loss_scale: tuple[int, float] | None = None  # Classes and logit norm of a scaled loss.
    published: dict[str, Any] | None = None  # The arguments of a baseline's own bound.
    loss: str = "error"
    cap: float | None = None  # Of a loss in the target's units; `losses` are divided by it.
    capped_share: float | None = None
    queries: str = ""  # How many rows a task's loss was measured on, in words.
    level_warnings: tuple[str, ...] = ()  # These concern only a share of bad tasks.
    first_release: bool = False  # Stored by it, so it keeps that release's inequalities.

    def certificate(
        self,
        delta: float,
        n_candidates: int = 1,
        error_above: float | None = None,
        *,
        elementary: bool = False,
    ) -> Certificate:
        check_delta(delta)
        check_count(1, n_candidates=n_candidates)
        losses, loss, subject = self._loss(error_above)
        sizes, samples = np.bincount(self.groups), self.group_means(losses)
        is_row_error = self.per_row and self.loss == "error"
        are_coins = (error_above is not None or is_row_error) and sizes.max() == 1
        own_delta = float(delta) / n_candidates
        bound, kl_bound, method = self._bound(samples, own_delta, are_coins, elementary)
        stability = float(self.stability)  # A float32 would round the sum, perhaps down.
        value, empirical = min(1.0, bound + stability), float(samples.mean())

        notes = self.warnings + (() if error_above is None else self.level_warnings)
        for text in notes:
            warnings.warn(text, CertificateWarning, stacklevel=3)
        cap = self.cap if error_above is None else None
        unit = cap or 1.0
        if error_above is None and value >= (guessing := self._loss_of_guessing()):
            guess = "always answering the mean" if cap else "guessing at random"
            notes += (f"This is no better than {guess}, whose {loss} is {unit * guessing:.3g}.",)
        if delta > 0.5:
            notes += ("delta is the chance of failure. For 95% confidence, pass delta=0.05.",)
        error_bound = error_from_scaled_loss(value, *self.loss_scale) if self.loss_scale else value
        return Certificate(
            unit * value,
            subject=subject,
            delta=float(delta),
            empirical=unit * empirical,
            complexity=unit * (bound - empirical),
            stability=min(stability, 1 - bound),
            n=len(sizes),
            n_candidates=int(n_candidates),
            loss=loss,
            method=method + (", plus uniform stability" if self.loss_scale else ""),
            divergence=float(self.divergence),
            kl_bound=unit * min(1.0, kl_bound + stability),
            error_bound=error_bound if error_above is None and not self.cap else None,
            cap=cap,
            capped_share=self.capped_share if cap else None,
            assumptions=self.assumptions + _choices(n_candidates, error_above),
            warnings=notes,
        )

    def inequality(self, elementary: bool = False) -> Inequality:
        """What this design allows, whatever the losses. ``elementary``: nothing from a preprint.

        With stages it bounds only a mean of losses fixed in advance: no ratio and no threshold.
        """
        if self.kind == "gibbs":
            raise ValueError("This needs one set of weights. Fit with predictor='draw'.")
        if self.first_release:
            return even_betting(self.divergence)
        return choose_inequality(
            int(self.groups.max()) + 1,
            stopped=self.stopped,
            identical=self.kind == "held-out",
            divergence=self.divergence if self.kind == "draw" else None,
            elementary=elementary,
        )

    def group_means(self, values: np.ndarray) -> np.ndarray:
        """From one column for each task to one for each independent sample."""
        sums = np.stack([np.bincount(self.groups, row) for row in values])
        return sums / np.bincount(self.groups)

    def _loss(self, error_above: float | None) -> tuple[np.ndarray, str, str]:
        if error_above is None:
            if self.loss_scale:
                return self.losses, SCALED_LOSS, f"the expected {SCALED_LOSS} on {self.about}"
            capping = f", capped at {self.cap:g} for each row," if self.cap else ""
            return self.losses, self.loss, f"the expected {self.loss}{capping} on {self.about}"
        if not 0 <= error_above <= (self.cap or 1):
            raise ValueError(
                f"error_above must lie in [0, {self.cap or 1:g}]; got {error_above!r}."
            )
        if self.loss_scale or self.per_row:
            raise ValueError(
                "error_above counts tasks by their error on query rows, which this certificate did "
                "not measure. Fit on tasks with bound='query', or pass held-out tasks to certify."
            )
        level = f"{100 * error_above:g}%"
        if self.cap:
            level = f"{error_above:g} (each row's capped at {self.cap:g})"
        queries = self.queries or "as many query rows as these had"
        return (
            (self.losses > error_above / (self.cap or 1)).astype(np.float64),
            f"{self.loss} above {level}",
            f"the chance of a measured {self.loss} above {level}, over {queries}, on {self.about}",
        )

    def _bound(
        self, samples: np.ndarray, delta: float, are_coins: bool, elementary: bool
    ) -> tuple[float, float, str]:
        """The bound, the plain kl-inverse beside it, and the method's name."""
        if self.kind in ("gibbs", "draw"):
            return self._pac_bayes_bound(samples, delta)
        n = samples.shape[1]
        plain = held_out_bound(float(samples.mean()), n, delta)
        if self.kind == "held-out rows":  # On coins of unequal bias, no mixture of bets beats it.
            return plain, plain, "held-out rows, kl-inverse"
        design = "held-out rows" if self.per_row else "held-out tasks"
        if self.kind == "stages":
            design = "stages"
        elif are_coins and not self.stopped:
            return binomial_bound(int(samples.sum()), n, delta), plain, f"{design}, binomial"
        inequality = self.inequality(elementary)
        return inequality.bound(samples[0], delta), plain, f"{design}, {inequality.name}"

    def _pac_bayes_bound(self, samples: np.ndarray, delta: float) -> tuple[float, float, str]:
        n = samples.shape[1]
        if self.kind == "gibbs":
            sampling = _MONTE_CARLO_SHARE * delta
            budget = pac_bayes_budget(self.divergence, n, delta - sampling, stopped=self.stopped)
            plain, log_form = monte_carlo_bounds(samples, budget, sampling)
            return min(plain, log_form), plain, "PAC-Bayes, a draw per task"
        budget = pac_bayes_budget(self.divergence, n, delta, stopped=self.stopped)
        plain = kl_inverse(float(samples.mean()), budget)
        # On the coins that rows are, and on very many tasks, fixed bets gain nothing.
        if self.first_release or self.per_row or (n > MOST_SAMPLES and not self.stopped):
            return min(plain, log_form_bound(samples[0], budget)), plain, "PAC-Bayes, one draw"
        bound = self.inequality().bound(samples[0], delta)
        return bound, plain, "PAC-Bayes, one draw, weighted bets"

    def _loss_of_guessing(self) -> float:
        if self.loss_scale is None:
            return self.chance
        low, high = cross_entropy_range(*self.loss_scale)
        return (math.log(self.loss_scale[0]) - low) / (high - low)


def _choices(n_candidates: int, error_above: float | None) -> tuple[str, ...]:
    choice = (
        "This fit was not chosen among others by its results on these samples."
        if n_candidates == 1
        else f"This fit was chosen among at most {n_candidates} candidates, listed in advance."
    )
    if error_above is None:
        return (choice,)
    return choice, "The level was fixed in advance; a new task has as many query rows as these."
