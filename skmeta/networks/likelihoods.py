"""Likelihoods, which hold all that differs between classes, numbers and amounts as targets.

``dim`` is the axis of the outputs. Targets are one-hot, standardised numbers, or amounts divided
by their mean. *Latents* are the values of the Gaussian head's function, along the last axis, and
``noise`` holds the squares of the scales that a likelihood names in ``noise_scales``.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import pad

from ..tasks.targets import Amounts, Numbers, Target

Noise = dict[str, Tensor]

# An error of more than so many deviations, squared, counts as wild: see `_tamed_score`.
_WILD = 4.0**2
_WILD_AMOUNT = 10.0**2
_LEAST_NOISE = 1e-4  # Keeps a target without noise solvable.
_FARTHEST_LOG = 25.0


@dataclass(frozen=True, eq=False)
class Outputs:
    """What a learner predicts for some rows."""

    values: Tensor  # (tasks, rows, outputs): logits, standardised means, or logarithms of means.
    variance: Tensor | None = None  # Each target's variance, if the learner gives one.


class Likelihood(ABC):
    """A Likelihood says how probable a target is, given the network's outputs for its row."""

    curvature: ClassVar[float]  # The loss's largest second derivative in the outputs.
    typical_latent: ClassVar[float]  # The size at which the Gaussian head's scales start.
    noise_scales: ClassVar[tuple[str, ...]] = ()
    empty_share: ClassVar[float] = 0.0  # The share of training tasks whose support is emptied.

    @abstractmethod
    def means(self, values: Tensor, dim: int) -> Tensor:
        """Return the expected targets for these outputs, by the inverse of the link."""

    def residuals(self, values: Tensor, targets: Tensor, dim: int) -> Tensor:
        """Return the targets less their means, which is minus the slope of the loss."""
        return targets - self.means(values, dim)

    @abstractmethod
    def losses(
        self, values: Tensor, targets: Tensor, dim: int, variance: Tensor | None = None
    ) -> Tensor:
        """Return each row's loss, which training minimises."""

    @abstractmethod
    def errors(self, values: Tensor, targets: Tensor, dim: int) -> Tensor:
        """Return each row's error in [0, 1], to show while training."""

    @abstractmethod
    def shortfalls(self, latents: Tensor, targets: Tensor) -> Tensor:
        """Return roughly how far each latent value lies below what its row's target suggests."""

    @abstractmethod
    def predictive(self, latents: Tensor, uncertainty: Tensor | None, noise: Noise) -> Outputs:
        """Return the law of a new target, given the posterior's mode and variance for its row."""

    @abstractmethod
    def mixture(self, members: Outputs) -> Outputs:
        """Return the even mixture of the laws along the first axis."""

    def for_latents(self, n_outputs: int | None) -> "Likelihood":
        """Return this likelihood in the form that the Gaussian head uses."""
        return self

    def latent_targets(self, targets: Tensor) -> Tensor:
        """Return the targets with one column for each latent value."""
        return targets


@dataclass(frozen=True)
class Categorical(Likelihood):
    """The likelihood of classes, by a softmax over logits."""

    curvature = 0.5
    typical_latent = 1.0

    def means(self, values: Tensor, dim: int) -> Tensor:
        return values.softmax(dim)

    def losses(
        self, values: Tensor, targets: Tensor, dim: int, variance: Tensor | None = None
    ) -> Tensor:
        return -(values.log_softmax(dim) * targets).sum(dim)

    def errors(self, values: Tensor, targets: Tensor, dim: int) -> Tensor:
        """Return 1 where the most probable class is wrong, and else 0."""
        answers = values.max(dim, keepdim=True).indices
        return 1 - targets.expand_as(values).gather(dim, answers).squeeze(dim)

    def shortfalls(self, latents: Tensor, targets: Tensor) -> Tensor:
        return self.residuals(latents, targets, -1)

    def predictive(self, latents: Tensor, uncertainty: Tensor | None, noise: Noise) -> Outputs:
        return Outputs(latents)

    def mixture(self, members: Outputs) -> Outputs:
        return Outputs(members.values.log_softmax(-1).logsumexp(0))

    def for_latents(self, n_outputs: int | None) -> Likelihood:
        return Bernoulli() if n_outputs == 2 else self


@dataclass(frozen=True)
class Bernoulli(Categorical):
    """The likelihood of two shared classes, with one latent value: the second's log-odds."""

    def means(self, values: Tensor, dim: int) -> Tensor:
        return values.sigmoid()

    def predictive(self, latents: Tensor, uncertainty: Tensor | None, noise: Noise) -> Outputs:
        return Outputs(pad(latents, (1, 0)))

    def latent_targets(self, targets: Tensor) -> Tensor:
        return targets[..., 1:]


class NumericLikelihood(Likelihood):
    """A likelihood with one latent value, whose posterior reweighted least squares can find."""

    typical_latent = 0.5
    n_reweightings: ClassVar[int]

    @abstractmethod
    def as_regression(
        self, latents: Tensor, targets: Tensor, noise: Noise
    ) -> tuple[Tensor, Tensor]:
        """Return Gaussian targets and precisions with this loss's slope and curvature here."""

    def errors(self, values: Tensor, targets: Tensor, dim: int) -> Tensor:
        """Return the absolute error, capped at one unit of the target."""
        return self.residuals(values, targets, dim).abs().sum(dim).clamp_max(1)


@dataclass(frozen=True)
class Gaussian(NumericLikelihood):
    """The likelihood of standardised numbers with Gaussian noise."""

    curvature = 1.0
    noise_scales = ("noise",)
    n_reweightings = 0

    def means(self, values: Tensor, dim: int) -> Tensor:
        return values

    def losses(
        self, values: Tensor, targets: Tensor, dim: int, variance: Tensor | None = None
    ) -> Tensor:
        squares = (targets - values).square()
        if variance is None:
            return squares.sum(dim) / 2
        return _tamed_score(squares, variance, _WILD).sum(dim)

    def shortfalls(self, latents: Tensor, targets: Tensor) -> Tensor:
        return targets - latents

    def as_regression(
        self, latents: Tensor, targets: Tensor, noise: Noise
    ) -> tuple[Tensor, Tensor]:
        return targets, 1 / (noise["noise"] + _LEAST_NOISE)

    def predictive(self, latents: Tensor, uncertainty: Tensor | None, noise: Noise) -> Outputs:
        assert uncertainty is not None
        return Outputs(latents, uncertainty + (noise["noise"] + _LEAST_NOISE))

    def mixture(self, members: Outputs) -> Outputs:
        return Outputs(*_mixed_moments(members.values, members.variance))


@dataclass(frozen=True)
class QuasiPoisson(NumericLikelihood):
    """A likelihood of counts and amounts, with a log link, that models only mean and variance.

    The variance is the mean times a learned dispersion, which has a constant part, as counts do,
    and a part in proportion to the mean, as amounts do.
    """

    unit: float  # A first guess at the constant part: the size of one event.
    curvature = float("inf")
    noise_scales = ("noise", "relative_noise")
    n_reweightings = 4
    # Without empty supports, a new task would get a typical level, far below the mean one.
    empty_share = 0.15

    def means(self, values: Tensor, dim: int) -> Tensor:
        return values.clamp(-_FARTHEST_LOG, _FARTHEST_LOG).exp()

    def losses(
        self, values: Tensor, targets: Tensor, dim: int, variance: Tensor | None = None
    ) -> Tensor:
        assert variance is not None
        means = self.means(values, dim)
        # Where most targets are 0, an event is many deviations out and yet quite usual.
        rarity = (variance / means.square()).detach().clamp(1, 100)
        return _tamed_score((targets - means).square(), variance, _WILD_AMOUNT * rarity).sum(dim)

    def shortfalls(self, latents: Tensor, targets: Tensor) -> Tensor:
        cushion = self.unit * min(1.0, self.unit) ** 2  # Small where zeros are rare.
        return ((targets + cushion) / (self.means(latents, -1) + cushion)).log()

    def as_regression(
        self, latents: Tensor, targets: Tensor, noise: Noise
    ) -> tuple[Tensor, Tensor]:
        means = self.means(latents, -1)
        dispersion = self._dispersion(means, noise)
        curvature = means * self._dispersion(targets, noise) / dispersion.square()
        return latents + (targets - means) / dispersion / curvature, curvature

    def predictive(self, latents: Tensor, uncertainty: Tensor | None, noise: Noise) -> Outputs:
        # Under a gamma law for the level, the mode of its logarithm is the logarithm of its mean.
        # Detaching makes the loss's slope the quasi-likelihood's, so that a variance of the wrong
        # form does not bias the means.
        assert uncertainty is not None
        means = self.means(latents.detach(), -1)
        return Outputs(latents, means * (self._dispersion(means, noise) + means * uncertainty))

    def mixture(self, members: Outputs) -> Outputs:
        mean, variance = _mixed_moments(self.means(members.values, -1), members.variance)
        return Outputs(mean.log(), variance)

    def _dispersion(self, means: Tensor, noise: Noise) -> Tensor:
        """Return the variance divided by the mean."""
        # The scales start at a half, and so their squares in `noise` start at a quarter.
        constant = 4 * self.unit * noise["noise"] + _LEAST_NOISE**2
        return constant + (noise["relative_noise"] / 4 + _LEAST_NOISE) * means


def likelihood_of(target: Target) -> Likelihood:
    """Return the likelihood that suits a kind of target."""
    if isinstance(target, Amounts):
        return QuasiPoisson(target.event_size)
    return Gaussian() if isinstance(target, Numbers) else Categorical()


def _tamed_score(squares: Tensor, variance: Tensor, wild: Tensor | float) -> Tensor:
    """Return the Gaussian loss of squared errors, which any law's true mean and variance minimise.

    Far out it grows only as a logarithm, or a few wild rows would set the variance.
    """
    surprise = squares / variance
    beyond = wild * (surprise.clamp_min(wild) / wild).log()
    return (surprise.clamp_max(wild) + beyond + variance.log()) / 2


def _mixed_moments(means: Tensor, variances: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of an even mixture along the first axis."""
    assert variances is not None
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)
