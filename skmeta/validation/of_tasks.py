"""What the report finds of a task estimator, or of any of our models that predicts plain rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy.sparse import issparse
from sklearn.base import is_classifier

from ..bounds import Certificate
from ..bounds.claim import Claim
from ..certification.held_out import certify
from ..certification.scoring import choose_loss, on_tasks, predict_each_task, score_rows
from ..certification.selection import get_certificate
from ..certification.stand_ins import with_pairs_split
from ..data.containers import column_names, count_rows, is_table, stack_rows, take_rows, to_numpy
from ..data.fingerprints import hash_rows
from ..estimators.base import fitted_of
from ..estimators.wrappers import Unwrapped
from ..evidence.evidence import Refusal
from ..evidence.fixed_threshold import Threshold
from ..fitting.fitted import Fitted
from ..plot.predictions import plot_task_errors
from ..tasks.predictions import Outcomes, group_mean, join_outcomes, outcomes_of
from ..tasks.task import Task, as_sequence, holds_tasks
from . import findings
from .findings import Findings, Promise, as_error, error_name, listed
from .page import Html, facts, grid, paragraph, picture

_TASKS_FOR_IMPORTANCE = 100


def findings_of_tasks(
    model: Any,
    parts: Unwrapped,
    threshold: Threshold | None,
    new_data: tuple[Any, Any],
    pos_label: Any,
    show_ids: bool,
    **options: Any,
) -> Findings:
    """Return the findings. ``options`` are those of `get_certificate` that all claims share."""
    fitted = fitted_of(parts.estimator)
    unit = "row" if fitted.measured.is_of_plain_rows else "task"
    main = Promise.asking(f"The error on a new {unit}", partial(get_certificate, model, **options))
    others = findings.promises_on_two_classes(model, fitted.shared_labels, pos_label, **options)
    found = Findings(_fitted_on(parts.estimator, fitted, unit), [main, *others])
    found.rivals = findings.against_a_constant(model, main, f"the {unit}s that were set aside")

    X, y = new_data
    if X is None:
        found.calibration = findings.calibration_of_kept(fitted.measured.kept, "the certified rows")
    elif unit == "row":
        _add_new_rows(found, parts, threshold, X, y)
    elif holds_tasks(X):
        _certify_again(found, partial(certify, model, X, **options))
        tasks = with_pairs_split(as_sequence(X), parts.estimator.support_size)
        _add_new_tasks(found, model, [tasks[i] for i in range(len(tasks))], show_ids)
    else:
        raise TypeError("This model was fitted on tasks, so its report takes a list of new tasks.")
    if unit == "row":
        found.worst = []
    return found


def _fitted_on(estimator: Any, fitted: Fitted, unit: str) -> dict[str, str]:
    predicts = findings.what_is_predicted(fitted.shared_labels)
    if is_classifier(estimator) and fitted.shared_labels is None:
        predicts = "For each row, one of the classes of its task's labelled rows"
    names = getattr(estimator, "feature_names_in_", None)
    source = (
        f"{estimator.n_features_in_:,} values in a row" if names is None else listed(names.tolist())
    )
    lines = {"It predicts": predicts, "From": source}
    if unit == "task":
        lines["From"] += ", and a few labelled rows of the same task"
        lines["Data"] = (
            f"{len(fitted.seen.fingerprints):,} tasks. A task is one small problem of many like "
            "it, such as one customer's."
        )
    if not isinstance(evidence := fitted.measured.evidence, Refusal):
        lines["How it was tested"] = _how_tested(
            evidence.claim, evidence.n, unit, evidence.design.divergence
        )
    return lines


def _how_tested(claim: Claim, n_samples: int, unit: str, divergence: float) -> str:
    samples = (
        "independent groups of tasks" if getattr(claim.scope, "is_grouped", False) else f"{unit}s"
    )
    if divergence:
        paid = "It also learned from those, and the margins pay for that."
        return f"It was measured on {n_samples:,} {samples}. {paid}"
    return f"It was measured on {n_samples:,} {samples} that were set aside, and did not train it."


def _add_new_rows(
    found: Findings, parts: Unwrapped, threshold: Threshold | None, X: Any, y: Any
) -> None:
    estimator, X = parts.estimator, parts.transform(X)
    fitted, are_classes = fitted_of(estimator), is_classifier(estimator)

    def outcomes(rows: Any, targets: Any) -> Outcomes:
        return score_rows(estimator, rows, targets, None, None).kept.outcomes

    rows = outcomes(X, y)
    if fitted.seen.distinctive and fitted.seen.seen_share(hash_rows(fitted.read_rows(X))) > 0.5:
        raise ValueError(
            "The model has seen these rows, which would flatter it. Pass others, or none."
        )
    errors = findings.errors_of(rows, threshold)
    found.on_new_data = {
        "Data": f"{count_rows(X):,} rows",
        error_name(are_classes): as_error(errors.mean(), are_classes),
    }
    main = found.promises[0]
    where = f"On the {count_rows(X):,} new rows"
    found.verdicts = [main.verdict(where, main.capped(errors), are_classes)]
    found.calibration = findings.calibration_of(rows, "the new rows")

    chosen = np.random.default_rng(0).permutation(count_rows(X))[: findings.ROWS_FOR_IMPORTANCE]
    X, y = take_rows(X, chosen), to_numpy(y)[chosen]
    found.importance = _importance(X, lambda mixed: outcomes(mixed, y), are_classes)


def _certify_again(found: Findings, ask: Callable[[], Certificate]) -> None:
    again = Promise.asking("The error on a new task, certified again on the new data", ask)
    # Two bounds on one error would invite the reader to pick the lower.
    is_the_only_one = isinstance(found.promises[0].certificate, Refusal)
    found.promises.append(replace(again, is_headline=is_the_only_one))


def _add_new_tasks(found: Findings, model: Any, tasks: list[Task], show_ids: bool) -> None:
    scorable = on_tasks(model, tasks, None)  # It refuses tasks that the model has seen.
    loss, _ = choose_loss([scorable], None, None)
    scores = scorable.score(loss, scorable.all_positions())
    are_classes = scorable.target == "classes"
    name = error_name(are_classes) + ("" if are_classes else f", capped at {scorable.cap:g}")
    found.on_new_data = {"Data": f"{len(tasks):,} tasks", name: as_error(scores.mean, are_classes)}
    where = f"On the {len(tasks):,} new tasks"
    by_group = pd.Series(scores.losses).groupby(scores.groups).mean().to_numpy()
    found.verdicts = [found.promises[0].verdict(where, by_group, are_classes)]
    found.calibration = findings.calibration_of(scores.kept.outcomes, "the new tasks' rows")

    simple = [_loss_of_support_alone(task, are_classes, scorable.cap) for task in tasks]
    rule = "commonest class" if are_classes else "mean"
    if all(len(task.y_support) for task in tasks):
        losses = {"The model": scores.losses, f"The {rule} of each task's labelled rows": simple}
        found.rivals += [
            paragraph(f"{name} on the new tasks:"),
            facts(
                {
                    k: as_error(group_mean(np.array(v), scores.groups), are_classes)
                    for k, v in losses.items()
                }
            ),
        ]

    worst = np.argsort(-scores.losses, kind="stable")[: findings.N_WORST].tolist()
    names = [f"task {i}" if tasks[i].group is None else tasks[i].group for i in worst]
    lines = [
        (
            names[rank] if show_ids else rank + 1,
            as_error(scores.losses[i], are_classes),
            len(tasks[i].y_query),
            len(tasks[i].y_support),
        )
        for rank, i in enumerate(worst)
    ]
    found.worst = [
        paragraph("The promises are about averages, and one task can do much worse."),
        picture(
            lambda ax: plot_task_errors(model, tasks, ax=ax),
            "The share of tasks above each error",
            (6.4, 3.4),
        ),
        grid(["Task" if show_ids else "Rank", name, "Rows scored", "Labelled rows"], lines),
    ]
    found.importance = _importance_in_tasks(model, tasks[:_TASKS_FOR_IMPORTANCE], are_classes)


def _loss_of_support_alone(task: Task, are_classes: bool, cap: float | None) -> float:
    support, queries = np.ravel(to_numpy(task.y_support)), np.ravel(to_numpy(task.y_query))
    if len(support) == 0:
        return np.nan
    if are_classes:
        classes, counts = np.unique(support, return_counts=True)
        return float(np.mean(queries != classes[counts.argmax()]))
    return float(
        np.minimum(
            np.abs(queries.astype(float) - support.astype(float).mean()), cap or np.inf
        ).mean()
    )


def _importance_in_tasks(model: Any, tasks: list[Task], are_classes: bool) -> list[Html]:
    ends = np.cumsum([len(task.y_query) for task in tasks]).tolist()

    def outcomes(queries: Any) -> Outcomes:
        mixed = [
            Task(
                task.X_support, task.y_support, take_rows(queries, slice(start, end)), task.y_query
            )
            for task, start, end in zip(tasks, [0, *ends], ends, strict=False)
        ]
        return join_outcomes(
            list(map(outcomes_of, predict_each_task(model, mixed, are_classes)[0]))
        )

    return _importance(stack_rows([task.X_query for task in tasks]), outcomes, are_classes)


def _importance(X: Any, outcomes: Callable[[Any], Outcomes], are_classes: bool) -> list[Html]:
    """Return the importance of the columns of flat rows, given what predicts and scores them."""
    if issparse(X) or len(np.shape(X)) != 2:
        return [
            paragraph("The rows are images, texts or the like, and have no columns to compare.")
        ]
    names = list(map(str, column_names(X))) or [f"column {j}" for j in range(np.shape(X)[1])]

    def outcomes_with(sources: np.ndarray) -> Outcomes:
        if is_table(X):
            frame = nw.from_native(X, eager_only=True)
            columns = [
                nw.maybe_reset_index(column[rows])
                for column, rows in zip(frame.iter_columns(), sources.T, strict=True)
            ]
            mixed = nw.maybe_reset_index(frame).with_columns(*columns).to_native()
        else:
            mixed = np.take_along_axis(to_numpy(X), sources, axis=0)
        return outcomes(mixed)

    return findings.importance_of(outcomes_with, count_rows(X), names, are_classes)
