"""An ensemble's members in one batched pass.

Values have shape (members, tasks, rows, width), where the first may be 1 if all members share
them. A parameter has shape (1 or tasks, members, ...), as weights do.
"""

from torch import Tensor

from ...body import Weights

PREFIX = "learner."
# Scales are stored as logarithms divided by this, so that they learn faster than the weights.
SCALE_SPEED = 5.0


class Parameters:
    """The head's weights, with the members' axis first and in the precision of the rows."""

    def __init__(self, weights: Weights, like: Tensor) -> None:
        self._weights = weights
        self._like = like

    def __contains__(self, name: str) -> bool:
        return PREFIX + name in self._weights

    def __getitem__(self, name: str) -> Tensor:
        return self._weights[PREFIX + name].transpose(0, 1).to(self._like.dtype)

    def scale(self, name: str) -> Tensor:
        return (SCALE_SPEED * self[name]).exp()

    def linear(self, name: str, values: Tensor) -> Tensor:
        matrix = self[f"{name}.weight"]
        if (
            matrix.shape[1] == 1
        ):  # One product for each member is much faster than one for each task.
            result = (values.flatten(1, 2) @ matrix.squeeze(1)).unflatten(1, values.shape[1:3])
        else:
            result = values @ matrix
        return result + self[f"{name}.bias"] if f"{name}.bias" in self else result
