"""From measured losses to a `Certificate`: the one place that picks and combines bounds."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import numpy as np

from .base import Inequality, check_count, check_delta
from .betting import even_betting
from .certificate import Certificate, CertificateWarning
from .dirichlet import MOST_SAMPLES
from .kl import binomial_bound, held_out_bound, kl_inverse
from .pac_bayes import log_form_bound, monte_carlo_bounds, pac_bayes_budget
from .planning import choose_inequality
from .stability import cross_entropy_range, error_from_scaled_loss
from .wording import SCALED_LOSS, Form

# "held-out" samples are i.i.d. "held-out rows" fill a quota for each class. With "stages", each
# sample was scored by a model trained on earlier ones.
Kind = Literal["held-out", "held-out rows", "stages", "draw", "gibbs"]
_MONTE_CARLO_SHARE = 0.2  # Of delta.
_ROUNDING = 1e-12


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
    overweight: float = 1.0  # The most that a stage's share of new tasks exceeds its samples'.
    guess: str = ""  # The rule whose loss is `chance`, if it is not the usual one.
    remarks: tuple[str, ...] = ()
    # For a loss other than the default:
    totals: np.ndarray | None = None  # Of each task. The bound is then on E losses / E totals.
    limits: tuple[float, float] | None = None
    form: Form | None = None
    phrase: str = ""  # Is followed by "on" and `about`.
    # Of other ways to use the model. The largest bound holds for all, as it does for the worst.
    other_uses: tuple["Evidence", ...] = ()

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
        words: dict[str, Any] = {
            "about": self.about,
            "remarks": self.remarks,
            "assumptions": self.assumptions,
        }
        uses = [self, *(replace(use, warnings=self.warnings, **words) for use in self.other_uses)]
        found = [use._certificate(delta, n_candidates, error_above, elementary) for use in uses]
        for text in self.warnings + (() if error_above is None else self.level_warnings):
            warnings.warn(text, CertificateWarning, stacklevel=3)
        return max(found)

    def _certificate(
        self, delta: float, n_candidates: int, error_above: float | None, elementary: bool
    ) -> Certificate:
        asked = self if error_above is None else self._share_above(error_above)
        sizes = np.bincount(self.groups)
        is_row_error = self.per_row and self.loss == "error"
        are_coins = (error_above is not None or is_row_error) and sizes.max() == 1
        own_delta = float(delta) / n_candidates
        empirical, bound, kl_bound, method = asked._measured(own_delta, are_coins, elementary)
        stability = float(self.stability)  # A float32 would round the sum, perhaps down.
        value = min(1.0, bound + stability)

        notes = asked.warnings + asked._if_no_better(value)
        if delta > 0.5:
            notes += ("delta is the chance of failure. For 95% confidence, pass delta=0.05.",)
        error_bound = value if asked.loss == "error" else None
        if self.loss_scale:
            error_bound = error_from_scaled_loss(value, *self.loss_scale)
        low, high = asked.range
        return Certificate(
            asked._in_units(value),
            subject=f"{asked._phrase()} on {self.about}",
            delta=float(delta),
            empirical=asked._in_units(empirical),
            complexity=(high - low) * (bound - empirical),
            stability=min(stability, 1 - bound),
            n=len(sizes),
            n_candidates=int(n_candidates),
            loss=asked._name(),
            method=method + (", plus uniform stability" if self.loss_scale else ""),
            divergence=float(self.divergence),
            kl_bound=asked._in_units(min(1.0, kl_bound + stability)),
            error_bound=error_bound,
            cap=asked.cap,
            capped_share=asked.capped_share,
            limits=(low, high) if self.totals is None else None,
            form=asked.form or ("number" if asked.cap else "rate"),
            remarks=self.remarks,
            assumptions=self.assumptions + _choices(n_candidates, error_above),
            warnings=notes,
        )

    @property
    def range(self) -> tuple[float, float]:
        """What 0 and 1 in `losses` stand for."""
        return self.limits or (0.0, self.cap or 1.0)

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

    def _in_units(self, value: float) -> float:
        low, high = self.range
        return low + (high - low) * value

    def _name(self) -> str:
        return SCALED_LOSS if self.loss_scale else self.loss

    def _phrase(self) -> str:
        capping = f", capped at {self.cap:g} for each row," if self.cap else ""
        return self.phrase or f"the expected {self._name()}{capping}"

    def _if_no_better(self, value: float) -> tuple[str, ...]:
        guessing = self._loss_of_guessing()
        if value < guessing:
            return ()
        guess = self.guess or ("always answering the mean" if self.cap else "guessing at random")
        figure = f"{self._name()} is {self._in_units(guessing):.3g}"
        if self.form == "complement":
            figure = f"{self.loss.removeprefix('1 - ')} is {1 - guessing:.3g}"
        return (f"This is no better than {guess}, whose {figure}.",)

    def _share_above(self, level: float) -> "Evidence":
        """The evidence about the share of tasks whose loss exceeds ``level``."""
        low, high = self.range
        if not low <= level <= high:
            raise ValueError(f"error_above must lie in [{low:g}, {high:g}]; got {level!r}.")
        if self.loss_scale or self.per_row:
            raise ValueError(
                "error_above counts tasks by their error on query rows, which this certificate did "
                "not measure. Fit on tasks with bound='query', or pass held-out tasks to certify."
            )
        if self.totals is not None:
            raise ValueError(
                f"error_above needs a loss that every task has, and {self.loss!r} is undefined on "
                "some. Leave out one of the two."
            )
        text = f"{level:g}" if self.form == "number" else f"{100 * level:g}%"
        if self.cap:
            text = f"{level:g} (each row's capped at {self.cap:g})"
        queries = self.queries or "as many query rows as these had"
        # A sum of weights may round a loss that equals the level to just above it.
        is_above = self.losses > (level - low) / (high - low) + (_ROUNDING if self.limits else 0)
        return replace(
            self,
            losses=is_above.astype(np.float64),
            loss=f"{self.loss} above {text}",
            phrase=f"the chance of a measured {self.loss} above {text}, over {queries},",
            warnings=self.warnings + self.level_warnings,
            chance=math.inf,
            cap=None,
            capped_share=None,
            limits=None,
            form="rate",
        )

    def _measured(
        self, delta: float, are_coins: bool, elementary: bool
    ) -> tuple[float, float, float, str]:
        """The measured loss, and then as `_bound`."""
        samples = self.group_means(self.losses)
        if self.totals is None:
            return float(samples.mean()), *self._bound(samples, delta, are_coins, elementary)
        (totals,) = self.group_means(self.totals[None])
        parts = np.minimum(samples[0], totals)
        measured = float(parts.sum() / totals.sum()) if totals.any() else 1.0
        inequality = self.inequality(elementary)
        return measured, inequality.bound(parts, delta, totals), 1.0, f"ratio, {inequality.name}"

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
        inequality = self.inequality(elementary)
        if self.kind == "stages":
            bound = min(1.0, self.overweight * inequality.bound(samples[0], delta))
            return bound, plain, f"stages, {inequality.name}"
        if are_coins and not self.stopped:
            return binomial_bound(int(samples.sum()), n, delta), plain, f"{design}, binomial"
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
