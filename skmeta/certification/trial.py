"""A model of any kind beside the tasks that it is to be scored on, and the evidence from that."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..bounds.evidence import Evidence
from ..evidence.kept import Mapper, score_and_keep
from ..evidence.other_losses import about_loss
from ..fitting import auto
from ..fitting.training_set import Reading
from ..losses import Loss
from ..losses.names import needs_cap, resolve_loss
from ..tasks.outcomes import Outcomes, join_outcomes, outcomes_of
from ..tasks.packed import PackedTasks
from ..tasks.targets import Numbers

_MOST_GROUPS_FOR_CAP = 20
_TASKS_PER_PACK = 256


@dataclass(frozen=True, eq=False)
class Trial(ABC):
    reading: Reading
    is_certifiable: np.ndarray  # For each task.
    target: str  # "classes" or "numbers".
    cap: float | None  # For errors in numbers, if the model brings one.

    @property
    def positions(self) -> np.ndarray:
        if not self.is_certifiable.any():
            raise ValueError(
                "Every task is marked certifiable=False. If they come from sample_tasks, pass "
                "holdout=1."
            )
        return np.flatnonzero(self.is_certifiable)

    def labels(self) -> list[Any]:
        """Those that the model can answer with, as far as that is known."""
        return self.task_labels()

    def check_labels(self, answerable: list[Any]) -> None:
        """Refuse a model whose classes are named otherwise, as by a LabelEncoder."""
        own, true = set(answerable), set(self.task_labels())
        if own - true and true - own:
            raise ValueError(
                f"The model answers with the labels {sorted(own, key=str)[:10]}, but the tasks "
                f"have {sorted(true, key=str)[:10]}, so it would count as wrong where it is "
                "right. Give both the same labels."
            )

    def _check_answers(self, outcomes: Outcomes) -> None:  # noqa: B027
        """For a model whose labels show only in its answers."""

    def task_labels(self) -> list[Any]:
        packs = self.packs(np.arange(len(self.is_certifiable)))
        names = (name for packed in packs for own in packed.labels for name in own.tolist())
        return list(dict.fromkeys(names))

    def packs(self, positions: np.ndarray) -> Iterator[PackedTasks]:
        for start in range(0, len(positions), _TASKS_PER_PACK):
            yield self.reading.store.take(positions[start : start + _TASKS_PER_PACK])

    @abstractmethod
    def mapper(self, positions: np.ndarray, needs_probabilities: bool = False) -> Mapper: ...

    @abstractmethod
    def _stated(self, positions: np.ndarray, losses: np.ndarray) -> Evidence:
        """What is claimed and assumed of the model on these tasks. ``losses`` lie in [0, 1]."""

    def evidence(self, loss: Loss, positions: np.ndarray) -> Evidence:
        summary = self.reading.summary
        (losses, totals), kept = score_and_keep(
            self.mapper(positions, loss._needs_probabilities),
            [loss, loss._totals],
            summary.groups[positions],
            summary.n_labels[positions],
            seed=0,  # The sample serves only remarks; the losses are of all rows.
        )
        self._check_answers(kept.outcomes)
        low, high = loss.limits
        stated = self._stated(positions, (losses[None] - low) / (high - low))
        return about_loss(stated, loss, losses, totals, kept)


def choose_loss(trials: list[Trial], loss: Any, pos_label: Any) -> tuple[Loss, np.ndarray]:
    """The loss for all the trials, which share their tasks, and the positions left to certify."""
    first = trials[0]
    positions = np.intersect1d(first.positions, trials[-1].positions)
    cap = first.cap or trials[-1].cap
    if cap is None and first.target == "numbers" and needs_cap(loss):
        cap, positions = _set_aside_for_cap(first, positions)
    return resolve_loss(loss, pos_label, first.target, first.labels, cap), positions


def _set_aside_for_cap(trial: Trial, positions: np.ndarray) -> tuple[float, np.ndarray]:
    """A cap that followed the certified errors would bias their mean."""
    groups = trial.reading.summary.groups
    spare = np.setdiff1d(groups, groups[positions])
    if len(spare) == 0:
        spare = np.random.default_rng(0).permutation(np.unique(groups))
        if len(spare) == 1:
            raise ValueError(
                "The errors need a cap, and one group leaves none to choose it on. Pass more "
                "groups, or loss=skmeta.losses.AbsoluteError(cap)."
            )
        spare = spare[: max(1, len(spare) // 10)]
    is_spare = np.isin(groups, spare[:_MOST_GROUPS_FOR_CAP])
    rows = join_outcomes(trial.mapper(np.flatnonzero(is_spare))(outcomes_of))
    scale = Numbers.standardising(rows.truth).scale
    return auto.error_cap(np.abs(rows.answers - rows.truth), scale), positions[~is_spare[positions]]
