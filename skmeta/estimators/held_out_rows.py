"""Calibrating one adapted model on further labelled rows of its task.

Each row is a sample. The model never adapted to them, so a new row is exchangeable with them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

from .._warnings import warn
from ..bounds.base import Inequality, check_count
from ..bounds.certificate import CertificateWarning
from ..bounds.claim import CalibratedRow, Claim
from ..bounds.kl import binomial_bound
from ..bounds.thresholds import ANSWERED_SHARES, confidence_levels
from ..evidence.claims import doubts_of_copied_rows
from ..evidence.designs import HeldOut
from ..evidence.evidence import CertifiedSamples, Doubts, Evidence
from ..evidence.of_losses import DefaultLoss
from ..evidence.scoring import AlreadyPredicted, measure
from ..evidence.thresholds import MARGIN, check_promise, confidence_of, least_covering_score
from ..fitting.fitted import Fitted
from ..losses.base import Guess
from ..tasks.packed import PackedTasks
from ..tasks.predictions import Predicted, deviations_of, surprise_of
from ..tasks.summary import rows_are_distinctive

_SHARE_FOR_LEVELS = 0.1  # Of the rows. They fix the levels of confidence that the others test.
_PROOF = 1e-3  # Matches that are less likely than this by chance show reuse.
_DOUBT_OF_PAIRS = 0.05
_LEAST_SINGLE_SHARE = 0.25  # Of the distinct rows.


def check_held_out(fitted: Fitted, support: np.ndarray, held_out: PackedTasks) -> tuple[str, ...]:
    """Refuse calibration rows that the model has seen, and return any lesser doubts.

    ``support`` holds the hashes of the rows that it was adapted to.
    """
    hashes = held_out.hashes
    if are_reused(support, hashes):
        raise ValueError(
            f"The model was adapted to {np.isin(hashes, support).sum()} of these rows, so they "
            "cannot calibrate it. Split the labelled rows, adapt to one part, and calibrate on the "
            "other."
        )
    if fitted.seen.distinctive and fitted.seen.saw_support(held_out):
        raise ValueError(
            "The estimator saw these rows in fit, so they cannot calibrate it. Use rows that were "
            "left out of meta-training."
        )
    # In real traffic, popular rows repeat but most do not. In a copied or oversampled set, all do.
    counts = np.unique(hashes, return_counts=True)[1]
    is_distinctive = fitted.seen.distinctive or rows_are_distinctive(held_out)
    has_copies = is_distinctive and np.mean(counts == 1) < _LEAST_SINGLE_SHARE
    return (*fitted.seen.doubts(hashes), *doubts_of_copied_rows(hashes, has_copies))


def are_reused(seen: np.ndarray, new: np.ndarray) -> bool:
    """Return whether two sets of row hashes share more than independent draws would."""
    if not np.isin(new, seen).any():
        return False
    chance = min(_chance_of_single_matches(seen, new), _chance_of_single_matches(new, seen))
    return chance < _PROOF or np.array_equal(np.sort(new), np.sort(seen))


def _chance_of_single_matches(rows: np.ndarray, others: np.ndarray) -> float:
    """Return the chance that so many rows occur once here and once among independent others.

    A popular row recurs often, and a reused one just once. A further row meets exactly one equal as
    often as one of the others does, when it is left out: if it is one of a pair (Good 1953).
    """
    own, own_counts = np.unique(rows, return_counts=True)
    distinct, counts = np.unique(others, return_counts=True)
    n_matches = int(np.isin(own[own_counts == 1], distinct[counts == 1]).sum())
    of_one_row = binomial_bound(2 * int(np.sum(counts == 2)), len(others), _DOUBT_OF_PAIRS)
    return float(binom.sf(n_matches - 1, len(rows), of_one_row))


@dataclass(frozen=True, eq=False)
class HeldOutRows:
    """How the calibration rows turned out, in random order. It holds none of their features."""

    is_wrong: np.ndarray
    confidence: np.ndarray
    familiarity: np.ndarray
    # One for each true label of each row:
    rows: np.ndarray
    classes: np.ndarray
    surprise: np.ndarray
    is_multilabel: bool

    @classmethod
    def of(cls, predicted: Predicted, truth: np.ndarray, familiarity: np.ndarray) -> "HeldOutRows":
        """Score the rows. ``truth`` is a mask of their classes, shaped as the probabilities."""
        order = np.random.default_rng(0).permutation(len(truth))
        probabilities, truth = predicted.values[order], truth[order]
        if predicted.is_multilabel:
            is_wrong = ((probabilities > 0.5) != truth).any(1)
        else:
            is_wrong = ~truth[np.arange(len(truth)), probabilities.argmax(1)]
        rows, classes = np.nonzero(truth)
        return cls(
            is_wrong,
            confidence_of(predicted)[order],
            familiarity[order],
            rows,
            classes,
            surprise_of(probabilities[rows, classes]),
            predicted.is_multilabel,
        )

    def evidence(self, truth: np.ndarray, doubts: tuple[str, ...]) -> Evidence:
        """Return the evidence about a new row's error, given the mask that these were made from."""
        n_rows, n_classes = truth.shape
        n_missing = int((~truth.any(0)).sum())
        n_commonest = np.unique(np.packbits(truth, axis=1), axis=0, return_counts=True)[1].max()
        return Evidence(
            claim=Claim(CalibratedRow(n_rows, n_classes, n_missing, self.is_multilabel)),
            design=HeldOut(per_row=True),
            groups=np.arange(n_rows),
            doubts=Doubts(doubts),
            guess=Guess("always giving the commonest answer", 1 - int(n_commonest) / n_rows),
            losses=self.is_wrong[None].astype(np.float64),
        )


@dataclass(frozen=True, eq=False)
class HeldOutNumbers:
    """How a regressor's calibration rows turned out, in random order."""

    errors: np.ndarray  # Their sizes.
    deviations: np.ndarray
    familiarity: np.ndarray

    @classmethod
    def of(cls, predicted: Predicted, y: np.ndarray, familiarity: np.ndarray) -> "HeldOutNumbers":
        """Score the rows."""
        order = np.random.default_rng(0).permutation(len(y))
        errors = np.abs(y - predicted.values)
        return cls(errors[order], deviations_of(predicted)[order], familiarity[order])

    @property
    def confidence(self) -> np.ndarray:
        """As `confidence_of` gives it."""
        return -self.deviations


def numbers_evidence(
    predicted: Predicted, y: np.ndarray, loss: DefaultLoss, doubts: tuple[str, ...]
) -> Evidence:
    """Return the evidence about a new row's error, under a cap that these rows did not choose."""
    samples = CertifiedSamples(
        claim=Claim(CalibratedRow(len(y), 0, 0, False)),
        design=HeldOut(per_row=True),
        groups=np.arange(len(y)),
        doubts=Doubts(doubts),
    )
    measured = measure(AlreadyPredicted(predicted.row_by_row(y)), loss.measures())
    return loss.evidence(samples, measured[None])


@dataclass(frozen=True, eq=False)
class RowThresholds:
    """`Thresholds` from a model's own calibration rows, and one more for strangers."""

    held_out: HeldOutRows | HeldOutNumbers
    n_candidates: int = 1

    def __post_init__(self) -> None:
        check_count(1, n_candidates=self.n_candidates)

    def least_probabilities(
        self, classes: np.ndarray, alpha: float, delta: float | None, by_class: bool
    ) -> np.ndarray:
        held = self.held_out
        assert isinstance(held, HeldOutRows)
        if by_class:
            parts = [held.surprise[held.classes == number] for number in range(len(classes))]
        else:  # A set must hold every label of its row, so a row's least likely one counts.
            parts = [np.zeros(len(held.is_wrong))]
            np.maximum.at(parts[0], held.rows, held.surprise)
        surprises = np.array([self._largest_score(part, alpha, delta) for part in parts])

        n_unbounded = int(np.isinf(surprises).sum())
        if n_unbounded:
            which = f"{n_unbounded} classes are" if by_class else "every class is"
            warn(
                f"The calibration rows cannot show a coverage of {1 - alpha:.4g}, so {which} in "
                "every set. Raise alpha, or calibrate on more rows.",
                CertificateWarning,
            )
        return np.broadcast_to(np.exp(-(surprises + MARGIN)), len(classes))

    def half_width(self, alpha: float, delta: float | None) -> float:
        held = self.held_out
        assert isinstance(held, HeldOutNumbers)
        width = self._largest_score(held.errors / held.deviations, alpha, delta)
        if width == math.inf:
            warn(
                f"{len(held.errors)} calibration rows cannot show a coverage of {1 - alpha:.4g}, "
                "so the intervals are unbounded. Raise alpha, or calibrate on more rows.",
                CertificateWarning,
            )
        return (1 + MARGIN) * width

    def quantile_steps(self, levels: np.ndarray) -> np.ndarray:
        raise TypeError("A model of one task gives no quantiles.")

    def least_confidence(self, max_error: float, delta: float, tolerance: float | None) -> float:
        check_promise(max_error, delta, "max_error")
        level = self._certified_level(max_error, delta / self.n_candidates, tolerance)
        if level == math.inf:
            warn(
                f"No row is answered: {len(self.held_out.familiarity)} calibration rows cannot "
                f"certify an error of {max_error:g} even for the surer ones. Raise max_error, or "
                "calibrate on more rows.",
                CertificateWarning,
            )
        return level

    def least_familiarity(self, alpha: float, delta: float | None) -> float:
        """Return the score below which a row is taken for none of the classes."""
        least = -self._largest_score(-self.held_out.familiarity, alpha, delta)
        if least == -math.inf:
            warn(
                f"{len(self.held_out.familiarity)} calibration rows cannot show that only "
                f"{alpha:g} of known rows are turned away, so none is. Raise alpha, or calibrate "
                "on more rows.",
                CertificateWarning,
            )
        return least - MARGIN * max(1.0, abs(least))

    def _certified_level(self, max_error: float, delta: float, tolerance: float | None) -> float:
        """Test ever lower levels in turn. A bad one passes only if the first bad one does."""
        held = self.held_out
        is_wrong = held.is_wrong if isinstance(held, HeldOutRows) else held.errors > tolerance
        n_first = math.ceil(_SHARE_FOR_LEVELS * len(is_wrong))
        levels = confidence_levels(held.confidence[:n_first], np.arange(n_first))
        confidence, is_wrong = held.confidence[n_first:], is_wrong[n_first:]

        # A level with too few rows to pass would end the tests. The count of all rows tells which.
        fewest = 2 * math.log(delta) / math.log1p(-max_error)
        is_tested = np.array(ANSWERED_SHARES) * len(is_wrong) >= min(fewest, len(is_wrong))
        passed = math.inf
        for level in (levels - MARGIN * np.abs(levels))[is_tested]:
            errors = is_wrong[confidence >= level]
            if not len(errors) or binomial_bound(int(errors.sum()), len(errors), delta) > max_error:
                break
            passed = float(level)
        return passed

    def _largest_score(self, scores: np.ndarray, alpha: float, delta: float | None) -> float:
        """Return the least of the scores that a new row's exceeds with a chance up to ``alpha``."""
        check_promise(alpha, delta)
        if len(scores) == 0:
            return math.inf
        rows = np.arange(len(scores))
        return least_covering_score(
            scores, rows, alpha, delta, _Binomial(), self.n_candidates, is_exchangeable=True
        )


class _Binomial(Inequality):
    """The exact test for losses that are each 0 or 1, as a row's misses are."""

    name = "binomial"

    def margin(
        self, losses: np.ndarray, totals: np.ndarray | None, delta: float
    ) -> Callable[[float], float]:
        bound = binomial_bound(int(losses.sum()), len(losses), delta)
        return lambda level: level - bound
