"""A Gibbs hyper-posterior over a finite family of priors (after Friedman and Meir 2023).

The first member is the learned prior, adapted by the paper's variational *recipe*. Each other
one is a *closed form*: a Gaussian prior on a linear head, with a view of the rows, a mean and a
width, which adapts by ridge regression. Members are trusted by their leave-one-out error on the
support, and the prediction is their mixture.

A *kind* is a learned offset from the shared head that suits one cluster of tasks. Each kind is
the mean of some closed forms.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ..networks.batch import Support
from ..networks.body import Weights
from ..networks.depths import MOST_HIDDEN_VALUES, view_names, views_of
from ..networks.likelihoods import Categorical, Outputs
from ..networks.modules import separates_classes
from ..networks.network import HEAD, Network
from .base import Adapted, Context, Learner, identity_like
from .blurring import Blur, Kept, parts_of_rows
from .variational import VariationalLearner

# Meta-learned on the prior's tasks. All start at zero.
LOG_WEIGHTS = "family.log_weights"
LOG_TEMPERATURE = "family.log_temperature"
LOG_GAINS = "family.log_gains"
USUAL_LEAD = "family.usual_lead"  # The `lead_of_others` that the prior's tasks rarely exceed.
KINDS = "family.kinds"

# The ridge penalty of each width of prior.
_PENALTIES = {"narrowest": 30.0, "narrow": 3.0, "wide": 0.3, "widest": 0.03}
_STAND_IN = 1  # The recipe has no leave-one-out error, and takes that of this closed form.
_LEAD_OF_SEPARATING = 0.8  # A recipe that separates classes beats each closed form on its features.
_N_KINDS = 4
_MOST_WEIGHTS_OF_A_KIND = 2**16
MOST_FEATURES = 2**14
_NATS_PER_ROW = 0.3
_LEAST_ERROR = 0.01
_LEAST_TRUST = 1e-4
_DISTRUSTED_BELOW = 0.2  # The learned members count as distrusted if they share less trust.
# What adapted weights hold: the log of each member's trust, each view's heads, and the recipe's.
_TRUST = "family.trust"
_HEADS = "family.heads."
_RECIPE = "recipe."


@dataclass(frozen=True, eq=False)
class ClosedFormFits:
    """The closed forms fitted to a batch. Heads are (tasks, members, outputs, width + 1)."""

    means: list[Tensor]  # For each view, the heads that are its members' prior means.
    moves: list[Tensor]  # For each view, what ridge regression adds to those, before the gain.
    errors: Tensor  # (tasks, members): leave-one-out, squared. The recipe's comes first.
    sizes: Tensor  # (tasks, 1)
    # (tasks, 1): the hyper-prior's exponent. It is above 1 where classes have too few rows for
    # the leave-one-out errors to be trusted.
    caution: Tensor


@dataclass(frozen=True)
class FamilyLearner(Learner):
    """Adapts every member of a family of priors, and mixes them by the trust that each earns."""

    recipe: VariationalLearner  # The paper's way to adapt, which is the family's first member.
    is_optional: bool  # Whether very wide rows get the recipe alone, which keeps them sparse.
    layers: tuple[str, ...] = ()  # The body's layers whose inputs are views.
    views: tuple[str, ...] = ()  # The name of each view. The features come first.
    means: tuple[str, ...] = ()  # The name of each learned mean. These rest on the features.

    reads_rows = True
    trained_by = "family"
    # How much its blurred heads may show together, in units of what one such head does.
    allowance: ClassVar[float] = 1.0

    @property
    def inner_lr(self) -> float | None:
        return self.recipe.inner_lr

    @property
    def copies(self) -> int:
        return self.recipe.copies

    @property
    def values_per_row(self) -> int:
        return MOST_HIDDEN_VALUES * len(self.layers) // 4

    @property
    def can_blur(self) -> bool:
        return self.recipe.can_blur

    @property
    def names(self) -> list[str]:
        """The name of each member, in order."""
        names = ["learned prior"]
        for source in (*self.means, *self.views):
            names += [f"{source}: {width}" for width in _PENALTIES]
        return names

    @property
    def n_learned(self) -> int:
        """How many members rest on all that was meta-learned. They come first."""
        return 1 + len(_PENALTIES) * max(1, len(self.means))

    def description(self) -> dict[str, np.ndarray]:
        """Return, for the user, each member's name and whether it was learned."""
        is_learned = np.arange(len(self.names)) < self.n_learned
        return {"priors": np.array(self.names), "is_learned": is_learned}

    def prepared(self, context: Context) -> Learner:
        network = context.network
        if self.is_optional and network.width > MOST_FEATURES:
            return self.recipe.prepared(context)
        means = []
        if network.n_outputs:
            means.append("learned mean")
            if network.n_outputs * network.width <= _MOST_WEIGHTS_OF_A_KIND:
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
        n_members = len(self.names)
        shapes = {
            LOG_WEIGHTS: [n_members],
            LOG_GAINS: [n_members - 1],
            LOG_TEMPERATURE: [1],
            USUAL_LEAD: [1],
        }
        if len(self.means) > 1:
            shapes[KINDS] = [_N_KINDS, network.n_outputs or 0, network.width + 1]
        zeros = {name: torch.zeros(shape) for name, shape in shapes.items()}
        return self.recipe.initial_weights(network, feature_norm) | zeros

    def adapt(self, network: Network, weights: Weights, support: Support, train: bool) -> Adapted:
        if train:  # The network learns under the recipe alone, from its usual inputs.
            return self.recipe.adapt(network, weights, support, train)
        views = self.compute_views(network, weights, support.inputs)
        by_recipe = self.adapt_recipe(network, weights, support, views)
        support, _ = self.recipe.split(support)
        fits = self.fit_closed_forms(network, weights, support, views)
        log_trust = self.log_trust(weights, fits)

        adapted = weights | {_TRUST: log_trust}
        for name in network.adapted:
            adapted[_RECIPE + name] = by_recipe.weights[name]
        members_by_view = [moves.shape[1] for moves in fits.moves]
        gains_by_view = self.gains(network, weights, support).split(members_by_view, 1)
        for view, gains in enumerate(gains_by_view):
            adapted[f"{_HEADS}{view}"] = torch.addcmul(fits.means[view], gains, fits.moves[view])
        if network.blurs:
            adapted |= _merged_and_blurred(adapted, fits.means, views, support, self.allowance)
        return Adapted(adapted, by_recipe.report | self._report(weights, fits, log_trust))

    def without_support(self, network: Network, weights: Weights, support: Support) -> Adapted:
        """Return the recipe's weights alone: with no row to judge by, the others get no say."""
        weights = self.recipe.without_support(network, weights, support).weights
        return Adapted(weights | {_RECIPE + name: weights[name] for name in network.adapted})

    def predict(self, network: Network, weights: Weights, inputs: Tensor) -> Outputs:
        if _RECIPE + HEAD not in weights:  # In training.
            return self.recipe.predict(network, weights, inputs)
        views = self.compute_views(network, weights, inputs)
        recipe_weights = weights | {name: weights[_RECIPE + name] for name in network.adapted}
        recipe_outputs = network.outputs(
            recipe_weights, inputs if network.body_adapts else views[0]
        )
        if _TRUST not in weights:  # There was no support.
            return Outputs(recipe_outputs)
        heads = [weights[f"{_HEADS}{number}"] for number in range(len(views))]
        outputs = torch.cat([recipe_outputs.mT.unsqueeze(1), apply_heads(heads, views)], dim=1)
        return Outputs(mixture(network, weights[_TRUST], outputs).mT)

    def compute_views(self, network: Network, weights: Weights, rows: Tensor) -> list[Tensor]:
        """Return the views (tasks, rows, width) of encoded rows (tasks, rows, ...)."""
        views = views_of(network.body, weights, self.layers, rows.flatten(0, 1))
        return [view.unflatten(0, rows.shape[:2]) for view in views]

    def adapt_recipe(
        self, network: Network, weights: Weights, support: Support, views: list[Tensor]
    ) -> Adapted:
        """Adapt the first member, the learned prior, by the paper's recipe."""
        if not network.body_adapts:
            support = replace(support, inputs=views[0])
        adapted = self.recipe.adapt(network, weights, support, train=False)
        head = _hiding_padded_classes(adapted.weights[HEAD], support)
        return replace(adapted, weights=adapted.weights | {HEAD: head})

    def fit_closed_forms(
        self, network: Network, weights: Weights, support: Support, views: list[Tensor]
    ) -> ClosedFormFits:
        """Fit every member but the recipe to the support, and find each one's error."""
        means = []
        moves = []
        errors = []
        for number, view in enumerate(views):
            has_learned_means = number == 0 and bool(self.means)
            heads = _prior_means(weights if has_learned_means else None, view, support)
            view_moves, view_errors = _fit_from_means(network, heads, view, support)
            means.append(heads.repeat_interleave(len(_PENALTIES), dim=1))
            moves.append(view_moves)
            errors.append(view_errors)

        sizes = support.is_labelled.sum(1)
        caution = torch.ones_like(sizes)
        if not self.means:  # A row that is alone in its class says nothing when it is left out.
            n_classes = support.targets.amax(1).sum(1, keepdim=True)
            caution = 1 + 2 / (1 + sizes - n_classes)

        recipe_error = errors[0][:, _STAND_IN, None]
        if network.by_cosine and separates_classes(network.body.module):
            recipe_error = _LEAD_OF_SEPARATING * errors[0].amin(1, keepdim=True)
        all_errors = torch.cat([recipe_error, *errors], dim=1)
        return ClosedFormFits(means, moves, all_errors, sizes, caution)

    def log_hyper_prior(self, weights: Weights) -> Tensor:
        """Return the log of each member's probability before any row is seen, as (1, members).

        Before meta-learning, the recipe has half of the learned members' share.
        """
        learned_share = 0.8 if self.means else 0.4
        start = np.empty(len(self.names))
        start[0] = learned_share / 2
        start[1 : self.n_learned] = learned_share / 2 / (self.n_learned - 1)
        start[self.n_learned :] = (1 - learned_share) / max(1, len(start) - self.n_learned)
        offsets = weights[LOG_WEIGHTS]
        return (torch.from_numpy(np.log(start)).to(offsets) + offsets).log_softmax(1)

    def log_trust(self, weights: Weights, fits: ClosedFormFits) -> Tensor:
        """Return the log of the hyper-posterior, with shape (tasks, members)."""
        nats = misfit(fits.errors, fits.sizes)
        log_prior = fits.caution * self.log_hyper_prior(weights)
        return (log_prior - nats / weights[LOG_TEMPERATURE].exp()).log_softmax(1)

    def gains(self, network: Network, weights: Weights, support: Support) -> Tensor:
        """Return the factors (tasks, closed forms, 1, 1) from a fitted residual to an output."""
        gains = weights[LOG_GAINS].exp()[..., None, None]
        if not isinstance(network.likelihood, Categorical):
            return gains
        n_classes = support.masked(torch.zeros_like(support.targets[:, :1])).exp().sum(2)
        return gains * (2 + 2 * n_classes.log())[..., None, None]

    def lead_of_others(self, fits: ClosedFormFits) -> Tensor:
        """Return, for each task, the log of the learned members' least error over everyone's."""
        logs = (fits.errors + _LEAST_ERROR).log()
        return logs[:, : self.n_learned].amin(1) - logs.amin(1)

    def _report(
        self, weights: Weights, fits: ClosedFormFits, log_trust: Tensor
    ) -> dict[str, Tensor]:
        trust = log_trust.exp()
        is_distrusted = trust[:, : self.n_learned].sum(1) < _DISTRUSTED_BELOW
        is_unusual = self.lead_of_others(fits) > weights[USUAL_LEAD][0]
        return {
            "trust": trust,
            "initial_trust": (fits.caution * self.log_hyper_prior(weights)).softmax(1),
            "leave_one_out_errors": fits.errors,
            "has_left_prior": is_distrusted & is_unusual,
        }


def misfit(errors: Tensor, sizes: Tensor) -> Tensor:
    """Return the nats that mean squared errors cost on supports of these sizes."""
    return _NATS_PER_ROW * sizes * (errors + _LEAST_ERROR).log()


def apply_heads(heads: list[Tensor], views: list[Tensor]) -> Tensor:
    """Apply each view's heads to it. The outputs have shape (tasks, members, outputs, rows)."""
    outputs = []
    for head, view in zip(heads, views, strict=True):
        flat = head.flatten(1, 2)
        values = torch.baddbmm(flat[..., -1:], flat[..., :-1], view.mT)
        outputs.append(values.unflatten(1, head.shape[1:3]))
    return torch.cat(outputs, dim=1)


def mixture(network: Network, log_trust: Tensor, outputs: Tensor) -> Tensor:
    """Mix the members' outputs by their trust, into shape (tasks, outputs, rows).

    For classes this is the log of their mean probabilities, and for numbers their mean.
    """
    log_trust = log_trust[..., None, None]
    if isinstance(network.likelihood, Categorical):
        return (log_trust + outputs.log_softmax(2)).logsumexp(1)
    # Along an outer axis, the order of a sum would follow the number of rows, and show in answers.
    return (log_trust.exp() * outputs).movedim(1, 3).contiguous().sum(3)


def _merged_and_blurred(
    adapted: Weights, means: list[Tensor], views: list[Tensor], support: Support, allowance: float
) -> Weights:
    """Return the recipe's head and one for each view, all with noise, and the trust in each.

    Many heads that show the same rows would each need far more noise than their mean does. These
    few share the ``allowance`` by their trust, so the noise goes where it matters least.
    """
    blur = Blur.of(support.inputs * support.is_labelled, Kept.FAMILY_HEADS)
    trust_by_view = adapted[_TRUST].split([1, *(mean.shape[1] for mean in means)], dim=1)
    log_trust = torch.stack([trust.logsumexp(1) for trust in trust_by_view], dim=1)
    factors = (allowance * log_trust.exp().clamp_min(_LEAST_TRUST)).rsqrt().T[..., None, None]

    def blurred(head: Tensor, start: Tensor, view: Tensor, factor: Tensor) -> Tensor:
        move = (head - start)[..., :-1]
        move = blur.of_heads(move, factor * parts_of_rows(move, view * support.is_labelled))
        return torch.cat([start[..., :-1] + move, head[..., -1:]], dim=2)

    kept = {_RECIPE + HEAD: blurred(adapted[_RECIPE + HEAD], adapted[HEAD], views[0], factors[0])}
    for number, view in enumerate(views):
        shares = trust_by_view[number + 1].softmax(1)[..., None, None]
        head = (shares * adapted[f"{_HEADS}{number}"]).sum(1)
        start = (shares * means[number]).sum(1)
        kept[f"{_HEADS}{number}"] = blurred(head, start, view, factors[number + 1]).unsqueeze(1)
    return kept | {_TRUST: log_trust}


def _prior_means(learned: Weights | None, view: Tensor, support: Support) -> Tensor:
    """Return the heads (tasks, means, outputs, width + 1): any ``learned`` ones, and then zero."""
    n_tasks, _, n_outputs = support.targets.shape
    zero = _hiding_padded_classes(
        view.new_zeros(n_tasks, n_outputs, view.shape[2] + 1), support
    ).unsqueeze(1)
    if learned is None:
        return zero
    head = zero + learned[HEAD].unsqueeze(1)
    kinds = [head + learned[KINDS]] if KINDS in learned else []
    return torch.cat([head, *kinds, zero], dim=1)


def _fit_from_means(
    network: Network, heads: Tensor, view: Tensor, support: Support
) -> tuple[Tensor, Tensor]:
    """Fit what each prior mean gets wrong on one view, under every penalty.

    Return the moves (tasks, members, outputs, width + 1) and the leave-one-out errors
    (tasks, members), where the members are each mean with each penalty.
    """
    targets = support.targets.mT.unsqueeze(1)
    residuals = targets
    if not network.by_cosine:
        residuals = network.likelihood.residuals(apply_heads([heads], [view]), targets, 2)
    # All the means' outputs are solved side by side, as outputs of one regression.
    moves, errors = ridge_path(
        view,
        residuals.flatten(1, 2).mT,
        support,
        list(_PENALTIES.values()),
        centred=not network.by_cosine,
    )
    means_by_outputs = heads.shape[1:3]
    moves = moves.unflatten(2, means_by_outputs).transpose(1, 2).flatten(1, 2)
    if network.by_cosine:
        moves = _equally_long(moves)
    return moves, errors.unflatten(2, means_by_outputs).sum(3).mT.flatten(1)


def _hiding_padded_classes(head: Tensor, support: Support) -> Tensor:
    """Return the head with a bias that hides the classes that a task is padded to."""
    if support.class_mask is None:
        return head
    return torch.cat([head[..., :-1], head[..., -1:] + support.class_mask.mT], dim=2)


def _equally_long(heads: Tensor) -> Tensor:
    """Stretch every class's weights to the longest's length (Kang et al. 2020).

    A class with one row can then win against classes with many.
    """
    lengths = heads.norm(dim=3, keepdim=True)
    return heads * (lengths.amax(2, keepdim=True) / lengths.clamp_min(1e-30))


def ridge_path(
    view: Tensor, residuals: Tensor, support: Support, penalties: Sequence[float], centred: bool
) -> tuple[Tensor, Tensor]:
    """Fit ridge regressions under several penalties, with their exact leave-one-out errors.

    They fit ``residuals`` (tasks, rows, outputs) from ``view`` (tasks, rows, width).

    Penalties are in units of the support's spread. Without ``centred`` there is no intercept.
    Returns heads (tasks, penalties, outputs, width + 1), whose last column is the bias, and each
    output's mean squared leave-one-out error (tasks, penalties, outputs).
    """
    centre = support.mean(view)
    spread = _mean_square(view - centre, support)
    # The floor keeps the rounding errors of a nearly constant view from being blown up.
    floor = (1e-10 if centred else 1e-4) * _mean_square(view, support) + 1e-30
    scale = (spread + floor).rsqrt()
    if not centred:
        centre = torch.zeros_like(centre)
    inputs = nn.functional.pad((view - centre) * scale, (0, 1), value=float(centred))
    inputs = inputs * support.is_labelled
    solve = _ridge_by_rows if inputs.shape[1] <= inputs.shape[2] else _ridge_by_columns
    solved, misses = solve(inputs, residuals * support.is_labelled, penalties)
    slopes = solved[..., :-1] * scale.unsqueeze(1)
    biases = solved[..., -1:] - slopes @ centre.mT.unsqueeze(1)
    errors = (misses.square() * support.row_weights.unsqueeze(1)).sum(2)
    return torch.cat([slopes, biases], dim=3), errors


def _ridge_by_rows(
    inputs: Tensor, targets: Tensor, penalties: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return the heads and each row's leave-one-out residual, in time linear in the columns."""
    gram = (inputs @ inputs.mT).double()
    heads = []
    misses = []
    for penalty in penalties:
        inverse = _inverse(gram, penalty)
        duals = inverse @ targets.double()
        heads.append(duals.mT.to(inputs) @ inputs)
        misses.append(duals / inverse.diagonal(dim1=1, dim2=2).unsqueeze(2))
    return torch.stack(heads, 1), torch.stack(misses, 1).to(inputs)


def _ridge_by_columns(
    inputs: Tensor, targets: Tensor, penalties: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return the same as `_ridge_by_rows`, in time linear in the rows."""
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
    return torch.linalg.inv_ex(gram + penalty * identity_like(gram)).inverse


def _mean_square(values: Tensor, support: Support) -> Tensor:
    return support.mean(values.square().sum(2, keepdim=True))
