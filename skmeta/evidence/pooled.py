"""Evidence about a loss over the rows of all groups together, as a table's metrics are computed.

Groups are still the samples. A bound is then on a ratio: a group's summed loss over its count of
rows. One unseen, giant group could decide that, so each counts only up to a cap. A few groups are
spent on choosing it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..bounds.claim import NewId
from ..losses.base import Guess, Loss
from ..losses.classes import OneMinusAUC, OneMinusPrecision, OneMinusRecall
from ..tasks.predictions import Outcomes
from .designs import MeanBound
from .evidence import CertifiedSamples, Evidence
from .scoring import KeptOutcomes

_SHARE_FOR_CAP = 0.1  # Of the groups.
_MOST_GROUPS_FOR_CAP = 40
_SHARE_OF_NEGATIVES = 0.4  # Of delta.


@dataclass(frozen=True, eq=False)
class _Pool:
    """The kept rows, each with its group and with how many rows it stands for."""

    groups: np.ndarray
    weights: np.ndarray
    is_spent: np.ndarray  # For each group: it chooses the caps, and enters no bound.
    is_unknown: np.ndarray  # For each group: its targets were erased.

    @classmethod
    def of(
        cls, samples: CertifiedSamples, kept: KeptOutcomes, is_erased: np.ndarray | None
    ) -> "_Pool":
        rows, n_groups = kept.outcomes, kept.n_groups
        is_weighted = "weighted rows" in samples.claim.caveats
        if kept.row_counts is None and (is_weighted or not kept.is_whole):
            raise ValueError("This stored model did not count its rows. For pooled, fit it again.")
        counts = rows.sizes if kept.row_counts is None else kept.row_counts
        n_spent = min(math.ceil(_SHARE_FOR_CAP * n_groups), _MOST_GROUPS_FOR_CAP)
        if samples.design.per_row:
            n_spent = 0
        elif n_groups < 2:
            raise ValueError("pooled needs at least 2 certified groups. Fit on more.")
        order = np.arange(n_groups)  # After a stopping rule, only the first may be left out.
        if not samples.design.stopped:
            order = np.random.default_rng(0).permutation(n_groups)
        is_unknown = np.zeros(n_groups, bool)
        if is_erased is not None:
            is_unknown[kept.groups[is_erased]] = True
        weights = rows.weights * counts[rows.task_of_row]
        return cls(kept.row_groups, weights, order < n_spent, is_unknown)

    def cap_of(self, is_counted: np.ndarray) -> float:
        """Return the most of these rows that any spent group has, and at least 1."""
        return math.ceil(self._sums(is_counted)[self.is_spent].max(initial=1) - 1e-9)

    def shares(self, values: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
        """Return each certified group's sum of the values, as a share of the cap at most."""
        sizes = np.maximum(self._sums(is_counted), self.cap_of(is_counted))
        shares = np.minimum(self._sums(values * is_counted) / sizes, 1)
        return np.where(self.is_unknown, 1.0, shares)[~self.is_spent]

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.groups, self.weights * values, len(self.is_spent))


def pooled_evidence(
    samples: CertifiedSamples, kept: KeptOutcomes, loss: Loss, is_erased: np.ndarray | None
) -> Evidence:
    """Return the evidence about a loss over all rows. Erased tasks count as the worst case."""
    pool, rows = _Pool.of(samples, kept, is_erased), kept.outcomes
    samples = replace(samples, groups=np.arange(np.sum(~pool.is_spent)))
    if isinstance(loss, OneMinusAUC):
        scores, is_positive = loss.ranking(rows)
        caps = [pool.cap_of(mask) for mask in (is_positive, ~is_positive)]
        limit = f"{caps[0]} rows of the second class and {caps[1]} of the first"
        return _auc_evidence(_claiming(samples, loss, limit), pool, scores, is_positive)

    values, is_counted = _losses_of_rows(loss, rows)
    guess = None
    if is_erased is None:
        guess = loss.best_guess(rows, pool.weights / pool.weights.sum())
    limit = f"{pool.cap_of(is_counted)} of the rows that this is measured on"
    return _claiming(samples, loss, limit).with_losses(
        pool.shares(values, is_counted)[None],
        totals=pool.shares(np.ones(len(values)), is_counted),
        guess=guess,
    )


def _claiming(samples: CertifiedSamples, loss: Loss, limit: str) -> CertifiedSamples:
    """Return the samples with a claim about this loss over all rows, and its limit for a group."""
    scope = samples.claim.scope
    remark = "" if samples.design.per_row else f"One group counts for at most {limit}."
    return samples.with_claim(
        loss=replace(loss.claimed, is_ratio=True, remark=remark),
        scope=replace(scope, pooled_up_to=None) if isinstance(scope, NewId) else scope,
        is_pooled=True,
    )


def _losses_of_rows(loss: Loss, rows: Outcomes) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's loss as a share of its range, and whether the row counts at all."""
    if isinstance(loss, OneMinusRecall | OneMinusPrecision):
        classes = rows.truth if isinstance(loss, OneMinusRecall) else rows.answers
        return rows.answers != rows.truth, classes == rows.place_of(loss.pos_label)
    if not loss.is_mean_of_rows:
        raise ValueError(f"The loss {loss.name!r} is measured within a task. Leave out pooled.")
    low, high = loss.limits
    return np.clip((loss.of_rows(rows) - low) / (high - low), 0, 1), np.ones(len(rows.truth), bool)


@dataclass(frozen=True, eq=False, kw_only=True)
class _AUCEvidence(Evidence):
    """1 - AUC is the mean, over positive rows, of the share of negative ones that outrank them.

    That share is bounded at every score at once, from one negative row for each group (Massart
    1990). The bound on a ratio then takes the mean. It rises with its samples, so both steps may
    use the same groups.
    """

    pool: _Pool
    is_positive: np.ndarray
    outranked: np.ndarray  # For each row: the share of the drawn negative rows above it.
    n_drawn: int

    def _bound_on_mean(self, delta: float, elementary: bool) -> tuple[float, MeanBound]:
        assert self.totals is not None
        of_negatives = _SHARE_OF_NEGATIVES * delta
        margin = math.sqrt(math.log(1 / of_negatives) / (2 * self.n_drawn)) if self.n_drawn else 1
        at_most = self.pool.shares(np.minimum(self.outranked + margin, 1), self.is_positive)
        inequality = self.design.inequality(self.n, elementary)
        value = inequality.bound(
            np.minimum(at_most, self.totals), delta - of_negatives, self.totals
        )
        measured = float(self.losses.sum() / self.totals.sum()) if self.totals.any() else 1.0
        return min(measured, value), MeanBound(
            value, 1.0, f"Massart, then ratio, {inequality.name}"
        )


def _auc_evidence(
    samples: CertifiedSamples, pool: _Pool, scores: np.ndarray, is_positive: np.ndarray
) -> Evidence:
    if not samples.design.is_exchangeable():
        raise ValueError(
            "The pooled AUC needs a fixed number of groups that the model never trained on. Fit "
            "with kl_weight=inf, or pass held-out tasks to skmeta.certify."
        )
    # Each group draws one of its slots, which holds a negative row or nothing.
    negative = np.flatnonzero(~is_positive & ~(pool.is_spent | pool.is_unknown)[pool.groups])
    negative = negative[np.argsort(pool.groups[negative], kind="stable")]
    groups, weights = pool.groups[negative], pool.weights[negative]
    n_slots = np.maximum(np.bincount(groups, weights)[groups], pool.cap_of(~is_positive))
    chances = weights / n_slots
    starts = np.cumsum(chances) - chances
    starts -= starts[groups.searchsorted(groups)]
    points = np.random.default_rng(1).random(len(pool.is_spent))[groups]
    drawn = scores[negative[(starts <= points) & (points < starts + chances)]]
    drawn = np.append(drawn, np.full(np.sum(pool.is_unknown & ~pool.is_spent), np.inf))

    measured = _share_above(scores, scores[negative], chances)
    return _AUCEvidence(
        **vars(replace(samples, guess=Guess("ranking at random", 0.5))),
        losses=pool.shares(measured, is_positive)[None],
        totals=pool.shares(np.ones(len(scores)), is_positive),
        pool=pool,
        is_positive=is_positive,
        outranked=_share_above(scores, drawn, np.ones(len(drawn))),
        n_drawn=len(drawn),
    )


def _share_above(scores: np.ndarray, others: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted share of the others that lie above each score. A tie counts half."""
    if len(others) == 0:
        return np.ones(len(scores))
    order = np.argsort(others)
    below = np.append(0, np.cumsum(weights[order])) / weights.sum()
    lower, not_higher = (
        others[order].searchsorted(scores),
        others[order].searchsorted(scores, "right"),
    )
    return np.clip(1 - (below[lower] + below[not_higher]) / 2, 0, 1)
