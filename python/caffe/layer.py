"""Layers: those that a net lists, and the base of those written in Python."""

import importlib.util
from collections.abc import Sequence

from ._caffe import Blob, Error


class BlobVec(list[Blob]):
    def add_blob(self, *shape: int) -> None:
        """Appends a parameter, full of zeros."""
        blob = Blob()
        blob.reshape(*shape)
        self.append(blob)


class Layer:
    """Derive from this, and name the module and class in a Python layer's python_param."""

    type: str
    blobs: BlobVec
    param_str: str
    phase: int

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


def create(module: str, name: str, param_str: str, phase: int, blobs: list[Blob]) -> Layer:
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
    layer = kind()
    layer.type, layer.param_str, layer.phase = "Python", param_str, phase
    layer.blobs = BlobVec(blobs)
    return layer


def describe(kind: str, blobs: list[Blob]) -> Layer:
    """Stands for a layer that is not written in Python."""
    layer = Layer()
    layer.type, layer.blobs = kind, BlobVec(blobs)
    return layer
