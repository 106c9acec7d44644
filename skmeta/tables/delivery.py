"""The rows of one `update` as one model gets them, beside those that it held before."""

import math
from dataclasses import dataclass

import numpy as np

from ..data.fingerprints import hash_names, looked_up
from .eras import Era
from .history import History, HistoryRows, Panel
from .predictors import IdModel
from .recorded_rows import recorded_hashes


@dataclass(frozen=True, eq=False)
class Delivery:
    """A Delivery holds what labelled rows would do to one model's history, until it is applied."""

    era: Era
    origins: tuple[float, float]  # Those whose forecasts the era made.
    model: IdModel
    panel: Panel
    merged: History  # Of these ids, with the rows.
    # For each row:
    hashes: np.ndarray  # As the record knows it.
    earlier_y: np.ndarray  # The target of the row that it replaces; NaN if there is none.
    is_corrected: np.ndarray

    @classmethod
    def of(
        cls, era: Era, origins: tuple[float, float], model: IdModel, panel: Panel, replaces: bool
    ) -> "Delivery":
        """Compare the rows with those held. With ``replaces``, a repeat is a correction."""
        y, hashes = panel.rows.y, recorded_hashes(panel.rows.row_hashes, panel.id_hashes)
        earlier_y, is_corrected = np.full(len(y), np.nan), np.zeros(len(y), bool)
        if replaces:
            held, held_hashes = _held_from_first_row(model.history, panel)
            earlier_y = looked_up(hashes, held_hashes, held.y, earlier_y)
            weights = looked_up(hashes, held_hashes, held.weights, panel.rows.weights)
            # Equal rows cannot be paired with earlier ones, so they are only scored anew.
            has_twins = np.isin(hashes, np.append(_repeated(hashes), _repeated(held_hashes)))
            is_repeat = ~np.isnan(earlier_y)
            is_corrected = is_repeat & (
                has_twins | (earlier_y != y) | (weights != panel.rows.weights)
            )
            earlier_y = np.where(is_repeat & has_twins, y, earlier_y)
        merged = model.history.with_rows(panel, replaces)
        return cls(era, origins, model, panel, merged, hashes, earlier_y, is_corrected)

    @property
    def is_of_present_era(self) -> bool:
        """Whether the model is one of those that answer now."""
        return self.origins[1] == math.inf

    def apply(self) -> None:
        """Add the rows to the model's history."""
        self.model.history.by_key.update(self.merged.by_key)


def _repeated(hashes: np.ndarray) -> np.ndarray:
    distinct, counts = np.unique(hashes, return_counts=True)
    return distinct[counts > 1]


def _held_from_first_row(history: History, panel: Panel) -> tuple[HistoryRows, np.ndarray]:
    """Return each id's held rows from the time of its first in the panel on, and their hashes."""
    keys, parts = [], [HistoryRows.none(history.width)]
    for key, rows in panel.by_id():
        if (held := history.by_key.get(key)) is not None:
            keys.append(key)
            parts.append(held.take(slice(held.times.searchsorted(rows.times[0]), None)))
    joined = HistoryRows.join(parts)
    id_hashes = hash_names(keys).repeat([len(part.y) for part in parts[1:]])
    return joined, recorded_hashes(joined.row_hashes, id_hashes)
