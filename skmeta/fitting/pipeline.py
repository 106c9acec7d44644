"""One run of `fit`: read, divide, build, train, measure."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..adaptation.feed import Feed
from ..adaptation.model import MetaModel
from ..adaptation.predictor import Predictor
from ..bounds.evidence import Kind
from ..independence.census import SeenData
from ..networks.probing import dtype_of
from ..networks.runtime import Stream, derive_seed, is_available, own_autograd, resolve_device
from ..tasks.format_survey import refine_format
from ..tasks.packing import Packer
from ..tasks.splitting import as_seed
from ..tasks.store import row_format_of
from ..tasks.targets import Target
from ..tasks.task import as_sequence
from ..training.distributed import Team
from ..training.net import MetaNet
from . import auto
from .building import Built, build, users_module
from .fitted import Fitted
from .phases import Phases
from .plan import Plan
from .row_scheme import RowScheme
from .running import Runner
from .scheme import Scheme, Trained
from .stages import deal_stages, train_stages
from .training_set import Reading, TrainingSet


def fit(plan: Plan, X: Any, y: np.ndarray | None = None) -> Fitted:
    """``X`` holds tasks; with ``y``, it holds the rows of one problem."""
    with own_autograd():
        run = _Run.start(plan)
        if y is not None:
            plan, X = _as_tasks(plan, X, y, run.rng)
        reading = _read(plan, as_sequence(X), run.module)
        data = plan.scheme.divide(reading, plan.prior_size, plan.label_space == "shared", run.rng)
        data = deal_stages(data, plan.stages, run.rng)
        target = _learn_target(plan, data)
        built = build(plan, run.module, data, target, run.seed)
        feed = Feed(data.store, built.model.to(run.device))
        phases = Phases(plan, built.model, feed, data, run.seed, run.team)
        nets, stage_weights = train_stages(phases)
        trained = _finish(phases, "posterior" in nets, stage_weights)
        measured = plan.scheme.measure(trained)
        predictor = _on_cpu(trained.runner.predictor, nets)
        choices = _choices(built, data, nets)
    plan = replace(plan, scheme=Scheme())  # A scheme may hold rows, which a fitted model must not.
    return Fitted(plan, built, predictor, measured, SeenData.of(data.census), nets, choices)


@dataclass(frozen=True, eq=False)
class _Run:
    device: torch.device
    team: Team
    seed: int
    rng: np.random.Generator  # Divides the data.
    module: nn.Module | None  # Our copy of the user's.

    @classmethod
    def start(cls, plan: Plan) -> "_Run":
        device = resolve_device(plan.device)
        if not is_available(device):
            raise ValueError(
                f"device asks for a GPU, but there is no {device}. Use 'cpu' or 'auto'."
            )
        team = Team.current() if plan.distributed else Team()
        seed = team.gather(as_seed(plan.random_state))[0]
        rng = np.random.default_rng(derive_seed(seed, Stream.SPLIT))
        return cls(device, team, seed, rng, users_module(plan, seed))


def _as_tasks(plan: Plan, X: Any, y: np.ndarray, rng: np.random.Generator) -> tuple[Plan, Any]:
    if plan.learner.bounds_weights or plan.posterior.predictor == "gibbs" or plan.stages > 1:
        raise ValueError(
            "Stages, bound='stability', predictor='gibbs' and MR-MAML are about many tasks, but "
            "fit(X, y) has one. Pass a list of tasks, or use other settings."
        )
    scheme = RowScheme.of(X, y, plan.prior_size, plan.support_size, rng)
    return replace(plan, scheme=scheme, label_space="shared"), scheme.tasks()


def _read(plan: Plan, tasks: Any, module: nn.Module | None) -> Reading:
    is_double = module is not None and dtype_of(module) == torch.float64
    row_format = row_format_of(tasks, "float64" if is_double else "float32")
    row_format = plan.scheme.row_format(row_format)
    packer = Packer(
        refine_format(row_format, tasks, centres=module is None and _learns_means(plan)),
        plan.support_size,
        plan.scheme.purpose,
        plan.target,
        takes_empty_support=plan.learner.takes_empty_support and plan.label_space != "per_task",
    )
    return Reading.of(tasks, packer)


def _learns_means(plan: Plan) -> bool:
    """Whether a built-in network would centre its inputs. The smooth one does not."""
    is_smooth = plan.learner.bounds_weights and plan.network.adapt_params not in ("head", ["head"])
    return plan.prior_size != 0 and not is_smooth


def _learn_target(plan: Plan, data: TrainingSet) -> Target:
    if auto.label_space(plan.label_space, data) == "per_task":
        return plan.target
    return plan.target.learned_from(plan.scheme.known_targets(data))


def _finish(phases: Phases, has_posterior: bool, stage_weights: torch.Tensor | None) -> Trained:
    """Fix the weights that will predict."""
    plan = phases.plan
    data = phases.data
    census = data.census
    # Shapes tell a search's refit from its candidates. Contents would let the draw, which must be
    # independent of the tasks, depend on them.
    shapes = len(census.groups), census.n_support.sum(), census.n_query.sum()
    seed = derive_seed(phases.seed, Stream.FINAL_DRAW, *shapes, *data.row_format.shape)
    choice = plan.posterior.predictor if has_posterior else "prior"
    weights, kind, divergence = _final_weights(phases.model, choice, seed)
    predictor = Predictor(phases.model, weights, seed)
    if stage_weights is not None:
        shares = tuple(data.groups_by_stage(plan.stages).tolist())
        predictor = Predictor(phases.model, stage_weights, seed, shares)
        kind = "stages"
    runner = Runner(predictor, phases.feed, census.sizes, int(census.n_classes.max()), plan.n_jobs)
    return Trained(runner, kind, divergence, data, plan.refusal)


def _final_weights(
    model: MetaModel, predictor: str, seed: int
) -> tuple[torch.Tensor | None, Kind, float]:
    gaussian = model.gaussian
    if predictor == "prior":
        return gaussian.prior_mean.detach().clone(), "held-out", 0.0
    if predictor == "gibbs":
        return None, "gibbs", gaussian.exact_kl()
    weights, log_ratio = gaussian.final_draw(seed)
    if predictor == "mean":  # Its certificate is refused.
        weights = gaussian.draw(torch.zeros_like(weights)).detach()
    return weights, "draw", log_ratio


def _on_cpu(predictor: Predictor, nets: dict[str, MetaNet]) -> Predictor:
    if predictor.model.network.like.device.type == "cpu":
        return predictor
    for net in nets.values():
        net.move_to_cpu()
    return replace(predictor, fixed=None if predictor.fixed is None else predictor.fixed.cpu())


def _choices(built: Built, data: TrainingSet, nets: dict[str, MetaNet]) -> dict[str, Any]:
    """The value that each parameter with an "auto" ended up with."""
    model = built.model
    widths = model.gaussian.prior_std
    return {
        "prior_size": data.prior_share(),
        "head_init": built.blueprint.head_init,
        "inner_lr": getattr(model.learner, "step_size", None),
        "max_epochs": {phase: len(net.history) for phase, net in nets.items()},
        "prior_std": float(widths.mean()) if len(widths) else 0.0,
        "kl_weight": nets["posterior"].criterion_.kl_weight if "posterior" in nets else math.inf,
    }
