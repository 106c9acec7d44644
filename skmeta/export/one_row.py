"""All that an adapted classifier does to one row, as a module that torch can export."""

import numpy as np
import torch
from torch import Tensor, nn

from ..evidence.evidence import required
from ..one_task.adapted import AdaptedModel
from ..tasks.targets import Classes


class OneRow(nn.Module):
    """From a row, laid out as those of `fit` were, to its probabilities and its score.

    It calls the learner's own `predict`, so a user's learner or module needs nothing more.
    """

    def __init__(self, model: AdaptedModel) -> None:
        super().__init__()
        fitted, adaptation = model.source.fitted, model.whole_adaptation
        target = fitted.blueprint.target
        assert isinstance(target, Classes) and adaptation.outputs is not None
        self.row_format = fitted.blueprint.row_format
        self.network = fitted.predictor.model.network
        self.learner = fitted.predictor.model.learner
        weights = fitted.predictor.all_weights(adaptation.weights)
        self.weights = {name: value.detach().clone() for name, value in weights.items()}
        familiarity = required(adaptation.familiarity)
        assert familiarity is not None
        self.familiarity = familiarity
        self.heads = adaptation.heads
        offsets = self.row_format.offsets
        self.offsets = None if offsets is None else torch.tensor(offsets, dtype=torch.float64)
        self.class_weights = None if target.weights is None else torch.tensor(target.weights)
        self.spread = torch.from_numpy(adaptation.outputs[:, None] == adaptation.classes).double()

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.row_format.shape
        return (*shape[1:], shape[0]) if self.row_format.channels_last else shape

    @property
    def dtype(self) -> np.dtype:
        if self.network.body.form.integers:
            return np.dtype(np.int64)
        return np.dtype(self.row_format.dtype if self.offsets is None else np.float64)

    def forward(self, row: Tensor) -> tuple[Tensor, Tensor]:
        rows = row.unsqueeze(0)
        if self.row_format.channels_last:
            rows = rows.permute(0, 3, 1, 2)
        if self.offsets is not None:
            rows = rows - self.offsets
        network = self.network
        encoded = network.body.encode(rows)
        features = network.body.shared(self.weights, encoded)
        score = self.familiarity.of_features(features.double())[0]
        if self.heads is not None:
            return self.heads.logits(features.double()).sigmoid()[0], score
        inputs = encoded if network.body_adapts or self.learner.reads_rows else features
        logits = self.learner.predict(network, self.weights, inputs.unsqueeze(0)).values[0].double()
        if self.class_weights is not None:
            logits = logits + self.class_weights.log()
        return (logits.softmax(1) @ self.spread)[0], score
