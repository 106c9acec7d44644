"""The ONNX graph: one row's network in a loop, and then the decisions. This module needs onnx."""

import warnings
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from scipy.sparse import issparse
from torch import Tensor, nn

from ..evidence.evidence import required
from ..tasks.targets import Classes
from .adapted import AdaptedModel


class OneRow(nn.Module):
    """From a row, laid out as those of `fit` were, to its probabilities and its score.

    It calls the learner's own `predict`, so a user's learner or module needs nothing more.
    """

    def __init__(self, model: AdaptedModel) -> None:
        super().__init__()
        fitted, adaptation = model.source.fitted, model.whole_adaptation
        target = fitted.blueprint.target
        assert isinstance(target, Classes) and adaptation.outputs is not None
        self.row_format = fitted.blueprint.row_format
        self.network = fitted.predictor.model.network
        self.learner = fitted.predictor.model.learner
        weights = fitted.predictor.all_weights(adaptation.weights)
        self.weights = {name: value.detach().clone() for name, value in weights.items()}
        familiarity = required(adaptation.familiarity)
        assert familiarity is not None
        self.familiarity = familiarity
        self.heads = adaptation.heads
        offsets = self.row_format.offsets
        self.offsets = None if offsets is None else torch.tensor(offsets, dtype=torch.float64)
        self.class_weights = None if target.weights is None else torch.tensor(target.weights)
        self.spread = torch.from_numpy(adaptation.outputs[:, None] == adaptation.classes).double()

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.row_format.shape
        return (*shape[1:], shape[0]) if self.row_format.channels_last else shape

    @property
    def dtype(self) -> np.dtype:
        if self.network.body.form.integers:
            return np.dtype(np.int64)
        return np.dtype(self.row_format.dtype if self.offsets is None else np.float64)

    def as_input(self, rows: Any) -> np.ndarray:
        """Return rows from the model's `read_rows` as the graph takes them."""
        values = rows.toarray() if issparse(rows) else rows
        if self.row_format.channels_last:
            values = values.transpose(0, 2, 3, 1)
        return np.ascontiguousarray(values, self.dtype)

    def forward(self, row: Tensor) -> tuple[Tensor, Tensor]:
        rows = row.unsqueeze(0)
        if self.row_format.channels_last:
            rows = rows.permute(0, 3, 1, 2)
        if self.offsets is not None:
            rows = rows - self.offsets
        network = self.network
        encoded = network.body.encode(rows)
        features = network.body.shared(self.weights, encoded)
        score = self.familiarity.of_features(features.double())[0]
        if self.heads is not None:
            return self.heads.logits(features.double()).sigmoid()[0], score
        inputs = encoded if network.body_adapts or self.learner.reads_rows else features
        logits = self.learner.predict(network, self.weights, inputs.unsqueeze(0)).values[0].double()
        if self.class_weights is not None:
            logits = logits + self.class_weights.log()
        return (logits.softmax(1) @ self.spread)[0], score


_OPSET = 18
_IR_VERSION = 10


def onnx_model(
    one_row: OneRow,
    example: np.ndarray,
    classes: np.ndarray,
    thresholds: tuple[np.ndarray, float] | None,
) -> onnx.ModelProto:
    """``thresholds`` are the least probability of each class in a set, and the least score."""
    body = _exported(one_row, example)
    nodes = [
        helper.make_node("Scan", ["X"], ["probabilities", "score"], body=body, num_scan_inputs=1)
    ]
    table = ["rows", len(classes)]
    outputs: dict[str, Any] = {
        "probabilities": (TensorProto.DOUBLE, table),
        "score": (TensorProto.DOUBLE, ["rows"]),
    }
    constants: dict[str, Any] = {}
    label: Any
    if one_row.heads is None:
        constants["classes"] = classes.astype(object) if classes.dtype.kind == "U" else classes
        nodes.append(helper.make_node("ArgMax", ["probabilities"], ["best"], axis=1, keepdims=0))
        nodes.append(helper.make_node("Gather", ["classes", "best"], ["label"]))
        label = numpy_helper.from_array(constants["classes"]).data_type, ["rows"]
    else:
        constants["half"] = np.array(0.5)
        nodes.append(helper.make_node("Greater", ["probabilities", "half"], ["is_given"]))
        nodes.append(helper.make_node("Cast", ["is_given"], ["label"], to=TensorProto.INT64))
        label = TensorProto.INT64, table
    outputs = {"label": label} | outputs
    if thresholds is not None:
        constants["least_probability"], constants["least_score"] = map(np.array, thresholds)
        nodes.append(
            helper.make_node("GreaterOrEqual", ["probabilities", "least_probability"], ["set"])
        )
        nodes.append(helper.make_node("GreaterOrEqual", ["score", "least_score"], ["is_known"]))
        outputs |= {"set": (TensorProto.BOOL, table), "is_known": (TensorProto.BOOL, ["rows"])}
    kind = helper.np_dtype_to_tensor_dtype(one_row.dtype)
    graph = helper.make_graph(
        nodes,
        "skmeta classifier",
        [helper.make_tensor_value_info("X", kind, ["rows", *one_row.shape])],
        [helper.make_tensor_value_info(name, *form) for name, form in outputs.items()],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    versions = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=versions, ir_version=_IR_VERSION)


def _exported(one_row: OneRow, example: np.ndarray) -> onnx.GraphProto:
    """For one row, since a module may use ``len(rows)``, which an export takes for a constant."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            one_row.eval(),
            (torch.from_numpy(example),),
            dynamo=True,
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto.graph
    for node in graph.node:  # They hold stack traces, with the paths of this machine.
        del node.metadata_props[:]
    return onnx.compose.add_prefix_graph(graph, "row/")
