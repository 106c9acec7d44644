"""Scoring the certified ids as users will meet them, for each count of labelled rows."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..bounds.evidence import Evidence, Refusal
from ..evidence.claims import NO_LEAK, with_frozen_weights
from ..evidence.kept import MOST_ROWS, KeptOutcomes
from ..evidence.ladder import Ladder, Rung, Sample
from ..evidence.other_losses import about_loss
from ..evidence.sets import abstention_levels
from ..fitting import auto
from ..independence.doubts import independence_doubts
from ..losses import AbsoluteError, ErrorRate
from ..tables.history import Panel, Question
from ..tables.labelled import LabelledTable
from ..tasks.outcomes import outcomes_of
from ..tasks.targets import Numbers
from .answering import Adapting, Answerer
from .cutting import reading_of, training_tasks
from .training import TablePlan, Trained

_USUAL_SIZES = (0, 1, 3, 10, 30, 100)
_ROWS_FOR_CAP = 1000
_MOST_SUPPORT_ROWS = 2**15  # In one rung, where a task estimator adapts anew for each row.
_NO_IDS = Refusal(
    "No id was left to certify with this many labelled rows: they are one group, all train, or are "
    "too small. Pass more ids, lower prior_size or support_size, or pass new ids to "
    "skmeta.certify. Short of a certificate, there is skmeta.cross_val_estimate."
)
_ONE_SET_OF_WEIGHTS = Refusal(
    "With predictor='gibbs' the rows of an id do not share a draw of their own, and ids without "
    "labelled rows all share a draw, so no bound covers them. Fit with predictor='draw'."
)


@dataclass(frozen=True, eq=False)
class Scoring:
    """Some of a panel's rows, and how they are to be predicted."""

    places: np.ndarray
    question: Question
    shares: np.ndarray  # The rows that each stands for, by weight.


def measure_ladder(
    plan: TablePlan,
    trained: Trained,
    own: LabelledTable,
    held: LabelledTable | None,
    main_size: int,
) -> Ladder:
    """The sizes, their ends, caps and levels follow from the model's ``own`` ids alone."""
    training = own.panel(trained.encoder, True, plan.seed)
    _warn_of_lost_classes(plan, training)
    sizes = [size for size in _USUAL_SIZES if np.mean(training.sizes > size) >= 0.25]
    sizes = sorted({0, main_size, *sizes})
    ends = [size + 1 for size in sizes]
    if plan.schema.order is not None:
        most = int(training.ask(np.arange(len(training))).counts.max())
        ends = [*sizes[1:], max(most, sizes[-1]) + 1]
    doubts: tuple[str, ...] = ()
    certified = None
    if held is not None:
        first, second = (part.panel(trained.encoder, False, plan.seed) for part in (own, held))
        certified, doubts = _independent_ids(plan, trained, first, second, main_size)
    scorer = _Scorer(plan, trained, training, certified, doubts, main_size)
    return Ladder(
        [scorer.rung(size, end) for size, end in zip(sizes, ends, strict=True)], main_size
    )


def _independent_ids(
    plan: TablePlan, trained: Trained, training: Panel, certified: Panel, size: int
) -> tuple[Panel | None, tuple[str, ...]]:
    """Without the ids that are copies of others, and with any doubts about the rest."""
    both = training.followed_by(certified)
    is_held = np.arange(len(both.keys)) >= len(training.keys)
    tasks = training_tasks(both, size, 0, is_held, plan.schema.order is not None, plan.classes)
    summary = reading_of(tasks, trained.encoder, plan.classes is not None).summary
    owners = np.array([task.group for task in tasks])
    firsts = np.unique(summary.groups, return_index=True)[1]
    is_kept = np.zeros(len(both.keys), bool)
    is_kept[owners[firsts[summary.certifiable]]] = True
    if not is_kept.any():
        return None, ()
    kept = certified.take(is_kept[len(training.keys) :][certified.owners])
    return kept, tuple(independence_doubts(summary, summary.tasks_of(summary.certifiable)))


def rows_of_rung(
    panel: Panel, size: int, end: int | None, is_in_time: bool
) -> tuple[np.ndarray, Question]:
    """The rows that a certificate for ``size`` speaks of, and how each is predicted."""
    if is_in_time and end is not None:
        question = panel.ask(np.arange(len(panel)))
        places = np.flatnonzero((size <= question.counts) & (question.counts < end))
        return places, question.take(places)
    places = np.flatnonzero(panel.ranks >= size)
    return places, panel.ask(places, np.full(len(places), np.inf)).with_first(size)


def ends_with_event(panel: Panel, are_classes: bool) -> bool:
    """Whether an id's last row differs from other ids' rows at that place, as when it leaves."""
    y, ranks = panel.rows.y, panel.ranks
    values = y[:, None] == np.unique(y) if are_classes else y[:, None]
    is_last = ranks == panel.sizes[panel.owners] - 1
    counts = np.bincount(ranks)
    shares = (np.bincount(ranks, is_last) / counts)[ranks]
    for column in values.T:
        excess = column - (np.bincount(ranks, column) / counts)[ranks]
        noise = np.sqrt(np.sum(excess**2 * (is_last - shares) ** 2))
        if abs(excess @ is_last) > 3.5 * noise + 1e-9:
            return True
    return False


class _Scorer:
    def __init__(
        self,
        plan: TablePlan,
        trained: Trained,
        training: Panel,
        certified: Panel | None,
        doubts: tuple[str, ...],
        main_size: int,
    ) -> None:
        self.plan, self.trained = plan, trained
        self.training, self.certified = training, certified
        self.doubts, self.main_size = doubts, main_size
        self.is_in_time = plan.schema.order is not None
        # If an id's length follows its targets, so would a weight of one over that length.
        self.is_pooled = self.is_in_time and ends_with_event(training, plan.classes is not None)
        self.rng = np.random.default_rng(plan.seed)

    def rung(self, size: int, end: int) -> Rung:
        answerer = self.trained.at_prior or self.trained.answerer
        budget = MOST_ROWS
        if self.is_in_time and isinstance(answerer, Adapting):
            budget = _MOST_SUPPORT_ROWS // min(answerer.window, size + 4)
        own = self._scorings(self.training, size, end, min(budget // 4, _ROWS_FOR_CAP))
        own = own or self._scorings(self.training, 0, end, _ROWS_FOR_CAP)
        tried = [self._predictions(answerer, self.training, scoring) for scoring in own]
        cap = None
        if isinstance(answerer.target, Numbers):
            errors = np.concatenate([np.abs(part.answers - part.truth) for part in tried])
            cap = auto.error_cap(errors, answerer.target.scale)
        design = self.trained.design
        if isinstance(design, Evidence) and design.kind == "gibbs":
            design = _ONE_SET_OF_WEIGHTS
        scorings = (
            [] if self.certified is None else self._scorings(self.certified, size, end, budget)
        )
        if isinstance(design, Refusal) or not scorings:
            refusal = design if isinstance(design, Refusal) else _NO_IDS
            return Rung(size, end, cap, [Sample(refusal, refusal)])
        most = None
        if self.is_pooled:
            totals = np.bincount(self.training.owners[own[0].places], own[0].shares)
            most = float(np.quantile(totals[totals > 0], 0.99, method="higher"))
        stated = self._stated(size, end, design, most)
        levels = abstention_levels(tried)
        rung = Rung(size, end, cap, [self._sample(s, stated, cap, levels, most) for s in scorings])
        if not self.is_in_time:
            return rung
        last = self._end_without_labels(size, end)
        rung = replace(rung, reach=last - size)
        assert self.certified is not None
        places, question = rows_of_rung(self.certified, last, len(self.certified), True)
        if len(places) == 0:
            return rung
        far = self._thinned(self.certified, places, question.with_first(size), budget // 8)
        about = f"a new id's rows past its first {last}, predicted from {_rows(size)}"
        stated = replace(stated, about=about)
        return replace(rung, far=self._sample(far, stated, cap, levels, None))

    def _scorings(self, panel: Panel, size: int, end: int, budget: int) -> list[Scoring]:
        """With an order, labels may come row by row, or stop after the first ``size``."""
        places, question = rows_of_rung(panel, size, end, self.is_in_time)
        uses = [(places, question)] if len(places) else []
        if self.is_in_time and uses:
            places, question = rows_of_rung(panel, size, self._end_without_labels(size, end), True)
            if (question.counts > size).any():
                uses.append((places, question.with_first(size)))
        return [self._thinned(panel, places, question, budget) for places, question in uses]

    def _end_without_labels(self, size: int, end: int) -> int:
        return max(1, self.main_size) if size == 0 else min(end, 3 * size + 1)

    def _thinned(
        self, panel: Panel, places: np.ndarray, question: Question, budget: int
    ) -> Scoring:
        """A random sample of each id's rows keeps the expected value of its mean."""
        owners = panel.owners[places]
        allowance = max(1, budget // len(np.unique(panel.owners)))
        shuffled = np.lexsort((self.rng.random(len(places)), owners))
        ranks = np.argsort(shuffled) - owners.searchsorted(owners)
        stands_for = np.maximum(1, np.bincount(owners)[owners] / allowance)
        chosen = ranks < allowance
        shares = (stands_for * panel.rows.weights[places])[chosen]
        return Scoring(places[chosen], question.take(chosen), shares)

    def _predictions(self, answerer: Answerer, panel: Panel, scoring: Scoring) -> Any:
        sizes = np.unique(panel.owners[scoring.places], return_counts=True)[1]
        answers = answerer.answer(scoring.question)
        return answers.scored(sizes, panel.rows.y[scoring.places], self.plan.classes)

    def _sample(
        self, scoring: Scoring, stated: Evidence, cap: Any, levels: np.ndarray, most: float | None
    ) -> Sample:
        panel = self.certified
        assert panel is not None
        outcomes = outcomes_of(self._predictions(self.trained.answerer, panel, scoring))
        totals = np.bincount(outcomes.task_of_row, scoring.shares)
        outcomes = replace(outcomes, weights=scoring.shares / totals[outcomes.task_of_row])
        groups = np.arange(len(totals))
        is_whole = bool(np.array_equal(scoring.shares, panel.rows.weights[scoring.places]))
        fullness = None if most is None else np.minimum(totals / most, 1)
        kept = KeptOutcomes(outcomes, groups, is_whole, levels, fullness)
        loss = ErrorRate() if cap is None else AbsoluteError(cap)
        evidence = about_loss(
            replace(stated, groups=groups), loss, loss(outcomes), np.ones(len(groups)), kept
        )
        if isinstance(self.trained.answerer, Adapting):
            evidence = with_frozen_weights(
                evidence, self.trained.answerer.estimator._fitted.predictor
            )
        owners = [panel.keys[owner] for owner in np.unique(panel.owners[scoring.places])]
        return Sample(evidence, kept, owners)

    def _stated(self, size: int, end: int, design: Evidence | None, most: float | None) -> Evidence:
        """All but the losses."""
        assert self.certified is not None
        schema = self.plan.schema
        noun = schema.id_columns[0] if schema.has_names else "id"
        remarks = ["It does not cover the ids of the fitted table."]
        if len(schema.id_columns) > 1 and schema.has_names:
            noun = f"combination of {' and '.join(schema.id_columns)}"
            remarks.append(
                "It is drawn like the table's own, so the value in each column may be a known one."
            )
        if self.is_in_time:
            remarks[0] = "It covers neither the ids of the fitted table, nor later dates."
        if np.ptp(self.certified.rows.weights) > 0:
            remarks.append("Within an id, rows are weighted by sample_weight.")
        about = f"a new {noun} with {_rows(size)}"
        about += f" (picked at random, out of more than {size})" * (size > 0)
        if self.is_in_time:
            about, uses = self._in_time(noun, size, end, most)
            remarks = uses + remarks
        return Evidence(
            "held-out" if design is None else design.kind,
            losses=np.zeros((1, 0)),
            groups=np.zeros(0, int),
            about=about,
            chance=1 - 1 / max(2, 0 if self.plan.classes is None else len(self.plan.classes)),
            assumptions=(
                "The certified ids and future ones are drawn independently from one distribution.",
                NO_LEAK,
            ),
            warnings=self.doubts,
            divergence=0.0 if design is None else design.divergence,
            remarks=tuple(remarks),
        )

    def _in_time(self, noun: str, size: int, end: int, most: float | None) -> tuple[str, list[str]]:
        counts = f"{size} to {end - 1} labelled rows" if end > size + 1 else _rows(size)
        about = f"the rows of a new {noun} that have {counts} before them"
        remarks = []
        if most is not None:
            about += f" (all such rows counting alike, up to {most:.3g} of an id)"
        elif end > size + 1:
            about += " (each id that has such rows counting once)"
        last = self._end_without_labels(size, end)
        if last > size + 1:
            given = f"from its first {_rows(size)} alone" if size else "without any labels"
            remarks.append(f"It also holds if its rows {size + 1} to {last} are predicted {given}.")
        return about, remarks


def _rows(count: int) -> str:
    return {0: "no labelled rows", 1: "1 labelled row"}.get(count, f"{count} labelled rows")


def _warn_of_lost_classes(plan: TablePlan, training: Panel) -> None:
    if plan.classes is not None and len(
        lost := np.delete(plan.classes, np.unique(training.rows.y).astype(int))
    ):
        warnings.warn(
            f"The classes {lost[:10].tolist()} occur only among the ids that were set aside to "
            "certify, and will never be predicted for a new id. Merge rare classes.",
            stacklevel=5,
        )


def measure_further_rows(
    answerer: Answerer, panel: Panel, held: Panel, classes: np.ndarray | None
) -> Sample:
    """Without an order: rows that were held out at random calibrate the fitted ids' sets."""
    ends = np.cumsum(panel.sizes)[held.owners]
    question = Question(
        held.rows.features, held.rows.times, panel.rows, ends, panel.sizes[held.owners]
    )
    rows = np.arange(len(held))
    predictions = answerer.answer(question).scored(np.ones(len(rows), int), held.rows.y, classes)
    weights = held.rows.weights
    fullness = (
        None if np.ptp(weights) == 0 else weights / panel.rows.weights.max(initial=weights.max())
    )
    kept = KeptOutcomes(outcomes_of(predictions), rows, True, fullness=fullness)
    about = "further rows of the fitted ids"
    evidence = Evidence("held-out", np.zeros((1, len(rows))), rows, about, np.inf, (), per_row=True)
    return Sample(evidence, kept, [held.keys[owner] for owner in held.owners])
