"""Building a fit's model. Whatever this learns from data, it learns from the known tasks alone."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..data.fingerprints import mix
from ..data.row_format import RowFormat
from ..learners.base import Context
from ..learners.bayes import BayesLearner, count_latents
from ..learners.family import MOST_FEATURES, FamilyLearner
from ..learners.head import UsersLearner, check_learner
from ..learners.linear import LinearLearner
from ..learners.model import MetaModel
from ..learners.partnered import PartneredLearner
from ..learners.remembering import MemoryLearner
from ..networks.batch import rows_as_tensor
from ..networks.body import Body, InputForm
from ..networks.depths import find_layers
from ..networks.likelihoods import likelihood_of
from ..networks.memory import Memory, MemoryShape
from ..networks.modules import UnitRows, are_sets, default_module
from ..networks.network import Network
from ..networks.probing import (
    check_module,
    choose_task_strategy,
    find_input_form,
    make_body,
    private_module,
)
from ..networks.runtime import PrivateRandomness, SeedUse, derive_seed
from ..tasks.frames import FrameEncoder
from ..tasks.targets import Amounts, Numbers, Target
from . import auto
from .plan import Plan
from .remembering import memory_shape
from .training_set import TrainingSet

_MOST_SAMPLED_VALUES = 2**23


@dataclass(frozen=True, eq=False)
class Blueprint:
    """A Blueprint holds all that it takes, besides the plan, to build a model again."""

    row_format: RowFormat
    input_form: InputForm
    target: Target
    seed: int
    head_init: str
    # Among the tasks that may inform the model:
    smallest_task: int  # In rows.
    typical_support: float | None  # The median size.
    # The names of the body's layers on whose inputs a family of priors rests.
    layers: tuple[str, ...] = ()
    memory: MemoryShape | None = None
    frames: FrameEncoder | None = None  # Turns the user's rows into those of `row_format`.
    limits_steps: bool = False  # Formats 1 to 3 lack this, and were certified without the limit.
    blurs: bool = False  # Likewise, without noise on their heads.
    pools_classes: bool = False  # Likewise, with a function for each of many classes.
    is_linear: bool = False  # The head reads the columns themselves.

    def completing(self, plan: Plan) -> Plan:
        """Return an estimator's plan with the learner that its fit chose."""
        if self.is_linear:
            return plan.as_linear()
        return plan if self.memory is None else plan.with_memory()


def users_module(plan: Plan, seed: int) -> nn.Module | None:
    """Return a private instance of the user's module, or None if the plan has no module."""
    if plan.network.module is None:
        return None
    seed = derive_seed(seed, SeedUse.INIT)
    return private_module(plan.network.module, plan.network.module_params, seed)


def built_in_module(
    plan: Plan, shape: tuple[int, ...], seed: int, memory: MemoryShape | None
) -> nn.Module:
    """Return a new perceptron or CNN for rows of this shape, with weights drawn from the seed."""
    if isinstance(plan.learner, LinearLearner):
        return nn.Identity()
    if isinstance(plan.learner, MemoryLearner) and memory is not None and memory.reads_sets:
        return UnitRows(shape[0]).eval()
    with PrivateRandomness(derive_seed(seed, SeedUse.INIT)):
        is_bare = isinstance(plan.learner, BayesLearner)  # Its members have networks of their own.
        module = default_module(shape, plan.needs_smooth_body, plan.network.module_params, is_bare)
    return module.eval()


def choose_memory(
    plan: Plan, data: TrainingSet, rows: Tensor, target: Target
) -> MemoryShape | None:
    """Return the shape of the fit's memory, or None if it is to have none."""
    is_asked_for = isinstance(plan.learner, MemoryLearner)
    if not (is_asked_for or plan.may_remember):
        return None
    if isinstance(plan.learner, FamilyLearner) and data.row_format.shape[0] >= MOST_FEATURES:
        return None  # The rows are too wide for a family that it could join.
    if obstacle := auto.obstacle_to_memory(data, target):
        if is_asked_for:
            raise ValueError(f"base_learner='memory' {obstacle}, or use base_learner='auto'.")
        return None
    assert target.n_outputs is not None
    reads_sets = are_sets(rows)
    if is_asked_for or auto.memory_pays(data, target.n_outputs, reads_sets):
        return memory_shape(data, target.n_outputs, reads_sets)
    return None


def build(
    plan: Plan,
    module: nn.Module | None,
    data: TrainingSet,
    rows: Tensor,
    target: Target,
    seed: int,
    memory: MemoryShape | None,
) -> tuple[MetaModel, nn.Module, Blueprint]:
    """Build the untrained model, and return it with its module and its blueprint.

    ``module`` is the user's, or None for a built-in one. ``rows`` are from `sample_rows`.
    """
    has_prior = len(data.prior) > 0
    channels_last = data.row_format.channels_last and module is not None
    blurs = memory.reads_sets if memory else has_prior and _blurs(plan, rows, target)
    if module is None:
        module = built_in_module(plan, data.row_format.shape, seed, memory)
        calibrate = getattr(module, "calibrate", None)
        if has_prior and calibrate is not None:
            calibrate(rows.float(), data.has_same_classes())
    probe = rows[:6]
    form = find_input_form(module, probe, channels_last)
    body, width = make_body(module, form, probe, derive_seed(seed, SeedUse.INIT))
    check_module(plan.network.module, body, probe[:2])
    blueprint = Blueprint(
        data.row_format,
        form,
        target,
        seed,
        head_init=auto.head_init(plan.network.head_init, target.n_outputs is not None, module),
        layers=find_layers(body, probe) if plan.learner.reads_rows else (),
        smallest_task=data.smallest_task(),
        typical_support=data.typical_support(),
        memory=memory,
        limits_steps=True,
        blurs=blurs,
        pools_classes=True,
        is_linear=isinstance(plan.learner, LinearLearner),
    )
    partner = None
    if isinstance(plan.learner, PartneredLearner):
        partner, _, _ = build(plan.for_partner(), None, data, rows, target, seed, memory)
    square_norm = _mean_square_norm(body, rows[:64]) if has_prior else width
    model = assemble(plan, blueprint, body, width, math.sqrt(square_norm + 1), partner)
    try_out(plan, model, probe)
    return model, module, blueprint


def _blurs(plan: Plan, rows: Tensor, target: Target) -> bool:
    """Return whether a head would show the prior's kind of rows, and noise on it can hide them.

    Where each task has classes of its own, their few rows are all that a head knows.
    """
    head_reads_columns = plan.network.module is None and not plan.adapts_body
    can_blur = plan.may_blur and plan.learner.can_blur and target.n_outputs is not None
    return head_reads_columns and can_blur and are_sets(rows)


def assemble(
    plan: Plan,
    blueprint: Blueprint,
    body: Body,
    width: int,
    feature_norm: float = 1.0,
    partner: MetaModel | None = None,
) -> MetaModel:
    """Put a head and the plan's learner on a body that gives ``width`` features."""
    target = blueprint.target
    if isinstance(target, Amounts) and not isinstance(plan.learner, BayesLearner):
        raise ValueError("Counts and amounts need base_learner='bayes'. Or model them as numbers.")
    if partner is None and isinstance(plan.learner, PartneredLearner):
        partner = _blank_partner(plan.for_partner(), blueprint)
    network = Network(
        body,
        width,
        target.n_outputs,
        likelihood_of(target),
        plan.network.adapt_params,
        unit_inputs=plan.learner.bounds_weights,
        by_cosine=blueprint.head_init == "cosine",
        memory=_empty_memory(blueprint, width) if isinstance(plan.learner, MemoryLearner) else None,
        partner=partner,
        blurs=blueprint.blurs,
    )
    from_prototypes = blueprint.head_init != "learned"
    context = Context(
        network,
        blueprint.seed,
        from_prototypes,
        blueprint.typical_support,
        blueprint.layers,
        blueprint.limits_steps,
        blueprint.pools_classes,
    )
    learner = auto.with_inner_lr(plan.learner.prepared(context), blueprint.smallest_task)
    with PrivateRandomness(derive_seed(blueprint.seed, SeedUse.LEARNER)):
        return MetaModel(network, learner, target, feature_norm)


def _blank_partner(plan: Plan, blueprint: Blueprint) -> MetaModel:
    """Return a partner of the right shape, for stored weights to be loaded into."""
    module = built_in_module(plan, blueprint.row_format.shape, blueprint.seed, blueprint.memory)
    body, width = make_body(module, blueprint.input_form, probe_rows(blueprint), 0)
    return assemble(plan, blueprint, body, width)


def _empty_memory(blueprint: Blueprint, width: int) -> Memory:
    n_latents = count_latents(blueprint.target.n_outputs)
    assert blueprint.memory is not None and n_latents is not None
    with PrivateRandomness(derive_seed(blueprint.seed, SeedUse.MEMORY)):
        return Memory(blueprint.memory, width, n_latents)


def try_out(plan: Plan, model: MetaModel, probe: Tensor) -> None:
    """Run the model on the probe rows, to choose how it batches tasks that differ in weights.

    Also check a user's learner, and refuse one that leaks.
    """
    network = model.network
    if network.body.names and (network.body_adapts or plan.posterior.predictor == "gibbs"):
        order = model.learner.derivative_order if network.body_adapts else 0
        choose_task_strategy(network.body, probe, order)
    if isinstance(model.learner, UsersLearner):
        if isinstance(model.target, Numbers):
            kind = "numbers"
        else:
            kind = "per_task" if model.has_per_task_labels else "shared"
        check_learner(model.learner.head, target=kind, n_features=network.width)


def probe_rows(blueprint: Blueprint) -> torch.Tensor:
    """Return two made-up rows in a model's format, the same in every release."""
    shape = (2, *blueprint.row_format.shape)
    top_bytes = mix(np.arange(np.prod(shape))) >> np.uint64(56)
    numbers = top_bytes.reshape(shape).astype(np.int64)
    if blueprint.input_form.integers:
        return torch.from_numpy(numbers % 2)
    return torch.from_numpy(numbers / 128 - 1)


@torch.no_grad()
def _mean_square_norm(body: Body, rows: Tensor) -> float:
    """Return the mean squared length of the rows' features, at the initial weights."""
    weights = {name: value[None] for name, value in body.initial_weights().items()}
    return float(body.shared(weights, body.encode(rows)).square().sum(1).mean())


def sample_rows(data: TrainingSet) -> Tensor:
    """Return some rows of the prior's tasks; without those, any rows, only to try the module on."""
    packed = data.sample() if len(data.prior) else data.store.take(np.zeros(1, int))
    shuffled = np.random.default_rng(0).permutation(np.unique(packed.index))
    count = max(8, _MOST_SAMPLED_VALUES // int(np.prod(data.row_format.shape)))
    return rows_as_tensor(packed.rows, shuffled[:count], torch.device("cpu"))
