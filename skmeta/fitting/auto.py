"""Every rule behind an "auto". Each returns a given value as it is.

A rule may look at the prior's tasks and at counts of groups, but never at the bound's tasks.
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
from ..networks.modules import CNN, MLP
from ..networks.network import HEAD, GaussianWeights
from ..tasks.class_labels import labels_look_shared
from ..tasks.summary import TaskSummary
from .training_set import TrainingSet

# For each phase: the optimizer steps to aim for, and the most epochs.
_BUDGETS = {"prior": (1200, 100), "posterior": (400, 20)}
_IMAGE_EPOCHS = 12
_WORD_TASKS = 320
_EMBEDDING_TASKS = 2000
_POSTERIOR_SAMPLES = 1000  # Below this, PAC-Bayes costs a trained prior more than it wins.


def prior_size(given: float | str, summary: TaskSummary) -> float:
    """The share of groups to top the prior's up to."""
    if not isinstance(given, str):
        return given
    # `sample_tasks` has made this choice already, and its blocks are few.
    is_chosen = summary.novelties.any() and not summary.certifiable.all()
    return 0.0 if is_chosen else 0.5


def prior_size_of_rows(given: float | str) -> float:
    return 0.7 if isinstance(given, str) else given


def label_space(given: str, data: TrainingSet) -> str:
    if given != "auto":
        return given
    if len(data.prior) == 0 or "classes" in data.summary.novel(data.prior):
        return "per_task"
    return "shared" if labels_look_shared(data.sample()) else "per_task"


def head_init(given: str, has_shared_head: bool, module: nn.Module) -> str:
    if given != "auto":
        return given
    if has_shared_head:
        return "learned"
    return "cosine" if isinstance(module, MLP) and module.is_wide else "prototype"


def with_inner_lr(learner: Learner, smallest_task: int) -> Learner:
    """The learner with a step size, unless it has one or meta-learns it."""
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
    steps = max(1, learner.steps)
    if len(learner.layers) == 1:
        return min(MAX_HEAD_STEP, math.sqrt(smallest_task) / (3 * steps))
    # Past this, the gap between two runs grows exponentially with the steps.
    return 1 / (steps * learner.smoothness())


def max_epochs(given: int | str, phase: str, steps_per_epoch: int) -> int:
    if not isinstance(given, str):
        return given
    budget, most = _BUDGETS[phase]
    return min(most, math.ceil(budget / max(1, steps_per_epoch)))


def max_epochs_of_wide_rows(
    given: int | str, n_epochs: int, data: TrainingSet, model: MetaModel
) -> int:
    """Fewer, for the built-in networks on rows where each pass is dear and a few suffice."""
    if not isinstance(given, str):
        return n_epochs
    module = model.network.body.module
    has_new_classes = "classes" in data.summary.novel(data.prior)
    if isinstance(module, CNN) and isinstance(model.learner, FamilyLearner) and not has_new_classes:
        return min(n_epochs, _IMAGE_EPOCHS)
    # What more passes learn is the prior's own classes, which says nothing of new ones.
    if isinstance(module, MLP) and module.reads_words and has_new_classes:
        return min(n_epochs, math.ceil(_WORD_TASKS / len(data.prior)))
    if isinstance(module, MLP) and module.reads_embeddings and has_new_classes:
        n_tasks = max(_EMBEDDING_TASKS, data.n_prior_rows() // 4)
        return min(n_epochs, math.ceil(n_tasks / len(data.prior)))
    return n_epochs


def pilot_epochs(given: int | str, n_epochs: int, data: TrainingSet, model: MetaModel) -> int:
    """The most epochs of a trial run; 0 for none.

    It takes many passes over few tasks of a table to learn their own labels by heart.
    """
    is_table = len(data.row_format.shape) == 1 and data.summary.novel(data.prior) == {None}
    is_at_risk = is_table and not model.has_per_task_labels and len(model.gaussian) > 0
    has_room = n_epochs >= 20 and data.n_groups(data.prior) >= 10
    return n_epochs // 4 if isinstance(given, str) and is_at_risk and has_room else 0


def max_epochs_after_pilot(n_epochs: int, n_allowed: int, validation_losses: np.ndarray) -> int:
    """Fewer, if the trial's loss turned upward for good, or levelled off before its time was up."""
    best = int(validation_losses.argmin())
    later = validation_losses[best + 1 :]
    around_best = validation_losses[max(0, best - 1) : best + 2].mean()
    # The falling rate covers half the ground of the trial's constant one.
    if len(later) >= 6 and later[-4:].mean() > around_best:
        return 2 * (best + 1)
    return 2 * len(validation_losses) if len(validation_losses) < n_allowed else n_epochs


def max_epochs_of_ensemble(given: int | str, n_rows: int) -> int:
    """Its epochs have a fixed number of steps, and its members stop early."""
    if not isinstance(given, str):
        return given
    return int(np.clip(n_rows // 500, 40, 400))


def prior_std(given: float | str, gaussian: GaussianWeights, has_prior: bool) -> Tensor:
    """The prior's width in each coordinate."""
    if not isinstance(given, str):
        return torch.full_like(gaussian.prior_std, given)
    widths = gaussian.typical_sizes() * (0.03 if has_prior else 0.3)
    if not has_prior and HEAD in gaussian.shapes:  # It starts at zero.
        gaussian.named(widths)[HEAD].fill_(0.3)
    return widths


def kl_weight(given: float | str, usual: float, data: TrainingSet, is_asked_for: bool) -> float:
    """``is_asked_for``: another setting has no effect without a posterior."""
    if not isinstance(given, str):
        return given
    # The count of row blocks is random, so the kind of bound must not follow it.
    is_large = data.n_samples >= _POSTERIOR_SAMPLES and "rows" not in data.summary.novel(data.bound)
    return usual if is_asked_for or is_large or len(data.prior) == 0 else math.inf


def error_cap(errors: np.ndarray, target_scale: float) -> float:
    """Where to cap a regressor's errors, from their sizes on the prior's tasks.

    For Gaussian errors this is about three deviations. It is rounded, to be read in a sentence.
    """
    cap = max(1.5 * float(np.quantile(errors, 0.95)), 0.01 * target_scale)
    return float(f"{cap:.2g}")
