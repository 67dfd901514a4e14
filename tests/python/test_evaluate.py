"""caffe evaluate, and caffe init on pictures with boxes or masks."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from test_commands import POOL, input_layer, run, write_net
from test_predictor import SOFTMAX
from test_ssd import xml

import caffe
from caffe import datasets, models, scoring

NAMES = ["red one", "grün"]


def evaluate(*words, model="net.prototxt", weights="net.caffemodel", form="json", status=0):
    done = run(
        "evaluate",
        f"--model={model}",
        f"--weights={weights}",
        f"--format={form}",
        *words,
        status=status,
    )
    return done.stderr if status else json.loads(done.stdout) if form == "json" else done.stdout


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content)
    else:
        Image.fromarray(np.uint8(content)).save(path)


def test_a_classifier_is_scored_by_the_names_of_its_classes():
    write_net(input_layer([1, 3, 2, 2], "transform_param { scale: 0.01 }") + POOL)
    save("labels.txt", "blue\n=green\nred\n")
    colors = {"red/0": (9, 0, 0), "red/1": (0, 50, 0), "red/2": (0, 90, 0), "=green/0": (0, 9, 0)}
    for name, color in colors.items():
        save(f"data/{name}.png", [[color]])
    save("data/red/bad.png", "no picture")
    assert evaluate("data", "--plot=matrix.svg") == {
        "images": 4,
        "accuracy": 0.5,
        "classes": [
            {"class": "=green", "images": 1, "recall": 1, "precision": 1 / 3},
            {"class": "red", "images": 3, "recall": 1 / 3, "precision": 1},
        ],
        "confusion": [[1, 0], [2, 1]],
        "worst": [
            {"image": "data/red/2.png", "why": "red taken for =green (0.90)"},
            {"image": "data/red/1.png", "why": "red taken for =green (0.50)"},
        ],
    }
    assert "=green" in Path("matrix.svg").read_text()
    rows = list(csv.reader(evaluate("data", form="csv").splitlines()))
    assert [row[:2] for row in rows] == [["class", "images"], ["'=green", "1"], ["red", "3"]]
    assert "accuracy  0.5000" in evaluate("data", form="table")
    shutil.copytree("data/red", "data/pink")
    assert "the class 'pink'" in evaluate("data", status=1)


def test_the_order_of_unnamed_classes_is_not_guessed():
    write_net(input_layer([1, 3, 2, 2], "transform_param { scale: 0.01 }") + POOL)
    for folder in ["red", "green", "blue"], ["2", "1", "0"]:
        for name, color in zip(folder, 99 * np.eye(3)):
            save(f"{folder[0]}s/{name}/a.png", [[color]])
    assert "in the model's order" in evaluate("reds", status=1)
    assert evaluate("2s")["accuracy"] == 1


def test_a_segmenter_is_scored_on_the_pixels_that_count():
    write_net(input_layer([1, 3, 1, 6], "transform_param {}") + SOFTMAX)
    save("data/images/a.png", np.eye(3)[::-1][[[0, 0, 1, 1, 1, 0]]] * 99)
    save("data/masks/a_mask.png", [[0, 1, 1, 1, 255, 0]])
    result = evaluate("data")
    assert result["confusion"] == [[2, 0], [1, 2]]
    assert (result["mIoU"], result["pixel accuracy"]) == (2 / 3, 0.8)
    save("data/masks/a_mask.png", [[0, 255, 255, 255, 255, 0]])  # Now 255 is the object.
    assert evaluate("data")["confusion"] == [[2, 0], [1, 3]]


def test_average_precision_is_that_of_pycocotools():
    random, ours, truths, results = np.random.default_rng(0), scoring.BoxScores(3), [], []
    for image, label in np.ndindex(30, 3):
        boxes = random.uniform(5, 30, (random.integers(5), 4))
        crowds = random.random(len(boxes)) < 0.2
        found = np.r_[boxes, boxes, random.uniform(5, 30, (2, 4))]
        found += random.uniform(-2, 2, found.shape)
        scores = -np.sort(-random.random(len(found)))
        found_corners, corners = (np.c_[x[:, :2], x[:, :2] + x[:, 2:]] for x in (found, boxes))
        ours.add(label, np.c_[scores, found_corners], corners, crowds, crowds)
        common = {"image_id": image, "category_id": label}
        results += [common | {"bbox": [*box], "score": x} for box, x in zip(found, scores)]
        for box, crowd in zip(boxes, crowds):
            truths.append(
                common | {"bbox": box, "iscrowd": crowd, "area": 1, "id": len(truths) + 1}
            )
    coco = COCO()
    images, categories = ([{"id": i} for i in range(count)] for count in (30, 3))
    coco.dataset = {"info": {}, "images": images, "categories": categories, "annotations": truths}
    coco.createIndex()
    scorer = COCOeval(coco, coco.loadRes(results), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    for label in range(3):
        assert_allclose(ours.precisions(label), scorer.eval["precision"][:, :, label, 0, -1])


def scenes(layout, count=4):
    """Each has a red or a green square. Returns the class and the box of each, in shares."""
    random, objects, entries = np.random.default_rng(0), [], {"train": [], "val": []}
    for i in range(count):
        (x, y), label, part = (
            random.integers(20, size=2).tolist(),
            i % 2,
            "val" if i % 8 < 2 else "train",
        )
        pixels, mask = np.zeros((32, 40, 3)), np.zeros((32, 40))
        pixels[y : y + 12, x : x + 12, label], mask[y : y + 12, x : x + 12] = 200, label + 1
        objects.append((NAMES[label], np.array([x, y, x + 12, y + 12]) / [40, 32, 40, 32]))
        folder = {"voc": f"{part}/JPEGImages", "coco": f"{part}2017"}.get(layout, f"images/{part}")
        save(f"data/{folder}/{i}.PNG", pixels)
        if layout == "voc":
            save(f"data/{part}/Annotations/{i}.xml", xml((NAMES[label], (x, y, x + 12, y + 12))))
        elif layout == "yolo":
            save(
                f"data/labels/{part}/{i}.txt", f"{label} {(x + 6) / 40} {(y + 6) / 32} .3 .375\r\n"
            )
            save("data/data.yaml", "nc: 2\nnames:\n  0: red one # The first.\n  1: 'grün'\n")
        elif layout == "masks":
            save(f"data/masks/{part}/{i}.png", mask)
        entries[part].append(
            {"id": i, "image_id": i, "category_id": 9 + label, "bbox": [x, y, 12, 12]}
        )
    for part, own in entries.items() if layout == "coco" else ():
        content = {
            "images": [
                {"id": x["id"], "file_name": f"{x['id']}.PNG", "height": 32, "width": 40}
                for x in own
            ],
            "categories": [{"id": 9 + i, "name": name} for i, name in enumerate(NAMES)],
            "annotations": own,
        }
        save(f"data/annotations/instances_{part}2017.json", json.dumps(content))
    return objects


@pytest.mark.parametrize("layout", ["voc", "coco", "yolo"])
def test_every_layout_gives_the_same_boxes(layout):
    objects = scenes(layout)
    data = datasets.read(Path("data"))
    assert (data.task, data.names[0], sorted(data.names[1:])) == (
        "detect",
        "background",
        sorted(NAMES),
    )
    assert [[x.image.stem for x in data.part(part)] for part in ("val", "train")] == [
        ["0", "1"],
        ["2", "3"],
    ]
    for sample in data.samples:
        (box,), (name, sides) = sample.boxes, objects[int(sample.image.stem)]
        assert box.name == name
        assert_allclose(box.sides, sides, atol=1e-9)


def test_bad_labels_are_named(capsys):
    scenes("yolo")
    save("data/labels/train/2.txt", "0 0.9 0.5 0.4 0.4\n1 0.5 0.5 0 0.1")
    assert len(datasets.read(Path("data")).part("train")[0].boxes) == 1
    log = capsys.readouterr().err
    assert "2.txt (2.PNG): a box of class 'red one' reaches outside" in log
    assert "2.txt (2.PNG): a box of class 'grün' has no area" in log
    for text, message in ("2 .5 .5 .1 .1", "has the class '2'"), ("0 .5 .5", "is not YOLO's"):
        save("data/labels/train/2.txt", text)
        assert f"2.txt {message}" in run("init", "--data=data", status=1).stderr


def test_class_folders_are_not_taken_for_masks():
    for name in "mask", "no_mask":
        save(f"data/{name}/1.png", [[0]])
        save(f"data/{name}/1.txt", "A caption.")
    assert datasets.read(Path("data")) is None


@pytest.mark.parametrize(("layout", "score"), [("yolo", "mAP50"), ("masks", "mIoU")])
def test_the_commands_train_score_and_export_a_model(layout, score):
    scenes(layout, 32)
    net = models.Writer()
    net.input([1, 3, 32, 32], {"mean_value": 50, "scale": 0.02, "crop_size": 32})
    for level in range(2):
        net.conv(f"conv{level}", 8, 3, 2 + 2 * (level == 0))
        net.relu()
    net.average("pool")
    net.linear("fc", 5)
    net.layer("Softmax", "prob")
    if layout == "masks":  # As caffe import writes them.
        net.text = net.text.replace('"data"', '"input"').replace(
            "input_param", "data_param { rgb: true } input_param"
        )
    save("small/deploy.prototxt", net.text)
    caffe.set_random_seed(1)
    caffe.Net("small/deploy.prototxt", caffe.TEST).save("small/weights.caffemodel")
    run("init", "--data=data", "--from=small", "--size=32", "--epochs=40", "--batch_size=8")
    run("train", "--solver=finetune/solver.prototxt")
    model, weights = "finetune/deploy.prototxt", "finetune/model_best.caffemodel"
    result = evaluate("data", "--plot=plot.png", model=model, weights=weights)
    assert result["images"] == 8
    assert result[score] > 0.7
    training_file = evaluate("data", model="finetune/train_val.prototxt", weights=weights)
    assert training_file[score] == pytest.approx(result[score])

    run("export", f"--model={model}", f"--weights={weights}", "--output=net.onnx")
    output = "detections" if layout == "yolo" else "prob"
    arrays = (
        caffe.Predictor(model, weights, arrays=["data"]).predict("data/images/val/0.PNG").arrays
    )
    wanted = caffe.Net(model, caffe.TEST, weights=weights).forward(data=arrays["data"][None])[
        output
    ]
    (got,) = onnxruntime.InferenceSession("net.onnx").run([output], {"data": arrays["data"][None]})
    assert_allclose(got, wanted, atol=1e-4)
