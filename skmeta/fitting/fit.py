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
from ..learners.runner import EncodedTasks, Runner
from ..networks.probing import dtype_of
from ..networks.runtime import (
    SeedUse,
    autograd_enabled,
    derive_seed,
    fitting_device,
    full_precision,
    torch_threads,
)
from ..tasks.packing import Packer, refine_format, row_format_of
from ..tasks.seen import SeenData
from ..tasks.splitting import as_seed
from ..tasks.targets import Target
from ..tasks.task import as_sequence
from . import auto
from .building import Blueprint, build, users_module
from .fitted import Fitted
from .net import MetaNet
from .phases import Trainer, trainer_of
from .plan import Plan
from .processes import Processes
from .row_scheme import RowScheme
from .scheme import Scheme, Trained
from .training_set import CheckedTasks, TrainingSet


def run_fit(plan: Plan, X: Any, y: np.ndarray | None = None) -> Fitted:
    """Train and measure a model as the plan says. ``X`` holds tasks or, with ``y``, plain rows."""
    device = fitting_device(plan.device, plan.learner.needs_float64)
    processes = Processes.current() if plan.distributed else Processes()
    seed = processes.gather(as_seed(plan.random_state))[0]  # All processes take the first one's.
    rng = np.random.default_rng(derive_seed(seed, SeedUse.SPLIT))
    with autograd_enabled():
        with torch_threads(is_small=plan.network.module is None):
            # 1. Read
            module = users_module(plan, seed)
            if y is not None:
                plan, X = _as_tasks(plan, X, y, rng)
            tasks = _read(plan, as_sequence(X), module)
            # 2. Divide
            data = plan.scheme.divide(tasks, plan.prior_size, plan.label_space == "shared", rng)
            # 3. Build
            target = _learn_target(plan, data)
            model, module, blueprint = build(plan, module, data, target, seed)

        rows_per_step = plan.training.batch_size * int(np.median(data.summary.sizes))
        with torch_threads(model.is_small_work(data.row_format.shape, rows_per_step)):
            # 4. Train
            encoded = EncodedTasks(data.store, model.to(device))
            trainer_class = trainer_of(model)
            trainer = trainer_class(plan, model, encoded, data, seed, processes)
            nets = trainer.train()
            # 5. Measure
            trained = _fix_predictor(trainer, "posterior" in nets)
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
    scheme = RowScheme.of(X, y, plan.prior_size, plan.support_size, rng)
    return replace(plan, scheme=scheme, label_space="shared"), scheme.tasks()


def _read(plan: Plan, tasks: Any, module: nn.Module | None) -> CheckedTasks:
    """Find the format of the rows, and then check and pack all tasks."""
    is_double = module is not None and dtype_of(module) == torch.float64
    row_format = row_format_of(tasks, "float64" if is_double else "float32")
    packer = Packer(
        refine_format(row_format, tasks, centres=module is None and _learns_means(plan)),
        plan.support_size,
        plan.scheme.purpose,
        plan.target,
        takes_empty_support=plan.learner.takes_empty_support and plan.label_space != "per_task",
    )
    return CheckedTasks.read(tasks, packer)


def _learns_means(plan: Plan) -> bool:
    """Return whether a built-in network would centre its inputs on the prior's tasks.

    It does not with a data-free prior, or if its body adapts under ``bound="stability"``.
    """
    return plan.prior_size != 0 and not plan.needs_smooth_body


def _learn_target(plan: Plan, data: TrainingSet) -> Target:
    """Learn the shared labels or the numbers' scale, from tasks that are not certified."""
    if auto.label_space(plan.label_space, data) == "per_task":
        return plan.target
    return plan.target.learned_from(plan.scheme.known_targets(data))


def _fix_predictor(trainer: Trainer, has_posterior: bool) -> Trained:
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
