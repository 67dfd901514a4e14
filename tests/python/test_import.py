"""caffe import, by the onnx package's node tests, by ONNX Runtime and by Caffe 1.0."""

import re
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from one_layer import normal, one_layer, randomize
from PIL import Image
from test_commands import run
from test_export import CASES
from test_workflow import COLORS, write_classes

import caffe

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
from caffe.export import to_onnx
from caffe.importer import check, from_onnx
from caffe.importer.builder import RULES

# What the node tests have and docs/importing.md leaves out.
REFUSED = """
    batchnorm_.*training_mode training_dropout.* lstm_with_peepholes matmul_(3d|4d|bcast|1d).*
    pow|pow_(example|bcast_array|types_float32.*) resize_tf_crop.* resize_down.*not_smaller
    averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True
"""


def with_constants(test, count):
    """The model with all but its first inputs stored in it, and the values of those."""
    model, (inputs, _) = onnx.ModelProto(), test.data_sets[0]
    model.CopyFrom(test.model)
    values = {x.name: np.asarray(value) for x, value in zip(model.graph.input, inputs)}
    for name in list(values)[count:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.pop(name), name))
    return model, values


def is_in_scope(test):
    """One of our ops, from floats to floats, none of them empty."""
    graph = test.model.graph
    if len(graph.node) != 1 or graph.node[0].op_type not in RULES:
        return False
    ends = [graph.input[0], *graph.output]
    if any(x.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for x in ends):
        return False
    inputs, outputs = test.data_sets[0]
    return all(np.size(x) for x in [inputs[0], *outputs])


@pytest.mark.parametrize("strict", [False, True])
def test_onnx_node_tests(strict):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        tests = [test for test in collect_testcases() if is_in_scope(test)]
    passed, faults = set(), {}
    for test in tests:
        kind = test.model.graph.node[0].op_type
        takes_blobs = kind in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "Concat")
        for count in (1, 9) if takes_blobs else (1,):
            model, inputs = with_constants(test, count)
            try:
                got = check.run(from_onnx(model, strict=strict).net(), inputs)
                for output, wanted in zip(model.graph.output, test.data_sets[0][1]):
                    assert got[output.name].shape == wanted.shape
                    assert_allclose(
                        got[output.name], wanted, test.rtol, max(test.atol, 1e-6), err_msg=test.name
                    )
                passed.add(kind)
            except caffe.Error as error:
                is_refused = any(re.fullmatch(f"test_({x})", test.name) for x in REFUSED.split())
                if not is_refused and not (strict and "Caffe 1.0 has no" in str(error)):
                    faults[test.name] = str(error)
    assert not faults
    # These are not ONNX's, or not from float to float.
    untested = {"Layer", "Quantize", "ShuffleChannel", "Cast", "CastLike"}
    assert strict or set(RULES) - passed == untested


@pytest.mark.parametrize(("kind", "body", "bottoms", "rest"), CASES)
def test_an_exported_layer_comes_back(kind, body, bottoms, rest):
    net = one_layer(kind, body, *bottoms, **rest)
    randomize(net)
    wanted, inputs = net.forward(), {name: net.blobs[name].data for name in net.inputs}
    shapes = {name: x.shape for name, x in inputs.items()}
    got = check.run(from_onnx(to_onnx(net), shapes).net(), inputs)
    assert got.keys() == wanted.keys()
    for name, values in wanted.items():
        assert got[name].shape == values.shape
        assert_allclose(got[name], values, rtol=1e-4, atol=1e-4)


def write_model(nodes, shape="N,4,H,W", opset=17, **constants):
    """From x to y, in ONNX's text form."""
    head = f'<ir_version: 8, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{head} net (float[{shape}] x) => (float[] y) {{ {nodes} }}")
    for name, values in constants.items():
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, "net.onnx")
    return model


def graph(nodes, kinds, is_free=True, opset=17, **constants):
    return pytest.param(nodes, kinds.split(), is_free, opset, constants, id=nodes[:60])


W, C = normal(4, 4, 3, 3), normal(4)
GRAPHS = [
    graph("s = Sigmoid(x) y = Mul(s, x)", "Swish"),
    graph("s = Sigmoid(x) t = Mul(s, x) y = Sub(t, s)", "Sigmoid Swish Eltwise"),
    graph("s = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, s)", "HardSwish"),
    graph("s = HardSigmoid(x) y = Mul(x, s)", "Power Clip Eltwise"),
    graph("a = Add(x, k) c = Clip<min=0.0, max=6.0>(a) m = Mul(x, c) y = Div(m, s)", "HardSwish", opset=9, k=3.0, s=6.0),
    graph("d = Div(x, r) e = Erf(d) a = Add(e, k) m = Mul(x, a) y = Mul(m, h)", "GELU", r=2**0.5, k=1.0, h=0.5),
    graph("a = Relu(x) b = Concat<axis=1>(x, a) c = Tanh(b) y = Concat<axis=1>(x, a, c)", "ReLU Concat TanH Concat"),
    graph("s = Softplus(x) t = Tanh(s) y = Mul(x, t)", "Mish"),
    graph("y = Clip(x, a, b)", "ReLU6", a=0.0, b=6.0),
    graph("p = GlobalAveragePool(x) y = Mul(p, x)", "Pooling Flatten Scale"),
    graph("p = ReduceMean<axes=[1]>(x) y = Mul(x, p)", "Permute Reduction Reshape Tile Permute Eltwise"),
    graph("m = ReduceMean<axes=[1]>(x) d = Sub(x, m) q = Pow(d, k) v = ReduceMean<axes=[1]>(q) a = Add(v, e) s = Sqrt(a) y = Div(d, s)", "LayerNorm", k=2.0, e=0.1),
    graph("t = Transpose<perm=[0,2,3,1]>(x) n = LayerNormalization(t, c, c) m = MatMul(n, w) a = Add(c, m) y = Transpose<perm=[0,3,1,2]>(a)", "LayerNorm Scale Convolution", c=C, w=W[..., 0, 0]),
    graph("r = Reshape(x, g) n = InstanceNormalization(r, a, b) s = Shape(x) y = Reshape(n, s)", "GroupNorm", g=[0, 2, -1], a=[1.0, 1.0], b=[0.0, 0.0]),
    graph("r = Reshape(x, g) t = Transpose<perm=[0,2,1,3]>(r) s = Shape(x) y = Reshape(t, s)", "ShuffleChannel", g=[0, 2, 2, -1]),
    graph("g = GlobalAveragePool(x) s = Shape(x) e = Expand(g, s) y = Mul(x, e)", "Pooling Flatten Scale"),
    graph("y = ReduceSum(x, a)", "Slice Eltwise", a=[1]),
    graph("y = Conv<pads=[9,10,9,10], dilations=[9,10], strides=[1,2]>(x, w)", "Convolution", w=W),
    graph("y = BatchNormalization(x, c, c, c, v)", "BatchNorm Scale", c=C, v=C * C),
    graph('y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w, c)', "Convolution", w=W, c=C),
    graph("p = Pad(x, a) y = Conv<pads=[1,0,1,0]>(p, w)", "Convolution", w=W, a=[0, 0, 0, 1] * 2),
    graph("y = Conv<pads=[0,0,1,1], strides=[2,2]>(x, w)", "Pad Convolution", w=W),
    graph("y = Conv<pads=[0,3,1,0], dilations=[2,1]>(x, w)", "Pad Convolution", w=W),
    graph('p = Pad<mode="reflect">(x, a) y = Conv(p, w)', "Pad Convolution", w=W, a=[0, 0, 1, 2] * 2),
    graph("y = ConvTranspose<pads=[1,1,1,1], strides=[2,2], output_padding=[1,1]>(x, w, c)", "Deconvolution", w=W, c=C),
    graph("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", "Pooling"),
    graph("y = MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>(x)", "Pad Pooling"),
    graph("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "Pooling"),
    graph("y = Upsample(x, s)", "Upsample", opset=9, s=[1.0, 1, 2, 2]),
    graph('y = Resize<mode="linear">(x, , s)', "Interp", s=[1.0, 1, 2, 3]),
    graph('p = MaxPool<kernel_shape=[3,3]>(x) s = Shape(x) y = Resize<mode="linear">(p, , , s)', "Pooling Interp"),
    graph('y = Resize<mode="cubic">(x, , s)', "", False, s=[1.0, 1, 2, 2]),
    graph('y = DepthToSpace<blocksize=2, mode="CRD">(x)', "Reshape Permute Flatten Flatten"),
    graph("y = Slice(x, a, b, c, s)", "Slice Pooling Pooling Silence", a=[1, 0], b=[999, 999], c=[2, 3], s=[2, 2]),
    graph("y = Slice(x, a, b, c)", "", False, a=[-3], b=[999], c=[3]),
    graph('m = ReduceMean<axes=[2], keepdims=0>(x) t = Transpose<perm=[2,0,1]>(m) y = LSTM<hidden_size=3>(t, w, r)', "", w=normal(1, 12, 4), r=normal(1, 12, 3)),
]  # fmt: skip


def by_runtime(x):
    return onnxruntime.InferenceSession("net.onnx").run(None, {"x": x})[0]


@pytest.mark.parametrize(("nodes", "kinds", "is_free", "opset", "constants"), GRAPHS)
def test_graph(nodes, kinds, is_free, opset, constants):
    imported = from_onnx(write_model(nodes, opset=opset, **constants), {"x": [4, 8, 10]})
    assert not kinds or [layer.param.type for layer in imported.layers[1:]] == kinds
    assert imported.has_free_size == is_free
    net = imported.net()
    for shape in [(1, 4, 8, 10), (3, 4, 8, 10)] + [(2, 4, 13, 7)] * is_free:
        x = 4 * normal(*shape)
        assert_allclose(check.run(net, {"x": x})["y"], by_runtime(x), rtol=1e-4, atol=1e-4)
    if not is_free:
        with pytest.raises(caffe.Error, match="x/fixed_size"):
            check.run(net, {"x": normal(1, 4, 13, 7)})


IN_CAFFE_1_0 = """
import glob, caffe, numpy as np
for name in glob.glob("*.prototxt"):
    net = caffe.Net(name, name + ".caffemodel", caffe.TEST)
    np.save(name, net.forward(x=np.load("x.npy"))["y"])
"""


def test_caffe_1_0_runs_what_is_strict(caffe_1_0):
    np.save("x", x := 4 * normal(2, 4, 8, 10))
    wanted = {}
    for number, (nodes, _, _, opset, constants) in enumerate(row.values for row in GRAPHS):
        model = write_model(nodes, "2,4,8,10", opset, **constants)
        if any(word in nodes for word in ("Erf", "DepthToSpace", "LSTM")):
            with pytest.raises(caffe.Error, match="Caffe 1.0 has no (GELU|Permute) layer"):
                from_onnx(model, strict=True)
            continue
        imported, name = from_onnx(model, strict=True), f"{number}.prototxt"
        Path(name).write_text(imported.text())
        imported.net().save(f"{name}.caffemodel")
        wanted[name] = by_runtime(x)
    subprocess.run([*caffe_1_0, "-c", IN_CAFFE_1_0], check=True)
    for name, y in wanted.items():
        assert_allclose(np.load(f"{name}.npy"), y, rtol=1e-4, atol=1e-4, err_msg=name)


def write_classifier():
    nodes = "c = Conv(x, w) s = HardSwish(c) p = GlobalAveragePool(s) f = Flatten(p) y = Gemm(f, v)"
    write_model(nodes, "1,3,8,8", w=W[:, :3] / 4, v=normal(4, 3))


@pytest.mark.parametrize("strict", [[], ["--strict"]])
def test_from_a_model_to_a_prediction_and_fine_tuning(strict):
    write_classifier()
    Path("names").write_text("ant\nbee\ncat\n")
    done = run(
        "import", "net.onnx", "--output=net", "--imagenet", "--labels=names", "--softmax", *strict
    )
    assert "The batch may change" in done.stdout and "differs from ONNX Runtime by" in done.stdout
    write_classes("data", 6)
    Image.new("RGB", (20, 30), rgb := (200, 20, 70)).save("a.png")
    pixel = (np.divide(rgb, 255) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    (wanted,) = by_runtime(np.tile(np.float32(pixel)[:, None, None], (1, 1, 8, 8)))
    predictor = caffe.Predictor("net/deploy.prototxt", "net/weights.caffemodel")
    assert predictor.names == ["ant", "bee", "cat"]
    assert_allclose(
        predictor.predict("a.png").scores, np.exp(wanted) / np.exp(wanted).sum(), rtol=1e-4
    )

    run("init", "--data=data", "--from=net", "--epochs=150", "--validation=0.2")
    tuned = caffe.deploy("finetune/deploy.prototxt")
    tuned.copy_from("finetune/pretrained.caffemodel")
    tuned.save("start.caffemodel")
    start = caffe.Predictor("finetune/deploy.prototxt", "start.caffemodel", blob="f")
    before = caffe.Predictor("net/deploy.prototxt", "net/weights.caffemodel", blob="f")
    assert_allclose(start.predict("a.png").scores, before.predict("a.png").scores, rtol=1e-4)
    run("train", "--solver=finetune/solver.prototxt")
    after = caffe.Predictor("finetune/deploy.prototxt", "finetune/model_best.caffemodel")
    for name in COLORS:
        assert after.predict(f"data/{name}/0 7.JPG").findings[0].name == name.strip()


def refusal(*words, model="net.onnx"):
    said = run("import", model, "--output=out", *words, status=1).stderr
    assert not Path("out").exists() and "Traceback" not in said
    return said


def test_one_message_names_every_node_that_cannot_be_imported():
    write_model(
        "a = Sin(x) b = Relu(a) c = MatMul(b, b) d = own.Thing(c) e = Relu(d) y = Cos(e)", "1,2,2"
    )
    named = re.findall(r'^  "(\w)" \((.*?)\)', refusal(), re.MULTILINE)
    assert named == [("a", "Sin"), ("c", "MatMul"), ("d", "own.Thing"), ("y", "Cos")]


def test_mistakes_are_named():
    Path("net.onnx").write_text("layer {}")
    assert "net.onnx: it is not an ONNX model" in refusal()
    write_model("y = Relu(x)")
    assert "[?, 4, ?, ?]; choose the sizes, as in --shape=4,224,224" in refusal()
    assert "[1, 3, 8, 8] does not fit" in refusal("--shape=3,8,8")
    assert "1 or 3" in refusal("--shape=4,8,8", "--imagenet")
    write_model("z = ConstantOfShape(s) y = Add(x, z)", "1", s=[2**20, 2**20])
    assert "over the limit" in refusal()
    Path("mine").mkdir()
    Path("mine/notes").write_text("mine")
    assert "in the way" in run("import", "net.onnx", "--output=mine", status=1).stderr


def test_external_data_is_read_only_from_beside_the_model():
    model = write_model("y = Conv(x, w)", "1,4,8,8", w=W)
    onnx.save(model, "net.onnx", save_as_external_data=True, location="data", size_threshold=0)
    run("import", "net.onnx", "--output=net")
    net = caffe.Net("net/deploy.prototxt", "net/weights.caffemodel", caffe.TEST)
    assert_allclose(net.params["y"][0].data, W)
    Path("inner").mkdir()
    for location in "../data", str(Path("data").resolve()):
        model = onnx.load("net.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        Path("inner/net.onnx").write_bytes(model.SerializeToString())
        assert "must be in files beside it" in refusal(model="inner/net.onnx")
