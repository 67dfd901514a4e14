"""Post-training quantisation: the levels of a net's blobs, and its weights as bytes."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .net import Array, Net
from .proto import caffe_pb2

_BLOCKS = {"Convolution": "convolution_param", "InnerProduct": "inner_product_param"}
_SAMPLES = 2**20  # Of a blob's values, from all the pictures together.


def as_bytes(weights: Array) -> tuple[NDArray[np.int8], Array]:
    """Each output's weights in 127ths of their largest, and that unit. The engine rounds alike."""
    rows = weights.reshape(len(weights), -1)
    units = np.maximum(np.abs(rows).max(axis=1) / np.float32(127), np.finfo(np.float32).tiny)
    return np.rint(rows / units[:, None]).astype(np.int8).reshape(weights.shape), units


def best_levels(values: Array) -> tuple[float, int]:
    """The scale and zero point of the least squared error, which may clip the rarest values."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    counts, edges = np.histogram(values[values != 0], 1024, (low, high))
    centres, shares = (edges[1:] + edges[:-1]) / 2, np.linspace(1, 0.25, 31)
    lows, highs = (ends.reshape(-1, 1) for ends in np.meshgrid(low * shares, high * shares))
    errors = (centres - np.clip(centres, lows, highs)) ** 2 + ((highs - lows) / 255) ** 2 / 12
    best = np.argmin(errors @ counts)
    scale = max((highs[best, 0] - lows[best, 0]) / 255, 1e-30)
    return scale, round(-lows[best, 0] / scale)


@dataclass(eq=False)
class Rounding:
    """A Quantize layer, and the convolutions and InnerProducts that read its top."""

    layer: Any
    readers: list[Any] = field(default_factory=list)
    wide_readers: list[Any] = field(default_factory=list)  # Those whose weights stay floats.
    source: "Rounding | None" = None  # That before a max pooling, whose levels this one keeps.

    @property
    def blob(self) -> str:
        return str(self.layer.bottom[0])


class Quantizer:
    """Of a deployed net with its weights."""

    def __init__(self, net: Net) -> None:
        self.net = net
        self.param = caffe_pb2.NetParameter.FromString(net._native.with_quantizers())
        self.param.ClearField("state")
        self.roundings: list[Rounding] = []
        self._means: dict[str, Any] = {}  # Of the inputs of a layer, by channel.
        rounded: dict[str, Rounding] = {}
        for layer in self.param.layer:
            before = rounded.get(layer.bottom[0]) if layer.bottom else None
            if before and layer.type in _BLOCKS:
                readers = before.readers if self._has_byte_weights(layer) else before.wide_readers
                readers.append(layer)
            for top in layer.top:
                rounded.pop(top, None)
            if layer.type == "Quantize":
                self.roundings.append(Rounding(layer, source=before))
                rounded[layer.top[0]] = self.roundings[-1]
            elif before and layer.type == "Pooling" and layer.pooling_param.pool == 0:
                rounded[layer.top[0]] = before

    def _has_byte_weights(self, layer: Any) -> bool:
        is_depthwise = 1 < layer.convolution_param.group == layer.convolution_param.num_output
        return not is_depthwise and not layer.inner_product_param.transpose

    def heads(self) -> list[str]:
        """The tops of the last products, which no other product reads."""
        feeding: set[str] = set()
        heads = []
        for layer in reversed(self.param.layer):
            if layer.type in _BLOCKS and feeding.isdisjoint(layer.top):
                heads.append(layer.top[0])
            if layer.type in _BLOCKS or not feeding.isdisjoint(layer.top):
                feeding.update(layer.bottom)
        return heads

    def calibrate(self, passes: Iterable[Mapping[str, Array]], count: int) -> None:
        """From the values of the roundings' blobs in fp32, for each of `count` pictures."""
        random = np.random.default_rng(0)
        samples: dict[Rounding, list[Array]] = {rounding: [] for rounding in self.roundings}
        means: dict[str, list[Array]] = {}
        for blobs in passes:
            for rounding in self.roundings:
                values = np.nan_to_num(blobs[rounding.blob], posinf=0, neginf=0)
                samples[rounding].append(random.choice(values.ravel(), _SAMPLES // count + 1))
                for layer in rounding.readers:
                    shape = self.net.params[layer.name][0].shape
                    channels = shape[1] * layer.convolution_param.group
                    pixels = math.prod(values.shape[values.ndim - len(shape) + 2 :])
                    mean = values.reshape(-1, channels, pixels).mean(axis=(0, 2))
                    means.setdefault(layer.name, []).append(mean)
        self._means = {name: np.mean(each, axis=0) for name, each in means.items()}
        for rounding in self.roundings:
            settings = rounding.layer.quantize_param
            if rounding.source:
                settings.CopyFrom(rounding.source.layer.quantize_param)
            else:
                settings.scale, settings.zero_point = best_levels(np.concatenate(samples[rounding]))

    def definition(self, kept: Collection[Rounding]) -> Any:
        """The net with only these of its Quantize layers."""
        dropped = {x.layer.name: x for x in self.roundings if x not in kept}
        renamed = {x.layer.top[0]: x.blob for x in dropped.values()}
        layers = (x for x in self.param.layer if x.type != "Quantize" or x.name not in dropped)
        param = caffe_pb2.NetParameter(name=self.param.name, layer=layers)
        for layer in param.layer:
            layer.bottom[:] = [renamed.get(name, name) for name in layer.bottom]
        return param

    def stored(self, kept: Collection[Rounding]) -> tuple[Any, Any]:
        """That definition and its weights, with biases that make up for the weights' rounding."""
        param, weights = self.definition(kept), caffe_pb2.NetParameter(name=self.param.name)
        narrow = {layer.name for rounding in kept for layer in rounding.readers}
        for layer in param.layer:
            arrays = [blob.data for blob in self.net.params.get(layer.name, [])]
            blobs = weights.layer.add(name=layer.name, type=layer.type).blobs
            if layer.name in narrow:
                levels, units = as_bytes(wide := arrays.pop(0))
                shape = {"dim": wide.shape}
                blobs.add(shape=shape, int8_data=levels.tobytes(), int8_scale=units.tolist())
                if not any(spec.name for spec in layer.param):  # A shared bias serves other inputs.
                    rounded = levels.reshape(len(wide), -1) * units[:, None]
                    arrays = [sum(arrays, self._lost(layer, wide - rounded.reshape(wide.shape)))]
                    getattr(layer, _BLOCKS[layer.type]).ClearField("bias_term")
            for array in arrays:
                blobs.add(shape={"dim": array.shape}, data=array.ravel().tolist())
        return param, weights

    def _lost(self, layer: Any, errors: Array) -> Array:
        """The mean of each output that these errors of its weights take away."""
        groups = layer.convolution_param.group
        sums = errors.reshape(groups, len(errors) // groups, errors.shape[1], -1).sum(axis=3)
        return np.ravel(sums @ self._means[layer.name].reshape(groups, -1, 1))
