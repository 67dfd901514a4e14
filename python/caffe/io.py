"""Arrays to and from Caffe's messages, and images made ready for a net."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .net import Array, Path
from .proto import caffe_pb2


def blobproto_to_array(blob: Any, return_diff: bool = False) -> NDArray[np.float64]:
    values = blob.double_diff or blob.diff if return_diff else blob.double_data or blob.data
    if not values and not return_diff:  # NVCaffe's bytes, if any.
        values = np.frombuffer(blob.raw_data, f"<f{8 >> blob.raw_data_type}")
    axes = ("num", "channels", "height", "width")
    shape = [getattr(blob, a) for a in axes] if any(map(blob.HasField, axes)) else blob.shape.dim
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


def load_image(filename: Path, color: bool = True) -> Array:
    """H x W x 3 in RGB order, or without `color` H x W x 1, with values from 0 to 1."""
    from PIL import Image

    with Image.open(filename) as image:
        if image.mode.startswith("I"):  # Grey, of 16 bits.
            pixels = np.repeat(np.asarray(image)[..., None], 3, axis=2) / 65535
        else:
            pixels = np.asarray(image.convert("RGB")) / 255
    if not color:
        pixels = pixels @ np.array([[0.2125], [0.7154], [0.0721]])  # As scikit-image weighs them.
    return np.asarray(pixels, np.float32)


def _mirrored(image: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    """Those rows of an image that is reflected about its first and last."""
    period = max(2 * len(image) - 2, 1)
    rows = rows.astype(int) % period
    return np.asarray(image[np.minimum(rows, period - rows)])


def _resize_rows(image: NDArray[Any], size: int, order: int, is_picture: bool) -> NDArray[Any]:
    ratio = len(image) / size
    if is_picture and ratio > 1:
        deviation = (ratio - 1) / 2
        radius = int(4 * deviation + 0.5)
        offsets, rows = np.arange(-radius, radius + 1), np.arange(len(image))
        weights = np.exp(-0.5 * (offsets / deviation) ** 2)
        blurred = np.zeros(image.shape)
        for offset, weight in zip(offsets, weights / weights.sum()):
            blurred += weight * _mirrored(image, rows + offset)
        image = blurred
    at = (
        (np.arange(size) + 0.5) * ratio - 0.5
        if is_picture
        else np.linspace(0, len(image) - 1, size)
    )
    if order == 0:
        return _mirrored(image, np.floor(at + 0.5))
    below = np.floor(at)
    share = (at - below)[:, None, None]
    return np.asarray((1 - share) * _mirrored(image, below) + share * _mirrored(image, below + 1))


def resize_image(im: NDArray[Any], new_dims: Sequence[int], interp_order: int = 1) -> Array:
    """Resizes H x W x C, by nearest neighbour (order 0) or bilinearly (1).

    As in Caffe, an image of 1 or 3 channels is resized as scikit-image does it (centres aligned,
    and blurred before it shrinks), and any other as SciPy's zoom does (corners aligned).
    """
    if interp_order not in (0, 1):
        raise ValueError(f"interp_order must be 0 or 1, not {interp_order}")
    if im.ndim != 3:
        raise ValueError(f"an image must be height x width x channels, not {im.shape}")
    for size in new_dims[:2]:
        im = _resize_rows(im, int(size), interp_order, im.shape[2] in (1, 3)).swapaxes(0, 1)
    return np.ascontiguousarray(im, np.float32)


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
        self.input_scale: dict[str, float] = {}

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
        """One value for each channel, or a C x H x W image, which is resized if need be."""
        shape, values = self._shape(in_), np.asarray(mean)
        planes = values[:, None, None] if values.ndim == 1 else values
        planes = planes[None] if planes.ndim == 2 else planes
        if planes.ndim != 3 or len(planes) != shape[0]:
            raise ValueError(f"a mean of shape {values.shape} does not fit an input of {shape}")
        if values.ndim > 1 and planes.shape != shape:
            planes = resize_image(planes.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = planes

    def set_input_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.input_scale[in_] = scale
