"""A classifier's outcomes, had it answered by a fixed threshold on its probability."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..tasks.predictions import Outcomes


@dataclass(frozen=True)
class Threshold:
    """One of two classes is answered where its probability is at least the ``level``."""

    level: float
    classes: list[Any]
    is_of_second: bool

    def __str__(self) -> str:
        return f"{self.classes[self.is_of_second]!r} from a probability of {self.level:g}"

    def applied_to(self, rows: Outcomes) -> Outcomes:
        """Return the outcomes with the answers that this threshold gives."""
        if rows.second is None or rows.labels is None:
            raise ValueError("This stored model kept no probabilities. Fit it again.")
        answers_second = rows.second >= self.level
        if not self.is_of_second:
            answers_second = 1 - rows.second < self.level
        labels = list(dict.fromkeys([*rows.labels, *self.classes]))
        first, second = map(labels.index, self.classes)
        return replace(rows, labels=labels, answers=np.where(answers_second, second, first))
