"""Writing and reading, through skops, the pipelines and searches around our estimators.

skops is given scikit-learn's objects alone. Ours are first swapped for tagged dicts, so that a file
names none of our modules, and our estimators keep their own format.
"""

import io
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cache
from inspect import isclass, isfunction
from typing import Any

import numpy as np
import pandas as pd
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
from ..estimators.few_shot import BaseFewShot, FewShotClassifier, FewShotRegressor
from ..tables.base import BaseGrouped
from ..tables.estimators import GroupedClassifier, GroupedRegressor
from ..tasks.splitting import TaskKFold
from ..tasks.step_layout import TableLayout
from ..tasks.steps import TaskTransformer
from .fits import WrongModelError

_TAG = "$skmeta"
# Files hold these keys, so they must not change.
_SKMETA_CLASSES: dict[str, type] = {
    "unfitted grouped classifier": GroupedClassifier,
    "unfitted grouped regressor": GroupedRegressor,
    "unfitted few-shot classifier": FewShotClassifier,
    "unfitted few-shot regressor": FewShotRegressor,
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
_SKMETA_FUNCTIONS = {name: getattr(metrics, name) for name in metrics.__all__}
# Stock pipelines and searches hold these too, and skops does not trust them by itself.
_OTHER_STOCK_NAMES = (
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

    tagger = _Tagger()
    try:
        content = skops.io.dumps(tagger.copy(wrapper))
        # What cannot be read back, such as a lambda, must fail now.
        skops.io.loads(content, trusted=skops.io.get_untrusted_types(data=content))
    except Exception as error:
        raise TypeError(
            f"This {type(wrapper).__name__} holds something that cannot be saved without code "
            f"({error!r}). Use scikit-learn's own steps and named functions, or joblib.dump."
        ) from error
    return np.frombuffer(content, np.uint8), tagger.estimators


def read_wrapper(stored: np.ndarray, estimators: list[Any], trusted: Collection[str]) -> Any:
    """Build a pipeline or search from its bytes, and put our estimators back into it."""
    import skops.io

    content = stored.tobytes()
    _check_archive(content)
    needed = skops.io.get_untrusted_types(data=content)
    if isinstance(trusted, str):
        trusted = [trusted]
    allowed = _stock_names().union(trusted)
    unknown = [name for name in needed if name not in allowed]
    if unknown:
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
    return _Untagger(estimators).copy(loaded)


class _SwappingCopier(ABC):
    """Copies nested containers and estimators, and swaps some of what they hold on the way."""

    def __init__(self) -> None:
        # Each original is kept beside its copy, so that no other object can get its id.
        self._copies: dict[int, tuple[Any, Any]] = {}

    @abstractmethod
    def swap(self, value: Any) -> Any:
        """Return what takes the value's place, or the value itself to have it copied."""

    def copy(self, value: Any) -> Any:
        """Return the copy of a value. An object that is held twice is copied once."""
        if value is None or isinstance(value, str | int | float | np.generic):
            return value
        if id(value) not in self._copies:
            result = self.swap(value)
            if result is value:
                result = self._copy_contents(value)
            self._copies[id(value)] = value, result
        return self._copies[id(value)][1]

    def _copy_contents(self, value: Any) -> Any:
        """Copy a container or an estimator with what it holds. Return anything else as it is."""
        kind = type(value)
        if kind in (list, tuple):
            return kind(map(self.copy, value))
        if kind is dict:
            return {key: self.copy(item) for key, item in value.items()}
        if isinstance(value, np.ndarray) and value.dtype == object:
            items = np.fromiter(map(self.copy, np.asarray(value).flat), object).reshape(value.shape)
            return np.ma.array(items, mask=value.mask) if np.ma.isMA(value) else items
        if _name_of(kind) == "sklearn.utils._metadata_requests.MetadataRequest":
            return _without_owner(value)
        is_scorer = _name_of(kind).startswith("sklearn.metrics._scorer.")
        if isinstance(value, BaseEstimator) or is_scorer:
            copied = _instance(kind, self.copy(vars(value)))
            if isinstance(copied, Pipeline):
                copied.memory = None  # A refit would unpickle whatever lies in that folder.
            return copied
        return value


class _Tagger(_SwappingCopier):
    """Swaps each object that skops is not to see for plain data, and collects our estimators."""

    def __init__(self) -> None:
        super().__init__()
        self.estimators: list[Any] = []

    def swap(self, value: Any) -> Any:
        is_fitted_table = isinstance(value, BaseGrouped) and hasattr(value, "schema_")
        is_adapted = isinstance(value, BaseFewShot) and hasattr(value, "adaptation_")
        if is_fitted_table or is_adapted or isinstance(value, BaseMetaEstimator):
            self.estimators.append(value)
            return {_TAG: "estimator", "number": len(self.estimators) - 1}
        for key, kind in _SKMETA_CLASSES.items():
            if type(value) is kind:
                return {_TAG: key, "state": self.copy(vars(value))}
        for name, function in _SKMETA_FUNCTIONS.items():
            if value is function:
                return {_TAG: "function", "name": name}
        if type(value).__name__ in ("rv_continuous_frozen", "rv_discrete_frozen"):
            name = value.dist.name
            if type(value.dist) is type(_distribution(name)):
                return {_TAG: "distribution", "name": name, "args": value.args, "kwds": value.kwds}
        if isinstance(value, pd.Series | pd.Index):  # skops cannot write their insides.
            plain = value.astype(str) if value.dtype.kind in "mM" else value
            dtype = self.swap(value.dtype) if value.dtype == "category" else str(value.dtype)
            cells = {"data": self.copy(plain.tolist()), "dtype": dtype}
            if isinstance(value, pd.Index):
                return {_TAG: "index", "cells": cells, "names": list(value.names)}
            index = self.swap(value.index)
            return {_TAG: "series", "cells": cells, "index": index, "name": value.name}
        if value is pd.NA:
            return {_TAG: "gap"}
        if isinstance(value, pd.CategoricalDtype):
            return {_TAG: "levels", "levels": self.swap(value.categories), "ordered": value.ordered}
        if type(value).__module__.startswith("pyarrow."):
            raise TypeError("skops would write only the shell of a pyarrow object")
        if isinstance(value, pd.api.extensions.ExtensionArray):
            return self.copy(value.tolist())  # A choice of columns or levels.
        return value


class _Untagger(_SwappingCopier):
    """Swaps each tagged dict from a `_Tagger` for the object that it stands for."""

    def __init__(self, estimators: list[Any]) -> None:
        super().__init__()
        self.estimators = estimators

    def swap(self, value: Any) -> Any:
        match value:
            case {"$skmeta": "estimator", "number": number}:
                return self.estimators[number]
            case {"$skmeta": "function", "name": name}:
                return _SKMETA_FUNCTIONS[name]
            case {"$skmeta": "distribution", "name": name, "args": args, "kwds": kwds}:
                return _distribution(name)(*args, **kwds)
            case {"$skmeta": "index", "cells": cells, "names": names}:
                return pd.Index(**self.copy(cells)).set_names(names)
            case {"$skmeta": "series", "cells": cells, "index": index, "name": name}:
                return pd.Series(**self.copy(cells), index=self.swap(index), name=name)
            case {"$skmeta": "gap"}:
                return pd.NA
            case {"$skmeta": "levels", "levels": levels, "ordered": ordered}:
                return pd.CategoricalDtype(self.swap(levels), ordered)
            case {"$skmeta": key, "state": state}:
                return _skmeta_instance(_SKMETA_CLASSES[key], self.copy(state))
        return value


def _distribution(name: str) -> Any:
    distribution = vars(stats).get(name)
    if not isinstance(distribution, stats.rv_continuous | stats.rv_discrete):
        raise ValueError(f"{name!r} is none of scipy's distributions")
    return distribution


def _without_owner(request: Any) -> Any:
    """Copy a request for metadata with only the name of the estimator that it points back at."""
    state = {
        name: _without_owner(value) if hasattr(value, "owner") else value
        for name, value in vars(request).items()
    }
    owner = request.owner
    state["owner"] = owner if isinstance(owner, str) else type(owner).__name__
    return _instance(type(request), state)


def _skmeta_instance(kind: type, state: dict[str, Any]) -> Any:
    """Build one of our own objects. Its state may be of an earlier format, as a pickle's may."""
    instance = _instance(kind, {})
    is_versioned = isinstance(instance, Versioned)
    vars(instance).update(unpack_state(instance, state) if is_versioned else state)
    return instance


def _instance(kind: type, state: dict[str, Any]) -> Any:
    """Make an object that has these attributes, without calling its ``__init__``."""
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
    stock = [*scores, *filters, *splitters, *optimizers, make_column_selector, FrozenEstimator]
    return frozenset(map(_name_of, stock)).union(_OTHER_STOCK_NAMES)


def _name_of(class_or_function: Any) -> str:
    return f"{class_or_function.__module__}.{class_or_function.__name__}"
