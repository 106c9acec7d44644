"""``fit(X, y)`` on a plain matrix: one task, whose rows are the samples of the bound."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..bounds.claim import Claim, NewRow
from ..data.containers import take_rows
from ..data.fingerprints import hash_rows
from ..evidence.claims import doubts_of_copied_rows, frozen_part, rows_as_samples
from ..evidence.evidence import Doubts
from ..evidence.of_losses import with_best_guess
from ..evidence.scoring import AlreadyPredicted, measure_and_keep
from ..networks.network import HEAD
from ..tasks.predictions import Predicted
from ..tasks.splitting import support_count
from ..tasks.summary import are_like_short_texts
from ..tasks.targets import Classes
from ..tasks.task import Episode, Pool, Task
from . import auto
from .scheme import MarkedScheme, Measured, Trained
from .training_set import CheckedTasks, TrainingSet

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
        """Return the support and query rows of one episode."""
        if self.support is not None:
            return self.support, self.rows[number * _EPISODE_ROWS : (number + 1) * _EPISODE_ROWS]
        size = min(len(self.rows), self.n_support + _EPISODE_ROWS)
        hand = np.random.default_rng([self.seed, number]).choice(self.rows, size, replace=False)
        return hand[: self.n_support], hand[min(self.n_support, size - 1) :]


@dataclass(frozen=True, eq=False)
class RowScheme(MarkedScheme):
    """Some rows train the prior, in episodes, and the error on the others gives the bound."""

    pool: Pool
    prior_rows: np.ndarray
    support: np.ndarray  # Among the prior's rows; what `predict` adapts to.
    bound_rows: np.ndarray
    seed: int
    # From any trial on the prior's rows:
    head: np.ndarray | None = None  # A linear model of them all, which needs no support.
    sharpness: float = 1.0  # The factor that makes the network as sure as it is right.
    rehearsal: Predicted | None = None  # For those that were left out of it.

    @classmethod
    def of(
        cls,
        X: Any,
        y: np.ndarray,
        prior_size: float | str,
        support_size: int | float | None,
        rng: np.random.Generator,
    ) -> "RowScheme":
        """Divide the rows at random."""
        if prior_size == 0:
            raise ValueError(
                "fit(X, y) takes its support from the prior's rows, so prior_size must be > 0."
            )
        share = auto.prior_size_of_rows(prior_size)
        count = min(len(y) - 1, max(1, round(share * len(y))))
        prior_rows, bound_rows = np.split(rng.permutation(len(y)), [count])
        wanted = min(_EPISODE_ROWS, count // 2)
        if support_size is not None:
            wanted = support_count(count, support_size)
        support = prior_rows[: max(1, min(wanted, count - 1))]
        return cls(Pool(X, y), prior_rows, support, bound_rows, int(rng.integers(2**62)))

    def tasks(self) -> list[Task]:
        """Cut the rows into episodes, which are marked for the prior or for the bound."""
        n_support = len(self.support)
        free: Any = _RowDeck(self.pool, self.prior_rows, n_support, None, self.seed, False)
        held: Any = _RowDeck(self.pool, self.bound_rows, n_support, self.support, self.seed, True)
        # Enough episodes that every row is a query about twice.
        n_free = max(32, 2 * len(self.prior_rows) // _EPISODE_ROWS)
        n_held = -(-len(self.bound_rows) // _EPISODE_ROWS)
        tasks: list[Task] = [Episode.cut(free, i) for i in range(n_free)]
        return tasks + [Episode.cut(held, i) for i in range(n_held)]

    def divide(
        self,
        tasks: CheckedTasks,
        prior_size: float | str,
        needs_targets: bool,
        rng: np.random.Generator,
    ) -> TrainingSet:
        data = super().divide(tasks, prior_size, needs_targets, rng)
        return replace(data, n_samples=len(self.bound_rows))

    def known_targets(self, data: TrainingSet) -> np.ndarray:
        return self.pool.y[self.prior_rows]

    def measure(self, trained: Trained) -> Measured:
        predictor = trained.runner.predictor
        target = predictor.model.target
        row_format = trained.data.row_format
        X, y = self.pool.X, self.pool.y
        weights = {}
        if self.head is None:
            support = predictor.pack_support(
                row_format, take_rows(X, self.support), y[self.support]
            )
            weights = predictor.adapt_one(target.encode(support)).weights
        if self.sharpness != 1:
            weights[HEAD] = self.sharpness * weights[HEAD]

        rows = row_format.read(X)
        labels = target.labels if isinstance(target, Classes) else None
        predicted = predictor.predict_rows(weights, labels, rows[self.bound_rows])
        predicted = predicted.row_by_row(y[self.bound_rows])

        hashes = hash_rows(rows)
        are_distinctive = trained.data.summary.distinctive or are_like_short_texts(rows, hashes, y)
        doubts = Doubts(doubts_of_copied_rows(hashes, are_distinctive))
        samples = rows_as_samples(
            Claim(NewRow()), trained.design, len(self.bound_rows), len(np.unique(y)), doubts
        ).with_proviso(frozen_part(predictor.model))

        default_loss = trained.default_loss(self.rehearsal)
        measured, kept = measure_and_keep(
            AlreadyPredicted(predicted),
            default_loss.measures(),
            samples.groups,
            n_labels=np.ones(len(self.bound_rows), np.int64),
            seed=self.seed,
        )
        kept = trained.with_confidence_levels(kept, self.rehearsal)
        evidence = with_best_guess(default_loss.evidence(samples, measured[None]), kept)
        return Measured(trained.refusal or evidence, default_loss.cap, kept, row_weights=weights)
