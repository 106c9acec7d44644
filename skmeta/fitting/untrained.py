"""The `Fitted` of a model that has had no earlier tasks, and so has learned nothing yet."""

from torch import nn

from ..data.row_format import RowFormat
from ..evidence.evidence import Refusal
from ..learners.linear import LinearLearner
from ..learners.predictor import Predictor
from ..networks.body import Body, InputForm
from ..networks.probing import dtype_of
from ..networks.runtime import torch_settings
from ..tasks.seen import SeenData
from ..tasks.targets import Numbers, Target
from .building import Blueprint, assemble
from .fitted import Fitted
from .plan import NetworkPlan, Plan, TrainingPlan
from .scheme import Measured

NO_EARLIER_TASKS = Refusal("Nothing was measured since this model last learned from rows.")
_CAP_IN_DEVIATIONS = 3


def untrained_fit(row_format: RowFormat, target: Target) -> Fitted:
    """Return a fit that reads such rows and targets, and leaves all learning to the support."""
    plan = Plan(
        target=target,
        label_space="per_task",
        support_size=None,
        prior_size=0.0,
        prior_std=0.0,
        network=NetworkPlan(),
        learner=LinearLearner(),
        training=TrainingPlan(),
        device="cpu",
        n_jobs=None,
        distributed=False,
        random_state=0,
        settings={},
    )
    blueprint = Blueprint(row_format, InputForm(), target, 0, "learned", 1, None, is_linear=True)
    with torch_settings():
        module = nn.Identity()
        body = Body(module, blueprint.input_form, dtype_of(module))
        model = assemble(plan, blueprint, body, row_format.shape[0])
        predictor = Predictor(model, model.gaussian.prior_mean.detach(), seed=0)
    cap = float(f"{_CAP_IN_DEVIATIONS * target.scale:.2g}") if isinstance(target, Numbers) else None
    measured = Measured(NO_EARLIER_TASKS, cap, kept=NO_EARLIER_TASKS)
    return Fitted(plan, blueprint, module, predictor, measured, SeenData.nothing(), {}, {})
