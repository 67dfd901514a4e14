"""The layers that take dozens of ops, described in the model's metadata for `caffe import`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from google.protobuf import text_format

from .. import _caffe
from ..proto import caffe_pb2

KEY = "caffe_layers"
_KINDS = """
    Accuracy ArgMax BatchReindex ContrastiveLoss DetectionOutput Embed EuclideanLoss Filter LSTM
    PriorBox Proposal PSROIPooling RNN ROIPooling SigmoidCrossEntropyLoss SmoothL1Loss
    SoftmaxWithLoss Threshold
"""


def is_described(layer: Any) -> bool:
    has_mask = layer.type in ("Pooling", "Upsample") and len(layer.bottom) + len(layer.top) > 2
    return has_mask or layer.type in _KINDS.split()


@dataclass
class Original:
    layer: Any  # A LayerParameter, whose bottoms and tops are the graph's values.
    nodes: list[str]
    blobs: list[str]  # Initializers.

    def top_shapes(self, bottoms: Iterable[Sequence[int]]) -> list[tuple[int, ...]]:
        net = caffe_pb2.NetParameter()
        for name, shape in dict(zip(self.layer.bottom, bottoms)).items():
            net.layer.add(type="Input", top=[name]).input_param.shape.add(dim=shape)
        net.layer.append(self.layer)
        native = _caffe.quiet_net(net.SerializePartialToString())
        blobs = dict(zip(native.blob_names(), native.blobs()))
        return [blobs[top].shape for top in self.layer.top]


def describe(originals: Sequence[Original]) -> dict[str, str]:
    def text(layer: Any) -> str:
        return text_format.MessageToString(layer, as_one_line=True)

    rows = [{**vars(x), "layer": text(x.layer)} for x in originals]
    return {KEY: json.dumps(rows)} if rows else {}


def read_originals(model: onnx.ModelProto) -> list[Original]:
    """Those whose nodes are all still there."""
    names = {node.name for node in model.graph.node}
    try:
        rows = json.loads(next((x.value for x in model.metadata_props if x.key == KEY), "[]"))
        originals = [Original(**row) for row in rows]
        for original in originals:
            original.layer = text_format.Parse(original.layer, caffe_pb2.LayerParameter())
    except (ValueError, TypeError, text_format.ParseError) as error:
        raise _caffe.Error(f"its metadata {KEY} is damaged: {error}") from None
    return [x for x in originals if is_described(x.layer) and x.nodes and names >= set(x.nodes)]
