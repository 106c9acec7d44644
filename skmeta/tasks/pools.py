"""Episodes that hold no rows of their own, only the means to deal them from a pool."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.rows import take_rows
from .task import PoolPart, Task, TracedTask


@dataclass(frozen=True, eq=False)
class Pool:
    X: Any
    y: np.ndarray
    weights: np.ndarray | None = None  # How likely each row is to be drawn, within its class.


@dataclass(frozen=True, eq=False)
class Deck:
    """The part of a pool that a run of episodes is dealt from."""

    pool: Pool
    families: list[list[np.ndarray]]  # Rows by class; an episode takes one class of a family.
    n_ways: int
    n_shots: int
    n_queries: int
    seed: int
    origin: PoolPart
    group: Hashable
    certifiable: bool

    def deal(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The support and query rows of one episode, the same at every call."""
        rng = np.random.default_rng([self.seed, number])
        hands = np.empty((self.n_ways, self.n_shots + self.n_queries), np.int64)
        chosen = rng.choice(len(self.families), self.n_ways, replace=False)
        for hand, family in zip(hands, (self.families[i] for i in chosen), strict=True):
            hand[:] = self._draw(family[rng.integers(len(family)) if family[1:] else 0], rng)
        return hands[:, : self.n_shots].ravel(), hands[:, self.n_shots :].ravel()

    def _draw(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size = self.n_shots + self.n_queries
        # A block of rows was drawn by weight already; weighing again would favour some as shots.
        if self.pool.weights is not None and self.group is None:
            weights = self.pool.weights[rows]
            return rng.choice(rows, size, replace=False, p=weights / weights.sum())
        if len(rows) <= 256:  # Three times as fast as `choice` at this size.
            return rng.permutation(rows)[:size]
        return rng.choice(rows, size, replace=False)


class _Dealt:
    """A field that is looked up in the pool whenever it is read."""

    def __init__(self, column: str, part: int) -> None:
        self.column, self.part = column, part

    def __get__(self, episode: "Episode | None", owner: type) -> Any:
        if episode is None:
            return self
        values = getattr(episode.deck.pool, self.column)
        return take_rows(values, episode.deck.deal(episode.number)[self.part])


class Episode(TracedTask):
    """A task that takes constant memory. `dataclasses.replace` gives a copy with real rows."""

    deck: Deck
    number: int
    X_support, y_support = _Dealt("X", 0), _Dealt("y", 0)
    X_query, y_query = _Dealt("X", 1), _Dealt("y", 1)

    @classmethod
    def cut(cls, deck: Deck, number: int) -> "Episode":
        episode = object.__new__(cls)
        for name in ("group", "certifiable", "origin"):
            object.__setattr__(episode, name, getattr(deck, name))
        object.__setattr__(episode, "deck", deck)
        object.__setattr__(episode, "number", number)
        return episode


def deck_of(task: Task) -> Deck | None:
    return getattr(task, "deck", None)
