"""A Caffe net of just the layers that some results need, which computes them as OpenCV does."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import _caffe
from ..net import Array
from ..proto import caffe_pb2
from . import custom
from .definition import Definition, Node
from .opencv import as_mat, error

_BLOCKS_WITH_BIAS = {
    "Convolution": "convolution_param",
    "ConvolutionDepthwise": "convolution_param",
    "Deconvolution": "convolution_param",
    "InnerProduct": "inner_product_param",
    "Scale": "scale_param",
}
_FOR_TRAINING = ("include", "exclude", "phase", "param", "loss_weight", "propagate_down")


def _follow_opencv(layer: Any, node: Node) -> None:
    """Changes a layer's settings where OpenCV reads them otherwise than Caffe."""
    if layer.type in _BLOCKS_WITH_BIAS and node.weights and len(layer.bottom) == 1:
        getattr(layer, _BLOCKS_WITH_BIAS[layer.type]).bias_term = len(node.weights) > 1
    elif layer.type == "Silence":  # It passes its bottom on.
        layer.type = "Split"
        del layer.bottom[1:]
    elif layer.type == "NormalizeBBox":
        layer.type = "Normalize"
    elif layer.type == "LRN":
        layer.lrn_param.ClearField("k")
    elif layer.type == "PriorBox":
        settings = layer.prior_box_param
        settings.whole_sizes, settings.clip = False, settings.clip or not settings.HasField("clip")
    elif layer.type == "DetectionOutput":
        settings = layer.detection_output_param
        settings.confidence_threshold = settings.confidence_threshold  # 0 if it is not given.


def _ancestors(nodes: Sequence[Node], values: set[str]) -> list[Node]:
    """The layers that these values need. What those read is added to `values`."""
    needed = []
    for node in reversed(nodes):
        if not values.isdisjoint(node.tops):
            values.update(node.bottoms)
            needed.append(node)
    return needed[::-1]


def _opencvs_detections(rows: Array, count: int) -> Array:
    """Each image's rows come best first, whatever their class. Zeros follow, up to `count` rows."""
    rows = rows[rows[:, 1] >= 0]  # Caffe has a row of -1 for nothing.
    result = np.zeros((1, 1, max(count, len(rows)), 7), np.float32)
    result[0, 0, : len(rows)] = rows[np.lexsort((-rows[:, 2], rows[:, 0]))]
    return result


class Subnet:
    """It shares the definition's weights, and takes inputs of any shapes that those fit."""

    def __init__(
        self, definition: Definition, results: Sequence[str], shapes: Mapping[str, Sequence[int]]
    ) -> None:
        values = set(results)
        nodes = _ancestors(definition.nodes, values)
        inputs = [name for name in definition.inputs if name in values]
        net = caffe_pb2.NetParameter()
        for name in inputs:
            if name not in shapes:
                raise error(f'the input "{name}" has no value; call setInput(blob, "{name}")')
            net.layer.add(type="Input", top=[name]).input_param.shape.add(dim=shapes[name])
        for index, node in enumerate(nodes):
            layer = net.layer.add()
            if node.custom is None and custom.CLASSES.get(node.param.type):
                node.custom = custom.instantiate(node, definition.text)
            if node.custom is None:
                layer.CopyFrom(node.param)
                for name in _FOR_TRAINING:
                    layer.ClearField(name)
            else:
                layer.type, python = "Python", layer.python_param
                python.module, python.layer, python.param_str = (
                    custom.__name__,
                    "Adapter",
                    str(index),
                )
            layer.name, layer.bottom[:], layer.top[:] = node.name, node.bottoms, node.tops
            _follow_opencv(layer, node)
        building = custom.BEING_BUILT.set(nodes)
        try:
            self.native = _caffe.quiet_net(net.SerializePartialToString())
        finally:
            custom.BEING_BUILT.reset(building)
        self._share_weights(nodes)

        ids = {name: index for index, name in enumerate(self.native.blob_names())}
        blobs = self.native.blobs()
        self.blobs = {name: blobs[index] for name, index in ids.items()}
        self._last = len(self.native.layer_names()) - 1
        self._inputs = [(name, ids[name], self.blobs[name]) for name in inputs]
        self._results = [ids[name] for name in results]
        makers = {top: node for node in nodes for top in node.tops}
        self._makers = [makers[name] for name in results]
        self._detects = [x.param.type == "DetectionOutput" and not x.custom for x in self._makers]

    def _share_weights(self, nodes: Sequence[Node]) -> None:
        by_name = {node.name: node for node in nodes}
        for index, (name, layer) in enumerate(zip(self.native.layer_names(), self.native.layers())):
            if not isinstance(layer, tuple) or not layer[1]:
                continue
            node = by_name[name]
            wanted, given = ([blob.shape for blob in x] for x in (layer[1], node.weights))
            if not given and not node.param.blobs:
                raise error(
                    f'layer "{node.param.name}" has no weights; give the caffemodel that goes with '
                    "this prototxt, or set the layer's blobs"
                )
            if given and [*map(math.prod, given)] != [*map(math.prod, wanted)]:
                raise error(
                    f'layer "{node.param.name}" has weights of the shapes {given}, but this input '
                    f"calls for {wanted}; check the input's size and channels"
                )
            if given:
                self.native.set_layer_blobs(index, node.weights)

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        """The results are the caller's own."""
        given = []
        for name, index, blob in self._inputs:
            if blob.shape != inputs[name].shape:
                blob.reshape(*inputs[name].shape)
            given.append((index, inputs[name]))
        results = self.native.run_pass(False, 0, self._last, given, self._results)
        for place, view in enumerate(results):
            if self._detects[place]:
                node = self._makers[place]
                images = self.blobs[node.bottoms[0]].shape[0]
                count = images * node.param.detection_output_param.keep_top_k
                results[place] = _opencvs_detections(view[0, 0], count)
            else:
                results[place] = as_mat(view.copy())
        return results
