"""A Gibbs hyper-posterior over a finite family of priors (after Friedman and Meir 2023).

The first member is the learned prior, under the paper's recipe. Each other one is a Gaussian prior
on a linear head: it has a view of the rows, a mean and a width, and adapts in closed form. Members
are trusted by their leave-one-out error on the support, and the prediction is their mixture.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from ..likelihoods import Categorical, Outputs
from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.depths import MOST_HIDDEN_VALUES, view_names, views_of
from ..networks.modules import separates_classes
from ..networks.network import HEAD, Network
from .base import Adapted, Context, Learner
from .variational import VariationalLearner

# Meta-learned on the prior's tasks. All start at zero.
LOG_WEIGHTS = "family.log_weights"
LOG_TEMPERATURE = "family.log_temperature"
LOG_GAINS = "family.log_gains"
USUAL_LEAD = "family.usual_lead"
KINDS = "family.kinds"  # Offsets from the shared head.

_PENALTIES = {"narrowest": 30.0, "narrow": 3.0, "wide": 0.3, "widest": 0.03}
_STAND_IN = 1  # The recipe has no leave-one-out error, and takes that of this closed form.
_LEAD_OF_SEPARATING = 0.8  # A recipe that separates classes beats each closed form on its features.
_N_KINDS = 4
_LARGEST_KIND = 2**16
_WIDEST = 2**14
_NATS_PER_ROW = 0.3
_LEAST_ERROR = 0.01
_LEFT_BELOW = 0.2
_TRUST, _HEADS, _RECIPE = "family.trust", "family.heads.", "recipe."


@dataclass(frozen=True, eq=False)
class Members:
    """The closed forms on a batch. Heads have shape (tasks, members, outputs, width + 1)."""

    means: list[Tensor]  # One for each view.
    moves: list[Tensor]
    errors: Tensor  # (tasks, members): leave-one-out, squared. The recipe's comes first.
    sizes: Tensor  # (tasks, 1)
    caution: Tensor  # (tasks, 1): the power that the hyper-prior is raised to.


@dataclass(frozen=True)
class FamilyLearner(Learner):
    recipe: VariationalLearner
    is_optional: bool  # Whether very wide rows get the recipe alone, which keeps them sparse.
    layers: tuple[str, ...] = ()
    views: tuple[str, ...] = ()
    means: tuple[str, ...] = ()  # The learned ones, which rest on the features.

    reads_rows = True
    trained_by = "family"

    @property
    def step_size(self) -> float | None:
        return self.recipe.step_size

    @property
    def copies(self) -> int:
        return self.recipe.copies

    @property
    def values_per_row(self) -> int:
        return MOST_HIDDEN_VALUES * len(self.layers) // 4

    @property
    def names(self) -> list[str]:
        sources = [*self.means, *self.views]
        return ["learned prior", *(f"{name}: {width}" for name in sources for width in _PENALTIES)]

    @property
    def n_learned(self) -> int:
        """The first so many members rest on all that was meta-learned."""
        return 1 + len(_PENALTIES) * max(1, len(self.means))

    def description(self) -> dict[str, np.ndarray]:
        """Of each member, for the user."""
        is_learned = np.arange(len(self.names)) < self.n_learned
        return {"priors": np.array(self.names), "is_learned": is_learned}

    def prepared(self, context: Context) -> Learner:
        network = context.network
        if self.is_optional and network.width > _WIDEST:
            return self.recipe.prepared(context)
        means = ["learned mean"] if network.n_outputs else []
        if means and (network.n_outputs or 0) * network.width <= _LARGEST_KIND:
            means += [f"kind {number + 1}" for number in range(_N_KINDS)]
        # Hidden units are all positive, so their directions favour the classes with most rows.
        layers = () if network.by_cosine else tuple(context.layers)
        return replace(
            self,
            recipe=self.recipe.prepared(context),
            layers=layers,
            views=tuple(view_names(network.body, layers)),
            means=tuple(means),
        )

    def initial_weights(self, network: Network, feature_norm: float) -> dict[str, Tensor]:
        count = len(self.names)
        shapes = {
            LOG_WEIGHTS: [count],
            LOG_GAINS: [count - 1],
            LOG_TEMPERATURE: [1],
            USUAL_LEAD: [1],
        }
        if len(self.means) > 1:
            shapes[KINDS] = [_N_KINDS, network.n_outputs or 0, network.width + 1]
        own = {name: torch.zeros(shape) for name, shape in shapes.items()}
        return self.recipe.initial_weights(network, feature_norm) | own

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        if train:  # The network learns under the recipe alone, from its usual inputs.
            return self.recipe.adapt(network, weights, support, train)
        views = self.look(network, weights, support.inputs)
        recipe = self.adapt_recipe(network, weights, support, views)
        support, _ = self.recipe.split(support)
        members = self.members(network, weights, support, views)
        log_trust = self.log_trust(weights, members)
        gains = self.gains(network, weights, support).split([m.shape[1] for m in members.moves], 1)
        own = {_TRUST: log_trust} | {_RECIPE + n: recipe.weights[n] for n in network.adapted}
        for number, parts in enumerate(zip(members.means, gains, members.moves, strict=True)):
            own[f"{_HEADS}{number}"] = torch.addcmul(*parts)
        return Adapted(weights | own, recipe.report | self._report(weights, members, log_trust))

    def without_support(self, network: Network, weights: Weights, support: Support) -> Adapted:
        """With no row to judge them by, the other priors get no say."""
        weights = self.recipe.without_support(network, weights, support).weights
        return Adapted(weights | {_RECIPE + name: weights[name] for name in network.adapted})

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        if _RECIPE + HEAD not in weights:  # In training.
            return self.recipe.predict(network, weights, inputs)
        views = self.look(network, weights, inputs)
        own = weights | {name: weights[_RECIPE + name] for name in network.adapted}
        first = network.outputs(own, inputs if network.body_adapts else views[0])
        if _TRUST not in weights:
            return Outputs(first)
        heads = [weights[f"{_HEADS}{number}"] for number in range(len(views))]
        outputs = torch.cat([first.mT.unsqueeze(1), apply_heads(heads, views)], dim=1)
        return Outputs(mixture(network, weights[_TRUST], outputs).mT)

    def look(self, network: Network, weights: Weights, rows: Tensor) -> list[Tensor]:
        """The views (tasks, rows, width) of encoded rows (tasks, rows, ...)."""
        views = views_of(network.body, weights, self.layers, rows.flatten(0, 1))
        return [view.unflatten(0, rows.shape[:2]) for view in views]

    def adapt_recipe(
        self, network: Network, weights: Weights, support: Support, views: list[Tensor]
    ) -> Adapted:
        if not network.body_adapts:
            support = replace(support, inputs=views[0])
        adapted = self.recipe.adapt(network, weights, support, train=False)
        head = _masked(adapted.weights[HEAD], support)
        return replace(adapted, weights=adapted.weights | {HEAD: head})

    def members(
        self, network: Network, weights: Weights, support: Support, views: list[Tensor]
    ) -> Members:
        means = []
        moves = []
        errors = []
        for number, view in enumerate(views):
            heads = _means(weights if number == 0 and self.means else None, view, support)
            outputs = apply_heads([heads], [view])
            residuals = network.likelihood.residuals(outputs, support.targets.mT.unsqueeze(1), 2)
            if network.by_cosine:
                residuals = support.targets.mT.unsqueeze(1)
            solved, missed = ridge_path(
                view,
                residuals.flatten(1, 2).mT,
                support,
                [*_PENALTIES.values()],
                not network.by_cosine,
            )
            sources = heads.shape[1:3]
            solved = solved.unflatten(2, sources).transpose(1, 2).flatten(1, 2)
            means.append(heads.repeat_interleave(len(_PENALTIES), dim=1))
            moves.append(_equally_long(solved) if network.by_cosine else solved)
            errors.append(missed.unflatten(2, sources).sum(3).mT.flatten(1))
        sizes = support.is_labelled.sum(1)
        caution = torch.ones_like(sizes)
        if not self.means:  # A row that is alone in its class says nothing when it is left out.
            n_classes = support.targets.amax(1).sum(1, keepdim=True)
            caution = 1 + 2 / (1 + sizes - n_classes)
        stand_in = errors[0][:, _STAND_IN, None]
        if network.by_cosine and separates_classes(network.body.module):
            stand_in = _LEAD_OF_SEPARATING * errors[0].amin(1, keepdim=True)
        return Members(means, moves, torch.cat([stand_in, *errors], dim=1), sizes, caution)

    def log_hyper_prior(self, weights: Weights) -> Tensor:
        """(1, members). Before meta-learning, the recipe has half of the learned members' share."""
        n_others = len(self.names) - self.n_learned
        share = 0.8 if self.means else 0.4
        start = [share / 2] + [share / 2 / (self.n_learned - 1)] * (self.n_learned - 1)
        start += [(1 - share) / max(1, n_others)] * n_others
        offsets = weights[LOG_WEIGHTS]
        return (torch.from_numpy(np.log(start)).to(offsets) + offsets).log_softmax(1)

    def log_trust(self, weights: Weights, members: Members) -> Tensor:
        """(tasks, members): the hyper-posterior."""
        nats = _NATS_PER_ROW * members.sizes * (members.errors + _LEAST_ERROR).log()
        log_prior = members.caution * self.log_hyper_prior(weights)
        return (log_prior - nats / weights[LOG_TEMPERATURE].exp()).log_softmax(1)

    def gains(self, network: Network, weights: Weights, support: Support) -> Tensor:
        """(tasks, closed forms, 1, 1): from a fitted residual to an output."""
        gains = weights[LOG_GAINS].exp()[..., None, None]
        if not isinstance(network.likelihood, Categorical):
            return gains
        n_classes = support.masked(torch.zeros_like(support.targets[:, :1])).exp().sum(2)
        return gains * (2 + 2 * n_classes.log())[..., None, None]

    def lead_of_others(self, members: Members) -> Tensor:
        """(tasks,): the log of how much lower the least error is than the learned members'."""
        logs = (members.errors + _LEAST_ERROR).log()
        return logs[:, : self.n_learned].amin(1) - logs.amin(1)

    def _report(self, weights: Weights, members: Members, log_trust: Tensor) -> dict[str, Tensor]:
        trust = log_trust.exp()
        is_distrusted = trust[:, : self.n_learned].sum(1) < _LEFT_BELOW
        is_unusual = self.lead_of_others(members) > weights[USUAL_LEAD][0]
        return {
            "trust": trust,
            "initial_trust": (members.caution * self.log_hyper_prior(weights)).softmax(1),
            "leave_one_out_errors": members.errors,
            "has_left_prior": is_distrusted & is_unusual,
        }


def apply_heads(heads: list[Tensor], views: list[Tensor]) -> Tensor:
    """(tasks, members, outputs, rows), from each view's heads."""
    outputs = []
    for head, view in zip(heads, views, strict=True):
        flat = head.flatten(1, 2)
        values = torch.baddbmm(flat[..., -1:], flat[..., :-1], view.mT)
        outputs.append(values.unflatten(1, head.shape[1:3]))
    return torch.cat(outputs, dim=1)


def mixture(network: Network, log_trust: Tensor, outputs: Tensor) -> Tensor:
    """(tasks, outputs, rows): the log of the members' mean probabilities, or their mean number."""
    log_trust = log_trust[..., None, None]
    if isinstance(network.likelihood, Categorical):
        return (log_trust + outputs.log_softmax(2)).logsumexp(1)
    # Along an outer axis, the order of a sum would follow the number of rows, and show in answers.
    return (log_trust.exp() * outputs).movedim(1, 3).contiguous().sum(3)


def _means(learned: Weights | None, view: Tensor, support: Support) -> Tensor:
    """(tasks, means, outputs, width + 1): any that were ``learned``, and then zero."""
    n_tasks, _, n_outputs = support.targets.shape
    zero = _masked(view.new_zeros(n_tasks, n_outputs, view.shape[2] + 1), support).unsqueeze(1)
    if learned is None:
        return zero
    head = zero + learned[HEAD].unsqueeze(1)
    kinds = [head + learned[KINDS]] if KINDS in learned else []
    return torch.cat([head, *kinds, zero], dim=1)


def _masked(head: Tensor, support: Support) -> Tensor:
    """With a bias that hides the classes that a task is padded to."""
    if support.class_mask is None:
        return head
    return torch.cat([head[..., :-1], head[..., -1:] + support.class_mask.mT], dim=2)


def _equally_long(heads: Tensor) -> Tensor:
    """So that a class with one row can win against classes with many (Kang et al. 2020)."""
    lengths = heads.norm(dim=3, keepdim=True)
    return heads * (lengths.amax(2, keepdim=True) / lengths.clamp_min(1e-30))


def ridge_path(
    view: Tensor, residuals: Tensor, support: Support, penalties: Sequence[float], centred: bool
) -> tuple[Tensor, Tensor]:
    """Fit ``residuals`` (tasks, rows, outputs) from ``view`` (tasks, rows, width).

    Penalties are in units of the support's spread. Without ``centred`` there is no intercept.
    Returns heads (tasks, penalties, outputs, width + 1), whose last column is the bias, and each
    output's mean squared leave-one-out error (tasks, penalties, outputs).
    """
    centre = support.mean(view)
    spread = _mean_square(view - centre, support)
    # The floor keeps the rounding errors of a nearly constant view from being blown up.
    floor = (1e-10 if centred else 1e-4) * _mean_square(view, support) + 1e-30
    scale = (spread + floor).rsqrt()
    centre = centre * centred
    inputs = nn.functional.pad((view - centre) * scale, (0, 1), value=float(centred))
    inputs = inputs * support.is_labelled
    solve = _in_rows if inputs.shape[1] <= inputs.shape[2] else _in_columns
    solved, misses = solve(inputs, residuals * support.is_labelled, penalties)
    slopes = solved[..., :-1] * scale.unsqueeze(1)
    biases = solved[..., -1:] - slopes @ centre.mT.unsqueeze(1)
    errors = (misses.square() * support.row_weights.unsqueeze(1)).sum(2)
    return torch.cat([slopes, biases], dim=3), errors


def _in_rows(inputs: Tensor, targets: Tensor, penalties: Sequence[float]) -> tuple[Tensor, Tensor]:
    gram = (inputs @ inputs.mT).double()
    heads = []
    misses = []
    for penalty in penalties:
        inverse = _inverse(gram, penalty)
        duals = inverse @ targets.double()
        heads.append(duals.mT.to(inputs) @ inputs)
        misses.append(duals / inverse.diagonal(dim1=1, dim2=2).unsqueeze(2))
    return torch.stack(heads, 1), torch.stack(misses, 1).to(inputs)


def _in_columns(
    inputs: Tensor, targets: Tensor, penalties: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """The same answers, in time linear in the rows."""
    precise = inputs.double()
    gram = precise.mT @ precise
    heads = []
    misses = []
    for penalty in penalties:
        influences = precise @ _inverse(gram, penalty)
        heads.append(targets.double().mT @ influences)
        leverages = (influences * precise).sum(2, keepdim=True)
        misses.append((targets - precise @ heads[-1].mT) / (1 - leverages))
    return torch.stack(heads, 1).to(inputs), torch.stack(misses, 1).to(inputs)


def _inverse(gram: Tensor, penalty: float) -> Tensor:
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.inv_ex(gram + penalty * identity).inverse


def _mean_square(values: Tensor, support: Support) -> Tensor:
    return support.mean(values.square().sum(2, keepdim=True))
