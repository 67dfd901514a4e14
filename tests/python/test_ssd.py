"""Training and scoring SSD, and convert_annoset."""

import json
from pathlib import Path

import lmdb
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from one_layer import normal, one_layer, priors
from PIL import Image
from test_commands import run

import caffe
from caffe.proto import caffe_pb2

LABEL_MAP = 'item { name: "none" label: 0 } item { name: "7" label: 1 } item { name: "b" label: 2 }'


def overlaps(a, b):
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    shared = sides.clip(0).prod(2)
    return shared / (
        (a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - shared
    )


def usual_loss(offsets, scores, boxes, rows):
    """As the SSD paper has it. With the gradients of the offsets and of the scores."""
    total, count, d_offsets, d_scores = 0, 0, np.zeros_like(offsets), np.zeros_like(scores)
    for image in range(len(scores)):
        truths = rows[rows[:, 0] == image]
        if len(truths) == 0:
            continue
        table = overlaps(boxes, truths[:, 3:7])
        match, free = np.where(table.max(1) >= 0.5, table.argmax(1), -1), table.copy()
        while free.max() > 0:
            prior, truth = np.unravel_index(free.argmax(), free.shape)
            match[prior], free[prior], free[:, truth] = truth, 0, 0
        found = match >= 0
        labels = np.where(found, truths[match, 1], 0).astype(int)
        p = np.exp(scores[image]) / np.exp(scores[image]).sum(1, keepdims=True)
        losses = -np.log(p[np.arange(len(p)), labels])
        negatives = [i for i in np.argsort(-losses, kind="stable") if not found[i]]
        used = [*np.flatnonzero(found), *negatives[: 3 * found.sum()]]
        d_scores[image, used] = (p - np.eye(p.shape[1])[labels])[used]
        prior, truth = boxes[found], truths[match[found], 3:7]
        sides = prior[:, 2:] - prior[:, :2]
        shift = (truth[:, :2] + truth[:, 2:] - prior[:, :2] - prior[:, 2:]) / 2 / sides
        growth = np.log((truth[:, 2:] - truth[:, :2]) / sides)
        e = offsets[image, found] - np.c_[shift / 0.1, growth / 0.2]
        d_offsets[image, found] = e.clip(-1, 1)
        total += losses[used].sum() + np.where(abs(e) < 1, e * e / 2, abs(e) - 0.5).sum()
        count += found.sum()
    return total / count, d_offsets / count, d_scores / count


@pytest.mark.parametrize("spread", [1, 0])
@pytest.mark.parametrize(("count", "objects"), [(5, 12), (300, 40), (1000, 9)])
def test_the_loss_and_its_gradients_follow_the_paper(engine, count, objects, spread):
    # Many small boxes want the same priors. With no spread, all negatives tie.
    random = np.random.default_rng(0)
    low = random.uniform(0.3, 0.5, (objects, 2))
    rows = np.zeros((objects, 8), np.float32)
    rows[:, 0], rows[:, 1] = random.choice([0, 2], objects), random.integers(1, 4, objects)
    rows[:, 3:7] = np.c_[low, low + random.uniform(0.05, 0.3, (objects, 2))]
    offsets, scores = normal(3, count, 4), normal(3, count, 4, seed=1) * spread
    body = "multibox_loss_param { num_classes: 4 code_type: CENTER_SIZE }"
    bottoms = offsets, scores, priors(count), rows[None, None]
    net = one_layer("MultiBoxLoss", body, *bottoms, after="force_backward: true")
    got = [net.forward()["y0"].copy(), *(net.backward()[name] for name in ("x0", "x1"))]
    for one, wanted in zip(got, usual_loss(offsets, scores, bottoms[2][0, 0].reshape(-1, 4), rows)):
        assert_allclose(one, wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("row", "message"),
    [([0, 0], "background's class"), ([0, 2], "2 is out of range"), ([1, 1], "1 is out of range")],
)
def test_a_box_of_no_class_or_image_is_an_error(engine, row, message):
    bottoms = normal(1, 8), normal(1, 4), priors(2), [[[[*row, 0, 0.1, 0.1, 0.5, 0.5, 0]]]]
    with pytest.raises(caffe.Error, match=message):
        one_layer("MultiBoxLoss", "multibox_loss_param { num_classes: 2 }", *bottoms).forward()


def xml(*objects):
    sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    parts = (
        f"<object><name>{name}</name><bndbox>{sides.format(*box)}</bndbox></object>"
        for name, box in objects
    )
    return f"<annotation>{''.join(parts)}</annotation>"


def convert(*flags, status=0):
    words = "--anno_type=detection", "--label_map_file=map", *flags, "./", "list", "db"
    return run(*words, program="convert_annoset", status=status)


@pytest.fixture
def scenes():
    write_scenes(zoom=1)


def write_scenes(zoom):
    """Picture i has i white boxes side by side, of the two classes in turn."""
    Path("map").write_text(LABEL_MAP)
    Path("list").write_bytes(b"".join(b"%d.png %d.xml\r\n" % (i, i) for i in range(5)))
    for i in range(5):
        pixels = np.zeros((20 * zoom, 40 * zoom, 3), np.uint8)
        boxes = [zoom * np.array([10 * k, 2 * i, 10 * k + 8, 2 * i + 10]) for k in range(i)]
        for x1, y1, x2, y2 in boxes:
            pixels[y1:y2, x1:x2] = 255
        Image.fromarray(pixels).save(f"{i}.png")
        Path(f"{i}.xml").write_text(xml(*zip("7b7b", boxes)))


def source(batch, transform="", samplers=""):
    return f"""layer {{ name: "data" type: "AnnotatedData" top: "data" top: "label"
        data_param {{ source: "db" batch_size: {batch} }} transform_param {{ {transform} }}
        annotated_data_param {{ {samplers} }} }}"""


AUGMENTED = (
    """mirror: true scale: 0.004 resize_param { height: 16 width: 16 interp_mode: [1, 2, 4, 5] }
       expand_param { prob: 0.5 max_expand_ratio: 2 } distort_param { hue_prob: 1 hue_delta: 9 }""",
    "batch_sampler { sampler { min_scale: 0.5 } max_sample: 1 }",
)
HEADS = """
layer { name: "offsets" type: "InnerProduct" bottom: "data" top: "offsets"
        inner_product_param { num_output: 16 } }
layer { name: "scores" type: "InnerProduct" bottom: "data" top: "scores"
        inner_product_param { num_output: 12 } }
layer { type: "Pooling" bottom: "data" top: "cells" pooling_param { kernel_size: 8 stride: 8 } }
layer { type: "PriorBox" bottom: "cells" bottom: "data" top: "priors" prior_box_param { min_size: 8 } }
layer { type: "MultiBoxLoss" bottom: "offsets" bottom: "scores" bottom: "priors" bottom: "label"
        top: "loss" multibox_loss_param { num_classes: 3 } }"""


@pytest.mark.parametrize("reader", ["", 'layer { type: "Power" bottom: "label" top: "same" }'])
def test_programs_and_layers_see_only_the_true_rows_of_labels(engine, scenes, reader):
    convert()
    Path("net").write_text(source(1, "resize_param { height: 16 width: 16 }") + HEADS + reader)
    net = caffe.Net("net", caffe.TRAIN)
    assert net.blobs["label"].shape == (1, 1, 1, 8)
    for _ in range(3):
        net.forward()
    assert net.blobs["label"].shape == (1, 1, 2, 8)
    wanted = [[0, 1, 0, 0, 0.2, 0.2, 0.7, 0], [0, 2, 0, 0.25, 0.2, 0.45, 0.7, 0]]
    assert_allclose(net.blobs["same" if reader else "label"].data[0, 0], wanted)
    net.forward()
    net.backward()
    assert net.blobs["label"].data[0, 0, :, 1].tolist() == [1, 1, 2]


def test_boxes_follow_their_pixels():
    write_scenes(zoom=10)
    convert("--encode_type=png")
    Path("net").write_text(source(200, AUGMENTED[0].replace("16", "160"), AUGMENTED[1]))
    tops = caffe.Net("net", caffe.TRAIN).forward()
    drawn = np.zeros((200, 160, 160), bool)
    for image, _, _, *box, _ in tops["label"][0, 0]:
        x1, y1, x2, y2 = np.rint(np.multiply(box, 160)).astype(int)
        drawn[int(image), y1:y2, x1:x2] = True
    bright = tops["data"][:, 0] > 0.5
    # The crop is of whole pixels and the boxes' window is not, so edges may be a pixel apart.
    assert (drawn & bright).sum() > 0.95 * (drawn | bright).sum()


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_training_resumes_exactly(engine, scenes, form):
    convert("--encoded")
    Path("net").write_text(source(3, *AUGMENTED) + HEADS)
    Path("solver").write_text(
        f"""net: "net" base_lr: 0.05 momentum: 0.9 random_seed: 1 snapshot: 7 snapshot_prefix: "s"
            lr_policy: "plateau" plateau_winsize: [3, 3, 3, 3] gamma: 0.5 average_loss: 3
            snapshot_format: {form}"""
    )
    results = []
    for first in 0, 7:
        solver = caffe.get_solver("solver")
        if first:
            solver.restore(next(Path().glob("s_iter_7.solverstate*")))
        solver.step(20 - first)
        results.append((solver.lr, solver.net.params["scores"][0].data.copy()))
        del solver
    assert results[0][0] == results[1][0] < 0.02
    assert_array_equal(results[0][1], results[1][1])


def test_bad_boxes_are_named_before_training(scenes):
    Path("1.xml").write_text(xml(("b", (5, 5, 5, 9))))
    Path("2.xml").write_text(xml(("b", (30, 5, 50.5, 9))))
    Path("3.xml").write_text(xml(("c", (1, 1, 5, 5))))
    log = convert(status=1).stderr
    assert "1.xml: a box of class 'b' has no area" in log
    assert "2.xml: a box of class 'b' reaches outside" in log
    assert "3.xml has the class 'c'" in log
    assert not list(Path().glob("db*"))
    Path("3.xml").write_text("<annotation><object>")
    assert "3.xml is not an annotation" in convert(status=1).stderr
    Path("3.xml").unlink()
    convert()
    two_classes = HEADS.replace("12", "8").replace("classes: 3", "classes: 2")
    Path("net").write_text(source(1, "crop_size: 16") + two_classes)
    with pytest.raises(caffe.Error, match="2 is out of range"):
        caffe.Net("net", caffe.TRAIN)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        (["--min_dim=30"], (3, 30, 60)),
        (["--min_dim=30", "--max_dim=50", "-gray"], (1, 25, 50)),
        (["--resize_height=3", "--resize_width=4", "--noshuffle"], (3, 3, 4)),
    ],
)
def test_convert_annoset_resizes(scenes, flags, shape):
    convert(*flags)
    with lmdb.open("db", readonly=True) as database, database.begin() as records:
        record = caffe_pb2.AnnotatedDatum.FromString(records.get(b"00000003_3.png"))
    assert caffe.io.datum_to_array(record.datum).shape == shape
    assert [(x.group_label, len(x.annotation)) for x in record.annotation_group] == [(1, 2), (2, 1)]


@pytest.mark.parametrize(
    ("form", "file", "wanted"),
    [
        ("VOC", "out/r_7.txt", "0 0.75 10 5 30 15\n1 0.75 10 5 30 15\n2 0.75 10 5 30 15\n"),
        ("VOC", "out/r_b.txt", ""),
        ("ILSVRC", "out/r_.txt", "0 1 0.75 10 5 30 15\n1 1 0.75 10 5 30 15\n2 1 0.75 10 5 30 15\n"),
        ("COCO", "out/r_.json", [{"image_id": i, "category_id": 7, "bbox": [10, 5, 20, 10], "score": 0.75} for i in range(3)]),
    ],
)  # fmt: skip
def test_detections_are_saved_for_other_scorers(scenes, form, file, wanted):
    run("./", "list", "sizes", program="get_image_size")
    assert Path("sizes").read_text().splitlines()[4] == "4 20 40"
    body = f"""detection_output_param {{ num_classes: 3 confidence_threshold: 0.5 save_output_param {{
        output_directory: "out" output_name_prefix: "r_" output_format: "{form}"
        label_map_file: "map" name_size_file: "sizes" num_test_image: 3 }} }}"""
    prior = [[[0.25, 0.25, 0.75, 0.75], [1, 1, 1, 1]]]
    net = one_layer("DetectionOutput", body, np.zeros((2, 4)), [[0, 0.75, 0.25]] * 2, prior)
    net.forward()
    assert not Path("out").exists()
    net.forward()
    assert (json.loads if form == "COCO" else str)(Path(file).read_text()) == wanted


@pytest.mark.parametrize(
    ("version", "wanted"), [("Integral", 7 / 24), ("MaxIntegral", 1 / 3), ("11point", 1 / 3)]
)
def test_keep_best_takes_the_mean_average_precision(version, wanted):
    # Of two classes, one has a false detection and then its two true ones, and the other no box.
    boxes = [[0, 0, 0.1, 0.1], [0.2, 0.2, 0.4, 0.4], [0.6, 0.6, 0.9, 0.9]]
    found = np.float32([[[[0, 1, 0.9 - i / 10, *box] for i, box in enumerate(boxes)]]])
    truths = np.float32([[[[0, 1, 0, *box, 0] for box in boxes[1:]]]])
    one_layer("DetectionEvaluate", "detection_evaluate_param { num_classes: 3 }", found, truths)
    Path("solver").write_text(
        f"""net: "net.prototxt" test_iter: 1 test_interval: 1 max_iter: 0 keep_best: "y0"
            eval_type: "detection" ap_version: "{version}" snapshot_prefix: "s" """
    )
    solver = caffe.get_solver("solver")
    solver.test_nets[0].forward(x0=found, x1=truths)
    solver.solve()
    solver.snapshot()
    state = caffe_pb2.SolverState.FromString(Path("s_iter_0.solverstate").read_bytes())
    assert state.best_score == pytest.approx(wanted)
