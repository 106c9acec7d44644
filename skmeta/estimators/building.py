"""Building a fit's model. Whatever this learns from data, it learns from the known tasks alone."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ..nn.batch import rows_as_tensor
from ..nn.model import MetaModel
from ..nn.probing import find_input_form, make_body
from ..nn.runtime import Stream, derive_seed
from .fitted import Blueprint
from .training_set import TrainingSet

if TYPE_CHECKING:
    from .base import BaseMetaClassifier

_MAX_SHARED_CLASSES = 10_000


def build_model(
    recipe: "BaseMetaClassifier",
    user_module: nn.Module | None,
    data: TrainingSet,
    classes: np.ndarray | None,
    seed: int,
) -> tuple[MetaModel, Blueprint]:
    if classes is not None and len(classes) > _MAX_SHARED_CLASSES:
        raise ValueError(
            f"A shared head takes at most {_MAX_SHARED_CLASSES:,} labels; the tasks have "
            f"{len(classes):,}. Use label_space='per_task'."
        )
    row_format, rows, has_prior = data.row_format, _sample_rows(data), len(data.prior) > 0
    module: Any = user_module
    if module is None:
        module = recipe._default_module(row_format.shape, seed)
        if has_prior and hasattr(module, "calibrate"):
            module.calibrate(rows.float(), data.has_same_classes())
    probe = rows[:6]
    form = find_input_form(module, probe, row_format.channels_last and user_module is not None)
    body, width = make_body(module, form, probe, derive_seed(seed, Stream.INIT))
    square_norm = float(width)
    if has_prior:
        weights = {name: value[None] for name, value in body.initial_weights().items()}
        square_norm = float(body.shared(weights, body.encode(rows[:64])).square().sum(1).mean())
    blueprint = Blueprint(row_format, form, classes, seed, data.smallest_task())
    return recipe._assemble(body, width, blueprint, probe, math.sqrt(square_norm + 1)), blueprint


def _sample_rows(data: TrainingSet) -> Tensor:
    """Rows of the prior's tasks. If there are none, any rows, only to try the module on."""
    packed = data.sample() if len(data.prior) else data.store.take(np.zeros(1, int))
    used = np.random.default_rng(0).permutation(np.unique(packed.index))
    count = max(8, 2**23 // int(np.prod(data.row_format.shape)))
    return rows_as_tensor(packed.rows, used[:count], torch.device("cpu"))
