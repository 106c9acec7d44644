"""The migration from format 3 to format 4, on plain data.

Format 3 had a document of its own shape for each class, and kept claims as sentences. Those are
read here once, in the wording that the releases of formats 1 to 3 had, and nowhere else.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..bounds.stability import cross_entropy_range
from .codec import TAG

Document = dict[str, Any]

_LABELLED_ROWS = re.compile(r"(\d+)(?: to (\d+))? labelled row")
_QUERY_ROWS = re.compile(r"(\d+)(?: to (\d+))? query row")
_PROVISO = re.compile(r", provided that (.*?) learned from none of the certified data")
_SHIFT = re.compile(r", drawn from any distribution within (\S+) nats of the certified one,$")
_REFITTED = re.compile(r"This is about a (\S+) that is refitted")
_EARLIER_STEPS = "This certificate is void if an earlier step"
_LATER_ROWS = "That is a mean over all its later rows"
_STEADY_STREAM = "It assumes that this has not changed along the stream."
_SCALED_LOSS = "scaled cross-entropy"

_NOTHING_KEPT_IN_FORMAT_1 = (
    "This model was saved in format 1, which kept each certified task's error and no predictions. "
    "Fit it again. For another loss, you can also pass held-out tasks to skmeta.certify."
)
_SUPPORT_WAS_NOT_KEPT = (
    "This model was stored by an earlier release, which kept too little of its support for this. "
    "Adapt it again: model.fit(X_support, y_support)."
)
_DESIGNS = {
    "held-out": "held out",
    "held-out rows": "held out in quotas",
    "draw": "one draw",
    "gibbs": "draw per task",
    "stages": "stages",
}
_DESIGNS_OF_FORMAT_1 = {"held-out": "held out, even bets", "draw": "one draw, no bets"}
_COLUMN_ENCODERS = {
    "centre": "number column",
    "levels": "level column",
    "values": "exact-value column",
    "slopes": "text column",
}
_FEWEST_IDS_WITH_FAR_ROWS = 20
_NO_END = 2**62
_WEIGHTED_ROWS = "Within an id, rows are weighted by sample_weight."


def tagged(tag: str, fields: Document | None = None, /, **more: Any) -> Document:
    """Return the data of one instance, as the codec writes it."""
    return {TAG: tag} | (fields or {}) | more


def _optional(convert: Callable[[Any], Document], old: Any) -> Document | None:
    return None if old is None else convert(old)


def _only(old: Document, names: str) -> Document:
    """Return those of these fields that are there. The others take their defaults."""
    return {name: old[name] for name in names.split() if name in old}


# Files


def from_format_3(old: Document) -> Document:
    """Migrate a file's whole document."""
    model = _saved_model(old)
    if "monitor" in old:
        model = tagged("monitor", model=model, state=monitor_state(old["monitor"]))
    elif old["adapted"] is not None:
        adapted = old["adapted"]
        attributes = adapted["attributes"]
        model = tagged(
            "adapted estimator",
            source=model,
            adaptation=adaptation(adapted, attributes),
            attributes=_only(attributes, "n_features_in_ feature_names_in_"),
        )
    return {"format": 4, "model": model}


def _saved_model(old: Document) -> Document:
    if "wrapper" in old:
        estimators = [_saved_model(part) for part in old["estimators"]]
        return tagged("wrapper", archive=old["wrapper"], estimators=estimators)
    if "grouped" in old:
        grouped = old["grouped"]
        return tagged(
            "grouped estimator",
            kind=grouped["kind"],
            params=grouped_params(grouped["params"]),
            estimator=_optional(_saved_model, grouped["estimator"]),
            requests=old["requests"],
            model=table_model(grouped["model"], _saved_model),
        )
    if "code" in old:
        return tagged(
            "unfitted estimator", _only(old, "params code requests"), kind=old["estimator"]
        )

    fields = _only(old, "params fit_params module learner check attributes requests")
    estimator = tagged("task estimator", fields, kind=old["estimator"], fit=stored_fit(old))
    if "table" not in old:
        return estimator
    return tagged(
        "grouped estimator of format 2",
        estimator=estimator | {"requests": {}},
        table=old["table"],
        requests=old["requests"],
    )


def grouped_params(old: Document) -> Document:
    """Migrate a grouped estimator's parameters, among which a dict was a list of pairs."""
    if isinstance(old.get("class_weight"), list):
        return old | {"class_weight": dict(old["class_weight"])}
    return old


# A fit of tasks


def stored_fit(old: Document) -> Document:
    """Migrate the sections about a fit, which files and pickles both had."""
    blueprint = old["blueprint"]
    row_format = dict(blueprint["row_format"])
    has_seconds = row_format.get("times") is not None
    row_format["times"] = row_format.get("times") or ()
    row_format["zoned"] = row_format.get("zoned") or ()
    return tagged(
        "fit",
        _only(old, "trainable state stage_shares choices histories"),
        blueprint=tagged(
            "blueprint",
            blueprint,
            row_format=tagged("row format" if has_seconds else "row format in ticks", row_format),
            input_form=tagged("input form", blueprint["input_form"]),
            target=_target(blueprint["target"]),
        ),
        weights=_optional(_tensor, old["drawn_weights"]),
        seed=old["draw_seed"],
        measured=_measured(old["measured"]),
        seen=tagged("seen data", old["seen"]),
    )


def _target(old: Document) -> Document:
    fields = dict(old)
    return tagged(fields.pop("kind"), fields)


def _tensor(array: np.ndarray) -> Document:
    return tagged("tensor", array=array)


def _tensors(arrays: dict[str, np.ndarray]) -> Document:
    return {name: _tensor(array) for name, array in arrays.items()}


def _measured(old: Document) -> Document:
    evidence = _evidence(old["evidence"])
    sizes = _LABELLED_ROWS.search(old["evidence"].get("about", ""))
    if sizes and not old["by_support"]:  # Only the sentence held the largest support.
        evidence["claim"]["support"] = tagged(
            "support sizes",
            least=int(sizes[1]),
            most=int(sizes[2] or sizes[1]),
            typical=old.get("typical_support", 0),
        )
    measured = tagged(
        "measured",
        _only(old, "error_cap most_classes"),
        evidence=evidence,
        kept=_kept(old["kept"]),
        row_weights=_optional(_tensors, old["row_weights"]),
        for_one_task=_optional(_evidence, old["for_one_task"]),
        published_terms=old["evidence"].get("published"),
    )
    if old["by_support"]:
        return measured | tagged("measured by support", by_support=old["by_support"])
    return measured


def _kept(old: Document | None) -> Document:
    if old is None:
        return tagged("refusal", reason=_NOTHING_KEPT_IN_FORMAT_1)
    if "refusal" in old:
        return tagged("refusal", reason=old["refusal"])
    return tagged(
        "kept outcomes",
        _only(old, "groups is_whole is_erased"),
        outcomes=tagged("outcomes", old["outcomes"]),
        confidence_levels=old.get("levels"),
        pooling_weights=old.get("fullness"),
    )


# Evidence, and claims from their sentences


def _evidence(old: Document) -> Document:
    if "refusal" in old:
        return tagged("refusal", reason=old["refusal"])
    if "difficulties" in old:
        return _calibrated_evidence(old)

    loss = _claimed_loss(old)
    claim = _claim(old["about"], loss, old["assumptions"], old.get("remarks", ()))
    if queries := _QUERY_ROWS.match(old.get("queries", "")):
        claim["n_queries"] = int(queries[1]), int(queries[2] or queries[1])

    design = tagged(_DESIGNS[old["kind"]], _only(old, "per_row stopped divergence"))
    if old.get("first_release") and old["kind"] in _DESIGNS_OF_FORMAT_1:
        design[TAG] = _DESIGNS_OF_FORMAT_1[old["kind"]]
    if old["kind"] == "stages":
        design |= _only(old, "overweight")

    warnings = old.get("warnings", ())
    doubts = tagged(
        "doubts",
        general=tuple(text for text in warnings if not text.startswith(_EARLIER_STEPS)),
        of_steps=tuple(text for text in warnings if text.startswith(_EARLIER_STEPS)),
        of_levels=tuple(old.get("level_warnings", ())),
    )
    fields = _only(old, "groups losses totals stability capped_share")
    guess = _guess(old, loss["limits"])
    return tagged("evidence", fields, claim=claim, design=design, doubts=doubts, guess=guess)


def _calibrated_evidence(old: Document) -> Document:
    loss = _claimed_loss({"cap": old["cap"], "loss": "absolute error" if old["cap"] else "error"})
    # Its first three assumptions are its own, and the others are those of the average task.
    others = _claim("a new task", loss, old["assumptions"][3:], ())
    claim = _claim(old.get("about", "new rows of this task"), loss, (), ())
    claim["scope"] = tagged("task like others", others=others, n_tasks=len(old["n_errors"]))
    return tagged(
        "calibrated evidence",
        _only(old, "n_errors n_queries n_support difficulties difficulty"),
        claim=claim,
        doubts=tagged("doubts", general=tuple(old["warnings"])),
        guess=_guess(old, loss["limits"]),
    )


def _claimed_loss(old: Document) -> Document:
    cap, scaling, phrase = old.get("cap"), old.get("loss_scale"), old.get("phrase", "")
    name = _SCALED_LOSS if scaling else old.get("loss", "error")
    return tagged(
        "claimed loss",
        name=name,
        limits=tuple(old.get("limits") or (0.0, cap or 1.0)),
        form=old.get("form") or ("number" if cap else "rate"),
        cap=cap,
        is_error_rate=name == "error" and not phrase,
        is_ratio=old.get("totals") is not None,
        scaling=scaling,
        phrase=phrase,
    )


def _claim(about: str, loss: Document, assumptions: Any, remarks: Any) -> Document:
    provisos = tuple(_PROVISO.findall(about))
    words, asides = about, []
    if provisos:
        words = _PROVISO.split(about)[0]
    elif about.endswith(","):
        words, *asides = about.removesuffix(",").rsplit(", ", 1)
    scope = tagged(
        "quoted",
        words=words,
        asides=tuple(asides),
        assumptions=tuple(assumptions),
        remarks=tuple(remarks),
    )
    return tagged("claim", scope=scope, loss=loss, provisos=provisos)


def _guess(old: Document, limits: tuple[float, float]) -> Document | None:
    share = old["chance"]
    if scaling := old.get("loss_scale"):
        least, most = cross_entropy_range(*scaling)
        share = (math.log(scaling[0]) - least) / (most - least)
    if share == math.inf:
        return None
    rule = old.get("guess") or (
        "always answering the mean" if old.get("cap") else "guessing at random"
    )
    low, high = limits
    return tagged("guess", rule=rule, loss=low + (high - low) * share)


def certificate_parts(old: Document, value: float) -> tuple[Document, Document]:
    """Return the claim and the bound of a pickled `Certificate`, from its attributes."""
    subject, assumptions = old["subject"], old["assumptions"]
    shift = _SHIFT.search(subject)
    if shift:
        subject, assumptions = subject[: shift.start()], assumptions[:-1]
    preposition = "on" if " on " in subject else "over"
    phrase, _, about = subject.partition(f" {preposition} ")

    limits = old.get("limits", (0.0, 1.0))
    loss = tagged(
        "claimed loss",
        _only(old, "form cap"),
        name=old["loss"],
        limits=limits or (0.0, 1.0),
        is_error_rate=old["loss"] == "error",
        is_ratio=limits is None,
        # Its true scaling is lost. Once the bound is made, only that there is one matters.
        scaling=(0, math.nan) if old["loss"] == _SCALED_LOSS else None,
        phrase=phrase,
    )
    claim = _claim(about, loss, assumptions, old.get("remarks", ()))
    claim["scope"]["preposition"] = preposition
    claim |= {"n_candidates": old["n_candidates"], "shift": float(shift[1]) if shift else None}

    fields = _only(old, "complexity stability method delta n divergence error_bound capped_share")
    numbers = {"value": value, "measured": old["empirical"], "kl_value": old["kl_bound"]}
    return claim, tagged("bound", fields | numbers)


# A model adapted to one task


def adaptation(old: Document, attributes: Document) -> Document:
    """Migrate what adapting gave. ``attributes`` are the public ones of its estimator."""
    new = tagged(
        "adaptation",
        weights=_tensors(old["weights"]),
        evidence=_evidence(old["evidence"]),
        report=attributes.get("adaptation_", {}),
        outputs=old["outputs"],
        classes=attributes.get("classes_"),
    )
    deployment = old.get("deployment", {})
    if "hashes" in deployment:
        by_cosine = deployment["familiarity"]["by_cosine"]
        return new | {
            "support_hashes": deployment["hashes"],
            "n_support": len(deployment["hashes"]),
            "familiarity": tagged(
                "cosine to means" if by_cosine else "familiarity", deployment["familiarity"]
            ),
            "heads": _optional(lambda heads: tagged("label heads", heads), deployment["heads"]),
            "held_out": _optional(
                lambda rows: tagged("held-out rows", rows), deployment["held_out"]
            ),
        }
    refusal = tagged("refusal", reason=_SUPPORT_WAS_NOT_KEPT)
    return new | {"support_hashes": refusal, "familiarity": refusal}


# A table's model


def table_model(old: Document, migrate_estimator: Callable[[Any], Any]) -> Document:
    """Migrate a grouped estimator's model. Its task estimators are left to the function."""
    # A table of format 2 that was stored again has one predictor for all ids.
    is_single = old["known"]["answerer"] is None
    new_predictor = _predictor(old["new"]["answerer"], old["classes"], migrate_estimator)
    fitted_predictor = new_predictor
    spellings = tagged("folded spellings", is_exact=old["exact_ids"], folded=old["unspelled"])
    if not is_single:
        fitted_predictor = _predictor(old["known"]["answerer"], old["classes"], migrate_estimator)
        spellings = tagged("spellings", is_exact=old["exact_ids"])

    fields = [
        tagged("number or time field" if field["kind"] == "number or time" else "field", field)
        for field in old["schema"]["fields"]
    ]
    return tagged(
        "single-model table" if is_single else "table model",
        _only(old, "classes weight_unit has_forgotten has_negatives learning_step"),
        schema=tagged("schema", old["schema"], fields=fields),
        spellings=spellings,
        for_new_ids=_id_model(old["new"], new_predictor, False, is_single),
        for_fitted_ids=_id_model(old["known"], fitted_predictor, True, is_single),
        certificates=tagged(
            "certificates by support",
            certificates=[_support_certificate(rung) for rung in old["rungs"]],
            main_size=old["main_size"],
        ),
        held_out_rows=_optional(_id_outcomes, old["further"]),
        record=_optional(_record, old["record"]),
        naive=_optional(lambda naive: tagged("simple rule", naive), old["naive"]),
    )


def table_encoder(parts: list[Document]) -> Document:
    """Migrate an encoder, whose parts were told apart by a field that only their kind had."""
    tagged_parts = []
    for part in parts:
        (tag,) = [tag for field, tag in _COLUMN_ENCODERS.items() if field in part]
        tagged_parts.append(tagged(tag, part))
    return tagged("table encoder", parts=tagged_parts)


def _id_model(old: Document, predictor: Document, has_trained: bool, is_single: bool) -> Document:
    history = old["history"]
    rows = dict(history["rows"])
    rows["row_hashes"] = rows.pop("marks")
    # Without an order, the time 1 marked the rows that the model had not trained on.
    rows["is_extra"] = np.zeros(len(rows["times"]), bool)
    if not history["is_in_time"]:
        rows["is_extra"], rows["times"] = rows["times"] == 1, np.zeros_like(rows["times"])
    return tagged(
        "id model",
        encoder=table_encoder(old["encoder"]),
        predictor=predictor,
        history=tagged(
            "history", history, rows=tagged("history rows", rows), is_known_by_encoding=is_single
        ),
        has_trained=has_trained,
    )


def _predictor(old: Document, classes: Any, migrate_estimator: Callable[[Any], Any]) -> Document:
    if "estimator" in old:
        estimator = migrate_estimator(old["estimator"])
        return tagged("adapting", estimator=estimator, classes=classes, window=old["window"])
    forecaster = _forecaster(old["forecaster"])
    return tagged(
        "forecasting", forecaster=forecaster, target=_target(old["target"]), classes=classes
    )


def _forecaster(old: Document) -> Document:
    reader, perceptron = old["reader"], old["perceptron"]
    link = dict(reader["link"])
    members = tagged(
        "perceptron ensemble",
        n_inputs=len(perceptron["centres"]) + len(perceptron["has_gaps"]),
        n_outputs=len(reader["process"]["centre"]),
        weights=perceptron["members"],
    )
    forecaster = tagged(
        "class forecaster",
        reader=tagged(
            "history reader",
            reader,
            link=tagged(f"{link.pop('kind')} link", link),
            calendar=tagged("calendar", reader["calendar"]),
            process=tagged("time process", season=reader["season"], weights=reader["process"]),
        ),
        perceptron=tagged("perceptron", perceptron, members=members),
        trees=tagged("trees", text=old["trees"]),
    )
    if old["spread"] is None:
        return forecaster
    return forecaster | tagged("one-scale forecaster", spread=tagged("trees", text=old["spread"]))


def _support_certificate(old: Document) -> Document:
    fields: Document = _only(old, "size cap")
    fields |= {
        "scenarios": [_scenario(use) for use in old["uses"]],
        "labels_stop": _optional(_scenario, _far_rows_of_many_ids(old["far"])),
    }
    if old["end"] is None:
        return tagged("all later rows certificate", fields, end=_NO_END)
    is_weighted = _WEIGHTED_ROWS in old["uses"][0]["evidence"].get("remarks", ())
    return tagged("plainly sampled certificate", fields, end=old["end"], is_weighted=is_weighted)


def _far_rows_of_many_ids(old: Document | None) -> Document | None:
    """Keep the rows far past an id's labels, unless so few ids have any that no set could hold."""
    groups = () if old is None else old["kept"].get("groups", ())
    return old if len(groups) >= _FEWEST_IDS_WITH_FAR_ROWS else None


def _scenario(old: Document) -> Document:
    return tagged("scenario", evidence=_evidence(old["evidence"]), kept=_id_outcomes(old))


def _id_outcomes(old: Document) -> Document:
    kept = _kept(old["kept"])
    if kept[TAG] == "refusal":
        return kept
    if old["owners"] is None:
        return kept | tagged("unnamed outcomes")
    return kept | tagged("id outcomes", ids=old["owners"])


def _record(old: Document) -> Document:
    """Migrate a record. It knew nothing of late labels, nor of Brier scores."""
    of_horizons = [e and _recorded(old["are_classes"], e) for e in old["entries"]]
    periods, is_known = np.array([old["last_fitted"]]), np.ones(1, bool)
    if of_horizons[0] is not None:
        periods = np.append(periods, of_horizons[0][0])
        is_known = np.append(is_known, of_horizons[0][1]["is_known"])
    clock, fitted_clock = (
        tagged("clock", latest=latest, previous=latest - 1)
        for latest in (int(periods.max()), int(periods[is_known].max()))
    )
    return tagged(
        "period record",
        _only(old, "horizon are_classes usual_size last_fitted"),
        calendar=tagged("calendar", old["calendar"]),
        began_after=old["last_fitted"],
        clock=clock,
        fitted_clock=fitted_clock,
        rows=of_horizons,
    )


def _recorded(are_classes: bool, old: Document) -> tuple[np.ndarray, Document]:
    rows = dict(old["rows"])
    rows["row_hashes"], rows["id_hashes"] = rows.pop("marks"), rows.pop("owners")
    errors, scores = rows["errors"], rows["scores"]
    deviations = np.zeros(len(errors))
    if not are_classes:  # A score was the error, with its sign, over the deviation.
        rows["errors"] = np.copysign(errors, scores)
        rows["naive_errors"] = np.copysign(rows["naive_errors"], scores)
        deviations = np.divide(errors, np.abs(scores), out=deviations, where=scores != 0)
        deviations[scores == 0] = np.median(deviations[scores != 0]) if scores.any() else 1.0
    return old["periods"], tagged(
        "recorded rows",
        rows,
        arrivals=old["periods"],
        briers=np.full((len(errors), 2 * are_classes), np.nan, np.float32),
        doubts=np.full(len(errors), np.nan, np.float32),
        deviations=deviations,
    )


# A monitor


def monitor_state(old: Document) -> Document:
    """Migrate a monitor's attributes. Those of format 2 knew nothing of periods."""
    loss = old["loss"]
    if isinstance(loss, dict):
        loss = tagged(loss["kind"], loss["params"])
    levels = old["_by_support"]
    is_level_given = old.get("_is_level_given") or levels is None

    if old.get("_periods") is not None:
        watch = tagged("period watch", old["_periods"], alarm=old["alarm_"])
    else:
        stream = old["_stream"]
        evidence = _optional(_evidence_of_stream, stream["evidence"])
        watch = tagged(
            "task watch", stream, evidence=evidence, wealth=old["_wealth"], alarm=old["alarm_"]
        )
    return tagged(
        "monitor state",
        _only(old, "delta horizon pos_label"),
        loss=loss,
        about=old.get("about", "new_id"),
        level=old["level_"],
        given_level=old["level_"] if is_level_given else None,
        levels_by_support={int(size): level for size, level in (levels or {}).items()},
        watch=watch,
        is_of_current_fit=old.get("_fit", True),
    )


def _evidence_of_stream(old: Document) -> Document:
    """Move a stream's remarks out of its scope, which the monitor replaces with its own."""
    evidence = _evidence(old)
    claim = evidence["claim"]
    for remark in old.get("remarks", ()):
        if refitted := _REFITTED.match(remark):
            claim["refitted"] = refitted[1]
        elif remark.startswith(_LATER_ROWS):
            claim["caveats"] = ("later rows",)
        elif remark != _STEADY_STREAM:
            claim["loss"]["remark"] = remark
    return evidence
