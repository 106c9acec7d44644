"""`Monitor`: is the certificate still true?"""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError

from .._pickling import Versioned
from .._sharing import lock_of, shallow_copy
from ..bounds.base import check_count, check_delta
from ..bounds.certificate import Certificate
from ..estimators.base import BaseMetaEstimator, FitRecord, record_of
from ..estimators.few_shot import BaseFewShot, source_estimator
from ..estimators.wrappers import is_ours, unwrap
from ..losses.base import Loss
from ..losses.names import needs_cap
from ..tables.base import BaseGrouped, table_model_of
from ..tables.labelled import LabelledTable
from ..tables.model import TableModel
from ..tasks.task import as_sequence
from .model_on_tasks import ModelOnTasks
from .scoring import choose_loss, on_tasks
from .selection import get_certificate
from .tables import TableOnTasks
from .watches import PeriodWatch, TaskWatch


class Monitor(Versioned):
    """Follow a deployed model's loss, and sound an alarm when its certificate no longer holds.

    It can be stored with `skmeta.save` or ``joblib.dump``, and goes on where it was.

    Parameters
    ----------
    model
        Anything that `certify` takes. The monitor follows a ``refit``; after a ``fit``, start
        a new one.
    delta : float in (0, 1)
        The chance that any of its certificates ever fails. It also bounds the chance of a false
        alarm within ``horizon``, as long as each task's expected loss is within the level.
    horizon : int
        In tasks or periods. The monitor runs on past it, and each further horizon adds ``delta``.
    loss, pos_label
        As in `certify`.
    level : float, optional
        The loss to hold the model to. The default is its fitted certificate at ``delta``. For a
        flat table, an id is held to that of the largest certified support size that it has
        reached. For a model that has none, pass one from `certify`.
    about : {"auto", "new_id", "next_period"}
        For a grouped model with an order. "next_period" takes each period as one sample, and holds
        it to the bound on the next period. "auto" does so if most rows of the first update are of
        the fitted ids, or if no id was certified. If the record is too short for that bound, its
        worst period is the level.

    Attributes
    ----------
    alarm_ : int or None
        The count of tasks, or of periods, at which the level was found broken. Once set, it stays.
    level_ : float
        The loss that the model is held to.
    n_tasks_ : int
        The tasks, or the settled periods, that have been scored.
    """

    def __init__(
        self,
        model: Any,
        delta: float = 0.05,
        *,
        horizon: int = 1000,
        loss: Any = None,
        pos_label: Any = None,
        level: float | None = None,
        about: str = "auto",
    ) -> None:
        check_delta(delta)
        check_count(1, horizon=horizon)
        # An adapted model stands for the estimator that it came from, which can score any task.
        self.model = source_estimator(model) if isinstance(model, BaseFewShot) else model
        self.delta = float(delta)
        self.horizon = int(horizon)
        self.loss = loss  # The first update of tasks turns these two into one `Loss`.
        self.pos_label = pos_label
        self.about = about
        self._fit = current_fit(self.model)  # To notice if the model is fitted again.
        self._given_level = None if level is None else float(level)
        # A cache of a table's certified level for each support size; unused if a level is given.
        self._levels_by_support: dict[int, float] = {}
        # A watch holds the losses so far and the alarm, by task or by period. With about="auto",
        # the first update may still switch to periods, and change the level too.
        self._watch = self._first_watch()
        self.level_ = self._first_level(self._watch)

    @property
    def alarm_(self) -> int | None:
        return self._watch.alarm

    @property
    def n_tasks_(self) -> int:
        return self._watch.count

    def update(self, tasks: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Score the next tasks, in the order in which they came.

        They may be later rows of groups that ``fit`` knew. In one call, the tasks of a group count
        as one. A call that fails changes nothing.

        For the model of a flat table, pass rows and their targets ``y``, **before** you give them
        to its own ``update``. They are predicted as ``predict`` would now. If it was fitted with
        ``sample_weight``, its certificate is about weighted rows, so pass theirs too.
        """
        with lock_of(self):
            draft = shallow_copy(self)
            draft._update(tasks, y, sample_weight)
            self.__dict__ = vars(draft)
        return self

    def _update(self, tasks: Any, y: Any, sample_weight: Any) -> None:
        follow_refit(self)
        self._check_weights(y, sample_weight)
        if y is None and isinstance(self._watch, TaskWatch):
            tasks = as_sequence(tasks)
            self._follow_tasks(on_tasks(self.model, tasks, self.loss, takes_known_groups=True))
            return

        if not isinstance(self._fit, TableModel):
            raise TypeError(
                "Only the monitor of a GroupedClassifier or GroupedRegressor takes rows and y. Cut "
                "them with skmeta.tasks_from_groups."
            )
        parts = unwrap(self.model)
        labelled = self._fit.read_labelled(parts.transform(tasks), y, sample_weight)
        watch = self._watch_for(self._fit, labelled)
        if isinstance(watch, TaskWatch):
            self._follow_tasks(TableOnTasks.of_rows(parts, labelled))
        else:
            self._watch = watch.followed_by(
                self._fit, labelled, self.loss, self.horizon, self.delta
            )
            self.level_ = watch.level

    def certificate_(self) -> Certificate:
        """Bound the loss from the stream so far. It holds however often you look.

        A monitor of periods gives the model's bound on the next one instead.
        """
        if follows_current_fit(self):
            follow_refit(self)
        if isinstance(self._watch, TaskWatch):
            return self._watch.certificate(self.delta)
        if self.alarm_ is not None:
            raise ValueError(
                f"The alarm sounded at period {self.alarm_}, so the next one is not like those "
                "on record, and has no bound. Refit the model, and start a new Monitor."
            )
        return get_certificate(self.model, self.delta, about="next_period", loss=self.loss)

    def __repr__(self) -> str:
        unit = "task" if isinstance(self._watch, TaskWatch) else "period"
        state = "no alarm" if self.alarm_ is None else f"alarm at {unit} {self.alarm_}"
        return f"<Monitor of {self.n_tasks_} {unit}s against {self.level_:.4g}: {state}>"

    def _check_weights(self, y: Any, sample_weight: Any) -> None:
        """Refuse to hold an unweighted loss to the level of a weighted one."""
        if y is None and sample_weight is not None:
            raise ValueError("sample_weight is for a table's rows. Pass it together with y.")
        if sample_weight is not None or self._given_level is not None:
            return
        if isinstance(self._fit, TableModel) and self._fit.is_weighted:
            raise ValueError(
                "The model's rows have weights, so its certificate is about a weighted loss. Pass "
                "rows with y and sample_weight, or start a Monitor with level=."
            )

    def _first_watch(self) -> TaskWatch | PeriodWatch:
        """Start the watch that ``about`` asks for, or refuse one that the model cannot have."""
        fit = self._fit
        if isinstance(fit, TableModel) and fit.record is not None:
            # With no certificate for new ids, "auto" has only periods to watch.
            has_only_periods = fit.certificates.at().is_refused
            if self.about == "next_period" or (self.about == "auto" and has_only_periods):
                # No period is watched yet, so the whole record sets the level.
                return PeriodWatch.start(
                    fit, self.delta, self.loss, self._given_level, first_period=math.inf
                )
        if self.about not in ("auto", "new_id"):
            raise ValueError(
                "about must be 'auto', 'new_id' or, for a grouped model with an order, "
                f"'next_period'; got {self.about!r}."
            )
        return TaskWatch()

    def _first_level(self, watch: TaskWatch | PeriodWatch) -> float:
        if isinstance(watch, PeriodWatch):  # It has taken any given level, or found its own.
            return watch.level
        if self._given_level is not None:
            return self._given_level
        return _certified_level(self.model, self.delta, loss=self.loss, pos_label=self.pos_label)

    def _watch_for(self, table: TableModel, labelled: LabelledTable) -> TaskWatch | PeriodWatch:
        """Return the watch for these rows. With ``about="auto"``, the first rows decide."""
        watch = self._watch
        is_undecided = self.about == "auto" and isinstance(watch, TaskWatch) and watch.count == 0
        if not is_undecided or table.record is None:
            return watch
        if table.is_fitted_id(labelled.table.ids).mean() <= 0.5:
            return watch
        first_period = table.record.calendar.period_of(labelled.table.times).min()
        return PeriodWatch.start(table, self.delta, self.loss, self._given_level, first_period)

    def _follow_tasks(self, scorable: ModelOnTasks) -> None:
        """Score tasks and add them to the watch."""
        watch, summary = self._watch, scorable.summary
        assert isinstance(watch, TaskWatch)
        seen = self._fit.fitted.seen if isinstance(self._fit, FitRecord) else None
        watch.check_new(summary, seen)

        loss = self.loss if watch.count else self._choose_loss(scorable)
        positions = scorable.certifiable_positions()
        evidence = scorable.evidence(loss, positions)
        evidence.doubts.warn()  # The alarm is as doubtful as the certificate.
        levels = self._level_of_each_task(loss, scorable)[positions]

        sizes = None
        if isinstance(scorable, TableOnTasks):
            has_fitted_groups = scorable.has_fitted_ids
            if scorable.model.certificates.pools_rows and loss.pools_rows:
                sizes = np.bincount(evidence.groups, scorable.total_weights[positions])
        else:
            has_fitted_groups = seen is not None and bool(seen.seen_ids(summary.group_ids))
        self._watch = watch.followed_by(
            evidence, levels, sizes, summary, has_fitted_groups, self.horizon, self.delta
        )
        self.loss, self.pos_label = loss, None  # Later updates must score the very same loss.

    def _choose_loss(self, scorable: ModelOnTasks) -> Loss:
        if scorable.target == "numbers" and scorable.cap is None and needs_cap(self.loss):
            raise ValueError(
                "This model brings no cap for its errors. Pass the one that the level is for, as "
                "loss=skmeta.losses.AbsoluteError(cap)."
            )
        if isinstance(scorable, TableOnTasks):  # The level is for the cap of the main size.
            scorable = replace(scorable, cap=scorable.model.certificates.at().cap)
        return choose_loss([scorable], self.loss, self.pos_label)[0]

    def _level_of_each_task(self, loss: Loss, scorable: ModelOnTasks) -> np.ndarray:
        """Return the level that each task is held to, as a share of the loss's range."""
        low, high = loss.limits
        if not low < self.level_ <= high:
            raise ValueError(f"level must lie in ({low:g}, {high:g}]; got {self.level_!r}.")
        levels = np.full(len(scorable.is_certifiable), self.level_)
        if self._given_level is None and isinstance(scorable, TableOnTasks):
            sizes = scorable.model.certificates.size_reached(scorable.counts)
            of_rows = [self._level_at(size, loss) for size in sizes.tolist()]
            levels = np.bincount(scorable.task_of_row, of_rows) / np.bincount(scorable.task_of_row)
        return (levels - low) / (high - low)

    def _level_at(self, support_size: int, loss: Loss) -> float:
        if support_size not in self._levels_by_support:
            level = _certified_level(self.model, self.delta, loss=loss, support_size=support_size)
            self._levels_by_support[support_size] = level
        return self._levels_by_support[support_size]


def _certified_level(model: Any, delta: float, **options: Any) -> float:
    """Return the model's fitted certificate, as a bound on the loss that a monitor can score."""
    if not is_ours(model):
        raise ValueError(
            "Only skmeta's estimators come with a certificate to watch. For this model pass "
            "level=, such as skmeta.certify(model, held_out_tasks)."
        )
    certificate = get_certificate(model, delta, **options)
    if certificate.claim.loss.scaling:
        return float(certificate.error_bound or 1.0)
    return float(certificate)


# A monitor's own methods are for users. Other parts of skmeta use these functions.


def watch_of(monitor: Monitor) -> TaskWatch | PeriodWatch:
    """Return what the monitor has seen so far."""
    return monitor._watch


def current_fit(model: Any) -> FitRecord | TableModel | None:
    """Return the object that a new fit of the model replaces; None if it is no fit of ours."""
    estimator = unwrap(model).estimator
    try:
        if isinstance(estimator, BaseGrouped):
            return table_model_of(estimator)
        return record_of(estimator) if isinstance(estimator, BaseMetaEstimator) else None
    except NotFittedError:
        return None


def follows_current_fit(monitor: Monitor) -> bool:
    """Return whether the model is the one that the monitor started with, or a refit of that."""
    fit, current = monitor._fit, current_fit(monitor.model)
    if isinstance(fit, TableModel) and isinstance(current, TableModel):
        return current.lineage is fit.lineage
    return current is fit


def follow_refit(monitor: Monitor) -> None:
    """Move the monitor on to the model as it is now, or raise if that was fitted afresh."""
    with lock_of(monitor):
        if not follows_current_fit(monitor):
            raise ValueError("The model was fitted again. Start a new Monitor for it.")
        old, new, watch = monitor._fit, current_fit(monitor.model), monitor._watch
        if not (isinstance(old, TableModel) and isinstance(new, TableModel)):
            return
        changes: dict[str, Any] = {"_fit": new}
        is_refitted = new.for_new_ids.predictor is not old.for_new_ids.predictor
        if is_refitted and isinstance(watch, TaskWatch):
            # New ids are held to the new certificates, and the stream is no longer of one model.
            changes |= {"level_": monitor._first_level(watch), "_levels_by_support": {}}
            if watch.count:
                changes["_watch"] = replace(watch, group_names=None)
        vars(monitor).update(changes)
