"""An ensemble's members in one batched pass.

Values have shape (members, tasks, rows, width), where the first may be 1 if all members share
them. A parameter has shape (1 or tasks, members, ...), as weights do.
"""

import torch
from torch import Tensor

from ..networks.body import Weights

PREFIX = "learner."


class Parameters:
    """The head's weights, with the members' axis first and in the precision of the rows."""

    def __init__(self, weights: Weights, like: Tensor) -> None:
        self._weights = weights
        self._like = like

    def __contains__(self, name: str) -> bool:
        return PREFIX + name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[PREFIX + name].transpose(0, 1).to(self._like.dtype)

    def linear(self, name: str, values: Tensor) -> Tensor:
        matrix = self._weights[f"{PREFIX}{name}.weight"].to(values.dtype)
        bias = self._weights[f"{PREFIX}{name}.bias"].to(values.dtype)
        if len(matrix) > 1:
            return values @ matrix.transpose(0, 1) + bias.transpose(0, 1)
        # One product for each member is much faster than one for each task.
        rows = values.flatten(1, 2).expand(matrix.shape[1], -1, -1)
        result = torch.baddbmm(bias.squeeze(0), rows, matrix.squeeze(0))
        return result.unflatten(1, values.shape[1:3])
