"""The models that answered before a `refit`, kept while rows that they forecast may still come.

A later model has trained past the origin of such a forecast, and would flatter it.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..data.ids import Ids
from .predictors import AdaptingPredictor, IdModel

_MOST_KEPT = 3


@dataclass(frozen=True, eq=False)
class Era:
    """The two models of one fit. They made the forecasts from ``trained_until`` to the next fit."""

    trained_until: float
    for_fitted_ids: IdModel
    for_new_ids: IdModel
    scales_by_size: dict[int, float]

    def is_fitted_id(self, ids: Ids) -> np.ndarray:
        """Return for each row whether its id is one of the fitted table's."""
        fitted = self.for_fitted_ids.history.by_key
        return np.array([key in fitted for key in ids.keys], bool)[ids.of_row]

    def by_model(self, ids: Ids) -> Iterator[tuple[IdModel, np.ndarray]]:
        """Yield each of the two models that has rows to answer, with the positions of those."""
        is_fitted = self.is_fitted_id(ids)
        for model, is_own in ((self.for_fitted_ids, is_fitted), (self.for_new_ids, ~is_fitted)):
            if is_own.any():
                yield model, np.flatnonzero(is_own)

    def scales(self, counts: np.ndarray) -> np.ndarray:
        """Return what the scores of new ids with so many labels are divided by."""
        sizes, scales = np.array(sorted(self.scales_by_size.items()) or [(0, 1.0)]).T
        return scales[np.maximum(0, sizes.searchsorted(counts, "right") - 1)]

    def copy(self) -> "Era":
        """Return the same models, with histories that can change without these."""
        fitted, new = (
            replace(model, history=replace(model.history, by_key=dict(model.history.by_key)))
            for model in (self.for_fitted_ids, self.for_new_ids)
        )
        return replace(self, for_fitted_ids=fitted, for_new_ids=new)

    def drop_rows(self, time: float, n_kept: int) -> None:
        """Drop each id's rows before this time, but for the latest that a prediction may read."""
        for model in (self.for_fitted_ids, self.for_new_ids):
            by_key, window = model.history.by_key, max(n_kept, model.predictor.window)
            for key, rows in by_key.items():
                if (first := rows.times.searchsorted(time) - window) > 0:
                    by_key[key] = rows.take(slice(first, None)).copy()

    def forget(self, keys: set[Hashable]) -> None:
        """Drop these ids' rows."""
        for model in (self.for_fitted_ids, self.for_new_ids):
            if isinstance(model.predictor, AdaptingPredictor):
                model.predictor.cache.clear()
            for key in keys:
                model.history.by_key.pop(key, None)


def origins_of(eras: list[Era]) -> list[tuple[float, float]]:
    """Return the first origin whose forecasts each era scores, and the end of those origins."""
    starts = [era.trained_until for era in eras[1:]]
    return list(zip([-math.inf, *starts], [*starts, math.inf], strict=True))


def still_needed(earlier: list[Era], present: Era, first_origin: int) -> list[Era]:
    """Return the earlier eras that made forecasts from this origin on, and at most a few.

    An era that is dropped leaves its forecasts to an older one, which can only do worse.
    """
    spans = origins_of([*earlier, present])
    kept = [
        era
        for era, (start, end) in zip(earlier, spans, strict=False)
        if end > max(start, first_origin)
    ]
    while len(kept) > _MOST_KEPT:
        starts = np.array([era.trained_until for era in (*kept, present)])
        del kept[1 + int(np.argmin(starts[2:] - starts[:-2]))]
    return kept
