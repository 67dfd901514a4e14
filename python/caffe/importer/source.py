"""An ONNX model at one size of its inputs: every shape known, and every constant folded."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import helper, inliner, numpy_helper
from onnx.reference import ReferenceEvaluator

from .._caffe import Error
from ..export.originals import read_originals
from ..net import Path

Shape = tuple[int, ...]
Constant = NDArray[Any]
FIRST_OPSET = 9
MOST_VALUES = 2**28  # In a constant that is computed, and not stored in the file.
_NEVER_FOLDED = ("If", "Loop", "Scan", "SequenceMap", "Bernoulli", "Multinomial", "Random")


@dataclass(eq=False)
class Node:
    kind: str
    name: str
    inputs: list[str]  # One that is left out is "".
    outputs: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    fault: str = ""  # Why its shapes are unknown.


def load(path: Path) -> onnx.ModelProto:
    """With its external data. onnx refuses that if it is outside the model's folder."""
    try:
        model = onnx.load(os.fspath(path), format="protobuf")
    except DecodeError:
        model = onnx.ModelProto()
    except (onnx.checker.ValidationError, ValueError) as error:
        raise Error(f"its external data must be in files beside it: {error}") from None
    if not model.graph.output or not declared_shapes(model):
        raise Error("it is not an ONNX model, or is cut short; write it with torch.onnx.export")
    return inliner.inline_local_functions(model) if model.functions else model


def declared_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """Those of the inputs, with 0 for a size that is free."""
    stored = {tensor.name for tensor in model.graph.initializer}
    return {
        x.name: tuple(max(axis.dim_value, 0) for axis in x.type.tensor_type.shape.dim)
        for x in model.graph.input
        if x.name not in stored
    }


def evaluate(node: onnx.NodeProto, opset: int, inputs: dict[str, Any]) -> list[Constant]:
    ins, outs = ([onnx.ValueInfoProto(name=x) for x in side] for side in (inputs, node.output))
    graph = helper.make_graph([node], "node", ins, outs)
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):  # onnx evaluates no older ones.
        opset = max(opset, 21)
    return [np.asarray(y) for y in ReferenceEvaluator(graph, {"": opset}).run(None, inputs)]


def _settings(node: onnx.NodeProto) -> dict[str, Any]:
    values = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    return {k: x.decode(errors="replace") if isinstance(x, bytes) else x for k, x in values.items()}


def _name(node: onnx.NodeProto) -> str:
    """PyTorch's newer exporter numbers its nodes, and keeps the module's name in the weights'."""
    weights = [x.removesuffix(".weight") for x in node.input[1:2] if x.endswith(".weight")]
    if weights and node.name.startswith("node_"):
        return str(weights[0])
    return str(node.name.removeprefix("node_") or next(filter(None, node.output), "")).lstrip("/")


class Source:
    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, Shape]) -> None:
        versions = {entry.domain.replace("ai.onnx", ""): entry for entry in model.opset_import}
        self.opset: int = versions[""].version if "" in versions else 0
        if self.opset < FIRST_OPSET:
            raise Error(f"its opset is {self.opset}; export it with opset {FIRST_OPSET} or later")
        self.outputs: list[str] = [x.name for x in model.graph.output]
        self.nodes: list[Node] = []
        self.shapes: dict[str, Shape] = {}
        self.types: dict[str, int] = {}
        self.constants: dict[str, Constant] = {}
        self.measured: dict[str, list[str]] = {}  # The values whose shapes went into a constant.
        for tensor in model.graph.initializer:
            try:
                self.store(tensor.name, numpy_helper.to_array(tensor))
            except (ValueError, TypeError, KeyError) as error:
                raise Error(f'its weights "{tensor.name}" are damaged: {error}') from None
        for x in model.graph.input:
            if x.name in inputs:
                self.shapes[x.name] = inputs[x.name]
                self.types[x.name] = x.type.tensor_type.elem_type
        originals = read_originals(model)
        inner = {name for original in originals for name in original.nodes}
        last = {original.nodes[-1]: original for original in originals}
        for node in model.graph.node:
            if node.name in last:
                self._add_original(last[node.name])
            elif node.name not in inner:
                self._add(node)
        self.prune()

    def store(self, name: str, values: Any) -> str:
        array = self.constants[name] = np.asarray(values)
        self.shapes[name] = array.shape
        self.types[name] = helper.np_dtype_to_tensor_dtype(array.dtype)
        return name

    def prune(self) -> None:
        """Drops the nodes that no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(filter(None, node.inputs))
                kept.append(node)
        self.nodes, self.needed = kept[::-1], needed

    def knows(self, names: Iterable[str]) -> bool:
        return all(name in self.shapes for name in names if name)

    def _add_original(self, original: Any) -> None:
        layer = original.layer
        settings = {"layer": layer}
        node = Node("Layer", layer.name, [*layer.bottom, *original.blobs], [*layer.top], settings)
        self.nodes.append(node)
        if self.knows(node.inputs):
            shapes = original.top_shapes(self.shapes[name] for name in layer.bottom)
            self.shapes.update(zip(layer.top, shapes))
            self.types.update(dict.fromkeys(layer.top, onnx.TensorProto.FLOAT))

    def _add(self, proto: onnx.NodeProto) -> None:
        kind = proto.op_type
        if proto.domain not in ("", "ai.onnx"):
            kind = f"{proto.domain}.{kind}"
        node = Node(kind, _name(proto), [*proto.input], [*proto.output])
        try:
            node.settings = _settings(proto)
            if self.knows(node.inputs) and onnx.defs.has(kind):
                self._infer(proto)
                if self._fold(proto):
                    return
        except Exception as error:  # noqa: BLE001 (onnx has no one kind for a node that is wrong.)
            node.fault = " ".join(str(error).split()) or type(error).__name__
        self.nodes.append(node)

    def _infer(self, node: onnx.NodeProto) -> None:
        if node.op_type.startswith(_NEVER_FOLDED):
            return
        names = [name for name in node.input if name]
        types = {x: helper.make_tensor_type_proto(self.types[x], self.shapes[x]) for x in names}
        small = (x for x in names if x in self.constants and self.constants[x].size <= 64)
        values = {x: numpy_helper.from_array(self.constants[x]) for x in small}
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        if node.op_type == "GroupNormalization":  # onnx infers nothing for it.
            results = {node.output[0]: types[names[0]]}
        else:
            results = onnx.shape_inference.infer_node_outputs(schema, node, types, values)
        for name, result in results.items():
            axes = result.tensor_type.shape.dim
            if result.tensor_type.HasField("shape") and all(x.HasField("dim_value") for x in axes):
                self.shapes[name] = tuple(axis.dim_value for axis in axes)
                self.types[name] = result.tensor_type.elem_type

    def _fold(self, node: onnx.NodeProto) -> bool:
        names = [name for name in node.input if name]
        blobs = [name for name in names if name not in self.constants]
        reads_shape = node.op_type in ("Shape", "Size")
        reads_type = node.op_type == "CastLike" and names[0] in self.constants
        if (blobs and not reads_shape and not reads_type) or node.op_type.startswith(_NEVER_FOLDED):
            return False
        for shape in (self.shapes.get(name, ()) for name in node.output):
            if math.prod(shape) > MOST_VALUES:
                raise Error(f"it makes a constant of {shape}, over the limit of 2^28 values")
        inputs = {name: self.constants.get(name) for name in names}
        for name in blobs:
            zero = np.zeros((), helper.tensor_dtype_to_np_dtype(self.types[name]))
            inputs[name] = np.broadcast_to(zero, self.shapes[name])
        results = evaluate(node, self.opset, inputs)
        measured = blobs * reads_shape + [x for name in names for x in self.measured.get(name, [])]
        for name, result in zip(node.output, results):
            self.measured[self.store(name, result)] = list(dict.fromkeys(measured))
        return True
