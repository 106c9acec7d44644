"""What a report has found of any kind of model, and the parts that all kinds show alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats
from sklearn.dummy import DummyRegressor
from sklearn.inspection import permutation_importance

from ..bounds import Certificate
from ..bounds.wording import as_measured, rounded_up
from ..certification.selection import get_certificate, selected_evidence
from ..evidence.evidence import Refusal
from ..evidence.fixed_threshold import Threshold
from ..evidence.of_losses import Question
from ..evidence.scoring import KeptOutcomes
from ..plot.canvas import BLUE, capitalized, escaped, shortened
from ..plot.certificates import plot_certificate
from ..plot.predictions import draw_calibration
from ..tasks.predictions import Outcomes
from .page import Html, facts, paragraph, picture

MOST_COLUMNS = 100  # More are pixels or embeddings, whose single columns mean nothing.
N_WORST = 10
ROWS_FOR_IMPORTANCE = 3000
NEEDS_NEW_DATA = "This needs data that the model has not seen, and none was given to the report."
_COLUMNS_SHOWN = 15
_SHUFFLES = 3
_ROWS_PER_BIN = 20  # At the least, so that no point shows a single row.


@dataclass(frozen=True)
class Promise:
    """One claim: its certificate, or why there is none, and any further picture."""

    title: str
    certificate: Certificate | Refusal
    more: list[Html] = field(default_factory=list)
    is_headline: bool = True  # It also stands at the top of the page.

    @classmethod
    def asking(cls, title: str, ask: Callable[[], Certificate]) -> "Promise":
        """Return the promise that ``ask`` gives. A refusal belongs in the report too."""
        try:
            return cls(title, ask())
        except ValueError as refusal:
            return cls(title, Refusal(str(refusal)))

    def verdict(self, where: str, losses: np.ndarray, are_classes: bool) -> Html:
        """Return how the losses of new samples came out, as a warning if they belie the bound."""
        capped = ", capped as above," if getattr(self.certificate, "cap", None) else ""
        name, value = error_name(are_classes).lower(), as_error(losses.mean(), are_classes)
        text = f"{where}, the {name}{capped} was {value}."
        if isinstance(self.certificate, Refusal):
            return paragraph(text)
        bound = f"the bound of {rounded_up(self.certificate, self.certificate.form)}"
        if losses.mean() <= self.certificate:
            return paragraph(f"{text} That is within {bound}.")
        if len(losses) > 1 and losses.mean() - 2 * stats.sem(losses) <= self.certificate:
            return paragraph(f"{text} That is above {bound}, by no more than chance may explain.")
        doubt = "Do not rely on it for data like these."
        return paragraph(f"{text} That breaks {bound}. {doubt}", "warning")

    def capped(self, errors: np.ndarray) -> np.ndarray:
        """Return the rows' errors as the bound counts them."""
        return np.minimum(errors, getattr(self.certificate, "cap", None) or np.inf)

    def shown(self) -> list[Html]:
        """Return the sentence, its picture and its figures."""
        certificate = self.certificate
        if isinstance(certificate, Refusal):
            return [paragraph(f"Nothing is promised. {certificate.reason}", "warning"), *self.more]
        summary = certificate.summary()
        left_out = ("Warnings", "It assumes", "Plain kl-inverse", "Divergence")
        lines = {k: "\n".join(v) for k, v in summary.lines.items() if k not in left_out}

        def draw(ax: Any) -> None:
            plot_certificate(certificate, ax=ax)
            ax.set_title("", loc="left")  # The sentence stands above it.

        return [
            paragraph(summary.sentence, "claim"),
            *(paragraph(text, "warning") for text in certificate.warnings),
            picture(draw, "The measured value and the margin that add up to the bound", (7, 1.3)),
            *self.more,
            facts(lines),
        ]


@dataclass
class Findings:
    """The contents of each section of a report."""

    fitted_on: dict[str, str]
    promises: list[Promise]
    rivals: list[Html] = field(default_factory=list)
    calibration: list[Html] = field(default_factory=list)
    on_new_data: dict[str, str] = field(default_factory=dict)
    verdicts: list[Html] = field(default_factory=list)  # Do the new data keep the promises?
    importance: list[Html] = field(default_factory=lambda: [paragraph(NEEDS_NEW_DATA)])
    worst: list[Html] = field(default_factory=lambda: [paragraph(NEEDS_NEW_DATA)])
    assumptions: list[str] = field(default_factory=list)  # Beyond those of the certificates.


def what_is_predicted(classes: np.ndarray | None) -> str:
    """Return a few words on the target."""
    if classes is None:
        return "A number for each row"
    return f"One of {len(classes)} classes for each row: {listed(classes.tolist())}"


def listed(names: Sequence[Any], most: int = 30) -> str:
    """Return the first of these names, and how many more there are."""
    rest = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def as_error(value: float, are_classes: bool) -> str:
    """Return an error rate, or a mean absolute error, as text."""
    return as_measured(value, "rate" if are_classes else "number")


def error_name(are_classes: bool) -> str:
    """Return the plain name of the default loss."""
    return "Share of wrong answers" if are_classes else "Mean absolute error"


def errors_of(rows: Outcomes, threshold: Threshold | None) -> np.ndarray:
    """Return whether each row's class is wrong, under any threshold, or its absolute error."""
    answers = rows.answers if threshold is None else threshold.applied_to(rows).answers
    return np.abs(answers - rows.truth) if rows.labels is None else answers != rows.truth


def promises_on_two_classes(
    model: Any, classes: np.ndarray | None, pos_label: Any, **options: Any
) -> list[Promise]:
    """Return the AUC, recall and precision over all rows, if there are two classes."""
    if classes is None or len(classes) != 2:
        return []
    positive = classes.tolist()[1] if pos_label is None else pos_label
    if positive not in classes.tolist():
        raise ValueError(f"pos_label must be one of {classes.tolist()}; got {pos_label!r}.")
    titles = {
        "1-auc": f"AUC: how often a row of {positive!r} is ranked above one of the other class",
        "1-recall": f"Recall: how many of the rows of {positive!r} are found",
        "1-precision": f"Precision: how often the answer {positive!r} is right",
    }
    options |= {"pos_label": positive, "pooled": True}
    return [
        Promise.asking(title, lambda: get_certificate(model, loss=loss, **options))  # noqa: B023
        for loss, title in titles.items()
    ]


def against_a_constant(model: Any, promise: Promise, where: str) -> list[Html]:
    """Compare the certified loss with that of the best answer that ignores the row."""
    if isinstance(certificate := promise.certificate, Refusal):
        return []
    guess = selected_evidence(model, Question())[0].guess
    if guess is None:
        return []
    losses = {"The model": certificate.empirical, capitalized(guess.rule): guess.loss}
    name = certificate.loss + (", capped as above," if certificate.cap else "")
    return [
        paragraph(f"The {name} that was measured on {where}:"),
        facts({rule: as_measured(loss, certificate.form) for rule, loss in losses.items()}),
    ]


def calibration_of_kept(kept: KeptOutcomes | Refusal, where: str) -> list[Html]:
    """Return the calibration on the certified rows whose targets are still known."""
    if isinstance(kept, Refusal):
        return [paragraph(NEEDS_NEW_DATA)]
    is_erased = np.zeros(len(kept.groups), bool) if kept.is_erased is None else kept.is_erased
    return calibration_of(kept.outcomes, where, ~is_erased[kept.outcomes.task_of_row])


def calibration_of(rows: Outcomes, where: str, is_shown: Any = slice(None)) -> list[Html]:
    """Return the picture of what happened against what was predicted."""
    predicted, observed, quantity = rows.answers, rows.truth, "mean"
    if rows.confidence is not None:
        predicted, observed = rows.confidence, rows.answers == rows.truth
        quantity = "share of right answers"
    if rows.second is not None and rows.is_second is not None and len(rows.labels or ()) == 2:
        assert rows.labels is not None
        second = rows.labels[rows.truth[0] if rows.is_second[0] else 1 - rows.truth[0]]
        predicted, observed, quantity = rows.second, rows.is_second, f"share of {second}"
    # A sample keeps each class of a task, so its rows stand for different numbers of others.
    weights = (rows.weights * rows.sizes[rows.task_of_row])[is_shown]
    n_bins = min(10, len(weights) // _ROWS_PER_BIN)
    if n_bins < 2:
        return [paragraph(f"There are too few of {where} to show this.")]

    def draw(ax: Any) -> None:
        values = predicted[is_shown], observed[is_shown]
        draw_calibration(ax, *values, quantity, rows.labels is not None, n_bins, weights=weights)

    return [
        paragraph(
            f"This sorts {where} by their prediction, into {n_bins} groups. Where the points "
            "follow the grey line, the predictions can be taken at face value."
        ),
        picture(draw, "What was observed against what was predicted", (4.6, 4.0)),
    ]


def importance_of(
    outcomes_with: Callable[[np.ndarray], Outcomes],
    n_rows: int,
    names: list[str],
    are_classes: bool,
) -> list[Html]:
    """Return the picture of how much worse the loss is with each column shuffled.

    ``outcomes_with`` takes each cell from the row that its argument, (rows, columns), names.
    """
    if not names:
        return [paragraph("There are no columns but the id and the time.")]
    if len(names) > MOST_COLUMNS:
        return [paragraph(f"Each row has {len(names):,} values, which are too many to list.")]

    def loss_with(sources: np.ndarray) -> float:
        rows = outcomes_with(sources)
        return float(np.mean(errors_of(rows, None) if rows.brier is None else rows.brier))

    found = permutation_importance(
        DummyRegressor(),  # Only the scorer predicts.
        np.repeat(np.arange(n_rows)[:, None], len(names), axis=1),
        np.zeros(n_rows),
        scoring=lambda _, sources, __: -loss_with(sources),
        n_repeats=_SHUFFLES,
        random_state=0,
    )
    shown = np.argsort(-found.importances_mean, kind="stable")[:_COLUMNS_SHOWN]
    loss_name = "Brier score" if are_classes else "mean absolute error"

    def draw(ax: Any) -> None:
        places = np.arange(len(shown))
        ax.barh(
            places, found.importances_mean[shown], xerr=found.importances_std[shown], color=BLUE
        )
        ax.set_yticks(places, [escaped(shortened(names[column])) for column in shown])
        ax.invert_yaxis()
        ax.set_xlabel(f"Rise in the {loss_name}")

    brier = " That score is the mean squared error of the probabilities." if are_classes else ""
    ranking = listed([names[column] for column in shown])
    return [
        paragraph(
            f"Each column was shuffled among {n_rows:,} new rows, to see how much the {loss_name} "
            f"rises.{brier} This shows what the model relies on, and not what causes the outcome. "
            "Columns that say the same thing hide each other."
        ),
        picture(
            draw, f"The columns, the most important first: {ranking}", (7, 0.9 + 0.28 * len(shown))
        ),
    ]
