"""Behaviour of earlier releases that no migration can turn into today's.

Each class stands behind the interface of one of today's, and only a migration makes one. So the
rest of skmeta knows nothing of them, and a stored model still answers as it did.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from .._warnings import warn
from ..bounds.base import Inequality
from ..bounds.betting import even_betting
from ..bounds.certificate import CertificateWarning
from ..bounds.kl import held_out_bound
from ..bounds.planning import choose_inequality
from ..data.containers import count_rows, holds_times, in_column_order, time_columns, to_numpy
from ..data.fields import Field
from ..data.fingerprints import canonical_id, hash_rows, mix
from ..data.ids import Ids, Spellings
from ..data.row_format import RowFormat
from ..estimators.familiarity import Familiarity
from ..evidence.designs import Design, HeldOut, MeanBound, OneDraw
from ..evidence.evidence import Evidence
from ..evidence.of_losses import Question
from ..evidence.thresholds import GroupThresholds
from ..fitting.scheme import Measured
from ..learners.predictor import AdaptedBatch, Predictor
from ..losses.base import Loss
from ..losses.classes import Cost
from ..losses.names import kind_of
from ..networks.batch import Stage
from ..tables.history import History, HistoryRows, Panel, RowsWithHistory
from ..tables.model import TableModel
from ..tables.support_certificates import IdOutcomes, SupportCertificate, rows_after_first
from ..tables.thresholds import Matches, ThresholdChooser
from ..tasks.packed import PackedTasks

# Format 1


@dataclass(frozen=True, kw_only=True)
class HeldOutWithEvenBets(HeldOut):
    """Held-out samples under the one inequality that the first release had."""

    def inequality(self, n: int, elementary: bool) -> Inequality:
        return even_betting(self.divergence)


@dataclass(frozen=True, kw_only=True)
class OneDrawWithoutBets(OneDraw):
    """One draw from a posterior, under the first release's PAC-Bayes bound."""

    def places_bets(self, n: int) -> bool:
        return False


@dataclass(frozen=True)
class RowFormatInTicks(RowFormat):
    """Reads each date as a count of its column's own unit, and not in seconds."""

    def numbers(self, X: Any) -> Any:
        if count_rows(X) and time_columns(X):
            X = _as_ticks(in_column_order(X, self.columns or self.other_names or ()))
        if isinstance(X, np.ndarray) and holds_times(X):
            raise ValueError(
                "This stored model cannot read these dates. Pass them as fit got them."
            )
        return super().numbers(X)


def _as_ticks(table: Any) -> np.ndarray:
    cells = to_numpy(table)
    is_mixed_frame = isinstance(table, pd.DataFrame) and cells.dtype == object
    if not is_mixed_frame or any(isinstance(cell, str) for cell in cells.flat):
        return cells
    try:
        return table.to_numpy(dtype=np.float64, na_value=np.nan)
    except (TypeError, ValueError):
        return cells


# Format 2: a fit in stages


@dataclass(frozen=True, kw_only=True)
class Stages(Design):
    """Each sample was scored by a model that had trained on earlier ones."""

    overweight: float = 1.0  # The most that a stage's share of new tasks exceeds its samples'.

    def inequality(self, n: int, elementary: bool) -> Inequality:
        return choose_inequality(n, stopped=self.stopped, identical=False)

    def bound(
        self, losses: np.ndarray, delta: float, are_coins: bool, elementary: bool
    ) -> MeanBound:
        (samples,) = losses
        inequality = self.inequality(len(samples), elementary)
        value = min(1.0, self.overweight * inequality.bound(samples, delta))
        kl_value = held_out_bound(float(samples.mean()), len(samples), delta)
        return MeanBound(value, kl_value, f"stages, {inequality.name}")

    def check_covers(self, loss: Loss) -> None:
        if loss.is_ratio:
            raise ValueError(
                f"The loss {loss.name!r} is a ratio, and stages cover only means. Fit it again, "
                "or pass held-out tasks to skmeta.certify."
            )

    def check_calibrates(self) -> None:
        raise ValueError(
            "Sets, intervals and abstention need groups that no model trained on, and stages leave "
            "none. Fit it again."
        )


@dataclass(eq=False, kw_only=True)
class StagedPredictor(Predictor):
    """Gives each task to one of several sets of weights, picked by its support's fingerprint."""

    stage_weights: Tensor  # (stages, size)
    shares: tuple[int, ...]  # The stages get tasks in these proportions.

    def adapted_batches(
        self, packed: PackedTasks, stage: Stage, seeds: Any = None
    ) -> Iterator[AdaptedBatch]:
        ends = np.cumsum(self.shares)
        tickets = mix(packed.support_hashes + np.uint64(self.seed)) % np.uint64(ends[-1])
        stage_of_task = ends.searchsorted(tickets.astype(np.int64), side="right")
        for number in np.unique(stage_of_task).tolist():
            tasks = np.flatnonzero(stage_of_task == number)
            weights = self.stage_weights[number].to(self.model.network.like.device)
            predictor = Predictor(self.model, weights, self.seed)
            for part in predictor.adapted_batches(packed.take(tasks), stage):
                yield replace(part, batch=replace(part.batch, tasks=tasks[part.batch.tasks]))


# Format 2: a table, which had one task estimator for all of its ids


@dataclass(frozen=True, eq=False)
class MeasuredBySupport(Measured):
    """What that estimator measured, which waits here until its table is migrated."""

    by_support: list[Any] = field(default_factory=list)  # Sizes, with documents of format 3.


@dataclass(frozen=True)
class NumberOrTimeField(Field):
    """A column that may hold either, since it was not recorded which."""

    def kind_to_parse(self, column: pd.Series, found: str) -> str:
        return "number" if found == "level" else found


@dataclass(eq=False)
class FoldedSpellings(Spellings):
    """Some ids were kept only as canonical keys, so any spelling finds one of those."""

    folded: list[Hashable] = field(default_factory=list)

    def resolve(self, ids: Ids) -> Ids:
        folded = set(self.folded)
        keys = [
            key if key in folded or canonical_id(key) not in folded else canonical_id(key)
            for key in ids.keys
        ]
        others = [key for key in keys if key not in folded]
        super().resolve(Ids(others, np.arange(len(others))))
        return ids if keys == ids.keys else Ids.of(keys, ids.of_row)

    def forget(self, keys: Iterable[Hashable]) -> None:
        gone = set(keys)
        super().forget(gone)
        self.folded = [key for key in self.folded if key not in gone]


@dataclass(eq=False)
class EncodedHistory(History):
    """Its first rows have no hashes of their raw features, and are known by their encoding."""

    def replaced_hashes(self, new: HistoryRows) -> np.ndarray:
        return np.append(new.row_hashes, hashes_of_encoded(new.features, new.times))


def hashes_of_encoded(features: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return a fingerprint of each encoded row and its time."""
    return mix(hash_rows(features) + mix(times.view(np.uint64)))


@dataclass(frozen=True, eq=False)
class UnnamedOutcomes(IdOutcomes):
    """It is not known whose they are, so to forget any id erases the targets of all."""

    @property
    def is_default_loss_sampled(self) -> bool:
        """Never: these ids were scored as tasks are, and sampled within classes."""
        return False

    def without(self, keys: set[Hashable]) -> Self:
        return self.erased(np.ones(len(self.groups), bool))


@dataclass(frozen=True, eq=False)
class AllLaterRowsCertificate(SupportCertificate):
    """It is about all of an id's later rows together, as predicted from its first ``size``."""

    def thresholds(self, n_candidates: int, elementary: bool) -> GroupThresholds:
        warn(
            "This stored model was calibrated on all later rows of an id together, so its promise "
            "may fail on an id's first rows. Fit it again.",
            CertificateWarning,
        )
        return super().thresholds(n_candidates, elementary)

    def rows_covered(self, panel: Panel, is_in_time: bool) -> tuple[np.ndarray, RowsWithHistory]:
        return rows_after_first(panel, self.size)


@dataclass(eq=False)
class SingleModelTable(TableModel):
    """One model answers all ids, so the certified ones calibrate the fitted ids too."""

    def _matches(self, chooser: ThresholdChooser) -> Matches:
        return chooser.for_new_ids()

    def evidence(self, support_size: int | None, question: Question) -> Evidence:
        loss = question.loss
        n_outputs = self.for_new_ids.predictor.target.n_outputs or 0
        lacks_classes = self.classes is not None and n_outputs < len(self.classes)
        if lacks_classes and (loss == "1-auc" or isinstance(loss, Cost)):
            raise ValueError("This stored model lacks some classes. For this loss, fit it again.")
        return super().evidence(support_size, question)


# Format 3: a classifier of wide rows


@dataclass(frozen=True, eq=False)
class CosineToMeans(Familiarity):
    """It was calibrated on a row's largest cosine to a class's mean."""

    def score(self, features: Tensor, probabilities: Tensor | None) -> Tensor:
        return (self.points(features) @ features.new_tensor(self.means).T).amax(1)


# Format 3: a table whose certified rows were sampled without regard to class or weight

_FIT_AGAIN = "This stored model scored a sample of rows that ignored their {}. Fit it again."


@dataclass(frozen=True, eq=False)
class PlainlySampledCertificate(SupportCertificate):
    """If its rows are a sample, that is fair only to an unweighted mean over rows."""

    is_weighted: bool = False

    def evidence(self, classes: np.ndarray | None, question: Question) -> Evidence:
        evidence, loss = super().evidence(classes, question), question.loss
        if self.is_sampled and self.is_weighted:
            raise ValueError(_FIT_AGAIN.format("weights"))
        if self.is_sampled and loss is not None and not kind_of(loss).pools_rows:
            raise ValueError(_FIT_AGAIN.format("classes, which this loss needs"))
        return evidence

    def thresholds(self, n_candidates: int, elementary: bool) -> GroupThresholds:
        if not self.is_sampled:
            return super().thresholds(n_candidates, elementary)
        if self.is_weighted:
            warn(_FIT_AGAIN.format("weights, so it may cover too little"), CertificateWarning)
        scenarios = [(scenario.evidence, scenario.kept) for scenario in self.scenarios_of_sets]
        return _DoubtfulByClass(scenarios, n_candidates, elementary)


class _DoubtfulByClass(GroupThresholds):
    def least_probabilities(
        self, classes: np.ndarray, alpha: float, delta: float | None, by_class: bool
    ) -> np.ndarray:
        if by_class:
            warn(_FIT_AGAIN.format("classes, so by_class may cover too little"), CertificateWarning)
        return super().least_probabilities(classes, alpha, delta, by_class)
