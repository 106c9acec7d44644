"""What the task estimators share: their parameters, `fit`, and the one hook, `_plan`."""

from abc import ABC, abstractmethod
from copy import copy, deepcopy
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._pickling import Versioned
from .._sharing import lock_of
from ..bounds.certificate import Certificate
from ..evidence.evidence import Refusal, required
from ..evidence.of_losses import Question
from ..evidence.thresholds import ThresholdRule
from ..fitting.callbacks import check_callbacks
from ..fitting.fit import run_fit
from ..fitting.fitted import FIT_ON_THAT_SIZE, Fitted, NewTasks
from ..fitting.net import MetaNet
from ..fitting.plan import NetworkPlan, Plan, TrainingPlan
from ..learners.bayes import BayesLearner
from ..learners.runner import Runner
from ..networks.copying import picklable, unwrapped
from ..tasks.packing import Purpose
from ..tasks.predictions import Predicted
from ..tasks.step_layout import validate_rows
from ..tasks.steps import learning_step_around, refuse_stock_step_on_tasks
from ..tasks.targets import Target
from ..tasks.task import holds_tasks
from .params import COMMON_RULES, Rule, check_params
from .passed_steps import try_steps_around
from .step_marks import Marks

Estimator = TypeVar("Estimator", bound="BaseMetaEstimator")
# The parameters that describe a network. With one of them set, no memory takes its place.
OF_NETWORK = ("module", "module_params", "adapt_params", "head_init")


@dataclass(frozen=True, eq=False)
class FitRecord:
    """What an estimator keeps of a fit. The models that are adapted from it share the record."""

    recipe: "BaseMetaEstimator"  # An unfitted copy, with the parameters as they were at fit.
    fitted: Fitted

    def __getstate__(self) -> NoReturn:
        # Pickles go through `storage/pickles.py`. skops gets here, and would walk the network.
        raise TypeError("skops cannot write a fitted model. Use skmeta.save, which is as safe.")


class CertifiedEstimator(Versioned, BaseEstimator):
    """The base of every estimator whose `fit` trains a model and measures it for a certificate."""

    def _step_marks(self) -> list[Marks] | None:
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class BaseMetaEstimator(CertifiedEstimator, ABC):
    """An estimator of tasks. A subclass turns its parameters into a `Plan` for `fitting`."""

    module: Any = None
    _: KW_ONLY
    module_params: dict[str, Any] | None = None
    adapt_params: str | list[str] = "head"
    inner_steps: int = 5
    inner_lr: float | str = "auto"
    head_init: str = "auto"
    label_space: str = "auto"
    support_size: int | float | None = None
    prior_size: float | str = "auto"
    prior_std: float | str = "auto"
    max_epochs: int | str = "auto"
    batch_size: int = 16
    max_queries: int | str | None = "auto"
    lr: float = 0.01
    optimizer: Any = torch.optim.Adam
    optimizer_params: dict[str, Any] | None = None
    callbacks: list[Any] | None = None
    device: Any = "cpu"
    verbose: int = 0
    n_jobs: int | None = None
    distributed: bool = False
    random_state: Any = None

    _rules: ClassVar[dict[str, Rule]] = COMMON_RULES
    _target: ClassVar[Target]
    _remedy_for_other_size: ClassVar[str] = FIT_ON_THAT_SIZE

    def fit(self, X: Any, y: Any = None) -> Self:
        """Meta-train on the tasks ``X``, and keep the losses that `certificate_` needs.

        Parameters
        ----------
        X : list of tasks, or array-like of rows
            A task is a `Task`, a tuple in the order of its fields, an ``(X, y)`` pair or a torch
            Dataset. Its rows may be a raw frame, with text, dates and gaps. The list may be any
            sequence, also one that loads tasks on demand.
        y : array-like, optional
            The targets, if ``X`` holds rows. The estimator is then an ordinary one of rows.
            With tasks, which hold their own targets, it is ignored.
        """
        recipe = checked_recipe(self)
        plan = recipe._plan()
        if holds_tasks(X):
            return adopt_fit(self, FitRecord(recipe, _behind_steps(self, run_fit(plan, X))))

        reader = unfitted_copy(recipe)  # Reading sets attributes, and a failed fit must set none.
        X, y = reader._read_training_rows(X, y)
        record = FitRecord(recipe, _behind_steps(self, run_fit(plan, X, y)))
        return adopt_fit(self, record, fitted_attributes(reader))

    def certificate_(
        self,
        delta: float = 0.05,
        *,
        loss: Any = None,
        pos_label: Any = None,
        pooled: bool = False,
        n_candidates: int = 1,
        error_above: float | None = None,
        elementary: bool = False,
    ) -> Certificate:
        """Bound the expected error on a new task, from the losses kept at `fit`.

        For a regressor that is the absolute error, capped at a size that the certificate states.
        With ``bound="stability"`` it is a scaled cross-entropy, and after ``fit(X, y)`` it is about
        a new row.

        Parameters
        ----------
        delta : float in (0, 1)
            The chance that the bound may fail.
        loss : str or an object from `skmeta.losses`, optional
            For classes: "error", "balanced_error", "brier", "1-recall", "1-precision", "1-auc", or
            a ``Cost``. For numbers: "absolute_error", "squared_error", or a ``Tolerance``. Choose
            it before you look; the chances of failure of several certificates add up.
        pos_label : optional
            The class that recall or precision is about. For labels 0 and 1 it is 1.
        pooled : bool
            Count all tasks' rows alike, where by default each task counts once. That gives the
            usual AUC, recall and precision of a whole table. One task counts up to a number of
            rows that the certificate states.
        n_candidates : int
            How many fits, listed in advance, this one was chosen among. `get_certificate` counts
            them for a search.
        error_above : float, optional
            Bound the share of tasks whose measured error exceeds this level instead: a rate for
            a classifier, or a size in the target's units for a regressor.
        elementary : bool
            Use only inequalities with an elementary proof. The default's may rest on a preprint.
        """
        evidence = fitted_of(self).evidence(Question(loss, pos_label, error_above, pooled))
        return evidence.certificate(delta, n_candidates, error_above, elementary=elementary)

    def set_params(self, **params: Any) -> Self:
        """Set parameters, also as ``module__x``, ``optimizer__x`` and ``callbacks__name__x``."""
        prefixes = ("module__", "optimizer__", "callbacks__")
        super().set_params(**{k: v for k, v in params.items() if not k.startswith(prefixes)})
        for key, value in params.items():
            owner, _, name = key.partition("__")
            if key.startswith("callbacks__"):
                self.callbacks = _with_callback_param(self.callbacks, name, value)
            elif key.startswith(prefixes):
                nested = getattr(self, f"{owner}_params") or {}
                setattr(self, f"{owner}_params", nested | {name: value})
        return self

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with ``deep``, also ``module__x`` and ``optimizer__x``."""
        params = super().get_params(deep)
        for owner in ("module", "optimizer"):
            nested = params[f"{owner}_params"]
            if deep and isinstance(nested, dict):
                params |= {f"{owner}__{name}": value for name, value in nested.items()}
        return params

    def __ne__(self, other: object) -> bool:
        # A Pipeline asks this of its last step, before it fits the first.
        if isinstance(other, str) and other == "passthrough":
            refuse_stock_step_on_tasks()
        return self is not other

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_record")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags

    def __sklearn_clone__(self) -> Self:
        original = unfitted_copy(self)
        original.module = None  # scikit-learn would leave it to `deepcopy`.
        twin = BaseEstimator.__sklearn_clone__(original)
        twin.module = unwrapped(deepcopy(picklable(self.module, self.module)))
        return twin

    @property
    def prior_net_(self) -> MetaNet:
        """The skorch net of the prior's phase."""
        return fitted_of(self).nets["prior"]

    @property
    def net_(self) -> MetaNet:
        """The skorch net of the last phase."""
        return fitted_of(self).nets.get("posterior", self.prior_net_)

    @property
    def scales_(self) -> dict[str, Any]:
        """With the Gaussian head, how much tasks were found to differ, and in what.

        ``intercept``, ``local`` and ``noise`` are standard deviations: of a task's level, of its
        own wiggles, and of one target. ``slopes`` has one for each feature, and ``stretches`` says
        how fast the wiggles change along each. Features are standardised, and so are numeric
        targets; classes are in log-odds. With a memory, ``memory`` scales the differences between
        earlier tasks, and rows of 128 features or more have one slope for all.
        """
        model = fitted_of(self).predictor.model
        if not isinstance(model.learner, BayesLearner):
            raise AttributeError("Only a fit with base_learner 'memory' or 'bayes' has scales_.")
        weights = model.gaussian.named(model.gaussian.prior_mean.detach())
        scales = model.learner.scales(model.network, weights)
        by_feature = ("slopes", "stretches")
        return {name: s if name in by_feature else s.item() for name, s in scales.items()}

    @abstractmethod
    def _plan(self) -> Plan:
        """Return what `fit` is to do, or refuse a combination of parameters that cannot work."""

    def _plan_with(self, **particulars: Any) -> Plan:
        """Return the plan for the parameters that all estimators have, with a subclass's own."""
        max_queries = 64 if isinstance(self.max_queries, str) else self.max_queries
        # Checkpoints are signed with what an "auto" comes to, however it was asked for.
        settings = self.get_params(deep=False) | {"max_queries": max_queries}
        if settings.get("base_learner") == "auto":
            settings["base_learner"] = "gd"

        common: dict[str, Any] = {
            "target": self._target,
            "label_space": self.label_space,
            "support_size": self.support_size,
            "prior_size": self.prior_size,
            "prior_std": self.prior_std,
            "network": NetworkPlan(
                module=self.module,
                module_params=self.module_params or {},
                adapt_params=self.adapt_params,
                head_init=self.head_init,
            ),
            "training": TrainingPlan(
                max_epochs=self.max_epochs,
                batch_size=self.batch_size,
                max_queries=max_queries,
                lr=self.lr,
                optimizer=self.optimizer,
                optimizer_params=self.optimizer_params or {},
                callbacks=self.callbacks or [],
                verbose=self.verbose,
                has_auto_queries=isinstance(self.max_queries, str),
            ),
            "device": self.device,
            "n_jobs": self.n_jobs,
            "distributed": self.distributed,
            "random_state": self.random_state,
            "settings": settings,
        }
        return Plan(**common | particulars)

    def _has_defaults(self, *names: str) -> bool:
        """Return whether all these parameters are as they would be if left out."""
        values = [getattr(self, name) for name in names]
        defaults = [getattr(type(self), name) for name in names]
        return [None if value == {} else value for value in values] == defaults

    def _free_params(self, params: dict[str, Any]) -> set[str]:
        """Return the parameters that a search may vary, beside these, without a wider bound."""
        return set()

    def _step_marks(self) -> list[Marks] | None:
        return required(fitted_of(self).measured.step_marks)

    def _read_tasks(self, tasks: Any, purpose: Purpose) -> NewTasks:
        return NewTasks(tasks, fitted_of(self).packer(purpose))

    def _runner(self, tasks: NewTasks) -> Runner:
        fitted = fitted_of(self)
        fitted.warn_if_uncertified(tasks.n_support, int(tasks.n_classes.max()))
        return fitted.runner(tasks.store, tasks.sizes, tasks.n_classes, self.device, self.n_jobs)

    def _answers(self, X: Any) -> np.ndarray:
        """Return the predicted labels or numbers: for each task, or for plain rows."""
        if not holds_tasks(X):
            return self._predict_rows(X).y_pred
        tasks = self._predict_tasks(self._read_tasks(X, "predict"))
        return object_array([task.y_pred for task in tasks])

    def _predict_tasks(self, tasks: NewTasks) -> list[Predicted]:
        """Return the predictions for each task's queries."""
        return [task for chunk in self._runner(tasks).predictions() for task in chunk.by_task()]

    def _predict_rows(self, X: Any) -> Predicted:
        """Return the predictions for plain rows, after ``fit(X, y)``."""
        fitted = fitted_of(self)
        weights = fitted.measured.row_weights
        if weights is None:
            raise ValueError(
                "This estimator was fitted on tasks, so it needs a support to predict from. Pass a "
                "list of tasks, or call adapt(X_support, y_support).predict(X)."
            )
        rows = fitted.read_rows(self._validate_rows(X, "no_validation", reset=False))
        predictor = fitted.predictor.on(self.device)
        return predictor.predict_rows(weights, fitted.shared_labels, rows)

    def _apply_thresholds(
        self, X: Any, rule: ThresholdRule, n_candidates: int, elementary: bool, abstains: bool
    ) -> np.ndarray:
        fitted = fitted_of(self)
        if not holds_tasks(X):
            return rule(fitted.thresholds(n_candidates, elementary), self._predict_rows(X))

        fitted.check_calibrated_on_tasks()
        tasks = self._read_tasks(X, "predict")
        if problem := fitted.size_mismatch(tasks.n_support, tasks.n_classes):
            raise ValueError(f"{problem} {self._remedy_for_other_size}")
        thresholds = fitted.thresholds(n_candidates, elementary)
        predicted = map(fitted.as_calibrated, self._predict_tasks(tasks), tasks.n_support)
        return object_array([rule(thresholds, task) for task in predicted])

    def _read_training_rows(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        """Check the arguments of ``fit(X, y)``, and set the attributes that describe them."""
        return self._validate_rows(X, y, ensure_min_samples=2)

    def _validate_rows(self, X: Any, y: Any, **checks: Any) -> Any:
        """Check plain rows as scikit-learn does, after explaining what was meant to be tasks."""
        if y is None and isinstance(X, list) and len(X) == 2 and np.ndim(X[0]) > np.ndim(X[1]):
            raise ValueError("This looks like a single task. Pass a list of them: [(X, y), ...].")
        if y is None and isinstance(X, list) and isinstance(X[0], tuple):
            raise ValueError(
                "These look like (X, y) pairs whose X is 1-D. Give each X one row per example; "
                "for a single feature, use X.reshape(-1, 1)."
            )
        if isinstance(X, list) and isinstance(y, list) and y and np.size(y[0]) > 1:
            raise ValueError("y holds arrays of labels. For tasks, pass list(zip(X, y)) alone.")
        return validate_rows(self, X, y, **checks)


# An estimator's own methods are for users. Other parts of skmeta use these functions.


def record_of(estimator: BaseMetaEstimator) -> FitRecord:
    """Return the record of an estimator's fit, or raise NotFittedError."""
    check_is_fitted(estimator)
    return vars(estimator)["_record"]


def _behind_steps(estimator: BaseMetaEstimator, fitted: Fitted) -> Fitted:
    """Return the fit with the marks of the steps in front, or without evidence if they void it."""
    step = learning_step_around()
    takes_tasks = not fitted.measured.is_of_plain_rows
    measured = replace(fitted.measured, step_marks=try_steps_around(estimator, takes_tasks))
    refusal = Refusal(leak_message(step)) if step else measured.step_marks
    if isinstance(refusal, Refusal):
        for_one_task = measured.for_one_task and refusal
        measured = replace(measured, evidence=refusal, for_one_task=for_one_task)
    return replace(fitted, measured=measured)


def leak_message(step: str) -> str:
    """Return why there is no guarantee after a step that learned, and what to do."""
    return (
        f"The step {step} learned from the certified data, which voids the certificate. For tasks "
        "use skmeta.make_task_pipeline. For rows, fit the step on other rows and wrap it in "
        "sklearn.frozen.FrozenEstimator."
    )


def fitted_of(estimator: BaseMetaEstimator) -> Fitted:
    """Return the result of an estimator's fit, or raise NotFittedError."""
    return record_of(estimator).fitted


def step_marks_of(estimator: CertifiedEstimator) -> list[Marks] | None:
    """Return the marks of the steps in front of the estimator at its fit, if they were taken."""
    return estimator._step_marks()


def plan_of(estimator: BaseMetaEstimator) -> Plan:
    """Return what the estimator's `fit` would do."""
    return estimator._plan()


def free_params(estimator: BaseMetaEstimator, params: dict[str, Any]) -> set[str]:
    """Return the parameters that cost nothing to search over, in a candidate with ``params``."""
    return estimator._free_params(params)


def runner_for(estimator: BaseMetaEstimator, tasks: Any) -> tuple[Runner, np.ndarray]:
    """Read tasks with labelled queries. Return their runner, and each task's group number."""
    new_tasks = estimator._read_tasks(tasks, "score")
    return estimator._runner(new_tasks), new_tasks.groups


def predict_plain_rows(estimator: BaseMetaEstimator, X: Any) -> Predicted:
    """Return the predictions of an estimator from ``fit(X, y)``."""
    return estimator._predict_rows(X)


def checked_recipe(estimator: Estimator) -> Estimator:
    """Check the parameters, and return a copy to fit from, which later changes do not reach."""
    recipe = unfitted_copy(estimator)
    check_params(recipe, recipe._rules)
    check_callbacks(recipe.callbacks)
    return recipe


def unfitted_copy(estimator: Estimator) -> Estimator:
    """Return a copy without the fit. Unlike a clone, it shares the user's module."""
    twin = object.__new__(type(estimator))
    for name, value in vars(estimator).items():
        if name == "base_learner":
            value = deepcopy(value)
        if not _is_fitted_attribute(name):
            setattr(twin, name, copy(value) if isinstance(value, dict | list) else value)
    return twin


def adopt_fit(
    estimator: Estimator, record: FitRecord, attributes: dict[str, Any] | None = None
) -> Estimator:
    """Make this the estimator's fit, and return the estimator."""
    replace_fit(estimator, {"_record": record} | attributes_of_fit(record) | (attributes or {}))
    return estimator


def replace_fit(estimator: BaseEstimator, attributes: dict[str, Any]) -> None:
    """Set the attributes of a new fit in place of all that an earlier one left, in one step."""
    with lock_of(estimator):
        old = dict(vars(estimator))
        kept = {name: value for name, value in old.items() if not _is_fitted_attribute(name)}
        estimator.__dict__ = kept | attributes


def fitted_attributes(estimator: BaseEstimator) -> dict[str, Any]:
    """Return the attributes that a fit has set."""
    return {name: value for name, value in vars(estimator).items() if _is_fitted_attribute(name)}


def attributes_of_fit(record: FitRecord) -> dict[str, Any]:
    """Return the public attributes, such as ``classes_``, that describe a fit."""
    fitted, recipe = record.fitted, record.recipe
    row_format = fitted.blueprint.row_format
    labels = fitted.shared_labels
    choices = fitted.choices | {"label_space": "per_task" if labels is None else "shared"}
    choices["base_learner"] = getattr(recipe, "base_learner", None)
    if choices["base_learner"] == "auto":
        choices["base_learner"] = "gd" if fitted.blueprint.memory is None else "memory"
    if fitted.blueprint.is_linear:
        choices["base_learner"] = "linear"
    attributes = {
        f"{name}_": choices[name]
        for name in recipe.get_params(deep=False)
        if name in choices and recipe._rules[name].accepts("auto")
    }
    attributes["n_features_in_"] = row_format.shape[0]
    columns = row_format.columns
    if frames := fitted.blueprint.frames:
        attributes["n_features_in_"] = len(frames.schema.columns)
        columns = tuple(frames.schema.columns) if frames.schema.has_names else None
    if columns:
        attributes["feature_names_in_"] = np.array(columns, dtype=object)
    if labels is not None:
        attributes["classes_"] = labels
    return attributes


def _is_fitted_attribute(name: str) -> bool:
    return name == "_record" or (name.endswith("_") and not name.startswith("__"))


def object_array(values: list[np.ndarray]) -> np.ndarray:
    """Return a 1-D array with one array for each task, even if their shapes agree."""
    return np.fromiter(values, dtype=object, count=len(values))


def _with_callback_param(callbacks: Any, key: str, value: Any) -> list[Any]:
    """Return copies of the callbacks, with the parameter ``<name>__<parameter>`` set."""
    copies = deepcopy(list(callbacks or []))
    name, _, param = key.partition("__")
    named: dict[str, Any] = dict(
        (item[0], item[1]) if isinstance(item, tuple | list) else (type(item).__name__, item)
        for item in copies
    )
    if name not in named or not param:
        raise ValueError(
            f"Cannot set callbacks__{key}: use callbacks__<name>__<parameter>, with a name from "
            f"{list(named)}."
        )
    named[name].set_params(**{param: value})
    return copies
