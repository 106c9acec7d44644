"""The finished predictor. Predictions and the losses in every bound come from one code path."""

import warnings
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..tasks.hashing import hash_rows
from ..tasks.packing import PackedTasks
from .batch import PADDING, UNKNOWN, VALUES_PER_BATCH, Batch, Stage, Support, cut_batches
from .body import Weights
from .learners.base import Adapted
from .learners.projected import ProjectedLearner
from .model import MetaModel
from .network import HEAD
from .runtime import derive_seed, normal, own_autograd, resolve_device

_ROWS_PER_PASS = 2**13


@dataclass(eq=False)
class Predictor:
    """A model on the CPU, and its weights: one fixed set, or a draw for each task."""

    model: MetaModel
    fixed: Tensor | None
    seed: int
    _copies: dict[torch.device, "Predictor"] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": {}}  # So that a pickle opens without a GPU.

    def on(self, device: Any) -> "Predictor":
        device = resolve_device(device)
        if device.type == "cuda" and not torch.cuda.is_available():
            warnings.warn("No GPU is available, so predictions run on the CPU.", stacklevel=2)
            return self
        if device == self.model.network.like.device:
            return self
        if device not in self._copies:
            with own_autograd():
                fixed = None if self.fixed is None else self.fixed.to(device)
                self._copies[device] = Predictor(deepcopy(self.model).to(device), fixed, self.seed)
        return self._copies[device]

    def probabilities(
        self, packed: PackedTasks, stage: Stage, seeds: Any = None
    ) -> list[np.ndarray]:
        """For each task, (queries, classes)."""
        results = [np.empty(size) for size in zip(packed.n_query, packed.n_classes, strict=True)]
        with own_autograd(), torch.no_grad():
            for batch, weights, support, adapted in self._adapt(packed, stage, seeds):
                for columns, logits in self._query_logits(batch, weights, support, adapted):
                    for task, values in zip(batch.tasks, _softmax(logits), strict=True):
                        target = results[task][columns]
                        target[:] = values[: len(target), : target.shape[1]]
        return results

    def errors(self, packed: PackedTasks, stage: Stage, seeds: Any = None) -> np.ndarray:
        """Each task's error rate on its queries. ``seeds`` replace those of a draw per task."""
        wrong = np.zeros(len(packed))
        with own_autograd(), torch.no_grad():
            for batch, weights, support, adapted in self._adapt(packed, stage, seeds):
                for columns, logits in self._query_logits(batch, weights, support, adapted):
                    wrong[batch.tasks] += _count_wrong(logits, batch.query_labels[:, columns])
        return wrong / packed.n_query

    def scaled_losses(self, packed: PackedTasks, stage: Stage, seeds: Any = None) -> np.ndarray:
        """(tasks, 2): the mean scaled cross-entropy on all rows, and on the queries (or NaN)."""
        learner, totals = self.model.learner, np.zeros((2, len(packed)))
        assert isinstance(learner, ProjectedLearner)

        def total(logits: Tensor, labels: np.ndarray) -> np.ndarray:
            picked = torch.from_numpy(np.maximum(labels, 0)).unsqueeze(2)
            entropy = -logits.cpu().double().log_softmax(2).gather(2, picked).squeeze(2)
            losses = learner.scaled_loss(entropy).clamp(0, 1).numpy()
            return (np.where(labels == UNKNOWN, 1.0, losses) * (labels != PADDING)).sum(1)

        with own_autograd(), torch.no_grad():
            for batch, weights, support, adapted in self._adapt(packed, stage, seeds):
                logits = self._checked(self.model.network.logits(adapted.weights, support.inputs))
                totals[0, batch.tasks] = total(logits, batch.support_labels)
                for columns, logits in self._query_logits(batch, weights, support, adapted):
                    totals[1, batch.tasks] += total(logits, batch.query_labels[:, columns])
        on_queries = totals[1] / np.where(packed.n_query > 0, packed.n_query, np.nan)
        return np.column_stack([np.minimum(totals.sum(0) / packed.sizes, 1.0), on_queries])

    def support_errors_and_kls(
        self, packed: PackedTasks, stage: Stage, seeds: Any = None
    ) -> np.ndarray:
        """(tasks, 2): a variational learner's error on the support, and its KL to the prior."""
        results = np.zeros((len(packed), 2))
        with own_autograd(), torch.no_grad():
            for batch, _, support, adapted in self._adapt(packed, stage, seeds):
                logits = support.masked(self.model.network.logits(adapted.weights, support.inputs))
                wrong = _count_wrong(self._checked(logits), batch.support_labels)
                results[batch.tasks, 0] = wrong / packed.n_support[batch.tasks]
                results[batch.tasks, 1] = adapted.report["kl_to_learned"][:, -1].clamp_min(0).cpu()
        return results

    def adapt_one(self, packed: PackedTasks) -> Adapted:
        """One task's own weights, on the CPU. They answer for it without its rows."""
        with own_autograd(), torch.no_grad():
            ((*_, adapted),) = self._adapt(packed, Stage.RAW)
            own = self.model.network.adapted
            names = {*own, HEAD} if self.fixed is not None else set(adapted.weights)
            weights = {name: adapted.weights[name].cpu().contiguous().clone() for name in names}
            return Adapted(weights, {name: value.cpu() for name, value in adapted.report.items()})

    def probabilities_of_rows(self, own: Weights, rows: Any) -> np.ndarray:
        """(rows, classes), under weights from `adapt_one`."""
        # A matrix product rounds a row by its place, so their order must not be the caller's.
        network, index = self.model.network, np.argsort(hash_rows(rows))[None]
        one, n_classes = np.zeros(1, int), own[HEAD].shape[1]
        batch = Batch(rows, Stage.RAW, one, index[:, :1], index[:, :1], index, index, one, one)
        result = np.empty((rows.shape[0], n_classes))
        with own_autograd(), torch.no_grad():
            weights = {} if self.fixed is None else self.model.gaussian.named(self.fixed)
            weights |= {name: value.to(network.like.device) for name, value in own.items()}
            for columns, logits in self._query_logits(batch, weights, None, Adapted(weights)):
                result[index[0, columns]] = _softmax(logits)[0]
        return result

    def _adapt(
        self, packed: PackedTasks, stage: Stage, seeds: Any = None
    ) -> Iterator[tuple[Batch, Weights, Support, Adapted]]:
        model, network = self.model, self.model.network
        shared = None if self.fixed is None else model.gaussian.named(self.fixed)
        rows_recur = len(packed.index) > 2 * min(packed.rows.shape[0], _count_distinct(packed))
        if shared is not None and not network.body_adapts and rows_recur:
            packed, stage = model.advance(packed, stage, shared), Stage.FEATURES
        costs = model.costs(packed, own_weights=shared is None)
        for batch in cut_batches(packed, stage, costs, model.classes is None):
            weights = self._draws(batch, seeds) if shared is None else shared
            (inputs,) = network.inputs(weights, batch, batch.support_index)
            support = Support.of(batch, inputs, network.like)
            yield batch, weights, support, model.learner.adapt(network, weights, support, False)

    def _draws(self, batch: Batch, seeds: Any) -> Weights:
        gaussian = self.model.gaussian
        if seeds is None:  # By the support's fingerprint, so that predicting is repeatable.
            chosen = [derive_seed(self.seed, fingerprint) for fingerprint in batch.seeds]
        else:
            chosen = seeds[batch.tasks].tolist()
        like = torch.empty(0, dtype=gaussian.shift.dtype)
        noise = torch.stack([normal(seed, len(gaussian), like=like) for seed in chosen])
        return gaussian.named(gaussian.draw(noise.to(gaussian.shift.device)))

    def _query_logits(
        self, batch: Batch, weights: Weights, support: Support | None, adapted: Adapted
    ) -> Iterator[tuple[slice, Tensor]]:
        network, (n_tasks, n_queries) = self.model.network, batch.query_index.shape
        width = int(np.prod(batch.rows.shape[1:])) * (32 if batch.rows.ndim > 2 else 1)
        rows_per_pass = min(_ROWS_PER_PASS, VALUES_PER_BATCH // (width + network.width))
        step = max(16, rows_per_pass // n_tasks)
        for start in range(0, n_queries, step):
            columns = slice(start, start + step)
            (inputs,) = network.inputs(weights, batch, batch.query_index[:, columns])
            logits = self._checked(network.logits(adapted.weights, inputs))
            yield columns, logits if support is None else support.masked(logits)

    @staticmethod
    def _checked(logits: Tensor) -> Tensor:
        if not bool(logits.isfinite().all()):
            raise DivergenceError("Adapting to a task gave logits that are not finite.")
        return logits


class DivergenceError(ValueError):
    def __init__(self, what: str, hint: str = "Lower inner_lr or lr, or scale the rows.") -> None:
        super().__init__(what, hint)

    def __str__(self) -> str:
        return " ".join(self.args)


def _count_distinct(packed: PackedTasks) -> int:
    return int(np.count_nonzero(np.bincount(packed.index - packed.index.min())))


def _count_wrong(logits: Tensor, labels: np.ndarray) -> np.ndarray:
    return ((logits.cpu().numpy().argmax(2) != labels) & (labels != PADDING)).sum(1)


def _softmax(logits: Tensor) -> np.ndarray:
    return logits.cpu().double().softmax(2).numpy()
