"""Nets as ONNX models."""

import json
from collections.abc import Sequence
from typing import Any, Literal

import onnx
from google.protobuf import text_format

from .._caffe import Error
from ..net import Array, Net
from ..proto import caffe_pb2
from . import detection, images, losses, pictures, quantized, vectors  # noqa: F401 (They fill RULES.)
from .graph import FLOAT, RULES, Graph, Layer
from .originals import Original, describe, is_described

OPSET, IR_VERSION = 17, 8
_COUNTED_BY_DATA = {"DetectionOutput": 2, "Proposal": 0, "Filter": 0}  # That axis of their tops.


def _declared_shapes(net: Net, params: list[Any]) -> dict[str, list[int | str]]:
    """The shapes of the inputs and outputs, with a name for each size that is free.

    Those are found by doubling the batch. A net whose Reshape layers forbid that stays fixed.
    """
    before = {name: net.blobs[name].shape for name in (*net.inputs, *net.outputs)}
    values = {name: net.blobs[name].data.copy() for name in net.inputs if before[name]}
    is_recurrent = any(param.type in ("LSTM", "RNN") for param in params)
    after = before
    try:
        second = next(iter(before.values()))[1:2]
        for is_second in (True, False)[not is_recurrent :]:  # Sequences have their batch second.
            for name, value in values.items():
                axis = int(is_second and value.shape[1:2] == second)
                sizes = (2 * n if i == axis else n for i, n in enumerate(value.shape))
                net.blobs[name].reshape(*sizes)
            try:
                net.reshape()
            except Error:
                continue
            after = {name: net.blobs[name].shape for name in before}
            break
    finally:
        for name, value in values.items():
            net.blobs[name].reshape(*value.shape)
            net.blobs[name].data = value
        net.reshape()

    # Sizes of one name must always be equal, which is sure only where there is one input.
    batch = before[net.inputs[0]][:1] if len(net.inputs) == 1 and not is_recurrent else ()
    shapes: dict[str, list[int | str]] = {
        name: [
            n if n == doubled else "batch" if (n,) == batch else f"{name}_{axis}"
            for axis, (n, doubled) in enumerate(zip(shape, after[name]))
        ]
        for name, shape in before.items()
    }
    free: dict[str, int] = {}
    for param in params:
        inherited = [free[name] for name in param.bottom if name in free]
        if param.type in _COUNTED_BY_DATA or inherited:
            free |= dict.fromkeys(param.top, _COUNTED_BY_DATA.get(param.type, 0))
    for name in free.keys() & net.outputs:
        if free[name] < len(shapes[name]):
            shapes[name][free[name]] = f"{name}_{free[name]}"
    return shapes


def _metadata(net: Net, first: Any, names: Sequence[str], preprocesses: bool) -> dict[str, str]:
    entries = {}
    if names:
        entries["class_names"] = json.dumps(list(names), ensure_ascii=False)
    shape = net.blobs[net.inputs[0]].shape if net.inputs else ()
    if len(shape) == 4 and shape[1] in (1, 3):
        is_rgb = first.data_param.rgb and not preprocesses
        entries["channel_order"] = "GRAY" if shape[1] == 1 else "RGB" if is_rgb else "BGR"
    if first.transform_param.ListFields() and not preprocesses:
        text = text_format.MessageToString(first.transform_param, as_one_line=True)
        entries["transform_param"] = text
    return entries


def to_onnx(
    net: Net,
    class_names: Sequence[str] = (),
    preprocess: Literal["crop", "whole"] | None = None,
    input_layer: Any = None,
) -> onnx.ModelProto:
    """The net with its present weights. Inputs and outputs keep their names, and the batch is free.

    With `preprocess` it takes raw pictures of any size, and may crop them or not. `input_layer` is
    a LayerParameter that says how, in place of the net's own.
    """
    native = net._native
    params = [caffe_pb2.LayerParameter.FromString(param) for param in native.layer_params()]
    both = set(net.inputs) & set(net.outputs)
    graph = Graph({*net.inputs, *net.outputs})
    latest = {name: name for name in net.inputs}  # The value that each blob now has.
    net.reshape()
    first = input_layer or next((x for x in params if x.type == "Input"), params[0])
    if preprocess:
        if len(net.inputs) != 1:
            raise Error(f"preprocessing is for a net with one input, but this has {net.inputs}")
        graph.stem, name = "preprocess", net.inputs[0]
        shape, is_whole = net.blobs[name].shape, preprocess == "whole"
        latest[name] = pictures.preprocessed(graph, name, first, shape, is_whole)
    originals = []
    for index, param in enumerate(params):
        if param.type == "Input":
            continue

        def constant_top(index: int = index, top: str = (*param.top, "")[0]) -> Array:
            native.forward(index, index)
            return net.blobs[top].data.copy()

        bottoms, tops = (
            [net._blobs[i].shape for i in ids(index)] for ids in (native.bottom_ids, native.top_ids)
        )
        blobs = [blob.data for blob in net.layers[index].blobs]
        layer = Layer(param, [latest[x] for x in param.bottom], bottoms, tops, blobs, constant_top)
        if param.type not in RULES:
            is_data = not param.bottom
            layer.refuse("make it an Input layer" if is_data else "ONNX has nothing like it")
        graph.stem = param.name
        count = len(graph.nodes)
        if is_described(param):
            layer.stored = [graph.value(blob) for blob in blobs]
        made = RULES[param.type](graph, layer)
        made = [made] if isinstance(made, str) else made
        latest.update(zip(param.top, made))
        if is_described(param):
            own = caffe_pb2.LayerParameter.FromString(param.SerializePartialToString())
            own.bottom[:], own.top[:] = layer.bottoms, made[: len(param.top)]
            originals.append(Original(own, [x.name for x in graph.nodes[count:]], layer.stored))

    quantized.narrow_weights(graph)
    shapes = _declared_shapes(net, params)
    if preprocess:
        shapes[net.inputs[0]][2:] = "height", "width"
    outputs = {}
    for name in net.outputs:
        if latest[name] != name:  # An input that nothing reads is no result.
            outputs[name] = f"{name}_out" if name in both else name
            graph.nodes.append(onnx.helper.make_node("Identity", [latest[name]], [outputs[name]]))
    if not outputs:
        raise Error("the net computes nothing, so there is nothing to export")
    declare = onnx.helper.make_tensor_value_info
    model = onnx.helper.make_model(
        onnx.helper.make_graph(
            graph.nodes,
            net.name or "net",
            [declare(name, FLOAT, shapes[name]) for name in net.inputs],
            [declare(given, FLOAT, shapes[name]) for name, given in outputs.items()],
        ),
        producer_name="doppio",
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    model.graph.initializer.extend(graph.initializers())
    metadata = _metadata(net, first, class_names, bool(preprocess))
    onnx.helper.set_model_props(model, metadata | describe(originals))
    return model
