"""What saving and loading must agree on."""

from typing import Any

import numpy as np
import torch

from .. import baselines
from ..adaptation.model import MetaModel
from ..data.fingerprints import mix
from ..estimators.meta_adapt import MetaAdaptClassifier, MetaAdaptRegressor
from ..estimators.pacbus import PACBUSMetaClassifier, PACBUSMetaRegressor
from ..fitting.building import Blueprint
from ..learners.head import UsersLearner
from ..networks.batch import Support

_OWN = (PACBUSMetaClassifier, PACBUSMetaRegressor, MetaAdaptClassifier, MetaAdaptRegressor)
ESTIMATORS: dict[str, Any] = {kind.__name__: kind for kind in _OWN} | {
    name: getattr(baselines, name) for name in baselines.__all__
}
ATTRIBUTES = ("classes_", "n_features_in_", "feature_names_in_", "adaptation_")


def probe_rows(blueprint: Blueprint) -> torch.Tensor:
    """Two made-up rows, the same in every release."""
    shape = (2, *blueprint.row_format.shape)
    numbers = (mix(np.arange(np.prod(shape))) >> np.uint64(56)).reshape(shape).astype(np.int64)
    return torch.from_numpy(numbers % 2 if blueprint.input_form.integers else numbers / 128 - 1)


def check_features(model: MetaModel, blueprint: Blueprint) -> np.ndarray:
    body = model.network.body
    weights = model.gaussian.named(model.gaussian.prior_mean.detach())
    with torch.no_grad():
        return body.shared(weights, body.encode(probe_rows(blueprint))).numpy()


def check_outputs(model: MetaModel) -> np.ndarray:
    """What a user's learner answers on a made-up task, the same in every release."""
    assert isinstance(model.learner, UsersLearner)
    network = model.network
    n_outputs = network.n_outputs or 2
    numbers = mix(np.arange(8 * network.width)) >> np.uint64(56)
    features = torch.from_numpy(numbers / 128 - 1).to(network.like).view(1, 8, -1)
    labels = np.arange(6)[None] % n_outputs
    targets = torch.from_numpy(labels[..., None] == np.arange(n_outputs)).to(network.like)
    ones = torch.ones_like(targets[..., :1])
    seeds = np.zeros(1, np.uint64)
    support = Support(
        features[:, :6], targets, None, seeds, labels, ones, ones / 6, ones.sum((1, 2))
    )
    weights = model.gaussian.named(model.gaussian.prior_mean.detach())
    with torch.no_grad():
        adapted = model.learner.adapt(network, weights, support, train=False)
        return model.learner.predict(network, adapted.weights, features[:, 6:]).values.numpy()


def is_same(found: np.ndarray, saved: np.ndarray) -> bool:
    tolerance = 1e-3 * np.abs(np.nan_to_num(saved)).max()
    return found.shape == saved.shape and np.allclose(found, saved, atol=tolerance, equal_nan=True)
