"""One run of `fit`: read the tasks, build the model, train both phases, measure the losses."""

import math
from typing import TYPE_CHECKING, Any

import joblib
import numpy as np
import torch
from torch import Tensor

from ..bounds._evidence import Evidence, Kind
from ..nn.batch import rows_as_tensor
from ..nn.feed import Feed
from ..nn.model import MetaModel
from ..nn.network import HEAD
from ..nn.predictor import DivergenceError, Predictor
from ..nn.probing import dtype_of, find_input_form, make_body
from ..nn.runtime import Stream, derive_seed, resolve_device
from ..tasks.census import SeenData
from ..tasks.hashing import hash_rows
from ..tasks.packing import Packer
from ..tasks.splitting import as_seed, reserve_groups
from ..tasks.store import row_format_of
from ..tasks.task import Task, as_sequence
from ..training.callbacks import for_phase, needs_validation
from ..training.distributed import Team
from ..training.net import MetaNet, Schedule
from ..training.objectives import PriorObjective, perceptron_decay
from .claims import EARLIER_STEPS, repeated_rows, row_evidence
from .fitted import Blueprint, Fitted
from .plain_rows import RowSplit, split_rows
from .training_set import TrainingSet, divide, read_tasks

if TYPE_CHECKING:
    from .base import BaseMetaClassifier

_MAX_SHARED_CLASSES = 10_000
_POSTERIOR_SAMPLES = 1000  # Below this, PAC-Bayes costs a trained prior more than it wins.
_VALIDATION_SHARE = 0.2
# For max_epochs="auto": the optimizer steps to aim for, and the most epochs.
_BUDGETS = {"prior": (1200, 100), "posterior": (400, 20)}
_NO_BOUND_TASKS = (
    "No task was left for the bound: all were certifiable=False, or in one group. Pass more "
    "groups, raise holdout in sample_tasks, or pass held-out tasks to skmeta.certify."
)


class Fit:
    """Does its work on a copy of the estimator, so a failure leaves the earlier model whole."""

    def __init__(self, recipe: "BaseMetaClassifier") -> None:
        self.recipe, self.device = recipe, resolve_device(recipe.device)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError("device asks for a GPU, but there is none. Use 'cpu' or 'auto'.")
        self.team = Team.current() if recipe.distributed else Team()
        self.seed = self.team.gather(as_seed(recipe.random_state))[0]
        self.module = recipe._user_module(self.seed)
        is_double = self.module is not None and dtype_of(self.module) == torch.float64
        self.dtype = "float64" if is_double else "float32"
        self.rng = np.random.default_rng(derive_seed(self.seed, Stream.SPLIT))
        self.nets: dict[str, MetaNet] = {}

    def on_tasks(self, tasks: Any) -> Fitted:
        recipe = self.recipe
        is_shared = recipe._labels_are_shared()
        data = self._read(as_sequence(tasks), recipe._prior_share(), bool(is_shared))
        is_shared = data.labels_look_shared() if is_shared is None else is_shared
        blueprint = self._build(data, data.known_labels() if is_shared else None)
        self._train(data, data.n_groups(data.bound))
        predictor, kind, divergence = self._finish(data)
        evidence: Evidence | str = _NO_BOUND_TASKS
        if len(data.bound):
            evidence = recipe._evidence(predictor, self.feed, data, blueprint, kind, divergence)
        is_certified, census = isinstance(evidence, Evidence), data.census
        self._move_to_cpu(predictor)
        return Fitted(
            recipe,
            blueprint,
            predictor,
            evidence,
            SeenData.of(census),
            int(census.n_support[data.bound].min()) if is_certified else 0,
            int(census.n_classes[data.bound].max()) if is_certified else 0,
        )

    def on_rows(self, X: Any, y: np.ndarray) -> Fitted:
        recipe = self.recipe
        split = split_rows(X, y, recipe._prior_share(), recipe.support_size, self.rng)
        data = self._read(split.tasks, "marked", True)
        blueprint = self._build(data, np.unique(y[split.prior_rows]))
        self._train(data, len(split.bound_rows))
        predictor, kind, divergence = self._finish(data)
        rows = blueprint.row_format.read(X)
        support = Task(rows[split.support], y[split.support])
        packed = Packer(blueprint.row_format, None, "support").pack([support], [0])
        weights = predictor.adapt_one(self.model.relabel(packed)).weights
        evidence = recipe._refusal() or self._row_evidence(
            predictor, weights, rows, y, split, data, kind, divergence
        )
        self._move_to_cpu(predictor)
        return Fitted(
            recipe, blueprint, predictor, evidence, SeenData.of(data.census), 0, 0, weights
        )

    def _row_evidence(
        self,
        predictor: Predictor,
        weights: Any,
        rows: Any,
        y: np.ndarray,
        split: RowSplit,
        data: TrainingSet,
        kind: Kind,
        divergence: float,
    ) -> Evidence:
        assert self.model.classes is not None
        answers = predictor.probabilities_of_rows(weights, rows[split.bound_rows]).argmax(1)
        return row_evidence(
            "held-out rows" if kind == "held-out" else kind,
            self.model.classes[answers] != y[split.bound_rows],
            len(np.unique(y)),
            "a new row",
            ("These rows and future ones are drawn independently from one distribution.",),
            (EARLIER_STEPS, *repeated_rows(hash_rows(rows), data.census.distinctive)),
            divergence,
        )

    def _read(self, tasks: Any, prior_size: float | str, needs_labels: bool) -> TrainingSet:
        row_format = row_format_of(tasks, self.dtype)
        store, census = read_tasks(
            tasks, row_format, self.recipe.support_size, self.recipe._purpose
        )
        return divide(store, census, row_format, prior_size, needs_labels, self.rng)

    def _build(self, data: TrainingSet, classes: np.ndarray | None) -> Blueprint:
        if classes is not None and len(classes) > _MAX_SHARED_CLASSES:
            raise ValueError(
                f"A shared head takes at most {_MAX_SHARED_CLASSES:,} labels; the tasks have "
                f"{len(classes):,}. Use label_space='per_task'."
            )
        recipe, row_format = self.recipe, data.row_format
        rows = self._sample_rows(data)
        module = (
            recipe._default_module(row_format.shape, self.seed)
            if self.module is None
            else self.module
        )
        if self.module is None and len(data.prior) and hasattr(module, "calibrate"):
            module.calibrate(rows.float(), data.has_same_classes())  # type: ignore[operator]
        probe = rows[:6]
        form = find_input_form(module, probe, row_format.channels_last and self.module is not None)
        body, width = make_body(module, form, probe, derive_seed(self.seed, Stream.INIT))
        feature_norm = math.sqrt(width + 1)
        if len(data.prior):
            weights = {name: value[None] for name, value in body.initial_weights().items()}
            features = body.shared(weights, body.encode(rows[:64]))
            feature_norm = math.sqrt(float(features.square().sum(1).mean()) + 1)
        blueprint = Blueprint(row_format, form, classes, self.seed, data.smallest_task())
        self.model = recipe._assemble(body, width, blueprint, probe, feature_norm).to(self.device)
        self.model.signature.fill_(self._signature(data))
        self.feed = Feed(data.store, self.model)
        return blueprint

    def _sample_rows(self, data: TrainingSet) -> Tensor:
        """Rows of the prior's tasks. If there are none, any rows, only to try the module on."""
        packed = data.sample() if len(data.prior) else data.store.take(np.zeros(1, int))
        used = np.random.default_rng(0).permutation(np.unique(packed.index))
        count = max(8, 2**23 // int(np.prod(data.row_format.shape)))
        return rows_as_tensor(packed.rows, used[:count], torch.device("cpu"))

    def _signature(self, data: TrainingSet) -> int:
        incidental = (
            "module",
            "callbacks",
            "device",
            "verbose",
            "n_jobs",
            "distributed",
            "max_epochs",
        )
        params = self.recipe.get_params(deep=False)
        settings = {k: v for k, v in params.items() if k not in incidental and _is_plain(v)}
        facts = (repr(settings), self.seed, data.census.fingerprints, data.prior, data.bound)
        signature = int(joblib.hash(facts)[:15], 16) + 1
        if len(set(self.team.gather(signature))) > 1:
            raise ValueError(
                "With distributed=True, every process needs the same tasks and settings."
            )
        return signature

    def _train(self, data: TrainingSet, n_samples: int) -> None:
        recipe, model = self.recipe, self.model
        task_loss = recipe._task_loss(len(data.census.groups))
        is_ours = self.module is None and len(data.prior) > 0
        decay = (
            perceptron_decay(model, data.n_prior_rows(), data.has_same_classes())
            if is_ours
            else None
        )
        self._run_phase(PriorObjective(task_loss, n_samples, decay), data, data.prior, Stream.PRIOR)
        gaussian = model.gaussian
        if isinstance(recipe.prior_std, str):
            gaussian.prior_std.copy_(gaussian.typical_sizes() * (0.03 if len(data.prior) else 0.3))
            if len(data.prior) == 0 and HEAD in gaussian.shapes:  # It starts at zero.
                gaussian.named(gaussian.prior_std)[HEAD].fill_(0.3)
        else:
            gaussian.prior_std.fill_(recipe.prior_std)
        if len(data.prior) == 0:  # The posterior has all the way to go.
            gaussian.shift_unit.fill_(
                float(1 / gaussian.prior_std.mean().nan_to_num(1).clamp_min(1e-6))
            )
        # The count of row blocks is random, so the kind of bound must not follow it.
        is_large = n_samples >= _POSTERIOR_SAMPLES and "rows" not in data.census.novel(data.bound)
        pays = is_large or len(data.prior) == 0 or recipe.prior_std != "auto"
        objective = recipe._posterior_objective(task_loss, n_samples, pays)
        positions = data.bound if len(data.prior) or len(data.bound) else data.known
        if objective is not None and recipe.prior_std != 0 and len(positions):
            self._run_phase(objective, data, positions, Stream.POSTERIOR)

    def _run_phase(
        self, objective: PriorObjective, data: TrainingSet, positions: np.ndarray, stream: Stream
    ) -> None:
        recipe, groups = self.recipe, data.census.groups

        def schedule(chosen: np.ndarray, validation: Schedule | None = None) -> Schedule:
            weights = 1 / np.bincount(groups[chosen])[groups[chosen]]
            seed = derive_seed(self.seed, stream)
            weights *= len(weights) / (weights.sum() or 1)
            return Schedule(
                self.feed,
                chosen,
                weights,
                recipe.batch_size,
                recipe.max_queries,
                seed,
                self.team,
                validation,
            )

        validation = None
        if needs_validation(recipe.callbacks) and len(positions):
            own = np.unique(groups[positions], return_inverse=True)[1]
            rng = np.random.default_rng(derive_seed(self.seed, stream))
            aside = reserve_groups(np.ones(own.max() + 1, bool), _VALIDATION_SHARE, rng)[own]
            validation = schedule(positions[aside] if aside.any() else positions)
            positions = positions[~aside]
        steps = schedule(positions, validation)
        n_epochs = recipe.max_epochs
        if isinstance(n_epochs, str):
            budget, most = _BUDGETS[objective.phase]
            n_epochs = min(most, math.ceil(budget / max(1, len(steps))))
        net = self.nets[objective.phase] = make_net(
            recipe, self.model, objective, n_epochs, self.device, self.team
        )
        if len(positions) and len(self.model.gaussian):
            net.partial_fit(steps)

    def _finish(self, data: TrainingSet) -> tuple[Predictor, Kind, float]:
        """The predictor, its kind of bound, and the nats that it pays."""
        gaussian, census = self.model.gaussian, data.census
        if not all(bool(p.isfinite().all()) for p in gaussian.parameters()):
            raise DivergenceError("Training diverged: some weights are not finite.")
        # Shapes tell a search's refit from its candidates. Contents would let the draw, which must
        # be independent of the tasks, depend on them.
        shapes = len(census.groups), census.n_support.sum(), census.n_query.sum()
        seed = derive_seed(self.seed, Stream.FINAL_DRAW, *shapes, *data.row_format.shape)
        if "posterior" not in self.nets:
            return (
                Predictor(self.model, gaussian.prior_mean.detach().clone(), seed),
                "held-out",
                0.0,
            )
        if self.recipe._predictor == "gibbs":
            return Predictor(self.model, None, seed), "gibbs", gaussian.exact_kl()
        weights, log_ratio = gaussian.final_draw(seed)
        if self.recipe._predictor == "mean":
            weights = gaussian.draw(torch.zeros_like(weights)).detach()
        return Predictor(self.model, weights, seed), "draw", log_ratio

    def _move_to_cpu(self, predictor: Predictor) -> None:
        if self.device.type != "cpu":
            predictor.fixed = None if predictor.fixed is None else predictor.fixed.cpu()
            for net in self.nets.values():
                net.move_to_cpu()


def make_net(
    recipe: "BaseMetaClassifier",
    model: MetaModel,
    objective: PriorObjective,
    n_epochs: int,
    device: torch.device,
    team: Team,
) -> MetaNet:
    options = {
        f"optimizer__{name}": value for name, value in (recipe.optimizer_params or {}).items()
    }
    return MetaNet(
        model,
        objective,
        optimizer=recipe.optimizer,
        lr=recipe.lr,
        max_epochs=n_epochs,
        batch_size=recipe.batch_size,
        train_split=None,
        callbacks=for_phase(recipe.callbacks, objective.phase, writes_files=team.rank == 0),
        verbose=recipe.verbose if team.rank == 0 else 0,
        device=str(device),
        **options,
    ).initialize()


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)
