"""The preprocessing of `classify` as ONNX ops, for pictures of any size."""

from pathlib import Path
from typing import Any

import numpy as np

from .._caffe import Error
from ..io import blobproto_to_array
from ..net import Array
from ..proto import caffe_pb2
from .graph import Graph


def _mean_image(path: str) -> Array:
    values = blobproto_to_array(caffe_pb2.BlobProto.FromString(Path(path).read_bytes()))
    return np.asarray(values.reshape(values.shape[-3:]), np.float32)


def _bicubic(g: Graph, d: str) -> str:
    """Pillow's kernel of a distance d: 1.5 d^3 - 2.5 d^2 + 1 up to 1, then (2 - d)^2 (1 - d) / 2."""
    near, left = g.Min(d, 1.0), g.Relu(g.affine(d, -1, 2))
    inner = g.affine(g.Mul(g.Mul(near, near), g.affine(near, 1.5, -2.5)), 1, 1)
    return g.Add(inner, g.Mul(g.Mul(left, left), g.affine(g.Max(d, 1.0), -0.5, 0.5)))


def _filter(g: Graph, side: str, resized: str, count: int, kind: str) -> str:
    """[count, side]: resizes an axis and keeps its central cells, which are 0 beyond its ends.

    It is a matrix, since OpenCV's Resize cannot smooth. "STRETCH" does not smooth.
    """
    first = g.Floor(g.affine(resized, 0.5, -count / 2))
    places = g.Add(first, np.arange(count)[:, None] + 0.5)
    step = g.Div(side, resized)
    cells = g.Add(g.Range(0.0, g.Reshape(side, np.array([], int)), 1.0), 0.5)
    distance = g.Abs(g.Sub(g.Mul(places, step), cells))
    if kind != "STRETCH":
        distance = g.Div(distance, g.Max(step, 1.0))
    weights = _bicubic(g, distance) if kind == "BICUBIC" else g.Relu(g.affine(distance, -1, 1))
    is_inside = g.Clip(g.affine(g.Min(places, g.Sub(resized, places)), 1, 0.5), 0.0, 1.0)
    return g.Mul(weights, g.Div(is_inside, g.Max(g.ReduceSum(weights, [1]), 1e-6)))


def _bytes(g: Graph, x: str) -> str:
    return g.Floor(g.Clip(g.Add(x, 0.5), 0.0, 255.0))


def _resampled(g: Graph, x: str, sides: Any, resized: Any, size: Any, kind: str) -> str:
    rows, columns = (_filter(g, *axis, kind) for axis in zip(sides, resized, size))
    y = g.MatMul(x, g.Transpose(columns, perm=[1, 0]))
    return _bytes(g, g.MatMul(rows, _bytes(g, y) if kind == "BICUBIC" else y))  # As Pillow does.


def _sized(g: Graph, x: str, layer: Any, size: tuple[int, ...], stored: Any, whole: bool) -> str:
    """By the table in docs/models.md. `stored` is the size of the mean image, if there is one."""
    p, listed = layer.transform_param, layer.image_data_param
    kind = p.Interpolation.Name(p.interpolation)
    sides = [g.floats(g.size(x, axis)) for axis in (2, 3)]
    shorter: Any = p.resize or (size[0] if p.HasField("random_resized_crop") else 0)
    if whole:
        resized = [g.value([float(n)]) for n in size]
        return _resampled(g, x, sides, resized, size, kind if shorter else "STRETCH")
    if listed.new_height or not (shorter or (p.crop_size and not stored)):
        stretched = [listed.new_height, listed.new_width]
        stretched = stretched if listed.new_height else [n - 2 * p.pad for n in stored or size]
        resized = [g.value([float(n)]) for n in stretched]
        if not shorter:
            return _resampled(g, x, sides, resized, size, "STRETCH")
        x, sides = _resampled(g, x, sides, resized, stretched, "STRETCH"), resized
    least = g.Min(*sides)
    if not shorter:
        padded, most = g.affine(least, 1, 2 * p.pad), 1e9 if listed.source else 1.5 * size[0]
        fits = g.Equal(g.Clip(padded, float(size[0]), most), padded)
        shorter = g.Where(fits, least, [float(size[0] * 8 // 7)])
    shorter = g.value(shorter if isinstance(shorter, str) else [float(shorter)])
    resized = [g.Floor(g.Div(g.Mul(side, shorter), least)) for side in sides]
    return _resampled(g, x, sides, resized, size, kind)


def preprocessed(g: Graph, x: str, layer: Any, shape: tuple[int, ...], whole: bool) -> str:
    """The input of a net, from B, G, R pixels of 0 to 255. A `whole` picture is never cropped."""
    p, size = layer.transform_param, shape[2:]
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise Error(f"preprocessing is for pictures of 1 or 3 channels, but the input is {shape}")
    if p.resize_param.resize_mode != p.resize_param.WARP:
        raise Error("of the modes of resize_param, only WARP can be put in the graph")
    mean = _mean_image(p.mean_file) if p.mean_file else np.reshape(p.mean_value or 0.0, (-1, 1, 1))
    y = _sized(g, x, layer, size, mean.shape[1:] if p.mean_file else (), whole)
    if p.mean_file:
        top, left = ((whole_side - side) // 2 for whole_side, side in zip(mean.shape[1:], size))
        mean = mean[:, top : top + size[0], left : left + size[1]]
    if layer.data_param.rgb and shape[1] == 3:
        y = g.Gather(y, [2, 1, 0], axis=1)
    return g.Mul(g.Sub(y, mean[None]), p.scale / np.reshape(p.std_value or 1.0, (1, -1, 1, 1)))
