"""`Monitor`: is the certificate still true?"""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np

from ..bounds import Certificate, CertificateWarning
from ..bounds.alarm import alarm_wealth, first_alarm
from ..bounds.certificate import SCALED_LOSS
from ..bounds.checks import check_count, check_delta
from ..bounds.evidence import Evidence
from ..estimators.few_shot import BaseFewShot
from ..estimators.wrappers import unwrap
from ..losses.names import loss_document, needs_cap, read_loss
from ..tasks.task import as_sequence
from .held_out import trial_of
from .own import is_own
from .selection import get_certificate
from .stream import Stream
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
        In tasks. The monitor runs on past it, and each further horizon adds ``delta``.
    loss, pos_label
        As in `certify`.
    level : float, optional
        The loss to hold the model to. The default is its fitted certificate at ``delta``. For a
        flat table, an id is held to that of the largest certified support size that it has
        reached. For a model that has none, pass one from `certify`.

    Attributes
    ----------
    alarm_ : int or None
        The count of tasks at which the level was found broken. Once set, it stays.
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
    ) -> None:
        check_delta(delta)
        check_count(1, horizon=horizon)
        self.model = model.estimator if isinstance(model, BaseFewShot) else model
        self.delta = float(delta)
        self.horizon = int(horizon)
        self.loss = loss
        self.pos_label = pos_label
        # For a flat table, the level at each support size that has come up.
        has_ladder = level is None and unwrap(self.model).grouped is not None
        self._by_support: dict[str, float] | None = {} if has_ladder else None
        if level is None:
            level = _fitted_level(self.model, delta, loss=loss, pos_label=pos_label)
        self.level_ = float(level)
        self.alarm_: int | None = None
        self._record = _record_of(self.model)
        self._stream = Stream()
        self._wealth: Any = 0.0

    @property
    def n_tasks_(self) -> int:
        return int(self._stream.counts.sum())

    def update(self, tasks: Any, y: Any = None) -> Self:
        """Score the next tasks, in the order in which they came.

        They may be later rows of groups that ``fit`` knew. In one call, the tasks of a group count
        as one. A call that fails changes nothing.

        For the model of a flat table, pass rows and their targets ``y``, **before** you give them
        to its own ``update``. Each id's rows are then one task, predicted as ``predict`` would now.
        """
        self._check_same_fit()
        model, tasks = _as_tasks(self.model, tasks, y)
        trial = trial_of(model, as_sequence(tasks), self.loss, takes_known_groups=True)
        census = trial.reading.census
        seen = self._record and self._record.fitted.seen
        self._stream.check_new(census, seen)
        loss = self._chosen_loss(trial)
        evidence = trial.evidence(loss, trial.positions)
        for text in evidence.warnings:  # The alarm is as doubtful as the certificate.
            warnings.warn(text, CertificateWarning, stacklevel=2)
        (levels,) = evidence.group_means(
            self._levels(loss, census.n_support[trial.positions])[None]
        )
        wealth = _wealth(evidence, levels, self._wealth)
        sounded = first_alarm(wealth, self.horizon, self.delta)

        if self.alarm_ is None and sounded is not None:
            self.alarm_ = self.n_tasks_ + int((evidence.groups < sounded).sum())
        self._stream = self._stream.followed_by(evidence, census, seen)
        self._wealth = wealth[-1]
        self.loss = loss
        self.pos_label = None
        return self

    def certificate_(self) -> Certificate:
        """Bound the loss from the stream so far. It holds however often you look."""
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
        state = "no alarm" if self.alarm_ is None else f"alarm at task {self.alarm_}"
        return f"<Monitor of {self.n_tasks_} tasks against {self.level_:.4g}: {state}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loss": loss_document(self.loss), "_stream": self._stream.document()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.loss = read_loss(state["loss"])
        self._stream = Stream.read(state["_stream"])

    def _check_same_fit(self) -> None:
        if _record_of(self.model) is not self._record:
            raise ValueError("The model was fitted again. Start a new Monitor for it.")

    def _chosen_loss(self, trial: Trial) -> Any:
        if self._stream.evidence is not None:
            return self.loss
        if trial.target == "numbers" and trial.cap is None and needs_cap(self.loss):
            raise ValueError(
                "This model brings no cap for its errors. Pass the one that the level is for, as "
                "loss=skmeta.losses.AbsoluteError(cap)."
            )
        return choose_loss([trial], self.loss, self.pos_label)[0]

    def _levels(self, loss: Any, n_support: np.ndarray) -> np.ndarray:
        """For each task, as a share of the loss's range."""
        low, high = loss.limits
        if not low < self.level_ <= high:
            raise ValueError(f"level must lie in ({low:g}, {high:g}]; got {self.level_!r}.")
        levels = np.full(len(n_support), self.level_)
        if self._by_support is not None:
            rungs = self._record.fitted.measured.rungs(n_support)
            for size in np.unique(rungs).tolist():
                if str(size) not in self._by_support:
                    level = _fitted_level(self.model, self.delta, loss=loss, support_size=size)
                    self._by_support[str(size)] = level
                levels[rungs == size] = self._by_support[str(size)]
        return (levels - low) / (high - low)


def _wealth(evidence: Evidence, levels: np.ndarray, start: Any) -> np.ndarray:
    """Of the gamblers who bet that each sample's risk is above its level."""
    (losses,) = evidence.group_means(evidence.losses)
    if evidence.totals is not None:  # The mean of this is above the level just if the ratio is.
        losses = levels + losses - levels * evidence.group_means(evidence.totals[None])[0]
    least = float(levels.min())
    return alarm_wealth(np.clip(losses * (least / levels), 0, 1), least, start)


def _as_tasks(model: Any, X: Any, y: Any) -> tuple[Any, Any]:
    """With the model that takes them."""
    found = unwrap(model)
    if y is None:
        return model, X
    if found.grouped is None:
        raise TypeError(
            "Only the monitor of a GroupedClassifier or GroupedRegressor takes rows and y. Cut "
            "them with skmeta.tasks_from_groups."
        )
    for step in found.steps:
        X = step.transform(X)
    return found.estimator, found.grouped._as_predicted(X, y)


def _record_of(model: Any) -> Any:
    return getattr(unwrap(model).estimator, "_record", None)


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
