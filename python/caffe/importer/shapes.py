"""The ops that only move values."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from onnx import helper

from ..proto import caffe_pb2
from .arithmetic import mixed, squeezed
from .builder import Builder, Op, Value, imports, require, resized

_MOST_RUNS = 16  # Slices that a Concat joins. More would be unreadable, and no faster.


@imports("Identity")
def identity(b: Builder, op: Op) -> Value:
    return op.x


@imports("Cast", "CastLike")
def cast(b: Builder, op: Op) -> Value:
    kind = helper.tensor_dtype_to_np_dtype(op.source.types[op.node.outputs[0]])
    require(kind in (np.float32, np.float64), f"blobs hold float32, and not {kind}")
    return op.x


@imports("Dropout")
def dropout(b: Builder, op: Op) -> Value:
    require(not op.constant(2, "training_mode"), "it is random; export the model in eval mode")
    return op.x


@imports("Transpose")
def transpose(b: Builder, op: Op) -> Value:
    return op.x.transpose(op.get("perm", range(op.x.ndim)[::-1]))


@imports("Reshape")
def reshape(b: Builder, op: Op) -> Value:
    sizes = op.integers(1, "shape")
    require(all(op.shape), "its result is empty")
    require(math.prod(op.shape) == math.prod(op.x.shape), f"{op.x.shape} does not fit {op.shape}")
    return b.reshape(op.x, op.shape, sizes.index(-1) if -1 in sizes else None)


@imports("Flatten")
def flatten(b: Builder, op: Op) -> Value:
    x, axis = op.x, op.get("axis", 1)
    axis += x.ndim * (axis < 0)
    return b.replace_axes(b.replace_axes(x, axis, x.ndim, [-1]), 0, axis, [-1])


@imports("Squeeze")
def squeeze(b: Builder, op: Op) -> Value:
    ones = [axis for axis, size in enumerate(op.x.shape) if size == 1]
    return squeezed(b, op.x, [axis % op.x.ndim for axis in op.integers(1, "axes", ones)])


@imports("Unsqueeze")
def unsqueeze(b: Builder, op: Op) -> Value:
    y = op.x
    for axis in sorted(axis % len(op.shape) for axis in op.integers(1, "axes")):
        y = b.replace_axes(y, axis, axis, [1])
    return y


@imports("Concat")
def concat(b: Builder, op: Op) -> Value:
    return b.concat(op.inputs, op.get("axis") % len(op.shape))


@imports("Split")
def split(b: Builder, op: Op) -> list[Value]:
    op.constant(1, "split")
    axis = op.axis(0)
    sizes = [op.source.shapes[name][axis] for name in op.node.outputs]
    return b.split(op.x, axis, list(itertools.accumulate(sizes[:-1])))


def picked(b: Builder, x: Value, axis: int, cells: Sequence[int]) -> Value:
    """Those cells of an axis: slices of it joined, or else a product with a matrix of 0 and 1."""
    require(len(cells), "its result is empty")
    runs = np.split(np.array(cells), np.flatnonzero(np.diff(cells) != 1) + 1)
    if len(runs) <= _MOST_RUNS:
        return b.concat([b.cut(x, axis, int(run[0]), int(run[-1]) + 1) for run in runs], axis)
    if x.order[axis] == 0:
        shape = resized(x.blob_shape, 0, len(cells))
        return b.layer("BatchReindex", x, b.plain(np.array(cells)), shape=shape).transpose(x.order)
    require(len(cells) * x.shape[axis] <= 2**24, "it picks too many scattered cells")
    return mixed(b, x, axis, np.equal.outer(cells, np.arange(x.shape[axis])))


def _thinned(b: Builder, x: Value, steps: Sequence[int]) -> Value:
    """Every so many rows and columns of an image."""
    shape = (*x.blob_shape[:2], *(-(-n // step) for n, step in zip(x.blob_shape[2:], steps)))
    window = {"kernel_size": 1, "stride_h": steps[0], "stride_w": steps[1], "round_mode": "FLOOR"}
    return b.layer("Pooling", x, shape=shape, pooling_param=window).transpose(x.order)


@imports("Slice")
def slices(b: Builder, op: Op) -> Value:
    y, starts, ends = op.x, op.integers(1, "starts"), op.integers(2, "ends")
    axes = op.integers(3, "axes", range(len(starts)))
    for axis, start, end, step in zip(axes, starts, ends, op.integers(4, "steps", [1] * len(axes))):
        axis %= y.ndim
        cells = range(y.shape[axis])[max(start, -y.shape[axis]) : end : step]
        if cells and step > 1 and y.ndim == 4 and y.order[axis] > 1 and not b.is_strict:
            steps = [step if y.order[axis] == place else 1 for place in (2, 3)]
            y = _thinned(b, b.cut(y, axis, cells.start, cells.stop), steps)
        else:
            y = picked(b, y, axis, cells)
    return y


@imports("Gather")
def gather(b: Builder, op: Op) -> Value:
    indices, axis = op.constant(1, "indices"), op.axis(0)
    size = op.x.shape[axis]
    require(np.all((-size <= indices) & (indices < size)), f"an index is beyond the {size} cells")
    y = picked(b, op.x, axis, (indices.ravel() % size).tolist())
    if not indices.ndim:
        return squeezed(b, y, [axis])
    return b.replace_axes(y, axis, axis + 1, indices.shape)


@imports("Tile")
def tile(b: Builder, op: Op) -> Value:
    return b.tile(op.x, op.integers(1, "repeats"))


@imports("Expand")
def expand(b: Builder, op: Op) -> Value:
    op.constant(1, "shape")
    b.unexpanded[y := b.expand(op.x, op.shape)] = op.x
    return y


@imports("DepthToSpace")
def depth_to_space(b: Builder, op: Op) -> Value:
    side, is_by_channel = op.get("blocksize"), op.get("mode") == "CRD"
    y = b.replace_axes(op.x, 1, 2, [-1, side, side] if is_by_channel else [side, side, -1])
    y = y.transpose([0, 1, 4, 2, 5, 3] if is_by_channel else [0, 3, 4, 1, 5, 2])
    return b.replace_axes(b.replace_axes(y, 4, 6, [-1]), 2, 4, [-1])


@imports("SpaceToDepth")
def space_to_depth(b: Builder, op: Op) -> Value:
    parts = [-1, op.get("blocksize")]
    y = b.replace_axes(b.replace_axes(op.x, 3, 4, parts), 2, 3, parts)
    order = [0, 1, 3, 5, 2, 4] if op.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return b.replace_axes(y.transpose(order), 1, 4, [-1])


@imports("ShuffleChannel")
def shuffle_channel(b: Builder, op: Op) -> Value:
    x, groups = b.plain(op.x), op.get("group")
    if not b.is_strict:
        return b.layer("ShuffleChannel", x, shuffle_channel_param={"group": groups})
    channels = np.arange(x.shape[1])
    return mixed(b, x, 1, np.equal.outer(channels.reshape(groups, -1).T.ravel(), channels))


def padded(
    b: Builder, x: Value, begin: Sequence[int], end: Sequence[int], mode: str, value: float = 0
) -> Value:
    """With that many more cells on each axis, filled by one of ONNX's modes."""
    if not any(begin) and not any(end):
        return x
    if not b.is_strict and mode != "wrap":
        begin, end = ([side[axis] for axis in np.argsort(x.order)] for side in (begin, end))
        settings = {"begin": begin, "end": end, "mode": mode.upper(), "value": value}
        shape = np.add(x.blob_shape, begin) + end
        return b.layer("Pad", x, shape=shape.tolist(), pad_param=settings).transpose(x.order)
    for axis, widths in enumerate(zip(begin, end)):
        if mode != "constant":
            x = picked(b, x, axis, np.pad(np.arange(x.shape[axis]), widths, mode).tolist())  # type: ignore[call-overload]
        elif any(widths):
            cell = b.power(b.cut(x, axis, 0, 1), 0, value)
            ones = (1,) * x.ndim
            before, after = ([b.tile(cell, resized(ones, axis, n))] if n else [] for n in widths)
            x = b.concat([*before, x, *after], axis)
    return x


@imports("Pad")
def pad(b: Builder, op: Op) -> Value:
    x, widths = op.x, np.zeros((2, op.x.ndim), int)
    widths[:, op.integers(3, "axes", range(x.ndim))] = np.reshape(op.integers(1, "pads"), (2, -1))
    for axis, (begin, end) in enumerate(np.minimum(widths, 0).T.tolist()):
        x = b.cut(x, axis, -begin, x.shape[axis] + end)
    begin, end = np.maximum(widths, 0).tolist()
    value = float(np.sum(op.constant(2, "value", 0)))
    return padded(b, x, begin, end, op.get("mode", "constant"), value)


@imports("Layer")
def original(b: Builder, op: Op) -> list[Value]:
    """One that `caffe export` wrote as many ops, and described."""
    param = caffe_pb2.LayerParameter()
    param.CopyFrom(op.get("layer"))
    if param.HasField("detection_output_param"):  # A model must not choose files to write.
        param.detection_output_param.ClearField("save_output_param")
    count = len(param.bottom)
    for name in ("name", "top", "include", "exclude", "phase"):
        param.ClearField(name)
    bottoms = [b.plain(x) for x in op.inputs[:count]]
    blobs = [op.constant(index, "of weights") for index in range(count, len(op.inputs))]
    return b.add(param, bottoms, [op.source.shapes[name] for name in op.node.outputs], blobs)
