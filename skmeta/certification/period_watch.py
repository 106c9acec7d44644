"""A monitor's view of a table's later periods, each of which is one sample."""

from dataclasses import dataclass, field, replace

import numpy as np

from ..bounds.betting import alarm_wealth, first_alarm
from ..bounds.tracking import next_loss_bound
from ..grouped.model import TableModel
from ..tables.labelled import LabelledTable


@dataclass(frozen=True, eq=False)
class PeriodWatch:
    level: float
    usual_size: float
    # For each period so far: its number, its count of rows, their weight and their weighted loss.
    sums: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))

    @classmethod
    def start(
        cls, model: TableModel, delta: float, loss: object, level: float | None, first: float
    ) -> "PeriodWatch":
        """Without a ``level``, at the next period's bound; if the record is short, at its worst."""
        assert model.record is not None
        losses, _, size = model.record.losses(1, loss, before=first)
        if level is None and len(losses) == 0:
            raise ValueError(
                "The model's record has no period yet. Pass the loss to hold it to as level=."
            )
        if level is None:
            level = next_loss_bound(losses, max(delta, 1 / (len(losses) + 1)))
        return cls(max(level, 1e-12), size or model.record.usual_size)

    def followed_by(
        self, model: TableModel, labelled: LabelledTable, loss: object
    ) -> "PeriodWatch":
        record = model.record
        assert record is not None
        if model.share_held(labelled) > 0.02:
            raise ValueError("Some rows were seen in fit. Pass only later ones.")
        # The level is for one period ahead, also where a call brings several.
        recorded = [part for part in model.foreseen(labelled)[1] if part[0] == 1]
        if not recorded:
            raise ValueError("These rows are of periods that were seen in fit. Pass later ones.")
        periods = np.concatenate([part[1] for part in recorded])
        errors = np.concatenate([part[2].errors for part in recorded]) ** record.power(loss)
        weights = np.concatenate([part[2].weights for part in recorded])
        lines = np.vstack(
            [self.sums, np.column_stack([periods, weights > 0, weights, weights * errors])]
        )
        distinct, places = np.unique(lines[:, 0], return_inverse=True)
        totals = [np.bincount(places, column) for column in lines.T[1:]]
        return replace(self, sums=np.column_stack([distinct, *totals]))

    @property
    def losses(self) -> np.ndarray:
        """Of the periods that are settled. The latest is once it has half of the usual rows."""
        is_open = len(self.sums) > 0 and self.sums[-1, 1] < self.usual_size / 2
        settled = self.sums[:-1] if is_open else self.sums
        return settled[:, 3] / settled[:, 2]

    def alarm(self, horizon: int, delta: float) -> int | None:
        """The bets need only that a loss is not negative, so any scale will do."""
        losses = self.losses
        if len(losses) == 0:
            return None
        scale = max(self.level, losses.max())
        return first_alarm(alarm_wealth(losses / scale, self.level / scale), horizon, delta)
