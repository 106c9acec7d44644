"""The migration from format 1 to format 2, for files and for the first release's pickles.

Those pickles name its internal classes. They unpickle into bare attributes, whether a class is
still there or stands in for one that is gone, and only those attributes are read.
"""

from collections import OrderedDict
from typing import Any

from torch import nn

from .from_format_3 import Document
from .stand_ins import as_arrays

# For each estimator, parameters that it did not have, and the values that act as it did.
_LATER_PARAMETERS: dict[str, dict[str, Any]] = {"MetaAdaptClassifier": {"priors": "learned"}}
_EVIDENCE = (
    "kind losses groups about chance assumptions warnings divergence stopped per_row stability "
    "loss_scale published"
)
_SEEN = "fingerprints group_names row_hashes row_hash_limit pool_rows distinctive"


def from_format_1(old: Document) -> Document:
    """Migrate a file's whole document."""
    prior, last = (old["histories"].get(name, []) for name in ("prior_net_", "net_"))
    histories = {"prior": prior} | ({} if last == prior else {"posterior": last})
    adapted = old["adapted"]
    if adapted is not None:
        adapted = adapted | {"evidence": evidence(adapted["evidence"])}
    return _upgraded_fit(old, old["fit_params"], histories) | {
        "format": 2,
        "estimator": old["estimator"],
        "fit_params": _LATER_PARAMETERS.get(old["estimator"], {}) | old["fit_params"],
        "params": old["params"],
        "module": old["module"],
        "learner": None,
        "check": old["check"],
        "attributes": old["attributes"],
        "adapted": adapted,
    }


def evidence(old: Any) -> Document:
    """Migrate evidence, or the text of the refusal that stood in for it."""
    if isinstance(old, str):
        return {"refusal": old}
    return _fields(old, _EVIDENCE) | {"first_release": True}


def pickled_fit(old: Any, nets: dict[str, Any]) -> tuple[Document, nn.Module | None]:
    """Return the document and the user's module of a pickled fit, and update its recipe."""
    predictor = old.predictor
    network = predictor.model.network
    as_file = {
        "blueprint": old.blueprint,
        "trainable": network.body.names,
        "state": as_arrays(predictor.model.state_dict()),
        "drawn_weights": None if predictor.fixed is None else predictor.fixed.numpy(),
        "draw_seed": predictor.seed,
        "evidence": old.evidence,
        "seen": old.seen,
        "certified": [old.certified_support, old.certified_classes],
        "row_weights": old.row_weights and as_arrays(old.row_weights),
    }
    recipe = old.recipe
    for kind in type(recipe).__mro__:
        vars(recipe).update(_LATER_PARAMETERS.get(kind.__name__, {}))
    histories: Document = {"prior": []}
    histories |= {phase: net.history.to_list() for phase, net in nets.items()}
    module = None if recipe.module is None else _whole_module(network.body)
    return _upgraded_fit(as_file, vars(recipe), histories), module


def _whole_module(body: Any) -> nn.Module:
    """Join a module again, whose leading frozen layers a body holds apart from the rest."""
    if type(body.encoder) is nn.Identity:
        return body.module
    if type(body.module) is nn.Identity:
        return body.encoder
    return nn.Sequential(OrderedDict(body.encoder._modules | body.module._modules))


def _upgraded_fit(old: Document, params: Document, histories: Document) -> Document:
    blueprint = _fields(old["blueprint"], "row_format input_form classes seed smallest_task")
    head_init = params.get("head_init", "learned")  # Baselines that fix it do not store it.
    if head_init == "auto":
        head_init = "prototype" if blueprint["classes"] is None else "learned"
    return {
        "blueprint": {
            "row_format": _fields(blueprint["row_format"], "shape columns channels_last dtype"),
            "input_form": _fields(blueprint["input_form"], "integers layout"),
            "target": {"kind": "classes", "labels": blueprint["classes"]},
            "seed": blueprint["seed"],
            "head_init": head_init,
            "smallest_task": blueprint["smallest_task"],
            "typical_support": None,
        },
        "trainable": old["trainable"],
        "state": old["state"],
        "drawn_weights": old["drawn_weights"],
        "draw_seed": old["draw_seed"],
        "measured": {
            "evidence": evidence(old["evidence"]),
            "least_support": old["certified"][0],
            "most_classes": old["certified"][1],
            "row_weights": old["row_weights"],
            "by_support": [],
        },
        "seen": _fields(old["seen"], _SEEN),
        "choices": {
            "head_init": head_init,
            "max_epochs": {phase: len(epochs) for phase, epochs in histories.items()},
        },
        "histories": histories,
    }


def _fields(old: Any, names: str) -> Document:
    values = old if isinstance(old, dict) else vars(old)
    return {name: values[name] for name in names.split() if name in values}
