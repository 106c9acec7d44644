"""What the estimators of a flat table with an id column share."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..bounds import Certificate
from ..data.frames import is_table
from ..fitting.id_bounds import id_bounds, support_misfits
from ..fitting.scheme import Measured
from ..fitting.table_state import TableState
from ..fitting.tables import LabelledTable, fit_table
from ..losses import Cost
from ..tables.columns import RawTable
from ..tables.id_memory import IdMemory
from ..tables.layout import Ids, TableLayout, read_labelled
from ..tasks.predictions import TaskPredictions, over_classes
from ..tasks.splitting import as_seed
from ..tasks.targets import Target
from ..tasks.task import Task
from .base import BaseMetaEstimator, fitted_attributes
from .params import AUTO, Rule, check_params, integer
from .record import FitRecord

_DEFAULTS: dict[str, Any] = {"base_learner": "bayes", "kl_weight": np.inf, "max_queries": 16}


class BaseGrouped(BaseEstimator, ABC):
    group: Any
    estimator: Any
    order: Any
    support_size: int | str
    random_state: Any
    estimator_: BaseMetaEstimator
    support_size_: int
    classes_: np.ndarray
    _state: TableState
    _default_estimator: ClassVar[type]
    _target: ClassVar[Target]
    _rules: ClassVar[dict[str, Rule]] = {"support_size": integer(0, 10_000) | AUTO}

    def fit(self, X: Any, y: Any) -> Self:
        """Meta-train on some ids, certify on the others, and keep every id's labelled rows.

        Parameters
        ----------
        X : pandas, polars or pyarrow table, or 2-D array
            With the id among its columns. The others may hold numbers, booleans, categories,
            text, dates and gaps.
        y : array-like
            One target for each row. Rows whose target is a gap are left out.
        """
        check_params(self)
        recipe = self._recipe()
        table = RawTable.of(X)
        layout = TableLayout.of(table, self.group, self.order)
        labelled = self._labelled(table, layout, y)
        class_weight = getattr(self, "class_weight", None)
        result = fit_table(recipe._plan(), labelled, layout, self.support_size, class_weight)
        classes = np.unique(labelled.y) if is_classifier(self) else None
        state = TableState(layout, result.encoder, IdMemory(), recipe.random_state)
        state.remember(labelled, result.rows, classes)
        estimator = recipe._unfitted_copy()._adopt(FitRecord(recipe, result.fitted))
        return self._adopt(estimator, state, result.support_size, classes)

    def update(self, X: Any, y: Any) -> Self:
        """Add labelled rows, for old or new ids. Nothing is retrained, and certificates stay.

        Rows are added, never replaced: pass each one once. On an error, nothing is added.
        """
        table = self._read(X)
        labelled = self._labelled(table, self._state.layout, y, may_be_empty=True)
        if len(labelled.y):
            rows = self._state.encoder.encode(labelled.table)
            self._state.remember(labelled, rows, getattr(self, "classes_", None))
        return self

    def forget(self, ids: Any) -> Self:
        """Drop the labelled rows of these ids, which are then predicted like new ones.

        ``ids`` is one id or a list of them; an id of several columns is a tuple. Unknown ones are
        ignored. What `fit` learned from their rows stays in the weights, and the targets of
        certified rows stay, without their ids, behind the certificates.
        """
        check_is_fitted(self)
        self._state.memory.forget(self._state.layout.keys_of(ids))
        return self

    def report(self, X: Any, y: Any, *, delta: float = 0.05) -> Any:
        """How the predictions do for each id, on rows whose targets the model has not been given.

        Returns a table like ``X``, or for an array a dict of arrays, with the worst id first. Its
        columns are the id's, ``"labelled_rows"``, ``"scored_rows"``, ``"loss"`` (the error
        rate, or the mean absolute error) and ``"bound"``.

        The bound is on the id's expected loss on more rows like its scored ones; for numbers, each
        error is capped as in `certificate_`. It is calibrated across the ids in ``X``: on average
        it fails for at most a share ``delta`` of them, which is no promise for one id that you
        pick, such as the worst. It assumes that scored rows are independent, given their id, and
        is NaN with fewer than ``2 / delta`` ids.
        """
        ids, losses = self._row_losses(X, y)
        scored = np.bincount(ids.of_row)
        means = np.bincount(ids.of_row, losses) / scored
        order = np.argsort(-means, kind="stable")
        id_columns = self._state.layout.id_columns
        names = [ids.names[i] if len(id_columns) > 1 else (ids.names[i],) for i in order]
        columns: dict[str, Any] = dict(
            zip(id_columns, map(list, zip(*names, strict=True)), strict=True)
        )
        labelled = np.array([self._state.memory.count(key) for key in ids.keys])
        columns["labelled_rows"] = labelled[order]
        columns["scored_rows"] = scored[order]
        columns["loss"] = means[order]
        columns["bound"] = self._bounds(ids, losses, labelled, delta)[order]
        if not is_table(X):
            return {name: np.asarray(values) for name, values in columns.items()}
        return nw.from_dict(columns, backend=nw.get_native_namespace(X)).to_native()

    def make_tasks(self, X: Any, y: Any, *, support_size: int | None = None) -> list[Task]:
        """Cut a table into tasks as `fit` does, for `certify`, `compare`, `Monitor` and the plots.

        Each id with more than ``support_size`` labelled rows gives one task, which holds its raw
        rows. The default size is ``support_size_``.
        """
        table = self._read(X)
        size = self.support_size_ if support_size is None else support_size
        if not integer(0, 10_000).accepts(size):
            raise ValueError(f"support_size must be a number of rows, from 0; got {size!r}.")
        labelled = self._labelled(table, self._state.layout, y)
        return self._state.cut_tasks(X, labelled, size)

    def certificate_(
        self,
        delta: float = 0.05,
        *,
        support_size: int | None = None,
        loss: Any = None,
        pos_label: Any = None,
        n_candidates: int = 1,
        error_above: float | None = None,
        elementary: bool = False,
    ) -> Certificate:
        """Bound the expected error on a new id, from the ids that `fit` set aside.

        Parameters
        ----------
        delta, loss, pos_label, n_candidates, error_above, elementary
            As for `PACBUSMetaClassifier`.
        support_size : int, optional
            The new id's labelled rows: one of ``support_sizes_``. The default is
            ``support_size_``. The claim is about ids that come to have more rows than that, and
            each size's claim holds at its own ``delta``.
        """
        measured = self._measured(support_size)
        evidence = measured.evidence_of(self._labels_for(loss), loss, pos_label, error_above)
        return evidence.certificate(delta, n_candidates, error_above, elementary=elementary)

    @property
    def support_sizes_(self) -> list[int]:
        """The numbers of labelled rows that have a certificate."""
        return sorted(self.estimator_._fitted.measured.by_support)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True  # Not `allow_nan`: features may have gaps, but ids may not.
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_state" in state:
            state["_state"] = self._state.to_document()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_state" in state:
            state["_state"] = TableState.from_document(state["_state"])
        super().__setstate__(state)

    def _recipe(self) -> BaseMetaEstimator:
        estimator = (
            self._default_estimator(**_DEFAULTS) if self.estimator is None else self.estimator
        )
        is_ours = isinstance(estimator, BaseMetaEstimator)
        if not is_ours or is_classifier(estimator) != is_classifier(self):
            raise ValueError(
                f"estimator must be a task estimator like {self._default_estimator.__name__}, or "
                f"None; got {estimator!r}."
            )
        recipe = estimator._checked_recipe()
        seed = recipe.random_state if self.random_state is None else self.random_state
        recipe.random_state = as_seed(seed)
        return recipe

    def _adopt(
        self, estimator: BaseMetaEstimator, state: TableState, support_size: int, classes: Any
    ) -> Self:
        for name in fitted_attributes(self):
            delattr(self, name)
        self.estimator_ = estimator
        self._state = state
        self.support_size_ = support_size
        self.n_features_in_ = len(state.layout.columns)
        if state.layout.has_names:
            self.feature_names_in_ = np.array(state.layout.columns, dtype=object)
        if classes is not None:
            self.classes_ = classes
        return self

    def _measured(self, support_size: int | None) -> Measured:
        check_is_fitted(self)
        size = self.support_size_ if support_size is None else support_size
        if size not in self.support_sizes_:
            raise ValueError(
                f"support_size must be one of {self.support_sizes_}, which were fixed at fit; got "
                f"{size!r}. For another, fit with it, or pass make_tasks(X, y, support_size=...) "
                "of new ids to skmeta.certify."
            )
        return self.estimator_._fitted.measured.by_support[size]

    def _labels_for(self, loss: Any) -> np.ndarray | None:
        """Those that the model can answer with, which a loss that names classes must cover."""
        labels = self.estimator_._fitted.shared_labels
        is_partial = labels is not None and len(labels) < len(self.classes_)
        if is_partial and (loss == "1-auc" or isinstance(loss, Cost)):
            raise ValueError(
                "Some classes occur only among the certified ids, so the model has no probability "
                "for them, and this loss no bound. Merge rare classes, and fit again."
            )
        return labels

    def _read(self, X: Any) -> RawTable:
        check_is_fitted(self)
        return self._state.layout.read(X, type(self).__name__)

    def _labelled(
        self, table: RawTable, layout: TableLayout, y: Any, may_be_empty: bool = False
    ) -> LabelledTable:
        rows, targets = read_labelled(y, len(table), self._target)
        if len(rows) == 0 and not may_be_empty:
            raise ValueError("Every target in y is missing. Give some rows one.")
        return LabelledTable.of(table, layout, rows, targets)

    def _predict(self, table: RawTable, ids: Ids, attribute: str) -> np.ndarray:
        """That attribute of the rows' `Predictions`, in the table's order."""
        return self._predict_attributes(table, ids, [attribute])[attribute]

    def _predict_attributes(self, table: RawTable, ids: Ids, names: list[str]) -> dict[str, Any]:
        """Those that the learner does not give are left out."""
        estimator = self.estimator_
        rows = self._state.encoder.encode(table)
        classes = getattr(self, "classes_", None)
        packed, order = self._state.memory.pack(ids.keys, ids.of_row, rows, classes)
        chunks = estimator._fitted.predict_packed(packed, estimator.device, estimator.n_jobs)
        places = np.argsort(order)
        return {
            name: np.concatenate([getattr(chunk, name) for chunk in chunks])[places]
            for name in names
            if getattr(chunks[0], name, None) is not None
        }

    def _apply_rule(self, X: Any, rule_of: Any, n_candidates: int, elementary: bool) -> np.ndarray:
        """Each row gets the rule of the largest certified support size that its id has reached."""
        table = self._read(X)
        ids = self._state.layout.ids(table)
        measured = self.estimator_._fitted.measured
        counts = np.array([self._state.memory.count(key) for key in ids.keys])
        rungs = measured.rungs(counts)[ids.of_row]
        values = self._predict_attributes(table, ids, ["answers", "probabilities", "deviations"])
        if is_classifier(self):
            outputs = self.estimator_.classes_
            values["probabilities"] = over_classes(values["probabilities"], outputs, self.classes_)
        parts = []
        for size in np.unique(rungs):
            rule = rule_of(measured.by_support[size].calibration(n_candidates, elementary))
            own = {name: column[rungs == size] for name, column in values.items()}
            parts.append(rule(TaskPredictions(truth=None, **own)))
        return np.concatenate(parts)[np.argsort(np.argsort(rungs, kind="stable"))]

    def _as_predicted(self, X: Any, y: Any) -> list[Task]:
        labelled = self._labelled(self._read(X), self._state.layout, y)
        return self._state.tasks_as_predicted(labelled, getattr(self, "classes_", None))

    @abstractmethod
    def _answers(self, table: RawTable, ids: Ids, y: np.ndarray) -> np.ndarray:
        """Those that ``y`` is about to be compared with."""

    def _scored(self, X: Any, y: Any) -> tuple[LabelledTable, np.ndarray]:
        """The rows that have a target, and the answers for them."""
        labelled = self._labelled(self._read(X), self._state.layout, y)
        return labelled, self._answers(labelled.table, labelled.ids, labelled.y)

    def _bounds(
        self, ids: Ids, losses: np.ndarray, labelled: np.ndarray, delta: float
    ) -> np.ndarray:
        estimator = self.estimator_
        fitted = estimator._fitted
        classes = getattr(self, "classes_", None)
        misfits = support_misfits(
            fitted, self._state.memory, ids.keys, classes, estimator.device, estimator.n_jobs
        )
        return id_bounds(fitted, ids.of_row, losses, misfits, labelled, delta)

    def _row_losses(self, X: Any, y: Any) -> tuple[Ids, np.ndarray]:
        labelled, answers = self._scored(X, y)
        if is_classifier(self):
            return labelled.ids, answers != labelled.y
        return labelled.ids, np.abs(answers - labelled.y)
