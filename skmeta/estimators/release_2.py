"""From what the second release stored, in format 2, to format 3."""

from typing import Any

from ..fitting.document import Document


def from_format_2(old: Document) -> Document:
    """A file's document, one of its parts, or the document in a pickle."""
    new = dict(old)
    if "estimators" in old:
        new["estimators"] = [from_format_2(part) for part in old["estimators"]]
    for name in {"params", "fit_params"} & set(old):
        new[name] = without_stages(old[name])
    if "measured" in old:
        new["measured"] = _measured(old["measured"])
    return {"requests": {}, "stage_shares": []} | new


def without_stages(old: dict[str, Any]) -> dict[str, Any]:
    """Parameters. The stages that they trained still answer as they did."""
    params = dict(old)
    if params.pop("stages", 1) > 1 and params.get("priors") == "auto":
        params["priors"] = "learned"
    return params


def _measured(old: Document) -> Document:
    by_support = [[size, _measured(part)] for size, part in old["by_support"]]
    return {"for_one_task": None, "kept": None} | old | {"by_support": by_support}
