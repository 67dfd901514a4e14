"""caffe classify, summary, export and zoo, and the files of models/."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import BUILD, HERE
from numpy.testing import assert_allclose
from one_layer import randomize
from PIL import Image

import caffe

MODELS = HERE.parents[1] / "models"
HEAD = """
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
        inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }"""
LOSSES = """
layer { name: "side" type: "ReLU" bottom: "data" top: "side" }
layer { type: "SoftmaxWithLoss" bottom: "side" bottom: "label" top: "aux" loss_weight: 0.3
        include { phase: TRAIN } }
layer { type: "Silence" bottom: "side" }
layer { type: "Accuracy" bottom: "fc" bottom: "label" top: "accuracy" }
layer { type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }"""
CLASSES = ["ant", "bee, wild", "=cat"]


def run(*words, program="caffe", status=0):
    environment = os.environ | {"DOPPIO_PYTHON": sys.executable, "GLOG_minloglevel": "1"}
    command = [BUILD / "tools" / program, *words]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == status, done.stderr
    return done


def classify(*words, model="net.prototxt", weights="net.caffemodel", status=0):
    return run("classify", f"--model={model}", f"--weights={weights}", *words, status=status)


def scores(*words, **files):
    rows = json.loads(classify("--format=json", *words, **files).stdout)
    by_class = [sorted(row["classes"], key=lambda one: one["class"]) for row in rows]
    return np.array([[one["score"] for one in row] for row in by_class])


def write_net(text):
    Path("net.prototxt").write_text(text)
    caffe.set_random_seed(1)
    net = caffe.Net("net.prototxt", caffe.TEST)
    net.save("net.caffemodel")
    return net


def input_layer(shape, transform=""):
    return f"""layer {{ name: "data" type: "Input" top: "data"
        input_param {{ shape {{ dim: {shape} }} }} {transform} }}"""


@pytest.fixture
def images():
    """Six of several sizes and formats, in a folder for each class, in the order of their paths."""
    random, paths = np.random.default_rng(0), []
    for i in range(6):
        paths.append(Path("images", CLASSES[i // 2], f"{i}.{'png' if i % 2 else 'jpg'}"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(20 + i, 40 - 3 * i, 3), dtype=np.uint8)).save(
            paths[-1]
        )
    return sorted(paths)


def data_layer(kind, source, transform):
    return f"""layer {{ name: "data" type: "{kind}" top: "data" top: "label" {source}
        transform_param {{ {transform} }} }}"""


DATABASE = 'data_param { source: "db" backend: LMDB batch_size: 6 }'
FOLDER = 'image_data_param { source: "images" batch_size: 6 %s }'


@pytest.mark.parametrize(
    ("kind", "source", "transform"),
    [
        ("Data", DATABASE, "mean_file: 'mean' crop_size: 8 scale: 0.01"),
        ("Data", DATABASE, "mean_value: [90, 120, 150] scale: 0.01"),
        ("Data", DATABASE, "crop_size: 12 pad: 2 std_value: [90, 100, 110]"),
        ("ImageData", FOLDER % "", "resize: 10 crop_size: 9 mean_value: 99 scale: 0.01"),
        ("ImageData", FOLDER % "", "crop_size: 9 scale: 0.01"),
        ("ImageData", FOLDER % "new_height: 7 new_width: 9 is_color: false", "scale: 0.01"),
    ],
)
def test_classify_gives_what_the_training_file_gives_in_test(images, kind, source, transform):
    run(
        "--resize_height=11",
        "--resize_width=13",
        "--noshuffle",
        "images/",
        "db",
        program="convert_imageset",
    )
    run("db", "mean", program="compute_image_mean")
    net = write_net(data_layer(kind, source, transform) + HEAD + LOSSES)
    logits = net.forward(blobs=["fc"])["fc"]
    text = Path("net.prototxt").read_text()
    Path("net.prototxt").write_text(
        text.replace("transform_param {", "transform_param { mirror: true")
    )
    assert_allclose(scores("--blob=fc", "images"), logits, rtol=1e-4, atol=1e-5)
    assert_allclose(
        scores(*images), np.exp(logits) / np.exp(logits).sum(1, keepdims=True), rtol=1e-4
    )
    assert classify("--top=1", images[0]).stdout.split(maxsplit=2)[2] == f"{sorted(CLASSES)[logits[0].argmax()]}\n"  # fmt: skip


def test_classify_needs_no_database():
    pixels = np.random.default_rng(0).integers(256, size=(10, 10, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    net = write_net(input_layer([1, 3, 8, 8]) + HEAD)
    wanted = net.forward(data=pixels[None, 1:9, 1:9, ::-1].transpose(0, 3, 1, 2) * 0.01)["fc"]
    Path("train").write_text(
        data_layer("Data", DATABASE, "crop_size: 8 scale: 0.01") + HEAD + LOSSES
    )
    assert_allclose(scores("--blob=fc", "a.png", model="train"), wanted, rtol=1e-4)
    Path("train").write_text(data_layer("Data", DATABASE, "") + HEAD + LOSSES)
    assert "--shape" in classify("a.png", model="train", status=1).stderr
    assert scores("--shape=3,8,8", "a.png", model="train").shape == (1, 3)
    Image.fromarray(pixels[1:9, 1:9]).save("b.png")
    assert_allclose(scores("--blob=fc", "b.png", model="train") * 0.01, wanted, rtol=1e-4)


def test_classify_takes_a_deploy_files_preprocessing_from_flags():
    pixels = np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("a.png")
    net = write_net(input_layer([10, 3, 4, 5]) + HEAD)
    assert "no transform_param" in classify("a.png").stderr
    net.blobs["data"].data = ((pixels - [1, 20, 90]) * 0.5).transpose(2, 0, 1)
    got = scores("--mean=1,20,90", "--scale=0.5", "--rgb", "a.png")
    assert_allclose(got, net.forward()["fc"][:1], rtol=1e-4)
    mean = np.broadcast_to(np.reshape([1.0, 20, 90], (3, 1, 1)), (1, 3, 4, 5))
    Path("mean").write_bytes(caffe.io.array_to_blobproto(mean).SerializeToString())
    assert_allclose(scores("--mean=mean", "--scale=0.5", "--rgb", "a.png"), got, rtol=1e-4)
    Path("rgb").write_text(input_layer([10, 3, 4, 5], "data_param { rgb: true }") + HEAD)
    assert_allclose(scores("--mean=mean", "--scale=0.5", "a.png", model="rgb"), got, rtol=1e-4)


POOL = """layer { type: "Pooling" bottom: "data" top: "means"
                  pooling_param { pool: AVE global_pooling: true } }"""


@pytest.mark.parametrize(
    "layer",
    [
        input_layer([1, 3, 4, 4], "transform_param { resize: 8 crop_size: 4 }"),
        data_layer("ImageData", FOLDER % "new_height: 8 new_width: 8", "crop_size: 4"),
    ],
)
@pytest.mark.parametrize(("shape", "mean"), [("3,16,16", 200), ("3,32,16", 50)])
def test_another_shape_keeps_the_crops_share_or_stretches(layer, shape, mean):
    Path("images/a").mkdir(parents=True)
    Image.fromarray(np.pad(np.full((16, 16), 200, np.uint8), 8)).save("images/a/0.png")
    write_net(layer + POOL)
    assert_allclose(scores(f"--shape={shape}", "images"), [[mean] * 3], atol=0.5)


def test_classify_takes_any_top_of_a_layer():
    Image.new("RGB", (4, 4), (1, 2, 3)).save("a.png")
    cut = (
        'layer { type: "Slice" bottom: "means" top: "b" top: "gr" slice_param { slice_point: 1 } }'
    )
    write_net(input_layer([1, 3, 4, 4]) + POOL + cut)
    assert_allclose(scores("--blob=gr", "a.png"), [[2, 1]])


def test_classify_accounts_for_every_file_whatever_its_name():
    write_net(input_layer([1, 3, 4, 4]) + HEAD)
    Path("odd").mkdir()
    for name in (
        "-a.png",
        os.fsdecode(b"odd/caf\xe9 \xf0\x9f.png"),
        'odd/日本"😀\n.png',
        "odd/b.gif",
    ):
        Image.new("RGB", (4, 4)).save(name)
    done = classify("--format=json", "odd", "--", "-a.png")
    names = [row["image"] for row in json.loads(done.stdout)]
    assert names == [r"odd/caf\xE9 \xF0\x9F.png", 'odd/日本"😀\n.png', "-a.png"]
    assert "b.gif" in done.stderr


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_a_database_among_class_folders_is_no_class(images, backend):
    for name in ("images/a_db", "images/b_db"):
        run(f"--backend={backend}", "images", name, program="convert_imageset")
        assert Path(name, "labels.txt").read_text().splitlines() == sorted(CLASSES)
    assert "not a list" in run("list", "images", "db", program="convert_imageset", status=1).stderr


def test_classify_writes_csv_and_goes_on_after_a_bad_image(images):
    write_net(input_layer([1, 3, 4, 4], "transform_param { scale: 0.01 }") + HEAD)
    Path("labels.txt").write_bytes(b'\xef\xbb\xbfa "b"\r\n c, d \r\n=1+1\r\n\r\n')
    Path("images/ant/0.jpg").write_text("not an image")
    done = classify("--format=csv", "images", "gone.png", status=1)
    assert all(part in done.stderr for part in ("0.jpg", "gone.png", "2 of 7 images"))
    rows = list(csv.DictReader(done.stdout.splitlines()))
    assert [row["image"] for row in rows[::3]] == [str(p) for p in images if p.name != "0.jpg"]
    assert {row["name"] for row in rows} == {'a "b"', "c, d", "'=1+1"}
    assert [row["rank"] for row in rows[:3]] == ["1", "2", "3"]
    assert float(rows[0]["score"]) > float(rows[1]["score"])


def write_detector():
    """One prior of half the image, with scores that are the two halves of the pixel's colour."""
    write_net(
        input_layer([1, 3, 1, 1], "transform_param { scale: 0.00392157 }")
        + """
        layer { name: "offsets" type: "InnerProduct" bottom: "data" top: "offsets"
                inner_product_param { num_output: 4 } }
        layer { type: "PriorBox" bottom: "data" bottom: "data" top: "priors"
                prior_box_param { min_size: 2 img_size: 4 } }
        layer { type: "DetectionOutput" bottom: "offsets" bottom: "data" bottom: "priors"
                top: "boxes" detection_output_param { num_classes: 3 } }"""
    )


def test_classify_finds_and_draws_boxes():
    write_detector()
    Image.new("RGB", (200, 100), (204, 51, 0)).save("red.png")
    Image.new("RGB", (20, 10)).save("black.png")
    names = 'item { name: "none" label: 0 } item { label: 2 display_name: "red" } item { label: 1 }'
    Path("map.prototxt").write_text(names)
    done = classify("--format=json", "--labels=map.prototxt", "--draw=.", "black.png", "red.png")
    box = {"class": 2, "name": "red", "score": pytest.approx(0.8), "box": [50, 25, 150, 75]}
    assert json.loads(done.stdout) == [
        {"image": "black.png", "boxes": []},
        {"image": "red.png", "boxes": [box]},
    ]
    before, after = Image.open("red.png"), Image.open("red-2.png")
    assert before.getpixel((100, 75)) == after.getpixel((100, 60)) != after.getpixel((100, 75))
    before.save("mixed.Png")
    classify("--draw=out", "mixed.Png")
    assert Image.open("out/mixed.png").format == "PNG"


def test_classify_takes_numbered_frames_in_their_order():
    write_detector()
    for name in ("f10.png", "f9.png", "f1000.png", "fx.png"):
        Image.new("RGB", (8, 8)).save(name)
    rows = json.loads(classify("--format=json", "f%d.png").stdout)
    assert [row["image"] for row in rows] == ["f9.png", "f10.png", "f1000.png"]
    assert 'no file has a name like "g%03d.png"' in classify("g%03d.png", status=1).stderr


def test_classify_takes_a_video(monkeypatch):
    if "OPENCV_4" not in os.environ or not (BUILD / "lib/libdoppio_video.so").exists():
        pytest.skip("this needs OpenCV's videoio, and OPENCV_4 to name a folder with cv2")
    script = """if True:
        import cv2, numpy as np
        video = cv2.VideoWriter("clip.avi", cv2.VideoWriter_fourcc(*"FFV1"), 10, (200, 100))
        for frame in range(20):
            video.write(np.full((100, 200, 3), (0, 0, 153 + 5 * frame), np.uint8))
        video.release()"""
    monkeypatch.setenv("PYTHONPATH", os.environ["OPENCV_4"])
    subprocess.run([sys.executable, "-c", script], check=True)
    os.rename("clip.avi", "a:b.AVI")
    Path("bad.mp4").write_text("no video")
    write_detector()
    done = classify("--format=json", "--draw=out", "bad.mp4", "a:b.AVI", status=1)
    assert '"bad.mp4": it is damaged' in done.stderr
    rows = json.loads(done.stdout)
    assert [row["image"] for row in rows] == [f"a:b.AVI#{frame}" for frame in range(20)]
    reds = [(153 + 5 * frame) / 255 for frame in range(20)]
    assert [row["boxes"][0]["score"] for row in rows] == pytest.approx(reds, abs=1e-4)
    assert Image.open("out/a:b-000019.jpg").getpixel((5, 95)) == pytest.approx((248, 0, 0), abs=2)


@pytest.mark.parametrize("offsets", [8, 12])
def test_classify_runs_faster_r_cnn(offsets):
    # Every score is the same, so the one region is the first anchor: 0 to 16 once it is clipped.
    net = write_net(
        f"""
        input: "data" input_shape {{ dim: [1, 3, 224, 224] }}
        input: "im_info" input_shape {{ dim: [1, 3] }}
        layer {{ name: "rpn" type: "Convolution" bottom: "data" top: "rpn"
                convolution_param {{ num_output: 6 kernel_size: 16 stride: 16 }} }}
        layer {{ type: "Slice" bottom: "rpn" top: "a" top: "b" slice_param {{ slice_point: 2 }} }}
        layer {{ type: "Proposal" bottom: "a" bottom: "b" bottom: "im_info" top: "rois"
                proposal_param {{ ratio: 1 scale: 1 min_size: 1 post_nms_topn: 1 }} }}
        layer {{ type: "ROIPooling" bottom: "data" bottom: "rois" top: "colour"
                roi_pooling_param {{ pooled_h: 1 pooled_w: 1 }} }}
        layer {{ type: "Flatten" bottom: "colour" top: "cls_prob" }}
        layer {{ name: "refine" type: "InnerProduct" bottom: "colour" top: "bbox_pred"
                inner_product_param {{ num_output: {offsets} }} }}"""
    )
    net.params["refine"][1].data[-4:] = [2, 4, np.log(2), 0]
    net.save("net.caffemodel")
    Image.new("RGB", (400, 300), (124, 0, 0)).save("a.png")
    (box,) = json.loads(classify("--format=json", "a.png").stdout)[0]["boxes"]
    assert (box["class"], box["score"]) == (2, pytest.approx(124 - 122.7717, abs=1e-4))
    assert_allclose(box["box"], np.array([1.5, 4, 3.5, 5]) * 17 / 2, atol=0.051)

    # In R, G, B the last class is blue, whose mean is another.
    Image.new("RGB", (400, 300), (0, 0, 104)).save("a.png")
    rest = Path("net.prototxt").read_text().split("\n", 3)[3]
    inputs = """layer { type: "Input" top: "data" top: "im_info" data_param { rgb: true }
                        input_param { shape { dim: [1, 3, 224, 224] } shape { dim: [1, 3] } } }"""
    Path("rgb").write_text(inputs + rest)
    for done in (
        classify("--format=json", "--rgb", "a.png"),
        classify("--format=json", "a.png", model="rgb"),
    ):
        (box,) = json.loads(done.stdout)[0]["boxes"]
        assert (box["class"], box["score"]) == (2, pytest.approx(104 - 102.9801, abs=1e-4))


def test_a_file_for_training_alone_is_deployed_with_its_stored_statistics():
    source = DATABASE + " include { phase: TRAIN }"
    norm = """layer { name: "norm" type: "BatchNorm" bottom: "data" top: "data"
                      batch_norm_param { use_global_stats: false eps: 0 } }"""
    Path("train").write_text(data_layer("Data", source, "crop_size: 2") + norm + HEAD + LOSSES)
    assert "6 x 3 x 2 x 2" in run("summary", "--model=train").stdout
    net = caffe.deploy("train")
    assert (net.inputs, net.outputs) == (["data"], ["prob"])
    for blob, value in zip(net.params["norm"], (1, 4, 1)):
        blob.data = value
    assert_allclose(net.forward(data=np.full((6, 3, 2, 2), 7), blobs=["data"])["data"], 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name the images"),
        (["empty"], "has no images"),
        (["--format=xml", "images"], "text, csv or json"),
        (["--top=0", "images"], "at least 1"),
        (["--blob=nope", "images"], 'no blob "nope"'),
        (["--blob=data", "images"], "not one score for each class"),
        (["--labels=two", "images"], "names 2 classes, but the net has 3"),
        (["--draw=out", "images"], "for a detector"),
        (["--draw=two", "images"], "name a folder"),
        (["--threshold=50", "images"], "from 0 to 1"),
        (["--weights=net.onnx", "images"], "is an ONNX model"),
        (["--shape=1,3,4,4", "images"], "without the batch"),
        (["--mean=gone", "images"], "does not exist"),
        (["--mean=1,2", "images"], "mean_value is given 2 times"),
        (["--shape=2,4,6", "images"], "1 or 3 channels"),
    ],
)
def test_classify_explains_mistakes(images, words, message):
    write_net(input_layer([1, 3, 4, 4]) + HEAD)
    Path("empty").mkdir()
    Path("net.onnx").write_bytes(b"\x08\x08\x12\x06doppio")
    Path("two").write_text("a\nb\n")
    assert message in classify(*words, status=1).stderr


# The parameters, BatchNorm's statistics included, and multiply-adds that are known for these nets.
SIZES = {
    "lenet": ("431,080", "2,293,000"),
    "cifar10_quick": ("145,578", "12,354,176"),
    "alexnet": ("60,965,224", "724,406,816"),
    "googlenet": ("6,998,552", "1,582,671,872"),
    "vgg16": ("138,357,544", "15,470,264,320"),
    "resnet18": (f"{11_689_512 + 9_620:,}", "1,814,073,344"),
    "resnet50": (f"{25_557_032 + 53_173:,}", "4,089,184,256"),
    "mobilenet": (f"{4_253_864 + 27:,}", "568,740,352"),
    "squeezenet": ("1,235,496", "387,747,520"),
}


@pytest.mark.parametrize("name", SIZES)
def test_summary_of_each_model(name):
    parameters, products = SIZES[name]
    text = run("summary", f"--model={MODELS / name}/deploy.prototxt").stdout
    assert text.splitlines()[-3].split()[:2] == ["Total", parameters]
    assert f" {products} are the multiply-adds" in text
    shape = ["--shape=1,28,28"] * (name == "lenet")
    for phase in ("TRAIN", "TEST"):
        model = f"--model={MODELS / name}/train_test.prototxt"
        assert f" {parameters} " in run("summary", model, f"--phase={phase}", *shape).stdout


def test_the_models_are_those_that_the_script_writes():
    subprocess.run([sys.executable, MODELS / "generate.py", "."], check=True)
    files = list(Path().glob("*/*"))
    assert len(files) == 3 * (len(SIZES) - 1)
    assert [file for file in files if file.read_text() != (MODELS / file).read_text()] == []


def test_summary_shows_the_plan_and_draws():
    relu = 'layer { name: "<a & b>" type: "ReLU" bottom: "fc" top: "y" }'
    write_net(input_layer([2, 3, 4, 4]) + HEAD + relu)
    text = run("summary", "--model=net.prototxt", "--plan", "--engine=blas", "--draw=n.svg").stdout
    assert text.splitlines()[2].split() == [
        "fc",
        "InnerProduct",
        "2",
        "x",
        "3",
        "147",
        "288",
        "24",
        "B",
    ]
    assert [line.split()[1] for line in text.splitlines() if "fc + <a & b>" in line] == ["blas"]
    words = [node.text for node in ElementTree.parse("n.svg").findall("{*}text")]
    assert words[-6:] == ["fc", "InnerProduct", "2 x 3", "<a & b>", "ReLU", "2 x 3"]
    assert (
        "cannot write" in run("summary", "--model=net.prototxt", "--draw=a/n.svg", status=1).stderr
    )


def test_a_name_that_is_not_utf_8_is_drawn_but_not_exported():
    Path("net").write_bytes(b'name: "caf\xe9"' + (input_layer([1, 3, 4, 4]) + POOL).encode())
    run("summary", "--model=net", "--draw=n.svg")
    assert ElementTree.parse("n.svg").findtext("{*}title") == r"caf\xE9"
    assert r"caf\xe9' is not UTF-8" in run("export", "--model=net", "--output=n", status=1).stderr


def test_export_of_a_training_file():
    onnxruntime = pytest.importorskip("onnxruntime")
    net = write_net(input_layer([5, 3, 8, 8]) + HEAD)
    randomize(net)
    net.save("net.caffemodel")
    Path("train").write_text(
        data_layer("Data", DATABASE, "crop_size: 8 scale: 0.5") + HEAD + LOSSES
    )
    flags = ["export", "--model=train", "-weights", "net.caffemodel"]
    assert "prob: [batch, 3]" in run(*flags, "--output=net.onnx").stdout
    session = onnxruntime.InferenceSession("net.onnx")
    assert "scale: 0.5" in session.get_modelmeta().custom_metadata_map["transform_param"]
    x = np.random.default_rng(0).uniform(-0.1, 0.1, (5, 3, 8, 8)).astype(np.float32)
    odds = np.exp(net.forward(data=x)["fc"])
    assert_allclose(
        session.run(["prob"], {"data": x})[0], odds / odds.sum(1, keepdims=True), rtol=1e-4
    )
    for other in ("net.caffemodel", "net.prototxt"):
        assert "would replace" in run(*flags, f"--output={other}", status=1).stderr
    assert "is not sizes" in run(*flags, "--output=net.onnx", "--shape=3x8x8", status=1).stderr
    assert "needs --weights" in run(*flags[:2], "--output=n.onnx", status=1).stderr


# Of timm 1.0.32 with its own preprocessing, for the top 235 rows of the suite's astronaut.
TIMM_LOGITS = {
    "resnet18": {678: -2.9709, 541: -3.0124, 859: -3.4271, 0: -8.449, 500: -12.9441, 999: -9.6568},
    "resnet50": {812: 0.8987, 560: -2.2809, 573: -2.9716, 0: -8.6407, 500: -10.0009, 999: -8.8202},
}


@pytest.mark.skipif("ZOO_SUITE" not in os.environ, reason="needs ZOO_SUITE, and the hub")
@pytest.mark.parametrize("name", TIMM_LOGITS)
def test_pretrained_weights_give_timms_logits(name):
    with tarfile.open(Path(os.environ["ZOO_SUITE"], "models.tar.xz")) as archive:
        Path("a.ppm").write_bytes(archive.extractfile("astronaut.ppm").read())
    # timm's crop starts at row 6 of 235, and ours at row 5. These are the same pixels.
    Image.open("a.ppm").crop((0, 1, 256, 236)).save("a.png")
    assert name in run("zoo", "list").stdout
    run("zoo", "get", name)
    files = {"model": f"{name}/deploy.prototxt", "weights": f"{name}/weights.caffemodel"}
    logits = scores("--blob=fc", "--top=1000", "a.png", **files)[0]
    assert_allclose(logits[list(TIMM_LOGITS[name])], list(TIMM_LOGITS[name].values()), atol=1e-3)
    best = {"resnet18": "neck brace", "resnet50": "space shuttle"}[name]
    assert classify("--top=1", "a.png", **files).stdout.endswith(f"  {best}\n")

    # timm resizes with Pillow's bicubic filter.
    Image.open("a.png").resize((470, 470), Image.LANCZOS).save("large.png")
    Image.open("large.png").resize((235, 235), Image.BICUBIC).save("small.png")
    large, small = scores("--blob=fc", "--top=1000", "large.png", "small.png", **files)
    assert_allclose(large, small, atol=0.02)


def test_zoo_takes_a_folder():
    save_file = pytest.importorskip("safetensors.numpy").save_file
    writer = caffe.zoo.models.Writer()
    writer.input([1, 3, 32, 32], {})
    caffe.zoo.models.resnet(writer, 18, classes=2)
    tensors = {}
    for name, blobs in write_net(writer.text).params.items():
        keys = ["running_mean", "running_var"] if len(blobs) == 3 else ["weight", "bias"]
        for key, blob in zip(keys, blobs):
            tensors[f"{name.removesuffix('.scale')}.{key}"] = np.full(blob.shape, 0.5, np.float16)
    Path("mine").mkdir()
    assert "has no config.json" in run("zoo", "get", "mine", status=1).stderr
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.5, "mean": [0, 0.5, 1], "std": [1, 2, 4]}
    config = {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": settings}
    Path("mine/config.json").write_text(json.dumps(config | {"label_names": ["no", "yes"]}))
    save_file(tensors, "mine/model.safetensors")
    run("zoo", "get", "mine", "--output=out")
    assert Path("out/labels.txt").read_text() == "no\nyes\n"
    assert "resize: 64 crop_size: 32 mean_value: 255" in Path("out/deploy.prototxt").read_text()
    net = caffe.Net("out/deploy.prototxt", caffe.TEST, weights="out/weights.caffemodel")
    assert_allclose(
        net.params["conv1"][0].data[0, :, 0, 0] * 0.017 * 255, [1 / 8, 1 / 4, 1 / 2], 1e-6
    )

    shutil.copy("net.caffemodel", "out/weights.caffemodel")
    assert "is in the way" in run("zoo", "get", "mine", "--output=out", status=1).stderr
    assert "name a folder" in run("zoo", "get", "mine", "--output=net.prototxt", status=1).stderr
    del tensors["fc.bias"]
    save_file(tensors, "mine/model.safetensors")
    assert "has no fc.bias" in run("zoo", "get", "mine", status=1).stderr
    assert not Path("resnet18").exists()
    assert "choose resnet18 or resnet50" in run("zoo", "get", "resnet", status=1).stderr
