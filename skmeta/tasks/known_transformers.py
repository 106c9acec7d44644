"""What is known of scikit-learn's own transformers: which can work in bulk, and which take dates.

A subclass may behave differently, so types must match exactly.
"""

from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn import decomposition, feature_selection, impute, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer, text
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import check_array

from ..data.containers import column_names, is_table, time_columns

_SCALERS = {
    preprocessing.Binarizer,
    preprocessing.KBinsDiscretizer,
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.PolynomialFeatures,
    preprocessing.QuantileTransformer,
    preprocessing.RobustScaler,
    preprocessing.StandardScaler,
    impute.MissingIndicator,
    impute.SimpleImputer,
}
# These look values up, pick columns, or do exactly rounded arithmetic on one row in a fixed order.
_SAME_IN_BULK = _SCALERS | {
    preprocessing.OneHotEncoder,
    preprocessing.OrdinalEncoder,
    preprocessing.TargetEncoder,
    feature_selection.SelectFromModel,
    feature_selection.SelectKBest,
    feature_selection.SelectPercentile,
    feature_selection.VarianceThreshold,
    text.CountVectorizer,
    text.HashingVectorizer,
    text.TfidfTransformer,
    text.TfidfVectorizer,
    DictVectorizer,
}
_TAKE_NUMBERS = _SCALERS | {
    preprocessing.Normalizer,
    preprocessing.PowerTransformer,
    preprocessing.SplineTransformer,
    impute.KNNImputer,
    decomposition.PCA,
}

# The attribute in which each composite transformer lists its fitted steps.
_INNER_STEPS = {
    Pipeline: "steps",
    FeatureUnion: "transformer_list",
    ColumnTransformer: "transformers_",
}


def is_same_in_bulk(fitted: Any) -> bool:
    """Return whether a row's result is the same, to the last bit, whichever rows come with it.

    That is false of a matrix product, as in PCA, and cannot be known of a user's function.
    """
    kind = type(fitted)
    if fitted is None or kind is str:  # "drop" or "passthrough"
        return True
    if kind is FrozenEstimator:
        return is_same_in_bulk(fitted.estimator)
    if kind is preprocessing.FunctionTransformer:
        return fitted.func is None
    if kind in _INNER_STEPS:
        return all(is_same_in_bulk(step) for _, step, *_ in getattr(fitted, _INNER_STEPS[kind]))
    return kind in _SAME_IN_BULK


def is_projection(fitted: Any) -> bool:
    """Return whether `project_runs` can stand in for this transformer."""
    return type(fitted) is decomposition.PCA


def project_runs(pca: Any, X: Any, sizes: np.ndarray) -> np.ndarray:
    """Return ``pca.transform`` of runs of rows, each with the product that it would get alone.

    Raises TypeError for sparse rows, and for a PCA that answers with a table.
    """
    if issparse(X) or type(pca.transform(X[:1])) is not np.ndarray:
        raise TypeError("These rows are transformed task by task.")
    values = check_array(X, dtype=[np.float64, np.float32])
    directions = pca.components_.T
    result = np.empty((len(values), directions.shape[1]), np.result_type(values, directions))
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes[sizes > 0]):
        rows = starts[sizes == size, None] + np.arange(size)
        runs = np.ascontiguousarray(values[rows])
        if is_table(X):  # Alone, a table's run would lie column by column.
            runs = np.ascontiguousarray(runs.mT).mT
        result[rows] = runs @ directions
    result -= pca.mean_[None] @ directions
    if pca.whiten:
        scale = np.sqrt(pca.explained_variance_)
        result /= np.maximum(scale, np.finfo(scale.dtype).eps)
    return result


def pin_selectors(transformer: Any, X: Any) -> None:
    """Have a ColumnTransformer choose its columns now, before dates are turned into numbers."""
    if type(transformer) is Pipeline:
        pin_selectors(transformer.steps[0][1], X)
    elif type(transformer) is ColumnTransformer:
        transformer.transformers = [
            (name, step, columns(X) if callable(columns) else columns)
            for name, step, columns in transformer.transformers
        ]


def dates_read_as_numbers(transformer: Any, X: Any) -> set[int]:
    """Return the positions of the dates and durations that go only to steps for numbers.

    Those steps would take a date's ticks, whatever its unit, and NaT as the earliest date there is.
    """
    if isinstance(X, np.ndarray) and X.dtype.kind in "mM" and X.ndim == 2:
        return _columns_read_as_numbers(transformer, X, tuple(range(X.shape[1])))
    times = set(time_columns(X))
    if not times:
        return set()
    return times & _columns_read_as_numbers(transformer, X, column_names(X))


def _columns_read_as_numbers(transformer: Any, X: Any, names: tuple[Any, ...]) -> set[int]:
    """Return the positions of the columns that go only to steps for numbers."""
    all_columns = set(range(len(names)))
    if type(transformer) is Pipeline:
        return _columns_read_as_numbers(transformer.steps[0][1], X, names)
    if type(transformer) is not ColumnTransformer:
        return all_columns if _takes_numbers(transformer) else set()

    steps_and_columns = []
    remaining = set(all_columns)
    for _, step, selection in transformer.transformers:
        columns = _selected_positions(selection(X) if callable(selection) else selection, names)
        steps_and_columns.append((step, columns))
        remaining -= columns
    steps_and_columns.append((transformer.remainder, remaining))

    as_numbers: set[int] = set()
    otherwise: set[int] = set()
    for step, columns in steps_and_columns:
        if _takes_numbers(step):
            as_numbers |= columns
        elif step != "drop":
            otherwise |= columns
    return as_numbers - otherwise


def _takes_numbers(step: Any) -> bool:
    if type(step) is Pipeline:
        return _takes_numbers(step.steps[0][1])
    return type(step) in _TAKE_NUMBERS


def _selected_positions(columns: Any, names: tuple[Any, ...]) -> set[int]:
    """Return the positions that a ColumnTransformer selects. It explains a faulty choice itself."""
    positions = {name: position for position, name in enumerate(names) if isinstance(name, str)}
    if isinstance(columns, slice):
        start = positions.get(columns.start) if isinstance(columns.start, str) else columns.start
        stop = (
            positions.get(columns.stop, -1) + 1 if isinstance(columns.stop, str) else columns.stop
        )
        return set(range(len(names))[start : stop : columns.step])
    chosen = np.atleast_1d(columns)
    if chosen.dtype.kind == "b":
        return set(np.flatnonzero(chosen).tolist())
    if chosen.dtype.kind in "iu":
        return set((chosen % len(names)).tolist())
    return {positions[name] for name in chosen.tolist() if name in positions}
