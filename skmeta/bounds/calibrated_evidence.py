"""From held-out tasks' errors and one task's difficulty to that task's `Certificate`."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from .base import check_count, check_delta
from .certificate import Certificate, CertificateWarning
from .thresholds import calibration_factor, calibration_factor_of_means


@dataclass(frozen=True, eq=False)
class CalibratedEvidence:
    # One for each held-out task, of a group of its own:
    n_errors: np.ndarray  # For a regressor, the sum of the capped errors over the cap.
    n_queries: np.ndarray
    n_support: np.ndarray
    difficulties: np.ndarray
    # For all:
    chance: float  # The loss of guessing, as a share of `cap`.
    cap: float | None  # Of a regressor's errors.
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]
    about: str = "new rows of this task"
    difficulty: float = math.nan  # Of the task to certify.

    def factor(self, delta: float, n_candidates: int = 1) -> float:
        """A new task's loss, as a share of ``cap``, is at most this times its difficulty."""
        check_delta(delta)
        check_count(1, n_candidates=n_candidates)
        own_delta = float(delta) / n_candidates
        rest = self.n_queries, self.difficulties, own_delta
        if self.cap:
            factor = calibration_factor_of_means(self.n_errors / self.n_queries, *rest)
        else:  # A quota for each class cannot be told from a random sample. This form covers both.
            factor = calibration_factor(self.n_errors, *rest, quotas=True)
        if factor == math.inf:
            raise ValueError(
                f"A calibrated bound at this delta needs {math.ceil(2 / own_delta - 1 - 1e-9):,} "
                f"certified groups, but fit had {len(self.n_errors):,}. Raise delta, or fit on "
                "more groups."
            )
        return factor

    def certificate(self, delta: float, n_candidates: int = 1, **_: Any) -> Certificate:
        share = min(1.0, self.factor(delta, n_candidates) * self.difficulty)
        typical = self.difficulty * np.mean(self.n_errors / self.n_queries / self.difficulties)
        empirical = min(share, float(typical))
        unit = self.cap or 1.0
        loss = "absolute error" if self.cap else "error"
        capping = f", capped at {self.cap:g} for each row," if self.cap else ""
        for text in self.warnings:
            warnings.warn(text, CertificateWarning, stacklevel=3)
        notes = tuple(self.warnings)
        if share >= self.chance:
            guess = "always answering the mean" if self.cap else "guessing at random"
            notes += (f"This is no better than {guess}, whose {loss} is {unit * self.chance:.3g}.",)
        return Certificate(
            unit * share,
            subject=f"the expected {loss}{capping} on {self.about}",
            delta=float(delta),
            empirical=unit * empirical,
            complexity=unit * (share - empirical),
            stability=0.0,
            n=len(self.n_errors),
            n_candidates=int(n_candidates),
            loss=loss,
            method="calibrated on held-out tasks",
            divergence=0.0,
            kl_bound=unit,
            error_bound=None if self.cap else share,
            cap=self.cap,
            limits=(0.0, unit),
            form="number" if self.cap else "rate",
            assumptions=tuple(self.assumptions),
            warnings=notes,
            remarks=(
                "Unlike a split of the support, that probability is over random tasks like the "
                f"{len(self.n_errors):,} held-out ones: it is no promise for an unusual task.",
            ),
        )
