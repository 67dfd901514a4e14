"""Writing nets in Python: `net.fc = layers.InnerProduct(net.data, num_output=10)`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from .proto import caffe_pb2


def param_name_dict() -> dict[str, str]:
    """From a layer's type to the stem of its block's name: "InnerProduct" to "inner_product"."""
    return {
        field.message_type.name.removesuffix("Parameter"): field.name.removesuffix("_param")
        for field in caffe_pb2.LayerParameter.DESCRIPTOR.fields
        if field.message_type and field.name.endswith("_param")
    }


_BLOCKS = param_name_dict()


def assign_proto(proto: Any, name: str, val: Any) -> None:
    """Sets a field. A dict fills a message; a list, or one value, adds to a repeated field."""
    field = getattr(proto, name)
    if hasattr(field, "extend"):
        for item in val if isinstance(val, (list, tuple)) else [val]:
            if isinstance(item, dict):
                _assign_all(field.add(), item)
            else:
                field.append(item)
    elif isinstance(val, dict):
        _assign_all(field, val)
    else:
        setattr(proto, name, val)


def _assign_all(proto: Any, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        assign_proto(proto, name, value)


class Top:
    """Top `n` of the layer `fn`."""

    def __init__(self, fn: "Function", n: int) -> None:
        self.fn, self.n = fn, n

    def to_proto(self) -> Any:
        return to_proto(self)


class Function:
    """A layer, with its bottoms and fields."""

    def __init__(self, type_name: str, inputs: Iterable[Top], params: Mapping[str, Any]) -> None:
        self.type_name, self.inputs, self.params = type_name, tuple(inputs), dict(params)
        for index, bottom in enumerate(self.inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.ntop: int = self.params.pop("ntop", 1)
        self.in_place: bool = self.params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))

    def _write(self, layer: Any, name_of: Callable[["Top | Function"], str]) -> None:
        layer.type = self.type_name
        layer.bottom.extend(map(name_of, self.inputs))
        layer.top.extend(layer.bottom if self.in_place else map(name_of, self.tops))
        layer.name = name_of(self.tops[0] if self.tops else self)
        stem = _BLOCKS.get(self.type_name)
        block = getattr(layer, f"{stem}_param") if stem else layer
        for name, value in self.params.items():
            owner = block if name in block.DESCRIPTOR.fields_by_name else layer
            if name not in owner.DESCRIPTOR.fields_by_name:
                raise AttributeError(f"the {self.type_name} layer {layer.name!r} has no {name!r}")
            assign_proto(owner, name, value)


def _in_order(ends: Iterable[Top | Function]) -> Iterator[Function]:
    """Each layer once, after those that it reads. A deep net would overflow a recursion."""
    done: set[Function] = set()
    stack = [end.fn if isinstance(end, Top) else end for end in ends][::-1]
    while stack:
        if waiting := [top.fn for top in stack[-1].inputs if top.fn not in done]:
            stack.append(waiting[0])
        elif (function := stack.pop()) not in done:
            done.add(function)
            yield function


def _write_net(ends: Iterable[Top | Function], names: dict[Top | Function, str]) -> Any:
    counts: Counter[str] = Counter()

    def name_of(item: Top | Function) -> str:
        if item not in names:
            kind = (item.fn if isinstance(item, Top) else item).type_name
            counts[kind] += 1
            names[item] = f"{kind}{counts[kind]}"
        return names[item]

    net = caffe_pb2.NetParameter()
    for function in _in_order(ends):
        layer = net.layer.add()
        function._write(layer, name_of)
        names.update(zip(function.tops, layer.top))
    return net


def to_proto(*tops: Top | Function) -> Any:
    """The NetParameter of all the layers that lead to these, with names made up."""
    return _write_net(tops, {})


class NetSpec:
    """Assigning to an attribute or key names a top, and the layer whose first top it is."""

    tops: dict[str, Top | Function]

    def __init__(self) -> None:
        super().__setattr__("tops", {})

    def __setattr__(self, name: str, value: Top | Function) -> None:
        self.tops[name] = value

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("tops", ()):
            raise AttributeError(f"the net has no top {name!r}")
        return self.tops[name]

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    __setitem__ = __setattr__

    def __iter__(self) -> Iterator[str]:
        return iter(self.tops)

    def keys(self) -> list[str]:
        return list(self.tops)

    def update(self, tops: Mapping[str, Top | Function]) -> None:
        self.tops.update(tops)

    def to_proto(self) -> Any:
        return _write_net(self.tops.values(), {top: name for name, top in self.tops.items()})


class Layers:
    """`layers.Type(*bottoms, ntop=1, in_place=False, **fields)` gives the new layer's tops."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        def make(*bottoms: Top, **fields: Any) -> Any:
            function = Function(type_name, bottoms, fields)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        return make


class Parameters:
    """`params.Pooling.MAX` is that enum's value."""

    def __getattr__(self, type_name: str) -> Any:
        values = getattr(caffe_pb2, f"{type_name}Parameter").DESCRIPTOR.enum_values_by_name
        return SimpleNamespace(**{name: value.number for name, value in values.items()})


layers = Layers()
params = Parameters()
