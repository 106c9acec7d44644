"""What a forecaster is to be trained for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._sharing import cached_property
from ...fitting.plan import TrainingPlan
from ..history import Panel
from ..periods import Calendar


@dataclass(frozen=True, eq=False)
class ForecastJob:
    """The rows that a forecaster learns from, and the rows that it is aimed at."""

    panel: Panel
    calendar: Calendar
    horizon: int | None  # For later rows of these ids. With None it is aimed at other ids.
    time_column: int | None  # The position of the time itself among the encoded features.
    workdays_column: int | None
    n_trees: int  # With 0, their number is chosen on held-out rows.
    training: TrainingPlan
    device: Any
    rng: np.random.Generator

    @cached_property
    def periods(self) -> np.ndarray:
        """The period of each of the panel's rows."""
        return self.calendar.period_of(self.panel.rows.times)

    @cached_property
    def are_staggered(self) -> bool:
        """Whether most ids start after the table does."""
        firsts = self.periods[self.panel.ranks == 0]
        return bool(np.mean(firsts > firsts.min()) > 0.5)

    @property
    def passing_time_column(self) -> int | None:
        """The time's column if its values will not come again, so that nothing may follow them.

        An order that starts anew for each id, such as its age, does come again for other ids.
        """
        recurs = self.horizon is None and not (self.calendar.is_dated or self.are_staggered)
        return None if recurs else self.time_column

    def id_folds(self, n_folds: int) -> np.ndarray:
        """Deal the ids into folds at random, and return each row's fold."""
        return self.rng.permutation(len(self.panel.keys))[self.panel.owners] % n_folds
