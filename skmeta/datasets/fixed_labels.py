"""Tasks that can be solved by memorising classes (Yin et al. 2020)."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from ..bounds.base import check_count
from ..data.containers import count_rows
from ..data.labels import read_labels
from ..tasks.sampling import sample_tasks
from ..tasks.splitting import as_seed
from ..tasks.task import Episode, Task
from .permuted import separate_stream


def make_fixed_label_tasks(
    X: Any,
    y: Any,
    n_tasks: int,
    *,
    n_ways: int = 20,
    n_shots: int = 1,
    n_queries: int = 15,
    holdout: float = 0.5,
    random_state: Any = None,
) -> list[Task]:
    """Episodes in which a class always has the same label, and each label has one class.

    The classes are dealt evenly and at random to the labels 0 to ``n_ways - 1``. A network can then
    ignore the support and memorise them, which fails on new classes.

    Episodes are independent only given this pool and this deal. So they are marked as with
    ``novel="episodes"``, and a certificate says that it is about this pool alone. For one about new
    classes, pass `skmeta.sample_tasks` of other classes, with ``holdout=1``, to `skmeta.certify`.

    Parameters
    ----------
    X, y
        The pool's rows and their classes.
    n_tasks, n_ways, n_shots, n_queries, random_state
        As in `skmeta.sample_tasks`.
    holdout : float in [0, 1]
        The share of episodes that may enter a bound. All episodes draw on all classes.

    Returns
    -------
    list of Task
        They refer to the pool and copy nothing.
    """
    check_count(1, n_ways=n_ways, n_shots=n_shots, n_queries=n_queries)
    seed = as_seed(random_state)
    y = read_labels(y, count_rows(X))
    labels = _deal_labels(y, n_ways, n_shots + n_queries, separate_stream(seed))
    sizes = {"n_ways": n_ways, "n_shots": n_shots, "n_queries": n_queries}
    # An episode takes one of the classes that `groups` ties together: here, one for each label.
    tasks = sample_tasks(
        X, y, n_tasks, **sizes, novel="episodes", holdout=holdout, groups=labels, random_state=seed
    )
    episodes = cast(list[Episode], tasks)
    pool = replace(episodes[0].deck.pool, y=labels)
    decks = {deck: replace(deck, pool=pool) for deck in {episode.deck for episode in episodes}}
    return [Episode.cut(decks[episode.deck], episode.number) for episode in episodes]


def _deal_labels(y: np.ndarray, n_ways: int, needed: int, rng: np.random.Generator) -> np.ndarray:
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    usable = np.flatnonzero(counts >= needed)  # `sample_tasks` skips the others, with a warning.
    if len(usable) < n_ways:
        raise ValueError(
            f"The pool has {len(usable)} classes of at least {needed} rows, but n_ways={n_ways} "
            f"needs {n_ways}. Lower n_ways, n_shots or n_queries."
        )
    labels = np.zeros(len(counts), np.int64)
    labels[rng.permutation(usable)] = np.arange(len(usable)) % n_ways
    return labels[codes]
