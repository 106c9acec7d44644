"""What is kept of the certified tasks' predictions, for other losses, sets and abstention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..bounds.evidence import Refusal
from ..tasks.outcomes import Outcomes, join_outcomes, outcomes_of
from ..tasks.predictions import Predictions, task_weights

MOST_ROWS = 2**17  # In equal parts for the groups. Each class of a kept task has one in any case.
MOST_GROUPS = 2**14
FROM_FORMAT_1 = Refusal(
    "This model was saved in format 1, which kept each certified task's error and no predictions. "
    "Fit it again. For another loss, you can also pass held-out tasks to skmeta.certify."
)
NOTHING_KEPT = Refusal(
    "With predictor='gibbs' or bound='stability', fit keeps no predictions. Leave those out. For "
    "another loss, you can also pass held-out tasks to skmeta.certify."
)
# Calls a function on each chunk of some tasks' predictions, with its part of the arrays given.
Mapper = Callable[..., list[Any]]
TaskLosses = Sequence[Callable[[Predictions], np.ndarray]]


@dataclass(frozen=True, eq=False)
class KeptOutcomes:
    outcomes: Outcomes
    groups: np.ndarray  # Of each kept task: 0, 1, ...
    is_whole: bool  # No row was left out.
    levels: np.ndarray | None = None  # Of confidence, for abstention; fixed without these tasks.
    # Of each task, if rows and not groups are to count alike: its rows over the most it can have.
    fullness: np.ndarray | None = None
    is_erased: np.ndarray | None = None  # Of each task: its targets are gone, and its errors stay.
    thresholds: dict[Any, float] = field(default_factory=dict, init=False)  # Found so far.

    @property
    def row_groups(self) -> np.ndarray:
        return self.groups[self.outcomes.task_of_row]

    @property
    def row_shares(self) -> np.ndarray:
        """They add up to 1 in each group."""
        return self.outcomes.weights * task_weights(self.groups)[self.outcomes.task_of_row]

    def group_means(self, values: np.ndarray) -> np.ndarray:
        """From one value for each row to one for each group."""
        return np.bincount(self.row_groups, self.row_shares * values)

    def erased(self, tasks: np.ndarray) -> "KeptOutcomes":
        """Without the targets of the tasks in this mask.

        To drop those tasks would void every bound, as they may have been picked for their errors.
        """
        rows = self.outcomes
        changes: dict[str, Any] = {"truth": 0, "answers": rows.answers - rows.truth}
        if rows.labels is not None:
            changes["answers"] = rows.answers != rows.truth
        if rows.second is not None:
            changes |= {"second": 0, "is_second": False}
        is_gone = tasks[rows.task_of_row]
        columns = {
            name: np.where(is_gone, new, getattr(rows, name)) for name, new in changes.items()
        }
        is_erased = tasks if self.is_erased is None else tasks | self.is_erased
        return replace(self, outcomes=replace(rows, **columns), is_erased=is_erased)


def score_and_keep(
    mapper: Mapper,
    losses: TaskLosses,
    groups: np.ndarray,
    n_labels: np.ndarray,
    seed: int,
    stopped: bool = False,
) -> tuple[np.ndarray, KeptOutcomes]:
    """In one pass: the losses, of shape (losses, tasks), and a sample of the rows.

    ``groups`` and ``n_labels`` are those of each task. ``stopped``: a stopping rule set the number
    of groups, so a bound holds only for all of them.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    rng = np.random.default_rng(seed)
    allowances = _allowances(groups, n_labels, rng, stopped)
    keys = rng.integers(2**63, size=len(groups), dtype=np.uint64)
    measured, parts, counts = zip(*mapper(partial(_score, losses), allowances, keys), strict=True)
    outcomes = join_outcomes(list(parts))
    kept_groups = np.unique(groups[allowances > 0], return_inverse=True)[1]
    return np.hstack(measured), KeptOutcomes(
        outcomes, kept_groups, sum(counts) == len(outcomes.truth)
    )


def keep_rows(predictions: Predictions, seed: int) -> KeptOutcomes:
    """Where each row is a sample of its own."""

    def mapper(job: Callable[..., Any], *notes: np.ndarray) -> list[Any]:
        return [job(predictions, *notes)]

    return score_and_keep(mapper, [], np.arange(len(predictions.sizes)), predictions.sizes, seed)[1]


def _score(
    losses: TaskLosses, predictions: Predictions, allowances: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, Outcomes, int]:
    measured = np.array([loss(predictions) for loss in losses])
    outcomes = outcomes_of(predictions)
    if (allowances < outcomes.sizes).any():
        outcomes = outcomes.thinned(allowances, keys)
    return measured, outcomes, int(predictions.sizes.sum())


def _allowances(
    groups: np.ndarray, n_labels: np.ndarray, rng: np.random.Generator, stopped: bool
) -> np.ndarray:
    """Rows for each task. They depend on no other group's content, so groups stay independent."""
    counts = np.bincount(groups)
    n_kept = len(counts) if stopped else min(len(counts), MOST_GROUPS)
    budget = max(1, MOST_ROWS // n_kept)
    most_labels = np.ones(len(counts), np.int64)
    np.maximum.at(most_labels, groups, n_labels)
    n_tasks = np.clip(budget // most_labels, 1, counts)
    order = np.lexsort((rng.random(len(groups)), groups))
    ranks = np.argsort(order) - (np.cumsum(counts) - counts)[groups]
    is_kept = (ranks < n_tasks[groups]) & (rng.permutation(len(counts)) < n_kept)[groups]
    return is_kept * (budget // n_tasks)[groups]


def kept_document(kept: KeptOutcomes | Refusal) -> dict[str, Any]:
    if isinstance(kept, Refusal):
        return {"refusal": kept.reason}
    names = Outcomes.__dataclass_fields__
    return {
        "outcomes": {name: getattr(kept.outcomes, name) for name in names},
        "groups": kept.groups,
        "is_whole": kept.is_whole,
        "levels": kept.levels,
        "fullness": kept.fullness,
        "is_erased": kept.is_erased,
    }


def read_kept(stored: dict[str, Any] | None) -> KeptOutcomes | Refusal:
    if stored is None:
        return FROM_FORMAT_1
    if "refusal" in stored:
        return Refusal(stored["refusal"])
    outcomes = Outcomes(**stored["outcomes"])
    kept = replace(KeptOutcomes(**stored), outcomes=outcomes)
    sizes = outcomes.sizes
    has_rows = sizes.min() > 0 and sizes.sum() == len(outcomes.truth)
    if not (has_rows and 0 <= kept.groups.max() < len(kept.groups) == len(sizes)):
        raise ValueError("the kept predictions do not match their tasks")
    return kept
