"""Your own way to adapt to a task, meta-trained and certified like the built-in ones."""

from .head import HeadLearner, check_learner

__all__ = ["HeadLearner", "check_learner"]
