"""The papers' ways to make episodes from a labelled pool, and to enlarge that pool."""

from dataclasses import replace
from numbers import Integral
from typing import Any, cast

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import Bunch

from ..bounds.base import check_count
from ..data.containers import count_rows, to_numpy
from ..data.labels import read_labels
from ..data.row_format import RowFormat
from ..tasks.sampling import sample_tasks
from ..tasks.splitting import as_seed
from ..tasks.task import Episode, Task


def make_permuted_label_tasks(
    X: Any,
    y: Any,
    n_tasks: int,
    *,
    n_ways: int = 5,
    n_shots: int = 5,
    n_queries: int = 15,
    novel: str = "rows",
    holdout: float = 0.5,
    random_state: Any = None,
) -> list[Task]:
    """Make episodes whose classes are numbered 0 to ``n_ways - 1`` in a new random order each.

    Parameters
    ----------
    X, y
        Any labelled pool.
    n_tasks, n_ways, n_shots, n_queries, novel, holdout, random_state
        As in `skmeta.sample_tasks`, whose blocks and marks the tasks keep.

    Returns
    -------
    list of Task
        Each has a copy of its rows.
    """
    sizes = {"n_ways": n_ways, "n_shots": n_shots, "n_queries": n_queries}
    seed = as_seed(random_state)
    episodes = sample_tasks(X, y, n_tasks, **sizes, novel=novel, holdout=holdout, random_state=seed)
    rng = _separate_stream(seed)
    return [_relabel(episode, rng.permutation(n_ways)) for episode in episodes]


def make_shuffled_pixel_tasks(
    X: Any,
    y: Any,
    n_tasks: int,
    *,
    n_pixels: int = 100,
    n_ways: int = 5,
    n_shots: int = 5,
    n_queries: int = 15,
    novel: str = "rows",
    holdout: float = 0.5,
    random_state: Any = None,
) -> list[Task]:
    """Make episodes that each shuffle some pixel positions, alike in their support and queries.

    Parameters
    ----------
    X, y
        Images, flat or not, and their labels, which the tasks keep. A pixel's channels move
        together.
    n_pixels : int
        How many positions a task picks and permutes. A few may stay in place by chance.
    n_tasks, n_ways, n_shots, n_queries, novel, holdout, random_state
        As in `skmeta.sample_tasks`, whose blocks and marks the tasks keep.

    Returns
    -------
    list of Task
        Each has a copy of its rows.
    """
    if issparse(X):
        raise ValueError("X is sparse, but pixels are shuffled in dense images. Pass X.toarray().")
    X = to_numpy(X)
    pixels = _entries_by_pixel(X)
    if not isinstance(n_pixels, Integral) or not 0 <= n_pixels <= len(pixels):
        raise ValueError(
            f"n_pixels must be an integer from 0 to {len(pixels)}, the number of pixels in an "
            f"image; got {n_pixels!r}."
        )
    sizes = {"n_ways": n_ways, "n_shots": n_shots, "n_queries": n_queries}
    seed = as_seed(random_state)
    episodes = sample_tasks(X, y, n_tasks, **sizes, novel=novel, holdout=holdout, random_state=seed)
    rng = _separate_stream(seed)
    return [
        _shuffle_pixels(episode, pixels, rng.choice(len(pixels), n_pixels, replace=False))
        for episode in episodes
    ]


def _separate_stream(seed: int) -> np.random.Generator:
    """Return a generator that is independent of the one that `sample_tasks` makes of this seed."""
    return np.random.default_rng(seed).spawn(1)[0]


def _relabel(episode: Task, new_labels: np.ndarray) -> Task:
    classes, support = np.unique(episode.y_support, return_inverse=True)
    query = classes.searchsorted(episode.y_query)
    return replace(episode, y_support=new_labels[support], y_query=new_labels[query])


def _entries_by_pixel(X: np.ndarray) -> np.ndarray:
    """Return where each pixel's channels lie in a flattened image, as (n_pixels, n_channels)."""
    row_format = RowFormat.of(X)
    entries = np.arange(np.prod(row_format.shape))
    n_channels = row_format.shape[0] if len(row_format.shape) == 3 else 1
    if row_format.channels_last:
        return entries.reshape(-1, n_channels)
    return entries.reshape(n_channels, -1).T


def _shuffle_pixels(episode: Task, pixels: np.ndarray, chosen: np.ndarray) -> Task:
    sources = np.arange(pixels.size)
    sources[pixels[np.sort(chosen)]] = pixels[chosen]  # `chosen` comes in a uniform random order.

    def moved(images: np.ndarray) -> np.ndarray:
        return images.reshape(len(images), -1).take(sources, axis=1).reshape(images.shape)

    return replace(episode, X_support=moved(episode.X_support), X_query=moved(episode.X_query))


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
    """Make episodes in which a class always has the same label, and each label has one class.

    The classes are dealt evenly and at random to the labels 0 to ``n_ways - 1``. A network can then
    ignore the support and memorise them, which fails on new classes (Yin et al. 2020).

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
    labels = _deal_labels(y, n_ways, n_shots + n_queries, _separate_stream(seed))
    sizes = {"n_ways": n_ways, "n_shots": n_shots, "n_queries": n_queries}
    # An episode takes one of the classes that `groups` ties together: here, one for each label.
    tasks = sample_tasks(
        X, y, n_tasks, **sizes, novel="episodes", holdout=holdout, groups=labels, random_state=seed
    )
    episodes = cast(list[Episode], tasks)
    # The same episodes are cut again, from a pool that has the dealt labels in place of classes.
    pool = replace(episodes[0].deck.pool, y=labels)
    decks = {deck: replace(deck, pool=pool) for deck in {episode.deck for episode in episodes}}
    return [Episode.cut(decks[episode.deck], episode.number) for episode in episodes]


def _deal_labels(y: np.ndarray, n_ways: int, needed: int, rng: np.random.Generator) -> np.ndarray:
    """Deal the classes evenly to the labels, and return each row's label."""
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
    has_channels_first = X.ndim == 4 and not RowFormat.of(X).channels_last
    height_axis, width_axis = (2, 3) if has_channels_first else (1, 2)
    if X.ndim not in (3, 4) or X.shape[height_axis] != X.shape[width_axis]:
        raise ValueError(
            f"X has shape {X.shape}, but only square images can be turned. Reshape or resize them, "
            "for example to (n, 28, 28)."
        )
    y = read_labels(y, len(X))
    ranks = np.unique(y, return_inverse=True)[1]
    return Bunch(
        images=np.concatenate(
            [np.rot90(X, turns, (height_axis, width_axis)) for turns in range(4)]
        ),
        target=np.concatenate([4 * ranks + turns for turns in range(4)]),
        groups=np.tile(y, 4),
    )
