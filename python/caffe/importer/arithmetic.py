"""Sums and products that broadcast, reductions, and matrix products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .builder import Builder, Op, Operand, Value, imports, require
from .source import Constant

_MOST_TERMS = 16  # Of a sum along an inner axis that is written as a Slice and an Eltwise.


def _lined_up(b: Builder, x: Operand, y: Operand) -> tuple[Value, Operand]:
    """The larger blob, at the shape of the result, and the other with as many axes."""
    shape = np.broadcast_shapes(x.shape, y.shape)
    x, y = sorted((x, y), key=lambda z: -math.prod(z.shape) if isinstance(z, Value) else 0)
    x = b.expand(x if isinstance(x, Value) else b.plain(x), shape)
    if not isinstance(y, Value):
        return x, y.reshape((1,) * (x.ndim - y.ndim) + y.shape)
    return x, b.replace_axes(y, 0, 0, [1] * (x.ndim - y.ndim))


def _broadcast(b: Builder, is_product: bool, first: Operand, second: Operand) -> Value:
    """Scale and Bias take an operand that matches a run of the bottom's axes."""
    if isinstance(second, Value) and first.shape == second.shape:  # As of x * gate.expand_as(x).
        second = b.unexpanded.get(second, second)
    x, y = _lined_up(b, first, second)
    kind, block = ("Scale", "scale_param") if is_product else ("Bias", "bias_param")
    if not isinstance(y, Value) and y.size == 1:
        return b.power(x, float(y.item())) if is_product else b.power(x, shift=float(y.item()))
    y = y.transpose(np.argsort(x.order).tolist())
    axes = [axis for axis, size in enumerate(y.shape) if size > 1]
    has_batch = all(isinstance(z, Value) and z.ndim == x.ndim for z in (first, second))
    if has_batch and x.ndim and y.shape[0] == x.blob_shape[0]:
        axes.insert(0, 0)
    start, end = (axes[0], axes[-1] + 1) if axes else (0, 0)
    covered = (*y.shape[:start], *x.blob_shape[start:end], *y.shape[end:])
    fields: dict[str, Any] = {block: {"axis": start}}
    if not isinstance(y, Value):
        fields[block]["num_axes"] = end - start
        return b.layer(kind, x, blobs=[np.broadcast_to(y, covered)], **fields)
    y = b.expand(y, covered)
    if y.shape == x.blob_shape and (has_batch or start == 0):
        return b.eltwise("PROD" if is_product else "SUM", x, y.transpose(x.order))
    y = b.replace_axes(y, end - 1, y.ndim, [-1]) if end else b.reshape(y, ())
    return b.layer(kind, x, b.plain(b.replace_axes(y, 0, start, [])), **fields)


def add(b: Builder, x: Operand, y: Operand) -> Value:
    return _broadcast(b, False, x, y)


def multiply(b: Builder, x: Operand, y: Operand) -> Value:
    return _broadcast(b, True, x, y)


def _power(b: Builder, x: Operand, scale: float = 1, power: float = 1) -> Operand:
    return b.power(x, scale, 0, power) if isinstance(x, Value) else (scale * x) ** power


def subtract(b: Builder, x: Operand, y: Operand) -> Value:
    if isinstance(x, Value) and isinstance(y, Value) and x.shape == y.shape:
        return b.eltwise("SUM", x, y, coeff=[1, -1])
    return add(b, x, _power(b, y, -1))


def _divide(b: Builder, x: Operand, y: Operand) -> Value:
    return multiply(b, x, _power(b, y, power=-1))


def _maximum(b: Builder, first: Operand, second: Operand) -> Value:
    x, y = _lined_up(b, first, second)
    if not isinstance(y, Value):  # Made from x, whose sizes thus stay free.
        y = add(b, b.power(x, 0), y)
    return b.eltwise("MAX", x, b.expand(y, x.shape))


def _minimum(b: Builder, x: Operand, y: Operand) -> Value:
    return b.power(_maximum(b, _power(b, x, -1), _power(b, y, -1)), -1)


_BINARY = {"Sub": subtract, "Mul": multiply, "Div": _divide, "Max": _maximum, "Min": _minimum}


@imports("Add", "Sum", "Mean", *_BINARY)
def binary(b: Builder, op: Op) -> Value:
    combine = functools.partial(_BINARY.get(op.kind, add), b)
    y: Value = functools.reduce(combine, op.inputs)
    return b.power(y, 1 / len(op.inputs)) if op.kind == "Mean" else y


def _is_pooling(b: Builder, x: Value, axes: Sequence[int]) -> bool:
    is_spatial = sorted(x.order[axis] for axis in axes) == list(range(2, x.ndim))
    return is_spatial and x.ndim > 2 and (x.ndim == 4 or not b.is_strict)


def reduced(b: Builder, kind: str, x: Value, axes: Sequence[int]) -> Value:
    """Its Sum, Mean, Max, L1 or SumSquare, which keeps those axes at size 1."""
    if kind in ("Max", "Mean") and _is_pooling(b, x, axes):
        settings: dict[str, Any] = {
            "pool": "MAX" if kind == "Max" else "AVE",
            "global_pooling": True,
        }
        shape = x.blob_shape[:2] + (1,) * len(axes)
        return b.layer("Pooling", x, shape=shape, pooling_param=settings).transpose(x.order)
    size, is_last = x.shape[axes[0]], x.order[axes[0]] == x.ndim - 1
    if kind == "Sum" and len(axes) == 1 and 1 < size <= _MOST_TERMS and axes[0] and not is_last:
        return b.eltwise("SUM", *b.split(x, axes[0], range(1, size)))
    kept = sorted(set(range(x.ndim)) - set(axes), key=x.order.__getitem__)
    order = [*kept, *sorted(axes, key=x.order.__getitem__)]
    needs_permute = x.transpose(order).order != x.stored.order
    if b.is_strict and kind in ("Sum", "Mean") and needs_permute:
        for axis in axes:
            size = x.shape[axis]
            x = mixed(b, x, axis, np.full((1, size), 1 / size if kind == "Mean" else 1))
        return x
    y = b.plain(x.transpose(order))
    sizes = y.shape[: len(kept)]
    if kind == "Max":
        y = b.replace_axes(y, len(kept), y.ndim, [-1, 1])
        y = b.replace_axes(y, 0, len(kept), [-1, 1])
        y = b.replace_axes(reduced(b, kind, y, [2, 3]), 0, 4, [-1, *sizes[1:]] if sizes else [])
    else:
        operation = {"Sum": "SUM", "Mean": "MEAN", "L1": "ASUM", "SumSquare": "SUMSQ"}[kind]
        settings = {"operation": operation, "axis": len(kept)}
        y = b.layer("Reduction", y, shape=sizes, reduction_param=settings)
    return b.replace_axes(y, y.ndim, y.ndim, [1] * len(axes)).transpose(np.argsort(order).tolist())


def squeezed(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    kept = [place for axis, place in enumerate(x.order) if axis not in axes]
    y, end = x.stored, x.ndim
    for first in reversed([-1, *sorted(kept)]):  # Each run of axes that go joins the one before.
        if first + 1 < end:
            y = b.replace_axes(y, max(first, 0), end, [-1] if first >= 0 else [])
        end = first
    return y.transpose([sorted(kept).index(place) for place in kept])


@imports(*(f"Reduce{kind}" for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare")))
def reduction(b: Builder, op: Op) -> Value:
    x, kind = op.x, op.kind.removeprefix("Reduce")
    axes = [axis % x.ndim for axis in op.integers(1, "axes")]
    if not axes and (op.get("noop_with_empty_axes") or not x.ndim):
        is_size = kind in ("L1", "L2")
        return b.layer("AbsVal", x) if is_size else b.power(x, power=1 + (kind == "SumSquare"))
    axes = axes or list(range(x.ndim))
    if kind == "Min":
        y = b.power(reduced(b, "Max", b.power(x, -1), axes), -1)
    elif kind == "L2":
        y = b.power(reduced(b, "SumSquare", x, axes), power=0.5)
    else:
        y = reduced(b, kind, x, axes)
    return y if op.get("keepdims", 1) else squeezed(b, y, axes)


@imports("GlobalAveragePool", "GlobalMaxPool")
def global_pooling(b: Builder, op: Op) -> Value:
    return reduced(b, "Max" if "Max" in op.kind else "Mean", op.x, range(2, op.x.ndim))


def _product(b: Builder, x: Value, weights: Constant) -> Value:
    """x * weights^T. On an image's channels it is a 1 x 1 convolution, which transposes nothing."""
    settings: dict[str, Any] = {"num_output": len(weights), "bias_term": False}
    if x.ndim > 2 and x.order[-1] == 1:
        shape = (x.blob_shape[0], len(weights), *x.blob_shape[2:])
        settings["kernel_size"] = [1]
        y = b.layer("Convolution", x, shape=shape, blobs=[weights], convolution_param=settings)
        return y.transpose(x.order)
    shape, settings["axis"] = (*x.shape[:-1], len(weights)), x.ndim - 1
    x = b.plain(x)
    return b.layer("InnerProduct", x, shape=shape, blobs=[weights], inner_product_param=settings)


@imports("MatMul", "Gemm")
def matrix_product(b: Builder, op: Op) -> Value:
    x, weights, bias = op.inputs[0], op.inputs[1], op.input(2)
    is_linear = isinstance(x, Value) and not isinstance(weights, Value) and weights.ndim == 2
    require(is_linear, "its second factor is not one constant matrix; attention cannot be imported")
    weights = op.get("alpha", 1) * (weights if op.get("transB") else weights.T)
    turned = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    y = _product(b, x.transpose(turned) if op.get("transA") else x, weights)
    return y if bias is None else add(b, y, _power(b, bias, op.get("beta", 1)))


def mixed(b: Builder, x: Value, axis: int, matrix: Constant) -> Value:
    """Cell i along the axis becomes the sum of matrix[i, j] times cell j."""
    if x != x.stored:
        return mixed(b, x.stored, x.order[axis], matrix).transpose(x.order)
    rest = x.shape[axis + 1 :]
    y = b.replace_axes(x, axis + 1, x.ndim, [math.prod(rest), 1]) if len(rest) != 2 else x
    y = b.replace_axes(y, 0, axis, [-1])
    settings = {"num_output": len(matrix), "bias_term": False, "kernel_size": [1]}
    shape = (y.shape[0], len(matrix), *y.shape[2:])
    y = b.fixed("Convolution", y, shape=shape, blobs=[matrix], convolution_param=settings)
    y = b.replace_axes(y, 2, 4, rest)
    return b.replace_axes(y, 0, 1, [-1, *x.shape[1:axis]] if axis else [])
