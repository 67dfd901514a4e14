"""Finds what exporters spell out in several nodes, such as x * sigmoid(x), and makes it one.

A pattern is a tuple of an op and its inputs' patterns, a name for any value, or a number.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from .source import Node, Source


@dataclass
class Match:
    values: dict[str, str]
    nodes: list[Node]  # From the last of the graph's to the first.

    def node(self, kind: str) -> Node:
        return next(node for node in self.nodes if node.kind == kind)


# It gives the op, inputs and settings that replace a match, or None if the match will not do.
Replacement = tuple[str, list[str], dict[str, Any]] | None
Rewrite = Callable[[Source, Match], Replacement]


def _of_x(kind: str) -> Rewrite:
    return lambda source, match: (kind, [match.values["x"]], {})


def _scaled_swish(source: Source, match: Match) -> Replacement:
    beta = source.constants.get(match.values["beta"])
    if beta is None or beta.size != 1:
        return None
    return "Swish", [match.values["x"]], {"alpha": beta.item()}


def _hard_swish(source: Source, match: Match) -> Replacement:
    settings = match.node("HardSigmoid").settings
    line = settings.get("alpha", 0.2), settings.get("beta", 0.5)
    return ("HardSwish", [match.values["x"]], {}) if np.allclose(line, (1 / 6, 0.5)) else None


def _layer_norm(source: Source, match: Match) -> Replacement:
    x, eps = match.values["x"], source.constants.get(match.values["eps"])
    rank = len(source.shapes[x])
    means = [node for node in match.nodes if node.kind == "ReduceMean"]
    axes = {tuple(sorted(axis % rank for axis in node.settings.get("axes", []))) for node in means}
    first, *others = axes
    if eps is None or eps.size != 1 or others or not first or first[-1] - first[0] >= len(first):
        return None
    if not all(node.settings.get("keepdims", 1) for node in means):
        return None
    return "LayerNormalization", [x], {"axis": first[0], "count": len(first), "epsilon": eps.item()}


def _group_norm(source: Source, match: Match) -> Replacement:
    x, norm = match.values["x"], match.node("InstanceNormalization")
    shape, (items, groups, *_) = source.shapes[x], source.shapes[norm.inputs[0]]
    scale, shift = (source.constants.get(name, np.nan) for name in norm.inputs[1:])
    if source.shapes[match.nodes[0].outputs[0]] != shape or items != shape[0] or len(shape) < 2:
        return None
    if shape[1] % groups or np.any(scale != 1) or np.any(shift != 0):
        return None
    return "GroupNormalization", [x], norm.settings | {"num_groups": groups}


def _shuffle(source: Source, match: Match) -> Replacement:
    x, turn = match.values["x"], match.node("Transpose")
    shape, parts = source.shapes[x], source.shapes[turn.inputs[0]]
    if turn.settings.get("perm") != [0, 2, 1, *range(3, len(parts))] or len(shape) < 3:
        return None
    is_by_channel = (parts[0], parts[1] * parts[2]) == shape[:2]
    if not is_by_channel or source.shapes[match.nodes[0].outputs[0]] != shape:
        return None
    return "ShuffleChannel", [x], {"group": parts[1]}


def _padded_convolution(source: Source, match: Match) -> Replacement:
    conv, pad = match.nodes
    widths, value, *axes = (source.constants.get(x) for x in [*pad.inputs, "", ""][1:4])
    widths = pad.settings.get("pads", widths)
    is_known = all(name in source.constants for name in pad.inputs[1:] if name)
    if not is_known or axes[0] is not None or np.any(pad.settings.get("value", value)):
        return None
    ends = np.array(widths).reshape(2, -1)
    if pad.settings.get("mode", "constant") != "constant" or ends[:, :2].any() or ends.min() < 0:
        return None
    if conv.settings.get("auto_pad", "").startswith("SAME"):
        return None
    pads = (ends[:, 2:].ravel() + conv.settings.get("pads", 0)).tolist()
    follows_size = any(source.measured.get(name) for name in pad.inputs[1:2])
    settings = conv.settings | {"pads": pads, "auto_pad": "NOTSET", "follows_size": follows_size}
    return "Conv", [pad.inputs[0], *conv.inputs[1:]], settings


def _rounding(source: Source, match: Match) -> Replacement:
    """Both nodes must have the same levels: one scale, and one zero point of eight bits."""
    levels = []
    for node in match.nodes:
        _, scale, zero, *_ = *node.inputs, ""
        given = source.constants.get(scale), source.constants.get(zero) if zero else np.uint8(0)
        if given[0] is None or given[1] is None or given[0].size != 1:
            return None
        levels.append((given[0].item(), given[1].item()))
    kind = source.types[match.node("QuantizeLinear").outputs[0]]
    if levels[0] != levels[1] or kind not in (TensorProto.UINT8, TensorProto.INT8):
        return None
    settings = {
        "scale": levels[0][0],
        "zero_point": levels[0][1] + 128 * (kind == TensorProto.INT8),
    }
    return "Quantize", [match.values["x"]], settings


def _products(a: Any, b: Any, c: Any) -> list[Any]:
    return [("Mul", ("Mul", x, y), z) for x, y, z in ((a, b, c), (a, c, b), (b, c, a))]


_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_REWRITES: list[tuple[list[Any], Rewrite]] = [
    ([("Mul", "x", ("Sigmoid", "x"))], _of_x("Swish")),
    ([("Mul", "x", ("Sigmoid", ("Mul", "x", "beta")))], _scaled_swish),
    ([("Mul", "x", ("HardSigmoid", "x"))], _hard_swish),
    (_products("x", ("Clip", ("Add", "x", 3), 0, 6), 1 / 6), _of_x("HardSwish")),
    (_products("x", ("Add", ("Erf", ("Mul", "x", 0.5**0.5)), 1), 0.5), _of_x("Gelu")),
    ([("Mul", "x", ("Tanh", ("Softplus", "x")))], _of_x("Mish")),
    (
        [
            ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", square), "eps")))
            for square in (("Pow", _CENTRED, 2), ("Mul", _CENTRED, _CENTRED))
        ],
        _layer_norm,
    ),
    ([("Reshape", ("InstanceNormalization", ("Reshape", "x")))], _group_norm),
    ([("Reshape", ("Transpose", ("Reshape", "x")))], _shuffle),
    ([("Reshape", ("Reshape", "x"))], _of_x("Identity")),
    ([("Conv", ("Pad", "x"))], _padded_convolution),
    ([("DequantizeLinear", ("QuantizeLinear", "x"))], _rounding),
]


def _restate(source: Source, node: Node) -> None:
    """Gives one spelling to what has several, so that one pattern finds them all."""
    second = source.constants.get(node.inputs[1]) if len(node.inputs) > 1 else None
    if node.kind == "Div" and second is not None and second.dtype.kind == "f" and second.all():
        node.kind, node.inputs[1] = "Mul", source.store(f"1/{node.inputs[1]}\0", 1 / second)
    elif node.kind.startswith("Reduce") and second is not None:
        node.settings["axes"], node.inputs = second.tolist(), node.inputs[:1]
    elif node.kind == "Clip" and len(node.inputs) == 1:
        for end, usual in (("min", -np.inf), ("max", np.inf)):
            limit = node.settings.get(end, usual)
            node.inputs.append(source.store(f"{limit}\0", np.float32(limit)))


def _matches(
    source: Source, makers: dict[str, Node], pattern: Any, value: str, match: Match
) -> Iterator[Match]:
    if isinstance(pattern, str):
        if match.values.get(pattern, value) == value:
            yield Match(match.values | {pattern: value}, match.nodes)
    elif not isinstance(pattern, tuple):
        constant = source.constants.get(value, np.zeros(0))
        if constant.size == 1 and math.isclose(constant.item(), pattern, rel_tol=1e-6):
            yield match
    elif (node := makers.get(value)) and node.kind == pattern[0]:
        if len(node.inputs) < len(pattern) - 1 or not source.knows([*node.inputs, value]):
            return
        for inputs in [node.inputs, node.inputs[::-1]][: 1 + (node.kind in ("Add", "Mul"))]:
            found = [Match(match.values, [*match.nodes, node])]
            for part, name in zip(pattern[1:], inputs):
                found = [y for x in found for y in _matches(source, makers, part, name, x)]
            yield from found


def join_patterns(source: Source) -> None:
    """Each keeps the shape of its x, but for Conv. A node within stays if something else reads it."""
    by_kind = defaultdict(list)
    for patterns, rewrite in _REWRITES:
        for pattern in patterns:
            by_kind[pattern[0]].append((pattern, rewrite))
    makers: dict[str, Node] = {}
    for node in source.nodes:
        _restate(source, node)
        y = node.outputs[0]
        makers[y] = node
        candidates = (
            rewrite(source, match)
            for pattern, rewrite in by_kind[node.kind]
            for match in _matches(source, makers, pattern, y, Match({}, []))
            if node.kind == "Conv" or source.shapes[match.values["x"]] == source.shapes[y]
        )
        if replacement := next(filter(None, candidates), None):
            node.kind, node.inputs, node.settings = replacement
    source.prune()
