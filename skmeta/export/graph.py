"""The ONNX graph: one row's network in a loop over the rows, and then the decisions."""

import warnings
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from .one_row import OneRow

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
