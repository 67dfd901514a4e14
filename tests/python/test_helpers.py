"""caffe.io, NetSpec, Classifier, Detector, coord_map and draw."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import HERE
from numpy.testing import assert_allclose

import caffe
from caffe import layers as L
from caffe.coord_map import crop


def test_helpers_match_caffe_1_0(caffe_1_0):
    def seen(python):
        subprocess.run([*python, HERE / "helpers_script.py", "seen"], check=True)
        return pickle.loads(Path("seen").read_bytes())

    got, want = seen([sys.executable]), seen(caffe_1_0)
    assert list(got) == list(want)
    for name, value in want.items():
        if isinstance(value, bytes):
            assert got[name] == value, name
        else:
            assert got[name].shape == value.shape, name
            assert_allclose(got[name], value, atol=1e-5 * np.abs(value).max(), err_msg=name)


def test_a_window_takes_its_context_and_the_mean_beyond_the_image():
    Path("net").write_text('input: "x" input_shape { dim: [1, 1, 8, 8] }')
    caffe.Net("net", caffe.TEST).save("weights")
    detector = caffe.Detector("net", "weights", mean=[14], raw_scale=2, context_pad=2)
    crop = detector.crop(np.ones((100, 100, 1), np.float32), (0, 30, 39, 69))
    assert_allclose(crop[..., 0], np.repeat([[7]] * 2 + [[1]] * 6, 8, axis=1), rtol=1e-6)


def test_a_spec_may_be_deep_and_names_an_unknown_field():
    top = L.Input()
    for _ in range(3000):
        top = L.ReLU(top)
    assert top.to_proto().layer[-1].bottom == ["ReLU2999"]
    with pytest.raises(AttributeError, match="ReLU1.*slop"):
        L.ReLU(L.Input(), slop=1).to_proto()


def drawn_net():
    net = caffe.NetSpec()
    net["a b"] = L.Input()
    net.fc = L.InnerProduct(net["a b"], num_output=7, param=[{}, {"lr_mult": 2.5}])
    net.scored = L.Accuracy(net.fc, include={"phase": caffe.TEST})
    return net.to_proto()


def test_a_drawing_has_the_layers_of_its_phase():
    caffe.draw.draw_net_to_file(drawn_net(), "net.dot", "TB", caffe.TRAIN)
    text = Path("net.dot").read_text()
    assert text.count("->") == 3 and "num_output: 7" in text and "scored" not in text
    assert "lr_mult" not in text
    caffe.draw.draw_net_to_file(drawn_net(), "net.dot", "TB", None, True)
    assert "lr_mult: 1, 2.5" in Path("net.dot").read_text()


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_takes_a_drawing():
    caffe.draw.draw_net_to_file(drawn_net(), "net.svg")
    assert ">scored</text>" in Path("net.svg").read_text()


def test_mistakes_in_a_spec_raise_what_caffe_raises():
    data = L.Input(shape={"dim": [1, 1, 8, 8]})
    with pytest.raises(TypeError, match="Concat input 1 is not a Top"):
        L.Concat(data, "data")
    for kind in AssertionError, ValueError:
        with pytest.raises(kind, match="differ in scale"):
            crop(L.Pooling(data, kernel_size=2, stride=2), data)
