"""Writes prototxts that a person can read."""

from typing import Any

from google.protobuf import text_format

from .proto import caffe_pb2


def _layer_text(layer: Any) -> str:
    """Its names on one line, and each block of settings on another."""
    names = caffe_pb2.LayerParameter(name=layer.name, type=layer.type)
    names.bottom[:], names.top[:] = layer.bottom, layer.top
    parts = [names]
    for entry, value in layer.ListFields():
        if entry.name not in ("name", "type", "bottom", "top"):
            parts.append(caffe_pb2.LayerParameter(**{entry.name: value}))
    lines = (text_format.MessageToString(x, as_one_line=True, as_utf8=True) for x in parts)
    return "layer {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def net_text(net: Any) -> str:
    """The prototxt of a net's name and layers."""
    name = text_format.MessageToString(caffe_pb2.NetParameter(name=net.name or None), as_utf8=True)
    return name + "".join(map(_layer_text, net.layer))
