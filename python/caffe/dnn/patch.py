"""Makes cv2 send Caffe's files to Doppio."""

import functools
import os
from collections.abc import Callable
from typing import Any

from .._caffe import set_threads
from . import custom, models
from .net import Net, caffes_files, readNet, readNetFromCaffe
from .opencv import DNN_BACKEND_HALIDE, cv2


def _and_then(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(first)
    def both(*arguments: Any, **keywords: Any) -> None:
        first(*arguments, **keywords)
        second(*arguments, *keywords.values())

    return both


def _follow_threads(nthreads: int) -> None:
    """As for OpenCV, 0 means one thread, and less means the usual number."""
    set_threads(min(cv2.getNumThreads(), os.cpu_count() or 1))


def _either_model(theirs: Any, ours: Any) -> Any:
    """Stands for both classes. It is no subclass of OpenCV's, whose instances would crash when freed."""

    class Either(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            if cls is not either:  # A program's subclass.
                return super().__call__(*arguments, **keywords)
            has_net = any(isinstance(x, Net) for x in (*arguments, *keywords.values()))
            is_ours = has_net or (
                "network" not in keywords and caffes_files(*arguments, **keywords)
            )
            return (ours if is_ours else theirs)(*arguments, **keywords)

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is not either:
                return super().__instancecheck__(instance)
            return isinstance(instance, (ours, theirs))

    either = Either(theirs.__name__, (ours,), {"__module__": "cv2.dnn"})
    return either


def install() -> None:
    """From now on cv2.dnn gives Caffe's files to Doppio, and all others to OpenCV as before."""
    if not cv2:
        raise ModuleNotFoundError("install() needs OpenCV: pip install opencv-python", name="cv2")
    dnn = cv2.dnn
    if getattr(dnn, "readNetFromCaffe", None) is readNetFromCaffe:
        return
    opencvs_reader = dnn.readNet

    @functools.wraps(opencvs_reader)
    def read_either(*arguments: Any, **keywords: Any) -> Any:
        reader = readNet if caffes_files(*arguments, **keywords) else opencvs_reader
        return reader(*arguments, **keywords)

    dnn.readNet, dnn.readNetFromCaffe = read_either, readNetFromCaffe
    dnn.DNN_BACKEND_HALIDE = DNN_BACKEND_HALIDE  # OpenCV 4's samples list it among their choices.
    cv2.setNumThreads = _and_then(cv2.setNumThreads, _follow_threads)
    for name in ("registerLayer", "unregisterLayer"):
        both = _and_then(getattr(cv2, f"dnn_{name}"), getattr(custom, name))
        setattr(dnn, name, both)
        setattr(cv2, f"dnn_{name}", both)
    for name in ("", "Classification", "Detection", "Keypoints", "Segmentation"):
        either = _either_model(getattr(dnn, f"{name}Model"), getattr(models, f"{name}Model"))
        setattr(dnn, f"{name}Model", either)
        setattr(cv2, f"dnn_{name}Model", either)


class Arguments(list[str]):
    """A sys.argv that calls install() in each process that multiprocessing spawns and sends it to."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _installed, (list(self),)


def _installed(words: list[str]) -> Arguments:
    install()
    return Arguments(words)
