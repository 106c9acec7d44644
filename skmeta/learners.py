"""Your own way to adapt to a task, meta-trained and certified like the built-in ones."""

from .nn.learners.head import HeadLearner
from .nn.learners.head_checks import check_learner

__all__ = ["HeadLearner", "check_learner"]
