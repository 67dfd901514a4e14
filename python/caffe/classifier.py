"""Classifying whole images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import TEST, io
from .net import Array, Net, Path
from .preprocessing import Preprocessing, input_layer


class ImageNetwork(Net):
    """A trained net whose first input takes images through a Transformer.

    Given no mean, scales or swap, it takes those of the file's Input layer, if that has any.
    """

    def __init__(
        self,
        model_file: Path,
        pretrained_file: Path,
        mean: ArrayLike | None,
        input_scale: float | None,
        raw_scale: float | None,
        channel_swap: Sequence[int] | None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        if not self.inputs:
            raise ValueError(f"{model_file} has no Input layer; give the deploy net")
        name = self.inputs[0]
        shape = self.blobs[name].shape
        self.crop_dims = np.array(shape[2:])
        self.transformer = io.Transformer({name: shape})
        self.transformer.set_transpose(name, (2, 0, 1))
        self._preprocessing = None
        layer = input_layer(self)
        settings = "transform_param", "data_param", "image_data_param"
        is_told = any(x is not None for x in (mean, input_scale, raw_scale, channel_swap))
        if not is_told and any(map(layer.HasField, settings)):
            self._preprocessing = steps = Preprocessing(layer, shape[1:])
            raw_scale = 255
            channel_swap = (2, 1, 0) if shape[1] == 3 and not steps.rgb else None
            self.transformer.mean[name] = steps.mean
            self.transformer.input_scale[name] = steps.scale
        if mean is not None:
            self.transformer.set_mean(name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(name, channel_swap)

    def _score(self, images: Sequence[NDArray[Any]] | NDArray[Any]) -> Array:
        name = self.inputs[0]
        batch = np.array([self.transformer.preprocess(name, image) for image in images])
        return self.forward_all(None, **{name: batch})[self.outputs[0]]


class Classifier(ImageNetwork):
    """Resizes each image to `image_dims`, and classifies crops of the input's size.

    Without `image_dims`, a file whose preprocessing is applied also says how to resize.
    """

    def __init__(
        self,
        model_file: Path,
        pretrained_file: Path,
        image_dims: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.image_dims = self.crop_dims.tolist() if image_dims is None else image_dims
        self._default_dims = list(self.image_dims) if image_dims is None else None

    def _before_crop(self, image: NDArray[Any]) -> Array:
        if self._preprocessing and list(self.image_dims) == self._default_dims:
            return self._preprocessing.before_crop(image)
        return io.resize_image(image, self.image_dims)

    def predict(self, inputs: Sequence[NDArray[Any]], oversample: bool = True) -> Array:
        """Scores H x W x C images: by the mean of ten crops, or else by the centre."""
        images = [self._before_crop(image) for image in inputs]
        crops = io.oversample(images, self.crop_dims.tolist())
        if not oversample:
            return self._score(crops[4::10])
        return np.asarray(self._score(crops).reshape(len(images), 10, -1).mean(axis=1))
