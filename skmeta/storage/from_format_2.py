"""The migration from format 2 to format 3."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..data.fingerprints import id_fingerprint
from ..estimators.base import BaseMetaEstimator, adopt_fit, record_of, unfitted_copy
from ..tables.history import MAX_ROWS_PER_ID
from ..tables.model import TableModel
from ..tables.training import without_rows
from . import from_format_3
from .from_format_3 import Document
from .legacy import MeasuredBySupport, hashes_of_encoded
from .stand_ins import part_from_stand_in
from .tags import CODEC

_ALL_LATER_ROWS = (
    "That is a mean over all of its later rows, predicted from those labels alone; its very next "
    "row may be harder. It covers neither the ids of the fitted table, nor later dates."
)


def from_format_2(old: Document) -> Document:
    """Migrate a file's document, one of the estimators in it, or the document in a pickle."""
    new: Document = {"requests": {}, "stage_shares": []} | old | {"format": 3}
    if "estimators" in old:
        new["estimators"] = [from_format_2(part) for part in old["estimators"]]
    for name in {"params", "fit_params"} & set(old):
        new[name] = without_stages(old[name])
    if "measured" in old:
        new["measured"] = _measured(old["measured"])
    return new


def without_stages(old: dict[str, Any]) -> dict[str, Any]:
    """Drop the parameter ``stages``. The stages that it trained still answer as they did."""
    params = dict(old)
    if params.pop("stages", 1) > 1 and params.get("priors") == "auto":
        params["priors"] = "learned"
    return params


def _measured(old: Document) -> Document:
    by_support = [[size, _measured(part)] for size, part in old["by_support"]]
    return {"for_one_task": None, "kept": None} | old | {"by_support": by_support}


def table_of_format_2(
    old: Document, estimator: BaseMetaEstimator, classes: Any, main_size: int
) -> TableModel:
    """Build a table's model from its stored state and its one task estimator.

    That estimator answered all ids, and also held the evidence.
    """
    record = record_of(estimator)
    fitted = record.fitted
    assert isinstance(fitted.measured, MeasuredBySupport)
    bare = adopt_fit(unfitted_copy(estimator), replace(record, fitted=without_rows(fitted)))

    encoder = [
        part | {"vectors": part["vectors"][None]} if "vectors" in part else part
        for part in old["encoder"]
    ]
    is_in_time = old["layout"]["order_column"] is not None
    width = CODEC.decode(from_format_3.table_encoder(encoder), part_from_stand_in).width
    keys = old["memory"]["keys"]
    seen = set(fitted.seen.group_names.tolist())
    is_fitted = np.array([id_fingerprint(key) in seen for key in keys], bool)

    def ids(mask: np.ndarray, answerer: Document | None) -> Document:
        history = _history(old["memory"], mask, width)
        history |= {"is_in_time": is_in_time, "seed": old["seed"]}
        return {"encoder": encoder, "answerer": answerer, "history": history}

    by_support = sorted(fitted.measured.by_support, key=lambda pair: pair[0])
    document = {
        "schema": _schema(old["layout"], encoder),
        "exact_ids": False,
        "unspelled": keys,
        "classes": classes,
        "weight_unit": 1.0,
        "new": ids(~is_fitted, {"estimator": bare, "window": MAX_ROWS_PER_ID}),
        "known": ids(is_fitted, None),
        "main_size": main_size,
        "rungs": [_rung(size, measured, is_in_time) for size, measured in by_support],
        "further": None,
        "record": None,
        "naive": None,
        "has_forgotten": bool(is_fitted.sum() < len(seen)),
    }
    migrated = from_format_3.table_model(document, lambda estimator: estimator)
    return CODEC.decode(migrated, part_from_stand_in)


def _schema(layout: Document, encoder: list[Document]) -> Document:
    """Find the columns' kinds, which were not kept, from their encoding."""
    kinds = dict.fromkeys(layout["columns"], "empty")
    for part in encoder:
        kinds[part["column"]] = "level" if "levels" in part else "number or time"
    order = layout["order_column"]
    if order is not None and kinds[order] == "empty":
        kinds[order] = "number or time"
    names = [name for name in kinds if name not in layout["id_columns"]]
    return layout | {"fields": [{"name": name, "kind": kinds[name]} for name in names]}


def _history(memory: Document, is_taken: np.ndarray, width: int) -> Document:
    """Return the rows of some of the stored ids."""
    features, y, times = np.zeros((0, width), np.float32), np.zeros(0), np.zeros(0)
    sizes = np.array(memory["sizes"], np.int64)
    if memory["keys"]:
        rows = np.repeat(is_taken, sizes)
        features, y, times = (array[rows] for array in memory["arrays"])
    return {
        "keys": [key for key, taken in zip(memory["keys"], is_taken, strict=True) if taken],
        "sizes": sizes[is_taken],
        "rows": {
            "features": features,
            "y": y,
            "times": times,
            "weights": np.ones(len(y)),
            "marks": hashes_of_encoded(features, times),
        },
    }


def _rung(size: int, measured: Document, is_in_time: bool) -> Document:
    """Return the evidence for one support size."""
    evidence = measured["evidence"]
    if is_in_time and "refusal" not in evidence:
        evidence = evidence | {"remarks": (*evidence.get("remarks", ()), _ALL_LATER_ROWS)}
    return {
        "size": size,
        "end": None if is_in_time else size + 1,
        "cap": measured.get("error_cap"),
        "uses": [{"evidence": evidence, "kept": measured["kept"], "owners": None}],
        "far": None,
    }
