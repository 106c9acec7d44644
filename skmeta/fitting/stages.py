"""Progressive validation (Blum, Kalai and Langford 1999): most groups both train and certify.

The bound's groups are dealt into parts. The first stage trains on the prior's groups and is scored
on the first part, the second trains on that part too and is scored on the next, and so on. A new
task goes to each stage in proportion to the groups that scored it. Each loss is fair given the
earlier groups, so a betting bound on all of them covers that mixture. It covers no single stage.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..evidence.kept import MOST_GROUPS
from ..training.callbacks import for_phase
from ..training.net import MetaNet
from .phases import Phases
from .plan import Plan
from .training_set import TrainingSet

_FIRST_SHARE = 1 / 3


def in_stages(plan: Plan, n_stages: int) -> Plan:
    """Refuses the settings that stages cannot go with."""
    if n_stages == 1:
        return plan
    posterior = plan.posterior
    conflicts = {
        "kl_weight": posterior.kl_weight not in ("auto", math.inf),
        "predictor": posterior.predictor != "draw",
        "stability_weight": posterior.stability_weight > 0,
        "prior_std": plan.prior_std not in ("auto", 0),
        "prior_size": plan.prior_size == 0,
        "bound": plan.learner.bounds_weights,
    }
    for name, is_set in conflicts.items():
        if is_set:
            raise ValueError(
                f"stages={n_stages} certifies trained priors on their query rows, and cannot go "
                f"with {name}={plan.settings[name]!r}. Leave {name} out, or use stages=1."
            )
    return replace(
        plan,
        stages=n_stages,
        prior_size=_FIRST_SHARE if plan.prior_size == "auto" else plan.prior_size,
        posterior=replace(posterior, kl_weight=math.inf),
    )


def deal_stages(data: TrainingSet, n_stages: int, rng: np.random.Generator) -> TrainingSet:
    """Give each of the bound's groups to the stage that it will score, blind to its contents."""
    if n_stages == 1:
        return data
    census = data.census
    if "rows" in census.novel(data.bound):
        raise ValueError(
            "Stages need a number of groups that was fixed in advance, but blocks of rows are "
            "dealt until a class runs out. Use stages=1."
        )
    groups = np.unique(census.groups[data.bound])
    if not n_stages <= len(groups) <= MOST_GROUPS:
        raise ValueError(
            f"stages={n_stages} takes {n_stages} to {MOST_GROUPS:,} groups besides those that "
            f"train the first stage, and there are {len(groups):,}. Use stages=1."
        )
    stage_of_group = np.full(len(census.certifiable), -1)
    stage_of_group[rng.permutation(groups)] = np.arange(len(groups)) % n_stages
    return replace(data, stage_of_task=stage_of_group[census.groups])


def train_stages(phases: Phases) -> tuple[dict[str, MetaNet], Tensor | None]:
    """The nets, and the weights (stages, size) if there are several stages.

    The model is left as the first stage made it, which owes nothing to the bound's tasks.
    """
    if phases.plan.stages == 1:
        return phases.train(), None
    model = phases.model
    mean = model.gaussian.prior_mean.detach()
    start = mean.clone()
    nets = phases.train()
    weights = [mean.clone()]
    buffers = [buffer.clone() for buffer in model.buffers()]
    # Stages share the first one's batch statistics, so they must go on from its weights.
    goes_on = model.network.body.freeze_statistics()
    for stage in range(1, phases.plan.stages):
        if not goes_on:
            mean.copy_(start)
        name = f"stage_{stage + 1}"
        nets[name] = _phases_of(stage, name, phases).train()["prior"]
        weights.append(mean.clone())
    mean.copy_(weights[0])
    for buffer, first in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(first)
    return nets, torch.stack(weights)


def _phases_of(stage: int, name: str, phases: Phases) -> Phases:
    plan = phases.plan
    data = phases.data
    assert data.stage_of_task is not None
    callbacks = for_phase(plan.training.callbacks, name, writes_files=True)
    return replace(
        phases,
        plan=replace(plan, training=replace(plan.training, callbacks=callbacks)),
        data=replace(data, prior=np.flatnonzero(data.stage_of_task < stage)),
    )
