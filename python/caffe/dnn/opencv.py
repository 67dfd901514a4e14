"""What caffe.dnn shares with OpenCV: its errors, constants, clock and shapes."""

import importlib
import importlib.util
from typing import Any, Final

from .._caffe import Error
from ..net import Array

cv2: Any = importlib.import_module("cv2") if importlib.util.find_spec("cv2") else None
TICKS_PER_SECOND: Final[float] = cv2.getTickFrequency() if cv2 else 1e9

DNN_BACKEND_DEFAULT: Final = 0
DNN_BACKEND_HALIDE: Final = 1
DNN_BACKEND_OPENCV: Final = 3
DNN_BACKEND_CUDA: Final = 5
DNN_TARGET_CPU: Final = 0
DNN_TARGET_CUDA: Final = 6
DNN_TARGET_CUDA_FP16: Final = 7


class error(Error, cv2.error if cv2 else Exception):  # type: ignore[misc]
    """Both a caffe.Error and a cv2.error."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.msg = self.err = message
        self.code, self.file, self.func, self.line = -2, "", "", 0  # OpenCV's StsError.


def as_mat(array: Array) -> Array:
    """OpenCV 4's arrays have at least two axes, so a vector is a column."""
    return array if array.ndim > 1 else array.reshape(-1, 1)
