"""`cross_val_estimate`: what can be said of a model that leaves no group for a certificate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier

from ..bounds.base import check_count, check_delta
from ..bounds.wording import estimate_sentence
from ..data.containers import indexable, take_rows
from ..data.ids import read_ids
from ..data.labels import read_table_targets
from ..data.schema import RawTable, find_id_columns
from ..estimators.wrappers import is_ours
from ..evidence.evidence import Evidence
from ..tables.base import BaseGrouped
from ..tasks.splitting import as_seed, number_tasks
from ..tasks.task import as_sequence, holds_tasks
from .scoring import choose_loss, is_grouped, on_tasks


@dataclass(frozen=True)
class Estimate:
    """An approximate upper limit on a loss. It is no `Certificate`, and no float."""

    loss: str
    mean: float  # Over the groups.
    upper: float
    delta: float
    n: int  # Groups.
    text: str

    def __str__(self) -> str:
        return self.text


def cross_val_estimate(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    delta: float = 0.05,
    loss: Any = None,
    pos_label: Any = None,
    cv: int = 5,
    random_state: Any = 0,
) -> Estimate:
    """Estimate the loss of a model that trains on all groups, as with ``prior_size=1``.

    It puts the losses from cross-validation by group into the held-out bound. **That is not a
    guarantee**: the folds' models share training groups, and none of them is the final model. It
    comes close if adding a few groups changes the model little (Bayle et al. 2020).

    Parameters
    ----------
    estimator : skmeta task estimator, a task pipeline, or a grouped estimator
        It is cloned and fitted ``cv`` times.
    X, y
        As for its ``fit``: tasks, or a table and its targets. Tasks marked ``certifiable=False``
        always train.
    delta, loss, pos_label
        As in ``certificate_``. A regressor's cap is that of the first fold's model.
    cv : int
        The number of folds.
    random_state : int, RandomState, Generator or None
        Deals the groups into folds.

    Returns
    -------
    Estimate
        It prints as a sentence, and has ``mean``, ``upper``, ``loss``, ``delta`` and ``n``.
    """
    check_delta(delta)
    check_count(2, cv=cv)
    rng = np.random.default_rng(as_seed(random_state))
    if isinstance(estimator, BaseGrouped):
        folds = _table_folds(estimator, X, y, cv, rng)
    elif holds_tasks(X) and is_ours(estimator) and not is_grouped(estimator):
        folds = _task_folds(estimator, as_sequence(X), cv, rng)
    else:
        raise TypeError(
            "cross_val_estimate takes a skmeta task estimator with tasks, or a grouped one with "
            f"its table; got {type(estimator).__name__}. For others, use skmeta.certify."
        )
    chosen = None
    parts = []
    for model, tasks in folds:
        scorable = on_tasks(model, tasks, loss)
        chosen = chosen or choose_loss([scorable], loss, pos_label)[0]
        parts.append(scorable.evidence(chosen, scorable.certifiable_positions()))
    limit = _joined(parts).certificate(delta)
    text = estimate_sentence(limit.claim, limit.bound, f"{cv}-fold cross-validation")
    return Estimate(limit.loss, limit.empirical, float(limit), limit.delta, limit.n, text)


def _task_folds(
    estimator: Any, tasks: Any, cv: int, rng: np.random.Generator
) -> Iterator[tuple[Any, Any]]:
    """Yield each fold's fitted model, and the tasks that it has not seen."""
    groups, numbers = number_tasks(tasks)
    for is_held in _held_masks(groups, np.array(numbers.certifiable), cv, rng):
        model = clone(estimator).fit([tasks[i] for i in np.flatnonzero(~is_held).tolist()])
        yield model, [tasks[i] for i in np.flatnonzero(is_held).tolist()]


def _table_folds(
    estimator: BaseGrouped, X: Any, y: Any, cv: int, rng: np.random.Generator
) -> Iterator[tuple[Any, Any]]:
    """Yield each fold's fitted model, and the ids that it has not seen, as tasks."""
    raw = RawTable.of(X)
    is_given, targets = read_table_targets(X, y, len(raw), is_classifier(estimator))
    positions = np.flatnonzero(is_given)
    id_columns = {name: raw.columns[name] for name in find_id_columns(raw, estimator.group)}
    ids = read_ids(id_columns).take(positions)
    for is_held in _held_masks(ids.of_row, np.ones(len(ids.keys), bool), cv, rng):
        X_train = take_rows(indexable(X), positions[~is_held])
        X_held = take_rows(indexable(X), positions[is_held])
        model = clone(estimator).fit(X_train, targets[~is_held])
        yield model, model.make_tasks(X_held, targets[is_held])


def _held_masks(
    groups: np.ndarray, may_be_held: np.ndarray, cv: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Deal the groups into folds, and return for each fold a mask over ``groups``."""
    order = rng.permutation(np.flatnonzero(may_be_held))
    if len(order) < cv:
        raise ValueError(f"cv={cv} needs as many groups to score; there are {len(order)}.")
    return [np.isin(groups, order[fold::cv]) for fold in range(cv)]


def _joined(parts: list[Evidence]) -> Evidence:
    """Lay the folds' samples end to end, under the first one's claim."""
    starts = np.cumsum([0, *(part.n for part in parts[:-1])])
    totals = [part.totals for part in parts if part.totals is not None]
    return replace(
        parts[0],
        losses=np.hstack([part.losses for part in parts]),
        groups=np.hstack([part.groups + start for part, start in zip(parts, starts, strict=True)]),
        totals=np.hstack(totals) if totals else None,
    )
