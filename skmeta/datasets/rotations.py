"""Turned images as further classes."""

from typing import Any

import numpy as np
from sklearn.utils import Bunch

from ..data.containers import to_numpy
from ..data.labels import read_labels
from ..data.row_format import RowFormat


def add_rotated_classes(X: Any, y: Any) -> Bunch:
    """Make four classes of each class of square images, by quarter turns.

    Parameters
    ----------
    X, y
        Images, with channels first, last or absent, and their labels.

    Returns
    -------
    Bunch
        ``images``, all of X turned anticlockwise 0, 1, 2 and then 3 times; ``target``, which is
        ``4 * rank of the label + turns``; and ``groups``, the original labels. The turns of one
        class are not independent, so pass ``groups`` on to `skmeta.sample_tasks`.
    """
    X = to_numpy(X)
    rows, columns = (2, 3) if X.ndim == 4 and not RowFormat.of(X).channels_last else (1, 2)
    if X.ndim not in (3, 4) or X.shape[rows] != X.shape[columns]:
        raise ValueError(
            f"X has shape {X.shape}, but only square images can be turned. Reshape or resize them, "
            "for example to (n, 28, 28)."
        )
    y = read_labels(y, len(X))
    ranks = np.unique(y, return_inverse=True)[1]
    return Bunch(
        images=np.concatenate([np.rot90(X, turns, (rows, columns)) for turns in range(4)]),
        target=np.concatenate([4 * ranks + turns for turns in range(4)]),
        groups=np.tile(y, 4),
    )
