"""What a `Monitor` knows of the tasks so far. It holds none of their rows."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..bounds.evidence import Evidence
from ..evidence.claims import proviso_of
from ..fitting.document import evidence_document, read_evidence
from ..independence.seen import SeenData, chance_of_matches
from ..independence.summary import TaskSummary

_RECENT_TASKS = 2**16  # Those that a task is known again among.
_RECENT_WARNINGS = 3
_ASSUMPTIONS = (
    "No task was passed or held back because of how the model did on it.",
    "The model had not learned from a task's queries when it was scored on them.",
)
_STEADY = "It assumes that this has not changed along the stream."


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, eq=False)
class Stream:
    evidence: Evidence | None = None  # With one sample for each group of each update.
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # Tasks of each.
    fingerprints: np.ndarray = field(default_factory=_no_hashes)
    group_names: np.ndarray | None = field(default_factory=_no_hashes)  # None once one recurs.

    def check_new(self, summary: TaskSummary, seen: SeenData | None) -> None:
        new = summary.fingerprints[:, 1]
        sources = {"an earlier update": self.fingerprints}
        if seen is not None:
            sources["fit"] = seen.fingerprints[:, 1]
        never_by_chance = summary.distinctive and not summary.novelties.any()
        for source, old in sources.items():
            matches = np.isin(new, old)
            # Small discrete tasks recur by chance, and a stream asks this question many times.
            is_replay = matches.mean() > 0.5 and chance_of_matches(old, new) < 1e-6
            if is_replay or (never_by_chance and matches.any()):
                raise ValueError(
                    f"Task {matches.argmax()} was seen in {source}. Pass each task once, with "
                    "queries that are new."
                )

    def followed_by(self, new: Evidence, summary: TaskSummary, has_fitted_groups: bool) -> "Stream":
        counts = np.append(self.counts, np.bincount(new.groups))
        names = self.group_names
        if names is not None:
            recurs = np.isin(summary.group_names, names).any()
            names = None if recurs or has_fitted_groups else np.append(names, summary.group_names)
        return Stream(
            _worded(_joined(self.evidence, new), counts, are_new=names is not None),
            counts,
            np.append(self.fingerprints, summary.fingerprints[:, 1])[-_RECENT_TASKS:],
            names,
        )

    def document(self) -> dict[str, Any]:
        return vars(self) | {"evidence": self.evidence and evidence_document(self.evidence)}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Stream":
        evidence: Any = stored["evidence"] and read_evidence(stored["evidence"])
        return cls(**stored | {"evidence": evidence})


def _joined(old: Evidence | None, new: Evidence) -> Evidence:
    losses = new.group_means(new.losses)
    totals = None if new.totals is None else new.group_means(new.totals[None])[0]
    capped_share = new.capped_share
    warnings = new.warnings
    if old is not None:
        if capped_share is not None and old.capped_share is not None:
            sizes = len(old.groups), losses.shape[1]
            capped_share = float(np.average([old.capped_share, capped_share], weights=sizes))
        losses = np.hstack([old.losses, losses])
        totals = None if old.totals is None or totals is None else np.append(old.totals, totals)
        warnings = tuple(dict.fromkeys(old.warnings + warnings))[-_RECENT_WARNINGS:]
    return replace(
        new,
        losses=losses,
        totals=totals,
        groups=np.arange(losses.shape[1]),
        capped_share=capped_share,
        warnings=warnings,
        stopped=True,  # Whoever looks after each task chooses when to stop.
        chance=np.inf,
    )


def _worded(evidence: Evidence, counts: np.ndarray, are_new: bool) -> Evidence:
    """Betting bounds the average of the samples' risks, each given those before it."""
    tasks = "task" if counts.sum() == 1 else f"{counts.sum():,} tasks"
    about = f"average over the {tasks} of the stream so far"
    if are_new:
        about = f"a new task like the {tasks} so far"
    if counts.max() > 1:
        about += " (each group of an update counting once)"
    return replace(
        evidence,
        about=about + proviso_of(evidence),
        assumptions=_ASSUMPTIONS,
        remarks=evidence.remarks + (() if evidence.totals is None else (_STEADY,)),
    )
