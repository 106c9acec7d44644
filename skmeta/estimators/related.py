"""Which of the earlier tasks a new one draws on."""

from typing import Any

import numpy as np
import pandas as pd

from ..fitting.fitted import Fitted


def related_tasks(fitted: Fitted, relevance: Any) -> pd.DataFrame:
    """Return the remembered tasks and their weights, largest first, from each slot's relevance."""
    memory = fitted.predictor.model.memory
    if memory is None or relevance is None:
        raise ValueError(
            "This model remembers no earlier tasks. That takes flat rows, labels that mean the "
            "same in all tasks, one label to a row and no module: see base_learner='memory'."
        )
    slots = memory.slot_of_task.numpy()
    tasks = np.flatnonzero(slots >= 0)
    # The tasks of a group share one slot, and so its weight.
    weights = (relevance / np.bincount(slots[tasks]))[slots[tasks]]
    frame = pd.DataFrame({"task": tasks, "weight": weights})
    return frame.sort_values("weight", ascending=False, kind="stable", ignore_index=True)
