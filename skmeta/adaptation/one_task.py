"""A predictor adapted to one task, which answers for rows without that task's support."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..data.row_format import RowFormat
from ..networks.body import Weights
from ..tasks.packed import PackedTasks
from ..tasks.packing import Packer
from ..tasks.predictions import ClassPredictions, NumberPredictions, Predictions
from ..tasks.targets import Numbers
from ..tasks.task import Task
from .predictor import Predictor


def pack_support(predictor: Predictor, row_format: RowFormat, X: Any, y: Any) -> PackedTasks:
    """One task, all of whose rows are its support."""
    packer = Packer(row_format, None, "support", predictor.model.target)
    return packer.pack([Task(X, y)], [0])


def predict_rows(
    predictor: Predictor, own: Weights, labels: np.ndarray | None, rows: Any
) -> Predictions:
    """With each row as a task. ``labels`` are those of the outputs; None for numbers."""
    values, variance = predictor.predict_rows(own, rows)
    sizes = np.ones(len(values), np.int64)
    target = predictor.model.target
    if isinstance(target, Numbers):
        return target.in_units(sizes, values, variance, np.full(len(values), np.nan))
    assert labels is not None
    return ClassPredictions(sizes, target.weighted(values), -sizes, [labels] * len(values), labels)


def with_truth(predictions: Predictions, y: np.ndarray) -> Predictions:
    """Those of `predict_rows`, ready to be scored."""
    if isinstance(predictions, NumberPredictions):
        return replace(predictions, truth=y)
    assert isinstance(predictions, ClassPredictions) and predictions.shared_labels is not None
    labels = np.concatenate([predictions.shared_labels, np.setdiff1d(y, predictions.shared_labels)])
    order = np.argsort(labels)
    truth = order[labels.searchsorted(y, sorter=order)]
    return replace(predictions, truth=truth, labels=[labels] * len(y))
