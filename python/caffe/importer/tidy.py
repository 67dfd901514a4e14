"""Makes the layers that the rules wrote into those that a person would have."""

from collections import Counter
from typing import Any

from ..proto import caffe_pb2
from .builder import Builder, Layer, Value

_BIASED = {
    "Convolution": "convolution_param",
    "Deconvolution": "convolution_param",
    "InnerProduct": "inner_product_param",
    "Scale": "scale_param",
}
# Fields that mean the same when they are left out as when they have their default.
_PLAIN_DEFAULTS = {
    "bias_param": "num_axes",
    "convolution_param": "bias_term group",
    "flatten_param": "axis end_axis",
    "inner_product_param": "axis bias_term",
    "pooling_param": "pad stride",
    "power_param": "power scale shift",
    "scale_param": "num_axes",
    "swish_param": "beta",
}


def _absorbs(first: Layer, second: Layer) -> bool:
    """Has a layer do the work of its only reader too, if it can."""
    p, q = first.param, second.param
    if p.type == q.type == "Power" and p.power_param.power == 1:
        inner, outer = p.power_param, q.power_param
        inner.shift, inner.power = outer.scale * inner.shift + outer.shift, outer.power
        inner.scale *= outer.scale
        return True
    if p.type not in _BIASED or q.type != "Bias" or len(first.blobs) != 1 or not second.blobs:
        return False
    block = getattr(p, _BIASED[p.type])
    span = block.axis, block.num_axes if p.type == "Scale" else 1
    if p.param or span != (q.bias_param.axis, q.bias_param.num_axes):
        return False
    block.bias_term = True
    first.blobs += second.blobs
    return True


def _needed(layers: list[Layer], outputs: set[str]) -> list[Layer]:
    needed, kept = set(outputs), []
    for layer in reversed(layers):
        if needed.intersection(layer.param.top) or layer.param.type == "Input":
            needed.update(layer.param.bottom)
            kept.append(layer)
    return kept[::-1]


def _merged(layers: list[Layer], outputs: set[str]) -> list[Layer]:
    readers = Counter([*outputs, *(name for layer in layers for name in layer.param.bottom)])
    makers: dict[str, Layer] = {}
    kept = []
    for layer in layers:
        bottom = "".join(layer.param.bottom[:1])
        if readers[bottom] == 1 and _absorbs(makers[bottom], layer):
            makers[bottom].param.top[:] = layer.param.top
            layer = makers[bottom]
        else:
            kept.append(layer)
        makers.update(dict.fromkeys(layer.param.top, layer))
    return kept


def _drop_defaults(param: Any) -> None:
    for block, settings in param.ListFields():
        for name in _PLAIN_DEFAULTS.get(block.name, "").split():
            if getattr(settings, name) == getattr(type(settings)(), name):
                settings.ClearField(name)
        if block.name in _PLAIN_DEFAULTS and not settings.ListFields():
            param.ClearField(block.name)


def _rename(layers: list[Layer], outputs: dict[str, str]) -> None:
    """A node's main layer takes its plain name: the first with weights, or else the last."""
    main: dict[str, Layer] = {}
    for layer in layers:
        if layer.stem and not (layer.stem in main and main[layer.stem].blobs):
            main[layer.stem] = layer
    tops = {}
    for stem, layer in main.items():
        layer.param.name = stem
        if len(layer.param.top) == 1 and stem not in outputs.values():
            tops[layer.param.top[0]] = stem
    tops |= outputs
    for layer in layers:
        for wires in layer.param.bottom, layer.param.top:
            wires[:] = [tops.get(name, name) for name in wires]


def finish(b: Builder, outputs: dict[str, Value]) -> list[Layer]:
    """The layers, whose only unread tops are the outputs, under those names."""
    results = Counter(x.blob for x in outputs.values())
    layers = _merged(_needed(b.layers, set(results)), set(results))
    inputs = {x.param.top[0] for x in layers if x.param.type == "Input"}
    read = {name for layer in layers for name in layer.param.bottom}
    unread = [top for x in layers for top in x.param.top if top not in read and top not in results]

    def append(name: str, **fields: Any) -> None:
        layers.append(Layer(caffe_pb2.LayerParameter(name=b.unique(name), **fields), [], ""))

    names = {}
    for name, x in outputs.items():
        if x.blob not in read | inputs and results[x.blob] == 1:
            names[x.blob] = name
        elif name != x.blob:
            append(f"{name}/copy", type="Power", bottom=[x.blob], top=[name])
    if unread:
        append("unused", type="Silence", bottom=unread)
    _rename(layers, names)
    for layer in layers:
        _drop_defaults(layer.param)
    return layers
