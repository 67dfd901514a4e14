"""The ops that change each value on its own."""

import math
from typing import Any

import numpy as np

from .arithmetic import multiply, reduced, subtract
from .builder import RULES, Builder, Op, Value, imports, require


def _one_layer(op_kind: str, kind: str, **fields: Any) -> None:
    RULES[op_kind] = lambda b, op: b.layer(kind, op.x, **fields)


for _op_kind, _kind in {
    "Relu": "ReLU",
    "Sigmoid": "Sigmoid",
    "Tanh": "TanH",
    "Abs": "AbsVal",
    "Softplus": "BNLL",
    "Exp": "Exp",
    "Log": "Log",
}.items():
    _one_layer(_op_kind, _kind)
_one_layer("Neg", "Power", power_param={"scale": -1})
_one_layer("Sqrt", "Power", power_param={"power": 0.5})
_one_layer("Reciprocal", "Power", power_param={"power": -1})


@imports("LeakyRelu")
def leaky_relu(b: Builder, op: Op) -> Value:
    return b.layer("ReLU", op.x, relu_param={"negative_slope": op.get("alpha", 0.01)})


@imports("Elu")
def elu(b: Builder, op: Op) -> Value:
    return b.layer("ELU", op.x, elu_param={"alpha": op.get("alpha", 1)})


@imports("Selu")
def selu(b: Builder, op: Op) -> Value:
    y = b.layer("ELU", op.x, elu_param={"alpha": op.get("alpha", 1.67326319)})
    return b.power(y, op.get("gamma", 1.05070102))


@imports("PRelu")
def prelu(b: Builder, op: Op) -> Value:
    x, slopes = op.x, op.constant(1, "slope")
    sizes = np.ones(x.ndim, int)
    sizes[list(x.order[x.ndim - slopes.ndim :])] = slopes.shape
    if x.ndim > 1 and slopes.size == sizes[1]:
        is_shared = slopes.size == 1
        settings = {"channel_shared": is_shared}
        return b.layer("PReLU", x, blobs=[slopes.ravel()], prelu_param=settings)
    below = multiply(b, b.layer("ReLU", b.power(x, -1)), slopes)
    return b.eltwise("SUM", b.layer("ReLU", x), below, coeff=[1, -1])


def _clipped(b: Builder, x: Value, low: float, high: float) -> Value:
    low, largest = min(low, high), float(np.finfo(np.float32).max)
    if low == 0 and high >= largest:
        return b.layer("ReLU", x)
    if not b.is_strict:
        limits = {"min": max(low, -largest), "max": min(high, largest)}
        is_relu6 = (low, high) == (0, 6)
        return b.layer("ReLU6", x) if is_relu6 else b.layer("Clip", x, clip_param=limits)
    y = b.power(b.layer("ReLU", b.power(x, shift=-low)), shift=low) if low > -largest else x
    if high >= largest:
        return y
    return b.eltwise("SUM", y, b.layer("ReLU", b.power(x, shift=-high)), coeff=[1, -1])


@imports("Clip")
def clip(b: Builder, op: Op) -> Value:
    limits = op.constant(1, "min", -np.inf), op.constant(2, "max", np.inf)
    return _clipped(b, op.x, *(np.asarray(limit).item() for limit in limits))


@imports("Quantize")
def quantize(b: Builder, op: Op) -> Value:
    return b.layer("Quantize", op.x, quantize_param=op.node.settings)


@imports("HardSigmoid")
def hard_sigmoid(b: Builder, op: Op) -> Value:
    return _clipped(b, b.power(op.x, op.get("alpha", 0.2), op.get("beta", 0.5)), 0, 1)


@imports("HardSwish")
def hard_swish(b: Builder, op: Op) -> Value:
    if b.is_strict:
        return b.eltwise("PROD", op.x, _clipped(b, b.power(op.x, 1 / 6, 0.5), 0, 1))
    return b.layer("HardSwish", op.x)


@imports("Swish")
def swish(b: Builder, op: Op) -> Value:
    beta = op.get("alpha", 1)
    if b.is_strict:
        return b.eltwise("PROD", op.x, b.layer("Sigmoid", b.power(op.x, beta)))
    return b.layer("Swish", op.x, swish_param={"beta": beta})


@imports("Mish")
def mish(b: Builder, op: Op) -> Value:
    if b.is_strict:
        return b.eltwise("PROD", op.x, b.layer("TanH", b.layer("BNLL", op.x)))
    return b.layer("Mish", op.x)


@imports("Gelu")
def gelu(b: Builder, op: Op) -> Value:
    x = op.x
    if op.get("approximate", "none") == "none":
        return b.layer("GELU", x)
    gain = math.sqrt(8 / math.pi)  # (1 + tanh(z)) / 2 is sigmoid(2z).
    z = b.eltwise("PROD", x, b.power(b.power(x, power=2), 0.044715 * gain, gain))
    return b.eltwise("PROD", x, b.layer("Sigmoid", z))


@imports("Pow")
def power(b: Builder, op: Op) -> Value:
    exponent = op.constant(1, "Y")
    require(np.unique(exponent).size == 1, "it has several exponents")
    return b.expand(b.power(op.x, power=float(exponent.flat[0])), op.shape)


@imports("Softmax", "LogSoftmax")
def softmax(b: Builder, op: Op) -> Value:
    is_flat = op.source.opset < 13  # It then took all axes from `axis` on as one.
    x, axis = op.x, op.axis(1 if is_flat else -1)
    if is_flat:
        x = b.replace_axes(x, axis, x.ndim, [-1])
    if op.kind == "Softmax":
        y = b.layer("Softmax", x, softmax_param={"axis": x.order[axis]})
    else:
        y = _log_softmax(b, x, axis)
    return b.reshape(y, op.shape)


def _log_softmax(b: Builder, x: Value, axis: int) -> Value:
    """The logarithm of a Softmax would be -inf for a score that is 100 under the best."""
    x = subtract(b, x, reduced(b, "Max", x, [axis]))
    return subtract(b, x, b.layer("Log", reduced(b, "Sum", b.layer("Exp", x), [axis])))
