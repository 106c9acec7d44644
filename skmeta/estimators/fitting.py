"""One run of `fit`: read the tasks, build and train the model, draw from it, measure the losses."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..bounds._evidence import Evidence, Kind
from ..nn.feed import Feed
from ..nn.model import MetaModel
from ..nn.predictor import DivergenceError, Predictor
from ..nn.probing import dtype_of
from ..nn.runtime import Stream, derive_seed, resolve_device
from ..tasks.census import SeenData
from ..tasks.hashing import hash_rows
from ..tasks.packing import Packer
from ..tasks.splitting import as_seed
from ..tasks.store import row_format_of
from ..tasks.task import Task, as_sequence
from ..training.distributed import Team
from ..training.net import MetaNet
from .building import build_model
from .claims import EARLIER_STEPS, repeated_rows, row_evidence
from .fitted import Blueprint, Fitted, run_chunks
from .phases import Phases
from .plain_rows import split_rows
from .training_set import TrainingSet, divide, read_tasks

if TYPE_CHECKING:
    from .base import BaseMetaClassifier

_NO_BOUND_TASKS = (
    "No task was left for the bound: all were certifiable=False, or in one group. Pass more "
    "groups, raise holdout in sample_tasks, or pass held-out tasks to skmeta.certify."
)


@dataclass(frozen=True, eq=False)
class Trained:
    """A finished predictor, with what it takes to certify it."""

    predictor: Predictor
    kind: Kind
    divergence: float  # The nats that its bound pays.
    blueprint: Blueprint
    data: TrainingSet
    feed: Feed

    def measure(self, method: str, n_jobs: Any, seeds: Any = None) -> np.ndarray:
        """One pass of a predictor's method over the bound's tasks, with a leading axis of 1."""
        census, bound = self.data.census, self.data.bound
        sizes = (census.n_support + census.n_query)[bound]
        chunks = run_chunks(self.predictor, method, self.feed, bound, sizes, n_jobs, seeds)
        return np.concatenate(chunks)[None]


class Fit:
    """Does its work on a copy of the estimator, so a failure leaves the earlier model whole."""

    nets: dict[str, MetaNet]

    def __init__(self, recipe: "BaseMetaClassifier") -> None:
        self.recipe, self.device = recipe, resolve_device(recipe.device)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError("device asks for a GPU, but there is none. Use 'cpu' or 'auto'.")
        self.team = Team.current() if recipe.distributed else Team()
        self.seed = self.team.gather(as_seed(recipe.random_state))[0]
        self.module = recipe._user_module(self.seed)
        self.rng = np.random.default_rng(derive_seed(self.seed, Stream.SPLIT))

    def on_tasks(self, tasks: Any) -> Fitted:
        recipe, is_shared = self.recipe, self.recipe._labels_are_shared()
        data = self._read(as_sequence(tasks), recipe.prior_size, bool(is_shared))
        is_shared = data.labels_look_shared() if is_shared is None else is_shared
        trained = self._train(
            data, data.known_labels() if is_shared else None, data.n_groups(data.bound)
        )
        refusal = recipe._refusal() or (None if len(data.bound) else _NO_BOUND_TASKS)
        if refusal:
            return self._fitted(trained, refusal, 0, 0)
        smallest, most = (
            data.census.n_support[data.bound].min(),
            data.census.n_classes[data.bound].max(),
        )
        return self._fitted(trained, recipe._evidence(trained), int(smallest), int(most))

    def on_rows(self, X: Any, y: np.ndarray) -> Fitted:
        split = split_rows(X, y, self.recipe.prior_size, self.recipe.support_size, self.rng)
        data, classes = self._read(split.tasks, "marked", True), np.unique(y[split.prior_rows])
        trained = self._train(data, classes, len(split.bound_rows))
        predictor, rows = trained.predictor, data.row_format.read(X)
        support = Task(rows[split.support], y[split.support])
        packed = Packer(data.row_format, None, "support").pack([support], [0])
        weights = predictor.adapt_one(predictor.model.relabel(packed)).weights
        answers = classes[
            predictor.probabilities_of_rows(weights, rows[split.bound_rows]).argmax(1)
        ]
        evidence = self.recipe._refusal() or row_evidence(
            "held-out rows" if trained.kind == "held-out" else trained.kind,
            answers != y[split.bound_rows],
            len(np.unique(y)),
            "a new row",
            ("These rows and future ones are drawn independently from one distribution.",),
            (EARLIER_STEPS, *repeated_rows(hash_rows(rows), data.census.distinctive)),
            trained.divergence,
        )
        return self._fitted(trained, evidence, 0, 0, weights)

    def _read(self, tasks: Any, prior_size: float | str, needs_labels: bool) -> TrainingSet:
        recipe, is_double = (
            self.recipe,
            self.module is not None and dtype_of(self.module) == torch.float64,
        )
        row_format = row_format_of(tasks, "float64" if is_double else "float32")
        store, census = read_tasks(tasks, row_format, recipe.support_size, recipe._purpose)
        return divide(store, census, row_format, prior_size, needs_labels, self.rng)

    def _train(self, data: TrainingSet, classes: np.ndarray | None, n_samples: int) -> Trained:
        model, blueprint = build_model(self.recipe, self.module, data, classes, self.seed)
        feed = Feed(data.store, model.to(self.device))
        self.nets = Phases(self.recipe, model, feed, data, self.seed, self.team).train(n_samples)
        if not all(bool(p.isfinite().all()) for p in model.gaussian.parameters()):
            raise DivergenceError("Training diverged: some weights are not finite.")
        # Shapes tell a search's refit from its candidates. Contents would let the draw, which must
        # be independent of the tasks, depend on them.
        shapes = len(data.census.groups), data.census.n_support.sum(), data.census.n_query.sum()
        seed = derive_seed(self.seed, Stream.FINAL_DRAW, *shapes, *data.row_format.shape)
        weights, kind, divergence = self._final_weights(model, seed)
        return Trained(Predictor(model, weights, seed), kind, divergence, blueprint, data, feed)

    def _final_weights(
        self, model: MetaModel, seed: int
    ) -> tuple[torch.Tensor | None, Kind, float]:
        gaussian = model.gaussian
        if "posterior" not in self.nets:
            return gaussian.prior_mean.detach().clone(), "held-out", 0.0
        if self.recipe._predictor == "gibbs":
            return None, "gibbs", gaussian.exact_kl()
        weights, log_ratio = gaussian.final_draw(seed)
        if self.recipe._predictor == "mean":  # Its certificate is refused.
            weights = gaussian.draw(torch.zeros_like(weights)).detach()
        return weights, "draw", log_ratio

    def _fitted(self, trained: Trained, evidence: Evidence | str, *details: Any) -> Fitted:
        predictor, seen = trained.predictor, SeenData.of(trained.data.census)
        if self.device.type != "cpu":
            predictor.fixed = None if predictor.fixed is None else predictor.fixed.cpu()
            for net in self.nets.values():
                net.move_to_cpu()
        return Fitted(self.recipe, trained.blueprint, predictor, evidence, seen, *details)
