"""caffe.dnn. OPENCV_4 and OPENCV_5 name folders that `pip install --target` has put a cv2 in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stand_ins
from numpy.testing import assert_allclose, assert_array_equal
from one_layer import normal
from PIL import Image

import caffe
from caffe import dnn

SCRIPTS = sorted(Path(__file__).with_name("opencv_scripts").glob("*.py"))
DOUBLER = b"""
input: "data" input_dim: [1, 1, 2, 2]
layer { name: "twice" type: "Power" bottom: "data" top: "x" power_param { scale: 2 } }
layer { name: "relu" type: "ReLU" bottom: "x" top: "x" }
"""


def python(version, *words):
    if f"OPENCV_{version}" not in os.environ:
        pytest.skip(f"OPENCV_{version} does not name a folder with that version's cv2")
    path = os.pathsep.join([os.environ[f"OPENCV_{version}"], os.environ["PYTHONPATH"]])
    environment = {**os.environ, "PYTHONPATH": path, "GLOG_minloglevel": "0"}
    environment["OPENCV_LOG_LEVEL"] = "ERROR"
    done = subprocess.run(
        [sys.executable, *words], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("downloads")
    for name in stand_ins.NETS:
        stand_ins.write(name, folder)
    pixels = np.random.default_rng(0).integers(256, size=(30, 30, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((300, 300), Image.BICUBIC).save(folder / "photo.png")
    return folder


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_one_line_gives_a_script_opencv_4s_results(script, downloads):
    shutil.copytree(downloads, ".", dirs_exist_ok=True)
    python(4, script)
    wanted = dict(np.load("results.npz"))
    Path("results.npz").unlink()
    Path("script.py").write_text("import caffe.dnn; caffe.dnn.install()\n" + script.read_text())
    assert python(5, "script.py").stderr == ""
    for name, got in np.load("results.npz").items():
        assert (got.shape, got.dtype) == (wanted[name].shape, wanted[name].dtype), name
        assert got.size > 0
        if got.dtype.kind == "f":
            assert_allclose(got, wanted[name], atol=1e-4 * np.abs(wanted[name]).max(), rtol=0)
        else:
            assert_array_equal(got, wanted[name])


@pytest.mark.parametrize("version", [4, 5])
def test_the_module_runs_a_script_and_its_processes_unchanged(version):
    Path("net.prototxt").write_bytes(DOUBLER)
    Path("script.py").write_text("""
import multiprocessing, sys
import numpy as np
from cv2.dnn import readNetFromCaffe
def double(value):
    net = readNetFromCaffe("net.prototxt")
    net.setInput(np.full((1, 1, 1, 1), value, np.float32))
    return type(net).__module__, net.forward().item()
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply(double, [float(sys.argv[1])]))
""")
    assert python(version, "-m", "caffe.dnn", "script.py", "3").stdout == "caffe.dnn.net 6.0\n"


def test_other_formats_still_go_to_opencv():
    to_onnx = pytest.importorskip("caffe.export").to_onnx
    Path("net.prototxt").write_bytes(DOUBLER)
    Path("net.onnx").write_bytes(to_onnx(caffe.Net("net.prototxt", caffe.TEST)).SerializeToString())
    code = """
import caffe.dnn, cv2, numpy as np
caffe.dnn.install()
caffe.dnn.install()
net = cv2.dnn.readNet("net.onnx")
for model in (cv2.dnn.Model(net), cv2.dnn_ClassificationModel("net.onnx")):
    model.setInputSize(2, 2)
    print(type(net).__module__, model.predict(np.ones((2, 2), np.uint8))[0].sum())
try:
    cv2.dnn.readNetFromCaffe("missing.prototxt")
except cv2.error as error:
    print(error.msg)
"""
    missing = 'cannot read "missing.prototxt": No such file or directory\n'
    assert python(5, "-c", code).stdout == "cv2.dnn 8.0\n" * 2 + missing


def test_results_are_the_callers_own_and_precede_layers_in_place():
    net = dnn.readNetFromCaffe(DOUBLER)
    x = normal(2, 3, 4, 5)
    net.setInput(x)
    before, after = net.forward(["twice", "relu"])
    net.setInput(-x, "data", 0.5, (1, 2, 3))
    last = net.forward()
    assert_array_equal(before, 2 * x)
    assert_array_equal(after, np.maximum(2 * x, 0))
    assert_allclose(last, np.maximum(-x - np.reshape([1, 2, 3], (3, 1, 1)), 0), atol=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_fields_that_nobody_knows_are_skipped(encoding):
    text = DOUBLER.decode().replace("scale: 2", "scale: 2 colour: RED").replace("\n", "\r\n")
    Path("net.prototxt").write_bytes(text.encode(encoding))
    net = dnn.readNet("net.prototxt")
    net.setInput(np.ones((1, 1, 1, 1)))
    assert net.forward().item() == 2


def test_a_registered_layer_gets_its_settings():
    class Shift:
        def __init__(self, params, blobs):
            self.amount = float(params["amount"])

        def getMemoryShapes(self, shapes):
            return shapes

        def forward(self, arrays):
            return [arrays[0] + self.amount]

    layer = b'layer { name: "it" type: "Shift" bottom: "x" top: "y" shift_param { amount: 3 } }'
    dnn.registerLayer("Shift", Shift)
    try:
        net = dnn.readNetFromCaffe(DOUBLER + layer)
        net.setInput(np.ones((1, 1, 1, 1)))
        assert net.forward().item() == 5
    finally:
        dnn.unregisterLayer("Shift")


@pytest.mark.parametrize(("target", "error"), [("CUDA", 1e-5), ("CUDA_FP16", 5e-3)])
def test_cuda_targets_run_on_the_gpu(gpu, target, error):
    caffe.set_mode_cpu()
    stand_ins.write("pose")
    net = dnn.readNet("pose.caffemodel", "pose.prototxt")
    net.setInput(normal(1, 3, 64, 80))
    wanted = net.forward()
    net.setPreferableTarget(getattr(dnn, f"DNN_TARGET_{target}"))
    assert 0 < np.abs(net.forward() - wanted).max() < error * np.abs(wanted).max()
    assert "CPU" in caffe.describe()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda net: net.forward(), 'the input "data" has no value'),
        (lambda net: net.forward("fc9"), "has no layer 'fc9'; see getLayerNames"),
        (lambda net: net.setInput(None), "could the picture be read"),
        (lambda net: net.setInput(normal(1, 3, 9, 9), "image"), "has no input 'image'"),
        (lambda net: [net.setInput(normal(1, 3, 99, 99)), net.forward()], "check the input's size"),
        (lambda net: dnn.readNetFromCaffe("age.prototxt", "no.caffemodel"), "no.caffemodel"),
        (lambda net: dnn.readNetFromCaffe("age.caffemodel", "age.prototxt"), "age.caffemodel"),
        (lambda net: dnn.readNetFromCaffe(DOUBLER, b"\0\1\2"), "the weights' buffer"),
        (lambda net: dnn.readNet("net.onnx"), "reads a .caffemodel and its .prototxt"),
    ],
)
def test_mistakes_are_named(mistake, message):
    stand_ins.write("age")
    with pytest.raises(dnn.error, match=message):
        mistake(dnn.readNetFromCaffe("age.prototxt", "age.caffemodel"))


def test_missing_weights_are_an_error():
    stand_ins.write("pyramid")
    net = dnn.readNetFromCaffe("pyramid.prototxt")
    net.setInput(normal(1, 3, 12, 12))
    with pytest.raises(dnn.error, match='layer "conv1" has no weights'):
        net.forward()
