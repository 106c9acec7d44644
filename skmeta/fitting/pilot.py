"""A short trial run on most of the prior's tasks, to see how long training keeps paying."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
from skorch.callbacks import EarlyStopping, LRScheduler
from torch.optim.lr_scheduler import ConstantLR

from ..adaptation.model import MetaModel
from ..training.net import Schedule
from ..training.objectives import PriorObjective
from .nets import make_net
from .plan import TrainingPlan

# The trial ends when it gains less than this share in so many epochs, and so many steps.
_LEAST_GAIN = 0.01
_PATIENT_EPOCHS = 6
_PATIENT_STEPS = 48


def validation_losses(
    training: TrainingPlan,
    model: MetaModel,
    objective: PriorObjective,
    schedule: Schedule,
    n_epochs: int,
) -> np.ndarray:
    """After each epoch at a constant rate, until they stop falling. The model is left as it is."""
    patience = max(_PATIENT_EPOCHS, math.ceil(_PATIENT_STEPS / len(schedule)))
    stopping = EarlyStopping(patience=patience, threshold=_LEAST_GAIN)
    callbacks = [stopping, LRScheduler(ConstantLR, factor=1.0)]
    quiet = replace(training, callbacks=callbacks, verbose=0)
    net = make_net(quiet, deepcopy(model), objective, n_epochs).partial_fit(schedule)
    return np.array(net.history[:, "valid_loss"])
