"""cv2.dnn.Net and cv2.dnn.Layer, for Caffe's files."""

import operator
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _caffe
from ..net import Array
from ..proto import caffe_pb2
from .definition import Definition, Node
from .opencv import DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16, TICKS_PER_SECOND, as_mat, cv2, error
from .subnet import Subnet

_MOST_SUBNETS = 8  # Each has its own plans and activations.


def _blob_of(values: Any) -> _caffe.Blob:
    blob = _caffe.Blob()
    blob.reshape(*np.shape(values))
    blob.data = values
    return blob


class Layer:
    """What Net.getLayer() returns."""

    def __init__(self, net: "Net", node: Node) -> None:
        self._net, self._node = net, node
        self.name: str = node.name
        self.type: str = node.param.type
        self.preferableTarget = net._target

    @property
    def blobs(self) -> tuple[Array, ...]:
        """Copies of its weights. To change them, assign a list of arrays."""
        arrays = [blob.data.copy() for blob in self._node.weights]
        if self.type == "InnerProduct":
            outputs = self._node.param.inner_product_param.num_output
            arrays = [x.reshape(rows, -1) for x, rows in zip(arrays, (outputs, 1))]
        return tuple(map(as_mat, arrays))

    @blobs.setter
    def blobs(self, arrays: Sequence[Any]) -> None:
        self._node.weights = [_blob_of(array) for array in arrays]
        self._net._subnets.clear()

    def outputNameToIndex(self, outputName: str) -> int:
        """Of layer 0, the place of that input, or -1."""
        if self._node is not self._net._nodes[0]:
            return 0
        return self._node.tops.index(outputName) if outputName in self._node.tops else -1


class Net:
    """Layer 0 holds the inputs, and the file's layers are numbered from 1."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        first = Node("_input", caffe_pb2.LayerParameter(), [], list(definition.inputs))
        self._nodes = [first, *definition.nodes]
        # A convolution goes by its top's name in later versions of OpenCV 4, and else by its own.
        self._ids = {node.param.name: i for i, node in reversed([*enumerate(definition.nodes, 1)])}
        self._ids |= {node.name: i for i, node in enumerate(self._nodes)}
        self._inputs: dict[str, Array] = {}
        self._subnets: dict[tuple[str, ...], Subnet] = {}  # By their results, the oldest first.
        self._target, self._allows_tf32 = 0, False
        self._last_pass = 0.0, 0  # Its seconds, and the last layer that it ran.

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For isinstance(net, cv2.dnn.Net)."""
        return cv2.dnn.Net if cv2 else Net

    def empty(self) -> bool:
        return not self._definition.nodes

    # Layers

    def _id(self, layer: int | str) -> int:
        index = self._ids.get(layer, -1) if isinstance(layer, str) else operator.index(layer)
        if not 0 <= index < len(self._nodes):
            makers = [x.name for x in self._definition.nodes if layer in x.param.top]
            advice = f'that blob is made by "{makers[-1]}"' if makers else "see getLayerNames()"
            raise error(f"{self._definition.name} has no layer {layer!r}; {advice}")
        return index

    def getLayerId(self, layer: str) -> int:
        """-1 if there is none of that name."""
        return self._ids.get(layer, -1)

    def getLayer(self, layerId: int | str = -1, layerName: str | None = None) -> Layer:
        return Layer(self, self._nodes[self._id(layerName or layerId)])

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(node.name for node in self._definition.nodes)

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({node.param.type or "__NetInputLayer__" for node in self._nodes}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(node.param.type == layerType for node in self._nodes)

    def getUnconnectedOutLayers(self) -> NDArray[np.int32]:
        read = {bottom for node in self._nodes for bottom in node.bottoms}
        ids = [i for i, node in enumerate(self._definition.nodes, 1) if read.isdisjoint(node.tops)]
        return np.array(ids, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._nodes[i].name for i in self.getUnconnectedOutLayers())

    def getParam(self, layer: int | str, numParam: int = 0) -> Array:
        blobs = self.getLayer(layer).blobs
        if not 0 <= numParam < len(blobs):
            raise error(f"layer {layer!r} has {len(blobs)} blobs, so none is number {numParam}")
        return blobs[numParam]

    def setParam(self, layer: int | str, numParam: int, blob: Any) -> None:
        self.getParam(layer, numParam)
        found = self.getLayer(layer)
        found.blobs = [blob if i == numParam else old for i, old in enumerate(found.blobs)]

    def getLayersShapes(self, netInputShapes: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The ids of the layers, the shapes of each one's bottoms, and those of its tops."""
        given = netInputShapes if np.ndim(netInputShapes[0]) else [netInputShapes]
        shapes = dict(zip(self._definition.inputs, given))
        try:
            tops = [node.tops[0] for node in self._definition.nodes]
            blobs = Subnet(self._definition, tops, shapes).blobs
        except _caffe.Error as failure:
            raise error(f"{self._definition.name}: {failure}") from None
        shapes |= {name: blob.shape for name, blob in blobs.items()}

        def of(values: Sequence[str]) -> tuple[NDArray[np.int32], ...]:
            return tuple(np.array(shapes[name], np.int32) for name in values)

        bottoms = tuple(of(node.bottoms or node.tops) for node in self._nodes)
        ids = np.arange(len(self._nodes), dtype=np.int32)
        return ids, bottoms, tuple(of(node.tops) for node in self._nodes)

    # Settings

    def setPreferableBackend(self, backendId: int) -> None:
        """The target alone chooses the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        """DNN_TARGET_CUDA and DNN_TARGET_CUDA_FP16 mean the GPU. Without one, the CPU stands in."""
        self._target = 0
        if targetId in (DNN_TARGET_CUDA, DNN_TARGET_CUDA_FP16):
            try:
                _caffe.run_on_gpu("fp32", _caffe.describe)
                self._target = targetId
            except _caffe.Error as cause:
                warnings.warn(f"the net will run on the CPU: {cause}", stacklevel=2)

    def enableTF32(self, useTF32: bool) -> None:
        """Lets DNN_TARGET_CUDA round the factors of products to 11 bits, which is faster."""
        self._allows_tf32 = useTF32

    def enableFusion(self, fusion: bool) -> None:
        """Changes nothing: each layer's result can be had either way."""

    def enableWinograd(self, useWinograd: bool) -> None:
        """Changes nothing: the engine chooses its kernels."""

    # Running

    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1, mean: Any = 0) -> None:
        """Keeps (blob - mean) * scalefactor. As in OpenCV, channels beyond those of `mean` get 0."""
        inputs = self._nodes[0].tops
        if not inputs or (name and name not in inputs):
            raise error(f"{self._definition.name} has no input {name!r}; it has {inputs}")
        values = np.array(blob.get() if hasattr(blob, "get") else blob, np.float32, order="C")
        if blob is None or values.size == 0:
            raise error("the blob is empty; could the picture be read?")
        values = as_mat(values)
        if not isinstance(mean, int) or mean:
            for channel, value in zip(
                range(values.shape[1]), np.ravel(() if mean is None else mean)
            ):
                values[:, channel] -= value
        if scalefactor != 1:
            values *= scalefactor
        self._inputs[name or inputs[0]] = values

    def _run(self, results: tuple[str, ...], last: int) -> list[Array]:
        start = time.perf_counter()
        try:
            if results not in self._subnets:
                if len(self._subnets) == _MOST_SUBNETS:
                    del self._subnets[next(iter(self._subnets))]
                shapes = {name: values.shape for name, values in self._inputs.items()}
                self._subnets[results] = Subnet(self._definition, results, shapes)
            subnet = self._subnets[results]
            if self._target:
                wide = "tf32" if self._allows_tf32 else "fp32"
                precision = wide if self._target == DNN_TARGET_CUDA else "fp16"
                arrays = _caffe.run_on_gpu(precision, lambda: subnet.run(self._inputs))
            else:
                arrays = subnet.run(self._inputs)
        except _caffe.Error as failure:
            raise error(f"{self._definition.name}: {failure}") from None
        self._last_pass = time.perf_counter() - start, last
        return arrays

    def _computed_id(self, name: str | None) -> int:
        if name is not None and not isinstance(name, str):
            raise error(f"forward() takes the names of layers, not {name!r}")
        index = (self._ids.get(name) or self._id(name)) if name else len(self._nodes) - 1
        if index == 0:
            raise error(f"{self._definition.name}: layer 0 only holds the inputs")
        return index

    def forward(
        self, outBlobNames: Any = None, outputName: Any = None, outputBlobs: Any = None
    ) -> Any:
        """The first top of the last layer, or of the one named; or a tuple, for a list of names.

        A layer's result is its own, even if the next works in place. Only what it needs is run.
        """
        is_list = isinstance(outBlobNames, (list, tuple, np.ndarray))
        if is_list and len(outBlobNames):
            results, last = [], 0
            for name in outBlobNames:  # Comprehensions would add 4% to the smallest nets.
                index = self._computed_id(name)
                results.append(self._nodes[index].tops[0])
                last = max(last, index)
            return tuple(self._run(tuple(results), last))
        index = self._computed_id(outputName if is_list or outBlobNames is None else outBlobNames)
        if is_list or outputBlobs is not None:
            return tuple(self._run(tuple(self._nodes[index].tops), index))
        return self._run((self._nodes[index].tops[0],), index)[0]

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[Array, ...], ...]:
        """All the tops of each of these layers."""
        ids = [self._computed_id(name) for name in outBlobNames]
        tops = [self._nodes[i].tops for i in ids]
        arrays = iter(self._run(tuple(top for own in tops for top in own), max(ids, default=0)))
        return tuple(tuple(next(arrays) for _ in own) for own in tops)

    def getPerfProfile(self) -> tuple[int, NDArray[np.float64]]:
        """The last pass in cv2's ticks, and each layer's share: all fall to the last that ran."""
        seconds, last = self._last_pass
        ticks = np.zeros(len(self._nodes))
        ticks[last] = round(seconds * TICKS_PER_SECOND)
        return int(ticks[last]), ticks[1:]


def readNetFromCaffe(
    prototxt: Any = None, caffeModel: Any = None, bufferProto: Any = None, bufferModel: Any = None
) -> Net:
    """From the paths of the two files, or from their bytes."""
    definition = bufferProto if prototxt is None else prototxt
    if definition is None:
        raise error("readNetFromCaffe() needs a prototxt")
    return Net(Definition(definition, bufferModel if caffeModel is None else caffeModel))


def caffes_files(
    model: Any = None,
    config: Any = None,
    framework: Any = None,
    engine: Any = None,
    bufferModel: Any = None,
    bufferConfig: Any = None,
) -> tuple[Any, Any] | None:
    """The prototxt and the weights among the arguments of readNet(), or None if it has neither."""

    def is_caffe(word: Any) -> bool:
        return isinstance(word, str) and word.lower() == "caffe"

    def ends(path: Any, extension: str) -> bool:
        return isinstance(path, (str, os.PathLike)) and str(path).lower().endswith(extension)

    if bufferModel is not None:
        return (bufferConfig, bufferModel) if is_caffe(model or framework) else None
    if is_caffe(model):  # readNet(framework, bufferModel, bufferConfig)
        return bufferConfig if framework is None else framework, config
    if ends(model, ".prototxt") or ends(config, ".caffemodel"):
        return model, config
    if ends(model, ".caffemodel") or ends(config, ".prototxt") or is_caffe(framework):
        return config, model
    return None


def readNet(*arguments: Any, **keywords: Any) -> Net:
    """readNet(model, config), in either order; or readNet("caffe", bufferModel, bufferConfig)."""
    files = caffes_files(*arguments, **keywords)
    if files is None:
        raise error('caffe.dnn reads a .caffemodel and its .prototxt; or give framework="caffe"')
    return readNetFromCaffe(
        None if isinstance(files[0], str) and not files[0] else files[0], files[1]
    )
