"""`validation_report`, which lays the findings out as a page."""

from typing import Any

from ..bounds import Certificate
from ..bounds.base import check_count, check_delta
from ..bounds.wording import confidence
from ..estimators.wrappers import check_fitted_and_ours, split_off_threshold
from ..plot.canvas import import_matplotlib
from ..tables.base import BaseGrouped
from .findings import Findings
from .of_tables import findings_of_table
from .of_tasks import findings_of_tasks
from .page import Html, ValidationReport, bullets, facts, heading, page, paragraph


def validation_report(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    delta: float = 0.05,
    pos_label: Any = None,
    n_candidates: int = 1,
    show_ids: bool = False,
    title: str = "Validation report",
) -> ValidationReport:
    """Return one page about a model, for somebody who must approve it and will not run Python.

    It says what was fitted on what, each claim with its picture, how a simple rule does, how well
    the model is calibrated, and what all that assumes. With new data it adds the measured error,
    the columns that matter, and the worst ids or tasks. It needs matplotlib.

    Parameters
    ----------
    model
        Anything that `get_certificate` takes. A claim that is refused is shown as such.
    X, y : optional
        Rows that the model has not learned from, and their targets. For a model of tasks, a list
        of new tasks with labelled queries.
    delta, n_candidates
        As in `get_certificate`, for each claim.
    pos_label : optional
        Of two classes, the one whose recall and precision are shown. The default is the second.
    show_ids : bool
        Name the worst ids. Otherwise the page holds no id, and it never holds a row.
    title : str

    Examples
    --------
    >>> from skmeta import GroupedRegressor
    >>> from skmeta.datasets import make_sales
    >>> model = GroupedRegressor("shop", random_state=0).fit(*make_sales(20, 24, random_state=0))
    >>> "the next month" in validation_report(model).html
    True
    """
    check_delta(delta)
    check_count(1, n_candidates=n_candidates)
    import_matplotlib("figure")
    parts, threshold = split_off_threshold(model)
    check_fitted_and_ours(parts, "validation_report")
    if X is None and y is not None:
        raise TypeError("y needs its rows. Pass them as X.")
    find = findings_of_table if isinstance(parts.estimator, BaseGrouped) else findings_of_tasks
    options = {"delta": delta, "n_candidates": n_candidates}
    found = find(model, parts, threshold, (X, y), pos_label, show_ids, **options)
    if threshold is not None:
        found.fitted_on["Its rule"] = f"It answers {threshold}."
    return page(str(title), _sections(found, delta))


def _sections(found: Findings, delta: float) -> dict[str, list[Html]]:
    certificates = [p.certificate for p in found.promises if isinstance(p.certificate, Certificate)]
    promised = [
        paragraph(
            "Each promise is what was measured, plus a margin for having measured only so much. "
            f'"With probability {confidence(delta)}" is about that luck: at most '
            f"{100 * delta:.4g}% of such promises are too good. If you rely on several, those "
            "chances add up."
        )
    ]
    for promise in found.promises:
        promised += [heading(promise.title), *promise.shown()]
    assumptions = [text for each in certificates for text in each.assumptions] + found.assumptions
    assumed = [
        paragraph(
            "The promises rest on these. No test can show that the future will keep to them."
        ),
        bullets(assumptions),
    ]
    return {
        "In short": _in_short(found),
        "What was fitted on what": [facts(found.fitted_on)],
        "What is promised": promised,
        "On new data": [facts(found.on_new_data)] if found.on_new_data else [],
        "Is it better than a simple rule?": found.rivals,
        "Can its predictions be taken at face value?": found.calibration,
        "Which columns matter?": found.importance,
        "Where does it do worst?": found.worst,
        "What is assumed": assumed if assumptions else [],
    }


def _in_short(found: Findings) -> list[Html]:
    lines = []
    for promise in (each for each in found.promises if each.is_headline):
        certificate = promise.certificate
        if isinstance(certificate, Certificate):
            summary = certificate.summary()
            (measured,) = next(iter(summary.lines.values()))
            basis = f"It was measured at {measured}, on {summary.lines['Samples'][0]}."
            lines.append(paragraph(f"{summary.sentence} {basis}", "claim"))
            lines += [paragraph(text, "warning") for text in certificate.warnings]
        else:
            lines.append(paragraph(f"{promise.title}: nothing is promised.", "warning"))
    return lines + found.verdicts
