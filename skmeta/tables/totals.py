"""Intervals for totals of coming rows, from how the same ids erred together on record.

Each recorded forecast is one scenario: its errors, in deviations, times today's deviations. Errors
that cancel between ids then cancel here too, and those that all ids share do not.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._warnings import warn
from ..bounds.certificate import CertificateWarning
from ..bounds.tracking import fewest_samples, loss_window, spaced, tracked_rank, with_reserves
from ..data.fingerprints import hash_names, looked_up, mix
from ..data.schema import RawTable
from ..evidence.thresholds import check_promise
from ..tasks.predictions import deviations_of
from .model import TableModel
from .record import PeriodRecord, TrackerKey
from .recorded_rows import RecordedRows
from .thresholds import RowsAhead, past_horizon
from .tracked import tracker_of

_WINDOWS_TO_REPLAY = 3
_RATE = 0.25  # Slower than a loss's, as the deviations already follow a drift.


@dataclass(frozen=True, eq=False)
class RowsToSum:
    """Predicted rows, each of which belongs to one total."""

    totals: np.ndarray  # The number of each row's total: 0, 1, ...
    id_hashes: np.ndarray
    horizons: np.ndarray
    deviations: np.ndarray


def predict_totals(
    model: TableModel, X: Any, by: Any, alpha: float
) -> tuple[np.ndarray, list[int], dict[str, np.ndarray]]:
    """Return each total's first row in ``X``, the places of the ``by`` columns, and the figures."""
    check_promise(alpha, None)
    model.check_no_leak()
    record, raw = model.period_record(), RawTable.of(X)
    wanted = [] if by is None else by if isinstance(by, list) else [by]
    names = list(dict.fromkeys(raw.find(name, "by") for name in wanted))
    if taken := {"total", "low", "high"}.intersection(names):
        raise ValueError(f"The result has a column {taken.pop()!r} of its own. Rename that of X.")
    extra = (
        set(names) - set(model.schema.columns) if raw.has_names and model.schema.has_names else ()
    )
    known = {name: column for name, column in raw.columns.items() if name not in extra}
    table = model.read_raw(model.named(RawTable(known, raw.has_names)))
    keys = pd.DataFrame(
        {name: raw.columns[name].to_numpy() for name in names} or {"": np.zeros(len(raw))}
    )
    totals = keys.groupby(list(keys), sort=False, dropna=False).ngroup().to_numpy()

    predicted, counts = model.predict(table)
    is_new = ~model.is_fitted_id(table.ids)
    horizons = RowsAhead.of(record, table.times, of_new_ids=bool(is_new.all())).horizons
    if (is_past := horizons > record.horizon + record.longest_holiday).any():
        warn(f"{past_horizon(record).reason} Their totals are unbounded.", CertificateWarning)
    deviations = deviations_of(predicted) * np.sqrt(np.maximum(1, horizons / record.horizon))
    if is_new.any():
        deviations[is_new] *= model.era.scales(counts[is_new]) * _new_against_fitted(record)
    horizons = np.where(is_past, horizons, np.minimum(horizons, record.horizon))
    id_hashes = hash_names(table.ids.keys)[table.ids.of_row]

    widths = half_widths(record, RowsToSum(totals, id_hashes, horizons, deviations), alpha)
    sums = np.bincount(totals, predicted.values)
    columns = {"total": sums, "low": sums - widths, "high": sums + widths}
    places = [list(raw.columns).index(name) for name in names]
    return np.unique(totals, return_index=True)[1], places, columns


def _new_against_fitted(record: PeriodRecord) -> float:
    """Return how many times as large as the fitted ids' scores those of new ids are."""
    of_fitted, of_new = (
        tracker_of(record, TrackerKey(0.1, 1, of_new_ids=are_new)).threshold(
            record.clock.latest + 1
        )
        for are_new in (False, True)
    )
    return of_new / of_fitted if max(of_new, of_fitted) < np.inf else 1.0


def half_widths(record: PeriodRecord, rows: RowsToSum, alpha: float) -> np.ndarray:
    """Return how far each total may be off. It is infinite where the record is too short."""
    cells = pd.DataFrame(vars(rows)).groupby(["totals", "id_hashes", "horizons"], as_index=False)
    cells = cells["deviations"].agg(deviations="sum", n_rows="size")
    reach = cells.groupby("totals")["horizons"].max()
    widths, of_new = np.full(len(reach), np.inf), _new_against_fitted(record)
    for horizon in np.unique(reach[reach <= record.horizon]).tolist():
        own = cells[cells["totals"].map(reach) == horizon]
        totals, numbers = np.unique(own["totals"], return_inverse=True)
        origins = _origins(record, np.unique(own["horizons"]).tolist())
        n_reserves = sum(origin < record.reserve_until for origin in origins)
        origins = with_reserves(np.array(origins), n_reserves, fewest_samples(alpha)).tolist()
        if len(origins) < fewest_samples(alpha):
            _warn_of_few_origins(record, horizon, len(origins), alpha)
            continue
        errors = [
            np.bincount(numbers, own["deviations"] * _scores_at(record, origin, own, of_new))
            for origin in origins[-_WINDOWS_TO_REPLAY * loss_window(alpha) :]
        ]
        widths[totals] = tracked_rank(np.abs(errors), alpha, _RATE)
    return widths


def _origins(record: PeriodRecord, horizons: list[int]) -> list[int]:
    """Return periods from which all these horizons were forecast, so that no two spans overlap."""
    origins = [
        {
            period - horizon
            for period, rows in record.by_period(horizon).items()
            if rows.id_hashes.any()
        }
        for horizon in horizons
    ]
    return spaced(sorted(set.intersection(*origins)), max(horizons))


def _scores_at(record: PeriodRecord, origin: int, cells: pd.DataFrame, of_new: float) -> np.ndarray:
    """Return each id's error in deviations at its horizon, in the forecast from this origin.

    All are in the fitted ids' deviations, of which a new id's is ``of_new``.
    """
    scores = np.zeros(len(cells))
    for horizon, places in cells.groupby("horizons").indices.items():
        rows = record.rows[horizon - 1][origin + horizon]
        is_new = ~rows.is_known & (origin + horizon > record.began_after)
        ids, of_ids, n_rows = _scores_by_id(rows, np.where(is_new, of_new, 1))
        wanted = cells["id_hashes"].to_numpy()[places]
        # An id that the origin lacks borrows another's, and as far as possible one of its own.
        lacking = np.unique(wanted[~np.isin(wanted, ids)])
        is_asked = np.isin(ids, wanted)
        lenders = np.lexsort((mix(ids + np.uint64(origin % 2**63)), is_asked))
        borrowed = lenders[lacking.searchsorted(wanted) % len(ids)]
        sources = looked_up(wanted, ids, np.arange(len(ids)), borrowed)
        # Among fewer of an id's rows less cancels, and at worst none of their errors is shared.
        spread = np.sqrt(np.maximum(1, n_rows[sources] / cells["n_rows"].to_numpy()[places]))
        scores[places] = spread * of_ids[sources]
    return scores


def _scores_by_id(rows: RecordedRows, factors: np.ndarray) -> tuple[np.ndarray, ...]:
    is_named = rows.id_hashes != 0
    rows, deviations = rows.take(is_named), (factors * rows.deviations)[is_named]
    ids, numbers, n_rows = np.unique(rows.id_hashes, return_inverse=True, return_counts=True)
    return ids, np.bincount(numbers, rows.errors) / np.bincount(numbers, deviations), n_rows


def _warn_of_few_origins(record: PeriodRecord, horizon: int, count: int, alpha: float) -> None:
    unit = record.calendar.unit
    warn(
        f"An interval at alpha={alpha:g} for a total that reaches {horizon} ahead needs "
        f"{fewest_samples(alpha) * horizon} recorded {unit}s, and the record has about "
        f"{count * horizon}. It is unbounded: raise alpha, or add {unit}s with update.",
        CertificateWarning,
    )
