"""What a table's certified ids showed, for each count of labelled rows that a new id may have."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ..bounds.claim import NewId, SupportSizes
from ..evidence.evidence import CertifiedSamples, Evidence, Refusal, required
from ..evidence.of_losses import Question, check_losses_are_exact, evidence_of_kept
from ..evidence.scoring import KeptOutcomes, rounded_up
from ..evidence.thresholds import GroupThresholds
from ..tasks.predictions import join_outcomes
from .history import Panel, RowsWithHistory


@dataclass(frozen=True, eq=False)
class IdOutcomes(KeptOutcomes):
    """Kept outcomes that know whose they are, so that an id can be forgotten."""

    ids: list[Hashable] = field(default_factory=list)  # Of each task; None once it is forgotten.

    @property
    def is_default_loss_sampled(self) -> bool:
        """Whether even the default loss rests on a sample. A table measures it on these rows."""
        return not self.is_whole

    @classmethod
    def joined(cls, parts: list["IdOutcomes"]) -> "IdOutcomes":
        """Return all tasks, with an id's in one group. The first part must have every id."""
        numbers = {key: number for number, key in enumerate(parts[0].ids)}
        later = [numbers[key] for part in parts[1:] for key in part.ids]
        groups = np.append(parts[0].groups, later).astype(int)
        # Whichever forgotten id gets the others' rows, each of them counts as the worst case.
        is_erased = np.array([key is None for part in parts for key in part.ids])
        return cls(
            join_outcomes([part.outcomes for part in parts]),
            groups,
            is_whole=all(part.is_whole for part in parts),
            is_erased=is_erased if is_erased.any() else None,
            row_counts=np.concatenate([np.asarray(part.row_counts) for part in parts]),
        )

    def without(self, keys: set[Hashable]) -> Self:
        """Return these outcomes without the names and targets of some ids."""
        is_gone = np.array([key in keys for key in self.ids])
        if not is_gone.any():
            return self
        return replace(self.erased(is_gone), ids=[None if key in keys else key for key in self.ids])


@dataclass(frozen=True, eq=False)
class Scenario:
    """One way in which labels may come, and how the certified ids' rows did under it."""

    evidence: Evidence | Refusal
    kept: IdOutcomes | Refusal

    def without(self, keys: set[Hashable]) -> "Scenario":
        """Return the scenario without the names and targets of some ids."""
        if isinstance(self.kept, Refusal):
            return self
        evidence, kept = self.evidence, self.kept.without(keys)
        if isinstance(evidence, Refusal) or kept.is_erased is None or kept.outcomes.labels:
            return Scenario(evidence, kept)
        # The mean error of an id that had one row is that row's.
        is_gone = kept.is_erased if len(kept.is_erased) == evidence.losses.shape[1] else True
        totals = 1.0 if evidence.totals is None else evidence.totals
        losses = np.where(is_gone, np.minimum(rounded_up(evidence.losses), totals), evidence.losses)
        return Scenario(replace(evidence, losses=losses), kept)


@dataclass(frozen=True, eq=False)
class SupportCertificate:
    """The evidence about rows that are predicted from ``size`` to ``end - 1`` labelled rows."""

    size: int
    end: int
    cap: float | None  # Of a regressor's errors.
    scenarios: list[Scenario]  # The claim holds under each.
    # With an order: all of an id's later rows, if its labels stop. Sets hold under this too.
    labels_stop: Scenario | None = None

    @property
    def is_refused(self) -> bool:
        """Whether no id was certified at this size."""
        return isinstance(self.scenarios[0].evidence, Refusal)

    @property
    def is_sampled(self) -> bool:
        """Whether any scenario scored only a sample of the rows."""
        kept = [scenario.kept for scenario in self.scenarios]
        return any(isinstance(each, IdOutcomes) and each.is_default_loss_sampled for each in kept)

    @property
    def scenarios_of_sets(self) -> list[Scenario]:
        """The scenarios under which sets, intervals and abstention hold."""
        return self.scenarios if self.labels_stop is None else [*self.scenarios, self.labels_stop]

    def evidence(self, classes: np.ndarray | None, question: Question) -> Evidence:
        """Return the evidence about a loss that the user names, or raise why there is none."""
        first, *others = (
            evidence_of_kept(each.evidence, each.kept, classes, question) for each in self.scenarios
        )
        check_losses_are_exact(not self.is_sampled, question.error_above)
        return replace(first, other_scenarios=tuple(others))

    def thresholds(self, n_candidates: int, elementary: bool) -> GroupThresholds:
        """Return the thresholds that hold under every scenario."""
        scenarios: list[tuple[CertifiedSamples | Refusal, KeptOutcomes | Refusal]] = [
            (scenario.evidence, scenario.kept) for scenario in self.scenarios_of_sets
        ]
        return GroupThresholds(scenarios, n_candidates, elementary)

    def rows_covered(self, panel: Panel, is_in_time: bool) -> tuple[np.ndarray, RowsWithHistory]:
        """Return the places of a panel's rows that this speaks of, and each one's labels."""
        if is_in_time:
            return rows_with_count_between(panel, self.size, self.end)
        return rows_after_first(panel, self.size)

    def without(self, keys: set[Hashable]) -> Self:
        """Return this without the names and targets of some ids."""
        labels_stop = None if self.labels_stop is None else self.labels_stop.without(keys)
        scenarios = [scenario.without(keys) for scenario in self.scenarios]
        return replace(self, scenarios=scenarios, labels_stop=labels_stop)


@dataclass(frozen=True, eq=False)
class CertificatesBySupport:
    """A `SupportCertificate` for each of a few sizes, which were fixed at `fit`."""

    certificates: list[SupportCertificate]  # By rising size.
    main_size: int  # The one that is meant if none is named.

    @property
    def sizes(self) -> list[int]:
        """The counts of labelled rows at which the certificates start."""
        return [certificate.size for certificate in self.certificates]

    @property
    def pools_rows(self) -> bool:
        """Whether rows count alike in these certificates, in place of ids."""
        kept = [each.scenarios[0].kept for each in self.certificates]
        return any(isinstance(k, IdOutcomes) and k.pooling_weights is not None for k in kept)

    def at(self, size: int | None = None) -> SupportCertificate:
        """Return the certificate that starts at this size, by default the main one."""
        size = self.main_size if size is None else size
        if size not in self.sizes:
            raise ValueError(
                f"support_size must be one of {self.sizes}, which were fixed at fit; got {size!r}. "
                "For another, fit with it, or pass make_tasks(X, y, support_size=...) of new ids "
                "to skmeta.certify."
            )
        return self.certificates[self.sizes.index(size)]

    def evidence(
        self, size: int | None, classes: np.ndarray | None, question: Question, is_in_time: bool
    ) -> Evidence:
        """Return the evidence at one size. In time, pooled rows are by default of all sizes."""
        first = self.certificates[0]
        if question.pooled and size is None and is_in_time and not first.is_refused:
            first_kept = required(first.scenarios[0].kept)
            if first_kept.row_counts is not None:
                return self._of_all_sizes().evidence(classes, question)
        return self.at(size).evidence(classes, question)

    def _of_all_sizes(self) -> SupportCertificate:
        """Return one certificate of all the rows that were scored as their labels came."""
        certified = [each for each in self.certificates if not each.is_refused]
        main = self.at() if self.at() in certified else certified[0]
        evidence = required(main.scenarios[0].evidence)
        assert isinstance(evidence.claim.scope, NewId)
        evidence = evidence.with_claim(
            scope=replace(evidence.claim.scope, last_row_ahead=0),
            support=SupportSizes(0, certified[-1].end - 1),
        )
        kept = IdOutcomes.joined([required(each.scenarios[0].kept) for each in certified])
        return SupportCertificate(0, certified[-1].end, main.cap, [Scenario(evidence, kept)])

    def size_reached(self, counts: np.ndarray) -> np.ndarray:
        """Return the largest certified size that each count of labelled rows reaches."""
        certified = [each.size for each in self.certificates if not each.is_refused]
        sizes = np.array(certified or self.sizes)
        return sizes[np.maximum(0, sizes.searchsorted(counts, "right") - 1)]

    def without(self, keys: set[Hashable]) -> "CertificatesBySupport":
        """Return these without the names and targets of some ids."""
        return replace(self, certificates=[each.without(keys) for each in self.certificates])


def rows_with_count_between(
    panel: Panel, least: int, end: int
) -> tuple[np.ndarray, RowsWithHistory]:
    """Select the rows that have ``least`` to ``end - 1`` labelled rows before their time."""
    rows = panel.with_history(np.arange(len(panel)))
    places = np.flatnonzero((least <= rows.counts) & (rows.counts < end))
    return places, rows.take(places)


def rows_after_first(panel: Panel, size: int) -> tuple[np.ndarray, RowsWithHistory]:
    """Select each id's rows after its first ``size``, to be predicted from those alone."""
    places = np.flatnonzero(panel.ranks >= size)
    return places, panel.with_history(places, np.full(len(places), np.inf)).with_first(size)
