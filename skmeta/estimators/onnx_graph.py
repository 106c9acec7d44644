"""Building an adapted model's ONNX graph: a loop over the rows, and then the decisions.

This module imports onnx, so it is itself imported only to export.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxscript import opset18 as op
from scipy.sparse import issparse
from torch import Tensor, nn

from ..evidence.evidence import required
from ..networks.likelihoods import Outputs
from ..tasks.targets import Classes
from .adapted import SUPPORT_WAS_NOT_KEPT, AdaptedModel

_OPSET = op.version
_IR_VERSION = 10


class RowPredictor(nn.Module):
    """A RowPredictor maps one row, laid out as those of `fit` were, to predictions and a score.

    It calls the learner's own `predict`, so a user's learner or module needs nothing more.
    """

    def __init__(self, model: AdaptedModel, dtype: np.dtype) -> None:
        super().__init__()
        fitted = model.source.fitted
        adaptation = model.whole_adaptation
        self.dtype = dtype  # Of the graph's input.
        self.target = fitted.blueprint.target
        self.row_format = fitted.blueprint.row_format
        self.network = fitted.predictor.model.network
        self.learner = fitted.predictor.model.learner
        weights = fitted.predictor.all_weights(adaptation.weights)
        self.weights = {name: value.detach().clone() for name, value in weights.items()}
        self.familiarity = required(adaptation.familiarity or SUPPORT_WAS_NOT_KEPT)
        self.heads = adaptation.heads
        offsets = self.row_format.offsets
        self.offsets = None if offsets is None else torch.tensor(offsets, dtype=torch.float64)
        if adaptation.outputs is not None:
            # (outputs, classes): moves each output's probability to the column of its class.
            is_class_of_output = adaptation.outputs[:, None] == adaptation.classes
            self.outputs_to_classes = torch.from_numpy(is_class_of_output).double()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one row of the graph's input."""
        shape = self.row_format.shape
        return (*shape[1:], shape[0]) if self.row_format.channels_last else shape

    def as_input(self, rows: Any) -> np.ndarray:
        """Return rows from the model's `read_rows` as the graph takes them."""
        values = rows.toarray() if issparse(rows) else rows
        if self.row_format.channels_last:
            values = values.transpose(0, 2, 3, 1)
        return np.ascontiguousarray(values, self.dtype)

    def forward(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row's probabilities, or its number and deviation; and its familiarity.

        All are NaN for a row that Python would refuse.
        """
        rows = row.unsqueeze(0)
        if self.row_format.channels_last:
            rows = rows.permute(0, 3, 1, 2)
        if self.offsets is not None:
            rows = rows - self.offsets
        network = self.network
        encoded = network.body.encode(rows)
        features = network.body.shared(self.weights, encoded)
        if self.heads is not None:
            values = self.heads.logits(features.double()).sigmoid()
        else:
            inputs = encoded if network.body_adapts or self.learner.reads_rows else features
            values = self._decoded(self.learner.predict(network, self.weights, inputs.unsqueeze(0)))
        score = self.familiarity.score(features.double(), values)
        numbers = rows.to(network.like.dtype)
        zero_or_nan = (numbers - numbers).sum().double()
        return values[0] + zero_or_nan, score[0] + zero_or_nan

    def _decoded(self, outputs: Outputs) -> Tensor:
        target, values = self.target, outputs.values[0].double()
        if isinstance(target, Classes):
            if target.weights is not None:
                values = values + torch.from_numpy(np.log(target.weights))
            return values.softmax(1) @ self.outputs_to_classes
        centre, scale = torch.tensor([target.centre, target.scale], dtype=torch.float64)
        deviations = torch.ones_like(values)
        if outputs.variance is not None:
            deviations = scale * outputs.variance[0].double().sqrt()
        return torch.cat([centre + scale * values, deviations], dim=1)


def onnx_model(
    predictor: RowPredictor,
    example_row: np.ndarray,
    classes: np.ndarray | None,
    thresholds: tuple[np.ndarray | float, float] | None,
) -> onnx.ModelProto:
    """Build the model that runs ``predictor`` on each row of ``X``, and decides from the results.

    ``thresholds`` are the least probability of each class in a set, or an interval's half width in
    deviations; and the least familiar score. Without them, the model lacks those outputs.
    """
    graph = _GraphBuilder()
    values = "numbers" if classes is None else "probabilities"
    _add_loop(graph, predictor, example_row, [values, "score"])
    if classes is None:
        _add_numbers(graph, None if thresholds is None else thresholds[0])
    else:
        _add_labels(graph, classes, is_multilabel=predictor.heads is not None)
    graph.add_output("score", TensorProto.DOUBLE, ["rows"])

    if thresholds is not None:
        if classes is not None:
            graph.add_constant("least_probability", thresholds[0])
            graph.add_node("GreaterOrEqual", ["probabilities", "least_probability"], ["set"])
            graph.add_output("set", TensorProto.BOOL, ["rows", len(classes)])
        graph.add_constant("least_score", thresholds[1])
        graph.add_node("GreaterOrEqual", ["score", "least_score"], ["is_known"])
        graph.add_output("is_known", TensorProto.BOOL, ["rows"])

    input_type = helper.np_dtype_to_tensor_dtype(predictor.dtype)
    return graph.model(helper.make_tensor_value_info("X", input_type, ["rows", *predictor.shape]))


def _add_loop(
    graph: "_GraphBuilder", predictor: RowPredictor, example_row: np.ndarray, outputs: list[str]
) -> None:
    """Run the predictor on each row. A loop needs one, so an empty batch borrows a blank row."""
    graph.add_constant("blank_row", np.zeros_like(example_row)[None])
    graph.add_constant("zero", [0])
    graph.add_constant("one", [1])
    graph.add_node("Shape", ["X"], ["n_rows"], end=1)
    graph.add_node("Min", ["n_rows", "one"], ["has_rows"])
    graph.add_node("Slice", ["blank_row", "has_rows", "one"], ["padding"])
    graph.add_node("Concat", ["X", "padding"], ["padded"], axis=0)
    body = _export_for_one_row(predictor, example_row)
    padded = [f"padded_{name}" for name in outputs]
    graph.add_node("Scan", ["padded"], padded, body=body, num_scan_inputs=1)
    for source, name in zip(padded, outputs, strict=True):
        graph.add_node("Slice", [source, "zero", "n_rows"], [name])


def _add_labels(graph: "_GraphBuilder", classes: np.ndarray, is_multilabel: bool) -> None:
    """Add the outputs ``label`` and ``probabilities``. A refused row gets `_no_label`."""
    per_class: list[Any] = ["rows", len(classes)]
    if is_multilabel:  # A row gets every label that is more likely than not.
        labels, shape = np.array([0, 1]), per_class
        graph.add_constant("half", 0.5)
        graph.add_node("Greater", ["probabilities", "half"], ["is_given"])
        graph.add_node("Cast", ["is_given"], ["best"], to=TensorProto.INT64)
    else:
        labels, shape = classes, ["rows"]
        graph.add_node("ArgMax", ["probabilities"], ["best"], axis=1, keepdims=0)
    labels = np.append(labels, np.array(_no_label(labels)).astype(labels.dtype))
    labels = labels.astype(object) if labels.dtype.kind == "U" else labels
    label_type = graph.add_constant("classes", labels).data_type
    graph.add_constant("last", len(labels) - 1)
    judged = "probabilities" if is_multilabel else "score"
    graph.add_node("Equal", [judged, judged], ["is_number"])
    graph.add_node("Where", ["is_number", "best", "last"], ["place"])
    graph.add_node("Gather", ["classes", "place"], ["label"])
    graph.add_output("label", label_type, shape)
    graph.add_output("probabilities", TensorProto.DOUBLE, per_class)


def _no_label(labels: np.ndarray) -> Any:
    """Return a value of the labels' type that is none of them. Two flags leave none."""
    if labels.dtype.kind in "iu":
        return min(-1, int(labels.min()) - 1)
    return {"f": np.nan, "b": False}.get(labels.dtype.kind, "")


def _add_numbers(graph: "_GraphBuilder", half_width: np.ndarray | float | None) -> None:
    """Add the output ``prediction`` and, with a half width, ``interval``."""
    graph.add_constant("first", 0)
    graph.add_node("Gather", ["numbers", "first"], ["prediction"], axis=1)
    graph.add_output("prediction", TensorProto.DOUBLE, ["rows"])
    if half_width is not None:
        graph.add_constant("steps", [-half_width, half_width])
        graph.add_node("Gather", ["numbers", "zero"], ["centre"], axis=1)
        graph.add_node("Gather", ["numbers", "one"], ["deviation"], axis=1)
        graph.add_node("Mul", ["deviation", "steps"], ["reach"])
        graph.add_node("Add", ["centre", "reach"], ["interval"])
        graph.add_output("interval", TensorProto.DOUBLE, ["rows", 2])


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
        graph = helper.make_graph(self.nodes, "skmeta model", [X], self.outputs, self.constants)
        versions = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=versions, ir_version=_IR_VERSION)


def _export_for_one_row(predictor: RowPredictor, example_row: np.ndarray) -> onnx.GraphProto:
    """Export the predictor as the body of the loop over rows.

    It takes one row, since a module may use ``len(rows)``, which an export takes for a constant.
    """
    with _quiet_exporter(), torch.no_grad():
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


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide what the exporter says of its own workings, such as packages that it does not need."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as levels:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            levels.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _silu(self: Any) -> Any:
    """Write SiLU as x / (1 + exp(-x)).

    Up to 1.30, onnxruntime fuses x * sigmoid(x) into an operator that it lacks for float64. The
    input is named as in ``aten::silu``, or the exporter of torch 2.10 would pass this over.
    """
    one: Any = op.Constant(value_float=1.0)
    return op.Div(self, op.Add(op.CastLike(one, self), op.Exp(op.Neg(self))))
