"""`Monitor`: is the certificate still true?"""

import math
import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np

from ..bounds import Certificate, CertificateWarning
from ..bounds.base import check_count, check_delta
from ..bounds.betting import alarm_wealth, first_alarm
from ..bounds.evidence import Evidence, Refusal
from ..bounds.wording import SCALED_LOSS
from ..estimators.few_shot import BaseFewShot
from ..estimators.record import FitRecord
from ..estimators.wrappers import unwrap
from ..grouped.model import TableModel
from ..losses.names import loss_document, needs_cap, read_loss
from ..tasks.task import as_sequence
from .held_out import trial_of
from .own import is_own
from .period_watch import PeriodWatch
from .selection import get_certificate
from .stream import Stream
from .tables import TableTrial
from .trial import Trial, choose_loss


class Monitor:
    """Follow a deployed model's loss, and sound an alarm when its certificate no longer holds.

    It can be stored with `skmeta.save` or ``joblib.dump``, and goes on where it was.

    Parameters
    ----------
    model
        Anything that `certify` takes. Start a new monitor when you fit it again.
    delta : float in (0, 1)
        The chance that any of its certificates ever fails. While each task's expected loss is
        within the level, it is also the most that the chance of an alarm within ``horizon`` is.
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
        the fitted ids.

    Attributes
    ----------
    alarm_ : int or None
        The count of tasks, or of periods, at which the level was found broken. Once set, it stays.
    level_ : float
    n_tasks_ : int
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
        self.model = model.estimator if isinstance(model, BaseFewShot) else model
        self.delta = float(delta)
        self.horizon = int(horizon)
        self.loss = loss
        self.pos_label = pos_label
        self.about = about
        self.alarm_: int | None = None
        self._fit = _fit_of(self.model)
        self._stream = Stream()
        self._wealth: Any = 0.0
        self._periods: PeriodWatch | None = None
        self._is_level_given = level is not None
        # For a flat table, the level at each support size that has come up.
        has_ladder = level is None and isinstance(self._fit, TableModel)
        self._by_support: dict[str, float] | None = {} if has_ladder else None
        has_record = isinstance(self._fit, TableModel) and self._fit.record is not None
        if about not in ("auto", "new_id", *["next_period"] * has_record):
            raise ValueError(
                "about must be 'auto', 'new_id' or, for a grouped model with an order, "
                f"'next_period'; got {about!r}."
            )
        self.level_ = math.nan if level is None else float(level)
        has_no_ids = has_record and isinstance(self._fit.ladder.at(None).uses[0].evidence, Refusal)
        if about == "next_period" or (about == "auto" and has_no_ids):
            self._periods = self._new_period_watch()
            self.level_ = self._periods.level
        elif level is None:
            self.level_ = _fitted_level(self.model, delta, loss=loss, pos_label=pos_label)

    @property
    def n_tasks_(self) -> int:
        if self._periods is not None:
            return len(self._periods.losses)
        return int(self._stream.counts.sum())

    def update(self, tasks: Any, y: Any = None) -> Self:
        """Score the next tasks, in the order in which they came.

        They may be later rows of groups that ``fit`` knew. In one call, the tasks of a group count
        as one. A call that fails changes nothing.

        For the model of a flat table, pass rows and their targets ``y``, **before** you give them
        to its own ``update``. They are predicted as ``predict`` would now.
        """
        self._check_same_fit()
        found = unwrap(self.model)
        if y is None and self._periods is None:
            tasks = as_sequence(tasks)
            return self._follow(trial_of(self.model, tasks, self.loss, takes_known_groups=True))
        if found.grouped is None:
            raise TypeError(
                "Only the monitor of a GroupedClassifier or GroupedRegressor takes rows and y. Cut "
                "them with skmeta.tasks_from_groups."
            )
        labelled = found.grouped._labelled(found.transform(tasks), y)
        periods = self._periods
        is_undecided = self.about == "auto" and self._stream.evidence is None and periods is None
        if (
            is_undecided
            and self._fit.record
            and self._fit.is_known(labelled.table.ids).mean() > 0.5
        ):
            first = self._fit.record.calendar.period_of(labelled.table.times).min()
            periods = self._new_period_watch(first)
        if periods is None:
            return self._follow(TableTrial.of_rows(found, labelled))
        self._periods = periods.followed_by(self._fit, labelled, self.loss)
        self.level_ = periods.level
        self.alarm_ = self.alarm_ or self._periods.alarm(self.horizon, self.delta)
        return self

    def _new_period_watch(self, first: float = math.inf) -> PeriodWatch:
        """Its level owes nothing to the periods from the ``first`` that it watches."""
        unwrap(self.model).estimator._check_no_leak()
        level = self.level_ if self._is_level_given else None
        return PeriodWatch.start(self._fit, self.delta, self.loss, level, first)

    def _follow(self, trial: Trial) -> Self:
        summary = trial.reading.summary
        seen = self._fit.fitted.seen if isinstance(self._fit, FitRecord) else None
        self._stream.check_new(summary, seen)
        loss = self._chosen_loss(trial)
        evidence = trial.evidence(loss, trial.positions)
        for text in evidence.warnings:  # The alarm is as doubtful as the certificate.
            warnings.warn(text, CertificateWarning, stacklevel=3)
        (levels,) = evidence.group_means(self._levels(loss, trial)[None, trial.positions])
        wealth = _wealth(evidence, levels, self._wealth)
        sounded = first_alarm(wealth, self.horizon, self.delta)

        if self.alarm_ is None and sounded is not None:
            self.alarm_ = self.n_tasks_ + int((evidence.groups < sounded).sum())
        is_known = bool(seen and seen.seen_ids(summary.group_ids))
        is_known |= isinstance(trial, TableTrial) and trial.has_fitted_ids
        self._stream = self._stream.followed_by(evidence, summary, is_known)
        self._wealth = wealth[-1]
        self.loss = loss
        self.pos_label = None
        return self

    def certificate_(self) -> Certificate:
        """Bound the loss from the stream so far. It holds however often you look.

        A monitor of periods gives the model's bound on the next one instead.
        """
        if self._periods is not None:
            if self.alarm_ is not None:
                raise ValueError(
                    f"The alarm sounded at period {self.alarm_}, so the next one is not like those "
                    "on record, and has no bound. Fit the model again."
                )
            return get_certificate(self.model, self.delta, about="next_period", loss=self.loss)
        evidence = self._stream.evidence
        if evidence is None:
            raise ValueError("The monitor has seen no tasks yet. Call update first.")
        if self.alarm_ is not None:
            remark = (
                f"The alarm sounded at task {self.alarm_:,}: the latest tasks, and the next, may "
                "do much worse than this mean over the whole stream."
            )
            evidence = replace(evidence, remarks=(*evidence.remarks, remark))
        return evidence.certificate(self.delta)

    def __repr__(self) -> str:
        unit = "task" if self._periods is None else "period"
        state = "no alarm" if self.alarm_ is None else f"alarm at {unit} {self.alarm_}"
        return f"<Monitor of {self.n_tasks_} {unit}s against {self.level_:.4g}: {state}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "loss": loss_document(self.loss),
            "_stream": self._stream.document(),
            "_periods": self._periods and vars(self._periods),
            "_fit": _fit_of(self.model) is self._fit,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Format 2 had no periods, and held a task estimator's fit itself.
        state = {
            "about": "new_id",
            "_periods": None,
            "_is_level_given": False,
            "_fit": True,
        } | state
        old_fit = state.pop("_record", None)
        vars(self).update(state)
        self.loss = read_loss(state["loss"])
        self._stream = Stream.read(state["_stream"])
        self._periods = state["_periods"] and PeriodWatch(**state["_periods"])
        self._fit = _fit_of(self.model) if state["_fit"] else False
        if isinstance(self._fit, FitRecord) and old_fit is not None:
            self._fit = old_fit

    def _check_same_fit(self) -> None:
        if _fit_of(self.model) is not self._fit:
            raise ValueError("The model was fitted again. Start a new Monitor for it.")

    def _chosen_loss(self, trial: Trial) -> Any:
        if self._stream.evidence is not None:
            return self.loss
        if trial.target == "numbers" and trial.cap is None and needs_cap(self.loss):
            raise ValueError(
                "This model brings no cap for its errors. Pass the one that the level is for, as "
                "loss=skmeta.losses.AbsoluteError(cap)."
            )
        if isinstance(trial, TableTrial):  # The level is for the cap of the main size.
            trial = replace(trial, cap=trial.model.ladder.at(None).cap)
        return choose_loss([trial], self.loss, self.pos_label)[0]

    def _levels(self, loss: Any, trial: Trial) -> np.ndarray:
        """For each task, as a share of the loss's range."""
        low, high = loss.limits
        if not low < self.level_ <= high:
            raise ValueError(f"level must lie in ({low:g}, {high:g}]; got {self.level_!r}.")
        levels = np.full(len(trial.is_certifiable), self.level_)
        if self._by_support is not None and isinstance(trial, TableTrial):
            sizes, places = np.unique(trial.model.ladder.reached(trial.counts), return_inverse=True)
            for size in sizes.tolist():
                if str(size) not in self._by_support:
                    level = _fitted_level(self.model, self.delta, loss=loss, support_size=size)
                    self._by_support[str(size)] = level
            of_rows = np.array([self._by_support[str(size)] for size in sizes.tolist()])[places]
            levels = np.bincount(trial.task_of_row, of_rows) / np.bincount(trial.task_of_row)
        return (levels - low) / (high - low)


def _wealth(evidence: Evidence, levels: np.ndarray, start: Any) -> np.ndarray:
    """Of the gamblers who bet that each sample's risk is above its level."""
    (losses,) = evidence.group_means(evidence.losses)
    if evidence.totals is not None:  # The mean of this is above the level just if the ratio is.
        losses = levels + losses - levels * evidence.group_means(evidence.totals[None])[0]
    least = float(levels.min())
    return alarm_wealth(np.clip(losses * (least / levels), 0, 1), least, start)


def _fit_of(model: Any) -> Any:
    """What changes when the model is fitted again; None if it is not one of ours."""
    found = unwrap(model)
    return getattr(found.estimator, "_record" if found.grouped is None else "_model", None)


def _fitted_level(model: Any, delta: float, **options: Any) -> float:
    if not is_own(model):
        raise ValueError(
            "Only skmeta's estimators come with a certificate to watch. For this model pass "
            "level=, such as skmeta.certify(model, held_out_tasks)."
        )
    certificate = get_certificate(model, delta, **options)
    if certificate.loss == SCALED_LOSS:
        return float(certificate.error_bound or 1.0)
    return float(certificate)
