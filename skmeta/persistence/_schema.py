"""What saving and loading must agree on."""

from typing import Any

import numpy as np
import torch

from .. import baselines
from ..estimators.fitted import Blueprint
from ..estimators.meta_adapt import MetaAdaptClassifier
from ..estimators.pacbus import PACBUSMetaClassifier
from ..nn.model import MetaModel
from ..tasks.hashing import mix

ESTIMATORS: dict[str, Any] = {
    kind.__name__: kind for kind in (PACBUSMetaClassifier, MetaAdaptClassifier)
} | {name: getattr(baselines, name) for name in baselines.__all__}
ATTRIBUTES = ("classes_", "n_features_in_", "feature_names_in_", "adaptation_")
NETS = ("prior_net_", "net_")


def probe_rows(blueprint: Blueprint) -> torch.Tensor:
    """Two made-up rows, the same in every release."""
    shape = (2, *blueprint.row_format.shape)
    numbers = (mix(np.arange(np.prod(shape))) >> np.uint64(56)).reshape(shape).astype(np.int64)
    return torch.from_numpy(numbers % 2 if blueprint.input_form.integers else numbers / 128 - 1)


def check_features(model: MetaModel, blueprint: Blueprint) -> np.ndarray:
    body, weights = model.network.body, model.gaussian.named(model.gaussian.prior_mean.detach())
    with torch.no_grad():
        return body.shared(weights, body.encode(probe_rows(blueprint))).numpy()
