"""What a certificate must say of parts that were fitted elsewhere, on data that we cannot see."""

from dataclasses import replace
from typing import Any

from sklearn.frozen import FrozenEstimator

from ..bounds.evidence import Evidence
from ..evidence.claims import with_proviso

_ALL_BUT_PERFECT = 0.01  # Of the loss's range.
_FEWEST_TASKS = 5  # Fewer can be faultless by luck.


def with_frozen_steps(evidence: Evidence, steps: list[Any]) -> Evidence:
    if not any(map(_frozen_parts, steps)):
        return evidence
    return with_proviso(evidence, "the frozen steps")


def with_frozen_model(evidence: Evidence, model: Any) -> Evidence:
    """For a foreign model, of which all is fitted anew on each support but what is frozen."""
    parts = _frozen_parts(model)
    if not any(hasattr(part, "predict") for part in parts):
        return with_frozen_steps(evidence, parts)
    evidence = with_proviso(evidence, "the frozen model")
    if evidence.losses.mean() > _ALL_BUT_PERFECT or len(evidence.groups) < _FEWEST_TASKS:
        return evidence
    doubt = (
        "The frozen model makes next to no errors, so it may have been fitted on these very rows. "
        "That cannot be checked here. Certify it on groups that it never saw."
    )
    return replace(evidence, warnings=(*evidence.warnings, doubt))


def _frozen_parts(model: Any) -> list[Any]:
    inner = model.get_params().values() if hasattr(model, "get_params") else ()
    return [part for part in (model, *inner) if isinstance(part, FrozenEstimator)]
