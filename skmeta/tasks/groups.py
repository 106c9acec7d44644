"""Reading a column of group ids, or several."""

from typing import Any

import numpy as np

from ..data.frames import columns_of, is_table
from ..data.ids import ambiguous_ids, canonical_id, exact_id
from ..data.rows import check_holds_rows, to_numpy
from .splitting import is_nan, untensored


def number_groups(
    groups: Any, n_rows: int, exact_ids: bool | None = None
) -> tuple[list[Any], np.ndarray]:
    """Group ids in order of first appearance, and each row's place among them.

    Ids that differ only in outer spaces or type are one group, under the first of them. Those that
    merely look alike are refused, kept apart with ``exact_ids``, or with None joined.
    """
    ids = _read_ids(groups, n_rows)
    if len(ids) != n_rows:
        raise ValueError(f"groups has {len(ids)} entries for {n_rows} rows. Give one per row.")
    places: dict[Any, int] = {}
    try:
        codes = np.array([places.setdefault(name, len(places)) for name in ids], dtype=np.int64)
    except TypeError as error:
        raise ValueError(f"Ids must be strings, numbers, dates or tuples ({error}).") from None
    for name, place in places.items():
        if _is_missing(name):
            row = int(np.argmax(codes == place))
            raise ValueError(f"Row {row} has no group id ({name!r}). Drop it, or give it one.")
    if all(type(name) is int for name in places):
        return list(places), codes
    names, merged = _merge_spellings(list(places), exact_ids)
    return names, merged[codes]


def _read_ids(groups: Any, n_rows: int) -> list[Any]:
    if isinstance(groups, str):
        raise ValueError(f"groups is the name {groups!r}. Pass the column itself, one id per row.")
    check_holds_rows(groups)
    if is_table(groups):
        columns = columns_of(groups)
    elif not isinstance(groups, list | tuple):
        values = to_numpy(groups)
        is_matrix = values.ndim == 2 and len(values) == n_rows
        columns = list(values.T) if is_matrix else [values.ravel()]
    elif len(groups) != n_rows and all(np.shape(part) == (n_rows,) for part in groups):
        columns = [to_numpy(part) for part in groups]  # A list of columns, as for a groupby.
    else:
        return [untensored(tuple(name) if isinstance(name, list) else name) for name in groups]
    ids = [_as_list(column) for column in columns]
    return ids[0] if len(ids) == 1 else list(zip(*ids, strict=True))


def _as_list(column: np.ndarray) -> list[Any]:
    ids = column.tolist()
    # `tolist` turns nanoseconds into bare integers.
    is_lost = column.dtype.kind in "mM" and any(isinstance(name, int) for name in ids)
    return list(column) if is_lost else ids


def _is_missing(name: Any) -> bool:
    if isinstance(name, tuple):  # None may be a level of its own; NaN equals not even itself.
        return any(map(is_nan, name))
    return name is None or is_nan(name)


def _merge_spellings(names: list[Any], exact_ids: bool | None) -> tuple[list[Any], np.ndarray]:
    keys = [canonical_id(name) if exact_ids is None else exact_id(name) for name in names]
    if exact_ids is False:
        met: dict[Any, Any] = {}
        for key in keys:
            if (other := met.setdefault(canonical_id(key), key)) != key:
                raise ambiguous_ids(other, key)
    numbers: dict[Any, int] = {}
    merged = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    return [names[i] for i in np.unique(merged, return_index=True)[1]], merged
