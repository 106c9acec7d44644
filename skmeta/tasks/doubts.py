"""Signs that certified tasks are not independent, or not like future ones, worded as warnings.

Each function takes the summary of all tasks, and the positions of the ``tasks`` that are certified.
"""

import numpy as np

from .class_labels import ClassReuse
from .seen import SeenData
from .summary import FEWEST_TASKS_FOR_A_PATTERN, NOTABLE_SHARE, TaskSummary


def independence_doubts(summary: TaskSummary, tasks: np.ndarray) -> list[str]:
    """Return a warning for each sign that these tasks' groups or rows are not independent."""
    doubts = [
        _doubt_of_copied_tasks(summary),
        _doubt_of_missing_blocks(summary, tasks),
        _doubt_of_shared_rows(summary, tasks),
        _doubt_of_repeated_rows(summary, tasks),
        _doubt_of_equal_splits(summary, tasks),
    ]
    return [doubt for doubt in doubts if doubt is not None]


def _doubt_of_copied_tasks(summary: TaskSummary) -> str | None:
    if summary.n_copies == 0:
        return None
    return (
        f"{summary.n_copies} tasks are copies of others, and were put in their groups, so the "
        "certificate is about distinct tasks. Remove the copies. If they are independent "
        "and equal by chance, give every task a group of its own."
    )


def _doubt_of_missing_blocks(summary: TaskSummary, tasks: np.ndarray) -> str | None:
    """Doubt a run of row blocks of which only some are certified."""
    if summary.novel(tasks) != {"rows"}:
        return None
    n_certified = len(np.unique(summary.groups[tasks]))
    n_dealt = max((block.n_blocks for block in summary.blocks if block.novel == "rows"), default=0)
    if n_certified >= n_dealt:
        return None
    return (
        f"Only {n_certified} of {n_dealt} blocks of rows are certified. They were "
        "dealt until a class ran out, and the proof covers the whole run. Pass all the "
        "tasks of one call of sample_tasks, and set the prior's share with its holdout."
    )


def _doubt_of_shared_rows(summary: TaskSummary, tasks: np.ndarray) -> str | None:
    """Doubt groups that have rows in common, unless chance or the design explains it."""
    if not summary.distinctive or "episodes" in summary.novel(tasks):
        return None
    in_bound = np.bincount(summary.groups[tasks], minlength=len(summary.certifiable)) > 0
    share = summary.sketch.shared_share(summary.merged, in_bound)
    if share <= NOTABLE_SHARE:
        return None
    return (
        f"{share:.0%} of the certified rows also occur in another group. If the tasks "
        "were cut from one pool, the certificate is about this pool only, not about "
        "new rows or classes. Cut them with skmeta.sample_tasks, or set Task.group."
    )


def _doubt_of_repeated_rows(summary: TaskSummary, tasks: np.ndarray) -> str | None:
    """Doubt queries that repeat a row of their own support, unless chance explains it."""
    repeats = summary.repeats
    share = np.mean(repeats.known_queries[tasks] / np.maximum(summary.n_query[tasks], 1))
    is_fanned_out = (
        len(tasks) >= FEWEST_TASKS_FOR_A_PATTERN and repeats.is_fanned_out[tasks].mean() > 0.5
    )
    is_beyond_chance = summary.distinctive or summary.distinctive_targets or is_fanned_out
    if share <= 2 * NOTABLE_SHARE or not is_beyond_chance:
        return None
    return (
        f"{share:.0%} of the scored rows are copies of a labelled row of their own task, so "
        "the certificate is too low for rows that are new. Drop duplicate rows; oversampling "
        "or a join may have made them."
    )


def _doubt_of_equal_splits(summary: TaskSummary, tasks: np.ndarray) -> str | None:
    """Doubt (X, y) pairs of which many were given the very same support."""
    pairs = tasks[summary.is_pair[tasks] & (summary.n_query[tasks] > 0)]
    if len(pairs) < FEWEST_TASKS_FOR_A_PATTERN or not summary.have_varied_rows(pairs):
        return None
    counts = np.unique(summary.support_hashes[pairs], return_counts=True)[1]
    chance_that_two_agree = (counts * (counts - 1)).sum() / (len(pairs) * (len(pairs) - 1))
    if chance_that_two_agree <= 0.15:
        return None
    return (
        f"{counts.max()} of {len(pairs)} (X, y) pairs have the same features, and were split "
        "alike, so the certificate is about that choice of labelled rows only. Cut them with "
        "skmeta.tasks_from_groups(..., support_size=...), which splits each at random."
    )


def reused_classes(summary: TaskSummary, tasks: np.ndarray, seen: SeenData | None) -> ClassReuse:
    """Return the classes that these tasks call unseen, though other groups or a fit have them.

    ``seen`` is what the model's fit saw. Of the two comparisons, the graver result is returned.
    """
    groups_before_merging = np.flatnonzero(np.isin(summary.merged, summary.groups[tasks]))
    names = summary.class_names
    reuses = [names.reuse_within(groups_before_merging)]
    if seen is not None and seen.class_names is not None and seen.class_means is not None:
        reuses.append(names.reuse_of(groups_before_merging, seen.class_names, seen.class_means))
    return max(reuses, key=lambda reuse: (reuse.is_borne_out, len(reuse.labels)))


def class_doubts(summary: TaskSummary, tasks: np.ndarray, seen: SeenData | None) -> list[str]:
    """Return a warning if classes that these tasks call unseen were clearly seen elsewhere."""
    reuse = reused_classes(summary, tasks, seen)
    if not reuse.is_borne_out:
        return []
    return [
        f"{len(reuse.labels)} of the certified classes, such as {reuse.labels[:3]}, also occur "
        "in other tasks or in those of fit, so the certificate says nothing of unseen classes. "
        "Split the pool by class, not by row. If other classes only share these labels, give "
        "each class a label of its own."
    ]


def level_doubts(summary: TaskSummary, tasks: np.ndarray) -> tuple[str, ...]:
    """Return a warning if the share of tasks above a loss level may differ in the user's tasks."""
    has_all_queries = all(block.queries_left_out == 0 for block in summary.blocks)
    if "rows" not in summary.novel(tasks) or has_all_queries:
        return ()
    return (
        "Blocks of rows are scored on one query of each class. With the n_queries that you "
        "asked for, many more tasks may be above the level. Use the expected error, which "
        "does not depend on their number.",
    )
