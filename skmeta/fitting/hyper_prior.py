"""Meta-learning a family's hyper-prior, on the prior's tasks, once the network is trained.

`learners/family.py` explains the members of a family, its recipe and its kinds.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..learners import family
from ..learners.family import ClosedFormFits, FamilyLearner, apply_heads, mixture
from ..learners.model import MetaModel
from ..networks.batch import Batch, Stage, Support, cut_batches
from ..networks.body import Weights
from ..networks.likelihoods import Categorical
from ..networks.modules import separates_classes
from ..networks.network import HEAD
from ..networks.runtime import normal
from ..tasks.packed import PackedTasks

_MOST_QUERIES = 32
_MOST_OUTPUTS = 2**20
_MOST_TASKS = 96
_TRUST_STEPS = 15
_KIND_STEPS = 40
_KIND_DEVIATION = 4.0  # How far a kind's outputs are expected to lie from the shared head's.
# The network has seen these tasks, and none of them is shifted. So the hyper-prior pays for moving
# however many they are, and keeps weight on priors that only other tasks will need.
_PRICE_OF_MOVING = 0.02
_LEAST_LEAD = 0.1


@dataclass(frozen=True, eq=False)
class _MemberOutputs:
    """What the members make of a batch's queries. Outputs are (tasks, members, outputs, rows)."""

    fits: ClosedFormFits
    support: Support
    queries: Support
    recipe: Tensor
    means: Tensor  # The outputs of the closed forms' prior means.
    moves: Tensor  # What fitting the support adds to those, before the gain.


@torch.no_grad()
def learn_hyper_prior(model: MetaModel, tasks: PackedTasks, stage: Stage, seed: int) -> None:
    """Fill in the family's part of the prior's mean."""
    weights = model.gaussian.named(model.gaussian.prior_mean.detach())
    for name, value in weights.items():
        if name.startswith("family."):  # A checkpoint may have brought earlier values.
            value.zero_()
    if family.KINDS not in weights:
        _learn_trust(model, weights, list(_member_outputs(model, weights, tasks, stage, seed)))
        return
    if len(tasks) < 2:
        return
    # Kinds would look better than they are on the tasks that they were learned from.
    for_kinds = tasks.take(np.arange(0, len(tasks), 2))
    for_trust = tasks.take(np.arange(1, len(tasks), 2))
    _learn_kinds(model, weights, for_kinds, stage, seed, _random_kinds(weights, seed))
    _learn_trust(model, weights, list(_member_outputs(model, weights, for_trust, stage, seed)))
    _learn_kinds(model, weights, tasks, stage, seed, None)


def has_learned_kinds(model: MetaModel) -> bool:
    """Return whether `learn_hyper_prior` has found kinds for this model."""
    kinds = model.gaussian.named(model.gaussian.prior_mean).get(family.KINDS)
    return kinds is not None and bool(kinds.any().cpu())


@torch.no_grad()
def with_kinds_of(model: MetaModel, tasks: PackedTasks, stage: Stage) -> Tensor:
    """Return a copy of the prior's mean, whose kinds are learned anew from these tasks alone."""
    flat = model.gaussian.prior_mean.detach().clone()
    weights = model.gaussian.named(flat)
    _learn_kinds(model, weights, tasks, stage, 0, _random_kinds(weights, 0))
    return flat


def _random_kinds(weights: Weights, seed: int) -> Tensor:
    kinds = weights[family.KINDS]
    return normal(seed, *kinds.shape, like=kinds) / 4


def _batches(model: MetaModel, tasks: PackedTasks, stage: Stage, seed: int) -> Iterator[Batch]:
    """Return batches of the first tasks, few enough to keep the members' outputs in memory."""
    assert isinstance(model.learner, FamilyLearner)
    rows = np.minimum(tasks.n_query, _MOST_QUERIES)
    if model.learner.means:  # Kinds are learned from the supports too.
        rows = rows + tasks.n_support
    totals = np.cumsum(rows * tasks.n_classes) * len(model.learner.names)
    tasks = tasks.take(np.arange(max(1, int(np.searchsorted(totals, _MOST_OUTPUTS)))))
    return cut_batches(
        tasks, stage, model.costs(tasks), model.has_per_task_labels, seed, _MOST_QUERIES
    )


def _supports_and_queries(model: MetaModel, weights: Weights, batch: Batch) -> Iterator[Support]:
    """Yield a batch's supports, and then its queries in the same form."""
    for rows in (batch.support, batch.query):
        (inputs,) = model.network.inputs(weights, batch, rows.index, as_rows=True)
        yield Support.of(replace(batch, support=rows), inputs, model.network.like)


def _member_outputs(
    model: MetaModel, weights: Weights, tasks: PackedTasks, stage: Stage, seed: int
) -> Iterator[_MemberOutputs]:
    """Adapt every member to the tasks, and yield their outputs batch by batch."""
    network = model.network
    assert isinstance(model.learner, FamilyLearner)
    # No task is certified here, so none needs rows kept out.
    learner = replace(model.learner, recipe=replace(model.learner.recipe, holdout=0.0))
    is_led_by_recipe = network.by_cosine and separates_classes(network.body.module)
    n_tasks = _MOST_TASKS // 4 if is_led_by_recipe else _MOST_TASKS
    tasks = tasks.take(np.arange(min(len(tasks), n_tasks)))
    for batch in _batches(model, tasks, stage, seed):
        support, queries = _supports_and_queries(model, weights, batch)
        views = learner.compute_views(network, weights, support.inputs)
        recipe = learner.adapt_recipe(network, weights, support, views).weights
        fits = learner.fit_closed_forms(network, weights, support, views)
        views = learner.compute_views(network, weights, queries.inputs)
        recipe_outputs = network.outputs(
            recipe, queries.inputs if network.body_adapts else views[0]
        )
        yield _MemberOutputs(  # The large tensors that learning does not need are dropped.
            replace(fits, means=[], moves=[]),
            replace(support, inputs=network.like),
            replace(queries, inputs=network.like),
            recipe_outputs.mT.unsqueeze(1),
            apply_heads(fits.means, views),
            apply_heads(fits.moves, views),
        )


def _learn_trust(model: MetaModel, weights: Weights, batches: list[_MemberOutputs]) -> None:
    """Learn, in place, the members' prior weights, temperature and gains, and the usual lead."""
    network = model.network
    learner = model.learner
    assert isinstance(learner, FamilyLearner)
    log_start = learner.log_hyper_prior(weights)
    names = (family.LOG_WEIGHTS, family.LOG_TEMPERATURE, family.LOG_GAINS)
    trained = {name: weights[name].clone() for name in names}
    common_gain = network.like.new_zeros(1)

    def with_common_gain() -> Weights:
        return trained | {family.LOG_GAINS: trained[family.LOG_GAINS] + common_gain}

    def query_losses(batch: _MemberOutputs) -> Tensor:
        gains = learner.gains(network, with_common_gain(), batch.support)
        outputs = torch.cat([batch.recipe, torch.addcmul(batch.means, gains, batch.moves)], dim=1)
        mixed = mixture(network, learner.log_trust(trained, batch.fits), outputs)
        return batch.queries.loss(network.likelihood, mixed.mT)

    def objective() -> Tensor:
        loss = torch.cat([query_losses(batch) for batch in batches]).mean()
        if not isinstance(network.likelihood, Categorical):  # As nats, whatever the noise.
            loss = (loss + 1e-6).log() / 2
        moved = _distance_moved(log_start, learner.log_hyper_prior(trained), learner)
        moved = moved + trained[family.LOG_TEMPERATURE].square().sum()
        moved = moved + (trained[family.LOG_GAINS].square().sum() + common_gain.square().sum()) / 8
        return loss + _PRICE_OF_MOVING * moved

    _minimise(objective, [*trained.values(), common_gain], _TRUST_STEPS)
    for name, value in with_common_gain().items():
        weights[name].copy_(value)
    leads = torch.cat([learner.lead_of_others(batch.fits) for batch in batches])
    weights[family.USUAL_LEAD].copy_(leads.quantile(0.95).clamp_min(_LEAST_LEAD))


def _distance_moved(log_start: Tensor, log_now: Tensor, learner: FamilyLearner) -> Tensor:
    """Return the weighted KL that the hyper-prior pays for having left its start."""
    if not learner.means:  # The last layer flatters the very classes that it was trained on.
        return 10 * _kl(log_start, log_now)
    # Moving among the learned members is cheap: which kinds exist is for the tasks to say.
    between = _kl(_two_shares(log_start, learner), _two_shares(log_now, learner))
    return between + _kl(log_start, log_now) / 10


def _two_shares(log_weights: Tensor, learner: FamilyLearner) -> Tensor:
    """Return the log of the learned members' total weight, and of any others'."""
    groups = log_weights.tensor_split([learner.n_learned], dim=1)
    return torch.stack([group.logsumexp(1) for group in groups if group.shape[1]], dim=1)


def _kl(log_start: Tensor, log_now: Tensor) -> Tensor:
    return (log_start.exp() * (log_start - log_now)).sum()


def _learn_kinds(
    model: MetaModel,
    weights: Weights,
    tasks: PackedTasks,
    stage: Stage,
    seed: int,
    start: Tensor | None,
) -> None:
    """Learn, in place, a mixture of heads, one of which explains all rows of a task.

    ``start`` holds the first offsets, for centred and scaled features. With None, learning goes
    on from the present kinds.
    """
    network = model.network
    batches = _whole_tasks(model, weights, tasks, stage, seed)
    rows = torch.cat([features.flatten(0, 1) for features, _, _ in batches])
    centre = rows.mean(0)
    # In these units an offset of norm 1 moves an output by about 1, which suits the optimizer.
    unit = (rows - centre).square().sum(1).mean().clamp_min(1e-12).rsqrt()
    kinds = weights[family.KINDS]
    if start is None:
        slopes = kinds[..., :-1]
        start = torch.cat([slopes / unit, kinds[..., -1:] + slopes @ centre[:, None]], dim=3)
    log_noise = network.like.new_zeros(())

    def offsets() -> Tensor:
        slopes = start[..., :-1] * unit
        return torch.cat([slopes, start[..., -1:] - slopes @ centre[:, None]], dim=3)

    def objective() -> Tensor:
        heads = weights[HEAD].unsqueeze(1) + offsets()
        total = start.square().sum() / (2 * _KIND_DEVIATION**2) + log_noise.square()
        for features, targets, is_labelled in batches:
            outputs = apply_heads([heads.expand(len(features), -1, -1, -1)], [features])
            losses = network.likelihood.losses(outputs, targets, 2, log_noise.exp() + 1e-4)
            total = total - (-(losses * is_labelled).sum(2)).logsumexp(1).sum()
        return total / len(rows)

    _minimise(objective, [start, log_noise], _KIND_STEPS)
    kinds.copy_(offsets())


def _whole_tasks(
    model: MetaModel, weights: Weights, tasks: PackedTasks, stage: Stage, seed: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Join supports and queries, and return each batch's features, targets and label mask."""
    learner = model.learner
    assert isinstance(learner, FamilyLearner)
    batches = []
    for batch in _batches(model, tasks, stage, seed):
        halves = list(_supports_and_queries(model, weights, batch))
        features = [learner.compute_views(model.network, weights, h.inputs)[0] for h in halves]
        targets = torch.cat([half.targets for half in halves], dim=1).mT.unsqueeze(1)
        is_labelled = torch.cat([half.is_labelled for half in halves], dim=1).mT
        batches.append((torch.cat(features, dim=1), targets, is_labelled))
    return batches


def _minimise(objective: Callable[[], Tensor], values: list[Tensor], steps: int) -> None:
    """Move the values, in place, to the best point that L-BFGS tries.

    That need not be its last one: a line search that meets a NaN runs on to absurd values.
    """
    best = [value.clone() for value in values]
    least_loss = math.inf
    optimizer = torch.optim.LBFGS(
        [value.requires_grad_() for value in values], max_iter=steps, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        nonlocal best, least_loss
        optimizer.zero_grad()
        loss = objective()
        loss.backward()
        loss = loss.detach().cpu()
        if loss <= least_loss:
            best, least_loss = [value.detach().clone() for value in values], float(loss)
        return loss

    optimizer.step(closure)
    for value, best_value in zip(values, best, strict=True):
        value.requires_grad_(False).copy_(best_value)
