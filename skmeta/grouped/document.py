"""A `TableModel` as plain data, and the way back, also from format 2.

Task estimators have a format of their own, so the caller says how they are written and read.
"""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ..bounds.evidence import Evidence
from ..data.fingerprints import id_fingerprint
from ..data.ids import Spellings
from ..evidence.kept import kept_document, read_kept
from ..evidence.ladder import Ladder, Rung, Sample
from ..evidence.record import Record
from ..fitting.document import Document, evidence_document, read_evidence
from ..forecasting.forecaster import Forecaster
from ..forecasting.windows import MovingMean
from ..tables.encoding import Levels, TableEncoder
from ..tables.fields import Field
from ..tables.history import MAX_ROWS_PER_ID, History, Rows, marks_of_encoded
from ..tables.schema import Schema
from ..tasks.targets import TARGETS
from .answering import Adapting, Answerer, Forecasting
from .model import Branch, TableModel
from .training import without_rows

Convert = Callable[[Any], Any]
_ALL_LATER_ROWS = (
    "That is a mean over all of its later rows, predicted from those labels alone; its very next "
    "row may be harder. It covers neither the ids of the fitted table, nor later dates."
)


def model_document(model: TableModel, write_estimator: Convert) -> Document:
    with model.lock:
        known = model.known
        answerer = None if model.has_one_answerer else _answerer(known.answerer, write_estimator)
        return {
            "schema": model.schema.to_document(),
            "exact_ids": model.spellings.is_exact,
            "unspelled": sorted(model.spellings.unspelled, key=str),
            "classes": model.classes,
            "weight_unit": model.weight_unit,
            "new": _branch(model.new, _answerer(model.new.answerer, write_estimator)),
            "known": _branch(known, answerer),
            "main_size": model.ladder.main_size,
            "rungs": [
                vars(rung)
                | {"uses": list(map(_sample, rung.uses)), "far": rung.far and _sample(rung.far)}
                for rung in model.ladder.rungs
            ],
            "further": model.further and _sample(model.further),
            "record": model.record and model.record.to_document(),
            "naive": model.naive and vars(model.naive),
            "has_forgotten": model.has_forgotten,
            "has_negatives": model.has_negatives,
            "learning_step": model.learning_step,
        }


def read_model(document: Document, read_estimator: Convert) -> TableModel:
    classes = document["classes"]
    for_new = _read_answerer(document["new"]["answerer"], classes, read_estimator)
    for_known = for_new
    if document["known"]["answerer"] is not None:
        for_known = _read_answerer(document["known"]["answerer"], classes, read_estimator)
    new = _read_branch(document["new"], for_new, has_trained=False)
    known = _read_branch(document["known"], for_known, has_trained=True)
    spellings = Spellings(document["exact_ids"], unspelled=set(document["unspelled"]))
    spellings.add([*known.history.by_key, *new.history.by_key])
    rungs = [
        Rung(
            **r
            | {
                "uses": list(map(_read_sample, r["uses"])),
                "far": r["far"] and _read_sample(r["far"]),
            }
        )
        for r in document["rungs"]
    ]
    return TableModel(
        Schema.from_document(document["schema"]),
        spellings,
        classes,
        document["weight_unit"],
        new,
        known,
        Ladder(rungs, document["main_size"]),
        further=document["further"] and _read_sample(document["further"]),
        record=document["record"] and Record.from_document(document["record"]),
        naive=document["naive"] and MovingMean(**document["naive"]),
        has_forgotten=document["has_forgotten"],
        has_negatives=document["has_negatives"],
        learning_step=document["learning_step"],
    )


def model_of_format_2(old: Document, estimator: Any, classes: Any, main_size: int) -> TableModel:
    """It had one task estimator for all ids, which also held the evidence."""
    fitted = estimator._fitted
    parts = [
        part | {"vectors": part["vectors"][None]} if "vectors" in part else part
        for part in old["encoder"]
    ]
    encoder = TableEncoder.from_document(parts)
    schema = _schema_of_format_2(old["layout"], encoder)
    is_in_time = schema.order is not None
    rungs = []
    for size, measured in sorted(fitted.measured.by_support.items()):
        evidence = measured.evidence
        if is_in_time and isinstance(evidence, Evidence):
            evidence = replace(evidence, remarks=(*evidence.remarks, _ALL_LATER_ROWS))
        end = None if is_in_time else size + 1
        rungs.append(Rung(size, end, measured.error_cap, [Sample(evidence, measured.kept)]))

    known, new = (History(encoder.width, is_in_time, old["seed"]) for _ in range(2))
    seen = set(fitted.seen.group_names.tolist())
    memory = old["memory"]
    if memory["keys"]:
        features, y, times = memory["arrays"]
        rows = Rows(features, y, times, np.ones(len(y)), marks_of_encoded(features, times))
        stored = {"keys": memory["keys"], "sizes": memory["sizes"], "rows": rows._asdict()}
        everyone = History.from_document(stored | {"is_in_time": is_in_time, "seed": old["seed"]})
        for key, own in everyone.by_key.items():
            (known if id_fingerprint(key) in seen else new).by_key[key] = own

    estimator = estimator._unfitted_copy()._adopt(
        replace(estimator._record, fitted=without_rows(fitted))
    )
    answerer = Adapting(estimator, classes, MAX_ROWS_PER_ID)
    return TableModel(
        schema,
        Spellings(False, unspelled=set(memory["keys"])),
        classes,
        1.0,
        Branch(encoder, answerer, new, has_trained=False),
        Branch(encoder, answerer, known, has_trained=True),
        Ladder(rungs, main_size),
        has_forgotten=len(known.by_key) < len(seen),
    )


def _schema_of_format_2(layout: Document, encoder: TableEncoder) -> Schema:
    """It kept no kinds, but its encoding shows most of them."""
    kinds = dict.fromkeys(layout["columns"], "empty")
    for part in encoder.parts:
        kinds[part.column] = "level" if isinstance(part, Levels) else "number or time"
    if (order := layout["order_column"]) is not None and kinds[order] == "empty":
        kinds[order] = "number or time"
    fields = [Field(name, kind) for name, kind in kinds.items() if name not in layout["id_columns"]]
    return Schema(**layout, fields=fields)


def _branch(branch: Branch, answerer: Document | None) -> Document:
    return {
        "encoder": branch.encoder.to_document(),
        "answerer": answerer,
        "history": branch.history.to_document(),
    }


def _read_branch(stored: Document, answerer: Answerer, has_trained: bool) -> Branch:
    encoder = TableEncoder.from_document(stored["encoder"])
    history = History.from_document(stored["history"])
    if history.width != encoder.width:
        raise ValueError("the table's encoding does not match its rows")
    return Branch(encoder, answerer, history, has_trained)


def _answerer(answerer: Answerer, write_estimator: Convert) -> Document:
    if isinstance(answerer, Adapting):
        return {"estimator": write_estimator(answerer.estimator), "window": answerer.window}
    assert isinstance(answerer, Forecasting)
    kind = next(name for name, kind in TARGETS.items() if type(answerer.target) is kind)
    target = {"kind": kind, **asdict(answerer.target)}
    return {"forecaster": answerer.forecaster.to_document(), "target": target}


def _read_answerer(stored: Document, classes: Any, read_estimator: Convert) -> Answerer:
    if "estimator" in stored:
        return Adapting(read_estimator(stored["estimator"]), classes, stored["window"])
    settings = dict(stored["target"])
    target = TARGETS[settings.pop("kind")](**settings)
    return Forecasting(Forecaster.from_document(stored["forecaster"]), target, classes)


def _sample(sample: Sample) -> Document:
    return {
        "evidence": evidence_document(sample.evidence),
        "kept": kept_document(sample.kept),
        "owners": sample.owners,
    }


def _read_sample(stored: Document) -> Sample:
    return Sample(read_evidence(stored["evidence"]), read_kept(stored["kept"]), stored["owners"])
