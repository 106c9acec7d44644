"""Where the names that released pickles hold are found today.

A pickle names a class or function by its module. When one that a pickle can name moves, is renamed
or goes, its old name goes into one of these tables, and nowhere else.
"""

import sys
from importlib import import_module
from types import ModuleType

# Modules that moved with all their names.
MOVED = {
    "baselines._fli": "baselines.fli",
    "baselines._maml": "baselines.maml",
    "baselines._mlap": "baselines.mlap",
    "baselines._mr_maml": "baselines.mr_maml",
    "baselines._prototypical": "baselines.prototypical",
    "baselines._variational": "baselines.variational",
    "bounds._certificate": "bounds.certificate",
    "datasets._permuted": "datasets.episodes",
    "bounds.inequality": "bounds.base",
    "data.rows": "data.row_format",
    "independence.census": "independence.seen",
    "losses._classes": "losses.classes",
    "losses._custom": "losses.base",
    "losses.custom": "losses.base",
    "losses._numbers": "losses.numbers",
    "networks.pickling": "networks.copying",
    "networks.scaling": "networks.modules",
    "nn.body": "networks.body",
    "nn.gaussian": "networks.network",
    "nn.learners.gd": "learners.gd",
    "nn.learners.head": "learners.head",
    "nn.learners.particles": "learners.particles",
    "nn.learners.projected": "learners.projected",
    "nn.learners.prototype": "learners.prototype",
    "nn.learners.ridge": "learners.ridge",
    "nn.learners.variational": "learners.variational",
    "nn.model": "adaptation.model",
    "nn.modules": "networks.modules",
    "nn.network": "networks.network",
    "nn.parcels": "networks.copying",
    "nn.stacks": "networks.stacks",
    "tables.ids": "data.ids",
    "tables.words": "tables.target_encoding",
    "tasks.census": "independence.seen",
    "tasks.layout": "steps.layout",
    "tasks.pipeline": "steps.pipeline",
    "training.losses": "training.objectives",
    "tasks.pools": "tasks.task",
    "tasks.rows": "data.row_format",
    "tasks.table_tasks": "tasks.task",
}
# Single names. None stands for a class that is gone, of which only the attributes are read.
RENAMED: dict[str, str | None] = {
    "baselines._mr_maml._LinearKL": None,
    "bounds._evidence.Evidence": None,
    "nn.predictor.Predictor": None,
    "estimators.record.restore": "persistence.pickles.restore",
    "estimators.grouped.GroupedClassifier": "grouped.estimators.GroupedClassifier",
    "estimators.grouped.GroupedRegressor": "grouped.estimators.GroupedRegressor",
    "metrics._TaskScorer": "metrics.TaskScorer",
    "metrics._CertificateScorer": "metrics.CertificateScorer",
    "estimators.fitted.Blueprint": None,
    "estimators.fitted.Fitted": None,
    "networks.copying.Unwrapped": "networks.copying.WrapperStandIn",
    "networks.modules.Columns": "networks.modules.ScaledColumns",
    "nn.parcels._load_parcel": "networks.copying._load_wrapped",
    "nn.parcels.unpacked": "networks.copying.unwrapped",
    "steps.pipeline._Marks": "steps.pipeline._LearnedTasks",
}


def register_aliases() -> None:
    for old, new in MOVED.items():
        names = vars(import_module(f"skmeta.{new}"))
        vars(_module(old)).update({k: v for k, v in names.items() if not k.startswith("__")})
    for old, target in RENAMED.items():
        home, _, name = old.rpartition(".")
        if target is None:
            value = type(name, (), {"__module__": f"skmeta.{home}"})
        else:
            new_home, _, new_name = target.rpartition(".")
            value = getattr(import_module(f"skmeta.{new_home}"), new_name)
        setattr(_module(home), name, value)


def _module(path: str) -> ModuleType:
    """The module of that name, or an empty one in its place."""
    if "." in path:
        _module(path.rpartition(".")[0])
    name = f"skmeta.{path}"
    try:
        return import_module(name)
    except ModuleNotFoundError:
        module = sys.modules[name] = ModuleType(name)
        module.__path__ = []
        return module
