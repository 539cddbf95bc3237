"""An exported program as ONNX, between nodes that look up text and name the predicted class."""

import json
import logging
import re
import warnings
from collections.abc import Sequence
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript  # noqa: F401  (torch needs it, but would report that only after tracing)
import torch
from onnx import TensorProto, helper, numpy_helper

from torch_lifelong.data.encode.roles import parts_of
from torch_lifelong.errors import InputError
from torch_lifelong.utils.files import replacing

OPSET, ML_OPSET = 21, 4
# No column's name starts with INNER, and no part of a task's name holds SEPARATOR.
INNER, SEPARATOR = "torch_lifelong/", "\x1f"
MAX_BYTES = 2**31 - 2**24  # A protocol buffer holds 2 GiB, less some room for the graph.


class _Nodes(list[onnx.NodeProto]):
    """A list of nodes that gives each output a unique name."""

    def __init__(self) -> None:
        self.numbers = count()

    def add(self, operator: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{INNER}step {next(self.numbers)}"
        self.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def look_up(self, text: str, codes: dict[str, int], default: int, name: str) -> None:
        table = {"keys_strings": list(codes), "values_int64s": list(codes.values())}
        self.add(
            "LabelEncoder", text, name=name, domain="ai.onnx.ml", default_int64=default, **table
        )


def write_onnx(
    program: torch.export.ExportedProgram,
    description: dict[str, Any],
    task_columns: Sequence[str],
    path: Path,
) -> None:
    """Write a model with an input ``(rows,)`` for each column, and the outputs of ``predict``."""
    if (size := sum(tensor.nbytes for tensor in program.constants.values())) > MAX_BYTES:
        raise InputError(
            f"These tasks take {size / 1e9:.1f} GB, and an ONNX file holds at most 2 GB. Export "
            "to .pt2, or train with learner=hierarchical."
        )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        converted = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
    assert converted is not None
    model = onnx.compose.add_prefix(converted.model_proto, INNER)
    graph, nodes, columns = model.graph, _Nodes(), description["columns"]
    task, *column_inputs = (value.name for value in graph.input)
    inputs = dict.fromkeys(task_columns, TensorProto.STRING)
    for column, name in zip(columns, column_inputs, strict=True):
        inputs[column["name"]] = TensorProto.STRING if "codes" in column else TensorProto.DOUBLE
        if "codes" in column:
            nodes.look_up(column["name"], column["codes"], -1, name)
        else:
            nodes.add("Identity", column["name"], name=name)
    if task_columns:
        joined = task_columns[0]
        for name in task_columns[1:]:
            joined = nodes.add("StringConcat", joined, nodes.constant(SEPARATOR))
            joined = nodes.add("StringConcat", joined, name)
        positions = _task_positions(description["tasks"], len(task_columns))
        nodes.look_up(joined, positions, len(description["tasks"]), task)
    elif columns:
        zero = numpy_helper.from_array(np.zeros(1, np.int64))
        n_rows = nodes.add("Shape", columns[0]["name"], end=1)
        nodes.add("ConstantOfShape", n_rows, name=task, value=zero)
    else:
        raise InputError("The model has no inputs, so there is nothing to export.")
    nodes += graph.node
    outputs = _outputs(nodes, graph.output[0].name, description, set(inputs))
    for node in nodes:  # Their metadata holds the paths of local source files.
        node.ClearField("metadata_props")
    widths = {column["name"]: [column["width"]] for column in columns if "width" in column}
    typed = [
        helper.make_tensor_value_info(name, kind, ["rows", *widths.get(name, ())])
        for name, kind in inputs.items()
    ]
    graph.CopyFrom(helper.make_graph(nodes, "torch_lifelong", typed, outputs, graph.initializer))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", ML_OPSET))
    helper.set_model_props(model, {"description": json.dumps(description)})
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _task_positions(names: Sequence[str], n_columns: int) -> dict[str, int]:
    """Map the joined cells that name a task to its position. Whole numbers may end in ``.0``."""
    exact: dict[str, int] = {}
    respelt: dict[str, int] = {}
    for position, name in enumerate(names):
        parts = parts_of(name) if n_columns > 1 else [name]
        exact[SEPARATOR.join(parts)] = position
        spellings = ([p, f"{p}.0"] if re.fullmatch(r"-?\d+", p) else [p] for p in parts)
        respelt |= dict.fromkeys(map(SEPARATOR.join, product(*spellings)), position)
    return respelt | exact


def _outputs(
    nodes: _Nodes, values: str, description: dict[str, Any], taken: set[str]
) -> list[onnx.ValueInfoProto]:
    """Add the outputs of ``predict``. One whose name an input has taken gets an underscore."""
    classes, double = np.array(description["classes"]), TensorProto.DOUBLE
    results: dict[str, tuple[str, int, list[Any]]] = {"prediction": (values, double, ["rows"])}
    if len(classes):
        if description["kind"] == "binary":
            is_positive = nodes.add("Greater", values, nodes.constant(0.5))
            best, probability = nodes.add("Cast", is_positive, to=TensorProto.INT64), values
        else:
            best = nodes.add("ArgMax", values, axis=1, keepdims=0)
            probability = nodes.add("ReduceMax", values, nodes.constant([1]), keepdims=0)
        labels = nodes.add("Gather", nodes.constant(classes), best)
        results["prediction"] = labels, numpy_helper.from_array(classes).data_type, ["rows"]
        results["probability"] = probability, double, ["rows"]
    if "levels" in description:
        levels, column = (
            np.array(description["levels"]),
            nodes.add("Unsqueeze", values, nodes.constant([1])),
        )
        distances = nodes.add(
            "Abs", nodes.add("Sub", column, nodes.constant(description["positions"]))
        )
        nearest = nodes.add("ArgMin", distances, axis=1, keepdims=0)
        labels = nodes.add("Gather", nodes.constant(levels), nearest)
        results["prediction"] = labels, numpy_helper.from_array(levels).data_type, ["rows"]
        results["position"] = values, double, ["rows"]
    if description["kind"] == "multiclass":
        results["probabilities"] = values, double, ["rows", len(classes)]
    outputs = []
    for name, (inner, dtype, shape) in results.items():
        output = nodes.add("Identity", inner, name=f"{name}_" if name in taken else name)
        outputs.append(helper.make_tensor_value_info(output, dtype, shape))
    return outputs
