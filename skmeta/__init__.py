"""Few-shot meta-learning with certificates, as scikit-learn estimators."""

from . import baselines, bounds, datasets, learners, losses, metrics, plot
from ._version import __version__
from .bounds import Certificate, CertificateWarning, kl_inverse
from .certification.estimate import cross_val_estimate
from .certification.held_out import certify, compare
from .certification.monitor import Monitor
from .certification.selection import (
    calibrate,
    can_answer,
    get_certificate,
    is_known,
    predict_interval,
    predict_set,
)
from .estimators.few_shot import FewShotClassifier, FewShotRegressor
from .estimators.meta_adapt import MetaAdaptClassifier, MetaAdaptRegressor
from .estimators.onnx_export import export_onnx
from .estimators.pacbus import PACBUSMetaClassifier, PACBUSMetaRegressor
from .storage import load, save
from .tables.estimators import GroupedClassifier, GroupedRegressor
from .tasks.sampling import sample_tasks, tasks_from_groups
from .tasks.splitting import TaskKFold
from .tasks.steps import TaskTransformer, make_task_pipeline
from .tasks.task import Task
from .validation.report import validation_report

__all__ = [
    "Certificate",
    "CertificateWarning",
    "FewShotClassifier",
    "FewShotRegressor",
    "GroupedClassifier",
    "GroupedRegressor",
    "MetaAdaptClassifier",
    "MetaAdaptRegressor",
    "Monitor",
    "PACBUSMetaClassifier",
    "PACBUSMetaRegressor",
    "Task",
    "TaskKFold",
    "TaskTransformer",
    "__version__",
    "baselines",
    "bounds",
    "calibrate",
    "can_answer",
    "certify",
    "compare",
    "cross_val_estimate",
    "datasets",
    "export_onnx",
    "get_certificate",
    "is_known",
    "kl_inverse",
    "learners",
    "load",
    "losses",
    "make_task_pipeline",
    "metrics",
    "plot",
    "predict_interval",
    "predict_set",
    "sample_tasks",
    "save",
    "tasks_from_groups",
    "validation_report",
]
