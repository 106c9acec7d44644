"""``fit(X, y)`` on a plain matrix: one task, whose rows are the samples of the bound."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..adaptation.one_task import pack_support, predict_rows, with_truth
from ..data.containers import take_rows
from ..data.fingerprints import hash_rows
from ..evidence.claims import EARLIER_STEPS, repeated_rows, row_evidence, with_frozen_weights
from ..evidence.kept import keep_rows
from ..evidence.other_losses import with_best_constant
from ..tasks.splitting import support_count
from ..tasks.targets import Classes
from ..tasks.task import Episode, Pool, Task
from . import auto
from .scheme import Measured, Scheme, Trained, default_loss_of
from .training_set import Reading, TrainingSet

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
class RowScheme(Scheme):
    pool: Pool
    prior_rows: np.ndarray
    support: np.ndarray  # Among the prior's rows; what `predict` adapts to.
    bound_rows: np.ndarray
    seed: int

    @classmethod
    def of(
        cls,
        X: Any,
        y: np.ndarray,
        prior_size: float | str,
        support_size: int | float | None,
        rng: np.random.Generator,
    ) -> "RowScheme":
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
        reading: Reading,
        prior_size: float | str,
        needs_targets: bool,
        rng: np.random.Generator,
    ) -> TrainingSet:
        """As the episodes are marked."""
        is_held = reading.summary.certifiable
        prior = reading.summary.tasks_of(~is_held)
        bound = reading.summary.tasks_of(is_held)
        n_samples = len(self.bound_rows)
        return TrainingSet(
            **vars(reading), prior=prior, bound=bound, known=prior, n_samples=n_samples
        )

    def known_targets(self, data: TrainingSet) -> np.ndarray:
        return self.pool.y[self.prior_rows]

    def measure(self, trained: Trained) -> Measured:
        predictor = trained.runner.predictor
        target = predictor.model.target
        row_format = trained.data.row_format
        rows = row_format.read(self.pool.X)
        y = self.pool.y
        own_rows = take_rows(self.pool.X, self.support)
        support = pack_support(predictor, row_format, own_rows, y[self.support])
        weights = predictor.adapt_one(target.encode(support)).weights
        default_loss = default_loss_of(trained.runner_at_prior(), trained.data.sample_positions())
        labels = target.labels if isinstance(target, Classes) else None
        predictions = predict_rows(predictor, weights, labels, rows[self.bound_rows])
        predictions = with_truth(predictions, y[self.bound_rows])
        kept = trained.with_levels(keep_rows(predictions, self.seed))
        evidence = trained.refusal or row_evidence(
            trained.kind,
            predictions,
            default_loss,
            about="a new row",
            assumptions=(
                "These rows and future ones are drawn independently from one distribution.",
            ),
            warnings=(
                EARLIER_STEPS,
                *repeated_rows(hash_rows(rows), trained.data.summary.distinctive),
            ),
            divergence=trained.divergence,
            n_classes=len(np.unique(y)),
        )
        evidence = with_frozen_weights(with_best_constant(evidence, kept), predictor)
        return Measured(evidence, default_loss.cap, row_weights=weights, kept=kept)
