"""The two things that a `Monitor` can watch: a stream of tasks, or a table's later periods.

Each watch is immutable, and holds no rows. To follow more data gives a new one.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..bounds.betting import alarm_wealth, first_alarm
from ..bounds.certificate import Certificate
from ..bounds.claim import StreamOfTasks
from ..evidence.evidence import Doubts, Evidence
from ..tables.labelled import LabelledTable
from ..tables.model import TableModel
from ..tasks.seen import SeenData, chance_of_matches
from ..tasks.summary import TaskSummary

_RECENT_TASKS = 2**16  # Among so many, a task that comes again is recognised.
_RECENT_WARNINGS = 3
_RECENT_SIZES = 200


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class TaskWatch:
    """The tasks so far, in which each group of each update is one sample."""

    evidence: Evidence | None = None
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # Tasks of a sample.
    fingerprints: np.ndarray = field(default_factory=_no_hashes)  # Of the recent tasks.
    group_names: np.ndarray | None = field(default_factory=_no_hashes)  # None once one recurs.
    wealth: np.ndarray | float = 0.0  # Of the gamblers who bet that the loss is above the level.
    alarm: int | None = None  # The task at which it sounded.
    # If rows count alike: those of the latest samples, which say how many make a full one.
    recent_sizes: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def count(self) -> int:
        """The number of tasks so far."""
        return int(self.counts.sum())

    def check_new(self, summary: TaskSummary, seen: SeenData | None) -> None:
        """Refuse tasks that an earlier update had, or that fit saw."""
        new = summary.fingerprints[:, 1]
        sources = {"an earlier update": self.fingerprints}
        if seen is not None:
            sources["fit"] = seen.fingerprints[:, 1]
        never_by_chance = summary.distinctive and not summary.novelties.any()
        for source, old in sources.items():
            matches = np.isin(new, old)
            # Small discrete tasks recur by chance, and a stream asks this question many times.
            is_replay = matches.mean() > 0.5 and chance_of_matches(old, new) < 1e-6
            if is_replay or (never_by_chance and matches.any()):
                raise ValueError(
                    f"Task {matches.argmax()} was seen in {source}. Pass each task once, with "
                    "queries that are new."
                )

    def followed_by(
        self,
        new: Evidence,
        levels: np.ndarray,
        sizes: np.ndarray | None,
        summary: TaskSummary,
        has_fitted_groups: bool,
        horizon: int,
        delta: float,
    ) -> "TaskWatch":
        """Add scored tasks. ``levels`` has each one's, as a share of the loss's range.

        If the level counts rows alike, ``sizes`` has each sample's rows, and the alarm does too.
        Ids that leave have few rows and a high loss, so to count each once would sound it.
        """
        stakes, recent_sizes = np.ones(new.n), self.recent_sizes
        if sizes is not None:
            recent_sizes = np.append(recent_sizes[-_RECENT_SIZES:], sizes)
            stakes = np.minimum(sizes / np.quantile(recent_sizes, 0.99, method="higher"), 1)
        wealth = _wealth_after_each(new, new.group_means(levels), stakes, self.wealth)
        n_until_alarm = first_alarm(wealth, horizon, delta)
        alarm = self.alarm
        if alarm is None and n_until_alarm is not None:
            alarm = self.count + int((new.groups < n_until_alarm).sum())

        group_names = None
        if self.group_names is not None and not has_fitted_groups:
            are_new = not np.isin(summary.group_fingerprints, self.group_names).any()
            group_names = (
                np.append(self.group_names, summary.group_fingerprints) if are_new else None
            )
        return TaskWatch(
            _joined(self.evidence, new),
            np.append(self.counts, np.bincount(new.groups)),
            np.append(self.fingerprints, summary.fingerprints[:, 1])[-_RECENT_TASKS:],
            group_names,
            wealth[-1],
            alarm,
            recent_sizes[-_RECENT_SIZES:],
        )

    def certificate(self, delta: float) -> Certificate:
        """Bound the average of the samples' risks, each given those before it."""
        if self.evidence is None:
            raise ValueError("The monitor has seen no tasks yet. Call update first.")
        are_new, is_grouped = self.group_names is not None, bool(self.counts.max() > 1)
        scope = StreamOfTasks(self.count, are_new, is_grouped, self.alarm)
        return self.evidence.with_claim(scope=scope).certificate(delta)


def _wealth_after_each(
    evidence: Evidence, levels: np.ndarray, stakes: np.ndarray, start: Any
) -> np.ndarray:
    """Return the wealth of the gamblers who bet that each sample's risk is above its level."""
    (losses,) = evidence.group_means(evidence.losses)
    totals = 1.0 if evidence.totals is None else evidence.group_means(evidence.totals)
    # E[loss] / E[total] > level exactly when E[level + loss - level * total] > level.
    losses = levels + stakes * (losses - levels * totals)
    # Each loss is scaled so that one level serves for all.
    least = float(levels.min())
    return alarm_wealth(np.clip(losses * (least / levels), 0, 1), least, start)


def _joined(old: Evidence | None, new: Evidence) -> Evidence:
    """Return the evidence of the stream so far, with one loss for each sample."""
    losses = new.group_means(new.losses)
    totals = None if new.totals is None else new.group_means(new.totals)
    capped_share = new.capped_share
    doubts = new.doubts.warnings
    if old is not None:
        if capped_share is not None and old.capped_share is not None:
            shares = [old.capped_share, capped_share]
            capped_share = float(np.average(shares, weights=[old.n, new.n]))
        losses = np.hstack([old.losses, losses])
        totals = None if old.totals is None or totals is None else np.append(old.totals, totals)
        doubts = old.doubts.also(*doubts).warnings[-_RECENT_WARNINGS:]
    return Evidence(
        claim=new.claim,
        design=replace(new.design, stopped=True),  # Whoever looks after each task may stop there.
        groups=np.arange(losses.shape[1]),
        doubts=Doubts(doubts),
        losses=losses,
        totals=totals,
        capped_share=capped_share,
    )


@dataclass(frozen=True, eq=False)
class PeriodWatch:
    """A table's periods after `fit`, each of which is one sample."""

    level: float
    usual_size: float  # Of a period, in rows.
    # A line for each period so far: its number, its count of rows, their weight, and their
    # weighted loss.
    sums: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    alarm: int | None = None  # The period at which it sounded.

    @classmethod
    def start(
        cls, model: TableModel, delta: float, loss: Any, level: float | None, first_period: float
    ) -> "PeriodWatch":
        """Start at the given level, or else at the bound on the next period.

        That bound owes nothing to the periods from ``first_period`` on. If the record is too short
        for one, its worst loss is taken.
        """
        model.check_no_leak()
        if level is not None and not level > 0:
            raise ValueError(f"level must lie above 0; got {level!r}.")
        record = model.period_record()
        recorded = record.losses(1, loss, before=first_period)
        losses, usual_size = recorded.of_model, recorded.usual_size
        if level is None and len(losses) == 0:
            raise ValueError(
                "The model's record has no period yet. Pass the loss to hold it to as level=."
            )
        if level is None:
            level = recorded.bound(max(delta, 1 / (len(losses) + 1)))
        return cls(max(level, 1e-12), usual_size or record.usual_size)

    @property
    def losses(self) -> np.ndarray:
        """The loss of each settled period. The latest is settled at half the usual rows."""
        _, n_rows, weights, weighted_losses = self.sums.T
        losses = weighted_losses / weights
        is_open = len(n_rows) > 0 and n_rows[-1] < self.usual_size / 2
        return losses[:-1] if is_open else losses

    @property
    def count(self) -> int:
        """The number of settled periods."""
        return len(self.losses)

    def followed_by(
        self, model: TableModel, labelled: LabelledTable, loss: Any, horizon: int, delta: float
    ) -> "PeriodWatch":
        """Add rows, as the model would have predicted them one period before."""
        if model.share_already_held(labelled) > 0.02:
            raise ValueError("Some rows were seen in fit. Pass only later ones.")
        additions = model.as_due(labelled)
        if not additions:
            raise ValueError("These rows are of periods that were seen in fit. Pass later ones.")

        name = model.period_record().loss_named(loss)
        lines = [self.sums]
        for _, periods, rows in additions:
            weighted_losses = rows.weights * rows.losses(name)[:, 0]
            lines.append(
                np.column_stack([periods, rows.weights > 0, rows.weights, weighted_losses])
            )
        periods, *columns = np.vstack(lines).T
        distinct, places = np.unique(periods, return_inverse=True)
        sums = np.column_stack([distinct, *(np.bincount(places, column) for column in columns)])

        watch = replace(self, sums=sums)
        return replace(watch, alarm=self.alarm or watch._first_alarm(horizon, delta))

    def _first_alarm(self, horizon: int, delta: float) -> int | None:
        losses = self.losses
        if len(losses) == 0:
            return None
        # The bets need only that a loss is not negative, so any scale will do.
        scale = max(self.level, losses.max())
        return first_alarm(alarm_wealth(losses / scale, self.level / scale), horizon, delta)
