"""Activations, arithmetic, shapes and recurrent layers."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from onnx import helper

from .graph import BOOL, END, FLOAT, RULES, Graph, Layer, exports


def _activation(kind: str, block: str, make: Any) -> None:
    RULES[kind] = lambda g, layer: make(g, layer.x, getattr(layer.param, f"{block}_param", None))


def _relu(g: Graph, x: str, p: Any) -> str:
    return g.LeakyRelu(x, alpha=p.negative_slope) if p.negative_slope else g.Relu(x)


def _power(g: Graph, x: str, p: Any) -> str:
    x = g.affine(x, p.scale, p.shift)
    return x if p.power == 1 else g.Pow(x, p.power)


def _log_of(base: float) -> float:
    return 1 if base == -1 else math.log(base)


for row in (
    ("ReLU", "relu", _relu),
    ("ELU", "elu", lambda g, x, p: g.Elu(x, alpha=p.alpha)),
    ("Sigmoid", "", lambda g, x, p: g.Sigmoid(x)),
    ("TanH", "", lambda g, x, p: g.Tanh(x)),
    ("AbsVal", "", lambda g, x, p: g.Abs(x)),
    ("BNLL", "", lambda g, x, p: g.Softplus(x)),
    ("Swish", "swish", lambda g, x, p: g.Mul(x, g.Sigmoid(g.affine(x, p.beta)))),
    ("HardSwish", "", lambda g, x, p: g.HardSwish(x)),
    ("GELU", "", lambda g, x, p: g.Mul(g.Mul(x, g.affine(g.Erf(g.Mul(x, 0.5**0.5)), 1, 1)), 0.5)),
    ("Mish", "", lambda g, x, p: g.Mul(x, g.Tanh(g.Softplus(x)))),
    ("Clip", "clip", lambda g, x, p: g.Clip(x, p.min, p.max)),
    ("Threshold", "threshold", lambda g, x, p: g.floats(g.Greater(x, p.threshold))),
    ("Power", "power", _power),
    ("Exp", "exp", lambda g, x, p: g.Exp(g.affine(g.affine(x, p.scale, p.shift), _log_of(p.base)))),
    (
        "Log",
        "log",
        lambda g, x, p: g.affine(g.Log(g.affine(x, p.scale, p.shift)), 1 / _log_of(p.base)),
    ),
    ("Softmax", "softmax", lambda g, x, p: g.Softmax(x, axis=p.axis)),
):
    _activation(*row)


@exports("ReLU6")
def relu6(g: Graph, layer: Layer) -> str:
    p = layer.param.relu6_param if layer.param.HasField("relu6_param") else layer.param.relu_param
    return g.Min(_relu(g, layer.x, p), 6.0) if p.negative_slope else g.Clip(layer.x, 0.0, 6.0)


@exports("PReLU")
def prelu(g: Graph, layer: Layer) -> str:
    return g.PRelu(layer.x, layer.aligned(layer.blobs[0], 1))


@exports("Dropout")
def dropout(g: Graph, layer: Layer) -> str:
    p = layer.param.dropout_param
    is_random = p.dropout_ratio and (layer.training or p.sample_weights_test)
    layer.require(not is_random, "it is random, in TRAIN or with sample_weights_test")
    return g.affine(layer.x, 1 if p.scale_train else 1 - p.dropout_ratio)


def _flattened(g: Graph, x: str, shape: tuple[int, ...], axis: int) -> str:
    """With the axes from `axis` on as one."""
    return x if axis == len(shape) - 1 else g.Reshape(x, [0] * axis + [-1])


@exports("InnerProduct")
def inner_product(g: Graph, layer: Layer) -> str:
    p, (weights, *bias) = layer.param.inner_product_param, layer.blobs
    x = _flattened(g, layer.x, layer.shape, layer.axis(p.axis))
    if layer.axis(p.axis) == 1:
        return g.Gemm(x, weights, *bias, transB=int(not p.transpose))
    return functools.reduce(g.Add, bias, g.MatMul(x, weights if p.transpose else weights.T))


@exports("Embed")
def embed(g: Graph, layer: Layer) -> str:
    return g.Gather(functools.reduce(g.Add, layer.stored), g.ints(layer.x))


@exports("Eltwise")
def eltwise(g: Graph, layer: Layer) -> str:
    p, terms = layer.param.eltwise_param, layer.bottoms
    if p.operation == p.SUM and p.coeff:
        terms = [g.affine(x, coeff) for x, coeff in zip(terms, p.coeff)]
    return functools.reduce({p.SUM: g.Add, p.PROD: g.Mul, p.MAX: g.Max}[p.operation], terms)


@exports("Axpy")
def axpy(g: Graph, layer: Layer) -> str:
    a, x, b = layer.bottoms
    return g.Add(g.Mul(x, g.Reshape(a, [0, -1] + [1] * (len(layer.shapes[1]) - 2))), b)


@exports("Reduction")
def reduction(g: Graph, layer: Layer) -> str:
    p = layer.param.reduction_param
    axes = list(range(layer.axis(p.axis), len(layer.shape)))
    if p.operation == p.SUM:
        return g.affine(g.ReduceSum(layer.x, axes, keepdims=0), p.coeff)
    reduce = {p.ASUM: g.ReduceL1, p.SUMSQ: g.ReduceSumSquare, p.MEAN: g.ReduceMean}[p.operation]
    return g.affine(reduce(layer.x, axes=axes, keepdims=0), p.coeff)


@exports("Parameter")
def parameter(g: Graph, layer: Layer) -> str:
    return g.value(layer.blobs[0])


@exports("Split", "Silence")
def split(g: Graph, layer: Layer) -> list[str]:
    g.shared.add(layer.x)
    return [layer.x] * len(layer.top_shapes)


@exports("Concat")
def concat(g: Graph, layer: Layer) -> str:
    p = layer.param.concat_param
    return g.Concat(*layer.bottoms, axis=p.concat_dim if p.HasField("concat_dim") else p.axis)


@exports("Slice")
def slices(g: Graph, layer: Layer) -> list[str]:
    p = layer.param.slice_param
    axis = p.slice_dim if p.HasField("slice_dim") else layer.axis(p.axis)
    if not p.slice_point:
        return g.parts(layer.x, axis, len(layer.top_shapes))
    points = [0, *p.slice_point, END]
    return [g.cut(layer.x, axis, start, end) for start, end in itertools.pairwise(points)]


def _replace_axes(g: Graph, layer: Layer, first: int, end: int, sizes: list[int]) -> str:
    shape = [0] * first + sizes + list(layer.shape[end:])
    if end == 0 and layer.shape:  # The batch has moved.
        return g.Reshape(layer.x, g.Concat(np.array(sizes, int), g.Shape(layer.x), axis=0))
    return g.Reshape(layer.x, np.array(shape, int))


@exports("Flatten")
def flatten(g: Graph, layer: Layer) -> str:
    p = layer.param.flatten_param
    return _replace_axes(g, layer, layer.axis(p.axis), layer.axis(p.end_axis) + 1, [-1])


@exports("Reshape")
def reshape(g: Graph, layer: Layer) -> str:
    p, rank = layer.param.reshape_param, len(layer.shape)
    first = p.axis % (rank + 1)
    end = rank if p.num_axes == -1 else first + p.num_axes
    return _replace_axes(g, layer, first, end, list(p.shape.dim))


@exports("Permute")
def permute(g: Graph, layer: Layer) -> str:
    order = list(layer.param.permute_param.order)
    return g.Transpose(layer.x, perm=order + [i for i in range(len(layer.shape)) if i not in order])


@exports("Crop")
def crop(g: Graph, layer: Layer) -> str:
    p = layer.param.crop_param
    axes = np.arange(layer.axis(p.axis), len(layer.shape))
    starts = np.resize(list(p.offset) or [0], len(axes))
    if axes[0] == 0:
        return g.Slice(layer.x, starts, g.Add(starts, g.Shape(layer.bottoms[1])))
    return g.Slice(layer.x, starts, starts + layer.shapes[1][axes[0] :], axes)


@exports("Tile")
def tile(g: Graph, layer: Layer) -> str:
    p, repeats = layer.param.tile_param, [1] * len(layer.shape)
    repeats[p.axis] = p.tiles
    return g.Tile(layer.x, repeats)


@exports("BatchReindex")
def batch_reindex(g: Graph, layer: Layer) -> str:
    return g.Gather(layer.x, g.ints(layer.bottoms[1]))


@exports("Filter")
def filter_rows(g: Graph, layer: Layer) -> list[str]:
    kept = g.Reshape(g.Cast(layer.bottoms[-1], to=BOOL), [-1])
    return [g.Compress(x, kept, axis=0) for x in layer.bottoms[:-1]]


@exports("ArgMax")
def argmax(g: Graph, layer: Layer) -> str:
    p, has_axis = layer.param.argmax_param, layer.param.argmax_param.HasField("axis")
    x, axis = (layer.x, layer.axis(p.axis)) if has_axis else (g.Flatten(layer.x), 1)
    # The higher index wins a tie in Caffe, and the lower in ONNX.
    values, places = g.add(
        "TopK", g.Slice(x, [-1], [-END], [axis], [-1]), [p.top_k], axis=axis, results=2
    )
    indices = g.floats(g.Sub(g.Sub(g.size(x, axis), 1), places))
    if has_axis:
        return values if p.out_max_val else indices
    y = g.Concat(indices, values, axis=1) if p.out_max_val else indices
    return g.Reshape(y, [0, *layer.top_shapes[0][1:]])


@exports("LSTM", "RNN")
def recurrent(g: Graph, layer: Layer) -> list[str]:
    """A Scan, as ONNX's LSTM cannot start a sequence midway. No state carries over between runs."""
    p, is_lstm = layer.param.recurrent_param, layer.param.type == "LSTM"
    count = 2 if is_lstm else 1  # Of the states: h, and perhaps c.
    x, continues, *rest = layer.bottoms
    pairs = zip(layer.stored, layer.blobs)
    wx, bias, *blobs = (g.Transpose(name) if blob.ndim == 2 else name for name, blob in pairs)
    sums = g.Add(g.MatMul(_flattened(g, x, layer.shape, 2), wx), bias)
    if len(rest) > count * p.expose_hidden:
        sums = g.Add(sums, g.MatMul(g.Flatten(rest.pop(0)), blobs.pop(0)))
    zeros = g.ConstantOfShape(g.Concat([1], g.size(x, 1), [p.num_output], axis=0))

    step = Graph(g.taken, g.stem)
    *states, z, going_on = inputs = [step.name() for _ in range(count + 2)]
    z = step.Add(z, step.MatMul(step.Mul(states[0], going_on), blobs[0]))
    if is_lstm:
        i, f, o, new = step.parts(z, 2, 4)
        kept = step.Mul(step.Mul(step.Sigmoid(f), going_on), states[1])
        c = step.Add(kept, step.Mul(step.Sigmoid(i), step.Tanh(new)))
        states = [step.Mul(step.Sigmoid(o), step.Tanh(c)), c]
    else:
        states = [step.Tanh(z)]
    outputs = [*states, step.Squeeze(states[0], [0])]
    ins, outs = (
        [helper.make_tensor_value_info(n, FLOAT, None) for n in v] for v in (inputs, outputs)
    )
    body = helper.make_graph(step.nodes, "step", ins, outs, list(step.initializers()))
    scanned = sums, g.Reshape(continues, [0, -1, 1])
    *last, y = g.add(
        "Scan",
        *(rest or [zeros] * count),
        *scanned,
        results=count + 1,
        body=body,
        num_scan_inputs=2,
    )
    return [y if is_lstm else g.Tanh(g.Add(g.MatMul(y, blobs[1]), blobs[2])), *last]
