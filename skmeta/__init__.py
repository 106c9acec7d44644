"""Few-shot meta-learning with certificates, as scikit-learn estimators."""

from . import baselines, bounds, datasets, metrics, plot
from ._version import __version__
from .bounds import Certificate, CertificateWarning, kl_inverse
from .estimators.few_shot import FewShotClassifier
from .estimators.held_out import certify
from .estimators.meta_adapt import MetaAdaptClassifier
from .estimators.pacbus import PACBUSMetaClassifier
from .estimators.selection import get_certificate
from .persistence import load, save
from .tasks.pipeline import TaskTransformer, make_task_pipeline
from .tasks.sampling import sample_tasks, tasks_from_groups
from .tasks.splitting import TaskKFold
from .tasks.task import Task

__all__ = [
    "Certificate",
    "CertificateWarning",
    "FewShotClassifier",
    "MetaAdaptClassifier",
    "PACBUSMetaClassifier",
    "Task",
    "TaskKFold",
    "TaskTransformer",
    "__version__",
    "baselines",
    "bounds",
    "certify",
    "datasets",
    "get_certificate",
    "kl_inverse",
    "load",
    "make_task_pipeline",
    "metrics",
    "plot",
    "sample_tasks",
    "save",
    "tasks_from_groups",
]
