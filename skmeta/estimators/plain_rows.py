"""``fit(X, y)`` on a plain matrix: one task, whose rows are the samples of the bound."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..tasks.pools import Episode, Pool
from ..tasks.splitting import support_count
from ..tasks.task import Task

_EPISODE_ROWS = 32


@dataclass(frozen=True, eq=False)
class _RowDeck:
    """Deals episodes of rows: a fixed support, or a random one, and queries in turn."""

    pool: Pool
    rows: np.ndarray
    n_support: int
    support: np.ndarray | None
    seed: int
    certifiable: bool
    group: None = None
    origin: None = None

    def deal(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        if self.support is not None:
            return self.support, self.rows[number * _EPISODE_ROWS : (number + 1) * _EPISODE_ROWS]
        size = min(len(self.rows), self.n_support + _EPISODE_ROWS)
        hand = np.random.default_rng([self.seed, number]).choice(self.rows, size, replace=False)
        return hand[: self.n_support], hand[min(self.n_support, size - 1) :]


@dataclass(frozen=True, eq=False)
class RowSplit:
    tasks: list[Task]
    prior_rows: np.ndarray
    support: np.ndarray  # Among the prior's rows; what `predict` adapts to.
    bound_rows: np.ndarray


def split_rows(
    X: Any, y: np.ndarray, prior_size: float | str, support_size: Any, rng: np.random.Generator
) -> RowSplit:
    if prior_size == 0:
        raise ValueError(
            "fit(X, y) takes its support from the prior's rows, so prior_size must be > 0."
        )
    share = 0.7 if isinstance(prior_size, str) else prior_size
    count = min(len(y) - 1, max(1, round(share * len(y))))
    prior_rows, bound_rows = np.split(rng.permutation(len(y)), [count])
    wanted = (
        min(_EPISODE_ROWS, count // 2)
        if support_size is None
        else support_count(count, support_size)
    )
    n_support, pool = max(1, min(wanted, count - 1)), Pool(X, y)
    support, seed = prior_rows[:n_support], int(rng.integers(2**62))
    free: Any = _RowDeck(pool, prior_rows, n_support, None, seed, certifiable=False)
    held: Any = _RowDeck(pool, bound_rows, n_support, support, seed, certifiable=True)
    # Enough episodes that every row is a query about twice.
    tasks: list[Task] = [Episode.cut(free, i) for i in range(max(32, 2 * count // _EPISODE_ROWS))]
    tasks += [Episode.cut(held, i) for i in range(-(-len(bound_rows) // _EPISODE_ROWS))]
    return RowSplit(tasks, prior_rows, support, bound_rows)
