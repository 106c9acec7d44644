"""What a model of one task knows of a stock pipeline's steps in front of it.

It sees rows only after those steps, which may change a row beyond recognition, or learn its label.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.raw_rows import hash_raw_rows
from ..evidence.evidence import Refusal
from ..tasks.steps import learning_fits_around, learns
from .held_out_rows import are_reused
from .step_marks import Marks, changed_part, is_stock, marks_of
from .wrappers import unwrap


@dataclass(frozen=True, eq=False)
class FrontSteps:
    """FrontSteps describes steps that learned from the rows to which a model was adapted."""

    name: str  # Of one that learned.
    marks: list[Marks]  # Only of scikit-learn's own steps.
    row_hashes: np.ndarray  # Of the rows before the steps. Empty if they are not known.
    columns: tuple[str, ...]  # Those that the hashes are of, if the rows were a table.

    @classmethod
    def around(cls) -> "FrontSteps | None":
        """Return the steps of the pipeline whose `fit` calls this, if any of them learned."""
        fits = list(learning_fits_around())
        if not fits:
            return None
        name, outermost, X = fits[-1]
        steps = unwrap(outermost).steps
        return cls(name, list(map(marks_of, steps)) if is_stock(steps) else [], *hash_raw_rows(X))

    @property
    def refusal(self) -> Refusal:
        """Why neither the labelled rows nor earlier tasks prove anything about the model."""
        return Refusal(f"The step {self.name} has learned from this model's labelled rows.")


def check_new_to_steps(front: FrontSteps | None, steps: list[Any], X: Any) -> bool:
    """Refuse rows that the steps in front have learned from. Return False if that is unknown."""
    if front is None:
        return is_stock(steps) and not any(map(learns, steps))
    hashes, _ = hash_raw_rows(X, front.columns)
    if are_reused(front.row_hashes, hashes):
        raise ValueError(
            f"The step {front.name} learned from {np.isin(hashes, front.row_hashes).sum()} of "
            "these rows, so they cannot calibrate the model. Split the labelled rows, fit on one "
            "part, and calibrate on the other."
        )
    were_compared = len(hashes) > 0 and len(front.row_hashes) > 0
    if not (were_compared and is_stock(steps) and len(steps) == len(front.marks)):
        return False
    return all(path is None for path in map(changed_part, front.marks, steps))
