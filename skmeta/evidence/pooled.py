"""Evidence about a loss over the rows of all groups together, as a table's metrics are computed.

Groups are still the samples. A bound is then on a ratio: a group's summed loss over its count of
rows. One unseen, giant group could decide that, so each counts only up to a cap. A few groups are
spent on choosing it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ..bounds.betting import bound_over_pairings
from ..bounds.claim import NewId
from ..losses.base import Guess, Loss
from ..losses.classes import OneMinusAUC, OneMinusPrecision, OneMinusRecall
from ..tasks.predictions import Outcomes
from .designs import HeldOutQuotas, MeanBound
from .evidence import CertifiedSamples, Evidence
from .scoring import KeptOutcomes

_SHARE_FOR_CAP = 0.1  # Of the groups.
_MOST_GROUPS_FOR_CAP = 40
_N_PAIRINGS = (8, 256)  # The least and the most.
_ROWS_IN_ALL_PAIRINGS = 2**20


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

    def cap_of(self, is_counted: np.ndarray | bool) -> int:
        """Return how many of these rows one group may count for.

        That is the largest spent group's size, or less where the rows are of a rare kind.
        """
        most, most_counted = (
            self._sums(mask)[self.is_spent].max(initial=1) for mask in (True, is_counted)
        )
        return math.ceil(min(most, 1.5 * most_counted + 1) - 1e-9)

    def sizes(self, is_counted: np.ndarray | bool) -> np.ndarray:
        """Return what each group's rows are divided by: the cap, or their number if larger."""
        return np.maximum(self._sums(is_counted), self.cap_of(is_counted))

    def shares(self, values: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
        """Return each certified group's sum of the values, as a share of the cap at most."""
        shares = np.minimum(self._sums(values * is_counted) / self.sizes(is_counted), 1)
        return np.where(self.is_unknown, 1.0, shares)[~self.is_spent]

    def _sums(self, values: np.ndarray | bool) -> np.ndarray:
        return np.bincount(self.groups, self.weights * values, len(self.is_spent))


def pooled_evidence(
    samples: CertifiedSamples, kept: KeptOutcomes, loss: Loss, is_erased: np.ndarray | None
) -> Evidence:
    """Return the evidence about a loss over all rows. Erased tasks count as the worst case."""
    pool, rows = _Pool.of(samples, kept, is_erased), kept.outcomes
    samples = replace(samples, groups=np.arange(np.sum(~pool.is_spent)))
    if isinstance(loss, OneMinusAUC):
        scores, is_positive = loss.ranking(rows)
        most = pool.cap_of(True)
        caps = {"positive": pool.cap_of(is_positive), "negative": pool.cap_of(~is_positive)}
        fewer = [f", {cap} of them {name}" for name, cap in caps.items() if cap < most]
        limit = _rows(most) + "".join(fewer)
        return _auc_evidence(_claiming(samples, loss, limit), pool, scores, is_positive)

    values, is_counted = _losses_of_rows(loss, rows)
    guess = None
    if is_erased is None:
        guess = loss.best_guess(rows, pool.weights / pool.weights.sum())
    kinds: dict[type, str] = {
        OneMinusRecall: " of that class",
        OneMinusPrecision: " with that answer",
    }
    limit = _rows(pool.cap_of(is_counted)) + kinds.get(type(loss), "")
    return _claiming(samples, loss, limit).with_losses(
        pool.shares(values, is_counted)[None],
        totals=pool.shares(np.ones(len(values)), is_counted),
        guess=guess,
    )


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _claiming(samples: CertifiedSamples, loss: Loss, limit: str) -> CertifiedSamples:
    """Return the samples with a claim about this loss over all rows, and its limit for a group."""
    scope = samples.claim.scope
    return samples.with_claim(
        loss=replace(loss.claimed, is_ratio=True, remark="", most_of_one_group=limit),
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
    """Its samples are pairs of groups, and each one's positive rows meet the other's negative ones.

    ``losses`` and ``totals`` serve only to show the measured AUC.
    """

    # Of shape (pairings, pairs): the weight of the rows that are ranked wrongly, and of all.
    misranked: np.ndarray
    compared: np.ndarray

    def _bound_on_mean(self, delta: float, elementary: bool) -> tuple[float, MeanBound]:
        assert self.totals is not None
        measured = float(self.losses.sum() / self.totals.sum()) if self.totals.any() else 1.0
        value = bound_over_pairings(self.misranked, self.compared, delta, self.design.divergence)
        return measured, MeanBound(max(measured, value), 1.0, "bets on pairs of groups")


def _auc_evidence(
    samples: CertifiedSamples, pool: _Pool, scores: np.ndarray, is_positive: np.ndarray
) -> Evidence:
    samples.design.inequality(samples.n, elementary=True)  # It refuses a draw for each task.
    if samples.design.stopped or isinstance(samples.design, HeldOutQuotas) or samples.n < 2:
        raise ValueError(
            "The pooled AUC needs a number of groups that was fixed in advance, and at least 2. "
            "Pass such held-out tasks to skmeta.certify."
        )
    # A group that passes any of the three caps is scaled down as a whole.
    masks = (np.ones_like(is_positive), is_positive, ~is_positive)
    caps = [pool.cap_of(mask) for mask in masks]
    excess = np.max([pool.sizes(mask) / cap for mask, cap in zip(masks, caps, strict=True)], axis=0)
    is_used = ~(pool.is_spent | pool.is_unknown)[pool.groups]
    numbers = np.cumsum(~pool.is_spent) - 1
    rows = _Ranked(
        numbers[pool.groups],
        np.unique(scores, return_inverse=True)[1],
        pool.weights / excess[pool.groups],
    )
    positive, negative = rows.take(is_used & is_positive), rows.take(is_used & ~is_positive)
    of_positive, of_negative = (
        np.bincount(each.groups, each.weights, samples.n) for each in (positive, negative)
    )
    is_unknown, most_meetings = pool.is_unknown[~pool.is_spent], _most_meetings(*caps)

    misranked, compared = [], []
    rng, n_pairs = np.random.default_rng(0), samples.n // 2
    for _ in range(int(np.clip(_ROWS_IN_ALL_PAIRINGS // len(scores), *_N_PAIRINGS))):
        pairs = rng.permutation(samples.n)[: 2 * n_pairs].reshape(2, n_pairs)
        partners = np.arange(samples.n)
        partners[pairs] = pairs[::-1]
        above = negative.weight_above(partners[positive.groups], positive.ranks)
        wrong = np.bincount(positive.groups, positive.weights * above, samples.n)[pairs].sum(0)
        total = np.minimum((of_positive * of_negative[partners])[pairs].sum(0), most_meetings)
        has_unknown = is_unknown[pairs].any(0)
        misranked.append(np.where(has_unknown, 1, np.minimum(wrong, total) / most_meetings))
        compared.append(np.where(has_unknown, 1, total / most_meetings))

    everyone = replace(negative, groups=0 * negative.groups).take(slice(None))
    above = np.ones(len(positive.ranks))
    if len(everyone.ranks):
        above = everyone.weight_above(0 * positive.groups, positive.ranks) / everyone.weights.sum()
    return _AUCEvidence(
        **vars(replace(samples, guess=Guess("ranking at random", 0.5))),
        losses=np.bincount(positive.groups, positive.weights * above, samples.n)[None],
        totals=of_positive,
        misranked=np.array(misranked),
        compared=np.array(compared),
    )


def _most_meetings(most_rows: int, most_positive: int, most_negative: int) -> int:
    """Return the most pairs of a positive row of one group and a negative row of another.

    The count is linear in each group's mix, so it is largest where both mixes are extreme.
    """
    mixes = [
        (most_positive, min(most_negative, most_rows - most_positive)),
        (min(most_positive, most_rows - most_negative), most_negative),
    ]
    return max(p * other_n + other_p * n for p, n in mixes for other_p, other_n in mixes)


@dataclass(frozen=True, eq=False)
class _Ranked:
    """Rows, each with its group and the rank of its score."""

    groups: np.ndarray
    ranks: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "_Ranked":
        """Return some rows, sorted by their group and then by their rank."""
        groups, ranks, weights = self.groups[rows], self.ranks[rows], self.weights[rows]
        order = np.lexsort((ranks, groups))
        return _Ranked(groups[order], ranks[order], weights[order])

    def weight_above(self, groups: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Return the weight of each group's sorted rows above each rank. A tie counts half."""
        keys, wanted = (self.groups << 32) + self.ranks, (groups << 32) + ranks
        up_to = np.append(0, np.cumsum(self.weights))
        below = (up_to[keys.searchsorted(wanted)] + up_to[keys.searchsorted(wanted + 1)]) / 2
        return np.maximum(up_to[keys.searchsorted((groups + 1) << 32)] - below, 0)
