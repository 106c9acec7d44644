"""`Evidence`: measured losses, with all else that it takes to make a certificate at any delta."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

import numpy as np

from .._warnings import warn
from ..bounds import wording
from ..bounds.base import check_count, check_delta
from ..bounds.certificate import Certificate, CertificateWarning, make_certificate
from ..bounds.claim import Bound, Claim
from ..bounds.stability import error_from_scaled_loss
from ..bounds.thresholds import calibration_factor, calibration_factor_of_means
from ..losses.base import Guess
from .designs import Design, MeanBound

Given = TypeVar("Given")
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Refusal:
    """Stands in for what a model cannot give, and says why and what to do about it."""

    reason: str


def required(value: Given | Refusal) -> Given:
    """Return the value, or raise the refusal that stands in for it."""
    if isinstance(value, Refusal):
        raise ValueError(value.reason)
    return value


@dataclass(frozen=True)
class Doubts:
    """Signs that an assumption is broken, each as the text of a warning."""

    general: tuple[str, ...] = ()
    of_levels: tuple[str, ...] = ()  # These are given only with ``error_above``.
    # Of a stored fit that did not look for earlier steps. `get_certificate` does, and drops these.
    of_steps: tuple[str, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        """Those that concern the expected loss."""
        return self.of_steps + self.general

    def warn(self) -> None:
        """Give each of the `warnings`."""
        for text in self.warnings:
            warn(text, CertificateWarning)

    def also(self, *texts: str) -> "Doubts":
        """Return these doubts with further general ones, each only once."""
        return replace(self, general=tuple(dict.fromkeys(self.general + texts)))


@dataclass(frozen=True, eq=False, kw_only=True)
class CertifiedSamples:
    """What is known of a bound's samples before their losses are measured."""

    claim: Claim
    design: Design
    groups: np.ndarray  # For each task, the independent sample that it is part of: 0, 1, ...
    doubts: Doubts = field(default_factory=Doubts)
    guess: Guess | None = None  # What the bound should beat, in the units of the claim.

    @property
    def n(self) -> int:
        """The number of independent samples."""
        return int(self.groups.max()) + 1

    def group_means(self, values: np.ndarray) -> np.ndarray:
        """Average the last axis, which has a value for each task, within each sample."""
        sums = [np.bincount(self.groups, row) for row in np.atleast_2d(values)]
        return np.reshape(sums, (*values.shape[:-1], -1)) / np.bincount(self.groups)

    def with_claim(self, **changes: Any) -> Self:
        """Return a copy with these fields of the claim changed."""
        return replace(self, claim=replace(self.claim, **changes))

    def with_proviso(self, part: str | None) -> Self:
        """Return a copy whose claim assumes that ``part``, if any, never saw these samples."""
        return replace(self, claim=self.claim.with_proviso(part))

    def with_losses(self, losses: np.ndarray, **details: Any) -> "Evidence":
        """Return the evidence that these losses give. ``details`` are other fields of it."""
        known = {part.name: getattr(self, part.name) for part in fields(CertifiedSamples)}
        return Evidence(losses=losses, **known | details)


@dataclass(frozen=True, eq=False, kw_only=True)
class Evidence(CertifiedSamples):
    """Samples together with their losses, as shares of the range between the claim's limits."""

    losses: np.ndarray  # (passes, tasks). Only a draw per task has more than one pass.
    totals: np.ndarray | None = None  # Of each task. The bound is then on E losses / E totals.
    stability: float = 0.0  # Is added to the bound, if support rows were scored too.
    capped_share: float | None = None  # Of the measured errors.
    # The same claim measured under other ways to use the model. The worst bound holds for all.
    other_scenarios: tuple["Evidence", ...] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.groups.max() < len(self.groups) == self.losses.shape[1]:
            raise ValueError("the certificate's groups do not match its losses")

    def certificate(
        self,
        delta: float,
        n_candidates: int = 1,
        error_above: float | None = None,
        *,
        elementary: bool = False,
    ) -> Certificate:
        """Bound the expected loss, or the share of tasks whose loss is over ``error_above``."""
        check_delta(delta)
        check_count(1, n_candidates=n_candidates)
        claim = replace(self.claim, n_candidates=int(n_candidates))
        claim = claim.with_condition("candidates are counted")

        scenarios = [
            replace(scenario, claim=replace(claim, loss=scenario.claim.loss), doubts=self.doubts)
            for scenario in (self, *self.other_scenarios)
        ]
        if error_above is not None:
            scenarios = [scenario._share_above(error_above) for scenario in scenarios]
        certificates = [scenario._certificate(float(delta), elementary) for scenario in scenarios]
        scenarios[0].doubts.warn()  # All scenarios share their doubts.
        return max(certificates)

    def _certificate(self, delta: float, elementary: bool) -> Certificate:
        claim = self.claim
        measured, mean_bound = self._bound_on_mean(delta / claim.n_candidates, elementary)
        stability = float(self.stability)  # A float32 would round the sum, perhaps down.
        share = min(1.0, mean_bound.value + stability)

        method = mean_bound.method
        error_bound = share if claim.is_about_error_rate else None
        if claim.loss.scaling:
            method += ", plus uniform stability"
            error_bound = error_from_scaled_loss(share, *claim.loss.scaling)

        low, high = claim.limits
        bound = Bound(
            value=claim.in_units(share),
            measured=claim.in_units(measured),
            complexity=(high - low) * (mean_bound.value - measured),
            stability=min(stability, 1 - mean_bound.value),
            kl_value=claim.in_units(min(1.0, mean_bound.kl_value + stability)),
            method=method,
            delta=delta,
            n=self.n,
            divergence=float(self.design.divergence),
            error_bound=error_bound,
            capped_share=self.capped_share,
        )
        warnings = self.doubts.warnings + _warning_if_no_better(claim, bound, self.guess)
        if delta > 0.5:
            warnings += ("delta is the chance of failure. For 95% confidence, pass delta=0.05.",)
        return make_certificate(claim, bound, warnings)

    def _bound_on_mean(self, delta: float, elementary: bool) -> tuple[float, MeanBound]:
        """Return the measured mean or ratio of the samples' losses, and a bound on the true one."""
        losses = self.group_means(self.losses)
        if self.totals is None:
            is_row_error = self.design.per_row and self.claim.is_about_error_rate
            is_zero_or_one = is_row_error or self.claim.level is not None
            has_one_task_per_group = self.n == len(self.groups)
            are_coins = is_zero_or_one and has_one_task_per_group
            return float(losses.mean()), self.design.bound(losses, delta, are_coins, elementary)

        totals = self.group_means(self.totals)
        parts = np.minimum(losses[0], totals)
        measured = float(parts.sum() / totals.sum()) if totals.any() else 1.0
        inequality = self.design.inequality(self.n, elementary)
        value = inequality.bound(parts, delta, totals)
        return measured, MeanBound(value, 1.0, f"ratio, {inequality.name}")

    def _share_above(self, level: float) -> "Evidence":
        """Return the evidence about the share of tasks whose loss exceeds ``level``."""
        claim = self.claim
        low, high = claim.limits
        if not low <= level <= high:
            raise ValueError(f"error_above must lie in [{low:g}, {high:g}]; got {level!r}.")
        if claim.loss.scaling or self.design.per_row:
            raise ValueError(
                "error_above counts tasks by their error on query rows, which this certificate did "
                "not measure. Fit on tasks with bound='query', or pass held-out tasks to certify."
            )
        if self.totals is not None:
            raise ValueError(
                f"error_above needs a loss that every task has, and {claim.loss.name!r} is "
                "undefined on some. Leave out one of the two."
            )

        # A sum of weights may round a loss that equals the level to just above it.
        is_above = self.losses > (level - low) / (high - low) + _ROUNDING
        return replace(
            self,
            claim=replace(claim, level=float(level)).with_condition("level is fixed"),
            losses=is_above.astype(np.float64),
            doubts=self.doubts.also(*self.doubts.of_levels),
            guess=None,
            capped_share=None,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class CalibratedEvidence:
    """How held-out tasks did for their difficulty, which bounds the loss of one task like them."""

    claim: Claim
    doubts: Doubts
    guess: Guess | None
    # One for each held-out task, each of a group of its own:
    n_errors: np.ndarray  # For a regressor, the sum of the capped errors over the cap.
    n_queries: np.ndarray
    n_support: np.ndarray
    difficulties: np.ndarray
    difficulty: float = math.nan  # Of the task to certify, once there is one.

    def certificate(self, delta: float, n_candidates: int = 1) -> Certificate:
        """Bound the expected loss on new rows of the one task."""
        check_delta(delta)
        check_count(1, n_candidates=n_candidates)
        claim = replace(self.claim, n_candidates=int(n_candidates))
        share = min(1.0, self._factor(float(delta) / n_candidates) * self.difficulty)
        usual_factor = np.mean(self.n_errors / self.n_queries / self.difficulties)
        typical = min(share, float(self.difficulty * usual_factor))

        bound = Bound(
            value=claim.in_units(share),
            measured=claim.in_units(typical),
            complexity=claim.in_units(share - typical),
            kl_value=claim.limits[1],
            method="calibrated on held-out tasks",
            delta=float(delta),
            n=len(self.n_errors),
            error_bound=share if claim.is_about_error_rate else None,
        )
        self.doubts.warn()
        warnings = self.doubts.warnings + _warning_if_no_better(claim, bound, self.guess)
        return make_certificate(claim, bound, warnings)

    def _factor(self, delta: float) -> float:
        """Return the most that a new task's loss, as a share, can be over its difficulty."""
        if self.claim.is_about_error_rate:
            # A quota for each class cannot be told from a random sample. This form covers both.
            factor = calibration_factor(
                self.n_errors, self.n_queries, self.difficulties, delta, quotas=True
            )
        else:
            means = self.n_errors / self.n_queries
            factor = calibration_factor_of_means(means, self.n_queries, self.difficulties, delta)
        if factor == math.inf:
            raise ValueError(
                f"A calibrated bound at this delta needs {math.ceil(2 / delta - 1 - 1e-9):,} "
                f"certified groups, but fit had {len(self.n_errors):,}. Raise delta, or fit on "
                "more groups."
            )
        return factor


def _warning_if_no_better(claim: Claim, bound: Bound, guess: Guess | None) -> tuple[str, ...]:
    if guess is None or bound.value < guess.loss:
        return ()
    return (wording.no_better_than(claim, guess.rule, guess.loss),)


def guessing_at_random(error: float) -> Guess:
    """Return the guess that picks a class at random, and has this loss."""
    return Guess("guessing at random", float(error))
