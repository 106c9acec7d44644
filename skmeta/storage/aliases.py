"""Where the names that released pickles hold are found today.

A pickle names a class or function by its module. When one that a pickle can name moves, is renamed
or goes, its old name goes into one of these tables, and nowhere else.
"""

import sys
from importlib import import_module
from itertools import product
from types import ModuleType

# Today's module, then some of its names, then the modules that held those before.
_MOVED = [
    ("baselines.mlap", "MLAPClassifier", "baselines._mlap"),
    ("baselines.mr_maml", "MRMAMLClassifier", "baselines._mr_maml"),
    ("baselines.simple", "FLIBatchClassifier", "baselines._fli baselines.fli"),
    ("baselines.simple", "_DistanceToLastIterate", "baselines._fli"),
    ("baselines.simple", "MAMLClassifier", "baselines._maml baselines.maml"),
    ("baselines.simple", "PrototypicalClassifier", "baselines._prototypical"),
    ("baselines.simple", "PrototypicalClassifier", "baselines.prototypical"),
    ("baselines.simple", "VariationalClassifier", "baselines._variational baselines.variational"),
    ("bounds.certificate", "Certificate", "bounds._certificate"),
    ("data.row_format", "RowFormat", "tasks.rows data.rows"),
    ("fitting.callbacks", "Progress", "training.callbacks"),
    ("fitting.net", "MetaNet", "training.net"),
    ("fitting.objectives", "MLAPLoss ScaledLoss TaskLoss", "training.losses"),
    ("fitting.objectives", "PosteriorObjective PriorObjective", "training.objectives"),
    ("learners.closed_form", "PrototypeLearner", "nn.learners.prototype"),
    ("learners.closed_form", "RidgeLearner", "nn.learners.ridge"),
    ("learners.gd", "GradientLearner", "nn.learners.gd"),
    ("learners.head", "HeadLearner", "nn.learners.head"),
    ("learners.model", "MetaModel", "nn.model"),
    ("learners.particles", "ParticleLearner", "nn.learners.particles"),
    ("learners.projected", "ProjectedLearner", "nn.learners.projected"),
    ("learners.variational", "VariationalLearner", "nn.learners.variational"),
    ("losses.base", "Custom", "losses._custom losses.custom"),
    ("losses.classes", "BalancedError Brier Cost ErrorRate", "losses._classes"),
    ("losses.classes", "OneMinusAUC OneMinusPrecision OneMinusRecall", "losses._classes"),
    ("losses.classes", "ErrorRate", "losses"),
    ("losses.numbers", "AbsoluteError SquaredError Tolerance", "losses._numbers"),
    ("networks.body", "Body InputForm", "nn.body"),
    ("networks.copying", "_load_script", "nn.parcels networks.pickling"),
    ("networks.copying", "_load_wrapped unwrapped", "networks.pickling"),
    ("networks.modules", "CNN MLP Standardize", "nn.modules"),
    ("networks.modules", "Standardize", "networks.scaling"),
    ("networks.network", "GaussianWeights", "nn.gaussian"),
    ("networks.network", "Network", "nn.network"),
    ("networks.stacks", "Stack", "nn.stacks"),
    ("tables.estimators", "GroupedClassifier GroupedRegressor", "estimators.grouped"),
    ("tasks.seen", "SeenData", "tasks.census"),
    ("tasks.step_layout", "TableLayout", "tasks.layout steps.layout"),
    ("tasks.steps", "TaskTransformer", "tasks.pipeline steps.pipeline"),
    ("tasks.task", "Deck Episode Pool", "tasks.pools"),
    ("tasks.transforming", "RowStep TransformedTasks", "steps.transforming"),
]
_RENAMED = {
    "estimators.record.restore": "storage.pickles.restore",
    "metrics._CertificateScorer": "metrics.CertificateScorer",
    "metrics._TaskScorer": "metrics.TaskScorer",
    "networks.copying.Unwrapped": "networks.copying.WrapperStandIn",
    "networks.modules.Columns": "networks.modules.ScaledColumns",
    "nn.parcels._load_parcel": "networks.copying._load_wrapped",
    "nn.parcels.unpacked": "networks.copying.unwrapped",
    "steps.pipeline._Marks": "tasks.steps._LearnedTasks",
}
# Of these, only the attributes are read, by the first release's migration.
_GONE = [
    "baselines._mr_maml._LinearKL",
    "bounds._evidence.Evidence",
    "estimators.fitted.Blueprint",
    "estimators.fitted.Fitted",
    "nn.predictor.Predictor",
]


def register_aliases() -> None:
    """Make every old name importable."""
    for module, names, old_modules in _MOVED:
        for old_module, name in product(old_modules.split(), names.split()):
            _offer(f"{old_module}.{name}", _find(f"{module}.{name}"))
    for old, new in _RENAMED.items():
        _offer(old, _find(new))
    for old in _GONE:
        module, _, name = old.rpartition(".")
        _offer(old, type(name, (), {"__module__": f"skmeta.{module}"}))


def _find(path: str) -> object:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"skmeta.{module}"), name)


def _offer(path: str, value: object) -> None:
    module, _, name = path.rpartition(".")
    setattr(_module(module), name, value)


def _module(path: str) -> ModuleType:
    """Return the module of that name, or put an empty one in its place."""
    if "." in path:
        _module(path.rpartition(".")[0])
    name = f"skmeta.{path}"
    try:
        return import_module(name)
    except ModuleNotFoundError:
        module = sys.modules[name] = ModuleType(name)
        module.__path__ = []
        return module
