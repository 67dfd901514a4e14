"""Classifying windows of images, as R-CNN does."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import io
from .classifier import ImageNetwork
from .net import Array, Path


class Detector(ImageNetwork):
    """`context_pad` is how many pixels of the net's input show a window's surroundings."""

    def __init__(
        self,
        model_file: Path,
        pretrained_file: Path,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        super().__init__(model_file, pretrained_file, mean, input_scale, raw_scale, channel_swap)
        self.context_pad = context_pad

    def detect_windows(
        self, images_windows: Iterable[tuple[Path, Iterable[Sequence[int]]]]
    ) -> list[dict[str, Any]]:
        """Gives each (top, left, bottom, right) window's filename, window and prediction."""
        detections: list[dict[str, Any]] = []
        for filename, windows in images_windows:
            image, listed = io.load_image(filename), list(windows)
            if not listed:
                continue
            scores = self._score([self.crop(image, window) for window in listed])
            for window, prediction in zip(listed, scores):
                detections.append(
                    {"filename": filename, "window": window, "prediction": prediction}
                )
        return detections

    def crop(self, im: NDArray[Any], window: Sequence[int]) -> Array:
        """The window, with its context. What lies outside the image is the mean."""
        top, left, bottom, right = window
        if not self.context_pad:
            return im[top:bottom, left:right]
        sources, targets = [], []
        for low, high, extent, size in zip((top, left), (bottom, right), im.shape, self.crop_dims):
            half = (high - low + 1) / 2
            reach = half * size / (size - 2 * self.context_pad)
            first, last = round(low + half - reach), round(low + half + reach)
            scale = size / (last - first + 1)
            start = round(max(-first, 0) * scale)
            first, last = max(first, 0), min(last, extent)
            sources.append(slice(first, last))
            targets.append(slice(start, min(start + round((last - first + 1) * scale), size)))
        crop = self.transformer.deprocess(self.inputs[0], np.zeros((im.shape[2], *self.crop_dims)))
        crop[tuple(targets)] = io.resize_image(im[tuple(sources)], crop[tuple(targets)].shape[:2])
        return crop
