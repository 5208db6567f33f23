"""A run as one ONNX model. PyTorch exports the ensemble; the nodes before and after it mirror `data/features.py`."""

import logging
import math
import warnings
from typing import Any

import numpy as np
import onnx
import pandas as pd
import torch
from onnx import TensorProto, compose, helper, numpy_helper

from pontryagin.data.categories import MISSING_CODE, UNSEEN_CODE
from pontryagin.data.cells import MISSING, folded
from pontryagin.data.features import Feature
from pontryagin.data.table import Spelling, Table
from pontryagin.data.table_files import distinct_names
from pontryagin.data.targets import Target
from pontryagin.tabular.saved_run import SavedRun

_OPSET, _ML_OPSET, _ML = 18, 2, "ai.onnx.ml"
_COLUMNS = np.array([1], np.int64)
_PREFIX = "pontryagin/"  # Keeps inner names apart from the user's columns
_USUAL_SPELLINGS = ("true", "false", "yes", "no", "1", "0", "NaN", *MISSING)


class _Graph:
    """Values are names. Any other argument to an operator becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def _value(self, argument: Any) -> str:
        if isinstance(argument, str):
            return argument
        name = f"{_PREFIX}constant {len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(argument), name))
        return name

    def __call__(self, operator: str, *arguments: Any, named: str = "", **attributes: Any) -> str:
        named = named or f"{_PREFIX}value {len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, list(map(self._value, arguments)), [named], **attributes))
        return named

    def input(self, name: str, kind: int, *shape: int) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
        return name

    def output(self, name: str, value: str, kind: int, *shape: int) -> None:
        self.outputs.append(helper.make_tensor_value_info(self("Identity", value, named=name), kind, ["rows", *shape]))


def _category(graph: _Graph, feature: Feature, spelling: Spelling) -> list[str]:
    """ONNX cannot fold text, so the table holds each category's usual spellings, coded as `predict` would."""
    texts = [*feature.categories, *_USUAL_SPELLINGS, *spelling.missing]
    texts += [folded(text) for text in texts]
    texts += [text.lstrip("0") or "0" for text in texts if text.isdecimal()]
    texts += [f"{text}.0" for text in texts if text.removeprefix("-").isdecimal()]  # As beside a gap in a data frame
    keys = sorted({form for text in texts for form in (text, text.lower(), text.upper(), text.title())})
    read = feature.codes(Table(pd.DataFrame({"cell": keys}), spelling), "cell")
    codes = dict(zip(keys, read.tolist(), strict=True)) | {text: code for code, text in enumerate(feature.categories)}
    table: dict[str, Any] = {
        "keys_strings": list(codes),
        "values_int64s": list(codes.values()),
        "default_int64": UNSEEN_CODE,
    }
    coded = graph("LabelEncoder", graph.input(feature.name, TensorProto.STRING), domain=_ML, **table)
    wanted = np.array([*range(len(feature.categories)), *[MISSING_CODE] * feature.flags_missing], np.int64)
    return [graph("Equal", graph("Unsqueeze", coded, _COLUMNS), wanted)]


def _number(graph: _Graph, feature: Feature, spelling: Spelling) -> list[str]:
    values = graph("Unsqueeze", graph.input(feature.name, TensorProto.DOUBLE), _COLUMNS)
    missing = graph("Or", graph("IsNaN", values), graph("IsInf", values))
    for marker in spelling.missing_numbers if feature.kind == "number" else ():
        missing = graph("Or", missing, graph("Equal", values, marker))
    low, high = float(feature.low), float(feature.high)
    beyond = graph("Less", values, low - feature.margin), graph("Greater", values, high + feature.margin)
    held = graph("Where", wild := graph("Or", *beyond), graph("Clip", values, low, high), values)
    parts = [graph("Div", graph("Sub", held, feature.mean), feature.scale)]
    for cycle in feature.cycles:
        angle = graph("Mul", values, 2 * math.pi / cycle)
        parts += [graph("Sin", angle), graph("Sin", graph("Add", angle, math.pi / 2))]  # Runtimes lack a double Cos.
    flag = graph("Or", missing, wild) if feature.flags_wild else missing
    return [graph("Where", missing, 0.0, part) for part in parts] + [flag] * feature.flags_missing


def _decode(graph: _Graph, target: Target, outputs: str, start: int, columns: list[str]) -> None:
    if not target.classes:
        value = graph("Cast", graph("Gather", outputs, np.int64(start), axis=1), to=TensorProto.DOUBLE)
        graph.output(target.name, graph("Add", graph("Mul", value, target.scale), target.mean), TensorProto.DOUBLE)
        return
    scores = graph("Gather", outputs, start + np.arange(target.width, dtype=np.int64), axis=1)
    label = graph("Gather", target.labels, graph("ArgMax", scores, axis=1, keepdims=0))
    graph.output(target.name, label, helper.np_dtype_to_tensor_dtype(target.labels.dtype))
    name = distinct_names([*columns, f"{target.name}_probabilities"])[-1]
    graph.output(name, graph("Softmax", scores, axis=1), TensorProto.FLOAT, target.width)


def _exported_ensemble(run: SavedRun) -> onnx.ModelProto:
    example = torch.zeros(2, *(run.encoding.image_shape or [run.encoding.input_width]))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the operators of packages that are not there.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            run.model,
            (example,),
            dynamo=True,
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    for node in (model := program.model_proto).graph.node:
        node.ClearField("metadata_props")  # Stack traces, with this machine's paths
    return compose.add_prefix(model, _PREFIX)


def to_onnx(run: SavedRun) -> onnx.ModelProto:
    """It has an input for each column that the run uses, or one of pixels, and an output for each target."""
    graph, model, encoding = _Graph(), _exported_ensemble(run), run.encoding
    if encoding.image_shape:
        parts = [graph.input("image", TensorProto.FLOAT, *encoding.image_shape)]
    else:
        encoders = [(_category if feature.kind == "category" else _number, feature) for feature in encoding.used]
        parts = [part for encode, feature in encoders for part in encode(graph, feature, run.spelling)]
    parts = [graph("Cast", part, to=TensorProto.FLOAT) for part in parts]
    graph("Concat", *parts, axis=1, named=model.graph.input[0].name)
    graph.nodes += model.graph.node
    starts = np.cumsum([0, *(target.width for target in encoding.targets)])
    for target, start in zip(encoding.targets, starts, strict=False):
        _decode(graph, target, model.graph.output[0].name, int(start), encoding.columns)
    constants = [*graph.constants, *model.graph.initializer]
    model.graph.CopyFrom(helper.make_graph(graph.nodes, "pontryagin", graph.inputs, graph.outputs, constants))
    model.opset_import.append(helper.make_opsetid(_ML, _ML_OPSET))
    onnx.checker.check_model(model)
    return model
