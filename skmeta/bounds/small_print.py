"""What makes a certificate's sentence precise, and what must hold for it."""

from dataclasses import replace

from .claim import (
    CalibratedRow,
    Caveat,
    Claim,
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
from .wording import classes_or_labels, rows_covered

_NO_LEAK = "Nothing that made the features or the starting network learned from these samples."
_SAMPLING_OF_POOLS = {
    "classes": "The pool's classes and future ones are drawn independently from one population.",
    "rows": "Within each class, the pool's rows and future ones are independent and alike.",
    "episodes": "Future episodes are cut from this same pool; nothing is said of other rows.",
}
_CAVEATS: dict[Caveat, str] = {
    "later rows": "It is a mean over all of an id's later rows.",
    "forgotten ids": "Forgotten ids count as the worst case, as their classes are no longer known.",
    "weighted rows": "Within an id, rows are weighted by sample_weight.",
}


def notices(claim: Claim) -> tuple[str, ...]:
    """Return a warning for each thing in the claim that was seen to be wrong."""
    texts = []
    if "undefined" in claim.caveats:
        texts.append(
            "The loss is undefined on every one of these tasks, so nothing is known of it."
        )
    if isinstance(claim.scope, StreamOfTasks) and claim.scope.alarm is not None:
        texts.append(
            f"The alarm sounded at task {claim.scope.alarm:,}: the latest tasks, and the next, may "
            "do much worse than this mean over the whole stream."
        )
    return tuple(texts)


def remarks(claim: Claim) -> tuple[str, ...]:
    """Return the sentences that make a certificate's own precise."""
    if claim.baseline is None:
        return tuple(_remarks_on_model(claim, "This is about"))
    of_model = _remarks_on_model(claim, "The model is")
    of_baseline = _remarks_on_model(claim.baseline, "The baseline is")
    return tuple(dict.fromkeys(of_model + of_baseline))


def _remarks_on_model(claim: Claim, introduction: str) -> list[str]:
    texts = [claim.loss.remark] if claim.loss.remark else []
    texts += _remarks_on_scope(claim)
    texts += [_CAVEATS[caveat] for caveat in claim.caveats if caveat in _CAVEATS]
    if claim.refitted is not None:
        texts.append(
            f"{introduction} a {claim.refitted} that is refitted on each task's labelled rows. To "
            "certify a fitted model as it is, wrap it in sklearn.frozen.FrozenEstimator."
        )
    if isinstance(claim.scope, StreamOfTasks) and claim.loss.is_ratio:
        texts.append("It assumes that this has not changed along the stream.")
    return texts


def _remarks_on_scope(claim: Claim) -> list[str]:
    match claim.scope:
        case TaskLikeOthers(_, n_tasks):
            return [
                "Unlike a split of the support, that probability is over random tasks like the "
                f"{n_tasks:,} held-out ones: it is no promise for an unusual task."
            ]
        case NewTask() if claim.is_pooled:
            return [f"Each is {rows_covered(replace(claim, is_pooled=False)).rstrip(',')}."]
        case NewTask() if (sizes := claim.support) and sizes.least < sizes.most and sizes.typical:
            return [f"The sizes are mixed as in these tasks, where {sizes.typical} is typical."]
        case CalibratedRow() as scope:
            texts = ["A row is wrong if any of its labels is."] if scope.is_multilabel else []
            if scope.n_missing_classes:
                noun = classes_or_labels(scope)
                texts.append(f"No calibration row had {scope.n_missing_classes} of those {noun}.")
            return texts
        case NewId() as scope:
            support = claim.support or SupportSizes(0, 0)
            texts = _remarks_on_new_id(scope, support.least)
            if scope.is_in_time and not claim.is_pooled and support.least < support.most:
                counts = f"{support.least} to {support.most}"
                texts.append(f"It is a mean over an id's rows that follow {counts} labels.")
            if claim.is_pooled and scope.is_in_time and support.least == 0:
                texts.append(f"It covers the rows that follow up to {support.most} labels.")
            return texts
        case NextPeriod(unit):
            return [
                "It bounds the loss that will be seen, on the rows whose targets come. A much "
                f"smaller {unit} can do worse by chance.",
                f"The recorded {unit}s were predicted by models fitted earlier, and the "
                "probability covers the luck of that record too.",
            ]
        case Quoted() as scope:
            return list(scope.remarks)
    return []


def _remarks_on_new_id(scope: NewId, n_labels: int) -> list[str]:
    texts = ["It does not cover the ids of the fitted table."]
    if scope.is_in_time:
        texts = ["It covers neither the ids of the fitted table, nor later dates."]
    if scope.pooled_up_to is not None:
        texts.append(f"One id counts for at most {scope.pooled_up_to:.3g} rows.")
    if n_labels:
        texts.append(f"It speaks only of ids that come to have at least {n_labels + 1} rows.")
    if scope.last_row_ahead > n_labels + 1:
        n_ahead = scope.last_row_ahead - n_labels
        texts.append(
            f"If the labels stop at {n_labels}, it still holds for the next {n_ahead} rows."
        )
    if len(scope.id_names) > 1:
        texts.append(
            "It is drawn like the table's own, so the value in each column may be a known one."
        )
    return texts


# What must hold


def assumptions(claim: Claim) -> tuple[str, ...]:
    """Return a sentence for each thing that must be true for the claim to hold."""
    texts = _assumptions_of_scope(claim)
    if "rows are alike" in claim.conditions:
        texts.append("Within a task, all rows are drawn independently and alike.")
    if any("steps are fixed" in each.conditions for each in (claim, claim.baseline or claim)):
        texts.append("The pipeline's steps treat each row or task on its own, and do not change.")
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
        case CalibratedRow() as scope:
            mix = ", and so with one mix of classes" if scope.n_classes else ""
            return [
                "The calibration rows and future ones are drawn independently from one "
                f"distribution{mix}.",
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
                f"The {unit} is no likelier to be a bad one than any on record (exchangeability).",
                "Outcomes keep being given to the model as promptly as they have been.",
                "Whether an outcome comes does not depend on its error.",
            ]
        case Quoted() as scope:
            return list(scope.assumptions)
        case RowsOfFittedIds():  # These only calibrate sets, and get no certificate.
            return []


def _drawn_alike(samples: str) -> str:
    return f"{samples} and future ones are drawn independently from one distribution."
