"""caffe init, train --metrics and caffe plot, run as a user runs them."""

import csv
import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import BUILD
from PIL import Image

import caffe
from caffe.commands import plot

PRETRAINED = """name: "tiny"
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 8, 8] } }
        transform_param { resize: 9 crop_size: 8 mean_value: 128 scale: 0.1 } }
layer { name: "pool" type: "Pooling" bottom: "data" top: "pool"
        pooling_param { pool: AVE global_pooling: true } }
layer { name: "scale" type: "Scale" bottom: "pool" top: "pool" }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
        inner_product_param { num_output: 7 } }
layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }"""

COLORS = {" blue, 1": (0, 0, 200), "grün": (0, 200, 0), 'red "2"': (200, 0, 0)}


def run(*words, status=0):
    done = subprocess.run(
        [BUILD / "tools/caffe", *words], capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def write_classes(folder, count, names=COLORS):
    for name in names:
        Path(folder, name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (10 + number, 12), COLORS[name]).save(
                f"{folder}/{name}/{number} 7.JPG"
            )


@pytest.fixture(autouse=True)
def pretrained(scratch, monkeypatch):
    monkeypatch.setenv("GLOG_minloglevel", "0")
    Path("tiny").mkdir()
    Path("tiny/deploy.prototxt").write_text(PRETRAINED)
    caffe.Net("tiny/deploy.prototxt", caffe.TEST).save("tiny/weights.caffemodel")


def test_init_writes_a_run_that_learns_the_classes():
    write_classes("my 'data'", 10)
    Path("my 'data'/grün/bad.jpg").write_bytes(b"\xff\xd8\xff")
    said = run("init", "--data=my 'data'", "--from=tiny", "--epochs=40", "--validation=0.2")
    assert "bad.jpg" in said and "3 classes, 24 images to train on and 6" in said
    assert Path("finetune/labels.txt").read_text("utf-8").splitlines() == list(COLORS)
    run("train", "--solver=finetune/solver.prototxt")
    net = caffe.Net("finetune/deploy.prototxt", "finetune/model_best.caffemodel", caffe.TEST)
    for label, color in enumerate(COLORS.values()):
        net.blobs["data"].data[0] = (np.array(color[::-1])[:, None, None] - 128) * 0.1
        assert net.forward()["prob"].argmax() == label
    assert "in the way" in run("init", "--data=my 'data'", "--from=tiny", status=1)


def test_names_with_control_characters_stay_text():
    write_classes("data", 2)
    os.rename("data/grün", "data/a\033[2J")
    os.rename("data/ blue, 1", "data/b\tc")
    run("init", "--data=data", "--from=tiny", "--validation=0.5")
    assert Path("finetune/labels.txt").read_text() == 'a\\x1B[2J\nb\\x09c\nred "2"\n'
    Path("log").write_text("Iteration 1, Testing net\nTest net output #0: a\033\013b = 1\n")
    run("plot", "log", "--output=curves.svg")
    assert r"a\x1B\x0Bb" in "".join(ElementTree.parse("curves.svg").getroot().itertext())


def test_init_numbers_a_validation_folder_as_the_training_one():
    write_classes("data/Train", 2)
    write_classes("data/valid", 1, ['red "2"'])
    run("init", "--data=data", "--from=tiny")
    assert Path("finetune/val.txt").read_text() == './valid/red "2"/0 7.JPG 2\n'
    shutil.rmtree('data/Train/red "2"')
    assert "lacks" in run("init", "--data=data", "--from=tiny", "--output=other", status=1)
    assert sorted(os.listdir()) == ["data", "finetune", "tiny"]


def test_init_explains_mistakes():
    write_classes("data", 4)
    assert "at least 1" in run("init", "--data=data", "--epochs=0.5", status=1)
    os.remove("tiny/weights.caffemodel")
    assert "tiny has no weights.caffemodel" in run("init", "--data=data", "--from=tiny", status=1)


def write_solver(iterations):
    """The loss is w, which falls by 1 a step."""
    Path("solver").write_text(
        """net_param { layer { name: 'w' type: 'Parameter' top: 'w'
                               parameter_param { shape { dim: 1 } } }
                       layer { type: 'Power' bottom: 'w' top: 'loss' loss_weight: 1 }
                       layer { type: 'Power' bottom: 'w' top: '=$a,"b$' } }
           base_lr: 1 lr_policy: 'fixed' test_iter: 1 snapshot_prefix: 'run' """
        f"display: {iterations // 4} test_interval: {iterations // 2} snapshot: {iterations // 2} "
        f"max_iter: {iterations}"
    )


def test_metrics_hold_the_curves_of_the_log_through_a_resume():
    write_solver(8)
    Path("log").write_text(run("train", "--solver=solver", "--metrics=m.csv"))
    curves = plot.read(Path("m.csv"))
    assert curves["loss"] == {
        "train": {0: 0, 2: -2, 4: -4, 6: -6, 8: -8},
        "test": {0: 0, 4: -4, 8: -8},
    }
    assert curves == plot.read(Path("log"))

    def rows():
        with open("m.csv", newline="") as file:
            return [row[:1] + row[2:] for row in csv.reader(file)]

    straight = rows()
    assert ["4", "test", "'=$a,\"b$", "-4"] in straight
    run("train", "--solver=solver", "--metrics=m.csv", "--snapshot=run_iter_4.solverstate")
    assert rows() == straight
    assert "something else" in run("train", "--solver=solver", "--metrics=solver", status=1)
    assert "cannot write" in run("train", "--solver=solver", "--metrics=no/m.csv", status=1)

    run("plot", "m.csv", "log", "--output=curves.svg")
    texts = {text.strip() for text in ElementTree.parse("curves.svg").getroot().itertext()}
    assert {'=$a,"b$', "loss", "m.csv: test", "log: train"} <= texts
    assert "plot: gone: No such file" in run("plot", "gone", status=1)
    assert "has no values" in run("plot", "solver", status=1)


@pytest.mark.parametrize(
    "data",
    [
        b"iteration,seconds,net,name,value\n5,1,test,loss,0.25\n6,2,te",
        b"\xef\xbb\xbfIteration;seconds;net;name;value\r\n\r\n5;1,5;test;loss;0,25\r\n;;;;\r\n",
        "] Iteration 5, Testing net (#0)\r\n]   Test net output #0: loss = 0.25".encode("utf-16"),
    ],
)
def test_plot_reads_files_however_they_were_saved(data):
    Path("file").write_bytes(data)
    assert plot.read(Path("file")) == {"loss": {"test": {5: 0.25}}}


def test_plot_reads_the_log_of_caffe_1_0(caffe_1_0):
    write_solver(8)
    command = [os.environ["CAFFE_1_0"] + "/caffe", "train", "--solver=solver"]
    text = Path("solver").read_text() + " solver_mode: CPU"
    Path("solver").write_text(text)
    Path("theirs").write_bytes(subprocess.run(command, capture_output=True, check=True).stderr)
    Path("ours").write_text(run("train", "--solver=solver"))
    assert plot.read(Path("theirs")) == plot.read(Path("ours"))
