"""Calibrating one adapted classifier on labelled rows of its own classes.

Each row is a sample. The model never adapted to them, so a new row is exchangeable with them.
"""

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..bounds import CertificateWarning, binomial_bound
from ..bounds.base import check_count, check_delta
from ..bounds.evidence import Evidence
from ..bounds.thresholds import ANSWERED_SHARES, confidence_levels
from ..tasks.outcomes import surprise_of

# Equal rows must fall on one side of a threshold, however their scores were rounded.
_MARGIN = 1e-4
_FAILURE_SHARE = 0.02  # Of alpha, where the mean coverage has to come from a bound.
_LEVEL_SHARE = 0.1  # Of the rows. They fix the levels of confidence that the others test.
_ASSUMPTIONS = (
    "The calibration rows and future ones are drawn independently from one distribution, and so "
    "with one mix of classes.",
    "Nothing that made the features, the support or the model was chosen by the calibration rows.",
)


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
    def of(
        cls, probabilities: np.ndarray, truth: np.ndarray, familiarity: np.ndarray, multi: bool
    ) -> "HeldOutRows":
        """``truth`` is a mask, shaped as ``probabilities``."""
        order = np.random.default_rng(0).permutation(len(truth))
        probabilities, truth = probabilities[order], truth[order]
        if multi:
            is_wrong = ((probabilities > 0.5) != truth).any(1)
        else:
            is_wrong = ~truth[np.arange(len(truth)), probabilities.argmax(1)]
        rows, classes = np.nonzero(truth)
        surprise = surprise_of(probabilities[rows, classes])
        confidence = _confidence(probabilities, multi)
        return cls(is_wrong, confidence, familiarity[order], rows, classes, surprise, multi)

    def evidence(self, truth: np.ndarray, warnings: tuple[str, ...]) -> Evidence:
        """``truth`` is the mask that these were made from."""
        n_rows, n_classes = truth.shape
        noun = "labels" if self.is_multilabel else "classes"
        remarks = ["A row is wrong if any of its labels is."] * self.is_multilabel
        if n_missing := int((~truth.any(0)).sum()):
            remarks.append(f"No calibration row had {n_missing} of those {noun}.")
        commonest = np.unique(np.packbits(truth, axis=1), axis=0, return_counts=True)[1].max()
        return Evidence(
            "held-out",
            losses=self.is_wrong[None].astype(np.float64),
            groups=np.arange(n_rows),
            about=f"a new row of this model's {n_classes} {noun}, drawn as its {n_rows:,} "
            "calibration rows were,",
            chance=1 - int(commonest) / n_rows,
            guess="always giving the commonest answer",
            assumptions=_ASSUMPTIONS,
            warnings=warnings,
            remarks=tuple(remarks),
            per_row=True,
        )


@dataclass(frozen=True, eq=False)
class RowCalibration:
    """The rules of `evidence.sets.Calibration`, and one for strangers, from order statistics."""

    held_out: HeldOutRows
    n_classes: int
    n_candidates: int = 1

    def __post_init__(self) -> None:
        check_count(1, n_candidates=self.n_candidates)

    def set_rule(
        self, alpha: float, delta: float | None, by_class: bool = False
    ) -> Callable[[Any], np.ndarray]:
        """From probabilities to a mask of the classes in each row's set."""
        limits = self.surprise_limits(alpha, delta, by_class)
        return lambda probabilities: surprise_of(probabilities) <= limits

    def surprise_limits(self, alpha: float, delta: float | None, by_class: bool) -> np.ndarray:
        """For each class, the most that minus the log of its probability may be in a set."""
        held = self.held_out
        if by_class:
            parts = [held.surprise[held.classes == number] for number in range(self.n_classes)]
        else:  # A set must hold every label of its row.
            parts = [np.zeros(len(held.is_wrong))]
            np.maximum.at(parts[0], held.rows, held.surprise)
        limits = np.array([self._quantile(part, alpha, delta) for part in parts])
        if n_open := int(np.isinf(limits).sum()):
            which = f"{n_open} classes are" if by_class else "every class is"
            _warn(
                f"The calibration rows cannot show a coverage of {1 - alpha:.4g}, so {which} in "
                "every set. Raise alpha, or calibrate on more rows."
            )
        return np.broadcast_to(limits + _MARGIN, self.n_classes)

    def least_familiarity(self, alpha: float, delta: float | None) -> float:
        """The score below which a row is taken for none of the classes."""
        least = -self._quantile(-self.held_out.familiarity, alpha, delta)
        if least == -math.inf:
            _warn(
                f"{len(self.held_out.is_wrong)} calibration rows cannot show that only {alpha:g} "
                "of known rows are turned away, so none is. Raise alpha, or calibrate on more rows."
            )
        return least - _MARGIN * max(1.0, abs(least))

    def answer_rule(self, max_error: float, delta: float) -> Callable[[Any], np.ndarray]:
        """From probabilities to a mask of the rows to answer."""
        level = self._level(max_error, delta)
        if level == math.inf:
            _warn(
                f"No row is answered: {len(self.held_out.is_wrong)} calibration rows cannot "
                f"certify an error of {max_error:g} even for the surer ones. Raise max_error, or "
                "calibrate on more rows."
            )
        return lambda found: _confidence(found, self.held_out.is_multilabel) >= level

    def _level(self, max_error: float, delta: float) -> float:
        """Ever lower levels are tested in turn. To pass a bad one, the first bad one must pass."""
        _check_rate("max_error", max_error)
        check_delta(delta)
        delta /= self.n_candidates
        held = self.held_out
        n_first = math.ceil(_LEVEL_SHARE * len(held.is_wrong))
        levels = confidence_levels(held.confidence[:n_first], np.arange(n_first))
        confidence, is_wrong = held.confidence[n_first:], held.is_wrong[n_first:]
        # A level with too few rows to pass would end the tests. The count of all rows tells which.
        fewest = 2 * math.log(delta) / math.log1p(-max_error)
        is_tested = np.array(ANSWERED_SHARES) * len(is_wrong) >= min(fewest, len(is_wrong))
        passed = math.inf
        for level in (levels - _MARGIN * np.abs(levels))[is_tested]:
            errors = is_wrong[confidence >= level]
            if not len(errors) or binomial_bound(int(errors.sum()), len(errors), delta) > max_error:
                break
            passed = float(level)
        return passed

    def _quantile(self, scores: np.ndarray, alpha: float, delta: float | None) -> float:
        """The least of the scores that a new row's exceeds with a chance of at most ``alpha``."""
        _check_rate("alpha", alpha)
        n = len(scores)
        if delta is None and self.n_candidates == 1:
            n_passed = math.floor(alpha * (n + 1) + 1e-9)
        else:
            if delta is None:  # Even if a failed calibration missed every row, the mean is alpha.
                delta = _FAILURE_SHARE * alpha
                alpha -= delta
            check_delta(delta)
            own_delta = delta / self.n_candidates
            n_passed = bisect_left(
                range(n), True, key=lambda above: binomial_bound(above, n, own_delta) > alpha
            )
        return float(np.sort(scores)[n - min(n, n_passed)]) if n_passed and n else math.inf


def _confidence(probabilities: np.ndarray, is_multilabel: bool) -> np.ndarray:
    """Minus the model's own chance of an error."""
    if is_multilabel:
        return np.maximum(probabilities, 1 - probabilities).prod(1) - 1
    return probabilities.max(1) - 1


def _check_rate(name: str, rate: float) -> None:
    if not 0 < rate < 1:
        raise ValueError(
            f"{name} is a share of rows, and must lie strictly between 0 and 1; got {rate!r}."
        )


def _warn(text: str) -> None:
    warnings.warn(text, CertificateWarning, stacklevel=3)
