"""A `Fitted` as plain data, which files and pickles both hold, and the way back."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch
from skorch.history import History
from torch import nn

from ..adaptation.model import MetaModel
from ..adaptation.predictor import Predictor
from ..bounds.calibrated_evidence import CalibratedEvidence
from ..bounds.evidence import Evidence, Refusal
from ..data.row_format import RowFormat
from ..evidence.kept import kept_document, read_kept
from ..independence.seen import SeenData
from ..networks.body import PREFIX, Body, InputForm
from ..tasks.targets import TARGETS, Amounts, Classes, Numbers
from ..training.net import MetaNet
from .building import Blueprint, assemble
from .fitted import Fitted
from .phases import trainer_of
from .plan import Plan
from .scheme import Measured

Document = dict[str, Any]
FORMAT = 3
# The names under which fields are stored. A new one needs a default that reads older models as
# they were; any other change needs a new format, and a migration like `estimators/release_2.py`.
SCHEMAS: dict[type, str] = {
    Blueprint: "row_format input_form target seed head_init smallest_task typical_support layers",
    RowFormat: "shape columns channels_last dtype other_names times offsets split_by_group derived "
    "zoned",
    InputForm: "integers layout",
    Classes: "labels weights",
    Numbers: "centre scale floor",
    Amounts: "centre scale floor event_size",
    SeenData: "fingerprints group_names row_hashes row_hash_limit pool_rows distinctive "
    "class_names class_means",
    Measured: "evidence error_cap least_support most_classes row_weights by_support "
    "typical_support for_one_task kept",
}


class WrongModelError(ValueError):
    """The stored weights are fine, but the code that was given for them is another."""


def document_of(fitted: Fitted) -> Document:
    predictor = fitted.predictor
    return {
        "blueprint": _blueprint_document(fitted.blueprint),
        "trainable": predictor.model.network.body.names,
        "state": as_arrays(predictor.model.state_dict()),
        "drawn_weights": None if predictor.fixed is None else predictor.fixed.numpy(),
        "draw_seed": predictor.seed,
        "stage_shares": list(predictor.shares),
        "measured": _measured_document(fitted.measured),
        "seen": _stored(fitted.seen),
        "choices": fitted.choices,
        "histories": {phase: net.history.to_list() for phase, net in fitted.nets.items()},
    }


def read_blueprint(document: Document) -> Blueprint:
    stored = document["blueprint"]
    target = dict(stored["target"])
    parts = {
        "row_format": RowFormat(**stored["row_format"]),
        "input_form": InputForm(**stored["input_form"]),
        "target": TARGETS[target.pop("kind")](**target),
    }
    return Blueprint(**stored | parts)


def mark_trainable(module: nn.Module, document: Document) -> None:
    for name, parameter in module.named_parameters():
        parameter.requires_grad = PREFIX + name in document["trainable"]


def read_fitted(
    document: Document, plan: Plan, module: nn.Module, body: Body, width: int
) -> Fitted:
    """``body`` runs ``module``, whose weights are replaced by the document's."""
    blueprint = read_blueprint(document)
    model = assemble(plan, blueprint, body, width)
    try:
        model.load_state_dict(as_tensors(document["state"]))
    except RuntimeError as error:
        raise WrongModelError(
            f"The module or learner is not the one that the model was fitted with. {error}"
        ) from None
    drawn = document["drawn_weights"]
    weights = None if drawn is None else torch.tensor(drawn)
    shares = tuple(document["stage_shares"])
    if weights is not None and weights.shape[:-1] != ((len(shares),) if shares else ()):
        raise ValueError("the stages do not match their weights")
    return Fitted(
        plan,
        blueprint,
        module,
        Predictor(model, weights, document["draw_seed"], shares),
        _read_measured(document["measured"]),
        SeenData(**document["seen"]),
        {phase: _net(plan, model, phase, past) for phase, past in document["histories"].items()},
        document["choices"],
    )


def evidence_document(evidence: Evidence | CalibratedEvidence | Refusal) -> Document:
    return {"refusal": evidence.reason} if isinstance(evidence, Refusal) else asdict(evidence)


def read_evidence(stored: Document) -> Any:
    if "refusal" in stored:
        return Refusal(stored["refusal"])
    if "difficulties" in stored:
        return CalibratedEvidence(**stored)
    evidence = Evidence(**stored)
    if not 0 <= evidence.groups.max() < len(evidence.groups) == evidence.losses.shape[1]:
        raise ValueError("the certificate's groups do not match its losses")
    return evidence


def as_arrays(tensors: dict[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _stored(part: Any) -> Document:
    names = [field.name for field in fields(part)]
    if unlisted := set(names) - set(SCHEMAS[type(part)].split()):
        raise TypeError(f"{type(part).__name__} has {sorted(unlisted)}. List them in SCHEMAS.")
    return {name: getattr(part, name) for name in names}


def _blueprint_document(blueprint: Blueprint) -> Document:
    kind = next(name for name, known in TARGETS.items() if type(blueprint.target) is known)
    return _stored(blueprint) | {
        "row_format": _stored(blueprint.row_format),
        "input_form": _stored(blueprint.input_form),
        "target": {"kind": kind} | _stored(blueprint.target),
    }


def _measured_document(measured: Measured) -> Document:
    return _stored(measured) | {
        "evidence": evidence_document(measured.evidence),
        "kept": kept_document(measured.kept),
        "for_one_task": measured.for_one_task and evidence_document(measured.for_one_task),
        "row_weights": measured.row_weights and as_arrays(measured.row_weights),
        "by_support": [[size, _measured_document(m)] for size, m in measured.by_support.items()],
    }


def _read_measured(stored: Document) -> Measured:
    parts: Document = {
        "evidence": read_evidence(stored["evidence"]),
        "for_one_task": stored["for_one_task"] and read_evidence(stored["for_one_task"]),
        "kept": read_kept(stored["kept"]),
        "row_weights": stored["row_weights"] and as_tensors(stored["row_weights"]),
        "by_support": {size: _read_measured(part) for size, part in stored["by_support"]},
    }
    return Measured(**stored | parts)


def _net(plan: Plan, model: MetaModel, phase: str, epochs: list[Any]) -> MetaNet:
    trainer = trainer_of(model)
    objective = trainer.prior_objective(plan.task_loss, model)
    if phase == "posterior":
        objective = plan.posterior.objective(plan.task_loss, 1, 0.0)
    net = trainer.make_net(plan.training, model, objective, len(epochs))
    net.history = History([{"batches": []} | epoch for epoch in epochs])
    return net
