"""Run with PYTHONPATH=build/python. Each test has a temporary working directory."""

import os
from pathlib import Path

import pytest

import caffe

BUILD = Path(caffe.__file__).resolve().parents[2]
HERE = Path(__file__).resolve().parent


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOG_minloglevel", "2")
    monkeypatch.setenv("PYTHONPATH", f"{BUILD / 'python'}:{HERE}")


@pytest.fixture
def gpu():
    try:
        caffe.set_mode_gpu()
    except caffe.Error as error:
        pytest.skip(str(error))
    caffe.set_precision("fp32")
    yield
    caffe.set_mode_cpu()


@pytest.fixture(params=["blas", "cpu", "gpu"])
def engine(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    else:
        caffe.set_engine(request.param)
    yield
    caffe.set_engine("auto")


@pytest.fixture
def caffe_1_0():
    """The command for the original Caffe's Python."""
    if "CAFFE_1_0" not in os.environ:
        pytest.skip("CAFFE_1_0 does not name the folder of the original Caffe's programs")
    return ["env", "-u", "PYTHONPATH", os.environ["CAFFE_1_0"] + "/python"]
