"""The bound that scores support rows too, and pays for that with the learner's stability."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ..adaptation.predictor import Predictor
from ..bounds import stability_term
from ..bounds.evidence import Evidence
from ..evidence.claims import task_evidence
from ..evidence.measuring import DefaultLoss
from ..learners.projected import ProjectedLearner
from ..networks.batch import PADDING, UNKNOWN, Stage
from ..networks.runtime import autograd_enabled
from ..tasks.packed import PackedTasks
from ..tasks.packing import Purpose
from .scheme import Scheme, Trained, doubts_about_draws, seeds_of_passes


class StabilityScheme(Scheme):
    purpose: ClassVar[Purpose] = "support"

    def evidence(self, trained: Trained, default_loss: DefaultLoss) -> Evidence:
        data = trained.data
        learner = trained.runner.predictor.model.learner
        assert isinstance(learner, ProjectedLearner)
        passes = [
            np.hstack(trained.runner.run(_scaled_losses, data.bound, seeds))
            for seeds in seeds_of_passes(trained)
        ]
        on_all_rows, on_queries = np.stack(passes, axis=1)
        # m beta does not depend on m, so the term is greatest for the smallest task.
        smallest = data.smallest_task()
        term = stability_term(learner.beta(smallest), smallest, 0)
        doubts = doubts_about_draws(trained) + _drift((on_queries - on_all_rows).mean(0), term)
        # Tasks smaller than any of the prior's may occur, seen or not: they count as lost.
        on_all_rows[:, data.summary.sizes[data.bound] < smallest] = 1.0
        return task_evidence(
            trained.kind,
            data.summary,
            data.bound,
            losses=on_all_rows,
            assumptions=("Within a task, all rows are drawn independently and alike.",),
            warnings=doubts,
            divergence=trained.divergence,
            stability=term,
            loss_scale=(learner.n_classes, learner.logit_norm),
        )


def _scaled_losses(
    predictor: Predictor, packed: PackedTasks, stage: Stage, seeds: Any
) -> np.ndarray:
    """(2, tasks): the mean scaled cross-entropy on all rows, and on the queries (or NaN)."""
    learner = predictor.model.learner
    assert isinstance(learner, ProjectedLearner)
    of_support, of_queries = np.zeros((2, len(packed)))

    def total(logits: Tensor, labels: np.ndarray) -> np.ndarray:
        targets = torch.from_numpy(labels[..., None] == np.arange(logits.shape[2]))
        entropy = predictor.model.network.likelihood.losses(logits.cpu().double(), targets, dim=2)
        losses = learner.scaled_loss(entropy).nan_to_num(1).clamp(0, 1).numpy()
        return (np.where(labels == UNKNOWN, 1.0, losses) * (labels != PADDING)).sum(1)

    with autograd_enabled(), torch.no_grad():
        for part in predictor.adapted_batches(packed, stage, seeds):
            batch = part.batch
            logits = predictor.support_outputs(part).values
            of_support[batch.tasks] = total(logits, batch.support.labels)
            for columns, outputs in predictor.query_outputs(part):
                of_queries[batch.tasks] += total(outputs.values, batch.query.labels[:, columns])
    on_all_rows = np.minimum((of_support + of_queries) / packed.sizes, 1.0)
    return np.stack([on_all_rows, of_queries / np.where(packed.n_query, packed.n_query, np.nan)])


def _drift(excess: np.ndarray, term: float) -> tuple[str, ...]:
    """If a task's rows are alike, its queries do no worse than all its rows, but for ``term``."""
    excess = excess[~np.isnan(excess)]
    if len(excess) < 5 or excess.mean() <= term + 3.5 * excess.std(ddof=1) / math.sqrt(len(excess)):
        return ()
    return (
        "The queries do worse than stability allows, so they do not look drawn like the support "
        "rows, and the certificate does not hold for them. Use bound='query'.",
    )
