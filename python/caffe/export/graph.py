"""An ONNX graph that is being written, and a Caffe layer's view of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from .._caffe import Error
from ..net import Array

FLOAT, DOUBLE, INT, BOOL = (
    TensorProto.FLOAT,
    TensorProto.DOUBLE,
    TensorProto.INT64,
    TensorProto.BOOL,
)
END = 2**62  # Of a Slice.


@dataclass
class Graph:
    """`graph.Relu(x)` adds that op and returns the name of its result.

    An operand is a value's name, or else a constant: ints become int64, and floats float32.
    """

    taken: set[str]
    stem: str = ""  # Of new names.
    nodes: list[Any] = field(default_factory=list)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)
    makers: dict[str, Any] = field(default_factory=dict)  # The node of each value.
    counts: dict[str, int] = field(default_factory=dict)
    shared: set[str] = field(default_factory=set)  # Values that must stay as they are.

    def name(self) -> str:
        name = self.stem
        while not name or name in self.taken:
            self.counts[self.stem] = self.counts.get(self.stem, 0) + 1
            name = f"{self.stem}.{self.counts[self.stem]}"
        self.taken.add(name)
        return name

    def value(self, operand: Any, dtype: Any = None) -> str:
        if isinstance(operand, str):
            return operand
        array, name = np.asarray(operand), self.name()
        usual = np.float32 if array.dtype.kind == "f" else np.int64
        self.constants[name] = np.asarray(array, dtype or usual)
        return name

    def initializers(self) -> Iterator[Any]:
        used = {name for node in self.nodes for name in node.input}
        return (numpy_helper.from_array(x, n) for n, x in self.constants.items() if n in used)

    def add(self, kind: str, *operands: Any, results: int = 1, **attributes: Any) -> list[str]:
        outputs = [self.name() for _ in range(results)]
        inputs = [self.value(operand) for operand in operands]
        self.nodes.append(helper.make_node(kind, inputs, outputs, outputs[0], **attributes))
        self.makers.update(dict.fromkeys(outputs, self.nodes[-1]))
        return outputs

    def __getattr__(self, kind: str) -> Callable[..., str]:
        return lambda *operands, **attributes: self.add(kind, *operands, **attributes)[0]

    def affine(self, x: str, scale: float, shift: float = 0) -> str:
        x = x if scale == 1 else self.Mul(x, float(scale))
        return x if shift == 0 else self.Add(x, float(shift))

    def cut(self, x: str, axis: int, start: int, end: int) -> str:
        return self.Slice(x, [start], [end], [axis])

    def parts(self, x: str, axis: int, count: int) -> list[str]:
        return self.add("Split", x, axis=axis, results=count)

    def total(self, x: str) -> str:
        return self.ReduceSum(x, keepdims=0)

    def size(self, x: str, axis: int) -> str:
        """That of one axis, as a vector of one."""
        return self.Shape(x, start=axis, end=axis + 1)

    def floats(self, x: str) -> str:
        return self.Cast(x, to=FLOAT)

    def ints(self, x: str) -> str:
        return self.Cast(x, to=INT)


@dataclass
class Layer:
    param: Any  # Its LayerParameter.
    bottoms: list[str]
    shapes: list[tuple[int, ...]]  # Of the bottoms, at the batch size that the net has now.
    top_shapes: list[tuple[int, ...]]
    blobs: list[Array]
    constant_top: Callable[[], Array]  # Computes it, for a layer that reads only shapes.
    # Its blobs' names, if originals.py describes it.
    stored: list[str] = field(default_factory=list)

    @property
    def x(self) -> str:
        return self.bottoms[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def training(self) -> bool:
        return bool(self.param.phase == 0)

    def axis(self, axis: int) -> int:
        return axis % max(len(self.shape), 1)

    def aligned(self, values: Array, axis: int) -> Array:
        """The values with axes of 1 after them, so that their own start at `axis` of the bottom."""
        return values.reshape(values.shape + (1,) * (len(self.shape) - axis - values.ndim))

    def refuse(self, why: str) -> NoReturn:
        raise Error(f'layer "{self.param.name}" ({self.param.type}) cannot be exported: {why}')

    def require(self, holds: object, why: str) -> None:
        if not holds:
            self.refuse(why)


Rule = Callable[[Graph, Layer], str | list[str]]
RULES: dict[str, Rule] = {}


def exports(*kinds: str) -> Callable[[Rule], Rule]:
    """Marks the function that writes these types of layer, and returns their tops."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register
