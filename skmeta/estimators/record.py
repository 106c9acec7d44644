"""What an estimator keeps of a fit, and how that is pickled.

A pickle holds a versioned document, not our objects, so those are free to change.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

from ..fitting.building import built_in_module
from ..fitting.document import (
    FORMAT,
    Document,
    document_of,
    mark_trainable,
    read_blueprint,
    read_fitted,
)
from ..fitting.fitted import Fitted
from ..networks.body import Body
from ..networks.copying import picklable, unwrapped
from ..networks.probing import dtype_of
from ..networks.runtime import autograd_enabled
from .release_2 import from_format_2


@dataclass(frozen=True, eq=False)
class FitRecord:
    recipe: Any  # An unfitted copy of the estimator, with the parameters as they were at fit.
    fitted: Fitted

    def __reduce__(self) -> tuple[Any, ...]:
        fitted = self.fitted
        module = None if self.recipe.module is None else fitted.module
        extras = {
            "body": body_facts(fitted.predictor.model.network),
            "nets": {phase: net_state(net) for phase, net in fitted.nets.items()},
        }
        return restore, (
            FORMAT,
            self.recipe,
            document_of(fitted) | extras,
            picklable(module, module),
        )

    def __getstate__(self) -> NoReturn:
        """Pickles never get here. skops does, and would walk through the whole network."""
        raise TypeError("skops cannot write a fitted model. Use skmeta.save, which is as safe.")


def restore(version: int, recipe: Any, document: Document, module: Any) -> FitRecord:
    """Pickles name this function, so it stays here, with these arguments."""
    if version > FORMAT:
        raise ValueError(
            f"This pickle has format {version}, from a newer skmeta; this version reads up to "
            f"format {FORMAT}. Upgrade skmeta."
        )
    if version == 2:
        document = from_format_2(document)
    module = unwrapped(module)
    plan = recipe._plan()
    blueprint = read_blueprint(document)
    facts = document["body"]
    with autograd_enabled():
        if module is None:
            module = built_in_module(plan, blueprint.row_format.shape, blueprint.seed)
        mark_trainable(module, document)
        body = Body(module, blueprint.input_form, dtype_of(module))
        body.loop = facts["loop"]
        body.plain_kernels = facts["plain_kernels"]
        if not facts["has_stack"]:
            body.stack = None
        fitted = read_fitted(document, plan, module, body, facts["width"])
    for phase, state in document["nets"].items():
        net = fitted.nets[phase]
        net.optimizer_.load_state_dict(state["optimizer"])
        net.callbacks_ = [(name, state["callbacks"].get(name, c)) for name, c in net.callbacks_]
    return FitRecord(recipe, fitted)


def body_facts(network: Any) -> Document:
    """What trying the module on real rows found out."""
    body = network.body
    return {
        "width": network.width,
        "loop": body.loop,
        "plain_kernels": body.plain_kernels,
        "has_stack": body.stack is not None,
    }


def net_state(net: Any) -> Document:
    return {
        "optimizer": net.optimizer_.state_dict(),
        "callbacks": {
            name: callback
            for name, callback in net.callbacks_
            if not type(callback).__module__.startswith("skmeta.")
        },
    }
