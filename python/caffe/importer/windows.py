"""Convolution and pooling. Caffe pads both ends of an axis alike, and ONNX need not."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .builder import Builder, Op, Value, imports, require
from .shapes import padded, picked
from .source import Constant


@dataclass
class Window:
    """Each field has a value for each spatial axis."""

    kernel: Constant
    stride: Constant
    dilation: Constant
    begin: Constant
    end: Constant

    @property
    def extent(self) -> Constant:
        return np.asarray(self.dilation * (self.kernel - 1) + 1)

    def same_padding(self, sizes: Any, outputs: Any) -> Constant:
        """That of both ends together, if the last window is to end where the padding does."""
        return np.asarray((np.array(outputs) - 1) * self.stride + self.extent - sizes)

    def divide(self, total: Constant, mode: str) -> None:
        self.begin = total // 2 if mode == "SAME_UPPER" else total - total // 2
        self.end = total - self.begin


def _window(op: Op, kernel: Any) -> Window:
    ones = [1] * len(kernel)
    pads = np.reshape(op.get("pads", [0, 0] * len(kernel)), (2, -1))
    window = Window(
        *map(np.array, (kernel, op.get("strides", ones), op.get("dilations", ones), *pads))
    )
    if (mode := op.get("auto_pad", "")).startswith("SAME"):
        window.divide(np.maximum(window.same_padding(op.x.shape[2:], op.shape[2:]), 0), mode)
    return window


def _per_axis(values: Constant) -> list[int]:
    return [int(n) for n in (values[:1] if len(set(values)) == 1 else values)]


def convolution_param(window: Window, outputs: int, groups: int, has_bias: bool) -> dict[str, Any]:
    """Its pad is the window's `begin`."""
    settings = {"num_output": outputs, "group": groups, "bias_term": has_bias}
    lists = {"kernel_size": _per_axis(window.kernel)}
    for name, values, usual in (
        ("stride", window.stride, 1),
        ("dilation", window.dilation, 1),
        ("pad", window.begin, 0),
    ):
        lists[name] = _per_axis(values) if np.any(values != usual) else []
    return settings | lists


def _blobs(op: Op) -> list[Constant]:
    blobs = op.constant(1, "W"), op.constant(2, "B")
    return [blob for blob in blobs if blob is not None]


def _grown(b: Builder, x: Value, begin: Any, end: Any, mode: str = "constant") -> Value:
    return b.plain(padded(b, x, [0, 0, *map(int, begin)], [0, 0, *map(int, end)], mode))


def _cropped(b: Builder, x: Value, starts: Any, sizes: Any) -> Value:
    for axis, (start, size) in enumerate(zip(starts, sizes), 2):
        x = b.cut(x, axis, int(start), int(start + size))
    return x


@imports("Conv")
def convolution(b: Builder, op: Op) -> Value:
    x, blobs = b.plain(op.x), _blobs(op)
    w, extra = _window(op, blobs[0].shape[2:]), {}
    sizes, is_even = np.array(x.shape[2:]), np.array_equal(w.begin, w.end)
    total = np.maximum(w.same_padding(sizes, -(-sizes // w.stride)), 0)
    is_same = np.array_equal([w.begin, w.end], [total // 2, total - total // 2])
    follows_size = op.get("auto_pad") == "SAME_UPPER" or op.get("follows_size")
    wants_same = (w.stride.max() > 1 or not is_even) if follows_size else not is_even
    if is_same and wants_same and not b.is_strict and (follows_size or not b.has_free_size):
        w.begin, extra = 0 * w.begin, {"tf_pad": "SAME"}
    elif not is_even and b.is_strict and w.dilation.max() == 1:  # Taps of 0 meet the added cells.
        pad = np.maximum(w.begin, w.end)
        blobs[0] = np.pad(blobs[0], [(0, 0), (0, 0), *zip(pad - w.begin, pad - w.end)])
        w.kernel, w.begin = np.array(blobs[0].shape[2:]), pad
    elif not is_even:
        x, w.begin = _grown(b, x, w.begin, w.end), 0 * w.begin
    settings = convolution_param(w, op.shape[1], op.get("group", 1), len(blobs) > 1) | extra
    return b.layer("Convolution", x, shape=op.shape, blobs=blobs, convolution_param=settings)


@imports("ConvTranspose")
def deconvolution(b: Builder, op: Op) -> Value:
    x, blobs = b.plain(op.x), _blobs(op)
    w, mode = _window(op, blobs[0].shape[2:]), op.get("auto_pad", "")
    whole, sizes = w.same_padding(0, x.shape[2:]), np.array(op.shape[2:])
    if op.get("output_shape") or mode.startswith("SAME"):
        w.divide(np.maximum(whole + op.get("output_padding", 0) - sizes, 0), mode)
    w.end = whole - w.begin - sizes
    if np.any(w.begin != w.end):  # Taps of 0 add cells, which an even pad then takes off.
        pad = np.maximum(w.begin, w.end)
        if w.dilation.max() > 1:
            spread = np.zeros((*blobs[0].shape[:2], *w.extent), np.float32)
            taps: Any = (..., *(slice(None, None, step) for step in w.dilation))
            spread[taps] = blobs[0]
            blobs[0], w.dilation = spread, np.ones_like(w.dilation)
        blobs[0] = np.pad(blobs[0], [(0, 0), (0, 0), *zip(pad - w.begin, pad - w.end)])
        w.kernel, w.begin = np.array(blobs[0].shape[2:]), pad
    settings = convolution_param(w, op.shape[1], op.get("group", 1), len(blobs) > 1)
    return b.layer("Deconvolution", x, shape=op.shape, blobs=blobs, convolution_param=settings)


def _pooled_sizes(w: Window, sizes: Constant, rounds_up: bool) -> Constant:
    """By Caffe's rule, with the window's `begin` as its pad."""
    counts = (sizes + 2 * w.begin - w.kernel + rounds_up * (w.stride - 1)) // w.stride + 1
    return np.asarray(counts - (w.begin.any() & ((counts - 1) * w.stride >= sizes + w.begin)))


def _cell_counts(w: Window, outputs: Any, low: Any, high: Any) -> Constant:
    """For each window, how many of its cells lie from `low` up to `high` on every axis."""
    counts = np.ones(())
    for axis, count in enumerate(outputs):
        taps = np.arange(w.kernel[axis]) * w.dilation[axis] - w.begin[axis]
        cells = np.add.outer(np.arange(count) * w.stride[axis], taps)
        counts = np.multiply.outer(counts, ((low[axis] <= cells) & (cells < high[axis])).sum(1))
    return counts


def _divisors(op: Op, w: Window, sizes: Constant, outputs: Constant) -> Constant:
    """Those of ONNX's averages."""
    limits = (-w.begin, sizes + w.end) if op.get("count_include_pad") else (0 * sizes, sizes)
    return _cell_counts(w, outputs, *limits)


def _times(b: Builder, x: Value, gains: Constant) -> Value:
    if np.all(gains == gains.flat[0]):
        return b.power(x, float(gains.flat[0]))
    return b.fixed("Scale", x, blobs=[gains], scale_param={"axis": 2, "num_axes": -1})


def _pooling_param(b: Builder, w: Window) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, values in (("kernel_size", w.kernel), ("stride", w.stride), ("pad", w.begin)):
        stem, sizes = name.removesuffix("_size"), _per_axis(values)
        if len(sizes) == 2:
            settings |= {f"{stem}_h": sizes[0], f"{stem}_w": sizes[1]}
        else:
            settings |= {name: sizes[0]} if len(sizes) == 1 else {f"{name}s": sizes}
    require(len(w.kernel) == 2 or not b.is_strict, "Caffe 1.0 has no Pooling over three axes")
    return settings


def _pool(b: Builder, x: Value, w: Window, outputs: Constant, op: Op) -> Value:
    is_max, sizes = op.kind == "MaxPool", np.array(x.shape[2:])
    counts_pad = op.get("count_include_pad", 0)
    divisors = _divisors(op, w, sizes, outputs)
    if np.any((_pooled_sizes(w, sizes, True) < outputs) | (w.begin >= w.kernel)):
        x = _grown(b, x, w.begin, w.end, "edge" if is_max else "constant")
        sizes, w.begin = np.array(x.shape[2:]), 0 * w.begin
    settings = _pooling_param(b, w) | {"pool": "MAX" if is_max else "AVE"}
    rounds_up = bool(b.is_strict or op.get("ceil_mode") or np.any(w.end > w.begin))
    if np.array_equal(_pooled_sizes(w, sizes, not rounds_up), outputs) and not b.is_strict:
        rounds_up = rounds_up == np.array_equal(_pooled_sizes(w, sizes, rounds_up), outputs)
    if not rounds_up and w.stride.max() > 1:
        settings["round_mode"] = "FLOOR"
    limits = -w.begin, sizes + w.begin
    if not is_max and not counts_pad and w.begin.any() and not b.is_strict:
        settings["avg_include_pad"], limits = False, (0 * sizes, sizes)
    shape = (*x.shape[:2], *_pooled_sizes(w, sizes, rounds_up))
    y = _cropped(b, b.layer("Pooling", x, shape=shape, pooling_param=settings), 0 * sizes, outputs)
    return y if is_max else _times(b, y, _cell_counts(w, outputs, *limits) / divisors)


def _dilated_pool(b: Builder, x: Value, w: Window, outputs: Constant, op: Op) -> Value:
    """Pooling has no dilation. Along each axis in turn, a slice for each tap is combined."""
    is_max, sizes = op.kind == "MaxPool", np.array(x.shape[2:])
    end = np.maximum(w.same_padding(sizes, outputs) - w.begin, 0)
    is_unclear = op.get("count_include_pad") and np.any(end > w.end)
    require(
        not is_unclear, "runtimes disagree on the divisor of a dilated window beyond the padding"
    )
    lowest = float(np.finfo(np.float32).min)
    y = padded(b, x, [0, 0, *w.begin.tolist()], [0, 0, *end.tolist()], "constant", lowest * is_max)
    for axis, count in enumerate(outputs):
        cells = np.arange(count) * w.stride[axis]
        starts = range(0, w.extent[axis], w.dilation[axis])
        taps = [picked(b, y, axis + 2, (cells + start).tolist()) for start in starts]
        y = b.eltwise("MAX" if is_max else "SUM", *taps) if len(taps) > 1 else taps[0]
    return y if is_max else _times(b, y, 1 / _divisors(op, w, sizes, outputs))


@imports("MaxPool", "AveragePool")
def pooling(b: Builder, op: Op) -> Value:
    x, w = b.plain(op.x), _window(op, op.get("kernel_shape"))
    outputs = np.array(op.shape[2:])
    if w.dilation.max() > 1:
        return _dilated_pool(b, x, w, outputs, op)
    if x.ndim > 3 or not b.is_strict:
        return _pool(b, x, w, outputs, op)
    w = Window(
        *(np.append(values, usual) for values, usual in zip(vars(w).values(), (1, 1, 1, 0, 0)))
    )
    y = _pool(b, b.replace_axes(x, 3, 3, [1]), w, np.append(outputs, 1), op)
    return b.replace_axes(y, 2, 4, [-1])
