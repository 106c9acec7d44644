"""Scoring the certified ids as users will meet them, for each count of labelled rows."""

from dataclasses import dataclass, replace

import numpy as np

from .._warnings import warn
from ..bounds.claim import Claim, NewId, RowsAfterLabels, SupportSizes
from ..evidence.claims import guessing_among
from ..evidence.designs import DrawPerTask
from ..evidence.evidence import CertifiedSamples, Doubts, Refusal, required
from ..evidence.of_losses import default_loss_for, evidence_of_scores
from ..evidence.scoring import MOST_ROWS, Scores
from ..evidence.thresholds import abstention_levels
from ..fitting import auto
from ..tasks.doubts import independence_doubts
from ..tasks.predictions import outcomes_of
from ..tasks.targets import Numbers
from .cutting import checked_tasks, training_tasks
from .history import Panel
from .labelled import LabelledTable
from .plan import TablePlan
from .predictors import AdaptingPredictor, frozen_part_of
from .row_samples import RowsToScore
from .support_certificates import (
    CertificatesBySupport,
    IdOutcomes,
    Scenario,
    SupportCertificate,
    rows_after_first,
    rows_with_count_between,
)
from .training import TrainedOnTable

_USUAL_SIZES = (0, 1, 3, 10, 30, 100)
_ROWS_FOR_CAP = 1000
_MOST_SUPPORT_ROWS = 2**15  # For one size, where a task estimator adapts anew for each row.
_NO_IDS = Refusal(
    "No id was left to certify with this many labelled rows: they are one group, all train, or are "
    "too small. Pass more ids, lower prior_size or support_size, or pass new ids to "
    "skmeta.certify. Short of a certificate, there is skmeta.cross_val_estimate."
)
_ONE_SET_OF_WEIGHTS = Refusal(
    "With predictor='gibbs' the rows of an id do not share a draw of their own, and ids without "
    "labelled rows all share a draw, so no bound covers them. Fit with predictor='draw'."
)


def certify_support_sizes(
    plan: TablePlan,
    trained: TrainedOnTable,
    training_ids: LabelledTable,
    held_out_ids: LabelledTable | None,
    main_size: int,
) -> CertificatesBySupport:
    """Certify each support size on the held-out ids.

    Sizes, caps and levels are chosen on the training ids alone, so the bounds stay valid.
    """
    training = training_ids.panel(trained.encoder, True, plan.seed)
    _warn_of_lost_classes(plan, training)

    certified, doubts = None, Doubts()
    if held_out_ids is not None:
        certified, doubts = _independent_ids(plan, trained, training_ids, held_out_ids, main_size)

    certifier = _Certifier(plan, trained, training, certified, doubts, main_size)
    ranges = _size_ranges(training, main_size, plan.is_in_time)
    return CertificatesBySupport([certifier.certify(size, end) for size, end in ranges], main_size)


def _size_ranges(training: Panel, main_size: int, is_in_time: bool) -> list[tuple[int, int]]:
    """Return the start and the end of each range of labelled rows that gets a certificate."""
    common = [size for size in _USUAL_SIZES if np.mean(training.sizes > size) >= 0.25]
    sizes = sorted({0, main_size, *common})
    if not is_in_time:
        return [(size, size + 1) for size in sizes]
    longest = int(training.with_history(np.arange(len(training))).counts.max())
    ends = [*sizes[1:], max(longest, sizes[-1]) + 1]
    return list(zip(sizes, ends, strict=True))


def _independent_ids(
    plan: TablePlan,
    trained: TrainedOnTable,
    training_ids: LabelledTable,
    held_out_ids: LabelledTable,
    size: int,
) -> tuple[Panel | None, Doubts]:
    """Return the held-out ids that are no copies of others, and any doubts about them."""
    # Both are encoded as new ids are, so that copies get equal features.
    training = training_ids.panel(trained.encoder, False, plan.seed)
    held_out = held_out_ids.panel(trained.encoder, False, plan.seed)
    both = training.followed_by(held_out)
    both = replace(both, rows=both.rows._replace(features=np.nan_to_num(both.rows.features)))
    is_held_out = np.arange(len(both.keys)) >= len(training.keys)
    tasks = training_tasks(both, size, 0, is_held_out, plan.is_in_time, plan.classes)
    summary = checked_tasks(tasks, trained.encoder, plan.classes is not None).summary

    # Copies now share a group, of which the first id is kept.
    first_tasks = np.unique(summary.groups, return_index=True)[1][summary.certifiable]
    if len(first_tasks) == 0:
        return None, Doubts()
    kept_ids = np.array([task.group for task in tasks])[first_tasks] - len(training.keys)
    doubts = independence_doubts(summary, summary.tasks_of(summary.certifiable))
    return held_out.take(np.isin(held_out.owners, kept_ids)), Doubts(tuple(doubts))


@dataclass(frozen=True, eq=False)
class _FixedInAdvance:
    """What is chosen for one size on the training ids, before any certified id is scored."""

    cap: float | None  # Of a regressor's errors.
    confidence_levels: np.ndarray
    pooled_up_to: float | None  # If rows count alike: the most rows that one id may count for.


class _Certifier:
    """Scores the certified ids of one fit, one size after another."""

    def __init__(
        self,
        plan: TablePlan,
        trained: TrainedOnTable,
        training: Panel,
        certified: Panel | None,
        doubts: Doubts,
        main_size: int,
    ) -> None:
        self.plan = plan
        self.trained = trained
        self.training = training
        self.certified = certified
        self.doubts = doubts
        self.main_size = main_size
        # Counting each id once weights a row by one over its id's length. If ids end on an event,
        # such as leaving, that weight depends on the targets. All rows then count alike instead.
        self.pools_rows = plan.is_in_time and _ends_with_event(training, plan.classes is not None)
        self.rng = np.random.default_rng(plan.seed)

    def certify(self, size: int, end: int) -> SupportCertificate:
        """Measure the loss on new ids that have ``size`` to ``end - 1`` labelled rows so far.

        Without an order there is one scenario: an id's first ``size`` rows predict its others.
        With one there are up to two: each label arrives before the next row, or labels stop after
        the first ``size``. This returns evidence, and no bound: `certificate_` later computes one
        for each scenario, and takes the worse.
        """
        # 1. Make all choices on the training ids.
        fixed = self._fix_in_advance(size, end)

        # 2. Pick the certified ids' rows. If there can be no bound, store the reason for later.
        rows_by_scenario = []
        if self.certified is not None:
            rows_by_scenario = self._rows_by_scenario(self.certified, size, end)
        if refusal := self._refusal(has_rows=bool(rows_by_scenario)):
            refused = Scenario(evidence=refusal, kept=refusal)
            return SupportCertificate(size, end, fixed.cap, [refused])

        # 3. Score them.
        claim = self._claim(size, end, fixed)
        scenarios = [
            self._score(rows, self._most_rows(size), claim, fixed) for rows in rows_by_scenario
        ]
        certificate = SupportCertificate(size, end, fixed.cap, scenarios)
        return self._with_labels_stop(certificate, fixed) if self.plan.is_in_time else certificate

    def _most_rows(self, size: int) -> int:
        """Return how many rows may be scored at this size."""
        predictor = self.trained.predictor
        if self.plan.is_in_time and isinstance(predictor, AdaptingPredictor):
            return _MOST_SUPPORT_ROWS // min(predictor.window, size + 4)
        return MOST_ROWS

    def _fix_in_advance(self, size: int, end: int) -> _FixedInAdvance:
        """Choose the cap and the levels by how the training ids do at this size."""
        # A posterior has seen the certified ids, so its prior's mean stands in for it.
        predictor = self.trained.at_prior or self.trained.predictor
        most_rows = min(self._most_rows(size) // 4, _ROWS_FOR_CAP)
        rows_by_scenario = self._rows_by_scenario(self.training, size, end)
        if not rows_by_scenario:  # No training id has that many rows.
            most_rows = _ROWS_FOR_CAP
            rows_by_scenario = self._rows_by_scenario(self.training, 0, end)
        samples = [rows.typical_sample(most_rows, self.rng) for rows in rows_by_scenario]
        predicted = [sample.predicted_by(predictor) for sample in samples]

        cap = None
        if isinstance(predictor.target, Numbers):
            errors = np.concatenate([part.errors(part.y_true) for part in predicted])
            cap = auto.error_cap(errors, predictor.target.scale)
        pooled_up_to = None
        if self.pools_rows:
            totals = np.bincount(samples[0].owners, samples[0].weights)
            pooled_up_to = float(np.quantile(totals[totals > 0], 0.99, method="higher"))
        return _FixedInAdvance(cap, abstention_levels(predicted), pooled_up_to)

    def _refusal(self, has_rows: bool) -> Refusal | None:
        design = self.trained.design
        if isinstance(design, Refusal):
            return design
        if isinstance(design, DrawPerTask):
            return _ONE_SET_OF_WEIGHTS
        return None if has_rows else _NO_IDS

    def _claim(self, size: int, end: int, fixed: _FixedInAdvance) -> Claim:
        assert self.certified is not None
        schema = self.plan.schema
        scope = NewId(
            id_names=tuple(schema.id_columns) if schema.has_names else (),
            is_in_time=self.plan.is_in_time,
            last_row_ahead=self._last_row_ahead(size, end) if self.plan.is_in_time else 0,
            pooled_up_to=fixed.pooled_up_to,
        )
        claim = Claim(scope, support=SupportSizes(size, end - 1))
        is_weighted = np.ptp(self.certified.rows.weights) > 0
        return claim.with_caveat("weighted rows") if is_weighted else claim

    def _last_row_ahead(self, size: int, end: int) -> int:
        """Return the last row, counted from 1, that is certified if labels stop after ``size``.

        Any rule is valid here. A longer reach certifies more rows, but staler labels raise the
        bound, so it grows with the labels that an id has.
        """
        if size == 0:  # Cover an id until it would have had the main size.
            return max(1, self.main_size)
        longest_reach = 2 * size + 1
        # Row k has k - 1 rows before it, so row `end` is the last one of this range.
        return min(end, size + longest_reach)

    def _rows_by_scenario(self, panel: Panel, size: int, end: int) -> list[RowsToScore]:
        """Return all rows of each scenario that `certify` describes; none if no id has enough."""
        if not self.plan.is_in_time:
            places, rows = rows_after_first(panel, size)
            return [RowsToScore.of(panel, places, rows)] if len(places) else []

        places, rows = rows_with_count_between(panel, size, end)
        if len(places) == 0:
            return []
        labels_come = RowsToScore.of(panel, places, rows)

        places, rows = rows_with_count_between(panel, size, self._last_row_ahead(size, end))
        if not (rows.counts > size).any():  # No label would be withheld, so nothing would differ.
            return [labels_come]
        labels_stop = RowsToScore.of(panel, places, rows.with_first(size))
        return [labels_come, labels_stop]

    def _with_labels_stop(
        self, certificate: SupportCertificate, fixed: _FixedInAdvance
    ) -> SupportCertificate:
        """Score all of each id's later rows from its first ``size`` labels alone.

        They calibrate sets and intervals but enter no certificate, so a smaller sample is enough.
        """
        assert self.certified is not None
        size = certificate.size
        places, rows = rows_with_count_between(self.certified, size, len(self.certified))
        if rows.counts.max() < self._last_row_ahead(size, certificate.end):
            return certificate  # A scenario of the certificate has all of these rows.
        later_rows = RowsToScore.of(self.certified, places, rows.with_first(size))
        claim = Claim(RowsAfterLabels(), support=SupportSizes(size, size))
        labels_stop = self._score(later_rows, self._most_rows(size) // 4, claim, fixed)
        return replace(certificate, labels_stop=labels_stop)

    def _score(
        self, rows: RowsToScore, most_rows: int, claim: Claim, fixed: _FixedInAdvance
    ) -> Scenario:
        """Predict a sample of the certified rows, and return the evidence that they give."""
        panel, predictor = rows.panel, self.trained.predictor
        to_score = rows.unbiased_sample(most_rows, self.plan.classes is not None, self.rng)
        outcomes = outcomes_of(to_score.predicted_by(predictor))
        totals = np.bincount(outcomes.task_of_row, to_score.weights)
        pooling_weights = None
        if fixed.pooled_up_to is not None:
            pooling_weights = np.minimum(totals / fixed.pooled_up_to, 1)
        kept = IdOutcomes(
            replace(outcomes, weights=to_score.weights / totals[outcomes.task_of_row]),
            groups=np.arange(len(totals)),
            is_whole=to_score.is_whole,
            confidence_levels=fixed.confidence_levels,
            pooling_weights=pooling_weights,
            row_counts=totals,
            ids=[panel.keys[owner] for owner in np.unique(to_score.owners)],
        )
        samples = CertifiedSamples(
            claim=claim,
            design=required(self.trained.design),
            groups=kept.groups,
            doubts=self.doubts,
            guess=guessing_among(0 if self.plan.classes is None else len(self.plan.classes)),
        ).with_proviso(frozen_part_of(predictor))
        scores = Scores.of_kept(default_loss_for(fixed.cap), kept)
        return Scenario(evidence_of_scores(samples, scores), kept)


def _ends_with_event(panel: Panel, are_classes: bool) -> bool:
    """Return whether an id's last row differs from other ids' rows at that place, as if it left."""
    y, ranks = panel.rows.y, panel.ranks
    columns = y == np.unique(y)[:, None] if are_classes else [y]
    is_last = ranks == panel.sizes[panel.owners] - 1
    rows_per_rank = np.bincount(ranks)
    chance_of_last = (np.bincount(ranks, is_last) / rows_per_rank)[ranks]
    for values in columns:
        excess = values - (np.bincount(ranks, values) / rows_per_rank)[ranks]
        noise = np.sqrt(np.sum(excess**2 * (is_last - chance_of_last) ** 2))
        if abs(excess @ is_last) > 3.5 * noise + 1e-9:
            return True
    return False


def _warn_of_lost_classes(plan: TablePlan, training: Panel) -> None:
    if plan.classes is None:
        return
    lost = np.delete(plan.classes, np.unique(training.rows.y).astype(int))
    if len(lost):
        warn(
            f"The classes {lost[:10].tolist()} occur only among the ids that were set aside to "
            "certify, and will never be predicted for a new id. Merge rare classes."
        )
