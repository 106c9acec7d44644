"""What the estimators of a flat table with an id column share."""

from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._sharing import lock_of
from .._warnings import warn
from ..bounds.certificate import Certificate, CertificateWarning
from ..data.containers import is_table, take_rows
from ..data.ids import listed_ids
from ..data.labels import class_codes, classes_of
from ..data.schema import RawTable, Schema
from ..data.target_encoding import Words
from ..estimators.base import BaseMetaEstimator, CertifiedEstimator, replace_fit
from ..estimators.params import AUTO, FLAG, POSITIVE, Rule, check_params, integer, one_of
from ..estimators.passed_steps import try_steps_around
from ..evidence.evidence import required
from ..evidence.of_losses import Question
from ..evidence.thresholds import ThresholdRule
from ..tasks.predictions import Predicted, task_weights
from ..tasks.steps import learning_step_around
from ..tasks.task import Task
from .cutting import raw_tasks
from .fit import fit_table
from .labelled import LabelledTable
from .model import TableModel
from .periods import UNITS
from .plan import TablePlan, table_plan
from .predictors import AdaptingPredictor
from .refit import check_can_refit, refit_table
from .report import id_report
from .tracked import backtest_table

Grouped = TypeVar("Grouped", bound="BaseGrouped")
MAX_CLASSES = 200
_SUPPORT_SIZE = integer(0, 10_000)


class BaseGrouped(CertifiedEstimator):
    """scikit-learn's interface to a `TableModel`."""

    group: Any
    estimator: Any
    order: Any
    support_size: int | str
    classes_: np.ndarray
    order_: str | None
    naive_: str | None
    support_size_: int
    support_sizes_: list[int]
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
        check_params(self, self._rules)
        raw = RawTable.of(X)
        raw.check_lacks_target(y)
        schema = Schema.of(raw, self.group, self.order, self.period)
        labelled = LabelledTable.read(schema, raw, X, y, sample_weight, is_classifier(self))
        plan, labelled = self._planned(schema, labelled)
        model = fit_table(plan, raw, labelled)
        model.learning_step = learning_step_around()
        if not model.learning_step:
            codes = labelled.table.ids.of_row
            of_one_id = labelled.positions[codes == np.bincount(codes).argmax()][:4]
            model.step_marks = try_steps_around(self, related=of_one_id)
        return adopt_table_model(self, model)

    def refit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train again as `fit` does, but keep the record of periods, and so all that is tracked.

        ``X`` is the whole table, with the columns of `fit` and up to the latest labelled period.
        Rows that `update` has not had are first recorded as the present model answered them. A
        `Monitor` goes on. On an error nothing changes.
        """
        check_params(self, self._rules)
        with lock_of(self):
            old = table_model_of(self)
            raw = old.raw(X)
            raw.check_lacks_target(y)
            check_can_refit(old, Schema.of(raw, self.group, self.order, self.period), self)
            labelled = LabelledTable.read(
                old.schema, raw, X, y, sample_weight, is_classifier(self), old.clocks_by_id
            )
            plan, labelled = self._planned(old.schema, labelled)
            model = refit_table(old, plan, raw, labelled, old.read_labelled(X, y, sample_weight))
            model.learning_step = old.learning_step or learning_step_around()
            model.step_marks = old.step_marks
            model.lineage = old.lineage
            return adopt_table_model(self, model)

    def _step_marks(self) -> list[dict[str, int]] | None:
        return required(table_model_of(self).step_marks)

    def _planned(self, schema: Schema, labelled: LabelledTable) -> tuple[TablePlan, LabelledTable]:
        """Check the targets, and return the plan of a fit and the rows with any classes coded."""
        labelled.check_not_empty()
        classes = None
        if is_classifier(self):
            classes = _checked_classes(labelled.y)
            labelled = replace(labelled, y=class_codes(labelled.y, classes).astype(np.float64))
        self._check_targets(labelled.y)
        return table_plan(self, self._default_estimator, schema, classes), labelled

    def update(
        self, X: Any, y: Any, sample_weight: Any = None, *, replace: bool | None = None
    ) -> Self:
        """Add labelled rows, for old or new ids. Nothing is retrained.

        With an order, rows of periods after those of `fit` extend the `backtest`. They may come in
        several calls, or late. On an error nothing changes. Several threads may call it.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        replace : bool, optional
            Whether a row corrects the earlier ones that have its id, time and features, or is a
            further row. By default it corrects them if the table has an order, and `fit` saw no
            such repeats.
        """
        if replace is not None and not FLAG.accepts(replace):
            raise ValueError(f"replace must be True, False or None; got {replace!r}.")
        with lock_of(self):
            model = table_model_of(self)
            labelled = model.read_labelled(
                X, y, sample_weight, takes_new_classes=False, may_be_empty=True
            )
            self._check_targets(labelled.y)
            if len(labelled.y):
                self._model = model.updated(labelled, replace)
        return self

    def forget(self, ids: Any) -> Self:
        """Drop these ids' names, rows and targets. They are then predicted like new ids.

        ``ids`` is one id or a list of them; an id of several columns is a tuple. Unknown ones get a
        warning. The weights that an id helped to train stay, and so do its errors, rounded up
        and without its name. Certificates rest on those, and may rise a little.
        """
        with lock_of(self):
            model = table_model_of(self)
            keys = model.spellings.resolve(listed_ids(ids, model.schema.id_columns)).keys
            self._model = model.without(set(keys))
        if unknown := [key for key in keys if not model.count(key)]:
            warn(f"The model holds no rows of the ids {unknown[:5]}.")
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
        pooled: bool = False,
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
            the losses of `backtest`.
        support_size : int, optional
            The new id's labelled rows: one of ``support_sizes_``. The default is
            ``support_size_``. With an order, it stands for every count up to the next size, and
            with ``pooled`` the default is all counts together.
        horizon : int
            How many periods after the latest label the period lies.
        delta, loss, pos_label, pooled, n_candidates, error_above, elementary
            As for `PACBUSMetaClassifier`.
        """
        if about == "next_period":
            if any(value is not None for value in (support_size, pos_label, error_above)):
                raise ValueError("support_size, pos_label and error_above are for about='new_id'.")
            return table_model_of(self).next_period_certificate(delta, horizon, loss, n_candidates)
        if about != "new_id" or horizon != 1:
            raise ValueError(
                f"about must be 'new_id', or 'next_period' with a horizon; got {about!r}."
            )
        evidence = table_model_of(self).evidence(
            support_size, Question(loss, pos_label, error_above, pooled)
        )
        return evidence.certificate(delta, n_candidates, error_above, elementary=elementary)

    def backtest(self, alpha: float = 0.1, *, loss: str | None = None) -> pd.DataFrame:
        """Return the record of predictions that were made before their targets were known.

        `fit` starts it on its latest periods, with a model that trained on the earlier ones, and
        `update` extends it. There is a line for each ``period`` and ``horizon``, with the count of
        ``rows``, the model's ``loss``, the ``naive_loss`` of the simple rule that ``naive_`` names,
        and the share of the rows that the intervals or sets at ``alpha`` had ``covered``. The loss
        is the error rate or the mean absolute error, unless ``loss`` is ``"brier"`` or
        ``"squared_error"``.
        """
        model = table_model_of(self)
        record = model.period_record()
        if model.learning_step:
            warn(
                f"The step {model.learning_step} learned from these periods too, which may flatter "
                "the model.",
                CertificateWarning,
            )
        return backtest_table(record, alpha, loss)

    def explain(self, X: Any) -> Any:
        """Split each prediction into what any new id would get, and what its history adds.

        Returns a table like ``X``, with the columns ``"common"``, ``"own"`` and
        ``"labelled_rows"``. The first two add up to the predicted number or, for a classifier, to
        the probability of the ``"class"``: the second of two, or else the most probable.
        """
        model = table_model_of(self)
        table = model.read(X)
        predicted, counts = model.predict(table)
        whole, common = predicted.values, model.predict_as_new(table).values
        columns = {}
        if model.classes is not None:
            rows = np.arange(len(table))
            outputs = np.ones_like(rows) if len(model.classes) == 2 else predicted.answers
            whole, common = whole[rows, outputs], common[rows, outputs]
            columns["class"] = model.classes[outputs]
        columns |= {"common": common, "own": whole - common, "labelled_rows": counts}
        return beside(X, slice(None), [], columns)

    def report(self, X: Any, y: Any, *, delta: float = 0.05) -> Any:
        """Report how the predictions do for each id, on rows that the model did not train on.

        Returns a table like ``X``, or for an array a dict of arrays, with the worst id first. Its
        columns are the id's, ``"labelled_rows"``, ``"scored_rows"``, ``"loss"`` (the error
        rate, or the mean absolute error) and ``"bound"``.

        The bound is on the id's expected loss on more rows like its scored ones. For numbers it is
        on the ``"capped_loss"``, in which each error counts up to the ``"cap"``. It is calibrated
        across the ids in ``X``: on average it fails for at most a share ``delta`` of them, which is
        no promise for one id that you pick, such as the worst. It assumes that scored rows are
        independent, given their id, and is NaN with fewer than ``2 / delta`` ids.
        """
        model = table_model_of(self)
        labelled = model.read_labelled(X, y)
        columns = id_report(model, labelled, delta)
        if model.has_learned_from(labelled):
            share = model.share_already_held(labelled)
            columns["bound"][:] = np.nan
            warn(
                f"The model has learned from {share:.0%} of these rows, so their losses are too "
                "low, and there is no bound. Pass other rows.",
                CertificateWarning,
            )

        order = np.argsort(-columns["loss"], kind="stable")
        rows = labelled.positions[labelled.table.ids.first_rows()][order]
        names = list(model.raw(X).columns)
        places = [names.index(name) for name in model.schema.id_columns]
        return beside(X, rows, places, {name: values[order] for name, values in columns.items()})

    def make_tasks(self, X: Any, y: Any, *, support_size: int | None = None) -> list[Task]:
        """Cut a table into tasks, for `certify`, `compare`, `Monitor` and the plots.

        Each id with more than ``support_size`` labelled rows gives one task, which holds its raw
        rows. The default size is ``support_size_``. With an order, the support is the earliest
        rows, and takes in all rows of its last time.
        """
        model = table_model_of(self)
        labelled = model.read_labelled(X, y, takes_new_classes=False)
        size = self.support_size_ if support_size is None else support_size
        if not _SUPPORT_SIZE.accepts(size):
            raise ValueError(f"support_size must be a number of rows, from 0; got {size!r}.")
        labelled = labelled.in_whole(model.for_new_ids.encoder.whole_unit)
        return raw_tasks(X, labelled, size, model.for_new_ids.history, model.classes)

    def set_params(self, **params: Any) -> Self:
        """Set parameters; those of the default task estimator as ``estimator__name``."""
        is_nested = any(name.startswith("estimator__") for name in params)
        if is_nested and params.get("estimator", self.estimator) is None:
            params = params | {"estimator": self._default_estimator()}
        return super().set_params(**params)

    @property
    def estimator_(self) -> BaseMetaEstimator:
        """The fitted task estimator that answers new ids. It takes encoded rows."""
        predictor = table_model_of(self).for_new_ids.predictor
        if not isinstance(predictor, AdaptingPredictor):
            raise AttributeError("With an order, the forecaster answers, and no task estimator.")
        return predictor.estimator

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True  # Not `allow_nan`: features may have gaps, but ids may not.
        return tags

    def _predict(self, X: Any) -> Predicted:
        model = table_model_of(self)
        return model.predict(model.read(X))[0]

    def _predict_labelled(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[Predicted, np.ndarray, np.ndarray]:
        """Return predictions, their targets, and weights under which each id counts once."""
        model = table_model_of(self)
        labelled = model.read_labelled(X, y, sample_weight)
        weights = task_weights(labelled.table.ids.of_row, labelled.weights)
        return model.predict(labelled.table)[0], labelled.y, weights

    def _check_targets(self, y: np.ndarray) -> None:
        """Raise for targets that the parameters rule out."""

    def _apply_thresholds(
        self, X: Any, rule: ThresholdRule, n_candidates: int, elementary: bool, abstains: bool
    ) -> np.ndarray:
        model = table_model_of(self)
        return model.apply_thresholds(model.read(X), rule, n_candidates, elementary, abstains)


# An estimator's own methods are for users. Other parts of skmeta use these functions.


def table_model_of(estimator: BaseGrouped) -> TableModel:
    """Return the model inside a grouped estimator, or raise NotFittedError."""
    check_is_fitted(estimator)
    return estimator._model


def adopt_table_model(estimator: Grouped, model: TableModel) -> Grouped:
    """Make this the estimator's model, and return the estimator."""
    replace_fit(estimator, {"_model": model} | attributes_of_table_model(model))
    return estimator


def attributes_of_table_model(model: TableModel) -> dict[str, Any]:
    """Return the public attributes, such as ``schema_``, that describe a model."""
    schema = model.schema
    kinds = dict.fromkeys(schema.columns, "id") | {
        field.name: str(field) for field in schema.fields
    }
    for part in model.for_fitted_ids.encoder.parts:
        if isinstance(part, Words):
            kinds[part.column] = "free text"
    attributes: dict[str, Any] = {
        "schema_": kinds,
        "order_": schema.order_column,
        "period_": None if model.record is None else model.record.calendar.period,
        "naive_": None if model.naive is None else model.naive.name,
        "support_size_": model.certificates.main_size,
        "support_sizes_": model.certificates.sizes,
        "n_features_in_": len(schema.columns),
    }
    if schema.has_names:
        attributes["feature_names_in_"] = np.array(schema.columns, dtype=object)
    if model.classes is not None:
        attributes["classes_"] = model.classes
    return attributes


def _checked_classes(y: np.ndarray) -> np.ndarray:
    classes = classes_of(y)
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes):,} classes; the limit is {MAX_CLASSES}. For numbers use "
            "GroupedRegressor; if each id has classes of its own, use PACBUSMetaClassifier."
        )
    return classes


def beside(X: Any, rows: np.ndarray | slice, places: list[int], columns: dict[str, Any]) -> Any:
    """Return a table like ``X``: its ``rows`` in the columns at ``places``, then ``columns``."""
    if not is_table(X):
        return {str(j): np.asarray(X, object)[rows, j] for j in places} | columns
    if isinstance(X, pd.DataFrame):
        kept = X.iloc[rows, places]
        return (kept if isinstance(rows, slice) else kept.reset_index(drop=True)).assign(**columns)
    added = nw.from_dict(columns, backend=nw.get_native_namespace(X))
    if not places:
        return added.to_native()
    kept = nw.from_native(take_rows(X, rows), eager_only=True)[:, places]
    return kept.with_columns(*added.iter_columns()).to_native()
