"""Meta-learning a family's hyper-prior, on the prior's tasks, once the network is trained."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..adaptation.model import MetaModel
from ..learners import family
from ..learners.family import FamilyLearner, Members, apply_heads, mixture
from ..likelihoods import Categorical
from ..networks.batch import Batch, Stage, Support, cut_batches
from ..networks.body import Weights
from ..networks.modules import separates_classes
from ..networks.network import HEAD
from ..networks.runtime import normal
from ..tasks.packed import PackedTasks

_QUERIES = 32
_MOST_OUTPUTS = 2**20
_MOST_TRIALS = 96
_STEPS = 15
_KIND_STEPS = 40
_KIND_DEVIATION = 4.0  # Of an output, around the shared head's.
# The network has seen these tasks, and none of them is shifted. So the hyper-prior pays for moving
# however many they are, and keeps weight on priors that only other tasks will need.
_PRICE_OF_MOVING = 0.02
_LEAST_LEAD = 0.1


@dataclass(frozen=True, eq=False)
class _Trial:
    """What the members make of a batch's queries. Outputs are (tasks, members, outputs, rows)."""

    members: Members
    support: Support
    queries: Support
    recipe: Tensor
    means: Tensor
    moves: Tensor


@torch.no_grad()
def learn_hyper_prior(model: MetaModel, tasks: PackedTasks, stage: Stage, seed: int) -> None:
    """Fill in the family's part of the prior's mean."""
    weights = model.gaussian.named(model.gaussian.prior_mean.detach())
    for name, value in weights.items():
        if name.startswith("family."):  # A checkpoint may have brought earlier values.
            value.zero_()
    if family.KINDS not in weights:
        _learn_trust(model, weights, list(_trials(model, weights, tasks, stage, seed)))
        return
    if len(tasks) < 2:
        return
    # Kinds would look better than they are on the tasks that they were learned from.
    first, second = (tasks.take(np.arange(start, len(tasks), 2)) for start in (0, 1))
    kinds = weights[family.KINDS]
    _learn_kinds(model, weights, first, stage, seed, normal(seed, *kinds.shape, like=kinds) / 4)
    _learn_trust(model, weights, list(_trials(model, weights, second, stage, seed)))
    _learn_kinds(model, weights, tasks, stage, seed, None)


def _batches(model: MetaModel, tasks: PackedTasks, stage: Stage, seed: int) -> Iterator[Batch]:
    """No more than a bounded number of the members' outputs."""
    assert isinstance(model.learner, FamilyLearner)
    rows = np.minimum(tasks.n_query, _QUERIES) + (tasks.n_support if model.learner.means else 0)
    totals = np.cumsum(rows * tasks.n_classes) * len(model.learner.names)
    tasks = tasks.take(np.arange(max(1, int(np.searchsorted(totals, _MOST_OUTPUTS)))))
    return cut_batches(tasks, stage, model.costs(tasks), model.has_per_task_labels, seed, _QUERIES)


def _both_parts(model: MetaModel, weights: Weights, batch: Batch) -> Iterator[Support]:
    """The supports, and then the queries in the same form."""
    for rows in (batch.support, batch.query):
        (inputs,) = model.network.inputs(weights, batch, rows.index, as_rows=True)
        yield Support.of(replace(batch, support=rows), inputs, model.network.like)


def _trials(
    model: MetaModel, weights: Weights, tasks: PackedTasks, stage: Stage, seed: int
) -> Iterator[_Trial]:
    network = model.network
    assert isinstance(model.learner, FamilyLearner)
    # No task is certified here, so none needs rows kept out.
    learner = replace(model.learner, recipe=replace(model.learner.recipe, holdout=0.0))
    is_led_by_recipe = network.by_cosine and separates_classes(network.body.module)
    n_trials = _MOST_TRIALS // 4 if is_led_by_recipe else _MOST_TRIALS
    tasks = tasks.take(np.arange(min(len(tasks), n_trials)))
    for batch in _batches(model, tasks, stage, seed):
        support, queries = _both_parts(model, weights, batch)
        views = learner.look(network, weights, support.inputs)
        recipe = learner.adapt_recipe(network, weights, support, views).weights
        members = learner.members(network, weights, support, views)
        views = learner.look(network, weights, queries.inputs)
        first = network.outputs(recipe, queries.inputs if network.body_adapts else views[0])
        yield _Trial(
            replace(members, means=[], moves=[]),
            replace(support, inputs=network.like),
            replace(queries, inputs=network.like),
            first.mT.unsqueeze(1),
            apply_heads(members.means, views),
            apply_heads(members.moves, views),
        )


def _learn_trust(model: MetaModel, weights: Weights, trials: list[_Trial]) -> None:
    network = model.network
    learner = model.learner
    assert isinstance(learner, FamilyLearner)
    start = learner.log_hyper_prior(weights)
    names = (family.LOG_WEIGHTS, family.LOG_TEMPERATURE, family.LOG_GAINS)
    own = {name: weights[name].clone() for name in names}
    common_gain = network.like.new_zeros(1)

    def settings() -> Weights:
        return own | {family.LOG_GAINS: own[family.LOG_GAINS] + common_gain}

    def losses(trial: _Trial) -> Tensor:
        gains = learner.gains(network, settings(), trial.support)
        outputs = torch.cat([trial.recipe, torch.addcmul(trial.means, gains, trial.moves)], dim=1)
        mixed = mixture(network, learner.log_trust(own, trial.members), outputs)
        return trial.queries.loss(network.likelihood, mixed.mT)

    def objective() -> Tensor:
        loss = torch.cat([losses(trial) for trial in trials]).mean()
        if not isinstance(network.likelihood, Categorical):  # As nats, whatever the noise.
            loss = (loss + 1e-6).log() / 2
        now = learner.log_hyper_prior(own)
        if learner.means:  # Which kinds exist is for the tasks to say.
            moved = _kl(_two_shares(start, learner), _two_shares(now, learner))
            moved = moved + _kl(start, now) / 10
        else:  # The last layer flatters the very classes that it was trained on.
            moved = 10 * _kl(start, now)
        moved = moved + own[family.LOG_TEMPERATURE].square().sum()
        moved = moved + (own[family.LOG_GAINS].square().sum() + common_gain.square().sum()) / 8
        return loss + _PRICE_OF_MOVING * moved

    _minimise(objective, [*own.values(), common_gain], _STEPS)
    for name, value in settings().items():
        weights[name].copy_(value)
    leads = torch.cat([learner.lead_of_others(trial.members) for trial in trials])
    weights[family.USUAL_LEAD].copy_(leads.quantile(0.95).clamp_min(_LEAST_LEAD))


def _two_shares(log_weights: Tensor, learner: FamilyLearner) -> Tensor:
    """Of the learned members and of any others, as logarithms."""
    parts = log_weights.tensor_split([learner.n_learned], dim=1)
    return torch.stack([part.logsumexp(1) for part in parts if part.shape[1]], dim=1)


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
    """A mixture of heads, one of which explains all rows of a task. None goes on from the last."""
    network = model.network
    learner = model.learner
    assert isinstance(learner, FamilyLearner)
    batches = []
    for batch in _batches(model, tasks, stage, seed):
        parts = list(_both_parts(model, weights, batch))
        features = torch.cat([learner.look(network, weights, p.inputs)[0] for p in parts], dim=1)
        targets = torch.cat([part.targets for part in parts], dim=1).mT.unsqueeze(1)
        is_labelled = torch.cat([part.is_labelled for part in parts], dim=1).mT
        batches.append((features, targets, is_labelled))
    rows = torch.cat([features.flatten(0, 1) for features, _, _ in batches])
    centre = rows.mean(0)
    # In these units an offset of norm 1 moves an output by about 1, which suits the optimizer.
    unit = (rows - centre).square().sum(1).mean().clamp_min(1e-12).rsqrt()
    kinds = weights[family.KINDS]
    if start is None:
        start = torch.cat(
            [kinds[..., :-1] / unit, kinds[..., -1:] + kinds[..., :-1] @ centre[:, None]], 3
        )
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


def _minimise(objective: Callable[[], Tensor], values: list[Tensor], steps: int) -> None:
    """In place. Values that do not stay finite are put back."""
    before = [value.clone() for value in values]
    optimizer = torch.optim.LBFGS(
        [value.requires_grad_() for value in values], max_iter=steps, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = objective()
        loss.backward()
        return loss

    optimizer.step(closure)
    has_failed = not all(bool(value.isfinite().all()) for value in values)
    for value, old in zip(values, before, strict=True):
        value.requires_grad_(False)
        if has_failed:
            value.copy_(old)
