"""caffe quantize, int8 from each interface, and ONNX's QDQ form."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from PIL import Image
from test_workflow import run

import caffe
from caffe.proto import caffe_pb2
from caffe.quantization import best_levels

NET = """name: "small"
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 16, 16] } }
        transform_param { mean_value: 100 scale: 0.02 } }
layer { name: "a" type: "Convolution" bottom: "data" top: "a" convolution_param {
        num_output: 32 kernel_size: 3 pad: 1 bias_term: false weight_filler { type: "msra" } } }
layer { name: "norm" type: "Scale" bottom: "a" top: "a" scale_param { filler { type: "gaussian" } } }
layer { name: "relu" type: "ReLU" bottom: "a" top: "a" }
layer { name: "apart" type: "Convolution" bottom: "a" top: "apart" convolution_param {
        num_output: 32 group: 32 kernel_size: 3 pad: 1 weight_filler { type: "msra" } } }
layer { name: "b" type: "Convolution" bottom: "apart" top: "b" convolution_param {
        num_output: 32 kernel_size: 1 weight_filler { type: "msra" } } }
layer { name: "sum" type: "Eltwise" bottom: "a" bottom: "b" top: "sum" }
layer { name: "pool" type: "Pooling" bottom: "sum" top: "pool" pooling_param { kernel_size: 2 stride: 2 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param { num_output: 40 weight_filler { type: "xavier" } } }"""
FILES = "--model=net.prototxt", "--weights=net.caffemodel"
NARROW = "int8/deploy.prototxt", "int8/weights.caffemodel"


@pytest.fixture(autouse=True)
def net(scratch):
    try:
        caffe.set_precision("int8")
        caffe._caffe.describe()
    except caffe.Error as error:
        pytest.skip(str(error))
    finally:
        caffe.set_precision("auto")
    caffe.set_random_seed(1)
    Path("net.prototxt").write_text(NET)
    Path("labels.txt").write_text("".join(f"kind {i}\n" for i in range(40)))
    made = caffe.Net("net.prototxt", caffe.TEST)
    made.save("net.caffemodel")
    Path("photos").mkdir()
    Path("photos/notes.txt").write_text("not a picture")
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(60, 16, 16, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{i}.png")
    return made


def scores(model, weights, precision):
    found = caffe.Predictor(model, weights, precision=precision).predict_all(
        sorted(Path("photos").glob("*.png"))
    )
    return np.array([one.scores for one in found])


def error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def stored():
    layers = caffe_pb2.NetParameter.FromString(Path(NARROW[1]).read_bytes()).layer
    return {layer.name: layer.blobs for layer in layers}


def test_it_writes_a_smaller_model_that_agrees(net):
    said = run("quantize", *FILES, "--output=int8", "photos")
    wide, narrow = scores("net.prototxt", "net.caffemodel", "fp32"), scores(*NARROW, "int8")
    assert 0 < error(narrow, wide) < 0.03
    same = np.mean(narrow.argmax(1) == wide.argmax(1))
    assert f"Agreement with fp32: {same:.1%} of the top classes, on 60 pictures" in said
    assert re.search(r"^fc +int8 ", said, re.MULTILINE) and "Time for one picture" in said
    assert Path(NARROW[1]).stat().st_size < 0.27 * Path("net.caffemodel").stat().st_size
    assert error(scores(*NARROW, "fp32"), narrow) < 0.01
    assert [name for name, blobs in stored().items() if blobs and blobs[0].int8_data] == [
        "a",
        "b",
        "fc",
    ]

    weights = net.params["fc"][0].data
    half_step = np.abs(weights).max(axis=1, keepdims=True) / 254 * 1.001
    assert (np.abs(caffe.io.blobproto_to_array(stored()["fc"][0]) - weights) <= half_step).all()
    assert (
        np.abs(caffe.Net(*NARROW, caffe.TEST).params["fc"][0].data - weights) <= half_step
    ).all()

    files = f"--model={NARROW[0]}", f"--weights={NARROW[1]}"
    best = run("classify", *files, "--precision=int8", "--top=1", "photos/0.png")
    assert f"kind {narrow[0].argmax()}\n" in best
    assert "already" in run("quantize", *files, "--output=again", "photos", status=1)


def test_biases_make_up_for_the_rounding_of_weights(net):
    net.params["fc"][0].data[:, 0] = 1  # The others are then only a few steps large.
    net.save("net.caffemodel")
    run("quantize", *FILES, "--output=int8", "--agreement=0", "photos")
    predictor = caffe.Predictor("net.prototxt", "net.caffemodel", arrays=["pool"])
    found = predictor.predict_all(Path("photos").glob("*.png"))
    mean = np.mean([one.arrays["pool"].ravel() for one in found], axis=0)
    weights, bias = map(caffe.io.blobproto_to_array, stored()["fc"])
    wanted = net.params["fc"][0].data @ mean
    assert np.abs(weights @ mean - wanted).max() > 0.01
    np.testing.assert_allclose(weights @ mean + bias, wanted, atol=1e-4)


def test_a_layer_that_bytes_would_spoil_stays_wide(net):
    net.params["apart"][0].data[0] *= 1000
    net.params["b"][0].data[:, 0] /= 1000
    net.save("net.caffemodel")
    said = run("quantize", *FILES, "--output=int8", "photos")
    assert re.search(r"^b +fp32 ", said, re.MULTILINE) and not stored()["b"][0].int8_data
    assert error(scores(*NARROW, "int8"), scores("net.prototxt", "net.caffemodel", "fp32")) < 0.03


def test_a_model_that_disagrees_is_written_only_by_force(net):
    weights = net.params["fc"][0].data
    weights[...] = weights[0] + 1e-4 * weights  # The classes all but tie.
    net.params["b"][0].data[...] *= 10
    net.save("net.caffemodel")
    words = "quantize", *FILES, "--output=int8", "--agreement=1", "photos"
    assert "under --agreement=1" in run(*words, status=1)
    assert not Path("int8").exists()
    run(*words, "--force")
    assert "in the way" in run(*words, status=1)


def test_mistakes_are_explained():
    Path("empty").mkdir()
    assert "no picture in empty" in run("quantize", *FILES, "--output=int8", "empty", status=1)
    assert "gone: No such" in run("quantize", *FILES, "--output=int8", "gone", status=1)
    assert "caffe quantize" in run("classify", *FILES, "--precision=int8", "photos", status=1)
    blob = {"shape": {"dim": [40, 2048]}, "int8_data": bytes(40 * 2048), "int8_scale": [1]}
    damaged = caffe_pb2.NetParameter(layer=[{"name": "fc", "blobs": [blob, blob]}])
    Path("damaged").write_bytes(damaged.SerializeToString())
    with pytest.raises(caffe.Error, match="1 scales"):
        caffe.Net("net.prototxt", "damaged", caffe.TEST)


def test_levels_clip_only_what_is_rare():
    values = np.random.default_rng(0).uniform(-1, 3, 10**6)
    np.testing.assert_allclose(best_levels(values), (4 / 255, 64), rtol=0.01)
    # To clip a 6 at 3 costs 9, and the finer steps save 26 on the other values.
    for sixes, largest in (1, 3), (1000, 6):
        levels = best_levels(np.append(values.clip(0), [6] * sixes))
        np.testing.assert_allclose(levels, (largest / 255, 0), rtol=0.03)


def test_time_measures_the_ranges_itself():
    said = run("time", FILES[0], "--phase=TEST", "--precision=int8", "--iterations=1")
    assert re.search(r"int8 product +.*\bfc\b", said)


def test_caffe_1_0_refuses_the_weights(caffe_1_0):
    run("quantize", *FILES, "--output=int8", "photos")
    Path("fc.prototxt").write_text(
        'input: "pool" input_shape { dim: [1, 2048] }' + NET[NET.index('layer { name: "fc"') :]
    )
    for weights, loads in ("net.caffemodel", True), (NARROW[1], False):
        script = f"import caffe; caffe.Net('fc.prototxt', {weights!r}, caffe.TEST)"
        done = subprocess.run([*caffe_1_0, "-c", script], capture_output=True, check=False)
        assert (done.returncode == 0) == loads


def by_onnx_runtime(path, x):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(path, options).run(None, {"data": x})[0]


def in_int8(model, weights, x):
    caffe.set_precision("int8")
    try:
        return next(iter(caffe.Net(model, weights, caffe.TEST).forward(data=x).values())).copy()
    finally:
        caffe.set_precision("auto")


X = np.random.default_rng(1).uniform(-2, 3, (1, 3, 16, 16)).astype(np.float32)


def test_export_writes_qdq_and_import_reads_it():
    run("quantize", *FILES, "--output=int8", "photos")
    run("export", f"--model={NARROW[0]}", f"--weights={NARROW[1]}", "--output=net.onnx")
    onnx.checker.check_model("net.onnx", full_check=True)
    assert Path("net.onnx").stat().st_size < 0.3 * Path("net.caffemodel").stat().st_size
    wanted = by_onnx_runtime("net.onnx", X)
    assert error(in_int8(*NARROW, X), wanted) < 2e-3
    assert "--precision=int8" in run("import", "net.onnx", "--output=back")
    assert error(in_int8("back/deploy.prototxt", "back/weights.caffemodel", X), wanted) < 2e-3


@pytest.mark.parametrize("kind", [quantization.QuantType.QUInt8, quantization.QuantType.QInt8])
def test_import_reads_what_onnx_runtime_quantises(kind):
    run("export", *FILES, "--output=net.onnx")
    batches = iter([{"data": X}])
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    quantization.quantize_static("net.onnx", "qdq.onnx", reader, activation_type=kind)
    run("import", "qdq.onnx", "--output=back")
    got = in_int8("back/deploy.prototxt", "back/weights.caffemodel", X)
    assert error(got, by_onnx_runtime("qdq.onnx", X)) < 0.01
