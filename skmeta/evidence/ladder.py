"""What a grouped model's certified ids showed, for each count of labelled rows."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..bounds.evidence import Evidence, Refusal
from .kept import KeptOutcomes
from .other_losses import fitted_evidence
from .sets import Calibration, Strictest


@dataclass(frozen=True, eq=False)
class Sample:
    """The scored rows of one way to use the model."""

    evidence: Evidence | Refusal
    kept: KeptOutcomes | Refusal
    # The id of each kept task, or None once it is forgotten. Format 2 did not record them.
    owners: list[Hashable] | None = None

    def without(self, keys: set[Hashable]) -> "Sample":
        if isinstance(self.kept, Refusal):
            return self
        if self.owners is None:
            return replace(self, kept=self.kept.erased(np.ones(len(self.kept.groups), bool)))
        is_gone = np.array([key in keys for key in self.owners])
        if not is_gone.any():
            return self
        owners = [None if key in keys else key for key in self.owners]
        return Sample(self.evidence, self.kept.erased(is_gone), owners)


@dataclass(frozen=True, eq=False)
class Rung:
    """It speaks of the rows that are predicted with ``size`` labelled rows, up to ``end - 1``."""

    size: int
    end: int | None  # None in format 2, which scored all later rows of an id from ``size``.
    cap: float | None  # Of a regressor's errors.
    uses: list[Sample]
    # With an order: the rows after the latest label that the uses cover, and those past them.
    reach: int | None = None
    far: Sample | None = None

    def evidence_of(
        self, labels: np.ndarray | None, loss: Any, pos_label: Any, error_above: float | None = None
    ) -> Evidence | Refusal:
        first, *others = (
            fitted_evidence(use.evidence, use.kept, labels, loss, pos_label, error_above)
            for use in self.uses
        )
        for evidence in (first, *others):
            if isinstance(evidence, Refusal):
                return evidence
        return replace(first, other_uses=tuple(others))  # type: ignore[arg-type]

    def calibration(self, n_candidates: int, elementary: bool) -> Strictest:
        uses = self.uses
        return Strictest(
            [Calibration.of(u.evidence, u.kept, n_candidates, elementary) for u in uses]
        )

    def without(self, keys: set[Hashable]) -> "Rung":
        return replace(
            self,
            uses=[use.without(keys) for use in self.uses],
            far=self.far and self.far.without(keys),
        )


@dataclass(frozen=True, eq=False)
class Ladder:
    rungs: list[Rung]  # By rising size.
    main_size: int

    @property
    def sizes(self) -> list[int]:
        return [rung.size for rung in self.rungs]

    def at(self, size: int | None) -> Rung:
        size = self.main_size if size is None else size
        if size not in self.sizes:
            raise ValueError(
                f"support_size must be one of {self.sizes}, which were fixed at fit; got {size!r}. "
                "For another, fit with it, or pass make_tasks(X, y, support_size=...) of new ids "
                "to skmeta.certify."
            )
        return self.rungs[self.sizes.index(size)]

    def reached(self, counts: np.ndarray) -> np.ndarray:
        """The largest certified size that each count of labelled rows reaches."""
        certified = [r.size for r in self.rungs if isinstance(r.uses[0].evidence, Evidence)]
        sizes = np.array(certified or self.sizes)
        return sizes[np.maximum(0, sizes.searchsorted(counts, "right") - 1)]

    def without(self, keys: set[Hashable]) -> "Ladder":
        return replace(self, rungs=[rung.without(keys) for rung in self.rungs])
