"""The bound that scores support rows too, and pays for that with the learner's stability."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..bounds.claim import ClaimedLoss
from ..bounds.stability import cross_entropy_range, stability_term
from ..evidence.evidence import Evidence, Refusal, guessing_at_random
from ..evidence.of_losses import DefaultLoss
from ..learners.predictor import Predictor
from ..learners.projected import ProjectedLearner
from ..networks.batch import PADDING, UNKNOWN, Stage
from ..tasks.packed import PackedTasks
from ..tasks.packing import Purpose
from .scheme import NOTHING_KEPT, Scheme, Trained


class StabilityScheme(Scheme):
    """Bounds a scaled cross-entropy from all of a task's rows, so tasks need no queries."""

    purpose: ClassVar[Purpose] = "support"

    def evidence(self, trained: Trained, default_loss: DefaultLoss) -> tuple[Evidence, Refusal]:
        data = trained.data
        learner = trained.runner.predictor.model.learner
        assert isinstance(learner, ProjectedLearner)
        passes = [np.hstack(runner.run(_scaled_losses)) for runner in trained.passes()]
        on_all_rows, on_queries = np.stack(passes, axis=1)

        # m beta does not depend on m, so the term is greatest for the smallest task.
        smallest = data.smallest_task()
        stability = stability_term(learner.beta(smallest), smallest, 0)
        doubts = _doubts_of_queries((on_queries - on_all_rows).mean(0), stability)
        # Tasks smaller than any of the prior's may occur, seen or not: they count as lost.
        on_all_rows[:, data.summary.sizes[data.bound] < smallest] = 1.0

        scaling = learner.n_classes, learner.logit_norm
        samples = trained.bound_samples(*doubts).with_claim(
            loss=ClaimedLoss("scaled cross-entropy", scaling=scaling),
            conditions=("rows are alike",),
        )
        low, high = cross_entropy_range(*scaling)
        guess = guessing_at_random((math.log(learner.n_classes) - low) / (high - low))
        return samples.with_losses(on_all_rows, stability=stability, guess=guess), NOTHING_KEPT


def _scaled_losses(
    predictor: Predictor, packed: PackedTasks, stage: Stage, seeds: Any
) -> np.ndarray:
    """Return each task's mean scaled cross-entropy on all its rows, and on its queries (or NaN)."""
    learner = predictor.model.learner
    assert isinstance(learner, ProjectedLearner)
    of_support, of_queries = np.zeros((2, len(packed)))

    def total(logits: Tensor, labels: np.ndarray) -> np.ndarray:
        targets = torch.from_numpy(labels[..., None] == np.arange(logits.shape[2]))
        entropy = predictor.model.network.likelihood.losses(logits.cpu().double(), targets, dim=2)
        losses = learner.scaled_loss(entropy).nan_to_num(1).clamp(0, 1).numpy()
        return (np.where(labels == UNKNOWN, 1.0, losses) * (labels != PADDING)).sum(1)

    with predictor.answering(packed.rows, len(packed.index)):
        for part in predictor.adapted_batches(packed, stage, seeds):
            batch = part.batch
            logits = predictor.support_outputs(part).values
            of_support[batch.tasks] = total(logits, batch.support.labels)
            for columns, outputs in predictor.query_outputs(part):
                of_queries[batch.tasks] += total(outputs.values, batch.query.labels[:, columns])
    on_all_rows = np.minimum((of_support + of_queries) / packed.sizes, 1.0)
    return np.stack([on_all_rows, of_queries / np.where(packed.n_query, packed.n_query, np.nan)])


def _doubts_of_queries(excess: np.ndarray, term: float) -> tuple[str, ...]:
    """Warn if queries do worse than all rows by more than ``term``, which alike rows would not."""
    excess = excess[~np.isnan(excess)]
    if len(excess) < 5 or excess.mean() <= term + 3.5 * excess.std(ddof=1) / math.sqrt(len(excess)):
        return ()
    return (
        "The queries do worse than stability allows, so they do not look drawn like the support "
        "rows, and the certificate does not hold for them. Use bound='query'.",
    )
