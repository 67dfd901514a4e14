"""Caffe's files as OpenCV reads them: its names of layers, and a value of its own for each top."""

import codecs
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .. import _caffe
from ..proto import caffe_pb2
from .opencv import error

_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|#.*|[{}\[\]]|[^\s{}\[\]:,;#]+""")

# Fields that Caffe lacks and OpenCV obeys. It skips all others that it does not know.
_ONLY_OPENCVS = {
    "DetectionOutput": {"normalized_bbox", "group_by_classes", "loc_pred_transposed"},
    "Pooling": {"ave_pool_padded_area", "pad_mode"},
    "Convolution": {"pad_mode"},
    "Deconvolution": {"pad_mode", "adj_h", "adj_w"},
    "PriorBox": {"width", "height", "offset_h", "offset_w"},
    "Softmax": {"log_softmax"},
}


@dataclass
class Node:
    """A layer. No other has its name, or any of its tops."""

    name: str
    param: Any  # Its LayerParameter, as in the file.
    bottoms: list[str]
    tops: list[str]
    weights: list[_caffe.Blob] = field(default_factory=list)
    custom: Any = None  # The instance of a registered class that computes it.


def written_settings(text: str) -> Iterator[dict[str, list[str]]]:
    """Each layer's values as they are written, by their fields' names, in blocks of any depth."""
    tokens = (token for token in _TOKEN.findall(text) if not token.startswith("#"))
    depth, name = 0, ""
    settings: dict[str, list[str]] = defaultdict(list)
    for token in tokens:
        if token in ("{", "}"):
            depth, name = depth + (1 if token == "{" else -1), ""
            if depth == 0:
                yield settings
                settings = defaultdict(list)
        elif not name:
            name = token
        else:
            values = iter(tokens.__next__, "]") if token == "[" else [token]
            # The layer's own name and type come before those of any block.
            settings[name if depth > 0 else ""] += (value.strip("\"'") for value in values)
            name = ""


def _without_unknown_fields(name: str, text: str, refusal: _caffe.Error) -> bytes:
    from google.protobuf import text_format

    text = re.sub(r"\bnormalize_bbox_param\b", "norm_param", text)
    try:
        net = text_format.Parse(text, caffe_pb2.NetParameter(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError):
        raise refusal from None
    for settings in written_settings(text):
        for key in set().union(*(_ONLY_OPENCVS.get(x, ()) for x in settings["type"])):
            if key in settings and (key, settings[key]) != ("normalized_bbox", ["true"]):
                layer = "".join(settings["name"][:1])
                raise error(f'{name}: layer "{layer}" has {key}, a field that only OpenCV supports')
    if not net.layer and not net.layers:
        raise refusal
    return text_format.MessageToString(net).encode()


def _is_path(source: Any) -> bool:
    # OpenCV takes bytes for a path too. Any net or weights have a brace or a control character.
    is_bytes_path = isinstance(source, bytes) and not re.search(rb"[{\0-\37]", source)
    return isinstance(source, (str, os.PathLike)) or is_bytes_path


def _content(buffer: Any) -> bytes:
    return buffer if isinstance(buffer, bytes) else np.asarray(buffer, np.uint8).tobytes()


def _is_input(param: Any) -> bool:
    return not param.bottom and param.type not in ("DummyData", "Parameter")


class Definition:
    """From the path or content of a prototxt, and perhaps of a caffemodel."""

    def __init__(self, prototxt: Any, weights: Any) -> None:
        self.name = os.fsdecode(prototxt) if _is_path(prototxt) else "the prototxt's buffer"
        self.inputs: dict[str, tuple[int, ...]] = {}  # With the shapes that the file gives them.
        self.nodes: list[Node] = []
        try:
            content = Path(self.name).read_bytes() if _is_path(prototxt) else _content(prototxt)
            is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            self.text = content.decode("utf-16" if is_wide else "utf-8-sig", "replace")
            try:
                net = _caffe.parse_net(self.name, content)
            except _caffe.Error as refusal:
                content = _without_unknown_fields(self.name, self.text, refusal)
                net = _caffe.parse_net(self.name, content)
            self._wire(caffe_pb2.NetParameter.FromString(net).layer)
            if _is_path(weights) and weights:
                self._attach(_caffe.read_weights(os.fsdecode(weights), None))
            elif weights is not None and len(weights):
                self._attach(_caffe.read_weights("the weights' buffer", _content(weights)))
        except OSError as failure:
            raise error(f'cannot read "{self.name}": {failure.strerror}') from None
        except _caffe.Error as failure:
            raise error(str(failure)) from None

    def _wire(self, params: Any) -> None:
        """As in OpenCV, every layer stays whatever its phase, and none is added."""
        if not params or params[0].type != "Input":  # Caffe drops an input that has no shape.
            self.inputs = dict.fromkeys(
                re.findall(r"""(?m)^\s*input\s*:\s*["'](\S*)["']""", self.text), ()
            )
        latest = {name: name for name in self.inputs}
        names, values = {"_input"}, set(latest)
        for param in params:
            if _is_input(param):
                shapes = [tuple(shape.dim) for shape in param.input_param.shape] or [()]
                for index, top in enumerate(param.top):
                    self.inputs[top] = shapes[min(index, len(shapes) - 1)]
                    latest[top] = _take_name(top, values)
                continue
            for bottom in param.bottom:
                if bottom not in latest:
                    raise error(
                        f'{self.name}: layer "{param.name}" reads "{bottom}", which is neither '
                        "an input nor the top of an earlier layer"
                    )
            bottoms, tops = [latest[x] for x in param.bottom], list(param.top) or [param.name]
            parts = [(param.name, bottoms, tops)]
            if param.type == "Convolution" and len(tops) == len(bottoms):  # Named by its tops.
                parts = [(top, [bottom], [top]) for bottom, top in zip(bottoms, tops)]
            for name, bottoms, tops in parts:
                made = [_take_name(top, values) for top in tops]
                latest.update(zip(param.top and tops, made))
                self.nodes.append(Node(_take_name(name, names), param, bottoms, made))

    def _attach(self, layers: list[tuple[bytes, list[_caffe.Blob]]]) -> None:
        """Layers of one name take their weights in order."""
        stored: dict[str, deque[list[_caffe.Blob]]] = defaultdict(deque)
        for name, blobs in layers:
            stored[name.decode(errors="replace")].append(blobs)
        for before, node in zip([None, *self.nodes], self.nodes):
            if before and before.param is node.param:
                node.weights = before.weights
            elif stored[node.param.name]:
                node.weights = stored[node.param.name].popleft()


def _take_name(wanted: str, taken: set[str]) -> str:
    """That name, or the first of "name_1", "name_2"... that is free."""
    name, count = wanted, 0
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    taken.add(name)
    return name
