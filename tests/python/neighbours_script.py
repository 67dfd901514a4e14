"""Imports and uses caffe and the packages that have their own copies of its libraries.

The arguments give their order. `global` among them has later ones loaded with RTLD_GLOBAL.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def use_caffe():
    import caffe

    with tempfile.TemporaryDirectory() as folder:
        spec = caffe.NetSpec()
        spec.x = caffe.layers.Input(shape={"dim": [2, 3]})
        spec.y = caffe.layers.InnerProduct(spec.x, num_output=1, weight_filler={"value": 2})
        model = Path(folder, "net.prototxt")
        model.write_text(str(spec.to_proto()))
        caffe.Net(model, caffe.TEST).save_hdf5(model.with_suffix(".h5"))
        net = caffe.Net(model, caffe.TEST, weights=model.with_suffix(".h5"))
        assert_allclose(net.forward(x=X)["y"], [[6], [24]])
        try:
            caffe.Net(model.with_suffix(".missing"), caffe.TEST)
        except RuntimeError:
            return
    sys.exit("a missing file was not reported")


def use_cv2():
    import cv2

    pixels = X.astype(np.uint8)
    assert_allclose(cv2.imdecode(cv2.imencode(".png", pixels)[1], cv2.IMREAD_GRAYSCALE), pixels)


def use_torch():
    import torch

    assert_allclose(torch.tensor(X) @ torch.ones(3), [3, 12])


def use_onnxruntime():
    import onnx
    import onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 13]> g (float[2,3] x) => (float[2,3] y) { y = Neg(x) }'
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert_allclose(session.run(None, {"x": X})[0], -X)


def use_h5py():
    import h5py

    with tempfile.TemporaryFile() as file, h5py.File(file, "w") as datasets:
        assert_allclose(datasets.create_dataset("x", data=X), X)


def use_global():
    sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)


for name in sys.argv[1:] * 2:
    globals()[f"use_{name}"]()
print("all work together")
