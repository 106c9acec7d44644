"""The one place where a `Claim` and its `Bound` become sentences."""

import math
from decimal import ROUND_CEILING, Decimal, localcontext

from .claim import (
    Bound,
    CalibratedRow,
    Caveat,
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

_GAPS = ("rate gap", "number gap")
_NO_LEAK = "Nothing that made the features or the starting network learned from these samples."
_SAMPLING_OF_POOLS = {
    "classes": "The pool's classes and future ones are drawn independently from one population.",
    "rows": "Within each class, the pool's rows and future ones are independent and alike.",
    "episodes": "Future episodes are cut from this same pool; nothing is said of other rows.",
}
_CAVEATS: dict[Caveat, str] = {
    "later rows": "That is a mean over all its later rows, on dates like these tasks' own.",
    "forgotten ids": "Forgotten ids count as the worst case, as their classes are no longer known.",
    "weighted rows": "Within an id, rows are weighted by sample_weight.",
}


def sentence(claim: Claim, bound: Bound) -> str:
    """Return the certificate's sentence, followed by what makes it precise."""
    with localcontext(prec=400):  # Enough that no delta is rounded to certainty.
        confidence = format((100 - 100 * Decimal(repr(bound.delta))).normalize(), "f")
    sentences = [f"With probability {confidence}%, {_statement(claim, bound, 'is')}."]
    sentences += _details(claim, bound)
    has_kl_value = not claim.loss.is_ratio and bound.kl_value < claim.limits[1]
    if has_kl_value and claim.form not in _GAPS:
        sentences.append(f"(The plain kl-inverse gives {_figure(claim, bound.kl_value)}.)")
    return " ".join(sentences)


def estimate_sentence(claim: Claim, bound: Bound, method: str) -> str:
    """Return the sentence for a limit that ``method`` only estimates."""
    opening = f"By {method}, {_statement(claim, bound, 'is probably')}."
    disclaimer = "This is approximate, and not a certificate."
    return " ".join([opening, disclaimer, *_details(claim, bound)])


def _statement(claim: Claim, bound: Bound, verb: str) -> str:
    if claim.form not in _GAPS:
        side = "least" if claim.form == "complement" else "most"
        return f"{subject(claim)} {verb} at {side} {_figure(claim, bound.value)}"

    if is_rate(claim.form):
        size = f"{100 * abs(_round_up(bound.value, 3)):.1f} points"
    else:
        size = f"{abs(_round_up_to_three_digits(bound.value)):g}"
    compared = ", ".join(_subject_clauses(claim))
    if bound.value < 0:
        return f"the model beats the baseline by at least {size} in {compared}"
    return f"the model trails the baseline by at most {size}, if at all, in {compared}"


def _details(claim: Claim, bound: Bound) -> list[str]:
    details = []
    if bound.capped_share is not None:
        details.append(f"The cap cut {bound.capped_share:.1%} of the measured errors.")
    if claim.loss.scaling and bound.error_bound is not None:
        details.append(f"So the expected error is at most {as_percentage(bound.error_bound)}.")
    if claim.n_candidates > 1:
        details.append(f"This allows for a choice among {claim.n_candidates} candidates.")
    return [*details, *remarks(claim)]


def no_better_than(claim: Claim, rule: str, loss: float) -> str:
    """Return the warning that a bound does not beat a rule with this loss."""
    if claim.form == "complement":
        return f"This is no better than {rule}, whose {claim.loss.score_name} is {1 - loss:.3g}."
    return f"This is no better than {rule}, whose {loss_name(claim)} is {loss:.3g}."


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
    if isinstance(claim.scope, NextPeriod):
        preposition = "over"
    elif isinstance(claim.scope, Quoted):
        preposition = claim.scope.preposition
    return [f"{_loss_phrase(claim)} {preposition} {rows}", *asides]


def _loss_phrase(claim: Claim) -> str:
    loss = claim.loss
    if isinstance(claim.scope, NextPeriod):
        return f"the {'weighted mean' if claim.scope.is_weighted else 'mean'} {loss.name}"
    if claim.level is not None:
        queries = "as many query rows as these had"
        if claim.n_queries is not None:
            queries = _counted(*claim.n_queries, "query row")
        return f"the chance of a measured {loss_name(claim)}, over {queries},"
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
    clauses = _scope_clauses(claim)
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
            return [
                f"a new row of this model's {scope.n_classes} {_classes_or_labels(scope)}",
                f"drawn as its {scope.n_rows:,} calibration rows were",
            ]
        case NewId() as scope:
            assert support is not None
            return [_new_id(scope, support)]
        case RowsAfterLabels():
            assert support is not None
            labels = _labelled_rows_of_id(support.least)
            return [f"a new id's later rows, predicted from {labels}"]
        case RowsOfFittedIds():
            return ["further rows of the fitted ids"]
        case StreamOfTasks() as scope:
            return [_stream(scope)]
        case NextPeriod(unit, horizon):
            return [f"the rows of {period_ahead(unit, horizon)}"]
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
        rows += f" (averaged over the sizes in these tasks, typically {support.typical})"
    return rows


def _this_task(scope: ThisTask) -> list[str]:
    rows = "new rows of this task"
    if not scope.scored_classes:
        return [rows]
    if len(scope.scored_classes) < scope.n_classes:
        rows += f" from {len(scope.scored_classes)} of its {scope.n_classes} classes"
    n_scored = sum(count for _, count in scope.scored_classes)
    return [rows, f"under the class mix of its {n_scored} scored rows"]


def _new_id(scope: NewId, support: SupportSizes) -> str:
    noun = scope.id_names[0] if scope.id_names else "id"
    if len(scope.id_names) > 1:
        noun = f"combination of {' and '.join(scope.id_names)}"
    labels = _labelled_rows_of_id(support.least)

    if not scope.is_in_time:
        if support.least == 0:
            return f"a new {noun} with {labels}"
        return f"a new {noun} with {labels} (picked at random, out of more than {support.least})"

    is_range = support.least < support.most
    if is_range:
        labels = _counted(support.least, support.most, "labelled row")
    rows = f"the rows of a new {noun} that have {labels} before them"
    if scope.pooled_up_to is not None:
        return f"{rows} (all such rows counting alike, up to {scope.pooled_up_to:.3g} of an id)"
    return f"{rows} (each id that has such rows counting once)" if is_range else rows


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


def _classes_or_labels(scope: CalibratedRow) -> str:
    return "labels" if scope.is_multilabel else "classes"


# What follows the sentence


def remarks(claim: Claim) -> tuple[str, ...]:
    """Return the sentences that follow a certificate's own, to make it precise."""
    if claim.baseline is None:
        return tuple(_remarks_on_model(claim, "This is about"))
    of_model = _remarks_on_model(claim, "The model is")
    of_baseline = _remarks_on_model(claim.baseline, "The baseline is")
    return tuple(dict.fromkeys(of_model + of_baseline))


def _remarks_on_model(claim: Claim, introduction: str) -> list[str]:
    texts = [claim.loss.remark] if claim.loss.remark else []
    texts += _remarks_on_scope(claim)
    texts += [_CAVEATS[caveat] for caveat in claim.caveats]
    if claim.refitted is not None:
        texts.append(
            f"{introduction} a {claim.refitted} that is refitted on each task's labelled rows. To "
            "certify a fitted model as it is, wrap it in sklearn.frozen.FrozenEstimator."
        )
    if isinstance(claim.scope, StreamOfTasks):
        texts += _remarks_on_stream(claim.scope, claim.loss.is_ratio)
    return texts


def _remarks_on_scope(claim: Claim) -> list[str]:
    match claim.scope:
        case TaskLikeOthers(_, n_tasks):
            return [
                "Unlike a split of the support, that probability is over random tasks like the "
                f"{n_tasks:,} held-out ones: it is no promise for an unusual task."
            ]
        case CalibratedRow() as scope:
            texts = ["A row is wrong if any of its labels is."] if scope.is_multilabel else []
            if scope.n_missing_classes:
                noun = _classes_or_labels(scope)
                texts.append(f"No calibration row had {scope.n_missing_classes} of those {noun}.")
            return texts
        case NewId() as scope:
            return _remarks_on_new_id(scope, claim.support.least if claim.support else 0)
        case NextPeriod() as scope:
            rows = f"{scope.usual_rows:,.0f} {'rows' if scope.usual_rows >= 1.5 else 'row'}"
            return [
                f"That is the loss that will be seen on about {rows} whose targets come. It "
                f"assumes that this {scope.unit} is like the last {scope.n_periods} on record, of "
                "which those before fit's end were predicted by a model fitted earlier. The "
                "probability covers the luck of that record too."
            ]
        case Quoted() as scope:
            return list(scope.remarks)
    return []


def _remarks_on_new_id(scope: NewId, n_labels: int) -> list[str]:
    texts = []
    if scope.last_row_ahead > n_labels + 1:
        given = "without any labels"
        if n_labels:
            given = f"from its first {_labelled_rows_of_id(n_labels)} alone"
        rows = f"{n_labels + 1} to {scope.last_row_ahead}"
        texts.append(f"It also holds if its rows {rows} are predicted {given}.")
    if scope.is_in_time:
        texts.append("It covers neither the ids of the fitted table, nor later dates.")
    else:
        texts.append("It does not cover the ids of the fitted table.")
    if len(scope.id_names) > 1:
        texts.append(
            "It is drawn like the table's own, so the value in each column may be a known one."
        )
    return texts


def _remarks_on_stream(scope: StreamOfTasks, is_ratio: bool) -> list[str]:
    texts = ["It assumes that this has not changed along the stream."] if is_ratio else []
    if scope.alarm is not None:
        texts.append(
            f"The alarm sounded at task {scope.alarm:,}: the latest tasks, and the next, may do "
            "much worse than this mean over the whole stream."
        )
    return texts


# What must hold


def assumptions(claim: Claim) -> tuple[str, ...]:
    """Return a sentence for each thing that must be true for the claim to hold."""
    texts = _assumptions_of_scope(claim)
    if "rows are alike" in claim.conditions:
        texts.append("Within a task, all rows are drawn independently and alike.")
    if "candidates are counted" in claim.conditions:
        choice = "not chosen among others by its results on these samples"
        if claim.n_candidates > 1:
            choice = f"chosen among at most {claim.n_candidates} candidates, listed in advance"
        texts.append(f"This fit was {choice}.")
    if "level is fixed" in claim.conditions:
        texts.append("The level was fixed in advance; a new task has as many query rows as these.")
    if claim.shift is not None:
        texts.append(f"But the future may differ by {claim.shift:g} nats of KL.")
    return tuple(texts)


def _assumptions_of_scope(claim: Claim) -> list[str]:
    match claim.scope:
        case NewTask(is_grouped, novelty):
            sampling = _drawn_alike("These groups" if is_grouped else "These tasks")
            return [
                _SAMPLING_OF_POOLS[novelty] if novelty else sampling,
                "A future task's support is sized and chosen as theirs were.",
                _NO_LEAK,
            ]
        case NewRow():
            return [_drawn_alike("These rows"), _NO_LEAK]
        case ThisTask(scored_classes=()):
            return ["The support's rows and future ones are independent and alike.", _NO_LEAK]
        case ThisTask(scored_classes=counts):
            mix = ", ".join(f"{label!r}: {count}" for label, count in counts)
            return [
                "Within each class, the support's rows and future ones are independent and alike.",
                f"Future rows have the class mix of the scored ones ({mix}).",
                _NO_LEAK,
            ]
        case TaskLikeOthers(others):
            return [
                "This task was drawn as the certified ones were, with its support's size and "
                "classes.",
                "This task was not picked for how it looks, nor for its bound.",
                "Given a task and its support, its queries and its future rows are independent and "
                "alike.",
                *assumptions(others),
            ]
        case CalibratedRow():
            return [
                "The calibration rows and future ones are drawn independently from one "
                "distribution, and so with one mix of classes.",
                "Nothing that made the features, the support or the model was chosen by the "
                "calibration rows.",
            ]
        case NewId() | RowsAfterLabels():
            return [_drawn_alike("The certified ids"), _NO_LEAK]
        case StreamOfTasks():
            return [
                "No task was passed or held back because of how the model did on it.",
                "The model had not learned from a task's queries when it was scored on them.",
            ]
        case NextPeriod(unit):
            return [
                f"The {unit}'s loss and the recorded ones are exchangeable.",
                f"Every earlier {unit}'s targets, up to the horizon, were given to update.",
                "Whether a target comes does not depend on its error.",
            ]
        case Quoted() as scope:
            return list(scope.assumptions)
        case RowsOfFittedIds():  # These only calibrate sets, and get no certificate.
            return []


def _drawn_alike(samples: str) -> str:
    return f"{samples} and future ones are drawn independently from one distribution."


# Figures


def _figure(claim: Claim, value: float) -> str:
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
