"""Cutting packed tasks anew, into supports of other sizes."""

from dataclasses import replace

import numpy as np

from .packed import PackedTasks


def longest_supports(packed: PackedTasks) -> np.ndarray:
    """A task with a split of its own can only give up support rows."""
    is_free = packed.shuffled | packed.in_order
    return np.where(is_free, packed.sizes - 1, packed.n_support)


def recut(
    packed: PackedTasks, n_support: np.ndarray, max_queries: int | None, rng: np.random.Generator
) -> PackedTasks:
    """The same tasks with supports of these sizes, up to `longest_supports`, and sampled queries.

    A support is a task's first rows if they are in order of time, and else a random choice.
    """
    task = np.repeat(np.arange(len(packed)), packed.sizes)
    place = np.arange(len(task)) - packed.starts[task]
    # Rows are shuffled within two parts: those that may be in the support, and the others.
    first_part = np.where(packed.in_order, n_support, packed.n_support)
    first_part[packed.shuffled] = 0
    order = np.argsort(2 * task + (place >= first_part[task]) + rng.random(len(task)))
    first_query = np.maximum(first_part, n_support)
    n_query = np.minimum(packed.sizes - first_query, max_queries or packed.sizes)
    as_query = place - first_query[task]
    entries = order[(place < n_support[task]) | ((as_query >= 0) & (as_query < n_query[task]))]
    return replace(
        packed,
        **packed.per_entry(entries),
        n_support=n_support,
        n_query=n_query,
        shuffled=np.zeros(len(packed), bool),
        in_order=np.zeros(len(packed), bool),
    )
