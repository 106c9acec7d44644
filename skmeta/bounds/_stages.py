"""Progressive validation (Blum, Kalai and Langford 1999): most groups both train and certify.

Shuffle the groups and cut them. Each stage is trained on all groups before its cut, and scored on
those up to the next. Give a new task to each stage in proportion to the groups that scored it. A
betting bound on all the losses then covers that mixture, since each loss is fair given the earlier
groups. It covers no single stage, and the Dirichlet bound does not hold.
"""

import numpy as np

from ._checks import check_count


def stage_cuts(n_groups: int, n_stages: int) -> np.ndarray:
    """``n_stages + 1`` rising counts, evenly spaced from a third of the groups to all of them."""
    check_count(1, n_groups=n_groups, n_stages=n_stages)
    cuts = np.round(n_groups * (n_stages + 2 * np.arange(n_stages + 1)) / (3 * n_stages))
    if not np.all(np.diff(cuts, prepend=0) > 0):
        raise ValueError(
            f"{n_groups} groups are too few for {n_stages} stages: the first stage trains on a "
            "third of them, and each stage needs a further group to score it. Use fewer stages."
        )
    return cuts.astype(np.int64)
