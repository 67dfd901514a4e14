"""LSTM. Its input is [steps, batch, features]."""

from typing import Any

import numpy as np

from ..proto import caffe_pb2
from .arithmetic import add, reduced
from .builder import Builder, Op, Value, imports, require
from .shapes import picked
from .source import Constant


def _gates(weights: Constant) -> Constant:
    """From ONNX's order, i, o, f, c, to Caffe's."""
    i, o, f, c = np.split(weights, 4)
    return np.concatenate([i, f, o, c])


def _first_state(b: Builder, zeros: Value, given: Any, direction: int) -> Value:
    if isinstance(given, Value):
        return b.plain(b.cut(given, 0, direction, direction + 1))
    return add(b, zeros, given[direction]) if np.any(given) else zeros


@imports("LSTM")
def lstm(b: Builder, op: Op) -> list[Value]:
    w, r, bias = op.constant(1, "W"), op.constant(2, "R"), op.constant(3, "B")
    size, turned = r.shape[2], [1, 0, 2] if op.get("layout") else [0, 1, 2]
    x = b.plain(op.x.transpose(turned))
    steps, batch, _ = x.shape
    require(
        np.all(op.constant(4, "sequence_lens", steps) == steps), "its sequences differ in length"
    )
    require(not np.any(op.constant(7, "P", 0)), "LSTM has no peepholes")
    is_usual = op.get("activations") in (None, [b"Sigmoid", b"Tanh", b"Tanh"] * len(w))
    require(is_usual, "LSTM has only the usual activations")
    require(not op.get("clip") and not op.get("input_forget"), "LSTM has no clip or input_forget")
    bias = np.zeros((len(w), 4 * size)) if bias is None else np.add(*np.split(bias, 2, axis=1))
    given = [None if z is None else z.transpose(turned) for z in (op.input(5), op.input(6))]
    # These are made from x, so that the steps and the batch stay free.
    column = reduced(b, "Sum", x, [2])
    goes_on = b.power(b.replace_axes(column, 1, 3, [-1]), 0, 1)
    zeros = b.tile(b.power(b.cut(column, 0, 0, 1), 0), [1, 1, size])
    results = []
    for direction in range(len(w)):
        is_reverse = direction == 1 or op.get("direction") == "reverse"
        order = range(steps)[:: -1 if is_reverse else 1]
        states = [_first_state(b, zeros, z, direction) for z in given]
        param = caffe_pb2.LayerParameter(type="LSTM", propagate_down=[True, False, False, False])
        param.recurrent_param.num_output, param.recurrent_param.expose_hidden = size, True
        shapes = [(steps, batch, size), (1, batch, size), (1, batch, size)]
        blobs = [_gates(z[direction]) for z in (w, bias, r)]
        y, *last = b.add(param, [picked(b, x, 0, order), goes_on, *states], shapes, blobs)
        results.append([b.replace_axes(picked(b, y, 0, order), 1, 1, [1]), *last])
    y, h, c = (b.concat(parts, axis) for parts, axis in zip(zip(*results), (1, 0, 0)))
    return [
        y.transpose([2, 0, 1, 3]) if op.get("layout") else y,
        *(z.transpose(turned) for z in (h, c)),
    ]
