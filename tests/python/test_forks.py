"""The forks' layers, against plain NumPy that follows their descriptions step by step."""

import itertools
import math
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from one_layer import normal, one_layer, priors, randomize, regions

import caffe
from caffe.proto import caffe_pb2

F = np.float32
X = normal(2, 8, 6, 10)


def close(got, wanted):
    assert got.shape == np.shape(wanted)
    assert_allclose(got, wanted, rtol=1e-4, atol=2e-5)


def rounded(x):
    return F(math.copysign(math.floor(abs(float(x)) + 0.5), x))


def interp(x, height, width):
    for axis, size in ((2, height), (3, width)):
        n = x.shape[axis]
        places = np.arange(size) * (n - 1) / max(size - 1, 1)
        x = np.apply_along_axis(lambda row: np.interp(places, np.arange(n), row), axis, x)  # noqa: B023
    return x


def reorg_order(c, h, w, s):
    few = c // (s * s)
    view = np.arange(c * h * w).reshape(few, h * s, w * s)
    cells = itertools.product(range(c), range(h), range(w))
    return [view[k % few, j * s + k // few // s, i * s + k // few % s] for k, j, i in cells]


def unit(x, axes):
    return x / np.sqrt((x * x).sum(axes, keepdims=True) + 1e-10)


def standard(x, eps):
    return (x - x.mean((0, 2, 3), keepdims=True)) / np.sqrt(x.var((0, 2, 3), keepdims=True) + eps)


def by_channel(w):
    return w.reshape(-1, 1, 1)


def depthwise(x, w, stride, pads):
    padded = np.pad(x, [(0, 0), (0, 0), *pads])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,cij->nchw", windows[:, :, ::stride, ::stride], w[:, 0])


def mean_of_real_cells(x):
    ones = np.ones((x.shape[1], 1, 3, 3))
    return depthwise(x, ones, 1, [(1, 1)] * 2) / depthwise(x * 0 + 1, ones, 1, [(1, 1)] * 2)


LONG = normal(1, 2, 3, 300)
DEPTHWISE = "num_output: 8 group: 8 kernel_size: 3 bias_term: false"
# The type, its fields, its bottom, and its top from that and its blobs.
CASES = [
    ("Permute", "permute_param { order: 0 order: 3 }", X, lambda x: x.transpose(0, 3, 1, 2)),
    ("Permute", "", X, lambda x: x),
    ("ShuffleChannel", "shuffle_channel_param { group: 2 }", X, lambda x: x[:, [0, 4, 1, 5, 2, 6, 3, 7]]),
    ("ReLU6", "", 5 * X, lambda x: x.clip(0, 6)),
    ("ReLU6", "relu6_param { negative_slope: 0.5 }", 5 * X, lambda x: np.maximum(x, x / 2).clip(None, 6)),
    ("Upsample", "upsample_param { scale: 3 }", X, lambda x: x.repeat(3, 2).repeat(3, 3)),
    ("Upsample", "", X, lambda x: x),
    ("Interp", "interp_param { zoom_factor: 3 }", X, lambda x: interp(x, 16, 28)),
    ("Interp", "interp_param { shrink_factor: 2 }", X, lambda x: interp(x, 3, 5)),
    ("Interp", "interp_param { shrink_factor: 2 zoom_factor: 3 }", X, lambda x: interp(x, 7, 13)),
    ("Interp", "interp_param { zoom_factor: 2 height: 4 width: 4 }", X, lambda x: interp(x, 11, 19)),
    ("Interp", "interp_param { height: 1 width: 7 }", X, lambda x: interp(x, 1, 7)),
    ("Interp", "interp_param { height: 4 width: 5 }", X[..., :1, :1], lambda x: interp(x, 4, 5)),
    ("Interp", "interp_param { zoom_factor: 2 pad_beg: -1 pad_end: -2 }", X, lambda x: interp(x[..., 1:-2, 1:-2], 5, 13)),
    ("Interp", "interp_param { height: 3 width: 701 }", LONG, lambda x: interp(x, 3, 701)),
    ("Interp", "interp_param { height: 2 width: 3 }", LONG, lambda x: interp(x, 2, 3)),
    ("Reorg", "reorg_param { stride: 2 }", X, lambda x: x.reshape(2, -1)[:, reorg_order(8, 6, 10, 2)].reshape(2, 32, 3, 5)),
    ("Reorg", "reorg_param { stride: 2 reverse: true }", X, lambda x: x.reshape(2, -1)[:, np.argsort(reorg_order(8, 6, 10, 2))].reshape(2, 2, 12, 20)),
    ("Normalize", "", X, lambda x, w: w * unit(x, (1, 2, 3))),
    ("Normalize", "norm_param { across_spatial: false channel_shared: false }", X, lambda x, w: by_channel(w) * unit(x, 1)),
    ("BN", "bn_param { scale_filler { value: 1 } }", X, lambda x, a, b: a * standard(x, 1e-9) + b),
    ("BN", "bn_param { bn_mode: INFERENCE }", X, lambda x, a, b: a * x + b),
    ("BN", "bn_param { eps: 0.5 }", X, lambda x, a, b, mean, var: a * (x - mean) / np.sqrt(var + 0.5) + b),
    ("BatchNorm", "batch_norm_param { bias_filler {} eps: 0 } param { lr_mult: 1 }", X, lambda x, mean, var, _, a, b: (x - by_channel(mean)) * by_channel(a / np.sqrt(var + 1e-5)) + by_channel(b)),
    ("Dropout", "dropout_param { dropout_ratio: 0.25 scale_train: false }", X, lambda x: 0.75 * x),
    ("Pooling", "pooling_param { kernel_size: 1 stride: 4 ceil_mode: false }", X, lambda x: x[..., ::4, ::4]),
    ("Pooling", "pooling_param { pool: AVE kernel_size: 3 pad: 1 avg_include_pad: false }", X, mean_of_real_cells),
    ("ConvolutionDepthwise", "convolution_param { num_output: 3 kernel_size: 3 bias_term: false }", X, lambda x, w: depthwise(x, w, 1, [(0, 0)] * 2)),
    ("DepthwiseConvolution", f"convolution_param {{ {DEPTHWISE} stride: 2 tf_pad: SAME }}", X, lambda x, w: depthwise(x, w, 2, [(0, 1)] * 2)),
    ("Convolution", f"convolution_param {{ {DEPTHWISE} pad: 1 tf_pad: VALID relu: true }}", X, lambda x, w: depthwise(x, w, 1, [(0, 0)] * 2).clip(0)),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "body", "x", "expect"), CASES, ids=[c[0] for c in CASES])
def test_layer(engine, kind, body, x, expect):
    net = one_layer(kind, body, x)
    blobs = randomize(net)
    close(net.forward()["y0"], expect(x, *blobs))


def test_tensorflow_padding_of_a_full_convolution(engine):
    body = "convolution_param { num_output: 16 kernel_size: 3 stride: 2 tf_pad: SAME }"
    net = one_layer("Convolution", body, X)
    w, b = randomize(net)
    rows = [depthwise(X, one[:, None], 2, [(0, 1)] * 2).sum(1) for one in w]
    close(net.forward()["y0"], np.stack(rows, 1) + by_channel(b))


def test_axpy(engine):
    a, y = normal(2, 8), normal(2, 8, 6, 10, seed=1)
    close(one_layer("Axpy", "", a, X, y).forward()["y0"], a[..., None, None] * X + y)


def test_relu6_has_no_gradient_at_its_ends(engine):
    net = one_layer("ReLU6", "", F([-1, 0, 3, 6, 7]), after="force_backward: true")
    net.forward()
    close(net.backward(y0=np.ones(5))["x0"], [0, 0, 1, 0, 0])


@pytest.mark.parametrize("kernel", [2, 3])
def test_unpooling_by_a_pooling_layers_mask(engine, kernel):
    after = """force_backward: true layer { type: "ReLU" bottom: "y0" top: "kept" }
               layer { type: "Upsample" bottom: "kept" bottom: "y1" top: "z"
                       upsample_param { upsample_h: 5 upsample_w: 10 } }"""
    x = X[:, :, :5]
    body = f"pooling_param {{ kernel_size: {kernel} stride: 2 }}"
    net, wanted = one_layer("Pooling", body, x, tops=2, after=after), np.zeros_like(x)
    for i, j in itertools.product(range(0, 7 - kernel, 2), range(0, 12 - kernel, 2)):
        window = np.s_[..., i : i + kernel, j : j + kernel]
        is_best = x[window] == x[window].max((2, 3), keepdims=True)
        wanted[window] = np.where(is_best, x[window].clip(0), wanted[window])
    for _ in range(2):  # The second plan also goes backward.
        close(net.forward()["z"], wanted)
        close(np.sign(net.backward(z=np.ones_like(x))["x0"]), wanted > 0)


def test_unpooling_keeps_the_later_value(engine):
    x, mask = F([[[[1, 2, 3]]]]), F([[[[4, 7, 4]]]])
    body = "upsample_param { scale_h: 2 scale_w: 2 pad_out_w: true }"
    net = one_layer("Upsample", body, x, mask, after="force_backward: true")
    close(net.forward()["y0"], [[[[0, 0, 0, 0, 3], [0, 0, 2, 0, 0]]]])
    close(net.backward(y0=np.arange(10).reshape(1, 1, 2, 5))["x0"], [[[[4, 7, 4]]]])
    net.blobs["x1"].data[...] = 10
    with pytest.raises(caffe.Error, match="index 10 is out of range"):
        net.forward()


@pytest.mark.parametrize(
    ("kind", "body", "at", "shares"),
    [
        ("BN", "bn_param { momentum: 0.75 }", 2, [0.75**2, 0.75 * 0.25, 0.25]),
        ("BN", "bn_param { frozen: true } param { lr_mult: 1 }", 2, [1, 0, 0]),
        ("BatchNorm", "batch_norm_param { scale_bias: true moving_average_fraction: 0.5 }", 0, [0, 1 / 3, 2 / 3]),
    ],
)  # fmt: skip
def test_statistics_follow_the_batches(engine, kind, body, at, shares):
    net = one_layer(kind, body, X, phase=caffe.TRAIN)
    mean, variance = net.params["it"][at : at + 2]
    mean.data = variance.data = 5
    batches = [X, 3 * X + 1]
    for x in batches:
        net.forward(x0=x)
    for blob, measure in ((mean, np.mean), (variance, np.var)):
        terms = [5, *(measure(x, (0, 2, 3)) for x in batches)]
        close(blob.data.ravel(), sum(share * term for share, term in zip(shares, terms)))


def test_a_solver_leaves_a_frozen_bn_alone(engine):
    loss = 'layer { type: "Reduction" bottom: "y0" top: "loss" loss_weight: 1 }'
    one_layer("BN", "bn_param { frozen: true }", X, after=loss)
    settings = 'net: "net.prototxt" base_lr: 1 weight_decay: 0.5 lr_policy: "fixed"'
    Path("solver").write_text(settings)
    solver = caffe.SGDSolver("solver")
    before = randomize(solver.net)
    solver.step(2)
    close(np.array([blob.data for blob in solver.net.params["it"]]), before)


def test_the_weights_tell_which_bn_a_bare_one_is(engine):
    source = one_layer("BN", "bn_param { bn_mode: LEARN }", X)
    a, b = randomize(source)
    source.save("weights")
    net = one_layer("BN", "", X)
    net.forward()
    net.copy_from("weights")
    close(net.forward()["y0"], a * standard(X, 1e-9) + b)


def test_roi_pooling(engine):
    boxes, scale = regions(40, 2, 32), F(0.3)
    wanted = np.zeros((40, 8, 3, 7))
    for (r, box), i, j in itertools.product(enumerate(boxes), range(3), range(7)):
        x1, y1, x2, y2 = (rounded(side * scale) for side in box[1:])
        spans = []
        for first, last, at, bins in ((y1, y2, i, 3), (x1, x2, j, 7)):
            b = F(max(last - first + 1, 1)) / F(bins)
            ends = first + np.floor(F(at) * b), first + np.ceil(F(at + 1) * b)
            spans.append(slice(*(max(int(end), 0) for end in ends)))
        cells = X[int(box[0]), :, spans[0], spans[1]]
        wanted[r, :, i, j] = cells.max((1, 2)) if cells.size else 0
    body = "roi_pooling_param { pooled_h: 3 pooled_w: 7 spatial_scale: 0.3 }"
    net = one_layer("ROIPooling", body, X, boxes)
    close(net.forward()["y0"], wanted)
    net.blobs["x1"].data[0, 0] = 2
    with pytest.raises(caffe.Error, match="index 2 is out of range"):
        net.forward()


def test_psroi_pooling(engine):
    x, boxes, scale = normal(2, 18, 6, 10), regions(40, 2, 32), F(0.3)
    wanted = np.zeros((40, 2, 3, 3))
    for (r, box), c, i, j in itertools.product(enumerate(boxes), range(2), range(3), range(3)):
        spans = []
        for first, last, at in ((box[2], box[4], i), (box[1], box[3], j)):
            start, end = rounded(first) * scale, (rounded(last) + F(1)) * scale
            b = max(end - start, F(0.1)) / F(3)
            ends = np.floor(start + F(at) * b), np.ceil(start + F(at + 1) * b)
            spans.append(slice(*(max(int(end), 0) for end in ends)))
        cells = x[int(box[0]), (c * 3 + i) * 3 + j, spans[0], spans[1]]
        wanted[r, c, i, j] = cells.mean() if cells.size else 0
    body = "psroi_pooling_param { output_dim: 2 group_size: 3 spatial_scale: 0.3 }"
    close(one_layer("PSROIPooling", body, x, boxes).forward()["y0"], wanted)


def test_smooth_l1(engine):
    a, b, inside, outside = (normal(3, 4, 2, 1, seed=seed) for seed in range(4))
    d = np.abs(inside * (a - b))
    costs = outside * np.where(d < 0.25, 2 * d * d, d - 0.125)
    net = one_layer("SmoothL1Loss", "smooth_l1_loss_param { sigma: 2 }", a, b, inside, outside)
    close(net.forward()["y0"], costs.sum() / 3)
    assert net.blob_loss_weights["y0"] == 1
    body = "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 8 }"
    tops = one_layer("SmoothL1LossOHEM", body, a, b, inside, tops=2).forward()
    costs = np.where(d < 1, d * d / 2, d - 0.5)
    close(tops["y0"], costs.sum() / 8)
    close(tops["y1"], costs.sum(1, keepdims=True))


def test_hard_examples(engine):
    scores, labels = normal(4, 3), F([2, -1, 0, 1])
    body = "loss_param { ignore_label: -1 }"
    each = one_layer("SoftmaxWithLossOHEM", body, scores, labels, tops=3).forward()["y2"]
    losses = np.log(np.exp(scores).sum(1)) - scores[range(4), [2, 0, 0, 1]]
    close(each, losses * [1, 0, 1, 1])

    boxes = np.zeros((6, 5))
    boxes[:, 0] = [0, 1, 0, 0, 1, 0]
    bottoms = boxes, [1, 0, 3, 2, 0, 2], [1, 2, 3, 4, 5, 6], np.ones((6, 2))
    body = "box_annotator_ohem_param { roi_per_img: 2 }"
    tops = one_layer("BoxAnnotatorOHEM", body, *bottoms, tops=2).forward()
    close(tops["y0"], [-1, 2, 3, 4, 5, -1])
    close(tops["y1"], np.repeat([[0], [1], [1], [1], [1], [0]], 2, 1))


def test_prior_box(engine):
    body = """prior_box_param { min_size: 4.9 max_size: 9.5 aspect_ratio: [4, 1, 0.25] clip: true
              img_h: 10 img_w: 20 step_h: 6 step_w: 8 offset: 0.25 variance: 0.3 }"""
    top = one_layer("PriorBox", body, np.zeros((3, 1, 1, 2)), X).forward()["y0"]
    sizes = np.array([[4, 4], [6, 6], [8, 2], [2, 8]]) / 2
    boxes = [np.c_[centre - sizes, centre + sizes] for centre in np.array([[2, 1.5], [10, 1.5]])]
    close(top, [[(np.array(boxes) / [20, 10, 20, 10]).clip(0, 1).ravel(), [0.3] * 32]])


def suppress(boxes, order, threshold, eta=1, edge=0):
    def area(box):
        return np.prod(np.maximum(box[2:] - box[:2] + edge, 0))

    def overlap(a, b):
        shared = area(np.r_[np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:])])
        return shared and shared / (area(a) + area(b) - shared)

    kept = []
    for i in order:
        if all(overlap(boxes[i], boxes[j]) <= threshold for j in kept):
            kept.append(i)
            threshold *= eta if threshold > 0.5 else 1
    return kept


def detect(p, offsets, scores, prior_blob):
    prior, variance = prior_blob[0].reshape(2, -1, 4)
    size, centre = prior[:, 2:] - prior[:, :2], (prior[:, 2:] + prior[:, :2]) / 2
    nms, rows = p.nms_param, []
    for image in range(len(offsets)):
        found = []
        for c in sorted(set(range(p.num_classes)) - {p.background_label_id}):
            d = offsets[image].reshape(len(prior), -1, 4)[:, 0 if p.share_location else c]
            d = d if p.variance_encoded_in_target else d * variance
            middle, half = centre + d[:, :2] * size, size * np.exp(d[:, 2:]) / 2
            codes = prior + d, np.c_[middle - half, middle + half], prior + d * np.tile(size, 2)
            boxes, s = codes[p.code_type - 1], scores[image, c :: p.num_classes]
            boxes = boxes.clip(0, 1) if p.clip else boxes
            least = p.confidence_threshold if p.HasField("confidence_threshold") else -np.inf
            order = [i for i in np.argsort(-s, kind="stable") if s[i] > least][: nms.top_k or None]
            kept = suppress(boxes, order, nms.nms_threshold, nms.eta)
            found += [[image, c, s[i], *boxes[i]] for i in kept]
        best = sorted(found, key=lambda row: -row[2])[: p.keep_top_k if p.keep_top_k > 0 else None]
        rows += [row for row in found if row in best]
    return [[rows or [[image] + [-1] * 6 for image in range(len(offsets))]]]


@pytest.mark.parametrize(
    "fields",
    [
        "",
        "code_type: CENTER_SIZE keep_top_k: 9 confidence_threshold: 0.1 nms_param { top_k: 6 }",
        "code_type: CORNER_SIZE background_label_id: -1 nms_param { nms_threshold: 0.8 eta: 0.9 }",
        "share_location: false variance_encoded_in_target: true background_label_id: 2",
        "clip: true variance_encoded_in_target: true code_type: CENTER_SIZE",
        "confidence_threshold: 100 save_output_param { label_map_file: 'on/another/disk' }",
    ],
)
def test_detection_output(engine, fields):
    bottoms = normal(2, 40 * (12 if "share" in fields else 4)), normal(2, 120, seed=1), priors(40)
    body = f"detection_output_param {{ num_classes: 3 {fields} }}"
    net = one_layer("DetectionOutput", body, *bottoms)
    assert net.blobs["y0"].shape == (1, 1, 1, 7)
    param = caffe_pb2.LayerParameter.FromString(net._native.layer_params()[-1])
    close(net.forward()["y0"], detect(param.detection_output_param, *bottoms))


def propose(scores, offsets, image, stride=16, scales=(8, 16, 32), before=6000, after=300):
    anchors = []
    for ratio, scale in itertools.product((0.5, 1, 2), scales):
        w = rounded(math.sqrt(256 / ratio))
        half = (np.array([w, rounded(w * ratio)]) * scale - 1) / 2
        anchors.append(np.r_[7.5 - half, 7.5 + half])
    boxes, kept_scores = [], []
    for y, x, a in itertools.product(*map(range, scores.shape[2:]), range(len(anchors))):
        box, d = anchors[a] + np.array([x, y, x, y]) * stride, offsets[0, 4 * a : 4 * a + 4, y, x]
        size = box[2:] - box[:2] + 1
        centre, half = box[:2] + size / 2 + d[:2] * size, size * np.exp(d[2:]) / 2
        box = np.r_[centre - half, centre + half].clip(0, image[0, [1, 0, 1, 0]] - 1)
        if min(box[2:] - box[:2] + 1) >= 16 * image[0, 2]:
            boxes.append(box)
            kept_scores.append(scores[0, len(anchors) + a, y, x])
    order = np.argsort(-np.array(kept_scores), kind="stable")[:before]
    kept = suppress(boxes, order, 0.7, edge=1)[:after]
    return [[0, *boxes[i]] for i in kept], [[kept_scores[i]] for i in kept]


RPN = 'python_param { module: "rpn.proposal_layer" layer: "ProposalLayer" param_str: "%s" }'


@pytest.mark.parametrize(
    ("kind", "body", "settings"),
    [
        ("Proposal", "", {}),
        ("Proposal", "proposal_param { scale: [1, 4] pre_nms_topn: 50 }", {"scales": (1, 4), "before": 50}),
        ("Proposal", "proposal_param { feat_stride: 24 post_nms_topn: 7 }", {"stride": 24, "after": 7}),
        ("Python", RPN % "'feat_stride': 16", {}),
        ("Python", RPN % r"'feat_stride': 8 \n'scales': !!python/tuple [4, 8]", {"stride": 8, "scales": (4, 8)}),
        ("Python", RPN % "{'scales': [2], 'feat_stride': 32}", {"stride": 32, "scales": (2,)}),
    ],
)  # fmt: skip
def test_proposal(engine, kind, body, settings):
    anchors = 3 * len(settings.get("scales", "abc"))
    bottoms = normal(1, 2 * anchors, 5, 8), normal(1, 4 * anchors, 5, 8) / 3, F([[150, 220, 1.5]])
    tops = one_layer(kind, body, *bottoms, tops=2).forward()
    boxes, scores = propose(*bottoms, **settings)
    assert_allclose(tops["y0"], boxes, atol=1e-3)
    close(tops["y1"], scores)


def test_a_users_own_proposal_layer_wins(monkeypatch):
    Path("rpn").mkdir()
    Path("rpn/proposal_layer.py").write_text("import caffe\nclass ProposalLayer(caffe.Layer): ...")
    monkeypatch.syspath_prepend(".")
    kind = one_layer("Python", RPN % "", X, X, X).layers[-1].type
    del sys.modules["rpn"], sys.modules["rpn.proposal_layer"]
    assert kind == "Python"


@pytest.mark.parametrize("kind", ["FLOAT16", "FLOAT", "DOUBLE"])
def test_weights_of_a_fork(kind):
    values = np.array([1.5, -65504, 2**-24, -0.0, np.inf, 0.333251953125])
    values = values.astype({"FLOAT16": "<f2", "FLOAT": "<f4", "DOUBLE": "<f8"}[kind])
    layer = caffe_pb2.LayerParameter(name="it")
    layer.blobs.add(raw_data=values.tobytes(), raw_data_type=kind).shape.dim.append(6)
    # Field 143, with bytes that are no InputParameter.
    stored = layer.SerializeToString() + b"\xfa\x08\x03\x0a\xff\x01"
    Path("weights").write_bytes(b"\xa2\x06" + bytes([len(stored)]) + stored)
    net = one_layer("Scale", "", np.ones((1, 6)))
    net.copy_from("weights")
    assert net.params["it"][0].data.tolist() == values.tolist()
    assert caffe.io.blobproto_to_array(layer.blobs[0]).tolist() == values.tolist()


@pytest.mark.parametrize(
    ("kind", "body", "bottoms", "message"),
    [
        ("MultiBoxLoss", "multibox_loss_param { num_classes: 3 }", [X, X, priors(120), X], "check num_classes"),
        ("Pooling", "pooling_param { torch_pooling: true }", [X], "changes results"),
        ("Permute", "permute_param { order: [1, 1] }", [X], "order: 1 is given twice"),
        ("Permute", "permute_param { order: 4 }", [X], "not among the 4 axes"),
        ("ShuffleChannel", "shuffle_channel_param { group: 3 }", [X], "does not divide"),
        ("Reorg", "reorg_param { stride: 4 }", [X], "must divide"),
        ("Interp", "", [X], "it needs zoom_factor"),
        ("Interp", "interp_param { zoom_factor: 2 pad_beg: -6 }", [X], "leave nothing"),
        ("Interp", "interp_param { zoom_factor: 2000000000 }", [X], "too"),
        ("Upsample", "upsample_param { upsample_h: 3 upsample_w: 3 }", [X], "second bottom"),
        ("BN", "bn_param { bn_mode: LEARN frozen: true }", [X], "mixes"),
        ("Axpy", "", [X, X, X], "one value for each item and channel"),
        ("ROIPooling", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", [X, X], "x1, y1"),
        ("PSROIPooling", "psroi_pooling_param { output_dim: 1 group_size: 3 }", [X, X], "9 channels"),
        ("PriorBox", "prior_box_param { min_size: 9 max_size: 4 }", [X, X], "under its max_size"),
        ("DetectionOutput", "detection_output_param { num_classes: 2 }", [X, X, priors(120)], "check num_classes"),
        ("Proposal", "", [X, X, X], "18 channels for 9 anchors"),
    ],
)  # fmt: skip
def test_mistakes(kind, body, bottoms, message):
    with pytest.raises(caffe.Error, match=f'(?s)net.prototxt:.*"it".*{message}'):
        one_layer(kind, body, *bottoms)


def test_a_host_layer_checks_new_shapes():
    body = "detection_output_param { num_classes: 3 }"
    net = one_layer("DetectionOutput", body, normal(2, 160), normal(2, 120), priors(40))
    net.blobs["x1"].reshape(2, 3)
    with pytest.raises(caffe.Error, match="3 values for each of the 40 priors"):
        net.forward()


@pytest.mark.parametrize("activation", ["ReLU6", "PReLU"])
@pytest.mark.parametrize("window", ["kernel_size: 1", "kernel_size: 3", "kernel_size: 3 group: 35"])
def test_a_convolution_does_the_activation_after_it(activation, window):
    after = f'layer {{ name: "it2" type: "{activation}" bottom: "y0" top: "z" }}'
    body = f"convolution_param {{ num_output: 35 {window} }}"
    net = one_layer("Convolution", body, 5 * normal(2, 35, 20, 21), after=after)
    slopes = by_channel(randomize(net)[-1])
    fused = net.forward()["z"].copy()
    y = net.blobs["y0"].data
    assert_allclose(
        fused, y.clip(0, 6) if activation == "ReLU6" else np.where(y > 0, y, y * slopes)
    )


def side_output(poolings, crop="", pad=35):
    """One of HED's, with weights that only blur: of a ramp, and what the net makes of it."""
    ramp = np.add.outer(np.arange(64), 3 * np.arange(64))[None, None].astype(F)
    fields = "num_output: 1 weight_filler { type: 'bilinear' }"
    text = ""
    for i in range(poolings):
        text += f"""layer {{ name: "pool{i}" type: "Pooling" bottom: "y{i}" top: "y{i + 1}"
                    pooling_param {{ pool: AVE kernel_size: 2 stride: 2 }} }}"""
    text += f"""
        layer {{ name: "up" type: "Deconvolution" bottom: "y{poolings}" top: "up" convolution_param
                 {{ {fields} kernel_size: {2 << poolings} stride: {1 << poolings} }} }}
        layer {{ name: "crop" type: "Crop" bottom: "up" bottom: "x0" top: "side" {crop} }}"""
    body = f"convolution_param {{ num_output: 1 kernel_size: 3 pad: {pad} }}"
    net = one_layer("Convolution", body, ramp, after=text)
    net.params["it"][0].data[..., 1, 1] = 1
    return ramp, net.forward()["side"], net.blobs["up"].data


@pytest.mark.parametrize("poolings", [1, 2, 3])
def test_heds_crop_lines_up_its_bottoms(poolings):
    ramp, side, _ = side_output(poolings)
    assert_allclose(side[..., 16:48, 16:48], ramp[..., 16:48, 16:48], rtol=1e-5)


@pytest.mark.parametrize(("crop", "pad"), [("crop_param { offset: 0 }", 35), ("", 2)])
def test_any_other_crop_starts_at_its_offset(crop, pad):
    _, side, whole = side_output(2, crop, pad)
    assert (side == whole[..., :64, :64]).all()
