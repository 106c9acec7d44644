"""The one place where a `Claim` and its `Bound` become sentences."""

import math
from decimal import ROUND_CEILING, Decimal, localcontext

from .claim import (
    Bound,
    CalibratedRow,
    Claim,
    Form,
    NewId,
    NewRow,
    NewTask,
    NextPeriod,
    Quoted,
    RowsAfterLabels,
    RowsOfFittedIds,
    StreamOfTasks,
    SupportSizes,
    TaskLikeOthers,
    ThisTask,
)

GAPS = ("rate gap", "number gap")
_DATES = "on dates like the table's"
# What a task must have for a score within it to be defined, by the score's name.
_NEEDED_BY_SCORES = {"AUC": "both classes", "recall": "that class"}


def sentence(claim: Claim, bound: Bound) -> str:
    """Return the certificate's one sentence, with only the provisos that its truth needs."""
    among = " over tasks like this one" if isinstance(claim.scope, TaskLikeOthers) else ""
    return f"With probability {confidence(bound.delta)}{among}, {_statement(claim, bound, 'is')}."


def confidence(delta: float) -> str:
    """Return the chance that a bound holds, as a percentage."""
    with localcontext(prec=400):  # Enough that no delta is rounded to certainty.
        return format((100 - 100 * Decimal(repr(delta))).normalize(), "f") + "%"


def estimate_sentence(claim: Claim, bound: Bound, method: str) -> str:
    """Return the sentence for a limit that ``method`` only estimates."""
    opening = f"By {method}, {_statement(claim, bound, 'is probably')}."
    return f"{opening} This is approximate, and not a certificate."


def _statement(claim: Claim, bound: Bound, verb: str) -> str:
    if claim.form not in GAPS:
        side = "least" if claim.form == "complement" else "most"
        statement = f"{subject(claim)} {verb} at {side} {figure(claim, bound.value)}"
        if isinstance(scope := claim.scope, NextPeriod):
            n_periods, n_rows = scope.n_periods * scope.horizon, max(1, round(scope.usual_rows))
            size = f"about {n_rows:,} rows" if n_rows > 1 else "1 row"
            return f"{statement}, if that {scope.unit} is like the last {n_periods}, with {size}"
        return statement

    if is_rate(claim.form):
        size = f"{100 * abs(_round_up(bound.value, 3)):.1f} points"
    else:
        size = f"{abs(_round_up_to_three_digits(bound.value)):g}"
    compared = ", ".join(_subject_clauses(claim))
    if bound.value < 0:
        return f"the model beats the baseline by at least {size} in {compared}"
    return f"the model trails the baseline by at most {size}, if at all, in {compared}"


def no_better_than(claim: Claim, rule: str, loss: float) -> str:
    """Return the warning that a bound does not beat a rule with this loss."""
    name, value = as_worded(claim, loss)
    return f"This is no better than {rule}, whose {name} is {value}."


def as_worded(claim: Claim, loss: float) -> tuple[str, str]:
    """Return the name and the value of a measured loss, in the terms of the claim's sentence."""
    if claim.form == "complement":
        return claim.loss.score_name, as_measured(1 - loss, claim.form)
    return loss_name(claim), as_measured(loss, "number" if claim.loss.scaling else claim.form)


# What is bounded


def subject(claim: Claim) -> str:
    """Return what is bounded, such as "the expected error on a new task with 5 labelled rows"."""
    return _between_commas(_subject_clauses(claim))


def rows_covered(claim: Claim) -> str:
    """Return the rows that a claim is about, such as "a new task with 5 labelled rows"."""
    return _between_commas(_row_clauses(claim))


def loss_name(claim: Claim) -> str:
    """Return the short name of the bounded quantity, such as "error above 20%"."""
    if claim.level is not None:
        return f"{claim.loss.name} above {_level(claim, claim.level)}"
    if claim.baseline is not None:
        return f"{claim.loss.name} minus the baseline's"
    return claim.loss.name


def _between_commas(clauses: list[str]) -> str:
    """Join a phrase and its asides. The last aside is closed too, since the sentence goes on."""
    return clauses[0] if len(clauses) == 1 else ", ".join(clauses) + ","


def _subject_clauses(claim: Claim) -> list[str]:
    rows, *asides = _row_clauses(claim)
    preposition = "on"
    if isinstance(claim.scope, NextPeriod) or claim.is_pooled:
        preposition = "over"
    elif claim.loss.score_name == "AUC":
        preposition = "within"
    elif isinstance(claim.scope, Quoted):
        preposition = claim.scope.preposition
    if _is_within_tasks(claim) and claim.loss.score_name in _NEEDED_BY_SCORES:
        asides.insert(0, f"if it has {_NEEDED_BY_SCORES[claim.loss.score_name]}")
    if claim.threshold is not None:
        asides.insert(0, f"when it answers {claim.threshold}")
    return [f"{_loss_phrase(claim)} {preposition} {rows}", *asides]


def _is_within_tasks(claim: Claim) -> bool:
    return not (claim.is_pooled or isinstance(claim.scope, NewRow))


def _loss_phrase(claim: Claim) -> str:
    loss = claim.loss
    if claim.is_pooled:
        return _expected_loss(claim).replace(
            "the expected ", "the " if loss.phrase else "the mean "
        )
    if isinstance(claim.scope, NextPeriod):
        return f"the {'weighted mean' if claim.scope.is_weighted else 'mean'} {loss.name}"
    if claim.level is not None:
        queries = "as many query rows as these had"
        if claim.n_queries is not None:
            queries = _counted(*claim.n_queries, "query row")
        return f"the chance of a measured {loss_name(claim)}, over {queries},"
    return _expected_loss(claim)


def _expected_loss(claim: Claim) -> str:
    loss = claim.loss
    if loss.phrase:
        return loss.phrase
    if loss.cap:
        return f"the expected {loss.name}, capped at {loss.cap:g} for each row,"
    return f"the expected {loss.name}"


def _level(claim: Claim, level: float) -> str:
    if claim.loss.cap:
        return f"{level:g} (each row's capped at {claim.loss.cap:g})"
    return f"{level:g}" if claim.loss.form == "number" else f"{100 * level:g}%"


# On whose rows


def _row_clauses(claim: Claim) -> list[str]:
    """Return the phrase for the rows, and then each aside that qualifies it."""
    provisos = list(claim.provisos)
    if claim.baseline is not None:
        provisos += [part for part in claim.baseline.provisos if part not in provisos]
    clauses = _pooled_clauses(claim) if claim.is_pooled else _scope_clauses(claim)
    if "later rows" in claim.caveats:
        clauses.append("on dates like these tasks'")
    if "weighted rows" in claim.caveats:
        clauses.append("with rows weighted")
    if claim.refitted is not None and claim.baseline is None:
        clauses.append(f"once {claim.refitted} is refitted on its labelled rows")
    clauses += [
        f"provided that {part} learned from none of the certified data" for part in provisos
    ]
    if claim.shift is not None:
        clauses.append(
            f"drawn from any distribution within {claim.shift:g} nats of the certified one"
        )
    return clauses


def _scope_clauses(claim: Claim) -> list[str]:
    support = claim.support
    match claim.scope:
        case NewTask() as scope:
            return [_new_task(scope, support)]
        case NewRow():
            return ["a new row"]
        case ThisTask() as scope:
            return _this_task(scope)
        case TaskLikeOthers():
            return ["new rows of this task"]
        case CalibratedRow() as scope:
            among = f"{scope.n_classes} {classes_or_labels(scope)}" if scope.n_classes else "task"
            return [
                f"a new row of this model's {among}",
                f"drawn as its {scope.n_rows:,} calibration rows were",
            ]
        case NewId() as scope:
            assert support is not None
            return _new_id(scope, support)
        case RowsAfterLabels():
            assert support is not None
            labels = _labelled_rows_of_id(support.least)
            return [f"a new id's later rows, predicted from {labels}"]
        case RowsOfFittedIds():
            return ["further rows of the fitted ids"]
        case StreamOfTasks() as scope:
            return [_stream(scope)]
        case NextPeriod(unit, horizon):
            return [period_ahead(unit, horizon)]
        case Quoted(words, asides):
            return [words, *asides]


def _new_task(scope: NewTask, support: SupportSizes | None) -> str:
    with_rows = "" if support is None else f" with {_labelled_rows_of_tasks(support)}"
    task = f"a new task{with_rows}"
    if scope.reused == "classes":
        return f"{task} (of classes that may have been seen)"
    if scope.reused == "class numbers":
        return f"{task} (unseen classes, if those that share a number are others)"
    if scope.novelty == "classes":
        return f"{task} (unseen classes)"
    if scope.novelty == "rows":
        return f"{task} (same classes, unseen rows)"
    if scope.novelty == "episodes":
        return f"a new episode{with_rows} from this same pool"
    if scope.is_grouped:
        return f"a task of a new group (each group counting once){with_rows}"
    return task


def _labelled_rows_of_tasks(support: SupportSizes) -> str:
    rows = _counted(support.least, support.most, "labelled row")
    if support.choice == "the same rows":
        return f"the same {rows} as these"
    if support.choice == "at random":
        rows += " picked at random"
    if support.least < support.most:
        rows += " (averaged over these sizes)"
    return rows


def _this_task(scope: ThisTask) -> list[str]:
    rows = "new rows of this task"
    if not scope.scored_classes:
        return [rows]
    if len(scope.scored_classes) < scope.n_classes:
        rows += f" from {len(scope.scored_classes)} of its {scope.n_classes} classes"
    n_scored = sum(count for _, count in scope.scored_classes)
    return [rows, f"under the class mix of its {n_scored} scored rows"]


def _new_id(scope: NewId, support: SupportSizes) -> list[str]:
    noun = _id_noun(scope)
    if not scope.is_in_time:
        picked = " picked at random" if support.least else ""
        return [f"a new {noun} with {_labelled_rows_of_id(support.least)}{picked}"]
    rows = "no labelled rows yet"
    if support.most:
        rows = _counted(support.least, support.most, "earlier labelled row")
    counted = "" if scope.pooled_up_to is None else " (all ids' rows counting alike)"
    return [f"a new {noun} with {rows}{counted}", _DATES]


def _pooled_clauses(claim: Claim) -> list[str]:
    """Return the phrase for the rows of all groups together."""
    scope, support = claim.scope, claim.support
    if isinstance(scope, NewRow):
        return ["new rows"]
    counted = f"each counting for at most {claim.loss.most_of_one_group}"
    if not isinstance(scope, NewId):
        is_of_pool = isinstance(scope, NewTask) and scope.novelty == "episodes"
        tasks = "new episodes from this same pool" if is_of_pool else "new tasks like these"
        return [f"the pooled rows of {tasks} ({counted})"]
    assert support is not None
    rows = f"the pooled rows of new ids ({counted})"
    if scope.is_in_time:
        if support.least == 0 < support.most:
            return [rows, "as their labels come in", _DATES]
        return [f"{rows} after {_counted(support.least, support.most, 'label')}", _DATES]
    return [f"{rows} with {_labelled_rows_of_id(support.least)}"]


def _id_noun(scope: NewId) -> str:
    if len(scope.id_names) > 1:
        return f"combination of {' and '.join(scope.id_names)}"
    return scope.id_names[0] if scope.id_names else "id"


def _stream(scope: StreamOfTasks) -> str:
    tasks = "task" if scope.n_tasks == 1 else f"{scope.n_tasks:,} tasks"
    rows = f"average over the {tasks} of the stream so far"
    if scope.are_new:
        rows = f"a new task like the {tasks} so far"
    return f"{rows} (each group of an update counting once)" if scope.is_grouped else rows


def period_ahead(unit: str, horizon: int) -> str:
    """Return the name of a coming period, such as "the next month"."""
    return f"the next {unit}" if horizon == 1 else f"the {unit} that lies {horizon} ahead"


def _labelled_rows_of_id(count: int) -> str:
    return _counted(count, count, "labelled row") if count else "no labelled rows"


def _counted(least: int, most: int, noun: str) -> str:
    if least < most:
        return f"{least} to {most} {noun}s"
    return f"1 {noun}" if least == 1 else f"{least} {noun}s"


def classes_or_labels(scope: CalibratedRow) -> str:
    return "labels" if scope.is_multilabel else "classes"


# Figures


def figure(claim: Claim, value: float) -> str:
    """Return a bound as the sentence shows it, rounded to the safe side."""
    if claim.form == "complement":
        return f"{1 - _round_up(value, 3):.1%}"
    if claim.loss.scaling:
        return f"{_round_up(value, 4):.4f}"
    return rounded_up(value, claim.form)


def is_rate(form: Form) -> bool:
    """Return whether values of this form are shown as percentages."""
    return form not in ("number", "number gap")


def rounded_up(value: float, form: Form) -> str:
    """Return a bound as text, rounded up."""
    return as_percentage(value) if is_rate(form) else f"{_round_up_to_three_digits(value):g}"


def as_measured(value: float, form: Form) -> str:
    """Return a measured value as text, rounded to the nearest."""
    return f"{value:.1%}" if is_rate(form) else f"{float(f'{value:.3g}'):g}"


def as_percentage(value: float) -> str:
    """Return a rate as a percentage, rounded up."""
    return f"{_round_up(value, 3):.1%}"


def _round_up(value: float, decimals: int) -> float:
    return math.ceil(Decimal(repr(float(value))) * 10**decimals) / 10**decimals


def _round_up_to_three_digits(value: float) -> float:
    with localcontext(prec=3, rounding=ROUND_CEILING):
        return float(+Decimal(repr(float(value))))
