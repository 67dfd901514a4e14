"""OpenCV's Model classes, which wrap a net in its preprocessing. They need cv2 for that."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..net import Array
from .net import Net, readNet
from .opencv import cv2, error

if TYPE_CHECKING:
    from typing_extensions import Self


def _scalar(values: Any) -> tuple[float, ...]:
    return (*map(float, np.ravel(values)), 0, 0, 0)[:4]


class Model:
    """Model(net), or Model(weights, prototxt). At first the input has the size in the file."""

    def __init__(self, model: Any = None, config: Any = "", network: Net | None = None) -> None:
        if not cv2:
            raise error("the Model classes need OpenCV: pip install opencv-python-headless")
        model = network or model
        self._net = model if isinstance(model, Net) else readNet(model, config)
        self._outputs: Sequence[str] = self._net.getUnconnectedOutLayersNames()
        shape = next(iter(self._net._definition.inputs.values()), ())
        self.setInputParams(size=shape[:1:-1] if len(shape) == 4 else (0, 0))

    def setInputParams(
        self,
        scale: Any = 1.0,
        size: Sequence[int] = (0, 0),
        mean: Any = 0,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        self.setInputScale(scale).setInputSize(size).setInputMean(mean)
        self.setInputSwapRB(swapRB).setInputCrop(crop)

    def setInputSize(self, width: Any = 0, height: Any = None, size: Any = None) -> "Self":
        """A width and a height, or a pair of them."""
        pair = size if size is not None else width if height is None else (width, height)
        self._size = tuple(map(int, pair))
        return self

    def setInputMean(self, mean: Any) -> "Self":
        self._mean = _scalar(mean)
        return self

    def setInputScale(self, scale: Any) -> "Self":
        """One for all channels, or one for each."""
        factors = _scalar(scale)
        self._scale = factors if any(factors[1:]) else factors[:1] * 4
        return self

    def setInputSwapRB(self, swapRB: bool) -> "Self":
        self._swaps = bool(swapRB)
        return self

    def setInputCrop(self, crop: bool) -> "Self":
        self._crops = bool(crop)
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> "Self":
        self._outputs = tuple(outNames)
        return self

    def setPreferableBackend(self, backendId: int) -> "Self":
        self._net.setPreferableBackend(backendId)
        return self

    def setPreferableTarget(self, targetId: int) -> "Self":
        self._net.setPreferableTarget(targetId)
        return self

    def enableTF32(self, useTF32: bool) -> "Self":
        self._net.enableTF32(useTF32)
        return self

    def enableWinograd(self, useWinograd: bool) -> "Self":
        self._net.enableWinograd(useWinograd)
        return self

    def predict(self, frame: Any, outs: Any = None) -> tuple[Array, ...]:
        if min(self._size) <= 0:
            raise error("the input's size is not known; call setInputSize(width, height)")
        mode = cv2.dnn.DNN_PMODE_CROP_CENTER if self._crops else cv2.dnn.DNN_PMODE_NULL
        params = cv2.dnn.Image2BlobParams(self._scale, self._size, self._mean, self._swaps)
        params.paddingmode = mode
        self._net.setInput(cv2.dnn.blobFromImageWithParams(frame, params))
        if self._has_image_info():  # The value of the scale is OpenCV's.
            self._net.setInput(np.array([[self._size[1], self._size[0], 1.6]]), "im_info")
        return tuple(self._net.forward(self._outputs))

    def _has_image_info(self) -> bool:
        return "im_info" in self._net._definition.inputs

    def _only_output(self, frame: Any) -> Array:
        if len(self._outputs) != 1:
            raise error(f"choose one of the outputs {self._outputs} with setOutputNames()")
        return self.predict(frame)[0]


def _size_of(frame: Any) -> tuple[int, ...]:
    """The width and height of an array or a UMat."""
    return tuple((frame.get() if hasattr(frame, "get") else frame).shape[1::-1])


class ClassificationModel(Model):
    _applies_softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> "ClassificationModel":
        self._applies_softmax = bool(enable)
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._applies_softmax

    def classify(self, frame: Any) -> tuple[int, float]:
        """The best class and its score."""
        scores = self._only_output(frame).ravel()
        best = int(scores.argmax())
        if self._applies_softmax:
            return best, float(1 / np.exp(scores - scores[best]).sum())
        return best, float(scores[best])


class DetectionModel(Model):
    _across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> "DetectionModel":
        self._across_classes = bool(value)
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    def detect(
        self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0
    ) -> tuple[Any, Any, Any]:
        """Classes, scores, and boxes as left, top, width and height; or three empty tuples.

        As in OpenCV, the only suppression is the DetectionOutput layer's own.
        """
        kind = self._net.getLayer(len(self._net.getLayerNames())).type
        if kind != "DetectionOutput":
            raise error(f"a DetectionModel needs a net that ends in DetectionOutput, not in {kind}")
        rows = np.concatenate([output.reshape(-1, 7) for output in self.predict(frame)])
        rows = rows[rows[:, 2] >= np.float32(confThreshold)]
        if not len(rows):
            return (), (), ()
        size = np.array(self._size if self._has_image_info() else _size_of(frame), np.int32)
        # Corners that span over two pixels each way are in pixels. Others are shares of the frame.
        corners = rows[:, 3:].astype(np.int32)
        are_shares = (corners[:, 2:] - corners[:, :2] <= 1).any(axis=1)
        corners[are_shares] = rows[are_shares, 3:] * np.tile(size, 2).astype(np.float32)
        starts = np.clip(corners[:, :2], 0, size - 1)
        sides = np.clip(corners[:, 2:] - corners[:, :2] + 1, 1, size - starts)
        return rows[:, 1].astype(np.int32), rows[:, 2].copy(), np.hstack([starts, sides])


class SegmentationModel(Model):
    def segment(self, frame: Any, mask: Any = None) -> NDArray[np.uint8]:
        """The best class of each cell of the first output."""
        return np.asarray(self.predict(frame)[0][0].argmax(axis=0), np.uint8)


class KeypointsModel(Model):
    def estimate(self, frame: Any, thresh: float = 0.5) -> Array:
        """The peak of each heat map but the last, in the frame's pixels. Below `thresh` it is -1."""
        output = self._only_output(frame)
        if output.ndim != 4:  # It holds the points themselves.
            return output[0, :, :2]
        _, count, height, width = output.shape
        maps = output[0, :-1].reshape(count - 1, height * width)
        cells = np.stack(np.divmod(maps.argmax(axis=1), width)[::-1], axis=1).astype(np.float32)
        steps = np.divide(_size_of(frame), (width, height), dtype=np.float32)
        points = np.trunc(cells * steps)
        return np.where(maps.max(axis=1, keepdims=True) > thresh, points, np.float32(-1))
