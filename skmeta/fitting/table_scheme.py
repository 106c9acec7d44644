"""A flat table's groups: one model, measured at each of a ladder of support sizes."""

from dataclasses import dataclass, replace

import numpy as np

from ..adaptation.feed import Feed
from ..bounds.evidence import Evidence
from ..data.rows import RowFormat
from ..evidence.measuring import Yardstick
from ..tables.grouped_rows import GroupedRows
from ..tasks.packing import Packer
from .scheme import Measured, Scheme, Trained
from .training_set import Reading, TrainingSet


@dataclass(frozen=True, eq=False)
class TableScheme(Scheme):
    table: GroupedRows
    is_held: np.ndarray  # For each group: whether it was kept from the encoder and the prior.
    group_of_task: np.ndarray  # Of the training tasks.
    support_size: int
    ladder: list[int]
    noun: str  # What an id stands for.
    derived_columns: tuple[int, ...]

    def row_format(self, found: RowFormat) -> RowFormat:
        return replace(found, derived=self.derived_columns)

    def divide(
        self,
        reading: Reading,
        prior_size: float | str,
        needs_targets: bool,
        rng: np.random.Generator,
    ) -> TrainingSet:
        return TrainingSet.as_marked(reading)

    def measure(self, trained: Trained) -> Measured:
        is_held = self.is_held.copy()
        is_held[self.group_of_task[trained.data.known]] = False  # Copies of the prior's groups.
        by_support = {size: self._measure_at(size, trained, is_held) for size in self.ladder}
        return replace(by_support[self.support_size], by_support=by_support)

    def _measure_at(self, size: int, trained: Trained, is_held: np.ndarray) -> Measured:
        model = trained.runner.predictor.model
        packer = Packer(trained.data.row_format, None, "score", model.target, True)
        data = TrainingSet.as_marked(Reading.of(self.table.tasks(size, is_held), packer))
        runner = replace(trained.runner, feed=Feed(data.store, model), sizes=data.census.sizes)
        measured = super().measure(replace(trained, runner=runner, data=data))
        # Ids come with any number of labelled rows, so a small support is no cause for a warning.
        return replace(measured, least_support=0, typical_support=0)

    def evidence(self, trained: Trained, yardstick: Yardstick) -> Evidence:
        size = int(trained.data.census.n_support[0])
        return replace(super().evidence(trained, yardstick), about=self.about(size))

    def about(self, size: int) -> str:
        if size == 0:
            return f"a new {self.noun} with no labelled rows"
        rows = "1 labelled row" if size == 1 else f"{size} labelled rows"
        choice = "its earliest" if self.table.is_in_time else "picked at random"
        return f"a new {self.noun} with {rows} ({choice}, out of more than {size})"
