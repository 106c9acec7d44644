"""Filling a model's memory from the prior's tasks, and reading those tasks to train on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from .._sharing import cached_property
from ..learners.bayes import count_latents, latent_likelihood
from ..learners.model import MetaModel
from ..learners.remembering import LONGEST_TRAINING_SUPPORT, memory_of
from ..learners.runner import EncodedTasks
from ..networks.batch import Stage, rows_as_tensor
from ..networks.memory import N_FOLDS, MemoryShape
from ..networks.modules import WIDE
from ..tasks.packed import PackedTasks, concatenate, recut
from .training_set import TrainingSet

# With one latent value; several share them. A few columns allow fewer kinds of task.
_MOST_SLOTS = 128
_MOST_SLOTS_IF_WIDE = 512
_MOST_ROWS_OF_SLOT = 512
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_UNDERSMOOTHING = 0.2  # Slots are averaged, which takes away noise but not the penalty's bias.
_SURVEYED_SLOTS = 32
_SURVEYED_ROWS = 32
_LEAST_DEVIATION = 0.1
_MOST_TRAINING_VALUES = 2**27
_FEWEST_QUERIES = 96
_VALUES_PER_PASS = 2**19


def memory_shape(data: TrainingSet, n_outputs: int, reads_sets: bool) -> MemoryShape:
    """Return the shape of a memory with a slot for each of the prior's groups, up to a limit."""
    most = _MOST_SLOTS if data.row_format.shape[0] < WIDE else _MOST_SLOTS_IF_WIDE
    n_slots = min(data.n_groups(data.prior), max(1, most // (count_latents(n_outputs) or 1)))
    return MemoryShape(n_slots, len(data.summary.groups), reads_sets)


@dataclass(frozen=True, eq=False)
class Remembering:
    """Remembering is one fit's work on its memory. It reads none but the prior's tasks."""

    model: MetaModel
    encoded: EncodedTasks
    data: TrainingSet
    seed: int

    @cached_property
    def ranks(self) -> np.ndarray:
        """The rank of the group of each of the prior's tasks. The first ranks are the slots.

        If slots are too few, the groups with most rows get them.
        """
        summary, prior = self.data.summary, self.data.prior
        n_slots = memory_of(self.model.network).n_slots
        rng = np.random.default_rng([self.seed, 0])
        groups = np.unique(summary.groups[prior], return_inverse=True)[1]
        sizes = np.bincount(groups, summary.sizes[prior]).clip(max=_MOST_ROWS_OF_SLOT)
        order = np.argsort(rng.random(len(sizes)) - sizes)
        order[:n_slots] = rng.permutation(order[:n_slots])
        return np.argsort(order)[groups]

    def folds(self, positions: np.ndarray) -> list[np.ndarray]:
        """Return the places in ``positions`` of each fold's tasks, as the slots are dealt."""
        folds = self.ranks[self.data.prior.searchsorted(positions)] % N_FOLDS
        present = np.unique(folds)  # If groups are too few, some serve several folds.
        return [np.flatnonzero(folds == present[fold % len(present)]) for fold in range(N_FOLDS)]

    @torch.no_grad()
    def fill(self) -> None:
        """Fit each slot's heads to the rows of its group, by ridge regression."""
        memory = memory_of(self.model.network)
        surveyed = [self._examples(slot) for slot in range(min(memory.n_slots, _SURVEYED_SLOTS))]
        penalty = _UNDERSMOOTHING * _best_penalty([(gram, y) for _, gram, y in surveyed])
        heads = memory.heads.unflatten(1, (-1, memory.n_slots))
        later = map(self._examples, range(len(surveyed), memory.n_slots))
        for slot, (columns, gram, targets) in enumerate(chain(surveyed, later)):
            level = targets.mean(0)
            # The coverage is the head that fits a target of 1 at every row.
            wanted = torch.nn.functional.pad(targets - level, (0, 1), value=1.0)
            gram.diagonal().add_(penalty)
            duals = torch.linalg.solve_ex(gram, wanted).result
            heads[..., slot] = (duals.T.to(columns) @ memory.features(columns)).T
            memory.levels[:, slot] = level
        slots = torch.from_numpy(np.where(self.ranks < memory.n_slots, self.ranks, -1))
        memory.slot_of_task[self.data.prior] = slots.to(memory.slot_of_task)
        self._note_usual_statements([columns[:_SURVEYED_ROWS] for columns, _, _ in surveyed])

    @torch.no_grad()
    def training_tasks(self) -> tuple[np.ndarray, EncodedTasks]:
        """Return the positions of the tasks to train on, and those tasks with readings as rows.

        A task would find its targets in its own slot, so that is silent. Readings are wide, so past
        a limit rows are sampled, and then tasks.
        """
        prior, sizes = self.data.prior, self.data.summary.sizes
        rng = np.random.default_rng([self.seed, 1])
        most_rows = _MOST_TRAINING_VALUES // memory_of(self.model.network).reading_width
        most_queries = max(_FEWEST_QUERIES, most_rows // len(prior) - LONGEST_TRAINING_SUPPORT)
        shuffled = rng.permutation(prior)
        totals = sizes[shuffled].clip(max=most_queries + LONGEST_TRAINING_SUPPORT).cumsum()
        positions = np.sort(shuffled[: max(N_FOLDS, totals.searchsorted(most_rows, "right"))])

        packs = []
        for chunk in self.encoded.chunks(sizes[positions], n_outputs=1, n_workers=1):
            packed = _shortened(self.encoded.take(positions[chunk]), most_queries, rng)
            packs.append(self._with_readings(packed, positions[chunk]))
        return positions, EncodedTasks.holding(concatenate(packs), Stage.FEATURES, self.model)

    def _examples(self, slot: int) -> tuple[Tensor, Tensor, Tensor]:
        """Sample a slot's rows. Return them scaled, their features' products and their targets."""
        network = self.model.network
        rng = np.random.default_rng([self.seed, 2, slot])
        positions = rng.permutation(self.data.prior[self.ranks == slot])
        enough = self.data.summary.sizes[positions].cumsum().searchsorted(_MOST_ROWS_OF_SLOT) + 1
        packed = self.encoded.take_to_train(positions[:enough])
        entries = rng.permutation(len(packed.index))[:_MOST_ROWS_OF_SLOT]
        if packed.numbers is None:
            one_hot = packed.codes[entries, None] == np.arange(network.n_outputs or 0)
            targets = latent_likelihood(network).latent_targets(torch.from_numpy(one_hot))
        else:
            targets = torch.from_numpy(packed.numbers[entries, None])
        columns = self._columns(packed, packed.index[entries])
        features = memory_of(network).features(columns)
        gram = (features @ features.T).double()
        return columns, gram, targets.to(gram)

    def _columns(self, packed: PackedTasks, index: np.ndarray) -> Tensor:
        network = self.model.network
        return network.body.encode(rows_as_tensor(packed.rows, index, network.like.device))

    def _note_usual_statements(self, columns_by_slot: Sequence[Tensor]) -> None:
        """Measure what the slots say of rows that are not their own."""
        memory = memory_of(self.model.network)
        said = []
        for slot, columns in enumerate(columns_by_slot):
            readings = memory.read(columns)
            memory.silence(readings, memory.slots() == slot)
            said.append(memory.statements(memory.parts(readings)))
        deviations, means = torch.std_mean(torch.cat(said), (0, 2), correction=0)
        memory.usual.copy_(torch.stack([means, deviations.clamp_min(_LEAST_DEVIATION)]))

    def _with_readings(self, packed: PackedTasks, positions: np.ndarray) -> PackedTasks:
        memory = memory_of(self.model.network)
        own_slots = memory.slot_of_task[positions[packed.task_of_entry()]]
        readings = np.empty((len(own_slots), memory.reading_width), np.float32)
        step = max(1, _VALUES_PER_PASS // max(packed.rows.shape[1], memory.reading_width))
        for start in range(0, len(readings), step):
            entries = slice(start, start + step)
            part = memory.read(self._columns(packed, packed.index[entries]))
            memory.silence(part, memory.slots() == own_slots[entries, None])
            readings[entries] = part.cpu().numpy()
        return replace(packed, rows=readings, index=np.arange(len(readings)))


def _shortened(packed: PackedTasks, most_queries: int, rng: np.random.Generator) -> PackedTasks:
    """Cut long supports, and sample the queries of long tasks."""
    n_support = np.minimum(packed.n_support, LONGEST_TRAINING_SUPPORT)
    if (n_support == packed.n_support).all() and packed.n_query.max() <= most_queries:
        return packed
    return replace(recut(packed, n_support, most_queries, rng), shuffled=packed.shuffled)


def _best_penalty(examples: list[tuple[Tensor, Tensor]]) -> float:
    """Return the penalty with the least leave-one-out error, given Gram matrices and targets."""
    penalties = torch.tensor(_PENALTIES, dtype=torch.float64)
    errors = torch.zeros_like(penalties)
    for gram, targets in examples:
        values, vectors = torch.linalg.eigh(gram.cpu())
        inverses = 1 / (values.clamp_min(0) + penalties[:, None])
        duals = vectors @ (inverses[..., None] * (vectors.T @ (targets - targets.mean(0)).cpu()))
        errors += (duals / (inverses @ vectors.square().T)[..., None]).square().mean((1, 2))
    return _PENALTIES[int(errors.argmin())]
