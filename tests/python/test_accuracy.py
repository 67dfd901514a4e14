"""Accuracy on labels that are no class. Caffe 1.0 counts each as a miss."""

import numpy as np
import pytest
from one_layer import one_layer

import caffe

SCORES = np.tile([0, 1], (4, 1))  # Each item is of class 1.


def accuracy(scores, labels, fields="", ignored=None, loss_phase="TEST"):
    loss = f"""layer {{ type: 'SoftmaxWithLoss' bottom: ['x0', 'x1'] top: 'loss'
        include {{ phase: {loss_phase} }} loss_param {{ ignore_label: {ignored} }} }}"""
    after = "" if ignored is None else loss
    net = one_layer("Accuracy", f"accuracy_param {{ {fields} }}", scores, labels, after=after)
    return net.forward()["y0"].item()


@pytest.mark.parametrize("loss_phase", ["TEST", "TRAIN"])
@pytest.mark.parametrize("ignored", [2, 255, -1])
def test_the_label_that_a_loss_ignores_is_a_miss(engine, ignored, loss_phase):
    labels = [1, 1, 0, ignored]
    assert accuracy(SCORES, labels, "", ignored, loss_phase) == 0.5
    assert accuracy(SCORES, labels, "top_k: 2", ignored, loss_phase) == 0.75
    for own in 0, ignored:
        got = accuracy(SCORES, labels, f"ignore_label: {own}", ignored, loss_phase)
        assert got == pytest.approx(2 / 3)


def test_beside_one_output_only_the_label_0_is_a_hit(engine):
    assert accuracy(np.ones((4, 1)), [0, 1, 1, 2.5]) == 0.25
    assert accuracy(np.ones((4, 1)), [0, 1, 9, 9], "ignore_label: 9") == 0.5


@pytest.mark.parametrize("ignored", [None, 255])
@pytest.mark.parametrize("label", [2, -1])
def test_other_labels_out_of_range_are_errors(ignored, label):
    with pytest.raises(caffe.Error, match=f"label or index {label} is out of range"):
        accuracy(SCORES, [1, 1, 0, label], "", ignored, "TRAIN")
