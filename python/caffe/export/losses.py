"""The common losses and Accuracy, for nets whose labels are inputs."""

import math
from typing import Any

import numpy as np

from .graph import Graph, Layer, exports


def _items(g: Graph, x: str) -> str:
    return g.floats(g.Gather(g.Shape(x), 0))


def _counted(g: Graph, labels: str, param: Any) -> str:
    """1 for each label, and 0 for those that are ignored."""
    ignored = param.ignore_label if param.HasField("ignore_label") else -(2**40)
    return g.floats(g.Not(g.Equal(g.ints(labels), ignored)))


def _normalized(g: Graph, layer: Layer, terms: str, counted: str, usual: str) -> str:
    """The sum of the terms over what loss_param says. `counted` has a 0 or 1 for each position."""
    p, mode = layer.param.loss_param, usual
    if p.HasField("normalize"):
        mode = "VALID" if p.normalize else "BATCH_SIZE"
    if p.HasField("normalization"):
        mode = p.NormalizationMode.Name(p.normalization)
    if mode == "VALID":
        divisor: Any = g.total(counted)
    elif mode in ("FULL", "BATCH_SIZE"):
        divisor = g.floats(g.Size(counted)) if mode == "FULL" else _items(g, counted)
    else:
        divisor = p.pre_fixed_normalizer if mode == "PRE_FIXED" else 1.0
    return g.Div(g.total(terms), g.Max(divisor, 1.0))


def _classes(g: Graph, layer: Layer, axis: int, param: Any) -> tuple[str, str, str]:
    """Scores [outer, classes, inner], and the labels and whether they count, [outer, 1, inner]."""
    axis = layer.axis(axis)
    inner = math.prod(layer.shape[axis + 1 :])
    labels = g.Reshape(layer.bottoms[1], [-1, 1, inner])
    counted = _counted(g, labels, param)
    return (
        g.Reshape(layer.x, [-1, layer.shape[axis], inner]),
        g.ints(g.Mul(labels, counted)),
        counted,
    )


@exports("SoftmaxWithLoss")
def softmax_loss(g: Graph, layer: Layer) -> list[str]:
    p, axis = layer.param.loss_param, layer.param.softmax_param.axis
    is_plain = not p.class_weighting and not p.label_smoothing and len(layer.top_shapes) < 3
    layer.require(is_plain, "it has class_weighting, label_smoothing or a third top")
    scores, labels, counted = _classes(g, layer, axis, p)
    picked = g.GatherElements(g.Softmax(scores, axis=1), labels, axis=1)
    terms = g.Mul(g.Neg(g.Log(g.Max(picked, np.finfo(np.float32).tiny))), counted)
    loss = _normalized(g, layer, terms, counted, "VALID")
    return [loss, *(g.Softmax(layer.x, axis=axis) for _ in layer.top_shapes[1:])]


@exports("Accuracy")
def accuracy(g: Graph, layer: Layer) -> str:
    p = layer.param.accuracy_param
    layer.require(len(layer.top_shapes) == 1, "it has a second top")
    scores, labels, counted = _classes(g, layer, p.axis, p)
    # A label that is no class is a miss.
    classes = g.Min(g.Max(labels, np.array(0)), np.array(layer.shape[p.axis] - 1))
    picked = g.GatherElements(scores, classes, axis=1)
    is_later = g.Greater(np.arange(layer.shape[p.axis])[:, None], labels)
    beats = g.Or(g.Greater(scores, picked), g.And(g.Equal(scores, picked), is_later))
    hits = g.floats(g.Less(g.ReduceSum(g.floats(beats), [1]), float(p.top_k)))
    hits = g.Mul(hits, g.floats(g.Equal(labels, classes)))
    return g.Div(g.total(g.Mul(hits, counted)), g.Max(g.total(counted), 1.0))


def _like_first(g: Graph, layer: Layer) -> list[str]:
    return [layer.x, *(g.Reshape(x, g.Shape(layer.x)) for x in layer.bottoms[1:])]


@exports("SigmoidCrossEntropyLoss")
def cross_entropy(g: Graph, layer: Layer) -> str:
    x, targets = _like_first(g, layer)
    counted = _counted(g, targets, layer.param.loss_param)
    terms = g.Mul(g.Sub(g.Softplus(x), g.Mul(x, targets)), counted)
    return _normalized(g, layer, terms, counted, "BATCH_SIZE")


@exports("EuclideanLoss")
def euclidean(g: Graph, layer: Layer) -> str:
    squares = g.ReduceSumSquare(g.Sub(*_like_first(g, layer)), keepdims=0)
    return g.Div(g.affine(squares, 0.5), _items(g, layer.x))


@exports("SmoothL1Loss")
def smooth_l1(g: Graph, layer: Layer) -> str:
    layer.require(len(layer.top_shapes) == 1, "it has a second top")
    s, (a, b, *weights) = layer.param.smooth_l1_loss_param.sigma**2, _like_first(g, layer)
    d = g.Mul(g.Sub(a, b), weights[0]) if weights else g.Sub(a, b)
    c = g.Clip(d, -1 / s, 1 / s)
    costs = g.affine(g.Mul(c, g.Sub(d, g.affine(c, 0.5))), s)
    costs = g.Mul(costs, weights[1]) if weights[1:] else costs
    positions = g.affine(
        g.ConstantOfShape(g.Shape(g.cut(a, 1, 0, 1) if layer.shape[1:] else a)), 1, 1
    )
    return _normalized(g, layer, costs, positions, "BATCH_SIZE")


@exports("ContrastiveLoss")
def contrastive(g: Graph, layer: Layer) -> str:
    p, (a, b, flags) = layer.param.contrastive_loss_param, layer.bottoms
    squared = g.ReduceSumSquare(g.Sub(g.Flatten(a), g.Flatten(b)), axes=[1], keepdims=0)
    shortfall = g.Relu(g.Sub(p.margin, squared if p.legacy_version else g.Sqrt(squared)))
    unlike = shortfall if p.legacy_version else g.Mul(shortfall, shortfall)
    costs = g.Where(g.Equal(g.ints(g.Reshape(flags, [-1])), 0), unlike, squared)
    return g.Div(g.affine(g.total(costs), 0.5), _items(g, a))
