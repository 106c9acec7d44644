"""The Gaussian head's prior, when it draws on a memory of earlier tasks.

A slot's *relevance* is its share of one new task's attention. It follows from how well the slot
covers the support's rows, and how well it answers them. What the relevant slots say of a row goes
into the perceptron, and so into the prior's mean. How they disagree is a part of its covariance.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..networks.batch import Support
from ..networks.likelihoods import Likelihood
from ..networks.memory import Memory
from .function_prior import (
    HIDDEN,
    SCALE_SPEED,
    Constant,
    FunctionPrior,
    Linear,
    RowDescriptions,
    Views,
    scale_sizes,
)

# Minus the log of a factor on each way in which a support's targets act: the higher it is, the less
# one row sways. It is 0 in the prior. Only a posterior learns it, under `stability_weight`.
STEADINESS = "steadiness"
_N_SIGNS = 7  # Of a slot's relevance; see `_signs`.
# Few slots know any one set, so their weighted mean varies much less than one of them does.
_GAIN_FOR_SETS = 3.0
_HIDDEN_LOGIT = -1e4


class RememberingPrior(FunctionPrior):
    """The prior for tasks whose relevance (members, tasks, 1, slots) is known.

    Its rows are readings, which all members share. With ``is_rough``, wide rows are multiplied in
    their own precision, which is faster, and good enough for a short support.
    """

    def __init__(
        self,
        parameters: dict[str, Tensor],
        memory: Memory,
        relevance: Tensor,
        likelihood: Likelihood,
        dtype: torch.dtype,
        is_rough: bool = False,
    ) -> None:
        super().__init__(parameters, sizes_of_scales(memory, likelihood), likelihood, dtype)
        self._memory = memory
        self._relevance = relevance
        self._is_rough = is_rough
        if memory.local_waves is None:
            of_columns = Constant(self.scales["slopes"]) * Linear("columns")
            self.kernel = Constant(self.scales["intercept"]) + Linear("linear") + of_columns
        self._factor = _factor_of(parameters).to(dtype)
        self.kernel = Constant(self._factor) * (self.kernel + Linear("differences"))

    def describe(self, rows: Tensor) -> RowDescriptions:
        memory = self._memory
        reading = memory.parts(rows)
        statements = memory.statements(reading)
        recalled = shared_product(statements.flatten(2, 3), self._relevance.mT)
        recalled = recalled.contiguous().view(len(recalled), *statements.shape[1:4])
        mean, deviation = memory.usual
        centred = recalled - self._relevance.sum(3, keepdim=True) * mean
        standardised = centred * ((_GAIN_FOR_SETS if memory.reads_sets else 1.0) / deviation)
        first = self._first_layer(reading.columns) + self._layer("recall", standardised)
        described = self._described(reading.columns, first)

        spreads = self.scales["memory"].to(rows) * (self._relevance + 1e-12).sqrt()
        differences = (reading.answers - recalled[..., : memory.n_latents, None]) * spreads[
            :, :, None
        ]
        views = described.views | {"differences": differences.flatten(3).to(self.dtype)}
        return replace(described, views=views)

    def context(
        self, rows: RowDescriptions, shortfalls: Tensor, weights: Tensor, relative_size: Tensor
    ) -> Tensor:
        shortfalls = shortfalls * self._factor.to(shortfalls)
        return super().context(rows, shortfalls, weights, relative_size)

    def features(self, views: Views) -> dict[str, tuple[Tensor, Tensor]]:
        """Return blocks of features, each with its deviation, whose dot products are the kernel.

        For the local term, they are only close to it.
        """
        ones = torch.ones_like(views["linear"][:1, :, :, :1])
        blocks = {
            "ones": (ones, self._factor * self.scales["intercept"]),
            "linear": (views["linear"], self._factor),
            "differences": (views["differences"], self._factor),
        }
        waves = self._memory.local_waves
        if waves is None:
            return blocks | {"columns": (views["columns"], self._factor * self.scales["slopes"])}
        return blocks | {"waves": (waves(views["stretched"]), self._factor * self.scales["local"])}

    def _views(self, rows: Tensor, directions: Tensor) -> Views:
        if self._memory.local_waves is None:
            return {
                "linear": directions,
                "columns": rows if self._is_rough else rows.to(self.dtype),
            }
        return super()._views(rows, directions)

    def _first_layer(self, columns: Tensor) -> Tensor:
        matrix = self._parameters["first.weight"].transpose(0, 1)
        bias = self._parameters["first.bias"].transpose(0, 1)
        return pad(shared_product(columns, matrix), (0, bias.shape[3] - matrix.shape[3])) + bias


def _factor_of(parameters: dict[str, Tensor]) -> Tensor:
    return (-parameters[STEADINESS]).exp().view(1, -1, 1, 1)


def shared_product(values: Tensor, matrices: Tensor) -> Tensor:
    """Return ``values @ matrices``. If all members share the values, they are not copied."""
    if len(values) > 1:
        return values @ matrices
    side_by_side = matrices.permute(1, 2, 0, 3).flatten(2)
    products = values[0] @ side_by_side.squeeze(0)
    return products.unflatten(2, (len(matrices), matrices.shape[3])).permute(2, 0, 1, 3)


def sizes_of_scales(memory: Memory, likelihood: Likelihood) -> dict[str, int]:
    """Return how many values each scale has. The columns of wide rows share theirs."""
    width = 1 if memory.local_waves is None else memory.n_columns
    return scale_sizes(width, likelihood) | {"memory": 1}


def with_recall(parameters: dict[str, Tensor], memory: Memory) -> dict[str, Tensor]:
    """Return the starting parameters of this prior, given those of a `FunctionPrior`."""
    n_latents = memory.n_latents
    first = parameters["first.weight"]
    n_members = len(first)
    if memory.reads_sets:  # Hidden units on such rows cost most of a step, and add nothing.
        first = first[..., :n_latents]
    recall = 0.15 * torch.randn(n_members, memory.n_statements, n_latents + HIDDEN)
    recall[..., :n_latents] = 0.15 * torch.eye(memory.n_statements, n_latents)
    attention = torch.zeros(n_members, 1, _N_SIGNS + 1)
    attention[..., 0] = 1.0 / SCALE_SPEED  # At first it goes by closeness, and by correlation.
    attention[..., 3] = 0.5 / SCALE_SPEED
    bias = torch.zeros(n_members, 1, n_latents + HIDDEN)
    added = {"recall.weight": recall, "recall.bias": bias, "attention": attention}
    return parameters | added | {"first.weight": first}


def relevance_of(
    parameters: dict[str, Tensor],
    memory: Memory,
    support: Support,
    is_hidden: Tensor | None = None,
) -> Tensor:
    """Return each slot's relevance to each support, as (members, tasks, 1, slots).

    The support holds readings and latent targets. What is left of 1 goes to no slot, so that a task
    unlike all of them can do without. ``is_hidden`` marks slots that are to get none.
    """
    attention = SCALE_SPEED * parameters["attention"].transpose(0, 1)
    of_rows, of_targets = _signs(memory, support)
    signs = torch.cat([of_rows, _factor_of(parameters)[0] * of_targets], dim=1)
    logits = attention[..., :-1] @ signs
    if is_hidden is not None:
        logits = logits.masked_fill(is_hidden, _HIDDEN_LOGIT)
    of_none = attention[..., -1:].expand_as(logits[..., :1]) + math.log(memory.n_slots) - 1
    return torch.cat([logits, of_none], dim=3).softmax(3)[..., :-1]


@torch.no_grad()
def _signs(memory: Memory, support: Support) -> tuple[Tensor, Tensor]:
    """Compare each slot with a support's rows, and with its targets, as (tasks, signs, slots)."""
    _, answers, coverage = memory.parts(support.inputs)
    targets = support.targets.unsqueeze(3)
    is_labelled = support.is_labelled.unsqueeze(3)
    count = is_labelled.sum(1, keepdim=True)

    def mean(values: Tensor) -> Tensor:
        return (values * is_labelled).sum(1, keepdim=True) / count.clamp_min(1)

    def covariance(first: Tensor, second: Tensor) -> Tensor:
        return mean((first - mean(first)) * (second - mean(second))).sum(2, keepdim=True)

    usual_coverage, deviation = memory.usual[:, -1]
    closeness = (coverage - usual_coverage) / deviation
    of_answers = covariance(answers, answers)
    of_targets = covariance(targets, targets)
    of_both = covariance(answers, targets)
    correlation = of_both / (of_answers * of_targets + 1e-3).sqrt()
    misfit = (of_answers + of_targets - 2 * of_both).clamp_min(0)
    evidence = 3 * count / (count + 8)  # A few rows agree with many slots by chance.
    by_rows = [
        mean(closeness),
        (closeness.clamp_min(0) * is_labelled).amax(1, keepdim=True),
        evidence * (of_answers + 1e-3).log() / 6,
    ]
    by_targets = [
        evidence * correlation,
        evidence * correlation.square(),  # A slot that is always wrong tells as much.
        evidence * ((of_targets + 0.01) / (misfit + 0.01)).log() / 2,
        -mean(targets - answers - memory.levels * coverage).abs().sum(2, keepdim=True),
    ]
    return torch.cat(by_rows, dim=2).squeeze(1), torch.cat(by_targets, dim=2).squeeze(1)
