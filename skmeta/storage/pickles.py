"""What our objects put into a pickle, and how a pickle of any release is read.

The attributes that hold a fit go through the codec, and all others are pickled as they are. So
the pickle of an estimator names its class, this file's `restore`, and none of our other code.
"""

import copyreg
from typing import Any

from .._pickling import State, Versioned, pack_state, unpack_state
from ..bounds.certificate import Certificate, make_certificate
from ..certification.monitor import Monitor, current_fit
from ..estimators.base import BaseMetaEstimator, FitRecord, attributes_of_fit, plan_of
from ..estimators.few_shot import BaseFewShot
from ..fitting.building import built_in_module
from ..networks.body import Body
from ..networks.copying import picklable, unwrapped
from ..networks.probing import dtype_of
from ..networks.runtime import torch_settings
from ..tables.base import BaseGrouped, attributes_of_table_model
from ..tables.estimators import GroupedRegressor
from ..tasks.steps import TaskTransformer
from ..tasks.transforming import RowStep
from . import from_format_1, from_format_3
from .fits import mark_trainable, restore_fitted
from .from_format_2 import from_format_2, table_of_format_2, without_stages
from .from_format_3 import Document, tagged
from .stand_ins import MonitorState, StoredFit, as_arrays, part_from_stand_in, part_to_stand_in
from .tags import CODEC, FORMAT

_VERSION = "_skmeta_format"  # Earlier formats did not mark an object's state.
_ENCODED = ("_model", "_adapted", "_layout", "_claim", "_bound")


def _encode(value: Any) -> Any:
    with torch_settings():
        return CODEC.encode(value, part_to_stand_in)


def _decode(data: Any) -> Any:
    with torch_settings():
        return CODEC.decode(data, part_from_stand_in)


def _check_version(version: int) -> None:
    if version > FORMAT:
        raise ValueError(
            f"This pickle has format {version}, from a newer skmeta; this version reads up to "
            f"format {FORMAT}. Upgrade skmeta."
        )


def _pop_version(stored: State) -> bool:
    """Remove and check a state's format. Return False if it has none, as before format 4."""
    version = stored.pop(_VERSION, None)
    if version is not None:
        _check_version(version)
    return version is not None


# The record of a fit


def _reduce_record(record: FitRecord) -> tuple[Any, ...]:
    fitted = record.fitted
    module = None if record.recipe.module is None else fitted.module
    document = {
        "fit": _encode(StoredFit.of(fitted)),
        "body": _body_facts(fitted.predictor.model.network),
        "nets": {phase: _net_state(net) for phase, net in fitted.nets.items()},
    }
    return restore, (FORMAT, record.recipe, document, picklable(module, module))


copyreg.pickle(FitRecord, _reduce_record)


def restore(version: int, recipe: Any, document: Document, module: Any) -> FitRecord:
    """Build the record of a fit again. Pickles name this function, with these arguments."""
    _check_version(version)
    if version == 2:
        document = from_format_2(document)
    stored = _decode(document["fit"] if version >= 4 else from_format_3.stored_fit(document))

    module = unwrapped(module)
    blueprint, facts = stored.blueprint, document["body"]
    plan = blueprint.completing(plan_of(recipe))
    with torch_settings():
        if module is None:
            shape = blueprint.row_format.shape
            module = built_in_module(plan, shape, blueprint.seed, blueprint.memory)
        mark_trainable(module, stored)
        body = Body(module, blueprint.input_form, dtype_of(module))
        body.loop = facts["loop"]
        body.plain_kernels = facts["plain_kernels"]
        if not facts["has_stack"]:
            body.stack = None
        fitted = restore_fitted(stored, plan, module, body, facts["width"])

    for phase, state in document["nets"].items():
        net = fitted.nets[phase]
        with torch_settings():
            net.optimizer_.load_state_dict(state["optimizer"])
        net.callbacks_ = [(name, state["callbacks"].get(name, new)) for name, new in net.callbacks_]
    return FitRecord(recipe, fitted)


def _body_facts(network: Any) -> Document:
    """Return what trying the module on real rows found out."""
    body = network.body
    return {
        "width": network.width,
        "loop": body.loop,
        "plain_kernels": body.plain_kernels,
        "has_stack": body.stack is not None,
    }


def _net_state(net: Any) -> Document:
    """Return the state of a net's optimizer, and those of its callbacks that are not ours."""
    callbacks = {
        name: callback
        for name, callback in net.callbacks_
        if not type(callback).__module__.startswith("skmeta.")
    }
    return {"optimizer": net.optimizer_.state_dict(), "callbacks": callbacks}


def _record_of_format_1(old: Any, prior_net: Any = None, last_net: Any = None) -> FitRecord:
    """Convert a first-release ``_fitted`` once, since an estimator's adapted models share it."""
    if not hasattr(old, "record"):
        nets = {} if prior_net is None else {"prior": prior_net}
        if last_net is not prior_net:
            nets["posterior"] = last_net
        document, module = from_format_1.pickled_fit(old, nets)
        document["body"] = _body_facts(old.predictor.model.network)
        document["nets"] = {phase: _net_state(net) for phase, net in nets.items()}
        old.record = restore(2, old.recipe, document, module)
    return old.record


# Estimators and steps


@pack_state.register
def _pack(owner: Versioned, attributes: State) -> State:
    packed = {
        name: _encode(value) if name in _ENCODED else value for name, value in attributes.items()
    }
    return packed | {_VERSION: FORMAT}


def _unpack(stored: State) -> State:
    return {name: _decode(value) if name in _ENCODED else value for name, value in stored.items()}


@pack_state.register
def _pack_task_estimator(owner: BaseMetaEstimator, attributes: State) -> State:
    return _pack(owner, attributes) | {"module": picklable(owner.module, owner.module)}


@unpack_state.register
def _unpack_task_estimator(owner: BaseMetaEstimator, stored: State) -> State:
    stored["module"] = unwrapped(stored["module"])
    if _pop_version(stored):
        return _unpack(stored)
    stored = without_stages(stored)
    if "_fitted" not in stored:
        return stored
    record = _record_of_format_1(*(stored.pop(name) for name in ("_fitted", "prior_net_", "net_")))
    return attributes_of_fit(record) | stored | {"_record": record}


@unpack_state.register
def _unpack_grouped(owner: BaseGrouped, stored: State) -> State:
    if _pop_version(stored):
        return _unpack(stored)
    later_parameters: State = {"horizon": 1, "period": "auto", "exact_ids": False}
    if isinstance(owner, GroupedRegressor):
        later_parameters["target"] = "auto"
    stored = later_parameters | stored

    if "_state" in stored:
        table, estimator = stored.pop("_state"), stored.pop("estimator_")
        model = table_of_format_2(table, estimator, stored.get("classes_"), stored["support_size_"])
    elif "_model" in stored:
        model = _decode(from_format_3.table_model(stored["_model"], lambda estimator: estimator))
    else:
        return stored
    parameters = {name: value for name, value in stored.items() if not name.endswith("_")}
    return parameters | attributes_of_table_model(model) | {"_model": model}


@unpack_state.register
def _unpack_adapted(owner: BaseFewShot, stored: State) -> State:
    if _pop_version(stored):
        return _unpack(stored)
    deployment = stored.pop("_deployment", {})
    if "_fitted" in stored:
        stored["_record"] = _record_of_format_1(stored.pop("_fitted"))
        stored["_weights"] = as_arrays(stored["_weights"])
        stored["_evidence"] = from_format_1.evidence(stored["_evidence"])
    if "_record" not in stored:
        return stored

    old = {name: stored.pop(f"_{name}") for name in ("weights", "outputs", "evidence")}
    labelled = deployment.get("labelled")
    source = tagged(
        "meta-trained",
        record=stored.pop("_record"),
        device=stored.pop("_device"),
        steps=[RowStep.of(step) for step in stored.pop("_steps")],
    )
    adapted = tagged(
        "adapted model",
        source=source,
        adaptation=from_format_3.adaptation(old | {"deployment": deployment}, stored),
        labelled=tagged("labelled rows", rows=labelled[0], y=labelled[1]) if labelled else None,
    )
    return stored | {"_adapted": _decode(adapted)}


@unpack_state.register
def _unpack_step(owner: TaskTransformer, stored: State) -> State:
    if _pop_version(stored):
        return _unpack(stored)
    if "transformer_" in stored and stored.get("_layout") is None:  # Format 1 kept no layout.
        stored["_layout"] = RowStep.of(stored["transformer_"]).layout
    return stored


# Monitors and certificates


@pack_state.register
def _pack_monitor(owner: Monitor, attributes: State) -> State:
    state = MonitorState.of(owner)
    others = {name: attributes[name] for name in attributes.keys() - state.attributes(None).keys()}
    return others | {"model": owner.model, "_state": _encode(state), _VERSION: FORMAT}


@unpack_state.register
def _unpack_monitor(owner: Monitor, stored: State) -> State:
    model = stored["model"]
    if _pop_version(stored):
        state = _decode(stored.pop("_state"))
        return stored | state.attributes(model)
    # Format 2 held the record of the fit itself.
    fit = current_fit(model)
    if isinstance(fit, FitRecord) and stored.get("_record") is not None:
        stored["_fit"] = stored["_record"] is fit
    return _decode(from_format_3.monitor_state(stored)).attributes(model)


@pack_state.register
def _pack_certificate(owner: Certificate, attributes: State) -> State:
    """Keep only what the other attributes are made from."""
    parts = {"_claim": owner.claim, "_bound": owner.bound, "warnings": owner.warnings}
    return _pack(owner, parts)


@unpack_state.register
def _unpack_certificate(owner: Certificate, stored: State) -> State:
    if _pop_version(stored):
        claim, bound = stored["_claim"], stored["_bound"]
    else:
        claim, bound = from_format_3.certificate_parts(stored, float(owner))
    return vars(make_certificate(_decode(claim), _decode(bound), tuple(stored["warnings"])))
