"""The pipelines and searches around our estimators, written and read by skops.

skops is given scikit-learn's objects alone. Ours are first swapped for tagged dicts, so that a file
names none of our modules, and our estimators keep their own format.
"""

import io
import zipfile
from collections.abc import Callable, Collection
from functools import cache
from inspect import isclass, isfunction
from typing import Any

import numpy as np
import sklearn.feature_selection
import sklearn.metrics
import sklearn.model_selection
import torch
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_selector
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from .. import losses, metrics
from .._pickling import Versioned, unpack_state
from ..estimators.base import BaseMetaEstimator
from ..tables.base import BaseGrouped
from ..tables.estimators import GroupedClassifier, GroupedRegressor
from ..tasks.splitting import TaskKFold
from ..tasks.step_layout import TableLayout
from ..tasks.steps import TaskTransformer
from .fits import WrongModelError

_TAG = "$skmeta"
# Files hold these keys, so they must not change.
_OWN_CLASSES: dict[str, type] = {
    "unfitted grouped classifier": GroupedClassifier,
    "unfitted grouped regressor": GroupedRegressor,
    "task step": TaskTransformer,
    "table layout": TableLayout,
    "task folds": TaskKFold,
    "task scorer": metrics.TaskScorer,
    "certificate scorer": metrics.CertificateScorer,
    "absolute error": losses.AbsoluteError,
    "cost": losses.Cost,
    "squared error": losses.SquaredError,
    "tolerance": losses.Tolerance,
}
_OWN_FUNCTIONS = {name: getattr(metrics, name) for name in metrics.__all__}
_PLAIN_PARTS = (
    "builtins.frozenset",
    "builtins.range",
    "numpy.dtype",
    "sklearn.compose._column_transformer._RemainderColsList",
    "sklearn.metrics._scorer._MultimetricScorer",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.metrics._scorer._Scorer",
    "sklearn.model_selection._search_successive_halving.HalvingGridSearchCV",
    "sklearn.model_selection._search_successive_halving.HalvingRandomSearchCV",
    "sklearn.model_selection._split._CVIterableWrapper",
    "sklearn.utils._metadata_requests.MetadataRequest",
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
)


def write_wrapper(wrapper: Any) -> tuple[np.ndarray, list[Any]]:
    """Return the bytes of a pipeline or search, and our estimators, which are taken out of it."""
    import skops.io  # Importing it imports all of scikit-learn.

    estimators: list[Any] = []

    def swap(value: Any, walk: Callable[[Any], Any]) -> Any:
        is_fitted_table = isinstance(value, BaseGrouped) and hasattr(value, "schema_")
        if is_fitted_table or isinstance(value, BaseMetaEstimator):
            estimators.append(value)
            return {_TAG: "estimator", "number": len(estimators) - 1}
        return _as_plain(value, walk)

    try:
        content = skops.io.dumps(_rebuilt(wrapper, swap))
        # What cannot be read back, such as a lambda, must fail now.
        skops.io.loads(content, trusted=skops.io.get_untrusted_types(data=content))
    except Exception as error:
        raise TypeError(
            f"This {type(wrapper).__name__} holds something that cannot be saved without code "
            f"({error!r}). Use scikit-learn's own steps and named functions, or joblib.dump."
        ) from error
    return np.frombuffer(content, np.uint8), estimators


def read_wrapper(stored: np.ndarray, estimators: list[Any], trusted: Collection[str]) -> Any:
    """Build a pipeline or search from its bytes, and put our estimators back into it."""
    import skops.io

    def swap(value: Any, walk: Callable[[Any], Any]) -> Any:
        match value:
            case {"$skmeta": "estimator", "number": number}:
                return estimators[number]
            case {"$skmeta": "function", "name": name}:
                return _OWN_FUNCTIONS[name]
            case {"$skmeta": "distribution", "name": name, "args": args, "kwds": kwds}:
                return _distribution(name)(*args, **kwds)
            case {"$skmeta": key, "state": state}:
                return _own_instance(_OWN_CLASSES[key], walk(state))
        return value

    content = stored.tobytes()
    _check_archive(content)
    needed = skops.io.get_untrusted_types(data=content)
    allowed = {*_stock_names(), *([trusted] if isinstance(trusted, str) else trusted)}
    if unknown := [name for name in needed if name not in allowed]:
        raise WrongModelError(
            f"The pipeline or search uses {unknown}, and load runs no code that a file names. If "
            f"you trust these, allow their import with trusted={unknown}."
        )
    try:
        loaded = skops.io.loads(content, trusted=needed)
    except (AttributeError, ImportError) as error:
        raise WrongModelError(
            f"The file is intact, but its steps hold something that is gone ({error}). "
            f"This is scikit-learn {sklearn.__version__}; load it with the version that saved it."
        ) from error
    return _rebuilt(loaded, swap)


def _as_plain(value: Any, walk: Callable[[Any], Any]) -> Any:
    """Return plain data for an object that skops is not to see, and any other as it is."""
    for key, kind in _OWN_CLASSES.items():
        if type(value) is kind:
            return {_TAG: key, "state": walk(vars(value))}
    for name, function in _OWN_FUNCTIONS.items():
        if value is function:
            return {_TAG: "function", "name": name}
    if type(value).__name__ in ("rv_continuous_frozen", "rv_discrete_frozen"):
        name = value.dist.name
        if type(value.dist) is type(_distribution(name)):
            return {_TAG: "distribution", "name": name, "args": value.args, "kwds": value.kwds}
    if type(value).__module__.partition(".")[0] == "pandas" and hasattr(value, "tolist"):
        return value.tolist()  # A choice of columns.
    return value


def _distribution(name: str) -> Any:
    found = vars(stats).get(name)
    if not isinstance(found, stats.rv_continuous | stats.rv_discrete):
        raise ValueError(f"{name!r} is none of scipy's distributions")
    return found


def _rebuilt(root: Any, swap: Callable[[Any, Callable[[Any], Any]], Any]) -> Any:
    """Return a copy with each part that ``swap`` changes replaced. Shared parts stay shared."""
    done: dict[int, tuple[Any, Any]] = {}

    def walk(value: Any) -> Any:
        if value is None or isinstance(value, str | int | float | np.generic):
            return value
        if id(value) not in done:
            swapped = swap(value, walk)
            done[id(value)] = value, _with_parts(value, walk) if swapped is value else swapped
        return done[id(value)][1]

    return walk(root)


def _with_parts(value: Any, walk: Callable[[Any], Any]) -> Any:
    """Return a copy of a container or an estimator, with ``walk`` applied to what it holds."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(walk, value))
    if kind is dict:
        return {key: walk(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == object:
        items = np.fromiter(map(walk, np.asarray(value).flat), object).reshape(value.shape)
        return np.ma.array(items, mask=value.mask) if np.ma.isMA(value) else items
    if _name_of(kind) == "sklearn.utils._metadata_requests.MetadataRequest":
        return _without_owner(value)
    if isinstance(value, BaseEstimator) or _name_of(kind).startswith("sklearn.metrics._scorer."):
        twin = _instance(kind, walk(vars(value)))
        if isinstance(twin, Pipeline):
            twin.memory = None  # A refit would unpickle whatever lies in that folder.
        return twin
    return value


def _without_owner(request: Any) -> Any:
    """Copy a request for metadata with only the name of the estimator that it points back at."""
    parts = {
        name: _without_owner(part) if hasattr(part, "owner") else part
        for name, part in vars(request).items()
    }
    owner = request.owner
    name = owner if isinstance(owner, str) else type(owner).__name__
    return _instance(type(request), parts | {"owner": name})


def _own_instance(kind: type, state: dict[str, Any]) -> Any:
    """Build one of our own objects. Its state may be of an earlier format, as a pickle's may."""
    instance = _instance(kind, {})
    is_versioned = isinstance(instance, Versioned)
    vars(instance).update(unpack_state(instance, state) if is_versioned else state)
    return instance


def _instance(kind: type, state: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    vars(instance).update(state)
    return instance


def _check_archive(content: bytes) -> None:
    """Refuse a compressed archive, so that a small file never unpacks into a large one."""
    try:
        entries = zipfile.ZipFile(io.BytesIO(content)).infolist()
    except zipfile.BadZipFile as error:
        raise ValueError(f"its steps cannot be read: {error}") from None
    is_compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in entries)
    if is_compressed or sum(entry.compress_size for entry in entries) > len(content):
        raise ValueError("its steps would unpack to more than the file holds")


@cache
def _stock_names() -> frozenset[str]:
    """Name what stock steps and searches hold, besides the estimators that skops trusts itself."""
    scores = [
        value
        for name, value in vars(sklearn.metrics).items()
        if name.endswith(("_score", "_error", "_loss", "_corrcoef"))
    ]
    filters = filter(isfunction, vars(sklearn.feature_selection).values())
    splitters = [v for v in vars(sklearn.model_selection).values() if hasattr(v, "get_n_splits")]
    optimizers = filter(isclass, vars(torch.optim).values())
    parts = [*scores, *filters, *splitters, *optimizers, make_column_selector, FrozenEstimator]
    return frozenset(map(_name_of, parts)).union(_PLAIN_PARTS)


def _name_of(part: Any) -> str:
    return f"{part.__module__}.{part.__name__}"
