"""The Circles problem of Farid and Majumdar (2021)."""

from typing import Any

import numpy as np

from ..bounds.base import check_count
from ..tasks.splitting import as_seed
from ..tasks.task import Task

_MAX_ROWS = 200_000_000


def make_circle_tasks(
    n_tasks: int, *, n_support: int = 10, n_queries: int = 250, random_state: Any = None
) -> list[Task]:
    """Tasks that ask whether a point of the unit disc lies outside (1) or inside (0) a circle.

    A task's circle has its centre at distance U[0.1, 0.4] and angle U[0, pi], and its radius is
    U[0.1, 1 - distance]. Points lie at distance U[0, 1], at any angle. With ``n_queries=0`` the
    tasks have no queries.
    """
    check_count(1, n_tasks=n_tasks, n_support=n_support)
    check_count(0, n_queries=n_queries)
    n_rows = n_support + n_queries
    if n_tasks * n_rows > _MAX_ROWS:
        raise ValueError(f"That is more than {_MAX_ROWS:,} rows. Make the tasks lazily instead.")
    rng = np.random.default_rng(as_seed(random_state))
    distances = rng.uniform(0.1, 0.4, (n_tasks, 1))
    centres = _points(distances, rng.uniform(0, np.pi, (n_tasks, 1)))
    radii = rng.uniform(0.1, 1 - distances)
    X = _points(rng.random((n_tasks, n_rows)), rng.uniform(0, 2 * np.pi, (n_tasks, n_rows)))
    y = (np.linalg.norm(X - centres, axis=2) > radii).astype(np.int64)
    if n_queries == 0:
        return [Task(rows, labels) for rows, labels in zip(X, y, strict=True)]
    return [
        Task(rows[:n_support], labels[:n_support], rows[n_support:], labels[n_support:])
        for rows, labels in zip(X, y, strict=True)
    ]


def _points(distances: np.ndarray, angles: np.ndarray) -> np.ndarray:
    return np.stack([distances * np.cos(angles), distances * np.sin(angles)], 2).astype(np.float32)
