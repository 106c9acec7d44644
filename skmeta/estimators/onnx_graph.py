"""Building a classifier's ONNX graph: a loop over the rows, and then the decisions.

This module imports onnx, so it is itself imported only to export.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxscript import opset18 as op
from scipy.sparse import issparse
from torch import Tensor, nn

from ..evidence.evidence import required
from ..tasks.targets import Classes
from .adapted import AdaptedModel

_OPSET = op.version
_IR_VERSION = 10


class RowPredictor(nn.Module):
    """A RowPredictor maps one row, laid out as those of `fit` were, to probabilities and a score.

    It calls the learner's own `predict`, so a user's learner or module needs nothing more.
    """

    def __init__(self, model: AdaptedModel) -> None:
        super().__init__()
        fitted = model.source.fitted
        adaptation = model.whole_adaptation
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
        # (outputs, classes): moves each output's probability to the column of its class.
        is_class_of_output = adaptation.outputs[:, None] == adaptation.classes
        self.outputs_to_classes = torch.from_numpy(is_class_of_output).double()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of the graph's input."""
        shape = self.row_format.shape
        return (*shape[1:], shape[0]) if self.row_format.channels_last else shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the graph's input."""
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
        """Return the row's probabilities, of shape (classes,), and its familiarity."""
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
        return (logits.softmax(1) @ self.outputs_to_classes)[0], score


def onnx_model(
    predictor: RowPredictor,
    example_row: np.ndarray,
    classes: np.ndarray,
    thresholds: tuple[np.ndarray, float] | None,
) -> onnx.ModelProto:
    """Build the model that runs ``predictor`` on each row of ``X``, and decides from the results.

    ``thresholds`` are the least probability of each class in a set, and the least familiar score.
    Without them, the model lacks the outputs ``set`` and ``is_known``.
    """
    per_row = ["rows"]
    per_class = ["rows", len(classes)]
    graph = _GraphBuilder()
    body = _export_for_one_row(predictor, example_row)
    graph.add_node("Scan", ["X"], ["probabilities", "score"], body=body, num_scan_inputs=1)

    if predictor.heads is None:
        labels = classes.astype(object) if classes.dtype.kind == "U" else classes
        label_type = graph.add_constant("classes", labels).data_type
        graph.add_node("ArgMax", ["probabilities"], ["best"], axis=1, keepdims=0)
        graph.add_node("Gather", ["classes", "best"], ["label"])
        graph.add_output("label", label_type, per_row)
    else:  # A row gets every label that is more likely than not.
        graph.add_constant("half", 0.5)
        graph.add_node("Greater", ["probabilities", "half"], ["is_given"])
        graph.add_node("Cast", ["is_given"], ["label"], to=TensorProto.INT64)
        graph.add_output("label", TensorProto.INT64, per_class)
    graph.add_output("probabilities", TensorProto.DOUBLE, per_class)
    graph.add_output("score", TensorProto.DOUBLE, per_row)

    if thresholds is not None:
        least_probabilities, least_score = thresholds
        graph.add_constant("least_probability", least_probabilities)
        graph.add_node("GreaterOrEqual", ["probabilities", "least_probability"], ["set"])
        graph.add_output("set", TensorProto.BOOL, per_class)
        graph.add_constant("least_score", least_score)
        graph.add_node("GreaterOrEqual", ["score", "least_score"], ["is_known"])
        graph.add_output("is_known", TensorProto.BOOL, per_row)

    input_type = helper.np_dtype_to_tensor_dtype(predictor.dtype)
    return graph.model(helper.make_tensor_value_info("X", input_type, ["rows", *predictor.shape]))


class _GraphBuilder:
    """Collects the nodes, constants and outputs of a graph, in the order they are added."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def add_node(self, kind: str, inputs: list[str], outputs: list[str], **attributes: Any) -> None:
        self.nodes.append(helper.make_node(kind, inputs, outputs, **attributes))

    def add_constant(self, name: str, value: Any) -> TensorProto:
        self.constants.append(numpy_helper.from_array(np.array(value), name))
        return self.constants[-1]

    def add_output(self, name: str, element_type: int, shape: Sequence[Any]) -> None:
        self.outputs.append(helper.make_tensor_value_info(name, element_type, shape))

    def model(self, X: onnx.ValueInfoProto) -> onnx.ModelProto:
        graph = helper.make_graph(
            self.nodes, "skmeta classifier", [X], self.outputs, self.constants
        )
        versions = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=versions, ir_version=_IR_VERSION)


def _export_for_one_row(predictor: RowPredictor, example_row: np.ndarray) -> onnx.GraphProto:
    """Export the predictor as the body of the loop over rows.

    It takes one row, since a module may use ``len(rows)``, which an export takes for a constant.
    """
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            predictor.eval(),
            (torch.from_numpy(example_row),),
            dynamo=True,
            opset_version=_OPSET,
            custom_translation_table={torch.ops.aten.silu.default: _silu},
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto.graph
    for node in graph.node:  # They hold stack traces, with the paths of the exporting machine.
        del node.metadata_props[:]
    return onnx.compose.add_prefix_graph(graph, "row/")


def _silu(self: Any) -> Any:
    """Write SiLU as x / (1 + exp(-x)).

    Up to 1.30, onnxruntime fuses x * sigmoid(x) into an operator that it lacks for float64. The
    input is named as in ``aten::silu``, or the exporter of torch 2.10 would pass this over.
    """
    one: Any = op.Constant(value_float=1.0)
    return op.Div(self, op.Add(op.CastLike(one, self), op.Exp(op.Neg(self))))
