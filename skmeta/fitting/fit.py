"""One run of `fit`: read, divide, build, train, measure."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ..evidence.designs import Design, DrawPerTask, HeldOut, OneDraw
from ..learners.model import MetaModel
from ..learners.predictor import Predictor
from ..learners.remembering import MemoryLearner
from ..learners.runner import EncodedTasks, Runner
from ..networks.runtime import (
    SeedUse,
    derive_seed,
    fitting_device,
    full_precision,
    is_available,
    torch_settings,
)
from ..tasks.packing import EMPTY_SUPPORT
from ..tasks.seen import SeenData
from ..tasks.splitting import as_seed
from ..tasks.targets import Target
from ..tasks.task import as_sequence, as_task, origin_of
from . import auto
from .building import Blueprint, build, choose_memory, sample_rows, users_module
from .fitted import Fitted
from .net import MetaNet
from .phases import Trainer, trainer_of
from .plan import Plan
from .processes import Processes
from .reading import read_tasks
from .row_scheme import RowScheme
from .row_trial import after_trial
from .scheme import MarkedScheme, Scheme, Trained
from .training_set import TrainingSet


def run_fit(plan: Plan, X: Any, y: np.ndarray | None = None) -> Fitted:
    """Train and measure a model as the plan says. ``X`` holds tasks or, with ``y``, plain rows."""
    device = fitting_device(plan.device, plan.learner.needs_float64)
    processes = Processes.current() if plan.distributed else Processes()
    seed = processes.gather(as_seed(plan.random_state))[0]  # All processes take the first one's.
    split_seed = derive_seed(seed, SeedUse.SPLIT)
    rng = np.random.default_rng(split_seed)
    if not is_available(device, needs_float64=True):
        plan = replace(plan, may_remember=False)
    with torch_settings(is_small=plan.network.module is None):
        # 1. Read
        module = users_module(plan, seed)
        if y is not None:
            plan, X = _as_tasks(plan, X, y, rng)
        X = as_sequence(X)
        plan, price_of_split = _with_split_of_kl_weight(plan, X)
        tasks, frames = read_tasks(plan, X, module, split_seed)
        # 2. Divide
        data = plan.scheme.divide(tasks, plan.prior_size, plan.label_space == "shared", rng)
        # 3. Build
        plan, model, module, blueprint = _build(plan, module, data, seed)
        blueprint = replace(blueprint, frames=frames)
        _check_supports(model, data)

    rows_per_step = plan.training.batch_size * int(np.median(data.summary.sizes))
    with torch_settings(is_small=model.is_small_work(data.row_format.shape, rows_per_step)):
        # 4. Train
        encoded = EncodedTasks(data.store, model.to(device))
        trainer_class = trainer_of(model)
        trainer = trainer_class(plan, model, encoded, data, seed, processes)
        nets = trainer.train()
        # 5. Measure
        trained = _fix_predictor(trainer, "posterior" in nets, price_of_split)
        with full_precision(device):
            measured = plan.scheme.measure(trained)
        predictor = _on_cpu(trained.runner.predictor, nets)
        choices = _choices(model, blueprint, data, nets)

    plan = replace(plan, scheme=Scheme())  # A scheme may hold rows, which a fitted model must not.
    seen = SeenData.of(data.summary)
    return Fitted(plan, blueprint, module, predictor, measured, seen, nets, choices)


def _as_tasks(plan: Plan, X: Any, y: np.ndarray, rng: np.random.Generator) -> tuple[Plan, Any]:
    """Cut plain rows into episodes, and return the plan that certifies them row by row."""
    if plan.learner.bounds_weights or plan.posterior.predictor == "gibbs":
        raise ValueError(
            "bound='stability', predictor='gibbs' and MR-MAML are about many tasks, but "
            "fit(X, y) has one. Pass a list of tasks, or use other settings."
        )
    if isinstance(plan.learner, MemoryLearner):
        raise ValueError(
            "base_learner='memory' remembers earlier tasks, but fit(X, y) has one. Pass a list of "
            "tasks, or use base_learner='bayes'."
        )
    scheme = RowScheme.of(X, y, plan.prior_size, plan.support_size, rng)
    return replace(plan, scheme=scheme, label_space="shared", may_remember=False), scheme.tasks()


def _with_split_of_kl_weight(plan: Plan, tasks: Any) -> tuple[Plan, float]:
    """Let a finite ``kl_weight`` set an "auto" ``prior_size``. Also return the price in nats.

    Tasks that come divided, from a pool or by the scheme, keep their split.
    """
    if plan.split_weight == math.inf or plan.prior_size != "auto":
        return plan, 0.0
    if isinstance(plan.scheme, MarkedScheme) or origin_of(as_task(tasks[0], 0)):
        return plan, 0.0
    share, price = auto.split_of_kl_weight(plan.split_weight)
    return replace(plan, prior_size=share), price if plan.posterior.pays_for_split else 0.0


def _build(
    plan: Plan, module: nn.Module | None, data: TrainingSet, seed: int
) -> tuple[Plan, MetaModel, nn.Module, Blueprint]:
    """Choose the target and any memory, and return the plan with them beside what `build` gives."""
    target = _learn_target(plan, data)
    rows = sample_rows(data)
    if plan.may_be_linear and isinstance(plan.scheme, RowScheme) and rows.ndim == 2:
        plan = after_trial(replace(plan, random_state=seed), data, target, run_fit)
    memory = choose_memory(plan, data, rows, target)
    plan = plan if memory is None else plan.with_memory()
    model, module, blueprint = build(plan, module, data, rows, target, seed, memory)
    if isinstance(plan.scheme, RowScheme) and plan.scheme.head is not None:
        model.gaussian.prior_mean.detach().copy_(torch.from_numpy(plan.scheme.head).flatten())
    return plan, model, module, blueprint


def _check_supports(model: MetaModel, data: TrainingSet) -> None:
    """Refuse the empty supports that were let through for a memory, if the model has none."""
    empty = np.flatnonzero(data.summary.n_support == 0)
    if len(empty) and not model.takes_empty_support:
        raise ValueError(f"Task {empty[0]}: {EMPTY_SUPPORT}")


def _learn_target(plan: Plan, data: TrainingSet) -> Target:
    """Learn the shared labels or the numbers' scale, from tasks that are not certified."""
    if auto.label_space(plan.label_space, data) == "per_task":
        return plan.target
    return plan.target.learned_from(plan.scheme.known_targets(data))


def _fix_predictor(trainer: Trainer, has_posterior: bool, price_of_split: float) -> Trained:
    """Choose the weights that will predict, and return their predictor, ready to be measured."""
    plan = trainer.plan
    data = trainer.data
    summary = data.summary
    # The bound needs noise that is independent of the tasks, so the seed ignores their contents.
    # It does take their sizes, so that a search's refit, which has more tasks, gets another draw
    # than its candidates did. `_draw_is_fresh` in estimators/searches.py relies on that.
    shapes = len(summary.groups), summary.n_support.sum(), summary.n_query.sum()
    seed = derive_seed(trainer.seed, SeedUse.FINAL_DRAW, *shapes, *data.row_format.shape)
    choice = plan.posterior.predictor if has_posterior else "prior"
    weights, design = _final_weights(trainer.model, choice, seed)
    design = replace(design, divergence=design.divergence + price_of_split)
    predictor = Predictor(trainer.model, weights, seed)
    runner = Runner(
        predictor, trainer.encoded, summary.sizes, int(summary.n_classes.max()), plan.n_jobs
    )
    return Trained(runner, design, data, plan.refusal)


def _final_weights(model: MetaModel, choice: str, seed: int) -> tuple[torch.Tensor | None, Design]:
    """Return the weights that predict, and how they relate to the bound's tasks."""
    gaussian = model.gaussian
    if choice == "prior":
        return gaussian.prior_mean.detach().clone(), HeldOut()
    if choice == "gibbs":
        return None, DrawPerTask(divergence=gaussian.exact_kl())
    weights, log_ratio = gaussian.final_draw(seed)
    if choice == "mean":  # Its certificate is refused.
        weights = gaussian.draw(torch.zeros_like(weights)).detach()
    return weights, OneDraw(divergence=log_ratio)


def _on_cpu(predictor: Predictor, nets: dict[str, MetaNet]) -> Predictor:
    if predictor.model.network.like.device.type == "cpu":
        return predictor
    for net in nets.values():
        net.move_to_cpu()
    weights = None if predictor.weights is None else predictor.weights.cpu()
    return replace(predictor, weights=weights)


def _choices(
    model: MetaModel, blueprint: Blueprint, data: TrainingSet, nets: dict[str, MetaNet]
) -> dict[str, Any]:
    """Return the value that each parameter with an "auto" ended up with."""
    widths = model.gaussian.prior_std
    return {
        "prior_size": data.prior_share(),
        "head_init": blueprint.head_init,
        "inner_lr": model.learner.inner_lr,
        "max_epochs": {phase: len(net.history) for phase, net in nets.items()},
        "prior_std": float(widths.mean()) if len(widths) else 0.0,
        "kl_weight": nets["posterior"].criterion_.kl_weight if "posterior" in nets else math.inf,
    }
