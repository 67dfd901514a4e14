"""Nets."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _caffe
from .layer import describe

Array: TypeAlias = NDArray[np.float32]
Path: TypeAlias = str | os.PathLike[str]
Hook: TypeAlias = Callable[[int], object]


def weakly(callback: Callable[..., object], owned: list[object]) -> Callable[..., None]:
    """Calls `callback` for as long as it is in `owned`.

    Python's collector cannot see what C++ holds, so a callback that names its net would otherwise
    keep that net for ever.
    """

    def call(*arguments: object) -> None:
        callback(*arguments)

    def call_if_alive(*arguments: object) -> None:
        if alive := reference():
            alive(*arguments)

    owned.append(call)
    reference = weakref.ref(call)
    return call_if_alive


def _set_layer_blobs(net: "weakref.ref[Net]", layer: int, blobs: Sequence[_caffe.Blob]) -> None:
    if alive := net():
        alive._native.set_layer_blobs(layer, blobs)


class Net:
    """Net(file, phase, level=0, stages=None, weights=None), or Net(file, weights, phase)."""

    def __init__(
        self,
        network_file: Path,
        phase: int | Path,
        level: int | None = None,
        stages: Sequence[str] | None = None,
        weights: Path | None = None,
    ) -> None:
        if isinstance(level, (str, os.PathLike)):
            raise TypeError(f"the third argument is the level; write weights={level!r}")
        if isinstance(phase, (str, os.PathLike)):
            if level is None:
                raise TypeError("the phase is missing; write Net(file, weights, caffe.TEST)")
            weights, phase, level = phase, level, 0
        if isinstance(stages, str):
            stages = [stages]
        self._attach(_caffe.NativeNet(os.fspath(network_file), phase, level or 0, stages or []))
        if weights is not None:
            self.copy_from(weights)
            self._native.warn_of_missing_weights()

    @classmethod
    def _of(cls, native: _caffe.NativeNet) -> "Net":
        net = cls.__new__(cls)
        net._attach(native)
        return net

    def _attach(self, native: _caffe.NativeNet) -> None:
        self._native = native
        self._hooks: list[object] = []
        self._layer_names = layers = native.layer_names()
        self._blob_names = names = native.blob_names()
        self._blobs = native.blobs()
        self.name = native.name()
        self.layers = [describe(*x) if isinstance(x, tuple) else x for x in native.layers()]
        for index, layer in enumerate(self.layers):
            vars(layer.blobs)["on_change"] = partial(_set_layer_blobs, weakref.ref(self), index)
        self.layer_dict = OrderedDict(zip(layers, self.layers))
        self.params = OrderedDict((n, x.blobs) for n, x in zip(layers, self.layers) if x.blobs)
        self.blobs = OrderedDict(zip(names, self._blobs))
        self._blob_ids = {name: index for index, name in enumerate(names)}
        self._blob_loss_weights = native.blob_loss_weights()
        self.blob_loss_weights = OrderedDict(zip(names, self._blob_loss_weights))
        self._inputs, self._outputs = native.inputs(), native.outputs()
        self.inputs = [names[i] for i in self._inputs]
        self.outputs = [names[i] for i in self._outputs]
        self._top_ids, self._bottom_ids = native.top_ids, native.bottom_ids
        self.top_names, self.bottom_names = (
            OrderedDict((layer, [names[i] for i in ids(at)]) for at, layer in enumerate(layers))
            for ids in (native.top_ids, native.bottom_ids)
        )

    def _index(self, layer: str | None, default: int) -> int:
        if layer is None:
            return default
        if layer not in self.layer_dict:
            raise ValueError(f"the net has no layer {layer!r}; see net.layer_dict")
        return self._layer_names.index(layer)

    def _values(self, name: str, array: ArrayLike) -> Array:
        """The array as the blob would hold it after `blob.data[...] = array`."""
        shape, values = self.blobs[name].shape, np.asarray(array, np.float32, order="C")
        if values.shape == shape:
            return values
        if values.shape[:1] != shape[:1]:
            raise ValueError(
                f"the array for {name!r} has shape {values.shape}, but the blob has "
                f"{shape}; reshape the blob, or use forward_all"
            )
        full = np.empty(shape, np.float32)
        full[...] = values
        return full

    def _run_pass(
        self,
        is_backward: bool,
        first: int,
        last: int,
        arrays: Mapping[str, ArrayLike],
        results: Sequence[str],
    ) -> dict[str, Array]:
        names, ids = self.outputs if is_backward else self.inputs, self._blob_ids
        if arrays and set(arrays) != set(names):
            raise ValueError(f"give an array for each of {names}, not for {list(arrays)}")
        given = [(ids[name], self._values(name, array)) for name, array in arrays.items()]
        wanted = [ids[name] for name in results]
        return dict(zip(results, self._native.run_pass(is_backward, first, last, given, wanted)))

    def _forward(self, start: int, end: int) -> float:
        return self._native.forward(start, end)

    def _backward(self, start: int, end: int) -> None:
        self._native.backward(start, end)

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: Any,
    ) -> dict[str, Array]:
        """Runs the layers from `start` to `end`; returns views of the outputs and of `blobs`."""
        first, last = self._index(start, 0), self._index(end, len(self.layers) - 1)
        names = self.outputs if end is None else self.top_names[end]
        return self._run_pass(False, first, last, inputs, (*names, *(blobs or ())))

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **output_diffs: Any,
    ) -> dict[str, Array]:
        """Runs back from `start` to `end`; returns views of the inputs' diffs and of `diffs`."""
        first, last = self._index(start, len(self.layers) - 1), self._index(end, 0)
        names = self.inputs if end is None else self.bottom_names[end]
        return self._run_pass(True, first, last, output_diffs, (*names, *(diffs or ())))

    def backward_from_layer(
        self,
        start_name: str,
        start_diff: ArrayLike,
        diffs: Iterable[str] | None = None,
        zero_higher: bool = False,
    ) -> dict[str, Array]:
        """From the Deep Visualization Toolbox: runs back from the layer and blob of that name."""
        self._start_from(start_name, start_diff, zero_higher)
        return self.backward(diffs, start=start_name)

    def deconv_from_layer(
        self,
        start_name: str,
        start_diff: ArrayLike,
        diffs: Iterable[str] | None = None,
        zero_higher: bool = False,
    ) -> dict[str, Array]:
        """The same as Zeiler and Fergus's deconvnet, in which a ReLU passes each positive diff."""
        self._start_from(start_name, start_diff, zero_higher)
        for index in range(self._index(start_name, 0), -1, -1):
            if self.layers[index].type == "ReLU":
                (top,), (bottom,) = self._top_ids(index), self._bottom_ids(index)
                self._blobs[bottom].diff = np.maximum(self._blobs[top].diff, 0)
            else:
                self._backward(index, index)
        return {name: self.blobs[name].diff for name in (*self.inputs, *(diffs or ()))}

    def _start_from(self, name: str, diff: ArrayLike, zero_higher: bool) -> None:
        for blob in self._blobs[self._blob_ids[name] + 1 :] if zero_higher else ():
            blob.diff = 0
        self.blobs[name].diff = self._values(name, diff)

    def _batch(self, arrays: Mapping[str, ArrayLike]) -> Iterator[dict[str, NDArray[Any]]]:
        """The arrays in batches of the net's size. The last is padded with zeros."""
        whole = {name: np.asarray(array) for name, array in arrays.items()}
        lengths = {len(array) for array in whole.values()}
        if len(lengths) != 1 or 0 in lengths:
            raise ValueError("give one array or more, all with the same number of rows")
        rows, size = lengths.pop(), self.blobs[next(iter(whole))].num
        for first in range(0, rows, size):
            batch = {name: array[first : first + size] for name, array in whole.items()}
            if missing := max(first + size - rows, 0):
                for name, array in batch.items():
                    batch[name] = np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1))
            yield batch

    def _in_batches(
        self, arrays: Mapping[str, ArrayLike], run: Callable[[dict[str, Any]], dict[Any, Array]]
    ) -> dict[Any, Array]:
        """Joins the results of all batches, less the padding's. No other thread comes between."""

        def run_all() -> dict[Any, Array]:
            parts: dict[Any, list[Array]] = {}
            for number, batch in enumerate(self._batch(arrays)):
                name = next(iter(batch))
                size = len(batch[name])
                real = min(size, np.shape(arrays[name])[0] - number * size)
                for key, result in run(batch).items():
                    result = np.atleast_1d(result)
                    kept = len(result) // size * real if len(result) % size == 0 else len(result)
                    parts.setdefault(key, []).append(result[:kept].copy())
            return {key: np.concatenate(results) for key, results in parts.items()}

        arrays = {name: np.asarray(array) for name, array in arrays.items()}
        return self._native.atomically(run_all)

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: Any) -> dict[str, Array]:
        """forward(), for any number of rows."""
        return self._in_batches(inputs, lambda batch: self.forward(blobs, **batch))

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **arrays: Any
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """forward() and backward(), for any number of rows of inputs and outputs' diffs."""

        def run(batch: dict[str, Any]) -> dict[Any, Array]:
            inputs = {name: batch.pop(name) for name in self.inputs if name in batch}
            passes = self.forward(blobs, **inputs), self.backward(diffs, **batch)
            return {(i, name): view for i in (0, 1) for name, view in passes[i].items()}

        results = self._in_batches(arrays, run)
        values, gradients = ({n: x for (j, n), x in results.items() if j == i} for i in (0, 1))
        return values, gradients

    def reshape(self) -> None:
        """Gives every blob the shape that the next pass will."""
        self._native.reshape()

    def clear_param_diffs(self) -> None:
        self._native.clear_param_diffs()

    def copy_from(self, path: Path) -> None:
        """Loads weights by layer name, from a caffemodel or HDF5 file."""
        self._native.copy_from(os.fspath(path))

    load_hdf5 = copy_from

    def share_with(self, net: "Net") -> None:
        """Uses that net's parameters, in the layers of the same name."""
        self._native.share_with(net._native)

    def save(self, path: Path) -> None:
        self._native.save(os.fspath(path))

    def save_hdf5(self, path: Path) -> None:
        self._native.save_hdf5(os.fspath(path))

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Feeds the MemoryData layer. Contiguous float32 arrays are not copied."""
        data, labels = (np.ascontiguousarray(x, np.float32) for x in (data, labels))
        self._native.set_input_arrays(data, labels)
        self._input_arrays = data, labels

    _set_input_arrays = set_input_arrays

    def before_forward(self, hook: Hook) -> None:
        """The hook gets each layer's index. A net with any hook fuses no layers."""
        self._native.add_hook(0, weakly(hook, self._hooks))

    def after_forward(self, hook: Hook) -> None:
        self._native.add_hook(1, weakly(hook, self._hooks))

    def before_backward(self, hook: Hook) -> None:
        self._native.add_hook(2, weakly(hook, self._hooks))

    def after_backward(self, hook: Hook) -> None:
        if type(hook).__name__ != "NCCL":  # Scripts add it, but it is part of the step already.
            self._native.add_hook(3, weakly(hook, self._hooks))


def deploy(
    file: Path,
    level: int = 0,
    stages: Sequence[str] = (),
    shape: Sequence[int] = (),
    drop_losses: bool = False,
) -> Net:
    """The TEST net of any file, with Inputs for its data layers. `shape` is that of one input.

    A file that has data layers always loses its losses, which leave a Softmax or Sigmoid "prob".
    """
    return Net._of(
        _caffe.NativeNet.deployed(os.fspath(file), level, [*stages], [*shape], drop_losses)
    )
