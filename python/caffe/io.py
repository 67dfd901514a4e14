"""Arrays to and from Caffe's messages, and images made ready for a net."""

import math
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .net import Array, Path
from .proto import caffe_pb2


def blobproto_to_array(blob: Any, return_diff: bool = False) -> NDArray[np.float64]:
    values = blob.double_diff or blob.diff if return_diff else blob.double_data or blob.data
    if not values and not return_diff:  # NVCaffe's bytes, if any.
        values = np.frombuffer(blob.raw_data, f"<f{8 >> blob.raw_data_type}")
    if blob.int8_scale and not return_diff:
        levels = np.frombuffer(blob.int8_data, np.int8).reshape(len(blob.int8_scale), -1)
        values = levels * np.array(blob.int8_scale, np.float32)[:, None]
    axes = ("num", "channels", "height", "width")
    old_shape = [getattr(blob, axis) if blob.HasField(axis) else 1 for axis in axes]
    shape = old_shape if any(map(blob.HasField, axes)) else blob.shape.dim
    return np.array(values, np.float64).reshape(tuple(shape))


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> Any:
    blob = caffe_pb2.BlobProto(data=np.ravel(arr).tolist())
    blob.shape.dim.extend(np.shape(arr))
    if diff is not None:
        blob.diff.extend(np.ravel(diff).tolist())
    return blob


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    blobs = [array_to_blobproto(array) for array in arraylist]
    return bytes(caffe_pb2.BlobProtoVector(blobs=blobs).SerializeToString())


def blobprotovector_str_to_arraylist(serialized: bytes) -> list[NDArray[np.float64]]:
    return [blobproto_to_array(b) for b in caffe_pb2.BlobProtoVector.FromString(serialized).blobs]


def array_to_datum(arr: NDArray[Any], label: int | None = None) -> Any:
    """From C x H x W. An array of uint8 is stored as bytes, any other as floats."""
    if arr.ndim != 3:
        raise ValueError(f"a Datum needs an array of channels x height x width, not {arr.shape}")
    datum = caffe_pb2.Datum(channels=arr.shape[0], height=arr.shape[1], width=arr.shape[2])
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        datum.float_data.extend(arr.ravel().tolist())
    if label is not None:
        datum.label = label
    return datum


def datum_to_array(datum: Any) -> NDArray[Any]:
    if datum.encoded:
        raise ValueError(
            "this Datum holds an image file; give io.BytesIO(datum.data) to load_image"
        )
    shape = datum.channels, datum.height, datum.width
    if datum.data:
        return np.frombuffer(datum.data, np.uint8).reshape(shape).copy()
    return np.array(datum.float_data, np.float64).reshape(shape)


def load_image(filename: Path | BinaryIO, color: bool = True) -> Array:
    """H x W x 3 in RGB order, or without `color` H x W x 1, from a file or a web address.

    Integers are scaled to run from 0 to 1, and floats keep their values. The image is turned as
    its EXIF says.
    """
    from PIL import Image, ImageOps

    source = filename
    if isinstance(filename, str) and filename.startswith(("http://", "https://")):
        from urllib.request import urlopen

        with urlopen(filename, timeout=60) as response:
            source = BytesIO(response.read())
    with Image.open(source) as stored:
        is_deep = any(";16" in str(tile[3]) for tile in stored.tile)
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # Grey, of 16 bits or more.
        pixels = np.repeat(np.asarray(image)[..., None], 3, axis=2)
        pixels = pixels / (1 if image.mode == "F" else 65535)
    else:
        pixels = np.asarray(image.convert("RGB")) / 255
        if is_deep and pixels.max() < 16 / 255:
            raise ValueError(
                f"{filename} has 16-bit colours under 4096, of which Pillow reads only the high "
                "bytes; read it with cv2.imread and cv2.IMREAD_UNCHANGED"
            )
    if not color:
        pixels = pixels @ np.array([[0.2125], [0.7154], [0.0721]])  # As scikit-image weighs them.
    return np.asarray(pixels, np.float32)


def _mirrored(image: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """Those rows of an image that is reflected about its first and last."""
    period = max(2 * len(image) - 2, 1)
    rows = rows.astype(int) % period
    return np.asarray(image[np.minimum(rows, period - rows)])


def _blurred(image: NDArray[Any], ratio: float) -> NDArray[Any]:
    """Blurs across the rows of an image that is about to have `ratio` times fewer."""
    if ratio <= 1:
        return image
    deviation = (ratio - 1) / 2
    radius = int(4 * deviation + 0.5)
    offsets, rows = np.arange(-radius, radius + 1), np.arange(len(image))
    weights = np.exp(-0.5 * (offsets / deviation) ** 2)
    blurred = np.zeros(image.shape)
    for offset, weight in zip(offsets, weights / weights.sum()):
        blurred += weight * _mirrored(image, rows + offset)
    return blurred


def _b_spline(x: NDArray[Any], order: int) -> NDArray[Any]:
    terms = [
        (-1) ** k * math.comb(order + 1, k) * np.maximum((order + 1) / 2 - k - abs(x), 0) ** order
        for k in range(order + 1)
    ]
    return np.asarray(np.sum(terms, axis=0) / math.factorial(order))


def _catmull_rom(x: NDArray[Any]) -> NDArray[Any]:
    x = abs(x)
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return np.asarray(np.where(x < 1, near, far))


def _spline_coefficients(image: NDArray[Any], order: int) -> NDArray[Any]:
    """The rows whose B-spline passes through those of the reflected image, which is periodic."""
    period = max(2 * len(image) - 2, 1)
    spectrum = np.fft.rfft(_mirrored(image, np.arange(period)).astype(float), axis=0)
    taps = np.arange(-2, 3)
    angles = 2 * np.pi / period * np.outer(np.arange(len(spectrum)), taps)
    gains = np.cos(angles) @ _b_spline(taps, order)
    return np.fft.irfft(spectrum / gains[:, None, None], period, axis=0)[: len(image)]


def _resize_rows(image: NDArray[Any], size: int, order: int, is_picture: bool) -> NDArray[Any]:
    ratio = len(image) / size
    at = (
        (np.arange(size) + 0.5) * ratio - 0.5
        if is_picture
        else np.linspace(0, len(image) - 1, size)
    )
    if order == 0:
        return _mirrored(image, np.floor(at + 0.5))
    rows = np.floor(at - (order - 1) / 2) + np.arange(order + 1)[:, None]
    if order == 3 and is_picture:
        weights = _catmull_rom(rows - at)
    else:
        weights = _b_spline(rows - at, order)
        image = _spline_coefficients(image, order) if order > 1 else image
    return np.asarray(sum(w[:, None, None] * _mirrored(image, r) for w, r in zip(weights, rows)))


def resize_image(im: NDArray[Any], new_dims: Sequence[int], interp_order: int = 1) -> Array:
    """Resizes H x W x C: order 0 is nearest neighbour, 1 bilinear, 3 bicubic, and so on up to 5.

    As in Caffe, an image of 1 or 3 channels is resized as scikit-image does it (centres aligned,
    blurred before it shrinks, and kept within its range), and any other as SciPy's zoom does
    (corners aligned, and integers rounded).
    """
    if interp_order not in range(6):
        raise ValueError(f"interp_order must be from 0 to 5, not {interp_order}")
    if im.ndim != 3:
        raise ValueError(f"an image must be height x width x channels, not {im.shape}")
    is_picture, resized = im.shape[2] in (1, 3), im
    for axis, size in enumerate(new_dims[:2]):
        if is_picture:
            resized = _blurred(resized.swapaxes(0, axis), im.shape[axis] / size).swapaxes(0, axis)
    least, most = resized.min(), resized.max()
    for size in new_dims[:2]:
        resized = _resize_rows(resized, int(size), interp_order, is_picture).swapaxes(0, 1)
    if is_picture and interp_order > 1:
        resized = resized.clip(least, most)
    if not is_picture and np.issubdtype(im.dtype, np.integer):
        resized = np.floor(resized + 0.5).clip(np.iinfo(im.dtype).min, np.iinfo(im.dtype).max)
    return np.ascontiguousarray(resized, np.float32)


def oversample(images: Sequence[NDArray[Any]] | NDArray[Any], crop_dims: Sequence[int]) -> Array:
    """Ten crops of each H x W x C image: the four corners and the centre, and then their mirrors."""
    height, width = crop_dims
    crops = []
    for image in images:
        bottom, right = image.shape[0] - height, image.shape[1] - width
        if bottom < 0 or right < 0:
            raise ValueError(f"an image of shape {image.shape} has no crop of {height} x {width}")
        corners = (0, 0), (0, right), (bottom, 0), (bottom, right), (bottom // 2, right // 2)
        five = [image[y : y + height, x : x + width] for y, x in corners]
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


class Transformer:
    """Turns H x W x C images into a net's inputs, whose N x C x H x W shapes it is given."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, NDArray[Any]] = {}
        self.input_scale: dict[str, float | NDArray[Any]] = {}

    def _shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            raise ValueError(f"{name!r} is not one of the inputs {list(self.inputs)}")
        return tuple(self.inputs[name])[1:]

    def preprocess(self, in_: str, data: NDArray[Any]) -> Array:
        """Resizes, transposes, swaps channels, scales, subtracts the mean, and scales again."""
        size = self._shape(in_)[1:]
        image = data.astype(np.float32) if data.shape[:2] == size else resize_image(data, size)
        if in_ in self.transpose:
            image = image.transpose(self.transpose[in_])
        if in_ in self.channel_swap:
            image = image[list(self.channel_swap[in_])]
        image *= self.raw_scale.get(in_, 1)
        image -= self.mean.get(in_, 0)
        image *= self.input_scale.get(in_, 1)
        return image

    def deprocess(self, in_: str, data: NDArray[Any]) -> Array:
        """Undoes all of preprocess() but the resizing."""
        image = np.array(data, np.float32)
        image = image.reshape(image.shape[-len(self._shape(in_)) :])
        image /= self.input_scale.get(in_, 1)
        image += self.mean.get(in_, 0)
        image /= self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            image = image[np.argsort(self.channel_swap[in_])]
        if in_ in self.transpose:
            image = image.transpose(np.argsort(self.transpose[in_]).tolist())
        return image

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        if sorted(order) != list(range(len(self._shape(in_)))):
            raise ValueError(f"{order} is not an order of the axes of {self._shape(in_)}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        if len(order) != self._shape(in_)[0]:
            raise ValueError(f"{order} is not an order of {self._shape(in_)[0]} channels")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """One value for each channel, or an image of C x H x W or H x W, which is resized if need be."""
        shape, values = self._shape(in_), np.asarray(mean)
        planes = values[:, None, None] if values.ndim == 1 else values
        planes = planes[None] if planes.ndim == 2 else planes
        if planes.ndim != 3 or len(planes) != shape[0]:
            raise ValueError(f"a mean of shape {values.shape} does not fit an input of {shape}")
        if values.ndim > 1 and planes.shape != shape:
            planes = resize_image(planes.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = planes[0] if values.ndim == 2 else planes

    def set_input_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.input_scale[in_] = scale
