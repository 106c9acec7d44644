"""`load`: from a file's document, through its stand-ins, back to the model."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier
from torch import nn

from ..certification.monitor import Monitor
from ..data.row_format import MAX_ROW_SIZE
from ..estimators.adapted import AdaptedModel
from ..estimators.base import (
    BaseMetaEstimator,
    FitRecord,
    adopt_fit,
    checked_recipe,
    plan_of,
    unfitted_copy,
)
from ..estimators.few_shot import (
    FewShotClassifier,
    FewShotRegressor,
    adopt_adapted,
    ends_in_one_task,
    meta_trained,
)
from ..estimators.sources import Untrained
from ..estimators.wrappers import unwrap_fitted
from ..fitting.building import built_in_module, probe_rows, try_out, users_module
from ..fitting.fitted import Fitted
from ..fitting.plan import Plan
from ..learners.head import HeadLearner
from ..networks.probing import cast_floats, make_body
from ..networks.runtime import PrivateRandomness, torch_settings
from ..tables.base import adopt_table_model
from ..tables.estimators import GroupedClassifier, GroupedRegressor
from . import container, own_code
from .fits import WrongModelError, mark_trainable, restore_fitted
from .from_format_1 import from_format_1
from .from_format_2 import from_format_2, table_of_format_2
from .from_format_3 import Document, from_format_3, grouped_params
from .sklearn_state import ATTRIBUTES, with_requests
from .stand_ins import (
    SavedAdapted,
    SavedEstimator,
    SavedMonitor,
    SavedTable,
    SavedTableOfFormat2,
    SavedWrapper,
    StoredFit,
    UnfittedEstimator,
    as_tensors,
    part_from_stand_in,
)
from .tags import CODEC, GROUPED_ESTIMATORS, TASK_ESTIMATORS
from .wrappers import read_wrapper


def load(
    path: str | os.PathLike[str],
    *,
    module: Any = None,
    base_learner: Any = None,
    trusted: Collection[str] = (),
    max_bytes: int = 2**31,
) -> Any:
    """Read a file written by `save`, onto the CPU. No code from the file is run.

    Parameters
    ----------
    path : str or path
    module : class or instance, optional
        The custom module that the model was fitted with. Its weights come from the file. Built-in
        networks, and an ``nn.Sequential`` of common stock layers, need none.
    base_learner : HeadLearner class or instance, optional
        The learner of your own that the model was fitted with.
    trusted : collection of str
        Full names of module or learner classes, or of a pipeline's own steps and functions, such as
        ``"my_package.Encoder"``, that may be imported.
    max_bytes : int
        Larger files are refused before they are read.
    """
    path = Path(path)
    document = container.read(path, max_bytes)
    builder = _ModelBuilder(module, base_learner, trusted)
    try:
        with torch_settings():
            model = CODEC.decode(_migrated(document)["model"], builder.from_stand_in)
        if not (isinstance(model, Monitor) or ends_in_one_task(model)):
            unwrap_fitted(model, "load")
        return model
    except WrongModelError as error:
        raise ValueError(str(error)) from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        if module is not None or base_learner is not None or trusted:
            raise  # The caller's own code may have raised it.
        raise container.damaged(path, f"its contents do not fit together: {error!r}") from error


def _migrated(document: Document) -> Document:
    """Bring a document of any format to today's, one format at a time."""
    if "format" not in document:
        document = from_format_1(document)
    if document["format"] == 2:
        document = from_format_2(document)
    if document["format"] == 3:
        document = from_format_3(document)
    return document


@dataclass(frozen=True)
class _ModelBuilder:
    """Builds models from their stand-ins, with the code that the caller of `load` supplied."""

    module: Any
    base_learner: Any
    trusted: Collection[str]

    def from_stand_in(self, saved: Any) -> Any:
        """Return the object for a stand-in, whose own parts have been built already."""
        match saved:
            case SavedEstimator():
                return self._task_estimator(saved)
            case SavedTable():
                return _grouped_estimator(saved)
            case SavedTableOfFormat2():
                return _grouped_estimator_of_format_2(saved)
            case SavedWrapper():
                return self._wrapper(saved)
            case SavedAdapted():
                return _adapted(saved)
            case SavedMonitor():
                monitor = object.__new__(Monitor)
                vars(monitor).update(saved.state.attributes(saved.model))
                return monitor
        return part_from_stand_in(saved)

    def _task_estimator(self, saved: SavedEstimator) -> BaseMetaEstimator:
        code = self._learner(saved.learner) | {"module": self._module(saved)}
        fit_params = saved.fit_params | {"device": "cpu"}  # This torch may not know the other.
        recipe = checked_recipe(_estimator(saved.kind, code | fit_params))
        record = FitRecord(recipe, _fitted(saved, saved.fit.blueprint.completing(plan_of(recipe))))
        estimator = _estimator(saved.kind, code | saved.params)
        adopt_fit(estimator, record, _known_attributes(saved.attributes))
        return with_requests(estimator, saved.requests)

    def _wrapper(self, saved: SavedWrapper) -> Any:
        fitted = [part for part in saved.estimators if not isinstance(part, UnfittedEstimator)]
        twin = getattr(fitted[-1], "estimator_", fitted[-1])
        estimators = [
            _unfitted(part, twin) if isinstance(part, UnfittedEstimator) else part
            for part in saved.estimators
        ]
        return read_wrapper(saved.archive, estimators, self.trusted)

    def _learner(self, saved: dict[str, Any] | None) -> dict[str, Any]:
        """Return the parameter ``base_learner``, if it is the user's own."""
        given = self.base_learner
        if saved is None:
            if given is not None:
                raise WrongModelError(
                    "This model uses a built-in learner. Leave out base_learner=."
                )
            return {}
        if isinstance(given, HeadLearner):
            return {"base_learner": given}
        if saved["params"] is None:
            raise WrongModelError(
                f"The arguments of the learner {saved['name']!r} are not plain data, so they were "
                "not saved. Pass an instance of it as base_learner=."
            )
        kind = given or own_code.trusted_class(saved["name"], self.trusted, "base_learner")
        if not (isinstance(kind, type) and issubclass(kind, HeadLearner)):
            raise WrongModelError(f"base_learner must be a HeadLearner; got {kind!r}.")
        return {"base_learner": kind(**saved["params"])}

    def _module(self, saved: SavedEstimator) -> Any:
        """Return the parameter ``module``: None, the caller's, or one that the file describes."""
        described, fit = saved.module, saved.fit
        if described is None:
            if self.module is not None:
                raise WrongModelError("This model uses a built-in network. Leave out module=.")
            plan = fit.blueprint.completing(plan_of(_estimator(saved.kind, saved.fit_params)))
            shape = fit.blueprint.row_format.shape
            _check_size(fit, lambda: built_in_module(plan, shape, 0, fit.blueprint.memory))
            return None
        if self.module is not None:
            return self.module
        if described["layers"]:
            return _module_of_layers(described["layers"], fit)

        stock = own_code.stock_class(described["name"])
        if stock is not None:
            _check_size(fit, lambda: stock(**saved.fit_params["module_params"] or {}))
            return stock
        return own_code.trusted_class(
            described["name"], self.trusted, "module", described["is_instance"]
        )


def _estimator(kind: str, params: dict[str, Any]) -> BaseMetaEstimator:
    """Make an unfitted task estimator from saved parameters."""
    optimizers = {
        name: value for name, value in vars(torch.optim).items() if isinstance(value, type)
    }
    estimator = TASK_ESTIMATORS[kind](**params | {"optimizer": optimizers[params["optimizer"]]})
    if isinstance(estimator.module, nn.Module):
        estimator.module_params = None
    return estimator


def _unfitted(saved: UnfittedEstimator, twin: Any) -> BaseMetaEstimator:
    """Make an estimator with its fitted twin's module and learner, if those are the user's own."""
    code = {name: getattr(twin, name) for name in ("module", "base_learner") if name in saved.code}
    return with_requests(_estimator(saved.kind, code | saved.params), saved.requests)


def _grouped_estimator(saved: SavedTable) -> Any:
    grouped = adopt_table_model(GROUPED_ESTIMATORS[saved.kind](**saved.params), saved.model)
    if saved.estimator is not None:
        grouped.estimator = _unfitted(saved.estimator, getattr(grouped, "estimator_", None))
    return with_requests(grouped, saved.requests)


def _grouped_estimator_of_format_2(saved: SavedTableOfFormat2) -> Any:
    table, estimator = saved.table, saved.estimator
    kind = GroupedClassifier if is_classifier(estimator) else GroupedRegressor
    grouped = kind(**grouped_params(table["params"]))
    if table["estimator"] is not None:
        grouped.estimator = unfitted_copy(estimator)
        grouped.estimator.random_state = table["estimator"]["random_state"]
    model = table_of_format_2(table["state"], estimator, table["classes"], table["support_size"])
    return with_requests(adopt_table_model(grouped, model), saved.requests)


def _adapted(saved: SavedAdapted) -> Any:
    estimator = None if isinstance(saved.source, Untrained) else saved.source
    source = saved.source if estimator is None else meta_trained(estimator)
    kind = FewShotRegressor if saved.adaptation.classes is None else FewShotClassifier
    adapted = AdaptedModel(source, saved.adaptation)
    return adopt_adapted(kind(estimator), adapted, _known_attributes(saved.attributes))


def _known_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name in ATTRIBUTES}


def _check_size(fit: StoredFit, build: Callable[[], nn.Module]) -> None:
    """Refuse a network larger than its weights: a small file must not take up much memory."""
    with torch.device("meta"):
        wanted = sum(parameter.numel() for parameter in build().parameters())
    if fit.blueprint.memory is not None:
        wanted += fit.blueprint.memory.least_size(fit.blueprint.row_format.shape[0])
    stored = sum(array.size for array in fit.state.values())
    if wanted > stored or np.prod(fit.blueprint.row_format.shape, dtype=float) > MAX_ROW_SIZE:
        raise ValueError("the network is larger than the weights stored")


def _module_of_layers(layers: dict[str, Any], fit: StoredFit) -> nn.Module:
    """Build stock layers with the weights that they were passed in with, for a later refit."""
    _check_size(fit, lambda: own_code.build_layers(layers))
    with PrivateRandomness(0):
        module = own_code.build_layers(layers).to(getattr(torch, fit.blueprint.row_format.dtype))
    # The names run network.body.<encoder or module>.<name within the module>.
    state = {
        name.split(".", 3)[-1]: array
        for name, array in fit.state.items()
        if name.startswith("network.body.")
    }
    module.load_state_dict(as_tensors(state), strict=False)
    mark_trainable(module, fit)
    return module


def _fitted(saved: SavedEstimator, plan: Plan) -> Fitted:
    """Build a fit again, and check that its code gives the results that it gave."""
    blueprint = saved.fit.blueprint
    module = users_module(plan, blueprint.seed)
    if module is None:
        module = built_in_module(plan, blueprint.row_format.shape, blueprint.seed, blueprint.memory)
    cast_floats(module, getattr(torch, blueprint.row_format.dtype))
    mark_trainable(module, saved.fit)

    probe = probe_rows(blueprint)
    body, width = make_body(module, blueprint.input_form, probe, 0)
    fitted = restore_fitted(saved.fit, plan, module, body, width)
    model = fitted.predictor.model
    try_out(plan, model, probe)

    # Equal shapes are not enough: with other code, the certificate would be void.
    problem = "is not the one that the model was fitted with: with the same weights it gives other"
    if not own_code.is_same(own_code.features_of_probe(model, blueprint), saved.check):
        raise WrongModelError(f"The module {problem} features.")
    learner = saved.learner
    if learner and not own_code.is_same(own_code.outputs_of_probe(model), learner["check"]):
        raise WrongModelError(f"The learner {problem} outputs.")
    return fitted
