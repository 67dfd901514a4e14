"""Runs an imported net on random inputs, to learn whether it is right and what is free."""

import importlib.util
import os
from typing import Any

import numpy as np
import onnx

from .._caffe import Error
from ..net import Array, Net, Path
from .source import Shape

Arrays = dict[str, Array]


def random_inputs(shapes: dict[str, Shape], seed: int = 0) -> Arrays:
    """From 0 to 1, which suits pixels, and also labels and other indices."""
    random = np.random.default_rng(seed)
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def run(net: Net, inputs: Arrays) -> Arrays:
    for name, values in inputs.items():
        net.blobs[name].reshape(*values.shape)
        net.blobs[name].data[...] = values
    return {name: values.copy() for name, values in net.forward().items()}


def error_of(got: Arrays, wanted: Arrays) -> float:
    """The largest, as a share of the largest value of its output."""
    worst = 0.0
    for name in got.keys() & wanted.keys():
        x, y = got[name], wanted[name]
        is_finite = np.isfinite(y)
        if x.shape != y.shape or not np.isfinite(x[is_finite]).all():
            return np.inf
        largest = float(np.abs(y[is_finite]).max(initial=1e-30))
        worst = max(worst, float(np.abs(x[is_finite] - y[is_finite]).max(initial=0)) / largest)
    return worst


def has_free_batch(net: Net, shapes: dict[str, Shape], bound: float = 1e-3) -> bool:
    """Whether two batches together give what they give apart."""

    def joined(batches: list[Arrays]) -> Arrays:
        return {name: np.concatenate([x[name] for x in batches]) for name in batches[0]}

    batches = [random_inputs(shapes, seed) for seed in range(2)]
    try:
        apart = joined([run(net, batch) for batch in batches])
        return error_of(run(net, joined(batches)), apart) < bound
    except (Error, ValueError):
        return False


def by_onnx_runtime(path: Path, model: onnx.ModelProto, inputs: Arrays) -> Arrays | str:
    """The model's outputs, or else why there are none."""
    if not importlib.util.find_spec("onnxruntime"):
        return "onnxruntime is not installed"
    onnxruntime = importlib.import_module("onnxruntime")

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Its sums may saturate.
    types = {x.name: x.type.tensor_type.elem_type for x in model.graph.input}
    typed: Any = {
        name: x.astype(onnx.helper.tensor_dtype_to_np_dtype(types[name]))
        for name, x in inputs.items()
    }
    try:
        session = onnxruntime.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"])
        outputs = session.run(None, typed)
    except Exception as error:  # noqa: BLE001 (Its errors have no common kind.)
        return f"ONNX Runtime cannot run the model: {error}"
    inputs |= {name: x.astype(np.float32) for name, x in typed.items()}  # As they were rounded.
    return {x.name: np.asarray(y, np.float32) for x, y in zip(model.graph.output, outputs)}
