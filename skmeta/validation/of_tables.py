"""What the report finds of a grouped model."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from ..bounds import Certificate, CertificateWarning
from ..bounds.wording import period_ahead
from ..certification.selection import get_certificate
from ..data.containers import take_rows
from ..data.schema import RawTable
from ..estimators.wrappers import Unwrapped
from ..evidence.fixed_threshold import Threshold
from ..plot.tables import id_text, ids_as_given, plot_backtest, plot_error_vs_support
from ..tables.base import adopt_table_model, table_model_of
from ..tables.labelled import LabelledTable
from ..tables.model import TableModel
from ..tasks.predictions import Outcomes, outcomes_of
from ..tasks.task import holds_tasks
from . import findings
from .findings import Findings, Promise, as_error, error_name, listed
from .page import Html, facts, grid, paragraph, picture

_ALPHA = 0.1


def findings_of_table(
    model: Any,
    parts: Unwrapped,
    threshold: Threshold | None,
    new_data: tuple[Any, Any],
    pos_label: Any,
    show_ids: bool,
    **options: Any,
) -> Findings:
    """Return the findings. ``options`` are those of `get_certificate` that all claims share."""
    table = table_model_of(parts.estimator)
    noun = " and ".join(table.schema.id_columns) if table.schema.has_names else "id"
    main = Promise.asking(f"The error on a new {noun}", partial(get_certificate, model, **options))
    if isinstance(main.certificate, Certificate) and threshold is None:
        draw = partial(_draw_sizes, model, options["delta"], options["n_candidates"])
        main.more.append(picture(draw, "The bound for each number of labelled rows", (6.4, 3.2)))
    promises = [main, *findings.promises_on_two_classes(model, table.classes, pos_label, **options)]

    found = Findings(_fitted_on(table, parts.estimator.schema_), promises)
    if table.record is not None and threshold is None:
        _add_periods(found, model, parts.estimator, options)
    X, y = new_data
    if X is None:
        kept = table.certificates.at().scenarios[0].kept
        found.calibration = findings.calibration_of_kept(
            kept, "the rows of the ids that were set aside"
        )
    elif holds_tasks(X) or y is None:
        raise TypeError(
            "The report of a grouped model takes a table of new rows, and its targets y."
        )
    else:
        _add_new_rows(found, parts.estimator, threshold, parts.transform(X), y, show_ids)
    found.rivals += findings.against_a_constant(model, main, "the ids that were set aside")
    return found


def _draw_sizes(model: Any, delta: float, n_candidates: int, ax: Any) -> None:
    plot_error_vs_support(model, delta=delta, n_candidates=n_candidates, ax=ax)


def _fitted_on(table: TableModel, kinds: dict[str, str]) -> dict[str, str]:
    held = list(table.for_fitted_ids.history.by_key.values())
    n_rows, times = sum(len(rows.y) for rows in held), [rows.times for rows in held]
    if table.record is not None:  # Later rows came through update, and trained nothing.
        calendar = table.record.calendar
        (end,) = calendar.start_of(np.array([table.record.last_fitted + 1]))
        times = [each[each < end] for each in times]
        n_rows = sum(map(len, times))
    lines = {
        "It predicts": findings.what_is_predicted(table.classes),
        "From": listed([name for name, kind in kinds.items() if kind not in ("id", "empty")])
        + ", and the labelled rows of the same id",
        "The id is": ", ".join(table.schema.id_columns),
        "Data": f"{n_rows:,} labelled rows of {len(held):,} ids",
    }
    if table.record is not None and n_rows:
        ends = [min(map(min, filter(len, times))), max(map(max, filter(len, times)))]
        first, last = (_time_text(each) for each in calendar.shown(np.array(ends)))
        lines["Data"] += f", from {first} to {last}"
    if table.record is not None and calendar.unit == "period":
        length = (
            pd.Timedelta(seconds=calendar.length) if calendar.is_dated else f"{calendar.length:g}"
        )
        lines["A period lasts"] = str(length).removesuffix(" 00:00:00").removeprefix("0 days ")
    lines["How it was tested"] = (
        "Some ids were set aside at random. A model that trained on the others was measured on "
        "those, and answers every new id. A second model trained on all ids, and answers them."
    )
    if table.record is not None:
        lines["How it was tested"] += (
            f" That one is judged {calendar.unit} by {calendar.unit}, by forecasts that were made "
            "without their outcomes."
        )
    return lines


def _time_text(time: Any) -> str:
    if isinstance(time, np.datetime64):
        return np.datetime_as_string(time, "auto").replace("T", " ")
    return f"{time:.10g}"


def _add_periods(found: Findings, model: Any, estimator: Any, options: dict[str, Any]) -> None:
    """Add the next period's bound, the coverage so far, and the simple rule of the backtest."""
    table = table_model_of(estimator)
    unit, are_classes = table.period_record().calendar.unit, table.classes is not None
    ask = partial(get_certificate, model, about="next_period", **options)
    promise = Promise.asking(f"The error in {period_ahead(unit, 1)}", ask)
    found.promises.append(promise)
    record = estimator.backtest(_ALPHA).query("horizon == 1")
    if record.empty:
        return

    description = f"Each {unit}'s error beside a simple rule's, and the share of rows covered"
    promise.more.append(picture(lambda ax: plot_backtest(model, ax=ax), description, (9, 3.2), 2))
    judged = record.dropna(subset="covered")
    if len(judged) and not table.has_leak:
        covered = np.average(judged["covered"], weights=judged["rows"])
        kind = "a set of possible classes" if are_classes else "an interval"
        promise.more.append(
            paragraph(
                f"Each prediction also comes with {kind}. In the long run, {1 - _ALPHA:.0%} of "
                f"them or more hold the outcome. So far {covered:.1%} did."
            )
        )
        if not isinstance(promise.certificate, Certificate):  # Which would say the same.
            found.assumptions.append("Outcomes keep being given to the model.")
    losses = np.average(record[["loss", "naive_loss"]], axis=0, weights=record["rows"])
    n_better = int(np.sum(record["loss"] < record["naive_loss"]))
    names = "The model", f"The best simple rule: {estimator.naive_}"
    found.rivals += [
        paragraph(
            f"In the forecasts on record, the model was the better one in {n_better} of "
            f"{len(record)} {unit}s. {error_name(are_classes)}:"
        ),
        facts(
            {name: as_error(loss, are_classes) for name, loss in zip(names, losses, strict=True)}
        ),
    ]


def _add_new_rows(
    found: Findings, estimator: Any, threshold: Threshold | None, X: Any, y: Any, show_ids: bool
) -> None:
    table = table_model_of(estimator)
    labelled, are_classes = table.read_labelled(X, y), table.classes is not None
    if table.has_learned_from(labelled):
        raise ValueError(
            "The model has learned from these rows, which would flatter it. Pass others, or none."
        )
    source = "the labels that the model holds"
    if table.schema.order is not None:  # As in use, where each outcome comes before the next row.
        source = "the outcomes that its id had before that row's time"
        table = table.detached().updated(labelled, replaces=True)
        estimator = adopt_table_model(clone(estimator), table)
    ids = labelled.table.ids
    rows = _outcomes(table, labelled)
    errors = findings.errors_of(rows, threshold)
    is_new = ~table.is_fitted_id(ids)[ids.first_rows()]
    n_new = int(is_new.sum())
    if n_new:
        main = found.promises[0]
        losses = np.bincount(ids.of_row, main.capped(errors)) / np.bincount(ids.of_row)
        where = f"On the {n_new:,} new ids of the new data"
        found.verdicts.append(main.verdict(where, losses[is_new], are_classes))
    if table.record is not None and threshold is None:
        _judge_new_periods(found, estimator, labelled)
    found.on_new_data = {
        "Data": f"{len(errors):,} rows of {len(ids.keys):,} ids, of which {n_new:,} are new. Each "
        f"is predicted from {source}.",
        error_name(are_classes): as_error(errors.mean(), are_classes),
    }
    if not table.has_leak:
        found.on_new_data |= _coverage(estimator, take_rows(X, labelled.positions), labelled.y)
    found.calibration = findings.calibration_of(rows, "the new rows")
    found.importance = _importance(table, X, labelled)
    found.worst = _worst_ids(table, X, labelled, errors, show_ids)


def _judge_new_periods(found: Findings, updated: Any, labelled: LabelledTable) -> None:
    """Set the new rows' periods beside the next period's bound, and beside the simple rule."""
    record = table_model_of(updated).period_record()
    periods = set(record.calendar.period_of(labelled.table.times).tolist())
    parts = [
        rows for p, rows in record.by_period().items() if p in periods and p > record.last_fitted
    ]
    if not parts:
        return
    name = record.loss_named(None)
    of_model, of_rule = np.mean([rows.mean_losses(name) for rows in parts], axis=0)
    unit = record.calendar.unit
    where = f"In the {len(parts):,} new {unit}s" if len(parts) > 1 else f"In the new {unit}"
    # This bound is on the loss as it comes out, so chance is no excuse.
    verdict = found.promises[-1].verdict(where, np.array([of_model]), record.are_classes)
    found.verdicts.append(verdict)
    losses = {"The model": of_model, f"The best simple rule: {updated.naive_}": of_rule}
    found.rivals += [
        paragraph(f"{where}:"),
        facts({name: as_error(loss, record.are_classes) for name, loss in losses.items()}),
    ]


def _outcomes(table: TableModel, labelled: LabelledTable) -> Outcomes:
    predicted, _ = table.predict(labelled.table)
    return outcomes_of(predicted.as_tasks(np.array([len(labelled.y)]), labelled.y))


def _coverage(estimator: Any, X: Any, y: np.ndarray) -> dict[str, str]:
    """Return how many of the rows the sets or intervals hold, and how large those are."""
    is_classifier = hasattr(estimator, "predict_set")
    try:
        with warnings.catch_warnings(action="ignore", category=CertificateWarning):
            ranges = (estimator.predict_set if is_classifier else estimator.predict_interval)(
                X, _ALPHA
            )
    except ValueError as refusal:
        return {"Sets" if is_classifier else "Intervals": f"There are none. {refusal}"}
    if is_classifier:
        covered = np.mean(ranges[np.arange(len(y)), y.astype(int)] & (y >= 0))
        size = f"A set has {ranges.sum(1).mean():.2g} of the {ranges.shape[1]} classes on average."
        return {
            f"{1 - _ALPHA:.0%} sets": f"They hold the outcome in {covered:.1%} of the rows. {size}"
        }

    is_bounded = np.isfinite(ranges).all(1)
    (low, high), y = ranges[is_bounded].T, y[is_bounded]
    texts = []
    if len(y):
        covered, width = np.mean((low <= y) & (y <= high)), as_error(np.median(high - low), False)
        texts.append(
            f"They hold the outcome in {covered:.1%} of the rows, and are typically {width} wide."
        )
    if not is_bounded.all():
        texts.append(f"{np.sum(~is_bounded):,} rows have none, as when they lie too far ahead.")
    return {f"{1 - _ALPHA:.0%} intervals": " ".join(texts)}


def _importance(table: TableModel, X: Any, labelled: LabelledTable) -> list[Html]:
    order = np.random.default_rng(0).permutation(len(labelled.y))
    chosen = np.sort(order[: findings.ROWS_FOR_IMPORTANCE])
    labelled = labelled.take(chosen)
    raw = table.raw(take_rows(X, labelled.positions))
    names = [
        name
        for name in raw.columns
        if name not in (*table.schema.id_columns, table.schema.order_column)
    ]

    def outcomes_with(sources: np.ndarray) -> Outcomes:
        shuffled = {
            name: raw.columns[name].iloc[rows].set_axis(raw.columns[name].index)
            for name, rows in zip(names, sources.T, strict=True)
        }
        read = table.read_raw(RawTable(raw.columns | shuffled, raw.has_names))
        return _outcomes(table, replace(labelled, table=read))

    return findings.importance_of(outcomes_with, len(chosen), names, table.classes is not None)


def _worst_ids(
    table: TableModel, X: Any, labelled: LabelledTable, errors: np.ndarray, show_ids: bool
) -> list[Html]:
    ids, are_classes = labelled.table.ids, table.classes is not None
    n_rows = np.bincount(ids.of_row)
    losses = np.bincount(ids.of_row, errors) / n_rows
    worst = np.lexsort((-n_rows, -losses))[: findings.N_WORST]
    names = [str(rank + 1) for rank in range(len(worst))]
    if show_ids:
        names = list(
            map(id_text, ids_as_given(table, X, labelled.positions[ids.first_rows()[worst]]))
        )
    lines = [
        (
            name,
            as_error(losses[id], are_classes),
            f"{n_rows[id]:,}",
            f"{table.count(ids.keys[id]):,}",
        )
        for name, id in zip(names, worst, strict=True)
    ]
    usual = as_error(np.median(losses), are_classes)
    return [
        paragraph(
            "The promises are about averages, and one id can do much worse. For the middle one of "
            f"the {len(losses):,} ids, the figure below is {usual}. "
            "An id with few rows can be among the worst by chance."
        ),
        grid(
            ["Id" if show_ids else "Rank", error_name(are_classes), "Rows scored", "Rows in all"],
            lines,
        ),
    ]
