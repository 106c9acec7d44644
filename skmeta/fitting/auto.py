"""The rules that choose a value for each parameter that is left at "auto".

A rule's argument ``given`` is the user's setting, which it returns as it is unless it is "auto".
A rule may look at the prior's tasks. Of the bound's it may know the count and how they were
sampled, but never their rows.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from ..learners.base import Learner
from ..learners.family import FamilyLearner
from ..learners.model import MetaModel
from ..learners.particles import ParticleLearner
from ..learners.projected import MAX_HEAD_STEP, ProjectedLearner
from ..learners.variational import VariationalLearner
from ..networks.memory import Memory
from ..networks.modules import CNN, MLP
from ..networks.network import HEAD, GaussianWeights
from ..tasks.class_labels import labels_look_shared
from ..tasks.targets import Classes, Target
from .training_set import TrainingSet

# For each phase: the optimizer steps to aim for, and the most epochs.
_BUDGETS = {"prior": (1200, 100), "posterior": (400, 20)}
# The most epochs for a family of priors on images, and on wide rows beside a partner.
_FAMILY_EPOCHS = 12
_PARTNERED_EPOCHS = 6
# With new classes, the prior's training ends after about so many tasks of words or of embeddings.
_WORD_TASKS = 320
_EMBEDDING_TASKS = 2000
# Above each `kl_weight`: the share of the groups that trains the prior, and that split's chance.
_SPLITS = ((0.1, 1 / 2, 0.7), (0.01, 3 / 4, 0.1), (0.001, 7 / 8, 0.1), (-1.0, 15 / 16, 0.1))
_EPOCHS_TIMES_SLOTS = 12_800
_FEWEST_GROUPS_FOR_MEMORY = 4
_MOST_CLASSES_FOR_MEMORY = 12
_MOST_DENSE_COLUMNS_FOR_MEMORY = 4096
_POSTERIOR_SAMPLES = 1000  # Below this, PAC-Bayes costs a trained prior more than it wins.


def prior_size(given: float | str, certifiable: np.ndarray, is_from_pool: bool) -> float:
    """Return the share of groups that the prior should have, counting those marked for it.

    ``certifiable`` has a flag for each group.
    """
    if not isinstance(given, str):
        return given
    # `sample_tasks` has made this choice already, and its blocks are few.
    return 0.0 if is_from_pool and not certifiable.all() else 0.5


def split_of_kl_weight(kl_weight: float) -> tuple[float, float]:
    """Return the share of groups that trains under a finite weight, and its price in nats.

    A search may choose the weight freely, and with it the split. So the split counts as a part of
    the posterior, and the price is minus the log of the chance that the prior gives it.
    """
    share, chance = next(split for least, *split in _SPLITS if kl_weight > least)
    return share, -math.log(chance)


def prior_size_of_rows(given: float | str) -> float:
    """Return the share that trains the prior when `fit` gets plain rows in place of tasks."""
    return 0.7 if isinstance(given, str) else given


def label_space(given: str, data: TrainingSet) -> str:
    """Return "shared" if labels seem to mean the same in all the prior's tasks, else "per_task"."""
    if given != "auto":
        return given
    if len(data.prior) == 0 or "classes" in data.summary.novel(data.prior):
        return "per_task"
    return "shared" if labels_look_shared(data.sample()) else "per_task"


def obstacle_to_memory(data: TrainingSet, target: Target) -> str | None:
    """Return why these tasks cannot have a memory and what to do about it, or None if they can."""
    if len(data.prior) == 0:
        return "needs tasks to remember. Raise prior_size"
    if len(data.row_format.shape) > 1:
        return "takes flat rows. Flatten or embed them"
    if target.n_outputs is None:
        return "needs labels that mean the same in all tasks. If they do, pass label_space='shared'"
    if isinstance(target, Classes) and target.n_outputs == 1:
        return "needs two classes among the prior's tasks. Pass more tasks"
    return None


def memory_pays(data: TrainingSet, n_outputs: int, reads_sets: bool) -> bool:
    """Return whether a memory is the best prior for tasks that can have one.

    Episodes of one pool are not earlier tasks to learn from: they are the same rows again.
    """
    return (
        data.summary.novel(data.prior) == {None}
        and data.n_groups(data.prior) >= _FEWEST_GROUPS_FOR_MEMORY
        and n_outputs <= _MOST_CLASSES_FOR_MEMORY
        and (reads_sets or data.row_format.shape[0] <= _MOST_DENSE_COLUMNS_FOR_MEMORY)
    )


def head_init(given: str, has_shared_head: bool, module: nn.Module) -> str:
    """Return where a task's head starts: at the learned head, or at the support's class means."""
    if given != "auto":
        return given
    if has_shared_head:
        return "learned"
    return "cosine" if isinstance(module, MLP) and module.is_wide else "prototype"


def with_inner_lr(learner: Learner, smallest_task: int) -> Learner:
    """Return the learner with a step size filled in, unless it has one or meta-learns it."""
    if isinstance(learner, FamilyLearner):
        return replace(learner, recipe=_with_variational_step(learner.recipe))
    if isinstance(learner, ParticleLearner):
        return replace(learner, trainer=_with_variational_step(learner.trainer))
    if isinstance(learner, VariationalLearner):
        return _with_variational_step(learner)
    if isinstance(learner, ProjectedLearner) and learner.step_size is None:
        return replace(learner, step_size=_stable_step(learner, smallest_task))
    return learner


def _with_variational_step(learner: VariationalLearner) -> VariationalLearner:
    return replace(learner, step_size=learner.step_size or 0.5)


def _stable_step(learner: ProjectedLearner, smallest_task: int) -> float:
    """Return a step size that is small enough to keep the stability term of the bound low."""
    steps = max(1, learner.steps)
    if len(learner.layers) == 1:
        return min(MAX_HEAD_STEP, math.sqrt(smallest_task) / (3 * steps))
    # Past this, the gap between two runs grows exponentially with the steps.
    return 1 / (steps * learner.smoothness())


def max_epochs(given: int | str, phase: str, steps_per_epoch: int) -> int:
    """Return the number of epochs that spends the phase's budget of optimizer steps."""
    if not isinstance(given, str):
        return given
    n_steps, most_epochs = _BUDGETS[phase]
    return min(most_epochs, math.ceil(n_steps / max(1, steps_per_epoch)))


def max_epochs_of_wide_rows(
    given: int | str, n_epochs: int, data: TrainingSet, model: MetaModel
) -> int:
    """Lower ``n_epochs`` for the built-in networks on images and on wide rows.

    On such rows each pass is costly, and a few suffice.
    """
    if not isinstance(given, str):
        return n_epochs
    module = model.network.body.module
    has_new_classes = "classes" in data.summary.novel(data.prior)
    is_family_on_images = isinstance(module, CNN) and isinstance(model.learner, FamilyLearner)
    if is_family_on_images and not has_new_classes:
        return min(n_epochs, _FAMILY_EPOCHS)
    if isinstance(module, MLP) and module.is_wide and model.network.partner is not None:
        return min(n_epochs, _PARTNERED_EPOCHS)
    # What more passes learn is the prior's own classes, which says nothing of new ones.
    if isinstance(module, MLP) and module.reads_words and has_new_classes:
        return min(n_epochs, math.ceil(_WORD_TASKS / len(data.prior)))
    if isinstance(module, MLP) and module.reads_embeddings and has_new_classes:
        n_tasks = max(_EMBEDDING_TASKS, data.n_prior_rows() // 4)
        return min(n_epochs, math.ceil(n_tasks / len(data.prior)))
    return n_epochs


def trial_epochs(given: int | str, n_epochs: int, data: TrainingSet, model: MetaModel) -> int:
    """Return the most epochs of a trial run that looks for overfitting, or 0 if none is needed.

    The risk is in many passes over few tasks of a table, which learn those tasks' labels by heart.
    """
    is_table = len(data.row_format.shape) == 1 and data.summary.novel(data.prior) == {None}
    is_at_risk = is_table and not model.has_per_task_labels and len(model.gaussian) > 0
    has_room = n_epochs >= 20 and data.n_groups(data.prior) >= 10
    return n_epochs // 4 if isinstance(given, str) and is_at_risk and has_room else 0


def max_epochs_after_trial(n_epochs: int, n_allowed: int, validation_losses: np.ndarray) -> int:
    """Lower ``n_epochs`` if the trial run's loss turned upward for good, or levelled off.

    The trial could take ``n_allowed`` epochs, and has a validation loss for each that it ran.
    """
    best = int(validation_losses.argmin())
    later = validation_losses[best + 1 :]
    around_best = validation_losses[max(0, best - 1) : best + 2].mean()
    # Counts are doubled, as the real run's falling rate covers half the ground of a constant one.
    if len(later) >= 6 and later[-4:].mean() > around_best:
        return 2 * (best + 1)
    has_stopped_early = len(validation_losses) < n_allowed
    return 2 * len(validation_losses) if has_stopped_early else n_epochs


def max_epochs_of_ensemble(given: int | str, n_rows: int, memory: Memory | None) -> int:
    """Return the most epochs for the ensemble of ``base_learner="bayes"``.

    They grow with the rows, since its epochs have a fixed number of steps. Its members stop early.
    A step's cost grows with a memory's slots, so a large memory gets fewer.
    """
    if not isinstance(given, str):
        return given
    n_epochs = int(np.clip(n_rows // 500, 40, 400))
    return n_epochs if memory is None else min(n_epochs, _EPOCHS_TIMES_SLOTS // memory.n_slots)


def prior_std(given: float | str, gaussian: GaussianWeights, has_prior: bool) -> Tensor:
    """Return the prior's width for each weight. ``has_prior`` is false for a data-free prior."""
    if not isinstance(given, str):
        return torch.full_like(gaussian.prior_std, given)
    widths = gaussian.typical_sizes() * (0.03 if has_prior else 0.3)
    if not has_prior and HEAD in gaussian.shapes:  # It starts at zero, so has no typical size.
        gaussian.named(widths)[HEAD].fill_(0.3)
    return widths


def kl_weight(
    given: float | str, usual: float, data: TrainingSet, model: MetaModel, is_asked_for: bool
) -> float:
    """Return ``usual`` if a posterior is worth training, and else infinity, which trains none.

    ``is_asked_for`` says that another setting would have no effect without a posterior.
    """
    if not isinstance(given, str):
        return given
    # The count of row blocks is random, so the kind of bound must not follow it.
    is_large = data.n_samples >= _POSTERIOR_SAMPLES and "rows" not in data.summary.novel(data.bound)
    pays = is_large and model.memory is None  # A posterior cannot add to a memory.
    return usual if is_asked_for or pays or len(data.prior) == 0 else math.inf


def error_cap(errors: np.ndarray, target_scale: float) -> float:
    """Return the cap on a regressor's errors, from their sizes on the prior's tasks.

    For Gaussian errors this is about three deviations. It is rounded, to be read in a sentence.
    """
    cap = max(1.5 * float(np.quantile(errors, 0.95)), 0.01 * target_scale)
    return float(f"{cap:.2g}")
