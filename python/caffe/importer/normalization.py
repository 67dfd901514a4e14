"""The ops that divide by a deviation."""

from typing import Any

import numpy as np

from .arithmetic import add, multiply, reduced, subtract
from .builder import Builder, Op, Value, imports, require


def _by_channel(b: Builder, x: Any, rank: int) -> Any:
    ones = [1] * (rank - 2)
    return b.replace_axes(x, 1, 1, ones) if isinstance(x, Value) else x.reshape(-1, *ones)


def _affine(b: Builder, y: Value, scale: Any, shift: Any) -> Value:
    y = y if scale is None else multiply(b, y, scale)
    return y if shift is None else add(b, y, shift)


def _spelled_out(b: Builder, x: Value, axes: range, eps: float) -> list[Value]:
    """The result, the mean, and 1 over the deviation. MVN adds its eps to the deviation instead."""
    mean = reduced(b, "Mean", x, axes)
    y = subtract(b, x, mean)
    gain = b.power(reduced(b, "Mean", b.power(y, power=2), axes), 1, eps, -0.5)
    return [multiply(b, y, gain), mean, gain]


@imports("BatchNormalization")
def batch_norm(b: Builder, op: Op) -> Value:
    require(not op.get("training_mode"), "it is in training mode; export the model in eval mode")
    x, eps = b.plain(op.x), op.get("epsilon", 1e-5)
    scale, shift, mean, variance = (_by_channel(b, z, x.ndim) for z in op.inputs[1:])
    if isinstance(mean, Value) and isinstance(variance, Value):
        y = multiply(b, subtract(b, x, mean), b.power(variance, 1, eps, -0.5))
    else:
        blobs = [op.constant(3, "input_mean"), op.constant(4, "input_var"), np.ones(1)]
        # As in PyTorch, a batch of training then moves the statistics by a tenth.
        blobs = [10 * blob.astype(np.float64) for blob in blobs]
        settings = {"eps": eps, "moving_average_fraction": 0.9}
        y = b.layer("BatchNorm", x, blobs=blobs, batch_norm_param=settings)
    return _affine(b, y, scale, shift)


@imports("InstanceNormalization", "GroupNormalization")
def group_norm(b: Builder, op: Op) -> Value:
    x, eps, channels = b.plain(op.x), op.get("epsilon", 1e-5), op.x.shape[1]
    groups = op.get("num_groups", channels)
    if not b.is_strict:
        y = b.layer("GroupNorm", x, group_norm_param={"group": groups, "eps": eps})
    else:
        y = b.replace_axes(x, 1, 2, [groups, -1]) if groups < channels else x
        y = b.reshape(_spelled_out(b, y, range(2, y.ndim), eps)[0], x.shape)
    if len(op.inputs) == 1:
        return y
    vectors = op.constant(1, "scale"), op.constant(2, "bias")  # By group before opset 21.
    return _affine(b, y, *(_by_channel(b, z.repeat(channels // len(z)), x.ndim) for z in vectors))


@imports("LayerNormalization")
def layer_norm(b: Builder, op: Op) -> list[Value]:
    x, eps, first = op.x, op.get("epsilon", 1e-5), op.axis(-1)
    count = op.get("count", x.ndim - first)
    statistics: list[Value] = []
    if b.is_strict or op.needs(1) or op.needs(2):
        y, *statistics = _spelled_out(b, x, range(first, first + count), eps)
    else:
        x = b.plain(x) if count > 1 else x
        settings = {"axis": x.order[first], "num_axes": count, "eps": eps}
        y = b.layer("LayerNorm", x, layer_norm_param=settings)
    return [_affine(b, y, op.input(1), op.input(2)), *statistics]


@imports("LRN")
def lrn(b: Builder, op: Op) -> Value:
    require(op.x.ndim == 4 and op.get("size") % 2, "LRN needs an image and an odd size")
    settings = {"local_size": op.get("size"), "k": op.get("bias", 1)}
    settings |= {"alpha": op.get("alpha", 1e-4), "beta": op.get("beta", 0.75)}
    return b.layer("LRN", b.plain(op.x), lrn_param=settings)
