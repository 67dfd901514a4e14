"""OpenCV's dnn module for Caffe's files, which OpenCV 5 no longer reads.

Call install() and go on using cv2.dnn, or use this module in its place.
"""

from typing import Any

from .custom import registerLayer, unregisterLayer
from .models import ClassificationModel, DetectionModel, KeypointsModel, Model, SegmentationModel
from .net import Layer, Net, readNet, readNetFromCaffe
from .opencv import (
    DNN_BACKEND_CUDA,
    DNN_BACKEND_DEFAULT,
    DNN_BACKEND_HALIDE,
    DNN_BACKEND_OPENCV,
    DNN_TARGET_CPU,
    DNN_TARGET_CUDA,
    DNN_TARGET_CUDA_FP16,
    error,
)
from .opencv import cv2 as _cv2
from .patch import install

dnn_registerLayer, dnn_unregisterLayer = registerLayer, unregisterLayer

__all__ = [
    "DNN_BACKEND_CUDA",
    "DNN_BACKEND_DEFAULT",
    "DNN_BACKEND_HALIDE",
    "DNN_BACKEND_OPENCV",
    "DNN_TARGET_CPU",
    "DNN_TARGET_CUDA",
    "DNN_TARGET_CUDA_FP16",
    "ClassificationModel",
    "DetectionModel",
    "KeypointsModel",
    "Layer",
    "Model",
    "Net",
    "SegmentationModel",
    "dnn_registerLayer",
    "dnn_unregisterLayer",
    "error",
    "install",
    "readNet",
    "readNetFromCaffe",
    "registerLayer",
    "unregisterLayer",
]


def __getattr__(name: str) -> Any:
    """The rest is OpenCV's own, such as blobFromImage and NMSBoxes."""
    if name.startswith("_") or not _cv2:
        raise AttributeError(f"module 'caffe.dnn' has no attribute {name!r}")
    return getattr(_cv2.dnn, name)
