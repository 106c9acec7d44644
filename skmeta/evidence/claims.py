"""Finding what may be claimed of a list of tasks or rows, and what doubts there are about it."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..bounds.claim import Claim, NewTask, SupportSizes
from ..learners.model import MetaModel
from ..losses.base import Guess
from ..tasks.doubts import class_doubts, independence_doubts, level_doubts, reused_classes
from ..tasks.predictions import group_mean
from ..tasks.seen import SeenData
from ..tasks.summary import TaskSummary, repeated_share
from .designs import Design
from .evidence import CertifiedSamples, Doubts, guessing_at_random

_NOTABLE_SHARE = 0.01


def tasks_as_samples(
    summary: TaskSummary,
    positions: np.ndarray,
    design: Design,
    other_doubts: tuple[str, ...] = (),
    seen: SeenData | None = None,
) -> CertifiedSamples:
    """Describe the tasks at ``positions`` as the samples of a bound on a new task.

    ``seen`` is what the model's fit saw, if these tasks came later.
    """
    groups = np.unique(summary.groups[positions], return_inverse=True)[1]
    novelties = summary.novel(positions)
    doubts = independence_doubts(summary, positions)
    novelty: Any = next(iter(novelties))
    if len(novelties) > 1:
        novelty = "episodes" if "episodes" in novelties else None
        doubts.append(
            "The certified tasks were sampled in different ways. Certify each kind apart."
        )

    scope = NewTask(is_grouped=bool(groups.max() + 1 < len(groups)), novelty=novelty)
    doubts_of_classes = class_doubts(summary, positions, seen)
    if doubts_of_classes:
        scope = replace(scope, reused="classes")
    elif reused_classes(summary, positions, seen).labels:
        scope = replace(scope, reused="class numbers")

    n_queries = summary.n_query[positions]
    claim = Claim(
        scope,
        support=_support_sizes(summary, positions),
        n_queries=(int(n_queries.min()), int(n_queries.max())),
    )
    error_at_random = 1 - 1 / np.maximum(2, summary.n_labels[positions])
    return CertifiedSamples(
        claim=claim,
        # Blocks of rows are dealt until a class runs out, so a stopping rule set their number.
        design=replace(design, stopped="rows" in novelties),
        groups=groups,
        doubts=Doubts(
            (*doubts, *doubts_of_classes, *other_doubts), level_doubts(summary, positions)
        ),
        guess=guessing_at_random(group_mean(error_at_random, groups)),
    )


def _support_sizes(summary: TaskSummary, positions: np.ndarray) -> SupportSizes:
    sizes = summary.n_support[positions]
    support = SupportSizes(int(sizes.min()), int(sizes.max()), int(np.median(sizes)))
    if summary.have_one_support(positions):
        return replace(support, choice="the same rows")
    if summary.is_shuffled[positions].all() and sizes.any():
        return replace(support, choice="at random")
    return support


def rows_as_samples(
    claim: Claim, design: Design, n_rows: int, n_classes: int, doubts: Doubts
) -> CertifiedSamples:
    """Describe rows as the samples of a bound, each an independent one."""
    return CertifiedSamples(
        claim=claim,
        design=replace(design, per_row=True),
        groups=np.arange(n_rows),
        doubts=doubts,
        guess=guessing_among(n_classes),
    )


def guessing_among(n_classes: int) -> Guess:
    """Return the guess that picks one of so many classes at random."""
    return guessing_at_random(1 - 1 / max(2, n_classes))


def doubts_of_copied_rows(hashes: np.ndarray, are_distinctive: bool) -> tuple[str, ...]:
    """Return a warning if rows repeat that would hardly ever do so by chance."""
    _, places, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    share = repeated_share(places, counts[places] > 1)
    if not are_distinctive or share <= _NOTABLE_SHARE:
        return ()
    return (
        f"{share:.0%} of the rows have copies, so they do not look independent. Remove "
        "the copies; do not oversample before fitting.",
    )


def frozen_part(model: MetaModel) -> str | None:
    """Name the part of a model that was trained elsewhere, if any, for a claim's proviso.

    Frozen weights must have been, or there would be no point in keeping them.
    """
    body = model.network.body
    has_frozen_weights = len(list(body.parameters())) > len(body.names)
    return "the frozen network" if has_frozen_weights else None
