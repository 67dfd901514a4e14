"""Layers: those that a net lists, and the base of those written in Python."""

import importlib.util
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from ._caffe import Blob, Error, LayerParameter


class Phase(IntEnum):
    """Equal to caffe.TRAIN or caffe.TEST. Faster R-CNN's layers look up their settings by its name."""

    TRAIN = 0
    TEST = 1

    def __str__(self) -> str:
        return self.name


def _told_to_the_net(change: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "BlobVec", *arguments: Any) -> Any:
        before = list(self)
        result = change(self, *arguments)
        try:
            self.on_change(self)
        except BaseException:
            list.__setitem__(self, slice(None), before)
            raise
        return result

    return method


class BlobVec(list[Blob]):
    """A layer's parameters. The layer computes with whatever is put here."""

    def on_change(self, blobs: Sequence[Blob]) -> None:
        """The net replaces this."""

    def add_blob(self, *shape: int) -> None:
        """Appends a parameter, full of zeros."""
        blob = Blob()
        blob.reshape(*shape)
        self.append(blob)


for _name in [
    "__setitem__",
    "__delitem__",
    "__iadd__",
    "append",
    "extend",
    "insert",
    "pop",
    "remove",
    "reverse",
    "clear",
]:
    setattr(BlobVec, _name, _told_to_the_net(getattr(list, _name)))


class Layer:
    """Derive from this, and name the module and class in a Python layer's python_param."""

    type: str
    blobs: BlobVec
    param_str: str
    phase: int

    def __init__(self, parameter: LayerParameter | None = None) -> None:
        """A class with an __init__ of its own takes the parameter, and passes it on."""

    @property
    def param_str_(self) -> str:
        """The name in Faster R-CNN's fork."""
        return self.param_str

    def setup(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Called once. It may add parameters with self.blobs.add_blob()."""

    def reshape(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Gives the tops their shapes, before each pass."""

    def forward(self, bottom: Sequence[Blob], top: Sequence[Blob]) -> None:
        """Fills the tops' data."""
        raise NotImplementedError(f"{type(self).__name__} has no forward()")

    def backward(
        self, top: Sequence[Blob], propagate_down: Sequence[bool], bottom: Sequence[Blob]
    ) -> None:
        """Fills the diffs of the bottoms that are asked for, and adds to the parameters'."""
        raise NotImplementedError(
            f"{type(self).__name__} has no backward(); write one, or set propagate_down: false"
        )


def is_built_in(module: str) -> bool:
    """Whether this is Faster R-CNN's proposal layer, and the user has no such module."""
    if module != "rpn.proposal_layer":
        return False
    return importlib.util.find_spec("rpn") is None or importlib.util.find_spec(module) is None


def create(
    module: str, name: str, param_str: str, phase: int, blobs: list[Blob], parameter: LayerParameter
) -> Layer:
    """Makes a Python layer for a net."""
    if not module or not name:
        raise Error('a Python layer needs python_param { module: "..." layer: "..." }')
    try:
        kind = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"there is no module {module!r} for the Python layer {name!r}; "
            "put its folder on PYTHONPATH",
            name=error.name,
        ) from None
    if not (isinstance(kind, type) and issubclass(kind, Layer)):
        raise Error(f"the module {module!r} has no class {name!r} that derives from caffe.Layer")
    layer = kind(parameter)
    layer.type, layer.param_str, layer.phase = "Python", param_str, Phase(phase)
    layer.blobs = BlobVec(blobs)
    return layer


def describe(kind: str, blobs: list[Blob]) -> Layer:
    """Stands for a layer that is not written in Python."""
    layer = Layer()
    layer.type, layer.blobs = kind, BlobVec(blobs)
    return layer
