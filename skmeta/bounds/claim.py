"""What a certificate says, as data: a `Claim` about a loss, and the `Bound` found for it.

Code decides by these fields. `wording.py` turns them into sentences, which no code reads.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

# How a bound reads. A "complement" is one minus a score, and a "gap" is a difference to a baseline.
Form = Literal["rate", "number", "complement", "rate gap", "number gap"]
# Further things that a claim may assume, and remarks that may have to follow it.
Condition = Literal["rows are alike", "candidates are counted", "level is fixed", "steps are fixed"]
Caveat = Literal["later rows", "forgotten ids", "weighted rows", "undefined"]


@dataclass(frozen=True)
class NewTask:
    """The queries of a new task that is drawn as the certified ones were."""

    is_grouped: bool = False  # Some groups have several tasks, and each group counts once.
    novelty: Literal["classes", "rows", "episodes"] | None = None  # Of tasks cut from a pool.
    # Whether classes that should be new also occur elsewhere, or only their numbers do.
    reused: Literal["classes", "class numbers"] | None = None


@dataclass(frozen=True)
class NewRow:
    """A new row of the one problem that ``fit(X, y)`` was given."""


@dataclass(frozen=True)
class ThisTask:
    """New rows of one given task, judged by scored rows of its own support."""

    n_classes: int = 0  # In the support; 0 for numbers.
    scored_classes: tuple[tuple[Any, int], ...] = ()  # Each label, with its count of scored rows.


@dataclass(frozen=True)
class TaskLikeOthers:
    """New rows of one given task, judged by how held-out tasks like it did."""

    others: "Claim"  # About the average of those tasks.
    n_tasks: int


@dataclass(frozen=True)
class CalibratedRow:
    """A new row that is drawn as the rows given to ``calibrate`` were."""

    n_rows: int
    n_classes: int  # 0 for numbers.
    n_missing_classes: int  # Those that no calibration row had.
    is_multilabel: bool


@dataclass(frozen=True)
class NewId:
    """The rows of a new id, such as a customer, that has the claim's count of labelled rows."""

    id_names: tuple[str, ...]  # Of the columns that make the id; empty if they have no names.
    is_in_time: bool = False  # Each row is predicted from the labelled rows before it.
    # The next two are set only in time.
    # If labels stop at the least count, the claim still covers an id's rows up to this one.
    last_row_ahead: int = 0
    # If set, rows count alike in place of ids, and one id counts for at most so many rows.
    pooled_up_to: float | None = None


@dataclass(frozen=True)
class RowsAfterLabels:
    """All of a new id's later rows, if its labels stop at the claim's count."""


@dataclass(frozen=True)
class RowsOfFittedIds:
    """Further rows of the ids that the model trained on."""


@dataclass(frozen=True)
class StreamOfTasks:
    """The tasks that a monitor has scored so far."""

    n_tasks: int
    are_new: bool  # No group came twice, or was known to the model.
    is_grouped: bool
    alarm: int | None  # The task at which it sounded.


@dataclass(frozen=True)
class NextPeriod:
    """All rows of one coming period."""

    unit: str  # Such as "month".
    horizon: int
    usual_rows: float
    n_periods: int  # On record, and behind the bound.
    is_weighted: bool


@dataclass(frozen=True)
class Quoted:
    """Rows of which only a description in words was stored."""

    words: str
    asides: tuple[str, ...] = ()  # Clauses that follow the words, between commas.
    assumptions: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    preposition: str = "on"


Scope = (
    NewTask
    | NewRow
    | ThisTask
    | TaskLikeOthers
    | CalibratedRow
    | NewId
    | RowsAfterLabels
    | RowsOfFittedIds
    | StreamOfTasks
    | NextPeriod
    | Quoted
)


@dataclass(frozen=True)
class SupportSizes:
    """How many labelled rows the certified tasks had, and how those rows were chosen."""

    least: int
    most: int
    typical: int = 0  # The median; 0 if it is not known.
    choice: Literal["given", "at random", "the same rows"] = "given"


@dataclass(frozen=True)
class ClaimedLoss:
    """The loss that a claim bounds. The defaults suit a share of rows."""

    name: str
    limits: tuple[float, float] = (0.0, 1.0)  # The least and the most that it can be.
    form: Form = "rate"
    cap: float | None = None  # The most that one row counts, in the target's units.
    is_error_rate: bool = False
    is_ratio: bool = False  # Of two means, so that it does not move with a shift as a mean does.
    # For the scaled cross-entropy: the count of classes, and the largest norm of the logits.
    scaling: tuple[int, float] | None = None
    # What a loss says of itself, where "the expected <name>" is not enough:
    phrase: str = ""
    remark: str = ""
    score_name: str = ""  # For a complement: the score that it is one minus.
    most_of_one_group: str = ""  # If rows are pooled: such as "3 positive rows".


ERROR_RATE = ClaimedLoss("error", is_error_rate=True)


@dataclass(frozen=True)
class Claim:
    """Which loss is bounded, on whose rows, with how many labels, and on what conditions."""

    scope: Scope
    loss: ClaimedLoss = ERROR_RATE
    support: SupportSizes | None = None
    n_queries: tuple[int, int] | None = None  # The least and the most of a certified task.
    provisos: tuple[str, ...] = ()  # Parts fitted out of our sight, such as "the frozen network".
    conditions: tuple[Condition, ...] = ()
    caveats: tuple[Caveat, ...] = ()
    refitted: str | None = None  # The class of a model that is fitted anew on each support.
    n_candidates: int = 1  # How many fits the model may have been chosen among.
    # Each of these changes what is bounded:
    is_pooled: bool = False  # Rows count alike, up to the loss's `most_of_one_group`.
    threshold: str | None = None  # Such as "True from a probability of 0.3".
    level: float | None = None  # The share of tasks whose loss is above it.
    baseline: "Claim | None" = None  # The loss minus that of another model.
    shift: float | None = None  # The loss under any distribution within so many nats.

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the most that the bounded quantity can be."""
        low, high = self.loss.limits
        if self.level is not None:
            return 0.0, 1.0
        if self.baseline is not None:
            return low - high, high - low
        return low, high

    @property
    def form(self) -> Form:
        """How a bound on this claim reads."""
        if self.level is not None:
            return "rate"
        if self.baseline is not None:
            return "number gap" if self.loss.form == "number" else "rate gap"
        return self.loss.form

    @property
    def is_about_error_rate(self) -> bool:
        """Whether the bounded quantity is the plain error rate."""
        return self.loss.is_error_rate and self.level is None and self.baseline is None

    def in_units(self, share: float) -> float:
        """Return the value that lies at this share of the way between the limits."""
        low, high = self.limits
        return low + (high - low) * share

    def with_proviso(self, part: str | None) -> Self:
        """Return a claim that assumes that ``part``, if any, never saw the certified data."""
        return self if part is None else replace(self, provisos=(*self.provisos, part))

    def with_condition(self, condition: Condition) -> Self:
        """Return the claim with one more condition."""
        return replace(self, conditions=(*self.conditions, condition))

    def with_caveat(self, caveat: Caveat) -> Self:
        """Return the claim with one more caveat."""
        return replace(self, caveats=(*self.caveats, caveat))


@dataclass(frozen=True, kw_only=True)
class Bound:
    """The numbers that an inequality gave for a claim, in the units of the claim's loss."""

    value: float
    measured: float
    complexity: float  # The value is the sum of this, `measured` and `stability`.
    stability: float = 0.0
    kl_value: float  # What the plain kl-inverse gives, for comparison.
    method: str
    delta: float
    n: int  # Independent samples.
    divergence: float = 0.0
    error_bound: float | None = None  # On the error rate, if one follows.
    capped_share: float | None = None  # Of the measured errors.
