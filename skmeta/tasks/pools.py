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
    # If these are given, `n_ways` and `n_shots` are the most, and each episode draws its own.
    least_ways: int | None = None
    least_shots: int | None = None

    def deal(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The support and query rows of one episode, the same at every call."""
        rng = np.random.default_rng([self.seed, number])
        n_ways = _between(self.least_ways, self.n_ways, rng)
        n_shots = _between(self.least_shots, self.n_shots, rng)
        hands = np.empty((n_ways, n_shots + self.n_queries), np.int64)
        chosen = rng.choice(len(self.families), n_ways, replace=False)
        for hand, family in zip(hands, (self.families[i] for i in chosen), strict=True):
            rows = family[rng.integers(len(family)) if family[1:] else 0]
            hand[:] = self._draw(rows, len(hand), rng)
        return hands[:, :n_shots].ravel(), hands[:, n_shots:].ravel()

    def _draw(self, rows: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        # A block of rows was drawn by weight already; weighing again would favour some as shots.
        if self.pool.weights is not None and self.group is None:
            weights = self.pool.weights[rows]
            return rng.choice(rows, size, replace=False, p=weights / weights.sum())
        if len(rows) <= 256:  # Three times as fast as `choice` at this size.
            return rng.permutation(rows)[:size]
        return rng.choice(rows, size, replace=False)


def _between(least: int | None, most: int, rng: np.random.Generator) -> int:
    return most if least in (None, most) else int(rng.integers(least, most + 1))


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
