"""The layers that work on planes: windows, normalisation and resizing."""

import math
from typing import Any

import numpy as np

from ..net import Array
from .graph import Graph, Layer, exports


def _per_axis(param: Any, name: str, prefix: str, axes: int, usual: int) -> list[int]:
    """A setting from its _h and _w fields, or from its own, given once or for each axis."""
    if prefix and (param.HasField(f"{prefix}_h") or param.HasField(f"{prefix}_w")):
        return [getattr(param, f"{prefix}_h"), getattr(param, f"{prefix}_w")]
    given = getattr(param, f"{name}s", None) or getattr(param, name)  # Pooling has both.
    values = [given] if isinstance(given, int) else list(given) or [usual]
    return values if len(values) > 1 else values * axes


@exports("Convolution", "Deconvolution", "ConvolutionDepthwise", "DepthwiseConvolution")
def convolution(g: Graph, layer: Layer) -> list[str]:
    p, kernel = layer.param.convolution_param, layer.blobs[0].shape[2:]
    layer.require(layer.axis(p.axis) == 1 and kernel, "ONNX wants the channels on axis 1")
    strides = _per_axis(p, "stride", "stride", len(kernel), 1)
    dilations = _per_axis(p, "dilation", "", len(kernel), 1)
    pads = _per_axis(p, "pad", "pad", len(kernel), 0) * 2
    if p.HasField("tf_pad"):
        sides = zip(layer.shape[2:], layer.top_shapes[0][2:], kernel, strides, dilations)
        totals = [max((out - 1) * s + d * (k - 1) + 1 - n, 0) for n, out, k, s, d in sides]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    blobs = [g.value(blob) for blob in layer.blobs]
    make = g.ConvTranspose if layer.param.type == "Deconvolution" else g.Conv
    group = layer.shape[1] if layer.param.type == "ConvolutionDepthwise" else p.group
    window = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    tops = [make(x, *blobs, group=group, **window) for x in layer.bottoms]
    return [g.LeakyRelu(y, alpha=p.negative_slope) for y in tops] if p.relu else tops


def _pool(g: Graph, layer: Layer, is_max: bool, output: Any, *window: Any) -> list[str]:
    """Caffe's rules as explicit padding, since runtimes disagree on ONNX's ceil_mode."""
    sizes, kernel, strides, pads, output = map(np.array, (layer.shape[2:], *window, output))
    real = np.minimum(output, -(-(sizes + pads) // strides))  # The others are past the end.
    ends = np.maximum((real - 1) * strides + kernel - pads - sizes, 0)
    attributes = {
        "kernel_shape": kernel.tolist(),
        "strides": strides.tolist(),
        "pads": [*pads.tolist(), *ends.tolist()],
    }
    if is_max:
        tops = g.add("MaxPool", layer.x, results=len(layer.top_shapes), **attributes)
        tops[1:] = [g.floats(g.Mod(mask, sizes.prod())) for mask in tops[1:]]
    else:
        counts_pad = bool(pads.any() and layer.param.pooling_param.avg_include_pad)
        tops = [g.AveragePool(layer.x, count_include_pad=counts_pad, **attributes)]
        if counts_pad and (ends > pads).any():  # Caffe does not count what hangs over beyond it.
            gain = np.ones(())
            for count, size, over in zip(real, kernel, np.maximum(ends - pads, 0)):
                gain = np.multiply.outer(gain, [1] * (count - 1) + [size / (size - over)])
            tops = [g.Mul(tops[0], gain)]
    if (real < output).any():  # A window without a cell gives 0.
        layer.require(len(tops) == 1, "its mask would have windows without a cell")
        tops = [g.Pad(tops[0], [0] * (len(sizes) + 4) + (output - real).tolist())]
    return tops


@exports("Pooling")
def pooling(g: Graph, layer: Layer) -> str | list[str]:
    p, axes = layer.param.pooling_param, len(layer.shape) - 2
    layer.require(p.pool != p.STOCHASTIC, "ONNX has no stochastic pooling")
    if p.global_pooling and len(layer.top_shapes) == 1:
        return (g.GlobalMaxPool if p.pool == p.MAX else g.GlobalAveragePool)(layer.x)
    kernel = layer.shape[2:] if p.global_pooling else _per_axis(p, "kernel_size", "kernel", axes, 0)
    strides, pads = _per_axis(p, "stride", "stride", axes, 1), _per_axis(p, "pad", "pad", axes, 0)
    return _pool(g, layer, p.pool == p.MAX, layer.top_shapes[0][2:], kernel, strides, pads)


@exports("SPP")
def pyramid(g: Graph, layer: Layer) -> str:
    p, sizes = layer.param.spp_param, np.array(layer.shape[2:])
    layer.require(p.pool != p.STOCHASTIC, "ONNX has no stochastic pooling")
    levels = []
    for bins in 2 ** np.arange(p.pyramid_height):
        kernel = -(-sizes // bins)
        pads = (kernel * bins - sizes + 1) // 2
        output = -(-(sizes + pads) // kernel)
        levels += _pool(g, layer, p.pool == p.MAX, output, kernel, kernel, pads)
    return levels[0] if len(levels) == 1 else g.Concat(*map(g.Flatten, levels), axis=1)


@exports("LRN")
def lrn(g: Graph, layer: Layer) -> str:
    p, size = layer.param.lrn_param, layer.param.lrn_param.local_size
    if p.norm_region == p.ACROSS_CHANNELS:
        return g.LRN(layer.x, size=size, alpha=p.alpha, beta=p.beta, bias=p.k)
    window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "count_include_pad": 1}
    mean = g.AveragePool(g.Mul(layer.x, layer.x), **window)
    return g.Mul(layer.x, g.Pow(g.affine(mean, p.alpha, 1), -p.beta))  # Caffe ignores k here.


def _fold(g: Graph, x: str, scale: Any, shift: Any) -> bool:
    """Has the op that makes x give x * scale + shift, by channel, if its weights can say that."""
    node = g.makers.get(x)
    kinds = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization")
    if not node or node.op_type not in kinds or x in g.shared:
        return False
    weights, *bias = (g.constants[name] for name in node.input[1:3])
    settings = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == "ConvTranspose":  # Its weights are [inputs, outputs of a group, ...].
        groups = settings["group"]
        factors = np.repeat(scale.reshape(groups, -1), len(weights) // groups, axis=0)
    else:
        factors = scale if settings.get("transB", 1) else scale[None]
    weights = weights * factors.reshape(factors.shape + (1,) * (weights.ndim - factors.ndim))
    node.input[1:3] = g.value(weights), g.value(sum(bias) * scale + shift)
    return True


def _normalize(g: Graph, layer: Layer, eps: float, stored: list[Array], affine: list[Array]) -> str:
    """By the stored mean and variance, or else by the batch's; and then any scale and shift."""
    layer.require(len(layer.shape) > 1, "its bottom has no axis of channels")
    affine = affine or [np.full(layer.shape[1], value, np.float32) for value in (1, 0)]
    if stored:
        factors = affine[0].ravel() / np.sqrt(stored[1].ravel() + eps)
        if _fold(g, layer.x, factors, affine[1].ravel() - stored[0].ravel() * factors):
            return layer.x
        statistics = [g.value(blob.ravel()) for blob in stored]
    else:
        axes = [0, *range(2, len(layer.shape))]
        mean = g.ReduceMean(layer.x, axes=axes)
        centred = g.Sub(layer.x, mean)
        variance = g.ReduceMean(g.Mul(centred, centred), axes=axes, keepdims=0)
        statistics = [g.Reshape(mean, [-1]), variance]
    return g.BatchNormalization(layer.x, *map(np.ravel, affine), *statistics, epsilon=eps)


@exports("BatchNorm")
def batch_norm(g: Graph, layer: Layer) -> str:
    p, (mean, variance, weight, *affine) = layer.param.batch_norm_param, layer.blobs
    is_frozen = p.use_global_stats if p.HasField("use_global_stats") else not layer.training
    share = 1 if affine else 1 / weight[0] if weight[0] else 0
    stored = [mean * share, variance * share] if is_frozen else []
    return _normalize(g, layer, max(p.eps, 1e-5) if affine else p.eps, stored, affine)


@exports("BN")
def bn(g: Graph, layer: Layer) -> str:
    p, affine, stored = layer.param.bn_param, layer.blobs[:2], layer.blobs[2:]
    if stored:
        return _normalize(g, layer, p.eps, stored if p.frozen or not layer.training else [], affine)
    if p.bn_mode == p.LEARN:
        return _normalize(g, layer, 1e-9, [], affine)
    if _fold(g, layer.x, *map(np.ravel, affine)):
        return layer.x
    scale, shift = (layer.aligned(blob.ravel(), 1) for blob in affine)
    return g.Add(g.Mul(layer.x, scale), shift)


@exports("Scale", "Bias")
def scale_or_bias(g: Graph, layer: Layer) -> str:
    is_scale = layer.param.type == "Scale"
    axis = layer.axis((layer.param.scale_param if is_scale else layer.param.bias_param).axis)
    if axis == 1 and len(layer.bottoms) == 1 and layer.blobs[0].ndim == 1:
        scale, *shift = layer.blobs if is_scale else [np.ones_like(layer.blobs[0]), *layer.blobs]
        if _fold(g, layer.x, scale, sum(shift)):
            return layer.x
    operands: list[Any] = [layer.aligned(blob, axis) if blob.ndim else blob for blob in layer.blobs]
    if len(layer.bottoms) > 1:
        rank = len(layer.shapes[1])
        after = list(range(rank, len(layer.shape) - axis)) if rank else []
        operands.insert(0, g.Unsqueeze(layer.bottoms[1], after) if after else layer.bottoms[1])
    y = g.Mul(layer.x, operands.pop(0)) if is_scale else layer.x
    return g.Add(y, operands[0]) if operands else y


@exports("MVN")
def mvn(g: Graph, layer: Layer) -> str:
    p = layer.param.mvn_param
    x = g.Reshape(layer.x, [0, *layer.top_shapes[0][1:]])
    axes = [1, 2, 3] if p.across_channels else [2, 3]
    y = g.Sub(x, g.ReduceMean(x, axes=axes))
    if p.normalize_variance:
        y = g.Div(y, g.Add(g.Sqrt(g.ReduceMean(g.Mul(y, y), axes=axes)), p.eps))
    return y


@exports("LayerNorm")
def layer_norm(g: Graph, layer: Layer) -> str:
    p = layer.param.layer_norm_param
    axes = [layer.axis(p.axis) + i for i in range(p.num_axes)]
    y = g.Sub(layer.x, g.ReduceMean(layer.x, axes=axes))
    return g.Div(y, g.Sqrt(g.Add(g.ReduceMean(g.Mul(y, y), axes=axes), p.eps)))


@exports("GroupNorm")
def group_norm(g: Graph, layer: Layer) -> str:
    p = layer.param.group_norm_param
    x = g.Reshape(layer.x, [0, p.group, -1])
    y = g.InstanceNormalization(x, np.ones(p.group), np.zeros(p.group), epsilon=p.eps)
    return g.Reshape(y, g.Shape(layer.x))


@exports("Normalize")
def normalize(g: Graph, layer: Layer) -> str:
    p = layer.param.norm_param
    axes = list(range(1, len(layer.shape))) if p.across_spatial else [1]
    length = g.Sqrt(g.Add(g.ReduceSumSquare(layer.x, axes=axes), p.eps))
    return g.Mul(g.Div(layer.x, length), layer.aligned(layer.blobs[0], 1))


@exports("Upsample")
def upsample(g: Graph, layer: Layer) -> str:
    plane = layer.top_shapes[0][2:]
    if len(layer.bottoms) == 1:
        scales = [1, 1, *(out / size for out, size in zip(plane, layer.shape[2:]))]
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return g.Resize(layer.x, "", scales, mode="nearest", **nearest)  # OpenCV has no default.
    zeros = g.ConstantOfShape(g.Concat(g.Shape(layer.x, end=2), [math.prod(plane)], axis=0))
    values, places = (g.Reshape(x, [0, 0, -1]) for x in layer.bottoms)
    return g.Reshape(g.ScatterElements(zeros, g.ints(places), values, axis=2), [0, 0, *plane])


@exports("Interp")
def interp(g: Graph, layer: Layer) -> str:
    p, x = layer.param.interp_param, layer.x
    if p.pad_beg or p.pad_end:
        ends = np.array(layer.shape[2:]) + p.pad_end
        x = g.Slice(x, [-p.pad_beg] * len(ends), ends, range(2, len(layer.shape)))
    sizes = g.Concat(g.Shape(x, end=2), layer.top_shapes[0][2:], axis=0)
    way = {"coordinate_transformation_mode": p.Coordinates.Name(p.coordinates).lower()}
    if p.nearest:
        way["nearest_mode"] = "floor" if p.coordinates == p.ASYMMETRIC else "round_prefer_ceil"
    return g.Resize(x, "", "", sizes, mode="nearest" if p.nearest else "linear", **way)


@exports("Pad")
def pad(g: Graph, layer: Layer) -> str:
    p = layer.param.pad_param
    return g.Pad(layer.x, [*p.begin, *p.end], p.value, mode=p.Mode.Name(p.mode).lower())


@exports("Reorg")
def reorg(g: Graph, layer: Layer) -> str:
    p, (_, channels, h, w) = layer.param.reorg_param, layer.shape
    s, c = p.stride, channels // p.stride**2
    shape, order = [0, c, h, s, w, s], [0, 3, 5, 1, 2, 4]
    if p.reverse:
        shape, order = [0, s, s, c, h, w], [0, 3, 4, 1, 5, 2]
    y = g.Transpose(g.Reshape(layer.x, shape), perm=order)
    return g.Reshape(y, [0, *layer.top_shapes[0][1:]])


@exports("ShuffleChannel")
def shuffle_channel(g: Graph, layer: Layer) -> str:
    groups, (_, channels, *plane) = layer.param.shuffle_channel_param.group, layer.shape
    parts = g.Reshape(layer.x, [0, groups, channels // groups, *plane])
    shuffled = g.Transpose(parts, perm=[0, 2, 1, *range(3, 3 + len(plane))])
    return g.Reshape(shuffled, [0, channels, *plane])
