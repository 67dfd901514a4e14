"""Every rule of the export, by ONNX Runtime, at the net's batch size and at another."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from one_layer import normal, one_layer, priors, randomize, regions
from PIL import Image
from test_commands import HEAD, input_layer, run, write_net
from test_dnn import python

import caffe

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
from caffe.export import RULES, to_onnx

X, Y = normal(2, 8, 7, 10), normal(2, 8, 7, 10, seed=1)
EVEN, POSITIVE, SCORES = X[:, :, :6], np.abs(X) + 0.1, normal(4, 3)
LABELS, PIXEL_LABELS = np.array([2, 0, 1, 1]), np.floor(POSITIVE[:, 0] * 2) % 8
SEQUENCE, CONTINUES, STATE = (
    normal(4, 2, 5),
    np.array([[0, 0], [1, 1], [0, 1], [1, 1]]),
    normal(1, 2, 3),
)
BOXES = [normal(2, 160), normal(2, 120, seed=1), priors(40)]
SCALE = (
    'layer { name: "scale" type: "Scale" bottom: "y0" top: "z" scale_param { bias_term: true } }'
)
READER = 'layer { name: "other" type: "ReLU" bottom: "y0" top: "r" }'


def case(kind, block, fields, *bottoms, **rest):
    body = f"{block}_param {{ {fields} }}" if block else ""
    return pytest.param(kind, body, bottoms or [X], rest, id=f"{kind} {fields}")


def pool(fields, *bottoms, **rest):
    return case("Pooling", "pooling", fields, *bottoms, **rest)


def conv(fields, *bottoms, kind="Convolution", **rest):
    return case(kind, "convolution", f"num_output: 8 {fields}", *bottoms, **rest)


CASES = [
    conv("kernel_size: 3 stride: 2 pad: 1 dilation: 2 group: 2"),
    conv("kernel_h: 1 kernel_w: 3 pad_w: 2 stride_h: 2 stride_w: 1 relu: true", X, Y, tops=2),
    conv("kernel_size: [2, 3, 1] bias_term: false", X[:, :, None].repeat(3, 2)),
    conv("kernel_size: 3 stride: 2 tf_pad: SAME group: 8", kind="DepthwiseConvolution"),
    conv("kernel_size: 3", kind="ConvolutionDepthwise"),
    conv("kernel_size: 4 stride: 2 pad: 1 group: 2", kind="Deconvolution"),
    *(
        pool(f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad}", -POSITIVE)
        for method in ("MAX", "AVE")
        for kernel, stride, pad in [(3, 2, 0), (3, 2, 1), (2, 2, 1), (4, 3, 1), (1, 4, 0), (8, 3, 0)]
    ),
    pool("pool: AVE kernel_h: 3 kernel_w: 4 stride: 3 pad_h: 0 pad_w: 2 avg_include_pad: false"),
    pool("kernel_size: 3 stride: 2 round_mode: FLOOR", tops=2),
    pool("pool: AVE kernel_size: 3 stride: 2 pad: 1", X[..., 0, :]),
    pool("global_pooling: true"),
    pool("pool: AVE global_pooling: true"),
    case("SPP", "spp", "pyramid_height: 3 pool: AVE"),
    case("LRN", "lrn", "local_size: 3 alpha: 2 beta: 0.6 k: 3"),
    case("LRN", "lrn", "local_size: 3 alpha: 2 k: 3 norm_region: WITHIN_CHANNEL"),
    case("BatchNorm", "", "", after=SCALE),
    case("BatchNorm", "batch_norm", "eps: 0.5", after=SCALE + READER),
    case("BatchNorm", "batch_norm", "use_global_stats: false", after=SCALE),
    case("BatchNorm", "batch_norm", "scale_bias: true", after=SCALE),
    case("BN", "bn", "eps: 0.1"),
    case("BN", "bn", "bn_mode: LEARN"),
    case("BN", "bn", "bn_mode: INFERENCE"),
    case("Scale", "scale", "axis: 2 num_axes: -1 bias_term: true"),
    case("Scale", "scale", "num_axes: 0"),
    case("Scale", "scale", "axis: 0", X, normal(2, 8)),
    case("Bias", "", ""),
    case("MVN", "", ""),
    case("MVN", "mvn", "across_channels: true normalize_variance: false", SCORES),
    case("Normalize", "", ""),
    case("Normalize", "norm", "across_spatial: false channel_shared: false"),
    case("Upsample", "upsample", "scale: 3"),
    case("Upsample", "", "", X, np.floor(POSITIVE * 50) % 280),
    case("Interp", "interp", "zoom_factor: 3 pad_end: -1"),
    case("Interp", "interp", "height: 1 width: 4"),
    case("Reorg", "reorg", "stride: 2", EVEN),
    case("Reorg", "reorg", "stride: 2 reverse: true"),
    case("ShuffleChannel", "shuffle_channel", "group: 2"),
    *(case(kind, "", "") for kind in ("ReLU", "Sigmoid", "TanH", "AbsVal", "BNLL", "PReLU", "Dropout")),
    case("ReLU", "relu", "negative_slope: -0.5"),
    case("ReLU6", "", "", 5 * X),
    case("ReLU6", "relu6", "negative_slope: 0.1", 5 * X),
    case("ELU", "elu", "alpha: 0.5"),
    case("Swish", "swish", "beta: 2"),
    *(case(kind, "", "", 3 * X) for kind in ("HardSwish", "GELU", "Mish")),
    case("LayerNorm", "layer_norm", "eps: 0.5"),
    case("LayerNorm", "layer_norm", "axis: -2 num_axes: 2"),
    case("GroupNorm", "group_norm", "group: 2 eps: 0.5"),
    case("GroupNorm", "group_norm", "group: 8", X[..., 0]),
    case("Pad", "pad", "begin: [0, 1, 0, 2] end: [0, 0, 3, 1] value: 2"),
    case("Pad", "pad", "begin: [0, 0, 6, 2] end: [0, 0, 3, 0] mode: REFLECT"),
    case("Pad", "pad", "begin: [0, 0, 8, 0] end: [0, 2, 3, 1] mode: EDGE"),
    pool("kernel_sizes: [1, 3, 2] strides: [1, 2, 2] pads: [0, 1, 1]", normal(2, 3, 4, 7, 6)),
    case("Interp", "interp", "scale: [2, 1.5] coordinates: HALF_PIXEL"),
    case("Interp", "interp", "scale: [2, 0.5, 3] coordinates: HALF_PIXEL", normal(2, 3, 4, 6, 5)),
    case("Interp", "interp", "scale: 0.25 coordinates: HALF_PIXEL", normal(2, 3, 300)),
    case("Interp", "interp", "height: 9 width: 23 coordinates: ASYMMETRIC"),
    case("Interp", "interp", "height: 9 width: 23 coordinates: ASYMMETRIC nearest: true"),
    case("Interp", "interp", "height: 11 width: 6 coordinates: HALF_PIXEL nearest: true"),
    case("Quantize", "quantize", "scale: 0.0078125 zero_point: 100"),
    case("Clip", "clip", "min: -1 max: 0.5"),
    case("Threshold", "threshold", "threshold: 0.5"),
    case("Power", "power", "power: 1.5 scale: 2 shift: 1", POSITIVE),
    case("Exp", "exp", "base: 2 scale: 0.5 shift: 1"),
    case("Log", "log", "base: 10 scale: 2 shift: 1", POSITIVE),
    case("Softmax", "", ""),
    case("Dropout", "dropout", "scale_train: false"),
    case("InnerProduct", "inner_product", "num_output: 3"),
    case("InnerProduct", "inner_product", "num_output: 3 axis: 2 transpose: true"),
    case("Embed", "embed", "num_output: 4 input_dim: 3", LABELS),
    case("Eltwise", "eltwise", "coeff: [1, -2, 0.5]", X, Y, POSITIVE),
    case("Eltwise", "eltwise", "operation: MAX", X, Y),
    case("Eltwise", "eltwise", "operation: PROD", X, Y),
    case("Axpy", "", "", normal(2, 8), X, Y),
    *(case("Reduction", "reduction", f"operation: {kind} axis: 2 coeff: 2") for kind in ("SUM", "ASUM", "SUMSQ", "MEAN")),
    case("Split", "", "", tops=2),
    case("Concat", "concat", "axis: -1", X, Y),
    case("Slice", "slice", "axis: 2 slice_point: [1, 5]", tops=3),
    case("Slice", "slice", "slice_dim: 3", tops=2),
    case("Flatten", "flatten", "end_axis: 2"),
    case("Reshape", "reshape", "shape { dim: [0, -1, 5] }"),
    case("Reshape", "reshape", "axis: 1 num_axes: 1 shape { dim: [2, 4] }"),
    case("Reshape", "reshape", "num_axes: 0 shape { dim: 1 }"),
    case("Permute", "permute", "order: [0, 2]"),
    case("Crop", "crop", "offset: [1, 2]", X, normal(2, 3, 4, 5)),
    case("Crop", "crop", "axis: 0", X, normal(1, 3, 4, 5)),
    case("Tile", "tile", "tiles: 3"),
    case("BatchReindex", "", "", SCORES, LABELS),
    case("Filter", "", "", SCORES, LABELS),
    case("ArgMax", "argmax", "top_k: 3 axis: 1", np.round(X)),
    case("ArgMax", "argmax", "top_k: 2 out_max_val: true"),
    case("LSTM", "recurrent", "num_output: 3", SEQUENCE, CONTINUES),
    case("LSTM", "recurrent", "num_output: 3 expose_hidden: true", SEQUENCE, CONTINUES * 0 + 1, STATE, -STATE, tops=3),
    case("RNN", "recurrent", "num_output: 3", SEQUENCE, CONTINUES, normal(2, 6)),
    case("SoftmaxWithLoss", "loss", "ignore_label: 1", X, PIXEL_LABELS, tops=2),
    case("SoftmaxWithLoss", "loss", "normalize: false", X, PIXEL_LABELS),
    case("Accuracy", "accuracy", "top_k: 2 ignore_label: 0", np.round(X), PIXEL_LABELS),
    case("Accuracy", "", "", X[:, :1], PIXEL_LABELS),
    case("SigmoidCrossEntropyLoss", "", "", X, Y > 0),
    case("EuclideanLoss", "", "", X, Y),
    case("SmoothL1Loss", "smooth_l1_loss", "sigma: 2", X, Y, POSITIVE, Y),
    case("ContrastiveLoss", "contrastive_loss", "margin: 3", SCORES, -SCORES, LABELS % 2),
    case("PriorBox", "prior_box", "min_size: 3 aspect_ratio: 2", X, Y),
    case("DetectionOutput", "detection_output", "num_classes: 3", *BOXES),
    case("DetectionOutput", "detection_output", "num_classes: 3 clip: true", *BOXES),
    case("DetectionOutput", "detection_output", "num_classes: 3 confidence_threshold: 9 keep_top_k: 5", *BOXES),
    case("DetectionOutput", "detection_output", "num_classes: 3 code_type: CENTER_SIZE keep_top_k: 7 nms_param { top_k: 9 }", *BOXES),
    case("Proposal", "proposal", "scale: [2, 4] pre_nms_topn: 90", normal(1, 12, 5, 8), normal(1, 24, 5, 8) / 3, np.array([[90, 120, 1.5]]), tops=2),
    case("ROIPooling", "roi_pooling", "pooled_h: 3 pooled_w: 2 spatial_scale: 0.25", X, regions(20, 2, 32)),
    case("PSROIPooling", "psroi_pooling", "output_dim: 2 group_size: 2 spatial_scale: 0.25", X, regions(20, 2, 32)),
]  # fmt: skip


def agree(net, session):
    ours = net.forward()
    theirs = session.run(None, {name: net.blobs[name].data for name in net.inputs})
    assert [output.name for output in session.get_outputs()] == net.outputs
    for name, got in zip(net.outputs, theirs):
        assert got.shape == ours[name].shape
        assert_allclose(got, ours[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "body", "bottoms", "rest"), CASES)
def test_rule(kind, body, bottoms, rest):
    net = one_layer(kind, body, *bottoms, **rest)
    randomize(net)
    model = to_onnx(net)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    agree(net, session)

    # The items of each input, three times over.
    free = [[isinstance(size, str) for size in x.shape] for x in session.get_inputs()]
    assert any(free[0]) or kind == "Proposal"
    for name, is_free in zip(net.inputs, free):
        values = np.tile(net.blobs[name].data, np.where(is_free, 3, 1))
        net.blobs[name].reshape(*values.shape)
        net.blobs[name].data = values
    agree(net, session)


def test_every_rule_has_a_case():
    assert set(RULES) - {row.values[0] for row in CASES} == {"Silence", "Parameter"}


@pytest.mark.parametrize(
    ("kind", "body", "why"),
    [
        ("Im2col", "convolution_param { kernel_size: 2 }", "ONNX has nothing like it"),
        ("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 2 }", "stochastic"),
        ("Dropout", "dropout_param { sample_weights_test: true }", "random"),
        ("Convolution", "convolution_param { num_output: 1 kernel_size: 1 axis: 2 }", "axis 1"),
    ],
)
def test_what_cannot_be_exported_is_named(kind, body, why):
    with pytest.raises(caffe.Error, match=f'layer "it" \\({kind}\\) cannot be exported: .*{why}'):
        to_onnx(one_layer(kind, body, X))


NORM = 'layer { name: "norm" type: "BatchNorm" bottom: "y0" top: "n" }'


@pytest.mark.parametrize(
    ("kind", "body", "op"),
    [
        ("Convolution", "convolution_param { num_output: 4 kernel_size: 3 bias_term: false }", "Conv"),
        ("Deconvolution", "convolution_param { num_output: 6 kernel_size: 2 group: 2 }", "ConvTranspose"),
        ("InnerProduct", "inner_product_param { num_output: 3 }", "Gemm"),
        ("InnerProduct", "inner_product_param { num_output: 3 transpose: true }", "Gemm"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("is_shared", [False, True])
def test_batch_norm_is_folded_unless_its_bottom_is_shared(kind, body, op, is_shared):
    net = one_layer(kind, body, X, after=READER * is_shared + NORM + SCALE.replace("y0", "n"))
    randomize(net)
    model = to_onnx(net)
    kinds = [
        node.op_type for node in model.graph.node if node.op_type not in ("Identity", "Reshape")
    ]
    assert kinds == [op] + ["Relu", "BatchNormalization"] * is_shared
    agree(net, onnxruntime.InferenceSession(model.SerializeToString()))


IN_OPENCV = """
import sys, cv2, numpy as np
net = cv2.dnn.readNet("net.onnx")
for name in sys.argv[1:]:
    net.setInput(cv2.dnn.blobFromImage(cv2.imread(name)))
    np.save(name, net.forward())
"""


@pytest.mark.parametrize(
    "settings",
    [
        "transform_param { resize: 19 crop_size: 16 mean_value: [9, 99, 199] scale: 0.5 }",
        "transform_param { resize: 16 crop_size: 16 interpolation: BICUBIC std_value: [1, 2, 4] } data_param { rgb: true }",
        "transform_param { crop_size: 16 pad: 3 }",
        "transform_param { crop_size: 16 } image_data_param { new_height: 21 new_width: 18 }",
        'transform_param { crop_size: 16 mean_file: "mean" }',
        "",
    ],
)  # fmt: skip
def test_preprocess_gives_the_net_what_classify_does(settings):
    mean = caffe.io.array_to_blobproto(50 * normal(1, 3, 19, 22))
    Path("mean").write_bytes(mean.SerializeToString())
    flat = 'layer { name: "flat" type: "Flatten" bottom: "data" top: "flat" }'
    Path("net").write_text(input_layer([1, 3, 16, 16], settings) + flat)
    run("export", "--model=net", "--output=net.onnx", "--preprocess")
    session, predictor = onnxruntime.InferenceSession("net.onnx"), caffe.Predictor("net")
    assert session.get_modelmeta().custom_metadata_map == {"channel_order": "BGR"}
    wanted = {}
    for height, width in (16, 16), (17, 23), (61, 40), (9, 14):
        pixels = np.random.default_rng(0).integers(64, 192, (height, width, 3), np.uint8)
        Image.fromarray(pixels).save(name := f"{height}.png")
        (got,) = session.run(
            None, {"data": np.float32(pixels[None, :, :, ::-1]).transpose(0, 3, 1, 2)}
        )
        wanted[name] = predictor.predict(name).scores
        assert_allclose(got[0], wanted[name], atol=1.001)  # Each rounds to bytes in its own way.
    python(5, "-c", IN_OPENCV, *wanted)
    for name, scores in wanted.items():
        assert_allclose(np.load(f"{name}.npy")[0], scores, atol=1.001)


def test_names_and_order_are_stored():
    write_net(input_layer([1, 3, 4, 4]) + HEAD)
    Path("labels.txt").write_text('ant\n"bee", wild\ncafé\n')
    run(
        "export",
        "--model=net.prototxt",
        "--weights=net.caffemodel",
        "--output=n.onnx",
        "--rgb",
        "--mean=1,2,3",
    )
    stored = onnxruntime.InferenceSession("n.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(stored["class_names"]) == ["ant", '"bee", wild', "café"]
    assert stored["channel_order"] == "RGB"
    assert stored["transform_param"] == "mean_value: 1.0 mean_value: 2.0 mean_value: 3.0"
