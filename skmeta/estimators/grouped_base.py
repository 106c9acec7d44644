"""What the estimators of a flat table with an id column share."""

import warnings
from dataclasses import replace
from typing import Any, ClassVar, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..bounds import Certificate, CertificateWarning
from ..bounds.evidence import Evidence, Refusal
from ..data.containers import is_table, take_rows
from ..data.ids import listed_ids
from ..evidence.record import Record
from ..grouped.answering import Adapting
from ..grouped.calibrating import Calibrator
from ..grouped.cutting import raw_tasks
from ..grouped.document import model_document, model_of_format_2, read_model
from ..grouped.fit import fit_table
from ..grouped.model import TableModel
from ..grouped.report import id_report
from ..grouped.training import TablePlan
from ..losses import Cost
from ..steps.pipeline import learning_step_before
from ..tables.columns import RawTable
from ..tables.labelled import LabelledTable, class_codes, classes_of
from ..tables.periods import UNITS
from ..tables.schema import Schema, Table
from ..tables.target_encoding import Words
from ..tasks.predictions import task_weights
from ..tasks.task import Task
from .base import BaseMetaEstimator, fitted_attributes
from .grouped_settings import MOST_FORECAST_CLASSES, table_recipe
from .params import AUTO, FLAG, POSITIVE, Rule, check_params, integer, one_of
from .record import FitRecord

MAX_CLASSES = 200
_SUPPORT_SIZE = integer(0, 10_000)


class BaseGrouped(BaseEstimator):
    group: Any
    estimator: Any
    order: Any
    support_size: int | str
    random_state: Any
    # The values serve stored models that lack these parameters.
    horizon: int = 1
    period: Any = "auto"
    exact_ids: bool = False
    target: str = "auto"
    classes_: np.ndarray
    _model: TableModel
    _default_estimator: ClassVar[type]
    _rules: ClassVar[dict[str, Rule]] = {
        "support_size": _SUPPORT_SIZE | AUTO,
        "horizon": integer(1, 366),
        "period": one_of("auto", *UNITS) | POSITIVE,
        "exact_ids": FLAG,
    }

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from all ids, certify a model for new ones, and keep every id's labelled rows.

        Parameters
        ----------
        X : pandas, polars or pyarrow table, or 2-D array
            With the id among its columns. The others may hold numbers, booleans, categories,
            text, dates and gaps.
        y : array-like
            One target for each row. Rows whose target is a gap are left out.
        sample_weight : array-like, optional
            How much each row counts, in training and in the certificates.
        """
        check_params(self)
        raw = RawTable.of(X)
        raw.check_lacks_target(y)
        schema = Schema.of(raw, self.group, self.order)
        labelled = LabelledTable.read(schema, raw, X, y, sample_weight, is_classifier(self))
        _check_some(labelled)
        classes = None
        if is_classifier(self):
            classes = _checked_classes(labelled.y)
            labelled = replace(labelled, y=class_codes(labelled.y, classes).astype(np.float64))
        self._check_amounts(labelled)
        model = fit_table(self._plan(schema, classes), labelled)
        model.learning_step = learning_step_before(self)
        return self._adopt(model)

    def update(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add labelled rows, for old or new ids. Nothing is retrained.

        With an order, a row that is sent again, with the same id, time and features, replaces the
        earlier one, and the rows of periods after those of `fit` extend the `backtest`. Without an
        order, rows are only added. On an error nothing changes. Several threads may call it.
        """
        labelled = self._labelled(X, y, sample_weight, takes_new_classes=False, may_be_empty=True)
        self._check_amounts(labelled)
        if len(labelled.y):
            self._model.update(labelled)
        return self

    def forget(self, ids: Any) -> Self:
        """Drop these ids' names, rows and targets. They are then predicted like new ids.

        ``ids`` is one id or a list of them; an id of several columns is a tuple. Unknown ones get a
        warning. The weights that an id helped to train stay, and so do the sizes of its errors,
        without its name, behind the certificates.
        """
        check_is_fitted(self)
        if unknown := self._model.forget(listed_ids(ids, self._model.schema.id_columns)):
            warnings.warn(f"The model holds no rows of the ids {unknown[:5]}.", stacklevel=2)
        return self

    def certificate_(
        self,
        delta: float = 0.05,
        *,
        about: str = "new_id",
        support_size: int | None = None,
        horizon: int = 1,
        loss: Any = None,
        pos_label: Any = None,
        n_candidates: int = 1,
        error_above: float | None = None,
        elementary: bool = False,
    ) -> Certificate:
        """Bound the expected error on a new id, or the mean error in the next period.

        Parameters
        ----------
        about : {"new_id", "next_period"}
            "new_id" rests on the ids that `fit` set aside. "next_period" rests on the `backtest`,
            needs ``1 / delta - 1`` periods of it, and takes only ``horizon``, ``n_candidates`` and
            ``loss="squared_error"``.
        support_size : int, optional
            The new id's labelled rows: one of ``support_sizes_``. The default is
            ``support_size_``. With an order, it stands for every count up to the next size.
        horizon : int
            How many periods after the latest label the period lies.
        delta, loss, pos_label, n_candidates, error_above, elementary
            As for `PACBUSMetaClassifier`.
        """
        if about == "next_period":
            if not (support_size is pos_label is error_above is None):
                raise ValueError("support_size, pos_label and error_above are for about='new_id'.")
            self._check_no_leak()
            return self._record_of_periods().certificate(delta, horizon, loss, n_candidates)
        if about != "new_id" or horizon != 1:
            raise ValueError(
                f"about must be 'new_id', or 'next_period' with a horizon; got {about!r}."
            )
        evidence = self._evidence(support_size, loss, pos_label, error_above)
        return evidence.certificate(delta, n_candidates, error_above, elementary=elementary)

    def backtest(self, alpha: float = 0.1, *, loss: str | None = None) -> pd.DataFrame:
        """The record of predictions that were made before their targets were known.

        `fit` starts it on its latest periods, with a model that trained on the earlier ones, and
        `update` extends it. There is a line for each ``period`` and ``horizon``, with the count of
        ``rows``, the model's ``loss``, the ``naive_loss`` of a moving mean, and the share of the
        fitted ids' rows that the intervals or sets at ``alpha`` had ``covered``. The loss is the
        error rate or the mean absolute error, or with ``loss="squared_error"`` that.
        """
        record = self._record_of_periods()
        if step := self._model.learning_step:
            message = (
                f"The step {step} learned from these periods too, which may flatter the model."
            )
            warnings.warn(message, CertificateWarning, stacklevel=2)
        return record.table(alpha, loss)

    def explain(self, X: Any) -> Any:
        """Split each prediction into what any new id would get, and what its history adds.

        Returns a table like ``X``, with the columns ``"common"``, ``"own"`` and
        ``"labelled_rows"``. The first two add up to the predicted number or, for a classifier, to
        the probability of the ``"class"``: the second of two, or else the most probable.
        """
        table = self._read(X)
        answers, counts = self._model.answer(table)
        outputs = answers.values.argmax(1)
        if answers.values.shape[1] == 2:
            outputs[:] = 1
        whole, common = (
            part.values[np.arange(len(table)), outputs]
            for part in (answers, self._model.answer_as_new(table))
        )
        columns = {"class": self.classes_[outputs]} if is_classifier(self) else {}
        columns |= {"common": common, "own": whole - common, "labelled_rows": counts}
        return _beside(X, slice(None), [], columns)

    def report(self, X: Any, y: Any, *, delta: float = 0.05) -> Any:
        """How the predictions do for each id, on rows that the model did not train on.

        Returns a table like ``X``, or for an array a dict of arrays, with the worst id first. Its
        columns are the id's, ``"labelled_rows"``, ``"scored_rows"``, ``"loss"`` (the error
        rate, or the mean absolute error) and ``"bound"``.

        The bound is on the id's expected loss on more rows like its scored ones; for numbers, each
        error counts up to the column ``"cap"``. It is calibrated across the ids in ``X``: on
        average it fails for at most a share ``delta`` of them, which is no promise for one id that
        you pick, such as the worst. It assumes that scored rows are independent, given their id,
        and is NaN with fewer than ``2 / delta`` ids.
        """
        labelled = self._labelled(X, y)
        columns = id_report(self._model, labelled, delta)
        # Without an order, the rows of a discrete table also repeat by chance.
        if (share := self._model.share_held(labelled)) > (0.999 if self.order_ is None else 0.02):
            columns["bound"][:] = np.nan
            message = (
                f"The model has learned from {share:.0%} of these rows, so their losses are too "
                "low, and there is no bound. Pass other rows."
            )
            warnings.warn(message, CertificateWarning, stacklevel=2)
        order = np.argsort(-columns["loss"], kind="stable")
        rows = labelled.positions[labelled.table.ids.first_rows()][order]
        schema = self._model.schema
        names = list(self._model.raw(X).columns)
        places = [names.index(name) for name in schema.id_columns]
        return _beside(X, rows, places, {name: values[order] for name, values in columns.items()})

    def make_tasks(self, X: Any, y: Any, *, support_size: int | None = None) -> list[Task]:
        """Cut a table into tasks, for `certify`, `compare`, `Monitor` and the plots.

        Each id with more than ``support_size`` labelled rows gives one task, which holds its raw
        rows. The default size is ``support_size_``. With an order, the support is the earliest
        rows, and takes in all rows of its last time.
        """
        labelled = self._labelled(X, y, takes_new_classes=False)
        size = self.support_size_ if support_size is None else support_size
        if not _SUPPORT_SIZE.accepts(size):
            raise ValueError(f"support_size must be a number of rows, from 0; got {size!r}.")
        return raw_tasks(X, labelled, size, self._model.new.history, self._model.classes)

    def set_params(self, **params: Any) -> Self:
        """Set parameters; those of the default task estimator as ``estimator__name``."""
        is_nested = any(name.startswith("estimator__") for name in params)
        if is_nested and params.get("estimator", self.estimator) is None:
            params = params | {"estimator": self._default_estimator()}
        return super().set_params(**params)

    @property
    def estimator_(self) -> BaseMetaEstimator:
        """The fitted task estimator that answers new ids. It takes encoded rows."""
        answerer = self._model.new.answerer
        if not isinstance(answerer, Adapting):
            raise AttributeError("With an order, the forecaster answers, and no task estimator.")
        return answerer.estimator

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True  # Not `allow_nan`: features may have gaps, but ids may not.
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "_model" in state:
            state["_model"] = model_document(self._model, lambda estimator: estimator)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        model = None
        if "_model" in state:
            model = read_model(state.pop("_model"), lambda estimator: estimator)
        elif "_state" in state:
            old = state.pop("_state"), state.pop("estimator_")
            model = model_of_format_2(*old, state.get("classes_"), state["support_size_"])
        super().__setstate__(state)
        if model is not None:
            self._adopt(model)

    def _plan(self, schema: Schema, classes: np.ndarray | None) -> TablePlan:
        if schema.order is None and (self.horizon != 1 or self.period != "auto"):
            raise ValueError(
                "horizon and period need an order, and X has no column of dates that varies within "
                "an id. Name the column of time with order=."
            )
        are_few = classes is None or len(classes) <= MOST_FORECAST_CLASSES
        may_forecast = schema.order is not None and are_few
        recipe, forecasts = table_recipe(self, self._default_estimator, may_forecast)
        return TablePlan(
            schema=schema,
            classes=classes,
            class_weight=getattr(self, "class_weight", None),
            target=self.target,
            support_size=self.support_size,
            horizon=int(self.horizon),
            period=self.period,
            exact_ids=bool(self.exact_ids),
            seed=recipe.random_state,
            tasks=recipe._plan(),
            forecasts=forecasts,
            adopt=lambda fitted: recipe._unfitted_copy()._adopt(FitRecord(recipe, fitted)),
        )

    def _adopt(self, model: TableModel) -> Self:
        for name in fitted_attributes(self):
            delattr(self, name)
        self._model = model
        schema = model.schema
        texts = {part.column for part in model.known.encoder.parts if isinstance(part, Words)}
        kinds = {
            field.name: "free text" if field.name in texts else str(field)
            for field in schema.fields
        }
        self.schema_ = {name: kinds.get(name, "id") for name in schema.columns}
        self.order_ = schema.order_column
        self.period_ = model.record and model.record.calendar.period
        self.support_size_ = model.ladder.main_size
        self.support_sizes_ = model.ladder.sizes
        self.n_features_in_ = len(schema.columns)
        if schema.has_names:
            self.feature_names_in_ = np.array(schema.columns, dtype=object)
        if model.classes is not None:
            self.classes_ = model.classes
        return self

    def _read(self, X: Any) -> Table:
        check_is_fitted(self)
        return self._model.read(X, type(self).__name__)

    def _labelled(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        takes_new_classes: bool = True,
        may_be_empty: bool = False,
    ) -> LabelledTable:
        check_is_fitted(self)
        labelled = self._model.read_labelled(
            X, y, sample_weight, type(self).__name__, takes_new_classes
        )
        if not may_be_empty:
            _check_some(labelled)
        return labelled

    def _scored(self, X: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, ...]:
        """The targets, their predicted values, and weights under which each id counts once."""
        labelled = self._labelled(X, y, sample_weight)
        values = self._model.answer(labelled.table)[0].values
        return labelled.y, values, task_weights(labelled.table.ids.of_row, labelled.weights)

    def _check_amounts(self, labelled: LabelledTable) -> None:
        target = self.target
        if target in ("count", "amount") and (labelled.y < 0).any():
            raise ValueError(
                f"target={target!r} is never negative, but y holds {labelled.y.min():g}. Correct "
                "it, or use target='number'."
            )

    def _record_of_periods(self) -> Record:
        check_is_fitted(self)
        if self._model.record is None:
            raise ValueError(
                "This model keeps no record of periods. Fit it with order= naming a column of time."
            )
        return self._model.record

    def _check_no_leak(self) -> None:
        check_is_fitted(self)
        if step := self._model.learning_step:
            raise ValueError(
                f"The step {step} learned from the certified data, which voids every guarantee. "
                "Leave it out, as this model scales and encodes for itself; or fit it on other "
                "rows and wrap it in sklearn.frozen.FrozenEstimator."
            )

    def _evidence(
        self, support_size: int | None, loss: Any, pos_label: Any, error_above: float | None
    ) -> Evidence | Refusal:
        self._check_no_leak()
        model = self._model
        labels = getattr(model.new.answerer.target, "labels", None)
        lacks_classes = (
            model.has_one_answerer and labels is not None and len(labels) < len(self.classes_)
        )
        if lacks_classes and (loss == "1-auc" or isinstance(loss, Cost)):
            return Refusal("This stored model lacks some classes. For this loss, fit it again.")
        rung = model.ladder.at(support_size)
        evidence = rung.evidence_of(model.classes, loss, pos_label, error_above)
        if isinstance(evidence, Evidence) and model.record is not None and model.record.has_shocks:
            remark = "All ids move together from period to period, so later dates may be far worse."
            return replace(evidence, remarks=(*evidence.remarks, remark))
        return evidence

    def _apply_rule(
        self,
        X: Any,
        rule_of: Any,
        n_candidates: int,
        elementary: bool,
        needs_all_labels: bool = False,
    ) -> np.ndarray:
        table = self._read(X)
        self._check_no_leak()
        positions, parts = [], []
        calibrator = Calibrator(self._model, n_candidates, elementary, needs_all_labels)
        for rows, calibration, answers in calibrator.parts(table):
            positions.append(rows)
            parts.append(rule_of(calibration)(answers.for_rules(self._model.classes)))
        return np.concatenate(parts)[np.argsort(np.concatenate(positions))]

    def _apply_answer_rule(
        self, X: Any, rule_of: Any, n_candidates: int, elementary: bool
    ) -> np.ndarray:
        return self._apply_rule(X, rule_of, n_candidates, elementary, needs_all_labels=True)


def _check_some(labelled: LabelledTable) -> None:
    if len(labelled.y) == 0:
        raise ValueError("Every target in y is missing, or has no weight. Give some rows one.")


def _checked_classes(y: np.ndarray) -> np.ndarray:
    classes = classes_of(y)
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes):,} classes; the limit is {MAX_CLASSES}. For numbers use "
            "GroupedRegressor; if each id has classes of its own, use PACBUSMetaClassifier."
        )
    return classes


def _beside(X: Any, rows: np.ndarray | slice, places: list[int], columns: dict[str, Any]) -> Any:
    """A table like ``X``, with some of its rows and columns as they are, and then ``columns``."""
    if not is_table(X):
        return {str(j): np.asarray(X, object)[rows, j] for j in places} | columns
    if isinstance(X, pd.DataFrame):
        own = X.iloc[rows, places]
        return (own.reset_index(drop=True) if places else own).assign(**columns)
    added = nw.from_dict(columns, backend=nw.get_native_namespace(X))
    if not places:
        return added.to_native()
    own = nw.from_native(take_rows(X, rows), eager_only=True)[:, places]
    return own.with_columns(*added.iter_columns()).to_native()
