"""ONNX models as nets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from .. import _caffe
from .._caffe import Error
from .._prototxt import net_text
from ..net import Net
from ..proto import caffe_pb2
from . import activations, normalization, recurrent, resizing, windows  # noqa: F401 (They fill RULES.)
from .builder import RULES, Builder, Layer, Op, Refusal, Value, require
from .patterns import join_patterns
from .source import Node, Shape, Source, declared_shapes, load
from .tidy import finish

__all__ = ["Imported", "from_onnx", "load"]
_FLOATS = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16


@dataclass
class Imported:
    layers: list[Layer]
    inputs: dict[str, Shape]
    has_free_size: bool = False

    def text(self, name: str | None = None) -> str:
        return net_text(caffe_pb2.NetParameter(name=name, layer=[x.param for x in self.layers]))

    def net(self) -> Net:
        """With its weights."""
        param = caffe_pb2.NetParameter(layer=[layer.param for layer in self.layers])
        net = Net._of(_caffe.quiet_net(param.SerializePartialToString()))
        for layer in self.layers:
            blobs = net.params[layer.param.name] if layer.blobs else []
            if [blob.count for blob in blobs] != [values.size for values in layer.blobs]:
                raise Error(f'the weights of "{layer.param.name}" do not fit its input or settings')
            for blob, values in zip(blobs, layer.blobs):
                blob.data[...] = values.reshape(blob.shape)
        return net

    def insert_after_input(self, name: str, blobs: Sequence[Any] = (), **fields: Any) -> None:
        """A layer that the first input then goes through."""
        first = next(iter(self.inputs))
        name = f"{first}/{name}"
        for layer in self.layers:
            layer.param.bottom[:] = [name if x == first else x for x in layer.param.bottom]
        param = caffe_pb2.LayerParameter(name=name, bottom=[first], top=[name], **fields)
        self.layers.insert(len(self.inputs), Layer(param, list(blobs), ""))


def _write(b: Builder, source: Source, node: Node, values: dict[str, Any]) -> dict[str, Value]:
    require(not node.fault, node.fault)
    require(node.kind in RULES, "no layer does that")
    if not all(name in values for name in node.inputs if name):
        return {}  # It follows a node that is reported.
    op, first = Op(source, node, values), node.inputs[0]
    is_float = source.types[first] in _FLOATS or node.kind in ("Cast", "Transpose", "Identity")
    require(is_float, "it computes with integers, and blobs hold floats")
    require(op.shape is not None and all(op.shape), "its result is empty")
    b.stem = b.unique(node.name)
    made = RULES[node.kind](b, op)
    results = dict(zip(node.outputs, [made] if isinstance(made, Value) else made))
    for name in source.needed.intersection(node.outputs):
        require(name in results, f'no layer gives its output "{name}"')
        shape = source.shapes[name]
        require(results[name].shape == shape, f"its inputs do not fit its result of {shape}")
    return results


def _convert(model: onnx.ModelProto, inputs: dict[str, Shape], b: Builder) -> list[Layer]:
    source = Source(model, inputs)
    join_patterns(source)
    values: dict[str, Any] = dict(source.constants)
    for name, shape in inputs.items():
        param = caffe_pb2.LayerParameter(name=b.unique(name), type="Input", top=[name])
        param.input_param.shape.add(dim=shape)
        b.layers.append(Layer(param, [], ""))
        values[name] = Value.of(name, shape)
    made = {*values, *(name for node in source.nodes for name in node.outputs)}
    if missing := sorted(source.needed - made):
        raise Error(f'it is damaged: no node makes "{missing[0]}"')
    faults = []
    for node in source.nodes:
        try:
            values |= _write(b, source, node, values)
        except Refusal as refusal:
            faults.append(f'"{node.name}" ({node.kind}): {refusal}')
            known = (name for name in node.outputs if name in source.shapes)
            values |= {name: Value.of(name, source.shapes[name]) for name in known}
    outputs = {}
    for name in source.outputs:
        try:
            require(faults or name in values, "the nodes that make it are out of order")
            b.stem = b.unique(f"{name}/output")
            outputs[name] = b.plain(values.get(name, np.zeros(1)))
        except Refusal as refusal:
            faults.append(f'the output "{name}": {refusal}')
    if faults:
        what = "Caffe 1.0 cannot run" if b.is_strict else "cannot be imported"
        raise Error(f"it has what {what}:\n  " + "\n  ".join(faults))
    return finish(b, outputs)


def _input_shapes(model: onnx.ModelProto, given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """A free batch is 1. A given shape may leave the batch out."""
    shapes = declared_shapes(model)
    if unknown := sorted(given.keys() - shapes.keys()):
        raise Error(f'it has no input "{unknown[0]}", but {list(shapes)}')
    for name, declared in shapes.items():
        wanted = tuple(given.get(name, declared))
        shape = (*declared[: len(wanted) == len(declared) - 1], *wanted)
        shape = shapes[name] = tuple(n or int(axis == 0) for axis, n in enumerate(shape))
        form = str([n or "?" for n in declared]).replace("'", "")
        if min(shape, default=1) < 1:
            flag = "--shape=" + f"{name}:" * (len(shapes) > 1)
            example = ",".join(str(n or 224) for n in declared[1:])
            raise Error(f'its input "{name}" is {form}; choose the sizes, as in {flag}{example}')
        is_alike = len(shape) == len(declared) and all(n in (0, m) for n, m in zip(declared, shape))
        if declared and not is_alike:
            raise Error(f'its input "{name}" is {form}, which {list(shape)} does not fit')
    return shapes


def _are_alike(first: list[Layer], second: list[Layer]) -> bool:
    """But for their inputs."""

    def are_same(a: Layer, b: Layer) -> bool:
        return a.param == b.param and all(map(np.array_equal, a.blobs, b.blobs))

    pairs = zip(first, second)
    return len(first) == len(second) and all(
        a.param.type == "Input" or are_same(a, b) for a, b in pairs
    )


def from_onnx(
    model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]] | None = None, strict: bool = False
) -> Imported:
    """`shapes` are those of the inputs whose sizes the model leaves free.

    They stay free if another size gives the same layers. Otherwise the net refuses other sizes.
    With `strict`, it has only the layers and fields of Caffe 1.0.
    """
    inputs, declared = _input_shapes(model, shapes or {}), declared_shapes(model)
    is_free = any(0 in shape[1:] for shape in declared.values())
    result = Imported(_convert(model, inputs, Builder(strict, is_free)), inputs)
    if not is_free:
        return result
    for factor, more in (1, 33), (1, 64), (2, 0):  # Some models take only multiples of a stride.
        grown = {
            name: tuple(
                n * factor + more if axis and declared[name][axis : axis + 1] == (0,) else n
                for axis, n in enumerate(shape)
            )
            for name, shape in inputs.items()
        }
        try:
            layers = _convert(model, grown, Builder(strict, is_free))
        except Error:
            continue
        result.has_free_size = _are_alike(result.layers, layers)
        break
    if not result.has_free_size:
        sizes = {"shape": {"dim": [0, *next(iter(inputs.values()))[1:]]}}
        result.insert_after_input("fixed_size", type="Reshape", reshape_param=sizes)
    return result
