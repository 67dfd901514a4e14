"""What the settings in a deploy file's Input layer say is done to a picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import io
from .net import Array, Net
from .proto import caffe_pb2


def input_layer(net: Net) -> Any:
    """The LayerParameter of the layer that has the net's first input."""
    index = [layer.type for layer in net.layers].index("Input")
    return caffe_pb2.LayerParameter.FromString(net._native.layer_params()[index])


class Preprocessing:
    """The steps of Predictor and `caffe classify`, for an input of shape C x H x W.

    A picture of 0 to 255 is stretched to `stretch` if that is set, scaled to `shorter_side()`,
    padded by `pad`, and cropped at offsets of (size - crop) // 2. Then it is (x - mean) * scale.
    """

    def __init__(self, layer: Any, shape: Sequence[int]) -> None:
        transform, listed = layer.transform_param, layer.image_data_param
        channels, height, width = shape
        self.crop = height, width
        self.rgb: bool = layer.data_param.rgb and channels == 3
        self.pad: int = transform.pad
        self.bicubic: bool = transform.interpolation == transform.BICUBIC
        self.resize: int = transform.resize or height * transform.HasField("random_resized_crop")
        self.crops_any_size: bool = listed.HasField("source")

        def for_channels(values: Sequence[float]) -> Array:
            return np.broadcast_to(np.array(values, np.float32), channels).reshape(-1, 1, 1)

        self.scale = transform.scale / for_channels(transform.std_value or [1])
        self.mean = for_channels(transform.mean_value or [0])
        size = None if transform.crop_size else (height - 2 * self.pad, width - 2 * self.pad)
        if transform.HasField("mean_file"):
            blob = caffe_pb2.BlobProto.FromString(Path(transform.mean_file).read_bytes())
            mean = io.blobproto_to_array(blob).astype(np.float32)
            size = mean.shape[-2], mean.shape[-1]
            mean = np.pad(mean.reshape(channels, *size), [(0, 0)] + [(self.pad, self.pad)] * 2)
            top, left = (mean.shape[1] - height) // 2, (mean.shape[2] - width) // 2
            self.mean = mean[:, top : top + height, left : left + width]
        self.stretch: tuple[int, int] | None = None if self.resize else size
        if listed.new_height:
            self.stretch = listed.new_height, listed.new_width

    def shorter_side(self, height: int, width: int) -> int:
        """What that side of a picture is scaled to, or 0 if the picture is left as it is."""
        side, crop = min(height, width) + 2 * self.pad, self.crop[0]
        fits = self.stretch or (side >= crop and (self.crops_any_size or 2 * side <= 3 * crop))
        return self.resize or (0 if fits else crop * 8 // 7)

    def before_crop(self, image: Array) -> Array:
        """An H x W x C picture of 0 to 1, stretched, scaled and padded."""
        from PIL import Image

        planes = [Image.fromarray(x) for x in np.asarray(image, np.float32).transpose(2, 0, 1)]
        if self.stretch:  # Unlike resize(), transform() does not antialias. Nor does Caffe.
            box, size = (0, 0, *planes[0].size), self.stretch[::-1]
            extent, bilinear = Image.Transform.EXTENT, Image.Resampling.BILINEAR
            planes = [plane.transform(size, extent, box, bilinear) for plane in planes]
        width, height = planes[0].size
        if side := self.shorter_side(height, width):
            size = width * side // min(height, width), height * side // min(height, width)
            kind = Image.Resampling.BICUBIC if self.bicubic else Image.Resampling.BILINEAR
            planes = [plane.resize(size, kind) for plane in planes]
        resized = np.stack([np.asarray(plane) for plane in planes], axis=2).clip(0, 1)
        return np.pad(resized, [(self.pad, self.pad)] * 2 + [(0, 0)])
