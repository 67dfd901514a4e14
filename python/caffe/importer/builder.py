"""A Caffe net that is being written, and an ONNX node's view of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..proto import caffe_pb2
from .source import Constant, Node, Shape, Source

# The types that the rules may write and that Caffe 1.0 lacks.
_NEWER = """
    Clip DetectionOutput GELU GroupNorm HardSwish Interp LayerNorm Mish Pad Permute PriorBox Proposal
    PSROIPooling Quantize ReLU6 ROIPooling ShuffleChannel SmoothL1Loss Swish Upsample
"""


class Refusal(Exception):
    """Says why a node cannot be imported."""


def require(holds: object, why: str) -> None:
    if not holds:
        raise Refusal(why)


@dataclass(frozen=True)
class Value:
    """A blob, whose axis order[i] is the model's axis i.

    So a Transpose costs nothing until a layer needs its axes in place, and most never do.
    """

    blob: str
    blob_shape: Shape
    order: Shape

    @classmethod
    def of(cls, blob: str, shape: Sequence[int]) -> "Value":
        return cls(blob, tuple(map(int, shape)), tuple(range(len(shape))))

    @property
    def shape(self) -> Shape:
        return tuple(self.blob_shape[axis] for axis in self.order)

    @property
    def ndim(self) -> int:
        return len(self.order)

    @property
    def stored(self) -> "Value":
        return Value.of(self.blob, self.blob_shape)

    def transpose(self, axes: Sequence[int]) -> "Value":
        return replace(self, order=tuple(self.order[axis] for axis in axes))


Operand = Value | Constant


@dataclass
class Layer:
    param: Any  # Its LayerParameter.
    blobs: list[Constant]
    stem: str


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass
class Builder:
    """A layer's one top has the layer's name, which starts with the `stem`."""

    is_strict: bool  # It may write only what Caffe 1.0 has.
    has_free_size: bool
    stem: str = ""
    layers: list[Layer] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)
    known: dict[bytes, list[str]] = field(default_factory=dict)  # The tops of layers without blobs.
    unexpanded: dict[Value, Value] = field(default_factory=dict)  # What each Expand was given.
    concats: dict[tuple[Any, ...], Value] = field(default_factory=dict)  # By axis and parts.

    def unique(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self.taken:
            count += 1
            name = f"{wanted}_{count}"
        self.taken.add(name)
        return name

    def name(self, suffix: str) -> str:
        return self.unique(f"{self.stem}/{suffix}")

    def add(
        self,
        param: Any,
        bottoms: Sequence[Value],
        shapes: Sequence[Sequence[int]],
        blobs: Sequence[Constant] = (),
    ) -> list[Value]:
        """Gives its tops, which have these shapes. A layer that is already there is used again."""
        is_newer = param.type in _NEWER.split()
        require(not (self.is_strict and is_newer), f"Caffe 1.0 has no {param.type} layer")
        require(all(map(all, shapes)), "its result is empty")
        param.bottom[:] = [x.blob for x in bottoms]
        key = param.SerializePartialToString() + bytes(len(shapes))
        if blobs or key not in self.known:
            param.name = self.name(param.type.lower())
            several = (self.name(str(i)) for i in range(len(shapes)))
            self.known[key] = param.top[:] = [param.name] if len(shapes) == 1 else list(several)
            self.layers.append(Layer(param, list(blobs), self.stem))
        return [Value.of(top, shape) for top, shape in zip(self.known[key], shapes)]

    def layer(
        self,
        kind: str,
        *bottoms: Value,
        shape: Sequence[int] | None = None,
        blobs: Sequence[Constant] = (),
        **fields: Any,
    ) -> Value:
        """Without a `shape`, its top is like its first bottom."""
        param = caffe_pb2.LayerParameter(type=kind, **fields)
        (y,) = self.add(param, bottoms, [bottoms[0].blob_shape if shape is None else shape], blobs)
        return y.transpose(bottoms[0].order) if shape is None else y

    def fixed(self, kind: str, *bottoms: Value, blobs: Sequence[Constant], **fields: Any) -> Value:
        """A layer whose blobs are arithmetic, which training must not change."""
        specs = [{"lr_mult": 0, "decay_mult": 0}] * len(blobs)
        return self.layer(kind, *bottoms, blobs=blobs, param=specs, **fields)

    def plain(self, x: Operand) -> Value:
        """A blob with the model's own order of axes."""
        if not isinstance(x, Value):
            settings = {"shape": {"dim": x.shape}}
            return self.fixed("Parameter", blobs=[x], shape=x.shape, parameter_param=settings)
        if x == x.stored:
            return x
        moved = [axis for axis in x.order if axis == 0 or x.blob_shape[axis] > 1]
        if moved == sorted(moved) and (self.is_strict or len(moved) < 3):
            return self.reshape(x.stored, x.shape)
        return self.layer("Permute", x, shape=x.shape, permute_param={"order": x.order})

    def arranged(self, x: Operand, order: Sequence[int]) -> Value:
        """The same values, in a blob that has this order."""
        return self.plain(x.transpose(np.argsort(order).tolist())).transpose(order)

    def replace_axes(self, x: Value, first: int, end: int, sizes: Sequence[int]) -> Value:
        """A Reshape that leaves the other axes free. One of the sizes may be -1."""
        rest = math.prod(x.shape[first:end]) // abs(math.prod(sizes))
        shape = (*x.shape[:first], *(rest if n < 0 else n for n in sizes), *x.shape[end:])
        if shape == x.shape:
            return x
        x = self.plain(x)
        if len(sizes) == 1 and end > first:
            span = {"axis": first, "end_axis": end - 1 if end < x.ndim else -1}
            return self.layer("Flatten", x, shape=shape, flatten_param=span)
        settings = {"shape": {"dim": sizes}, "axis": first, "num_axes": end - first}
        return self.layer("Reshape", x, shape=shape, reshape_param=settings)

    def reshape(self, x: Value, shape: Sequence[int], open_axis: int | None = None) -> Value:
        """The axes at either end that keep their sizes stay free, and so does the open one."""
        first = last = 0
        most = min(x.ndim, len(shape))
        while first < most and x.shape[first] == shape[first]:
            first += 1
        while first + last < most and x.shape[-1 - last] == shape[-1 - last]:
            last += 1
        if first + last == len(shape) < x.ndim and first > 0:  # So that it is a Flatten.
            first -= 1
        sizes = [-1 if axis == open_axis else size for axis, size in enumerate(shape)]
        return self.replace_axes(x, first, x.ndim - last, sizes[first : len(shape) - last])

    def split(self, x: Value, axis: int, points: Sequence[int]) -> list[Value]:
        if not points:
            return [x]
        ends, axis = [0, *points, x.shape[axis]], x.order[axis]
        shapes = [resized(x.blob_shape, axis, size) for size in np.diff(ends).tolist()]
        settings = {"axis": axis, "slice_point": points}
        param = caffe_pb2.LayerParameter(type="Slice", slice_param=settings)
        return [y.transpose(x.order) for y in self.add(param, [x], shapes)]

    def cut(self, x: Value, axis: int, start: int, end: int) -> Value:
        require(start < end, "its result is empty")
        points = [point for point in (start, end) if 0 < point < x.shape[axis]]
        return self.split(x, axis, points)[int(start > 0)]

    def concat(self, parts: Sequence[Operand], axis: int) -> Value:
        first = next(x for x in parts if isinstance(x, Value))
        values = [self.arranged(x, first.order) for x in parts if x.shape[axis]]
        if len(values) == 1:
            return values[0]
        place = first.order[axis]
        # DenseNet joins all its features anew for each layer. Extending the last Concat copies none.
        key = axis, *values
        if shorter := self.concats.get(key[:-1]):
            values = [shorter, values[-1]]
        shape = resized(first.blob_shape, place, sum(x.shape[axis] for x in values))
        y = self.layer("Concat", *values, shape=shape, concat_param={"axis": place})
        self.concats[key] = y.transpose(first.order)
        return self.concats[key]

    def tile(self, x: Value, repeats: Sequence[int]) -> Value:
        for axis, count in zip(x.order, repeats):
            if count != 1:
                shape = resized(x.blob_shape, axis, x.blob_shape[axis] * count)
                y = self.layer("Tile", x, shape=shape, tile_param={"axis": axis, "tiles": count})
                x = y.transpose(x.order)
        return x

    def expand(self, x: Value, shape: Sequence[int]) -> Value:
        x = self.replace_axes(x, 0, 0, [1] * (len(shape) - x.ndim))
        return self.tile(x, [new // old for new, old in zip(shape, x.shape)])

    def power(self, x: Value, scale: float = 1, shift: float = 0, power: float = 1) -> Value:
        """(shift + scale * x)^power"""
        if (scale, shift, power) == (1, 0, 1):
            return x
        return self.layer("Power", x, power_param={"power": power, "scale": scale, "shift": shift})

    def eltwise(self, operation: str, *terms: Value, coeff: Sequence[float] = ()) -> Value:
        bottoms = (self.arranged(x, terms[0].order) for x in terms)
        settings = {"operation": operation, "coeff": coeff}
        return self.layer("Eltwise", *bottoms, eltwise_param=settings)


class Op:
    """A node with its inputs, each of which is a Value, a constant, or None if it is left out."""

    def __init__(self, source: Source, node: Node, values: dict[str, Any]) -> None:
        self.source, self.node, self.values, self.kind = source, node, values, node.kind
        self.inputs: list[Any] = [values[name] if name else None for name in node.inputs]
        self.get: Callable[..., Any] = node.settings.get

    @property
    def x(self) -> Value:
        require(isinstance(self.inputs[0], Value), "its first input is a constant and another not")
        return self.inputs[0]  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape:
        """That of its first output."""
        require(self.source.knows(self.node.outputs[:1]), "its result's shape depends on the data")
        return self.source.shapes[self.node.outputs[0]]

    def input(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def constant(self, index: int, name: str, usual: Any = None) -> Any:
        """That input, or the attribute that it was in older opsets."""
        given = self.input(index)
        require(not isinstance(given, Value), f"its input {name} is not a constant")
        return self.get(name, usual) if given is None else given

    def integers(self, index: int, name: str, usual: Any = ()) -> list[int]:
        return [int(n) for n in np.ravel(self.constant(index, name, usual))]

    def axis(self, usual: int) -> int:
        return int(self.get("axis", usual) % self.x.ndim)

    def needs(self, output: int) -> bool:
        return bool(self.source.needed.intersection(self.node.outputs[output : output + 1]))


Rule = Callable[[Builder, Op], Value | Sequence[Value]]
RULES: dict[str, Rule] = {}


def imports(*kinds: str) -> Callable[[Rule], Rule]:
    """Marks the function that writes these ops as layers, and returns their outputs."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register
