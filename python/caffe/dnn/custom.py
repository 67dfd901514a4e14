"""Layers written for cv2.dnn_registerLayer."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from .._caffe import Blob
from ..layer import Layer
from .definition import Node, written_settings
from .opencv import as_mat, error

CLASSES: dict[str, list[Any]] = {}  # By type. The last that was registered counts.
BEING_BUILT: ContextVar[Sequence[Node]] = ContextVar("BEING_BUILT")


def registerLayer(layerTypeName: str, layerClass: Any) -> None:
    """The class has __init__(params, blobs), getMemoryShapes(shapes) and forward(arrays)."""
    if not callable(layerClass):
        raise TypeError("class must be callable")
    CLASSES.setdefault(layerTypeName, []).append(layerClass)


def unregisterLayer(layerTypeName: str) -> None:
    if CLASSES.get(layerTypeName):
        CLASSES[layerTypeName].pop()


def _typed_settings(block: Any) -> dict[str, list[Any]]:
    settings: dict[str, list[Any]] = {}
    for field, value in block.ListFields():
        is_list = hasattr(value, "append")
        values = list(value) if is_list else [value]
        if field.message_type:
            settings |= _typed_settings(values[0])
        elif field.enum_type:
            settings[field.name] = [field.enum_type.values_by_number[x].name for x in values]
        else:
            settings[field.name] = [int(x) if isinstance(x, bool) else x for x in values]
    return settings


def instantiate(node: Node, text: str) -> Any:
    """Its params are the fields of all its blocks. Those that Caffe does not know are strings."""
    layers = (x for x in written_settings(text) if x["name"][:1] == [node.param.name])
    settings: dict[str, list[Any]] = dict(next(layers, {}))
    for key in _typed_settings(node.param).keys() | {"name", "type"}:
        settings.pop(key, None)
    for field, block in node.param.ListFields():
        if field.name.endswith("_param"):
            settings |= _typed_settings(block)
    params = {key: x[0] if len(x) == 1 else tuple(x) for key, x in sorted(settings.items())}
    blobs = tuple(as_mat(blob.data.copy()) for blob in node.weights)
    return CLASSES[node.param.type][-1](params, blobs)


class Adapter(Layer):
    """The Python layer that stands for one. Its param_str is the place of its Node."""

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        self.custom = BEING_BUILT.get()[int(self.param_str)].custom

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        shapes = self.custom.getMemoryShapes([blob.shape for blob in bottom])
        if len(shapes) < len(top):
            raise error(f"getMemoryShapes() gave {len(shapes)} shapes for {len(top)} tops")
        for blob, shape in zip(top, shapes):
            blob.reshape(*map(int, shape))

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        results = self.custom.forward(tuple(blob.data.copy() for blob in bottom))
        shapes, wanted = [np.shape(x) for x in results], [blob.shape for blob in top]
        if shapes[: len(top)] != wanted:
            raise error(f"forward() gave the shapes {shapes}, but getMemoryShapes() {wanted}")
        for blob, result in zip(top, results):
            blob.data = result
