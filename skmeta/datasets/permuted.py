"""The permuted-label and shuffled-pixel problems, usually posed on MNIST."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse import issparse

from ..data.containers import to_numpy
from ..data.row_format import RowFormat
from ..tasks.sampling import sample_tasks
from ..tasks.splitting import as_seed
from ..tasks.task import Task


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
    """Episodes whose classes are numbered 0 to ``n_ways - 1`` in a new random order each time.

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
    rng = separate_stream(seed)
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
    """Episodes that each shuffle some pixel positions, alike in their support and queries.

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
    rng = separate_stream(seed)
    return [
        _shuffle(episode, pixels, rng.choice(len(pixels), n_pixels, replace=False))
        for episode in episodes
    ]


def separate_stream(seed: int) -> np.random.Generator:
    """Random numbers that are independent of those that `sample_tasks` takes from this seed."""
    return np.random.default_rng(seed).spawn(1)[0]


def _relabel(episode: Task, new_labels: np.ndarray) -> Task:
    classes, support = np.unique(episode.y_support, return_inverse=True)
    query = classes.searchsorted(episode.y_query)
    return replace(episode, y_support=new_labels[support], y_query=new_labels[query])


def _entries_by_pixel(X: np.ndarray) -> np.ndarray:
    """Where each pixel's channels lie in a flattened image. Shape (n_pixels, n_channels)."""
    row_format = RowFormat.of(X)
    entries = np.arange(np.prod(row_format.shape))
    n_channels = row_format.shape[0] if len(row_format.shape) == 3 else 1
    if row_format.channels_last:
        return entries.reshape(-1, n_channels)
    return entries.reshape(n_channels, -1).T


def _shuffle(episode: Task, pixels: np.ndarray, chosen: np.ndarray) -> Task:
    sources = np.arange(pixels.size)
    sources[pixels[np.sort(chosen)]] = pixels[chosen]  # `chosen` comes in a uniform random order.

    def moved(images: np.ndarray) -> np.ndarray:
        return images.reshape(len(images), -1).take(sources, axis=1).reshape(images.shape)

    return replace(episode, X_support=moved(episode.X_support), X_query=moved(episode.X_query))
