"""A trained model as a program uses it: pictures in, and named classes, boxes or arrays out."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _caffe
from .net import Array, Path

_TASKS = "classify", "detect", "segment", "arrays"


class Finding(NamedTuple):
    label: int
    name: str
    score: float  # From a segmenter, the class's share of the pixels.
    box: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2 in the picture's pixels.


class Prediction:
    """What was found in one picture. Its arrays are the caller's own."""

    height: int
    width: int
    scores: Array | None  # From a classifier: one for each class.
    mask: NDArray[np.uint16] | None  # From a segmenter: the class of each pixel.
    arrays: dict[str, Array]

    def __init__(self, names: Sequence[str], has_boxes: bool, fields: tuple[Any, ...]) -> None:
        self.height, self.width, self._found, self.scores, self.mask, self.arrays, error = fields
        self.error: str | None = error and error.decode(errors="backslashreplace")
        self._names, self._has_boxes = names, has_boxes

    @property
    def findings(self) -> list[Finding]:
        """The likeliest classes, the boxes, or the classes of the mask. The best is first."""
        return [
            Finding(row[0], self._names[row[0]], row[1], row[2:] if self._has_boxes else None)
            for row in self._found
        ]

    def __repr__(self) -> str:
        return f"Prediction({self.error or self.findings or list(self.arrays)!r})"


def _as_bytes(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    if pixels.size == 0 and len(pixels) > 0:
        raise ValueError(f"a picture of shape {pixels.shape[1:]} has no pixels")
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    if pixels.dtype.kind == "f" and ((pixels >= 0) & (pixels <= 1)).all():
        return np.ascontiguousarray(np.rint(pixels * 255), np.uint8)
    raise ValueError(
        f"the pixels are {pixels.dtype}; give uint8, or floats from 0 to 1, before any mean or scale"
    )


def _native_form(picture: Any, rgb: bool) -> Any:
    if isinstance(picture, (str, os.PathLike)):
        if not (path := os.fsencode(picture)) or b"\0" in path:
            raise ValueError(f"{picture!r} is not a file's name")
        return (path,)
    if isinstance(picture, (bytes, bytearray, memoryview)):
        return bytes(picture)
    if hasattr(picture, "getexif"):  # Pillow's.
        from PIL import ImageOps

        upright = ImageOps.exif_transpose(picture)
        picture = np.asarray(upright.convert("RGB"))[:, :, :: 1 if rgb else -1]
    pixels = np.asarray(picture)
    if pixels.ndim not in (2, 3):
        found = f"an array of shape {pixels.shape}" if pixels.ndim else type(picture).__name__
        raise ValueError(
            f"a picture is a path, a file's bytes, or an array of H x W or H x W x C, not {found}"
        )
    return _as_bytes(np.atleast_3d(pixels)[None])


class Predictor:
    """Applies the preprocessing of a deploy or training file, runs its net, and names the results.

    Any number of threads may call it at once, on one set of weights. Without `gpu` and `precision`,
    it keeps those that are set when it is made. docs/predicting.md explains the other options.
    """

    def __init__(
        self,
        model: Path,
        weights: Path = "",
        *,
        gpu: int | None = None,
        precision: str = "",
        top: int = 5,
        threshold: float = 0.5,
        labels: Path = "",
        blob: str = "",
        arrays: Sequence[str] = (),
        mean: Path | float | Sequence[float] = (),
        scale: float | None = None,
        rgb: bool = False,
        crop: bool = True,
        shape: Sequence[int] = (),
        level: int = 0,
        stages: Sequence[str] = (),
        keep_going: bool = False,
    ) -> None:
        options = _caffe.PredictorOptions()
        options.gpu = -1 if gpu is None else gpu
        options.precision, options.keep_going = precision, keep_going
        options.top, options.threshold, options.labels = top, threshold, os.fspath(labels)
        options.arrays, options.stages = (
            [x] if isinstance(x, str) else [*x] for x in (arrays, stages)
        )
        options.blob, options.shape, options.level = blob, [*shape], level
        options.scale, options.rgb, options.crop = scale or 0, rgb, crop
        if isinstance(mean, (str, os.PathLike)):
            options.mean_file = os.fspath(mean)
        else:
            options.mean = np.ravel(mean).astype(float).tolist()
        self._native = _caffe.NativePredictor(os.fspath(model), os.fspath(weights), options)
        self.task = _TASKS[self._native.task()]
        self.names = [name.decode(errors="backslashreplace") for name in self._native.names()]
        self.batch_size = self._native.batch_size()

    def predict(self, picture: Any, order: Literal["rgb", "bgr"] = "rgb") -> Prediction:
        """Takes a path, a file's bytes, a Pillow image, or an array whose channels are in `order`."""
        return self.predict_all([picture], order)[0]

    def predict_all(
        self, pictures: Iterable[Any], order: Literal["rgb", "bgr"] = "rgb"
    ) -> list[Prediction]:
        """The same for any number of pictures, which may be one array of N x H x W x C."""
        if order.lower() not in ("rgb", "bgr"):
            raise ValueError(f"the order of the channels is 'rgb' or 'bgr', not {order!r}")
        rgb = order.lower() == "rgb"
        shape = [*pictures.shape] if isinstance(pictures, np.ndarray) else []
        is_one_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
        if is_one_array or isinstance(pictures, (str, bytes, os.PathLike)):
            raise ValueError("predict_all takes several pictures; give one to predict, or a list")
        if len(shape) == 4:
            given = [_as_bytes(np.asarray(pictures))]
        else:
            given = [_native_form(picture, rgb) for picture in pictures]
        has_boxes = self.task == "detect"
        return [Prediction(self.names, has_boxes, x) for x in self._native.predict(given, rgb)]
