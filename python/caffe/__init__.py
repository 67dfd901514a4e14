"""Doppio's Python package, with the interface of pycaffe."""

import importlib
from typing import TYPE_CHECKING, Any, Final

from . import _caffe
from ._caffe import (
    Blob,
    Error,
    Timer,
    describe,
    init_log,
    layer_type_list,
    load_plugin,
    log,
    set_deterministic,
    set_device,
    set_engine,
    set_mode_cpu,
    set_mode_gpu,
    set_precision,
    set_random_seed,
    set_threads,
)
from .layer import BlobVec, Layer
from .net import Net, deploy
from .predictor import Finding, Prediction, Predictor
from .solver import (
    NCCL,
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    AdamWSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
    has_nccl,
    set_multiprocess,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)

if TYPE_CHECKING:
    from . import coord_map, dnn, draw, io, net_spec, proto, zoo
    from .classifier import Classifier
    from .detector import Detector
    from .net_spec import NetSpec, layers, params, to_proto

__version__ = "1.0.0"
TRAIN: Final = 0
TEST: Final = 1

# In pycaffe these classes are defined by the extension, and scripts take them from there.
vars(_caffe).update(
    {kind.__name__: kind for kind in (Net, Layer, BlobVec, Solver, *Solver.__subclasses__())}
)

__all__ = [
    "NCCL",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "AdamWSolver",
    "Blob",
    "Classifier",
    "Detector",
    "Error",
    "Finding",
    "Layer",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "Prediction",
    "Predictor",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "Timer",
    "coord_map",
    "deploy",
    "describe",
    "dnn",
    "draw",
    "get_solver",
    "has_nccl",
    "init_log",
    "io",
    "layer_type_list",
    "layers",
    "load_plugin",
    "log",
    "net_spec",
    "params",
    "proto",
    "set_deterministic",
    "set_device",
    "set_engine",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_precision",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "set_threads",
    "solver_count",
    "solver_rank",
    "to_proto",
    "zoo",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Imports the rest on first use, so that running a net needs nothing but NumPy."""
    modules = "classifier coord_map detector dnn draw export importer io net_spec proto pycaffe zoo"
    if name in modules.split():
        return importlib.import_module(f".{name}", __name__)
    if name in ("Classifier", "Detector"):
        return getattr(importlib.import_module(f".{name.lower()}", __name__), name)
    if name in ("NetSpec", "layers", "params", "to_proto"):
        return getattr(__getattr__("net_spec"), name)
    raise AttributeError(f"module 'caffe' has no attribute {name!r}")
