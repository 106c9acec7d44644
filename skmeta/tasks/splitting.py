"""Splitting a task's rows into support and queries, and a list of tasks along its groups."""

from collections.abc import Hashable, Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.model_selection import BaseCrossValidator

from ..data.fingerprints import canonical_id, id_fingerprint, mix
from ..data.ids import is_nan, untensored
from .task import Task, as_sequence, as_task


def as_seed(random_state: Any) -> int:
    """Return an integer seed. None takes fresh entropy, not numpy's global generator."""
    if isinstance(random_state, Integral) and int(random_state) >= 0:
        return int(random_state)
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**63))
    raise ValueError(
        "random_state must be None, a non-negative integer, a RandomState or a Generator; got "
        f"{random_state!r}."
    )


def check_support_size(size: Any) -> None:
    """Refuse a ``support_size`` that is not a count, a share or None."""
    is_count = isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 1
    if not (size is None or is_count or (isinstance(size, Real) and 0 < float(size) < 1)):
        raise ValueError(
            "support_size must be a number of rows (an integer from 1), a share between 0 and 1, "
            f"or None; got {size!r}."
        )


def support_count(n_rows: int, support_size: int | float | None) -> int:
    """Return how many of ``n_rows`` are the support. By default, half of them are."""
    if isinstance(support_size, Integral):
        return int(support_size)
    return max(1, int((support_size or 0.5) * n_rows + 1e-9))


def blind_order(row_hashes: np.ndarray, salt: int = 0) -> np.ndarray:
    """Return a uniform shuffle of a task's rows that depends on their features, not on labels."""
    seed = row_hashes.sum(keepdims=True) + np.uint64(salt)
    return np.argsort(mix(mix(np.arange(len(row_hashes))) + seed))


def salt_of(task: Task, position: int) -> int:
    """Return a salt for `blind_order`, so that groups with equal features are split differently."""
    return 0 if task.group is None else id_fingerprint(group_name(task, position))


def group_name(task: Task, position: int) -> Hashable:
    """Return a task's group as a value that is equal for all tasks of that group."""
    try:
        name = untensored(task.group)
        hash(name)
    except TypeError:
        name = np.nan
    if is_nan(name):
        raise ValueError(
            f"Task {position}: its group is {task.group!r}. Use a string, a number or a tuple, or "
            "None for a group of its own."
        )
    return name


class GroupNumbers:
    """GroupNumbers numbers the groups of tasks as they go by, and notes the certifiable ones.

    All spellings of one id share a number. A task without a group gets a number of its own.
    """

    def __init__(self) -> None:
        self.named: dict[Hashable, int] = {}  # The number of each id, as it was written.
        self._number_by_key: dict[Hashable, int] = {}
        self.certifiable: list[bool] = []  # For each group: whether all its tasks are.

    def add(self, task: Task, position: int) -> int:
        """Note a task, and return the number of its group."""
        next_number = len(self.certifiable)
        number = next_number
        if task.group is not None:
            name = group_name(task, position)
            if name not in self.named:
                self.named[name] = self._number_by_key.setdefault(canonical_id(name), next_number)
            number = self.named[name]
        if number == next_number:
            self.certifiable.append(True)
        self.certifiable[number] &= bool(task.certifiable)
        return number


def number_tasks(tasks: Any) -> tuple[np.ndarray, GroupNumbers]:
    """Return each task's group number, and the `GroupNumbers` that gave them."""
    numbers = GroupNumbers()
    return np.array([numbers.add(as_task(tasks[i], i), i) for i in range(len(tasks))]), numbers


def reserve_groups(certifiable: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of the groups to learn from: all uncertifiable ones, topped up to ``share``.

    The choice is blind to the data. Below a share of 1, one certifiable group is always left.
    """
    reserved = ~certifiable
    candidates = rng.permutation(np.flatnonzero(certifiable))
    if share < 1:
        candidates = candidates[:-1]
    if share > 0:
        n_lacking = max(1, round(share * len(certifiable))) - int(reserved.sum())
        reserved[candidates[: max(0, n_lacking)]] = True
    return reserved


class TaskKFold(BaseCrossValidator):
    """Split a list of tasks into K folds, keeping each group together.

    Certifiable groups and the others are each spread evenly over the folds.

    Parameters
    ----------
    n_splits : int
    shuffle : bool
        Whether to shuffle the groups before dealing them out.
    random_state : int, RandomState, Generator or None
        Used only with ``shuffle``.
    """

    def __init__(
        self, n_splits: int = 5, *, shuffle: bool = False, random_state: Any = None
    ) -> None:
        if not isinstance(n_splits, int | np.integer) or n_splits < 2:
            raise ValueError(f"n_splits must be an integer, at least 2; got {n_splits!r}.")
        self.n_splits = n_splits
        self.shuffle = shuffle
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return self.n_splits

    def split(
        self, X: Any, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the positions of the training and the test tasks of each fold."""
        if groups is not None:
            raise ValueError("TaskKFold reads groups from the tasks. Set Task(..., group=...).")
        group_of_task, numbers = number_tasks(as_sequence(X))
        certifiable = np.array(numbers.certifiable)
        order = np.arange(len(certifiable))
        if len(order) < self.n_splits:
            raise ValueError(
                f"n_splits={self.n_splits} needs as many groups, but the tasks have {len(order)}. "
                "Lower n_splits."
            )
        if self.shuffle:
            order = np.random.default_rng(as_seed(self.random_state)).permutation(order)
        order = order[np.argsort(certifiable[order], kind="stable")]
        fold = (np.argsort(order) % self.n_splits)[group_of_task]
        for held_out in range(self.n_splits):
            yield np.flatnonzero(fold != held_out), np.flatnonzero(fold == held_out)
