"""Making tasks from one labelled pool, or from a flat table of groups.

Rows are *tied* if the user's ``groups`` says that they depend on each other. A *family* is a list
of classes that are tied, each given by the positions of its rows. A *block* is a part of the pool
that shares nothing with any other, and so is one independent sample for a bound.
"""

from collections.abc import Iterator
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_matrix, issparse
from scipy.sparse.csgraph import connected_components

from .._warnings import warn
from ..data.containers import check_same_rows, count_rows, indexable, take_rows, to_numpy
from ..data.fingerprints import hash_rows, stable_digest
from ..data.ids import number_groups
from ..data.labels import read_labels, read_targets, warn_of_spellings
from .splitting import as_seed, check_support_size, support_count
from .task import Deck, Episode, Pool, PoolPart, TableTask, Task

MAX_TASKS = 10_000_000
Families = list[list[np.ndarray]]


class _Block(NamedTuple):
    families: Families  # What its episodes are dealt from.
    rows: np.ndarray  # All rows that it takes out of the pool, including those tied to its own.


def sample_tasks(
    X: Any,
    y: Any,
    n_tasks: int,
    *,
    n_ways: int | tuple[int, int] = 5,
    n_shots: int | tuple[int, int] = 1,
    n_queries: int = 15,
    novel: str = "classes",
    holdout: float = 0.5,
    groups: Any = None,
    random_state: Any = None,
) -> list[Task]:
    """Cut episodes from one labelled pool, so that a certificate counts them honestly.

    Episodes that share classes or rows are not independent. So a share of the pool is laid out in
    disjoint blocks, each a ``group`` and one sample of a bound. The rest is sampled freely and
    marked ``certifiable=False``. Episodes refer to the pool and copy nothing.

    Parameters
    ----------
    X, y
        The pool's rows and labels. Episodes keep these labels.
    n_tasks : int
        How many episodes to return; a share ``holdout`` of them comes from blocks.
    n_ways, n_shots : int or (int, int)
        Classes per episode, and support rows per class. With a pair, each episode draws its number
        uniformly from that range, ends included; a block then has room for the largest.
    n_queries : int
        Query rows per class. Blocks of rows take one, so that there are many of them.
    novel : {"classes", "rows", "episodes"}
        What will be new in future tasks. With "episodes" nothing is, there are no blocks, and the
        certificate is about this pool alone.
    holdout : float in [0, 1]
        The share for the bound. 0 gives plain test episodes, 1 a set for `certify`.
    groups : array-like, optional
        Ties dependent rows together, so that they never straddle blocks. With new classes, an
        episode takes at most one of the classes that are tied. With new rows, every group is
        equally likely to be drawn, and lends a block at most one row.
    random_state : int, RandomState, Generator or None

    Returns
    -------
    list of Task
        In random order.
    """
    least_ways, n_ways = _read_range("n_ways", n_ways)
    least_shots, n_shots = _read_range("n_shots", n_shots)
    _check_request(n_tasks, n_queries, novel, holdout)
    rng = np.random.default_rng(as_seed(random_state))
    X = indexable(X)
    check_same_rows(X, y=y, groups=groups)
    y = read_labels(y, _count_rows_or_refuse(X))
    warn_of_spellings(np.unique(y))
    ties = np.arange(len(y)) if groups is None else number_groups(groups, len(y))[1]
    weights = 1 / np.bincount(ties)[ties] if groups is not None and novel == "rows" else None
    pool = Pool(X, y, weights)
    pool_id = _pool_id(X)

    if novel == "rows":
        free, blocks = _lay_out_rows(y, ties, n_ways, n_shots, n_queries, holdout, rng)
    else:
        families = _tied_classes(y, ties, n_shots + n_queries)
        _check_enough_classes(len(families), n_ways, "The pool has")
        if novel == "classes":
            free, blocks = _lay_out_classes(families, n_ways, holdout, rng)
        else:  # Nothing is new, so held episodes use the whole pool too.
            free, blocks = families, [_Block(families, _rows_of(families))]
    n_held = min(n_tasks, int(np.ceil(holdout * n_tasks - 1e-9)))
    blocks = blocks[:n_held]

    def make_deck(families: Families, rows: np.ndarray, is_held: bool) -> Deck:
        queries = 1 if is_held and novel == "rows" else n_queries
        origin = PoolPart(
            pool_id,
            novel,
            np.sort(rows).astype(np.int64),
            n_blocks=len(blocks),
            task_size=least_ways * (least_shots + queries),
            queries_left_out=n_queries - queries,
        )
        return Deck(
            pool,
            families,
            n_ways=n_ways,
            n_shots=n_shots,
            n_queries=queries,
            seed=int(rng.integers(2**63)),
            origin=origin,
            group=origin if is_held and novel != "episodes" else None,
            certifiable=is_held,
            least_ways=least_ways,
            least_shots=least_shots,
        )

    held = [make_deck(block.families, block.rows, is_held=True) for block in blocks]
    episodes: list[Task] = [Episode.cut(held[i % len(held)], i) for i in range(n_held)]
    if n_held < n_tasks:
        _check_enough_classes(len(free), n_ways, f"Outside the blocks, holdout={holdout} leaves")
        free_deck = make_deck(free, _rows_of(free), is_held=False)
        episodes += [Episode.cut(free_deck, i) for i in range(n_tasks - n_held)]
    return [episodes[i] for i in rng.permutation(n_tasks)]


def _lay_out_classes(
    families: Families, n_ways: int, holdout: float, rng: np.random.Generator
) -> tuple[Families, list[_Block]]:
    """Return the families left for free sampling, and blocks of ``n_ways`` families each."""
    shuffled = [families[i] for i in rng.permutation(len(families))]
    n_held = round(holdout * len(families))
    if holdout > 0:
        _check_enough_classes(n_held, n_ways, f"For the blocks, holdout={holdout} leaves")
    n_held -= n_held % n_ways
    blocks = [shuffled[start : start + n_ways] for start in range(0, n_held, n_ways)]
    return shuffled[n_held:], [_Block(block, _rows_of(block)) for block in blocks]


def _lay_out_rows(
    y: np.ndarray,
    ties: np.ndarray,
    n_ways: int,
    n_shots: int,
    n_queries: int,
    holdout: float,
    rng: np.random.Generator,
) -> tuple[Families, list[_Block]]:
    """Return each class's rows left for free sampling, and blocks of one episode's rows each."""
    # One random row stands for each group, which makes the rows in blocks independent.
    order = rng.permutation(len(y))
    delegates = rng.permutation(order[np.unique(ties[order], return_index=True)[1]])
    classes, codes = np.unique(y, return_inverse=True)
    delegates_by_class = [delegates[i] for i in _rows_by_code(codes[delegates], len(classes))]
    held_by_class = [rows[: round(holdout * len(rows))] for rows in delegates_by_class]
    is_held = np.isin(ties, ties[np.concatenate(held_by_class)])
    free_by_class = [rows[~is_held[rows]] for rows in _rows_by_code(codes)]

    is_usable = np.ones(len(classes), dtype=bool)
    if holdout > 0:
        noun = " independent rows for the blocks"
        is_usable &= _mask_of_large_classes(classes, held_by_class, n_shots + 1, noun)
    if holdout < 1:
        noun = " rows outside the blocks" if holdout else " rows"
        is_usable &= _mask_of_large_classes(classes, free_by_class, n_shots + n_queries, noun)
    _check_enough_classes(int(is_usable.sum()), n_ways, "The pool has")
    usable = np.flatnonzero(is_usable)

    blocks = []
    if holdout > 0:
        rows_by_tie = _rows_by_code(ties)
        for families in _deal_blocks([held_by_class[i] for i in usable], n_ways, n_shots + 1, rng):
            tied_rows = np.concatenate([rows_by_tie[tie] for tie in ties[_rows_of(families)]])
            blocks.append(_Block(families, tied_rows))
    return [[free_by_class[i]] for i in usable], blocks


def _deal_blocks(
    rows_by_class: list[np.ndarray], n_ways: int, size: int, rng: np.random.Generator
) -> Iterator[Families]:
    """Yield blocks of uniformly drawn classes, until any class is too small for another.

    Going on without that class would favour the common ones. Stopping before the next draw, not
    on seeing it, makes the count a stopping time, which the bounds allow for.
    """
    n_left = np.array([len(pile) for pile in rows_by_class])
    while n_left.min() >= size:
        chosen = rng.choice(len(rows_by_class), n_ways, replace=False)
        n_left[chosen] -= size
        yield [[rows_by_class[i][n_left[i] : n_left[i] + size]] for i in chosen]


def _tied_classes(y: np.ndarray, ties: np.ndarray, needed: int) -> Families:
    """Return the classes that have ``needed`` rows, with those that share a group as one family."""
    classes, codes = np.unique(y, return_inverse=True)
    # The graph has a node for each class and each group, and an edge for each row.
    n_nodes = len(classes) + int(ties.max()) + 1
    links = coo_matrix((np.ones(len(y)), (codes, len(classes) + ties)), shape=(n_nodes, n_nodes))
    _, family_of_node = connected_components(links, directed=False)
    rows_by_class = _rows_by_code(codes)
    families: dict[int, list[np.ndarray]] = {}
    for i in np.flatnonzero(_mask_of_large_classes(classes, rows_by_class, needed, " rows")):
        families.setdefault(family_of_node[i], []).append(rows_by_class[i])
    return list(families.values())


def _mask_of_large_classes(
    classes: np.ndarray, rows_by_class: list[np.ndarray], needed: int, noun: str
) -> np.ndarray:
    """Return a mask of the classes that have ``needed`` rows, and warn of the others."""
    sizes = np.array([len(rows) for rows in rows_by_class])
    _warn_of_small("classes", classes.tolist(), sizes, np.full(len(sizes), needed), noun)
    return sizes >= needed


def _warn_of_small(kind: str, names: list, sizes: np.ndarray, needed: Any, noun: str) -> None:
    """Warn of the classes or groups that will be skipped. If that is all of them, refuse."""
    small = np.flatnonzero(sizes < needed)
    if len(small) == 0:
        return
    examples = "; ".join(f"{names[i]!r} has {sizes[i]}{noun}, needs {needed[i]}" for i in small[:5])
    if len(small) == len(sizes):
        raise ValueError(f"All {kind} are too small: {examples}. Ask for fewer rows per task.")
    warn(
        f"Skipped {len(small)} {kind} that are too small: {examples}. Scores and certificates say "
        f"nothing about such {kind}. To keep them, ask for fewer rows per task."
    )


def _check_enough_classes(n_usable: int, n_ways: int, where: str) -> None:
    if n_usable < n_ways:
        raise ValueError(
            f"{where} {n_usable} usable classes (those tied by `groups` count once), but "
            f"n_ways={n_ways} needs {n_ways}. Lower n_ways, change holdout, or add classes."
        )


def _read_range(name: str, given: Any) -> tuple[int, int]:
    """Return the least and the most of a count, or of a pair of counts."""
    ends = list(given) if isinstance(given, tuple | list) else [given, given]
    are_counts = len(ends) == 2 and all(isinstance(end, Integral) for end in ends)
    if not (are_counts and 1 <= ends[0] <= ends[1] <= MAX_TASKS):
        raise ValueError(
            f"{name} must be an integer from 1 to {MAX_TASKS:,}, or a pair (least, most) of them; "
            f"got {given!r}."
        )
    return int(ends[0]), int(ends[1])


def _check_request(n_tasks: int, n_queries: int, novel: str, holdout: float) -> None:
    for name, size in (("n_tasks", n_tasks), ("n_queries", n_queries)):
        if not isinstance(size, Integral) or not 1 <= size <= MAX_TASKS:
            raise ValueError(f"{name} must be an integer from 1 to {MAX_TASKS:,}; got {size!r}.")
    if novel not in ("classes", "rows", "episodes"):
        raise ValueError(f"novel must be 'classes', 'rows' or 'episodes'; got {novel!r}.")
    if not isinstance(holdout, Real) or not 0 <= holdout <= 1:
        raise ValueError(f"holdout must be a share between 0 and 1; got {holdout!r}.")


def _count_rows_or_refuse(X: Any) -> int:
    if count_rows(X) == 0:
        raise ValueError("X has no rows. Pass the labelled rows to cut tasks from.")
    return count_rows(X)


def _pool_id(X: Any) -> str:
    """Return a digest that is the same for equal rows, whatever their container or precision."""
    values = X if issparse(X) else to_numpy(X)
    if values.dtype.kind not in "biuf" or 0 in values.shape:
        return stable_digest(repr(values.tolist()))
    with np.errstate(over="ignore", invalid="ignore"):  # Bad values are reported at fit.
        return stable_digest(hash_rows(values))


def _rows_of(families: Families) -> np.ndarray:
    return np.concatenate([np.concatenate(family) for family in families])


def _rows_by_code(codes: np.ndarray, n_values: int = 0) -> list[np.ndarray]:
    """Return, for each code from 0 on, the positions at which it occurs."""
    ends = np.cumsum(np.bincount(codes, minlength=n_values))
    return np.split(np.argsort(codes, kind="stable"), ends[:-1])


def tasks_from_groups(
    X: Any,
    y: Any,
    groups: Any,
    *,
    support_size: int | float | None = None,
    shuffle: bool = True,
    exact_ids: bool = False,
    random_state: Any = None,
) -> list[Task]:
    """Make one task of each group in a flat table, in order of first appearance.

    Parameters
    ----------
    X, y, groups
        The rows, their labels or numeric targets, and whose they are. The id becomes the task's
        ``group``; several columns of ids give a tuple.
    support_size : int, float or None
        Rows, or a share of rows, in each support; the others are queries. Groups that have no row
        to spare are skipped with a warning. None leaves the split to the estimator.
    shuffle : bool
        False takes each group's first rows as its support, as for data in time order.
    exact_ids : bool
        Ids that differ only in letter case, inner spaces or leading zeros are an error, unless
        this says that they are different ids. A certificate still counts them as one sample.
    random_state : int, RandomState, Generator or None
    """
    check_support_size(support_size)
    if support_size is None and not shuffle:
        raise ValueError("shuffle=False takes the first rows as support, so give support_size.")
    rng = np.random.default_rng(as_seed(random_state))
    check_same_rows(X, y=y, groups=groups)
    X = indexable(X)
    y = read_targets(y, _count_rows_or_refuse(X))
    names, codes = number_groups(groups, len(y), bool(exact_ids))
    sizes = np.bincount(codes)
    support_counts = np.array([support_count(size, support_size) for size in sizes.tolist()])
    _warn_of_small("groups", names, sizes, support_counts + 1, " rows")
    has_queries = sizes > support_counts
    kept = np.flatnonzero(has_queries)

    # Lay the kept groups' rows end to end in one table, from which each task takes a run.
    order = np.argsort(codes, kind="stable")
    order = order[has_queries[codes[order]]]
    ends = np.cumsum(sizes[kept])
    starts = ends - sizes[kept]
    is_shuffled = shuffle and support_size is not None
    if is_shuffled:
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            rng.shuffle(order[start:end])
    table = take_rows(X, order)
    y = y[order]

    middles = ends if support_size is None else starts + support_counts[kept]
    spans = np.column_stack([starts, middles, ends]).tolist()
    tasks: list[Task] = []
    for i, (start, middle, end) in zip(kept, spans, strict=True):
        fields = {"y_support": y[start:middle], "group": names[i], "shuffled": is_shuffled}
        if middle < end:
            fields["y_query"] = y[middle:end]
        tasks.append(TableTask.cut(table, start, middle, end, fields))
    return tasks
