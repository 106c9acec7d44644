"""Whether a support is sized like those that a fit was calibrated on."""

import re

import numpy as np

from ..bounds.evidence import Evidence
from ..evidence.kept import KeptOutcomes
from ..fitting.fitted import Fitted

# Where sizes vary, a few new tasks fall outside the certified range by chance.
_CHANCE_SHARE = 0.2
_ROWS = re.compile(r"(\d+)(?: to (\d+))? labelled row")


def size_mismatch(
    fitted: Fitted, n_support: np.ndarray, n_classes: np.ndarray, is_one_task: bool = False
) -> str | None:
    """Why the fit's calibration is not about tasks of these sizes. None if it is."""
    measured = fitted.measured
    evidence = measured.evidence
    # Only the sentence holds the largest support, also in models that were stored earlier.
    stated = _ROWS.search(evidence.about) if isinstance(evidence, Evidence) else None
    if stated is None or not isinstance(measured.kept, KeptOutcomes):
        return None
    least_rows, most_rows = int(stated[1]), int(stated[2] or stated[1])
    allowed = 0 if least_rows == most_rows else _CHANCE_SHARE
    has_own_classes = fitted.shared_labels is None
    ranges = {"labelled rows": (n_support, least_rows, most_rows)}
    if has_own_classes:
        least_classes = min(measured.most_classes, measured.kept.outcomes.strata_of_tasks.min())
        ranges = {"classes": (n_classes, int(least_classes), measured.most_classes)} | ranges
    for noun, (counts, least, most) in ranges.items():
        outside = counts[(counts < least) | (counts > most)]
        if len(outside) > allowed * len(counts):
            certified = f"{least}" if least == most else f"{least} to {most}"
            return f"A support has {outside[0]} {noun}, but fit calibrated on {certified}."
    if is_one_task and has_own_classes and most_rows >= 2 * least_rows:
        return (
            f"fit calibrated on supports of {least_rows} to {most_rows} rows together, which says "
            "little of any one size."
        )
    return None
